//! Which tensors a merged model has, and where each one's values come from. All that can be
//! refused is refused here, before anything is written.

use std::collections::{BTreeMap, HashMap, HashSet};

use offramp_simd::Dtype;

use super::lora::Product;
use super::merge::cannot_merge;
use super::pretrained::{Pretrained, Stored};
use super::{check_sizes, checked};
use crate::base::{Error, Result};
use crate::checkpoint::manifest::{Kind, float_type, stored_type};
use crate::checkpoint::origin::{Merge, Origin, Original, Recipe};
use crate::checkpoint::{Checkpoint, Outline, StoredType};

pub(super) struct MergePlan<'a> {
    /// By shard, and then by key, so that an update's factors are loaded once.
    pub outputs: Vec<Output<'a>>,
    /// The keys whose values are the checkpoint's, and not the base's.
    pub own_keys: HashSet<&'a str>,
    pub products: HashMap<&'a str, Product<'a>>,
    /// The base's tensors that it takes whole, by the keys of the weights that they make up.
    pub taken: BTreeMap<Vec<&'a str>, Vec<&'a Stored>>,
    /// That of the merged weights.
    pub dtype: Option<Dtype>,
}

pub(super) struct Output<'a> {
    pub name: &'a str,
    pub dtype: StoredType,
    shape: &'a [usize],
    /// The number of its file in the base.
    pub shard: usize,
    /// None if the checkpoint has no part in it.
    pub recipe: Option<&'a Recipe>,
    /// None if the checkpoint has all of it.
    pub in_base: Option<(&'a Pretrained, &'a Stored)>,
}

/// The model's tensors, each with what the base has for it.
struct Match<'a> {
    original: &'a Original,
    /// Under its own name.
    named: Option<(&'a str, &'a Stored)>,
    /// Under that, or else a name that is tied to it.
    stored: Option<&'a Stored>,
}

impl<'a> MergePlan<'a> {
    /// What has trained is the checkpoint's, and all that it holds if it `takes_frozen`.
    pub fn new(
        checkpoint: &mut Checkpoint,
        origin: &'a Origin,
        merge: &'a Merge,
        mut base: Option<&'a Pretrained>,
        takes_frozen: bool,
        dtype: Option<Dtype>,
    ) -> Result<Self> {
        let in_base = base.iter().flat_map(|base| base.tensors.values());
        let base_elements: usize = in_base.map(|one| one.shape.iter().product::<usize>()).sum();
        let max_elements = check_sizes(checkpoint)? + base_elements;
        let checkpoint = &*checkpoint;
        let is_own = |key: &&str| {
            checkpoint.tensor(key).is_some_and(|saved| {
                takes_frozen || saved.kind == Kind::Trained || key.contains(".modules_to_save.")
            })
        };
        let keys = origin.tensors.iter().flat_map(|one| one.recipe.keys());
        let products = (merge.updates.iter())
            .map(|update| Ok((&*update.key, Product::new(checkpoint, update)?)));
        let mut plan = Self {
            outputs: Vec::new(),
            taken: BTreeMap::new(),
            own_keys: keys.filter(is_own).collect(),
            products: products.collect::<Result<_>>()?,
            dtype,
        };
        let is_whole = takes_frozen && !checkpoint.model().without_frozen;
        let mut matches = match_names(origin, base);
        // Under other names the base's tensors would stand beside the checkpoint's own.
        if is_whole && matches.iter().any(|one| one.is_frozen_and_new(checkpoint)) {
            (base, matches) = (None, match_names(origin, None));
        }
        let mut taken = HashSet::new();
        for found in matches {
            let output = plan.output_of(&found, checkpoint, base, is_whole, dtype)?;
            if let Some(output) = output {
                checked(checkpoint, found.original, max_elements)?;
                taken.insert(output.name);
                plan.outputs.push(output);
            }
        }
        for (name, stored) in base.iter().flat_map(|base| &base.tensors) {
            plan.outputs.extend(taken.insert(name).then(|| Output {
                name,
                dtype: cast(stored.dtype, dtype),
                shape: &stored.shape,
                shard: stored.shard,
                recipe: None,
                in_base: base.zip(Some(stored)),
            }));
        }
        let last_shard = base.and_then(|base| base.tensors.values().map(|one| one.shard).max());
        for output in &mut plan.outputs {
            output.shard = output.shard.min(last_shard.unwrap_or(0));
        }
        (plan.outputs).sort_by_cached_key(|one| (one.shard, one.recipe.map(Recipe::keys)));
        Ok(plan)
    }

