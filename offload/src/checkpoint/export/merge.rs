//! Writes a base with its LoRA adapter merged in, a run of elements at a time.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use offramp_simd::{Dtype, Floats, FloatsMut, Landing};

use super::assembly::{Assembly, Buffer};
use super::lora::Factors;
use super::merge_plan::{MergePlan, Output};
use super::pretrained::{CONFIG, Pretrained, remove_weights, shard_name, write_index};
use super::same_base::check_same;
use super::{ADAPTER_CONFIG, read_key, read_widened, widen, write_config, write_file};
use crate::base::{Error, OnProgress, Result, machine};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::manifest::float_type;
use crate::checkpoint::origin::{Merging, Recipe};

const MAX_SHARD_BYTES: usize = 5_000_000_000;

/// The pretrained model that an adapter is merged into.
#[derive(Clone, Copy)]
pub enum Base<'a> {
    /// The user's choice, whose weights count in place of any frozen ones in the checkpoint.
    Named(&'a Path),
    /// The one that the model came from. It gives the names, and what the checkpoint lacks.
    Found(&'a Path),
    /// It has gone, so the checkpoint must hold the frozen weights.
    Missing,
}

/// Writes the merged model and its `config.json` in the folder `out`, with parameters in `dtype`
/// or else the type that they have. Returns its one file, or the index of its shards.
pub fn merge(
    checkpoint: &mut Checkpoint,
    base: Base<'_>,
    out: &Path,
    dtype: Option<Dtype>,
    progress: OnProgress<'_>,
) -> Result<PathBuf> {
    let model = checkpoint.model().clone();
    let merging = model.adapter.as_ref().and_then(|one| one.merging.as_ref());
    let (merge, origin) = match (merging, &model.origin) {
        (Some(Merging::Possible(merge)), Some(origin)) => (merge, origin),
        (Some(Merging::Refused(cause)), _) => return Err(cannot_merge(cause)),
        _ => return Err(cannot_merge("the checkpoint holds no adapter")),
    };
    check_target(out, base)?;
    let is_named = matches!(base, Base::Named(_));
    let takes_frozen = !merge.is_quantized && !is_named;
    let is_whole = takes_frozen && !model.without_frozen;
    if let Some(method) = merge.base_changed_by.as_ref().filter(|_| !is_whole) {
        return Err(cannot_merge(&format!(
            "init_lora_weights={method:?} changes the base's weights, so it takes a checkpoint \
             that holds the frozen weights, and no --base"
        )));
    }
    let base = match base {
        Base::Found(folder) if is_whole => Pretrained::open(folder).ok(),
        Base::Missing if is_whole => None,
        Base::Named(folder) | Base::Found(folder) => Some(Pretrained::open(folder)?),
        Base::Missing => {
            let source = origin.source.as_deref().unwrap_or("it has no name");
            return Err(cannot_merge(&format!(
                "its base ({source}) is neither a folder nor in the Hub's cache. Name it with --base"
            )));
        }
    };
    let plan = MergePlan::new(
        checkpoint,
        origin,
        merge,
        base.as_ref(),
        takes_frozen,
        dtype,
    )?;
    if let Some(base) = base.as_ref().filter(|_| !is_named) {
        check_same(base, &plan.taken, &merge.traces, progress)?;
    }
    remove_weights(out)?;
    let path = write_shards(checkpoint, &plan, out, progress)?;
    write_config(&out.join(CONFIG), merge.config.clone(), plan.dtype).map(|()| path)
}

pub(super) fn cannot_merge(cause: &str) -> Error {
    Error::Invalid(format!("cannot merge the adapter: {cause}"))
}

fn check_target(out: &Path, base: Base<'_>) -> Result<()> {
    let is_base = match base {
        Base::Named(folder) | Base::Found(folder) => {
            fs::canonicalize(out).is_ok_and(|out| fs::canonicalize(folder).is_ok_and(|f| f == out))
        }
        Base::Missing => false,
    };
    let fault = if out.extension().is_some_and(|end| end == "safetensors") {
        "names a file, and a merged model is a folder"
    } else if is_base {
        "is the base's own folder"
    } else if out.join(ADAPTER_CONFIG).exists() {
        "holds an adapter, which from_pretrained would apply a second time"
    } else {
        return Ok(());
    };
    let out = out.display();
    Err(cannot_merge(&format!("{out} {fault}. Choose another")))
}

/// The files are cut where the base's are, and wherever one would grow too large.
fn write_shards(
    checkpoint: &mut Checkpoint,
    plan: &MergePlan<'_>,
    out: &Path,
    progress: OnProgress<'_>,
) -> Result<PathBuf> {
    let mut shards: Vec<Vec<&Output<'_>>> = Vec::new();
    let (mut shard_bytes, mut total_bytes) = (0, 0);
    for output in &plan.outputs {
        shard_bytes += output.len_bytes();
        total_bytes += output.len_bytes();
        match shards.last_mut() {
            Some(last) if last[0].shard == output.shard && shard_bytes <= MAX_SHARD_BYTES => {
                last.push(output);
            }
            _ => {
                shard_bytes = output.len_bytes();
                shards.push(vec![output]);
            }
        }
    }
    let mut merger = Merger {
        checkpoint,
        plan,
        factors: HashMap::new(),
        values: Assembly::new(size_of::<f32>()),
        marks: Assembly::new(size_of::<f32>()),
    };
    let mut weight_map = BTreeMap::new();
    for (index, shard) in shards.iter().enumerate() {
        let name = shard_name(index, shards.len());
        weight_map.extend(shard.iter().map(|one| (one.name, name.clone())));
        let entries = shard.iter().map(|&one| (one.outline(), one)).collect();
        write_file(&out.join(name), entries, progress, |output, start, out| {
            merger.fill(output, start, out)
        })?;
    }
    match shards.len() {
        1 => Ok(out.join(shard_name(0, 1))),
        _ => write_index(out, weight_map, total_bytes),
    }
}

struct Merger<'a> {
    checkpoint: &'a mut Checkpoint,
    plan: &'a MergePlan<'a>,
    /// Those of the tensor that is being written, by the key that they change.
    factors: HashMap<&'a str, Factors>,
    values: Assembly,
    marks: Assembly,
}

