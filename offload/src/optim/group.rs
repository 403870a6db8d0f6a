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
        require("lr", lr, lr.is_finite(), "finite")?;
        require(
            "weight_decay",
            weight_decay,
            weight_decay.is_finite(),
            "finite",
        )?;
        match self.rule {
            Rule::Adam(adam) => {
                check_betas(adam.beta1, adam.beta2)?;
                check_non_negative("eps", adam.eps)
            }
            Rule::Lion(lion) => check_betas(lion.beta1, lion.beta2),
            Rule::Adagrad(adagrad) => {
                check_non_negative("lr_decay", adagrad.lr_decay)?;
                check_non_negative("eps", adagrad.eps)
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
    let check = |key, beta| {
        require(
            key,
            beta,
            (0.0..1.0).contains(&beta),
            "at least 0 and below 1",
        )
    };
    check("betas[0]", beta1).and(check("betas[1]", beta2))
}

fn check_non_negative(key: &str, value: f64) -> Result<()> {
    let holds = value.is_finite() && value >= 0.0;
    require(key, value, holds, "finite and not negative")
}

fn require(key: &str, value: f64, holds: bool, demand: &str) -> Result<()> {
    match holds {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "{key} is {value}; it must be {demand}"
        ))),
    }
}