    /// None for a tensor that neither the base's files nor the run has given a value.
    fn output_of(
        &mut self,
        found: &Match<'a>,
        checkpoint: &Checkpoint,
        base: Option<&'a Pretrained>,
        is_whole: bool,
        dtype: Option<Dtype>,
    ) -> Result<Option<Output<'a>>> {
        let Original {
            name,
            shape,
            recipe,
            ..
        } = found.original;
        if found.original.is_repeat && found.named.is_none() {
            return Ok(None);
        }
        let keys = recipe.keys();
        let own = keys
            .iter()
            .filter(|key| self.own_keys.contains(*key))
            .count();
        let is_adapted = keys.iter().any(|key| self.products.contains_key(key));
        let in_base = found.stored.filter(|_| own < keys.len());
        let misfit = |difference: String| match base {
            Some(base) => cannot_merge(&format!(
                "{} is not the model that it was trained on: {difference}",
                base.folder.display()
            )),
            None => Error::refusing(checkpoint.folder(), difference),
        };
        match in_base {
            None if own == 0 && !is_adapted => return Ok(None),
            None if own < keys.len() => return Err(misfit(format!("it lacks '{name}'"))),
            Some(stored) if stored.shape != *shape => {
                return Err(misfit(format!(
                    "its '{name}' has the shape {:?}, and not {shape:?}",
                    stored.shape
                )));
            }
            _ => {}
        }
        let saved = keys.iter().find_map(|key| checkpoint.tensor(key));
        let (ours, theirs) = (saved.map(|t| t.dtype), found.stored.map(|t| t.dtype));
        // Only floats convert.
        let keeps_ours = is_whole
            || (own > 0
                && ours.zip(theirs).is_some_and(|(ours, theirs)| {
                    float_type(ours).and(float_type(theirs)).is_none()
                }));
        let Some(own_dtype) = ours.filter(|_| keeps_ours).or(theirs).or(ours) else {
            return Ok(None);
        };
        let is_buffer = saved.is_some_and(|saved| saved.kind == Kind::Buffer);
        let dtype = cast(own_dtype, dtype.filter(|_| !is_buffer));
        if float_type(dtype).is_none() && (is_adapted || (own > 0 && in_base.is_some())) {
            return Err(cannot_merge(&format!("'{name}' is of the type {dtype}")));
        }
        if let Some(stored) = in_base.filter(|_| own == 0) {
            self.taken.entry(keys).or_default().push(stored);
        }
        if is_adapted {
            self.dtype = self.dtype.or(float_type(dtype));
            self.check_dora(found.original)?;
        }
        Ok(Some(Output {
            name: found.named.map_or(name, |(name, _)| name),
            dtype,
            shape,
            shard: found.stored.map_or(usize::MAX, |stored| stored.shard),
            recipe: (own > 0 || is_adapted).then_some(recipe),
            in_base: base.zip(in_base),
        }))
    }

    /// DoRA scales whole rows, so the base's tensor must have the rows of the model's.
    fn check_dora(&self, original: &Original) -> Result<()> {
        let mut products =
            (original.recipe.keys().into_iter()).filter_map(|k| self.products.get(k));
        let elements: usize = original.shape.iter().product();
        let dora = self.dora_of(Some(&original.recipe));
        if products.all(|one| one.update.magnitude.is_none())
            || dora.is_some_and(|one| one.elements() == elements)
        {
            return Ok(());
        }
        Err(cannot_merge(&format!(
            "it has use_dora on '{}', which Transformers rearranges as it loads",
            original.name
        )))
    }

    pub fn dora_of(&self, recipe: Option<&Recipe>) -> Option<&Product<'a>> {
        let Some(Recipe::Key(key)) = recipe else {
            return None;
        };
        (self.products.get(key.as_str())).filter(|one| one.update.magnitude.is_some())
    }
}

impl Match<'_> {
    fn is_frozen_and_new(&self, checkpoint: &Checkpoint) -> bool {
        let keys = self.original.recipe.keys();
        let mut saved = keys.iter().filter_map(|key| checkpoint.tensor(key));
        self.stored.is_none() && saved.any(|one| matches!(one.kind, Kind::Frozen | Kind::Unmanaged))
    }
}

impl Output<'_> {
    pub fn outline(&self) -> Outline {
        (self.name.to_owned(), self.dtype, self.shape.to_vec())
    }

    pub fn len_bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// Like Transformers, it adds or strips the prefix if only one of the two models has a head.
fn match_names<'a>(origin: &'a Origin, base: Option<&'a Pretrained>) -> Vec<Match<'a>> {
    let prefix = format!("{}.", origin.prefix);
    let find = |name: &str| {
        let get = |name: &str| base?.tensors.get_key_value(name);
        let found = get(name)
            .or_else(|| get(name.strip_prefix(&prefix)?))
            .or_else(|| get(&format!("{prefix}{name}")));
        found.map(|(name, stored)| (name.as_str(), stored))
    };
    let group_of = |one: &'a Original| one.tied_to.as_ref().unwrap_or(&one.name);
    let groups: HashMap<_, _> = (origin.tensors.iter())
        .filter_map(|one| Some((group_of(one), find(&one.name)?.1)))
        .collect();
    let matches = origin.tensors.iter().map(|original| {
        let named = find(&original.name);
        let tied = groups.get(group_of(original)).copied();
        Match {
            original,
            named,
            stored: named.map(|(_, stored)| stored).or(tied),
        }
    });
    matches.collect()
}

fn cast(own: StoredType, wanted: Option<Dtype>) -> StoredType {
    float_type(own).and(wanted).map_or(own, stored_type)
}
