//! The optimizers, and the hyperparameters of one parameter group.

use std::fmt;

use offramp_simd::{Adagrad, Adam, Lion, Rule, Step};
use serde::{Deserialize, Serialize};

use crate::base::{Error, Result};

/// One of the fp32 values that the optimizer keeps for each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    /// The weight in full precision.
    Master,
    /// Adam's first moment, and Lion's only one.
    ExpAvg,
    /// Adam's second moment, and Adagrad's sum.
    ExpAvgSq,
}

/// The kind of [`Rule`] that an engine follows, which decides the state that it reserves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Optimizer {
    /// Adam and AdamW.
    #[default]
    Adam,
    /// Lion.
    Lion,
    /// Adagrad.
    Adagrad,
}

impl Optimizer {
    pub(crate) fn moments(self) -> &'static [Field] {
        match self {
            Self::Adam => &[Field::ExpAvg, Field::ExpAvgSq],
            Self::Lion => &[Field::ExpAvg],
            Self::Adagrad => &[Field::ExpAvgSq],
        }
    }
}

impl fmt::Display for Optimizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

/// How a step treats a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Group {
    /// The optimizer and its hyperparameters.
    pub rule: Rule,
    /// Climbs the gradient instead.
    pub maximize: bool,
}

impl From<Rule> for Group {
    fn from(rule: Rule) -> Self {
        Self {
            rule,
            maximize: false,
        }
    }
}

impl Group {
    /// AdamW with PyTorch's defaults.
    pub fn adamw(lr: f64) -> Self {
        Self::from(Rule::Adam(Adam {
            lr,
            beta1: 0.9,
            beta2: 0.999,
            eps: 1e-8,
            weight_decay: 0.01,
            decoupled_decay: true,
            bias_correction: true,
        }))
    }

    /// Refuses values that would turn the weights into NaN.
    pub fn check(&self) -> Result<()> {
        let (Rule::Adam(Adam {
            lr, weight_decay, ..
        })
        | Rule::Lion(Lion {
            lr, weight_decay, ..
        })
        | Rule::Adagrad(Adagrad {
            lr, weight_decay, ..
        })) = self.rule;
        // Less than a config may give: a schedule can round to just below zero.
        Bound::Finite.check("lr", lr)?;
        Bound::Finite.check("weight_decay", weight_decay)?;
        match self.rule {
            Rule::Adam(adam) => {
                check_betas(adam.beta1, adam.beta2)?;
                check_hyperparameter("eps", adam.eps)
            }
            Rule::Lion(lion) => check_betas(lion.beta1, lion.beta2),
            Rule::Adagrad(adagrad) => {
                check_hyperparameter("lr_decay", adagrad.lr_decay)?;
                check_hyperparameter("eps", adagrad.eps)
            }
        }
    }

    pub(crate) fn optimizer(&self) -> Optimizer {
        match self.rule {
            Rule::Adam(_) => Optimizer::Adam,
            Rule::Lion(_) => Optimizer::Lion,
            Rule::Adagrad(_) => Optimizer::Adagrad,
        }
    }

    pub(crate) fn at(&self, step: u64, gradient_scale: f64) -> Step {
        let sign = if self.maximize { -1.0 } else { 1.0 };
        Step::new(&self.rule, step, sign * gradient_scale)
    }
}

fn check_betas(beta1: f64, beta2: f64) -> Result<()> {
    check_hyperparameter("betas[0]", beta1).and(check_hyperparameter("betas[1]", beta2))
}

/// Refuses a value that a user may not give the hyperparameter `key`, in a config or in code.
///
/// The message shows `value` in its own type, since widening an `f32` adds digits.
pub fn check_hyperparameter(key: &str, value: impl Copy + Into<f64> + fmt::Display) -> Result<()> {
    let bound = Bound::of(key);
    let bound = bound.ok_or_else(|| Error::Invalid(format!("{key} is no hyperparameter")))?;
    bound.check(if key == "lr" { "learning rate" } else { key }, value)
}

/// The values that a number may take.
#[derive(Clone, Copy)]
pub(crate) enum Bound {
    Finite,
    NonNegative,
    Fraction,
}

impl Bound {
    /// That of a hyperparameter.
    pub fn of(key: &str) -> Option<Self> {
        match key {
            "lr" | "weight_decay" | "eps" | "lr_decay" | "initial_accumulator_value" => {
                Some(Self::NonNegative)
            }
            "betas" | "betas[0]" | "betas[1]" => Some(Self::Fraction),
            _ => None,
        }
    }

    pub fn admits(self, value: f64) -> bool {
        match self {
            Self::Finite => value.is_finite(),
            Self::NonNegative => value.is_finite() && value >= 0.0,
            Self::Fraction => (0.0..1.0).contains(&value),
        }
    }

    fn check(self, key: &str, value: impl Copy + Into<f64> + fmt::Display) -> Result<()> {
        let demand = match self {
            _ if self.admits(value.into()) => return Ok(()),
            Self::Finite => "finite",
            Self::NonNegative => "finite and not negative",
            Self::Fraction => "at least 0 and below 1",
        };
        Err(Error::Invalid(format!(
            "{key} is {value}; it must be {demand}"
        )))
    }
}
