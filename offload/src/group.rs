//! The hyperparameters of one parameter group.

use offramp_simd::{Adam, AdamStep};

use crate::error::{Error, Result};

/// How a step treats a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// Rate, betas, epsilon and decay.
    pub adam: Adam,
    /// Climbs the gradient instead.
    pub maximize: bool,
}

impl Group {
    /// AdamW with PyTorch's defaults.
    pub fn adamw(lr: f64) -> Self {
        let adam = Adam {
            lr,
            beta1: 0.9,
            beta2: 0.999,
            eps: 1e-8,
            weight_decay: 0.01,
            decoupled_decay: true,
            bias_correction: true,
        };
        Self {
            adam,
            maximize: false,
        }
    }

    /// Refuses values that would turn the weights into NaN.
    pub fn check(&self) -> Result<()> {
        let Adam {
            lr,
            beta1,
            beta2,
            eps,
            weight_decay,
            ..
        } = self.adam;
        let checks = [
            ("lr", lr, lr.is_finite(), "finite"),
            (
                "betas[0]",
                beta1,
                (0.0..1.0).contains(&beta1),
                "at least 0 and below 1",
            ),
            (
                "betas[1]",
                beta2,
                (0.0..1.0).contains(&beta2),
                "at least 0 and below 1",
            ),
            (
                "eps",
                eps,
                eps.is_finite() && eps >= 0.0,
                "finite and not negative",
            ),
            (
                "weight_decay",
                weight_decay,
                weight_decay.is_finite(),
                "finite",
            ),
        ];
        match checks.into_iter().find(|&(_, _, holds, _)| !holds) {
            None => Ok(()),
            Some((key, value, _, rule)) => Err(Error::Invalid(format!(
                "{key} is {value}; it must be {rule}"
            ))),
        }
    }

    pub(crate) fn at(&self, step: u64, gradient_scale: f64) -> AdamStep {
        AdamStep::new(
            &self.adam,
            step,
            if self.maximize {
                -gradient_scale
            } else {
                gradient_scale
            },
        )
    }
}
