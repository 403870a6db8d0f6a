//! The optimizers' arithmetic on one vector, apart from where the values are stored.

mod adagrad;
mod adam;
mod lion;

use serde::{Deserialize, Serialize};

pub use self::adagrad::Adagrad;
use self::adagrad::AdagradFormula;
pub use self::adam::Adam;
use self::adam::AdamFormula;
pub use self::lion::Lion;
use self::lion::LionFormula;
use crate::vector::Simd;

/// An optimizer with its hyperparameters.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// Adam or AdamW.
    Adam(Adam),
    /// Lion.
    Lion(Lion),
    /// Adagrad.
    Adagrad(Adagrad),
}

/// The constants of one update.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub(crate) number: u64,
    pub(crate) gradient_scale: f32,
    /// Adding a zero step would still change -0.0, and any weight whose direction is not finite.
    pub(crate) moves_weights: bool,
    pub(crate) formula: AnyFormula,
}

#[derive(Clone, Copy, Debug)]
pub enum AnyFormula {
    Adam(AdamFormula),
    Lion(LionFormula),
    Adagrad(AdagradFormula),
}

impl Step {
    /// Prepares update number `step`, which multiplies each gradient by `gradient_scale` first.
    ///
    /// # Panics
    ///
    /// If `step` is 0: steps count from 1.
    pub fn new(rule: &Rule, step: u64, gradient_scale: f64) -> Self {
        assert!(step > 0, "steps count from 1");
        let (lr, formula) = match rule {
            Rule::Adam(adam) => (adam.lr, AnyFormula::Adam(AdamFormula::new(adam, step))),
            Rule::Lion(lion) => (lion.lr, AnyFormula::Lion(LionFormula::new(lion))),
            Rule::Adagrad(adagrad) => (
                adagrad.lr,
                AnyFormula::Adagrad(AdagradFormula::new(adagrad, step)),
            ),
        };
        Self {
            number: step,
            gradient_scale: gradient_scale as f32,
            moves_weights: lr != 0.0,
            formula,
        }
    }

    /// Whether the rule keeps `exp_avg`, and whether it keeps `exp_avg_sq`.
    pub(crate) fn keeps(&self) -> [bool; 2] {
        match self.formula {
            AnyFormula::Adam(_) => AdamFormula::KEEPS,
            AnyFormula::Lion(_) => LionFormula::KEEPS,
            AnyFormula::Adagrad(_) => AdagradFormula::KEEPS,
        }
    }
}

/// One vector of each value that an update changes.
pub struct State<S: Simd> {
    pub master: S::Vector,
    pub exp_avg: S::Vector,
    pub exp_avg_sq: S::Vector,
}

/// A rule at one step.
pub trait Formula: Copy {
    /// Whether `exp_avg`, and whether `exp_avg_sq`, is loaded and stored.
    const KEEPS: [bool; 2];

    /// The state after a `gradient` that is already scaled.
    fn apply<S: Simd>(&self, simd: S, gradient: S::Vector, old: State<S>) -> State<S>;
}

/// Evaluates `$body` with `$formula` bound to the [`Formula`] of a [`Step`].
macro_rules! with_formula {
    ($formula:ident = $step:expr => $body:expr) => {
        match $step.formula {
            $crate::rules::AnyFormula::Adam($formula) => $body,
            $crate::rules::AnyFormula::Lion($formula) => $body,
            $crate::rules::AnyFormula::Adagrad($formula) => $body,
        }
    };
}
pub(crate) use with_formula;