impl<'a> Merger<'a> {
    fn fill(&mut self, output: &Output<'a>, start: usize, out: &mut [u8]) -> Result<()> {
        if start == 0 {
            self.begin(output)?;
        }
        let as_it_is = output
            .in_base
            .filter(|(_, tensor)| tensor.dtype == output.dtype);
        match (output.recipe, as_it_is, float_type(output.dtype)) {
            (None, Some((base, tensor)), _) => base.read(tensor, start, out),
            (_, _, Some(dtype)) => {
                let values = self.merged(output, start, out.len() / dtype.size_bytes())?;
                let (out, values) = (FloatsMut::from_bytes(dtype, out), Floats::F32(&values));
                machine::kernels()?.accumulate(out, values, 1.0, Landing::Overwrite);
                Ok(())
            }
            (Some(recipe), ..) => {
                let mut assembly = Assembly::new(output.dtype.bitsize() / 8);
                assembly.read(recipe, start, out, &mut |key, start, out| {
                    read_key(self.checkpoint, key, output.dtype, start, out)
                })
            }
            (None, ..) => Err(cannot_merge(&format!("'{}' is no float", output.name))),
        }
    }

    fn begin(&mut self, output: &Output<'a>) -> Result<()> {
        (self.values, self.marks) = (
            Assembly::new(size_of::<f32>()),
            Assembly::new(size_of::<f32>()),
        );
        let keys = output.recipe.map(Recipe::keys).unwrap_or_default();
        self.factors.retain(|key, _| keys.contains(key));
        for key in keys {
            if let Some(product) = self.plan.products.get(key)
                && !self.factors.contains_key(key)
            {
                self.factors.insert(key, product.load(self.checkpoint)?);
            }
        }
        Ok(())
    }

    fn merged(&mut self, output: &Output<'a>, start: usize, len: usize) -> Result<Vec<f32>> {
        let Some(product) = self.plan.dora_of(output.recipe) else {
            return self.summed(output, start, len);
        };
        let first = start - start % product.row_len();
        let end = (start + len).next_multiple_of(product.row_len());
        let mut rows = self.summed(output, first, end - first)?;
        product.set_lengths(&self.factors[&*product.update.key], first, &mut rows);
        Ok(rows[start - first..][..len].to_vec())
    }

    /// A recipe only moves elements, so it lays out an update just as it would the weight.
    fn summed(&mut self, output: &Output<'a>, start: usize, len: usize) -> Result<Vec<f32>> {
        let (plan, mut sums) = (self.plan, vec![0.0; len]);
        if let Some(recipe) = output.recipe {
            let out = bytemuck::cast_slice_mut(&mut sums);
            self.values
                .read(recipe, start, out, &mut |key, start, out| {
                    let out = bytemuck::cast_slice_mut(out);
                    match plan.own_keys.contains(key) {
                        true => read_widened(self.checkpoint, key, start, out)?,
                        false => out.fill(0.0),
                    }
                    let product = plan.products.get(key);
                    product.map_or(Ok(()), |one| one.add_to(&self.factors[key], start, out))
                })?;
        }
        let Some((base, tensor)) = output.in_base else {
            return Ok(sums);
        };
        let mut stored = Buffer::new(len * tensor.dtype.bitsize() / 8);
        base.read(tensor, start, stored.bytes())?;
        let (mut weights, mut is_own) = (vec![0.0; len], vec![0u32; len]);
        widen(output.name, tensor.dtype, stored.bytes(), &mut weights)?;
        // The base may join weights that have trained with others that have not.
        let has_own = |recipe: &&Recipe| recipe.keys().iter().any(|k| plan.own_keys.contains(k));
        if let Some(recipe) = output.recipe.filter(has_own) {
            let out = bytemuck::cast_slice_mut(&mut is_own);
            self.marks.read(recipe, start, out, &mut |key, _, out| {
                out.fill(plan.own_keys.contains(key).into());
                Ok(())
            })?;
        }
        for ((sum, weight), is_own) in sums.iter_mut().zip(weights).zip(is_own) {
            *sum += if is_own == 0 { weight } else { 0.0 };
        }
        Ok(sums)
    }
}
