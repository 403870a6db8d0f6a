//! What a manifest says for the sake of an export: the files that a model came from, and how its
//! adapter changes them. It is worked out at the save, where the model's code is at hand.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Where a model came from, and how its tensors were laid out there.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Origin {
    /// What `from_pretrained` was given: an absolute folder, or a name on the Hub.
    pub source: Option<String>,
    /// The revision of that name.
    pub revision: Option<String>,
    /// The text of its `generation_config.json`.
    pub generation_config: Option<String>,
    /// What a model with a head puts before the names of its body.
    pub prefix: String,
    /// The tensors that `save_pretrained` would write, were any adapter merged and nothing tied.
    pub tensors: Vec<Original>,
    /// Why those have the model's own names instead, if they do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remark: Option<String>,
}

/// A tensor of a pretrained model's files.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Original {
    pub name: String,
    pub shape: Vec<usize>,
    pub recipe: Recipe,
    /// The first name of the base's tensor, if it has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tied_to: Option<String>,
    /// Whether it is still one tensor with an earlier name. PEFT unties what it copies.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_repeat: bool,
}

/// A run of elements, made of the row-major elements of the model's tensors.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Recipe {
    /// The tensor with this key in the model's `state_dict()`.
    Key(String),
    View(View),
    /// The parts take turns, and each gives its number of elements at a turn.
    Join {
        turns: Vec<(Recipe, usize)>,
    },
}

/// What `as_strided` would take from another run.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct View {
    pub of: Box<Recipe>,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// How an adapter becomes a part of its base.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Merging {
    /// It cannot, for this reason.
    Refused(String),
    Possible(Merge),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Merge {
    /// The merged model's `config.json`.
    pub config: Option<Map<String, Value>>,
    pub updates: Vec<Update>,
    /// Whether the model's own frozen weights are codes, to which nothing can be added.
    pub is_quantized: bool,
    /// The way of starting the adapter, if that has changed the frozen weights.
    pub base_changed_by: Option<String>,
    /// By their keys, of the frozen weights that the checkpoint leaves out.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub traces: BTreeMap<String, Trace>,
}

/// What a weight is known by, however a file lays it out.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Trace {
    pub elements: usize,
    /// Whether it is fp16. Any other is rounded to bf16, as its file may be of either width.
    pub is_fp16: bool,
    /// The sum of the squares of its elements' bits, each taken as a signed integer.
    pub squares: u64,
}

/// What LoRA adds to one tensor: `scale` times the product of `b` and `a`. All three are keys.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Update {
    pub key: String,
    /// None for a bias, which gets `b` alone.
    pub a: Option<String>,
    pub b: String,
    pub scale: f32,
    /// The matrices that the tensor stacks.
    pub experts: usize,
    /// Whether each has a row for every input, and not for every output.
    pub is_transposed: bool,
    /// DoRA's lengths, which the rows then get.
    pub magnitude: Option<String>,
}

impl Original {
    /// Whether nothing in it is larger than `max_elements`, so that no size or offset overflows.
    pub(super) fn fits(&self, max_elements: usize) -> bool {
        is_within(&self.shape, max_elements) && self.recipe.fits(max_elements)
    }
}

impl Recipe {
    /// The keys that it is made of.
    pub(super) fn keys(&self) -> Vec<&str> {
        match self {
            Self::Key(key) => vec![key],
            Self::View(view) => view.of.keys(),
            Self::Join { turns } => turns.iter().flat_map(|(part, _)| part.keys()).collect(),
        }
    }

    fn fits(&self, max_elements: usize) -> bool {
        match self {
            Self::Key(_) => true,
            Self::View(view) => {
                let mut steps = view.shape.iter().zip(&view.strides);
                let last = steps.try_fold(view.offset, |last, (len, stride)| {
                    last.checked_add(len.checked_sub(1)?.checked_mul(*stride)?)
                });
                view.shape.len() == view.strides.len()
                    && is_within(&view.shape, max_elements)
                    && last.is_some_and(|last| last < max_elements)
                    && view.of.fits(max_elements)
            }
            Self::Join { turns } => {
                let mut lengths = turns.iter().map(|&(_, len)| len);
                let period = lengths.try_fold(0, usize::checked_add);
                period.is_some_and(|period| (1..=max_elements).contains(&period))
                    && turns.iter().all(|(part, _)| part.fits(max_elements))
            }
        }
    }
}

fn is_within(shape: &[usize], max_elements: usize) -> bool {
    let elements = shape.iter().copied().try_fold(1, usize::checked_mul);
    elements.is_some_and(|elements| elements <= max_elements)
}
