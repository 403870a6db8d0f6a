//! The `optimizer` section.

use super::entry::Entry;
use super::survey::Survey;
use super::{ConfigError, OptimizerConfig};
use crate::optim::Bound;

const ADAM_ONLY: &[&str] = &["adam_w_mode", "bias_correction", "torch_adam"];
const ADAGRAD_ONLY: &[&str] = &["lr_decay", "initial_accumulator_value"];

pub fn read(survey: &mut Survey) -> Result<Option<OptimizerConfig>, ConfigError> {
    let Some(name) = survey.entry("optimizer.type").cloned() else {
        if let Some(path) = survey.first_under("optimizer.params.") {
            survey.warn(
                &path,
                "ignored with all the other params, as optimizer.type is not set",
            );
        }
        return Ok(None);
    };
    let (optimizer, foreign_keys) = if name.is_word("Adam") || name.is_word("AdamW") {
        (adam(survey, &name)?, vec![ADAGRAD_ONLY])
    } else if name.is_word("Lion") {
        (lion(survey)?, vec![ADAM_ONLY, ADAGRAD_ONLY, &["eps"]])
    } else if name.is_word("Adagrad") {
        (adagrad(survey)?, vec![ADAM_ONLY, &["betas"]])
    } else {
        return Err(name.error(format!(
            "the optimizer {} is not supported; \
             the choices are \"Adam\", \"AdamW\", \"Lion\" and \"Adagrad\"",
            name.shown()
        )));
    };
    for key in foreign_keys.concat() {
        if let Some(entry) = survey.entry(&format!("optimizer.params.{key}")).cloned() {
            let problem = format!("ignored, as {} has no such parameter", name.shown());
            survey.warn(&entry.path, &problem);
        }
    }
    Ok(Some(optimizer))
}

fn adam(survey: &mut Survey, name: &Entry) -> Result<OptimizerConfig, ConfigError> {
    let adam_w_mode = survey.flag("optimizer.params.adam_w_mode", true)?;
    let decoupled_decay = adam_w_mode || name.is_word("AdamW");
    if decoupled_decay && !adam_w_mode {
        survey.warn(
            &name.path,
            "AdamW overrides adam_w_mode = false; use \"Adam\" for L2 decay",
        );
    }
    // With torch_adam, DeepSpeed builds torch.optim.AdamW and so inherits its default decay.
    let is_torch_adamw = survey.flag("optimizer.params.torch_adam", false)? && decoupled_decay;
    Ok(OptimizerConfig::Adam {
        lr: number(survey, "lr", 1e-3)?,
        betas: betas(survey)?,
        eps: number(survey, "eps", 1e-8)?,
        weight_decay: number(
            survey,
            "weight_decay",
            if is_torch_adamw { 0.01 } else { 0.0 },
        )?,
        decoupled_decay,
        bias_correction: survey.flag("optimizer.params.bias_correction", true)?,
    })
}

fn lion(survey: &Survey) -> Result<OptimizerConfig, ConfigError> {
    Ok(OptimizerConfig::Lion {
        lr: number(survey, "lr", 1e-3)?,
        betas: betas(survey)?,
        weight_decay: number(survey, "weight_decay", 0.0)?,
    })
}

fn adagrad(survey: &Survey) -> Result<OptimizerConfig, ConfigError> {
    Ok(OptimizerConfig::Adagrad {
        lr: number(survey, "lr", 1e-2)?,
        lr_decay: number(survey, "lr_decay", 0.0)?,
        eps: number(survey, "eps", 1e-10)?,
        weight_decay: number(survey, "weight_decay", 0.0)?,
        initial_accumulator_value: number(survey, "initial_accumulator_value", 0.0)?,
    })
}

fn hyperparameter(key: &str, entry: &Entry) -> Result<f64, ConfigError> {
    entry.within(Bound::of(key).expect("every key that is read here has a bound"))
}

fn number(survey: &Survey, key: &str, default: f64) -> Result<f64, ConfigError> {
    let given = survey.read(&format!("optimizer.params.{key}"), |entry| {
        hyperparameter(key, entry)
    })?;
    Ok(given.unwrap_or(default))
}

fn betas(survey: &Survey) -> Result<[f64; 2], ConfigError> {
    let given = survey.read("optimizer.params.betas", |entry| {
        match entry.items().as_deref() {
            Some([first, second]) => Ok([
                hyperparameter("betas", first)?,
                hyperparameter("betas", second)?,
            ]),
            _ => Err(entry.expected("two numbers such as [0.9, 0.999]")),
        }
    })?;
    Ok(given.unwrap_or([0.9, 0.999]))
}
