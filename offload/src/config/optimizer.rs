//! The `optimizer` section.

use super::entry::Entry;
use super::survey::Survey;
use super::{ConfigError, OptimizerConfig};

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
    if !name.is_word("Adam") && !name.is_word("AdamW") {
        return Err(name.error(format!(
            "the optimizer {} is not supported; the choices are \"Adam\" and \"AdamW\"",
            name.shown()
        )));
    }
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
    let number = |key: &str, default| {
        let given = survey.read(&format!("optimizer.params.{key}"), Entry::non_negative)?;
        Ok::<_, ConfigError>(given.unwrap_or(default))
    };
    Ok(Some(OptimizerConfig {
        lr: number("lr", 1e-3)?,
        betas: survey
            .read("optimizer.params.betas", betas)?
            .unwrap_or([0.9, 0.999]),
        eps: number("eps", 1e-8)?,
        weight_decay: number("weight_decay", if is_torch_adamw { 0.01 } else { 0.0 })?,
        decoupled_decay,
        bias_correction: survey.flag("optimizer.params.bias_correction", true)?,
    }))
}

fn betas(entry: &Entry) -> Result<[f64; 2], ConfigError> {
    match entry.items().as_deref() {
        Some([first, second]) => Ok([first.fraction()?, second.fraction()?]),
        _ => Err(entry.expected("two numbers such as [0.9, 0.999]")),
    }
}
