//! How protocol 1 spells the engine's values. Released clients send these, so they never change.
//!
//! Each type is the twin of one that the rest of the crate is free to change. The conversions name
//! every field and variant, so such a change stops them compiling instead of altering a message.
//! Then give the new field a value for old clients, under `unsent` or in a [`Wire`] of its own.
//!
//! Results are plain JSON, except for the [`Norm`] and the [`Memo`].

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::handover;
use crate::checkpoint::{self, StoredType};
use crate::engine;
use crate::optim;
use crate::plan;
use crate::session;

/// A type of the protocol, and its way to and from the crate's own.
pub trait Wire {
    type Own;

    fn from_own(own: Self::Own) -> Self;
    fn into_own(self) -> Self::Own;
}

/// Types whose spelling is not ours to change.
macro_rules! plain {
    ($($name:ty),*) => {$(
        impl Wire for $name {
            type Own = Self;

            fn from_own(own: Self) -> Self {
                own
            }

            fn into_own(self) -> Self {
                self
            }
        }
    )*};
}

/// Declares a twin whose fields or variants have the names that they have in the crate's own type.
macro_rules! twin {
    (
        $(#[$meta:meta])*
        struct $name:ident = $own:ty { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* }
        $(unsent { $($unsent:ident),* })?
    ) => {
        #[derive(Clone, Debug, Deserialize, Serialize)]
        $(#[$meta])*
        pub struct $name { $($(#[$field_meta])* $field: $type,)* }

        impl Wire for $name {
            type Own = $own;

            fn from_own(own: $own) -> Self {
                Self { $($field: Wire::from_own(own.$field),)* }
            }

            fn into_own(self) -> $own {
                Self::Own {
                    $($field: self.$field.into_own(),)*
                    $($($unsent: Default::default(),)*)?
                }
            }
        }
    };
    (
        $(#[$meta:meta])*
        enum $name:ident = $own:ty {$(
            $(#[$variant_meta:meta])*
            $variant:ident $(($value:ident: $value_type:ty))? $({ $($field:ident: $type:ty),* })?,
        )*}
    ) => {
        #[derive(Clone, Debug, Deserialize, Serialize)]
        #[serde(rename_all = "snake_case")]
        $(#[$meta])*
        pub enum $name {
            $($(#[$variant_meta])* $variant $(($value_type))? $({ $($field: $type),* })?,)*
        }

        impl Wire for $name {
            type Own = $own;

            fn from_own(own: $own) -> Self {
                type Own = $own;
                match own {$(
                    Own::$variant $(($value))? $({ $($field),* })? => Self::$variant
                        $((Wire::from_own($value)))? $({ $($field: Wire::from_own($field)),* })?,
                )*}
            }

            fn into_own(self) -> $own {
                type Own = $own;
                match self {$(
                    Self::$variant $(($value))? $({ $($field),* })? => Own::$variant
                        $(($value.into_own()))? $({ $($field: $field.into_own()),* })?,
                )*}
            }
        }
    };
}

impl<T: Wire> Wire for Option<T> {
    type Own = Option<T::Own>;

    fn from_own(own: Self::Own) -> Self {
        own.map(T::from_own)
    }

    fn into_own(self) -> Self::Own {
        self.map(T::into_own)
    }
}

impl<T: Wire> Wire for Vec<T> {
    type Own = Vec<T::Own>;

    fn from_own(own: Self::Own) -> Self {
        own.into_iter().map(T::from_own).collect()
    }

    fn into_own(self) -> Self::Own {
        self.into_iter().map(T::into_own).collect()
    }
}

/// An `f64` as its bits, since JSON has no infinity.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Bits(u64);

impl Wire for Bits {
    type Own = f64;

    fn from_own(own: f64) -> Self {
        Self(own.to_bits())
    }

    fn into_own(self) -> f64 {
        f64::from_bits(self.0)
    }
}

/// A rank, and the text with which its engine invites the others.
type Invitation = (usize, String);
/// Spelled out, so that a change to `checkpoint::Outline` does not compile.
type NameTypeAndShape = (String, StoredType, Vec<usize>);
type JsonObject = serde_json::Map<String, serde_json::Value>;

plain!(bool, u16, u64, usize, f32, f64, String, PathBuf);
plain!(StoredType, Invitation, NameTypeAndShape, JsonObject);

// Opening a job.

twin! {
    struct Opening = handover::Opening {
        job: String,
        rank: usize,
        ranks: usize,
        outline: Vec<String>,
        parameters: Vec<Parameter>,
        settings: Settings,
    }
}

twin! {
    struct Parameter = plan::Parameter {
        name: String,
        elements: usize,
        dtype: Dtype,
        trainable: bool,
    }
    unsent { is_external }
}

twin! {
    #[derive(Default)]
    #[serde(default)]
    struct Settings = plan::Settings {
        optimizer: Optimizer,
        initial_accumulator_value: f32,
        moment_format: MomentFormat,
        gradient_dtype: Option<Dtype>,
        gradient_clipping: Option<f64>,
        loss_scale: Option<LossScale>,
        swap_folder: Option<SwapFolder>,
        weights_folder: Option<SwapFolder>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        further_swap_folders: Vec<SwapFolder>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        further_weights_folders: Vec<SwapFolder>,
        host_memory_bytes: Option<u64>,
        threads: Option<usize>,
        peers: usize,
    }
    unsent { shares_weights, ram }
}

twin! {
    struct LossScale = optim::LossScale {
        initial: f64,
        dynamic: bool,
        window: u64,
        hysteresis: u64,
        consecutive_hysteresis: bool,
        minimum: f64,
    }
}

twin! { struct SwapFolder = plan::SwapFolder { path: PathBuf, key: String, } }
twin! { enum Dtype = offramp_simd::Dtype { F32, Bf16, F16, } }

twin! {
    #[derive(Default)]
    enum Optimizer = optim::Optimizer { #[default] Adam, Lion, Adagrad, }
}

twin! {
    #[derive(Default)]
    enum MomentFormat = offramp_simd::MomentFormat { #[default] Fp32, Bf16, Int8, }
}

// Calling its engine.

twin! {
    enum Call = session::Call {
        Wait { milestone: Milestone, timeout_ms: u16 },
        PushGradient { parameter: usize, dtype: Dtype, scale: f32 },
        FetchGradient(parameter: usize),
        ClearGradient(parameter: usize),
        Norm,
        Step(step: Step),
        LossScale,
        Fetch { parameter: usize, parts: Vec<Part> },
        AttachMirror(parameter: usize),
        DetachMirrors,
        PullWeights(parameter: usize),
        WriteWeights(parameter: usize),
        WeightsOffset(parameter: usize),
        NoteOverwrite(parameter: usize),
        Read { parameter: usize, field: Field },
        Write { parameter: usize, field: Field },
        StepCount(parameter: usize),
        SetStepCount { parameter: usize, count: u64 },
        Invitation,
        Join { invitations: Vec<Invitation>, timeout_seconds: u64 },
        Fail(message: String),
        Stats,
        TakeSpans,
        WriteShards { shards: Vec<Shard>, folder: PathBuf, token: String, rank: usize },
        Verify { shards: Vec<Shard>, restore: Restore, folder: PathBuf, identity: String },
        VerifyForeign { shards: Vec<Shard>, restore: Restore, folder: PathBuf, description: String },
        Restore { shards: Vec<Shard>, restore: Restore },
    }
}

twin! {
    enum Milestone = engine::Milestone {
        Weights(parameter: usize),
        GradientsBelow(bytes: usize),
        GradientsLanded,
        Fetched(parameter: usize),
        Idle,
    }
}

twin! { struct Part = engine::Part { peer: Option<usize>, parameter: usize, } }
twin! { enum Field = optim::Field { Master, ExpAvg, ExpAvgSq, } }

twin! {
    struct Step = session::Step {
        norm: Norm,
        clip: Option<f64>,
        groups: Vec<Group>,
        group_of: Vec<Option<usize>>,
    }
}

twin! {
    struct Norm = engine::Norm {
        sum_of_squares: Bits,
        first_non_finite: Option<usize>,
        any_gradient: bool,
    }
}

twin! { struct Group = optim::Group { rule: Rule, maximize: bool, } }

twin! {
    enum Rule = offramp_simd::Rule {
        Adam(adam: Adam),
        Lion(lion: Lion),
        Adagrad(adagrad: Adagrad),
    }
}

twin! {
    struct Adam = offramp_simd::Adam {
        lr: f64,
        beta1: f64,
        beta2: f64,
        eps: f64,
        weight_decay: f64,
        decoupled_decay: bool,
        bias_correction: bool,
    }
}

twin! {
    struct Lion = offramp_simd::Lion {
        lr: f64,
        beta1: f64,
        beta2: f64,
        weight_decay: f64,
    }
}

twin! {
    struct Adagrad = offramp_simd::Adagrad {
        lr: f64,
        lr_decay: f64,
        eps: f64,
        weight_decay: f64,
    }
}

// Committing, saving and loading its state.

twin! {
    struct Memo = handover::Memo {
        step: u64,
        state: String,
        tensors: Vec<NameTypeAndShape>,
        buffers: Vec<Tensor>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        written_since: bool,
    }
}

twin! { struct Description = handover::Description { model: Model, shards: Vec<Shard>, } }

twin! {
    struct Model = checkpoint::Model {
        tensors: Vec<Tensor>,
        without_frozen: bool,
        config: Option<JsonObject>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        adapter: Option<Adapter>,
    }
}

twin! { struct Adapter = checkpoint::Adapter { name: String, config: JsonObject, } }

twin! {
    struct Shard = checkpoint::Shard {
        parameter: usize,
        tensor: Tensor,
        start: usize,
        with_gradient: bool,
    }
}

twin! {
    struct Tensor = checkpoint::Tensor {
        name: String,
        keys: Vec<String>,
        kind: Kind,
        dtype: StoredType,
        shape: Vec<usize>,
        order: Vec<usize>,
    }
}

twin! { enum Kind = checkpoint::Kind { Trained, Frozen, Unmanaged, Buffer, } }
twin! { enum Restore = checkpoint::Restore { Weights, WeightsAndFreshOptimizer, Everything, } }
