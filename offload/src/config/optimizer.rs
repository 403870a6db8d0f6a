//! The `optimizer` section.

use serde_json::{Map, Value, json};

use super::entry::Entry;
use super::survey::Survey;
use super::{ConfigError, ExternalOptimizer, OptimizerConfig};
use crate::optim::Bound;

const ADAM_BETAS: [f64; 2] = [0.9, 0.999];
const ADAM_EPS: f64 = 1e-8;
const ADAM_KEYS: &str = "lr betas eps weight_decay adam_w_mode bias_correction torch_adam amsgrad";
/// Each type, and its params. The engine has kernels for the first four.
#[rustfmt::skip]
const TYPES: [(&str, &str); 12] = [
    ("Adam", ADAM_KEYS),
    ("AdamW", ADAM_KEYS),
    ("Lion", "lr betas weight_decay"),
    ("Adagrad", "lr eps weight_decay lr_decay initial_accumulator_value"),
    ("Muon", "lr muon_lr adam_lr momentum betas eps weight_decay adam_w_mode"),
    ("SGD", "lr momentum dampening nesterov weight_decay"),
    ("RMSprop", "lr alpha eps momentum centered weight_decay"),
    ("Adafactor", "lr beta2_decay eps d weight_decay"),
    ("NAdam", "lr betas eps momentum_decay weight_decay decoupled_weight_decay"),
    ("RAdam", "lr betas eps weight_decay decoupled_weight_decay"),
    ("Adamax", "lr betas eps weight_decay"),
    ("Adadelta", "lr rho eps weight_decay"),
];

/// At most one of the two.
type Chosen = (Option<OptimizerConfig>, Option<ExternalOptimizer>);

pub fn read(survey: &mut Survey) -> Result<Chosen, ConfigError> {
    let Some(given) = survey.type_of("optimizer")? else {
        return Ok((None, None));
    };
    let Some((name, keys)) = TYPES.into_iter().find(|known| given.is_word(known.0)) else {
        return Err(given.error(format!(
            "the optimizer {} is not supported; the choices are {}. The script may pass any other \
             to initialize",
            given.shown(),
            TYPES.map(|known| known.0).join(", ")
        )));
    };
    let set = survey
        .under("optimizer.params.")
        .filter(|one| one.1.is_set());
    let (own, foreign): (Vec<_>, Vec<_>) = set
        .map(|(key, entry)| (key.to_owned(), entry.clone()))
        .partition(|(key, _)| keys.split(' ').any(|known| known == key));
    for (key, entry) in foreign {
        let problem = format!("{} has no such parameter", given.shown());
        if asks_for_something(survey, &key, &entry) {
            return Err(entry.error(format!("{problem}; remove it")));
        }
        if key != "amsgrad" {
            survey.warn(&entry.path, &format!("ignored, as {problem}"));
        }
    }
    Ok(match name {
        "Adam" | "AdamW" => match adam(survey, &given)? {
            adam if survey.flag("optimizer.params.amsgrad", false)? => {
                (None, Some(amsgrad(adam, &given)?))
            }
            adam => (Some(adam), None),
        },
        "Lion" => (Some(lion(survey)?), None),
        "Adagrad" => (Some(adagrad(survey)?), None),
        _ => {
            let typed = |(key, entry): (String, Entry)| {
                argument(survey, name, &key, &entry).map(|value| (key, value))
            };
            let params = own.into_iter().map(typed).collect::<Result<_, _>>()?;
            (None, Some(ExternalOptimizer { name, params }))
        }
    })
}

/// False for a switch that is off, and for Adam's defaults, which trainers put in for "auto".
fn asks_for_something(survey: &Survey, key: &str, entry: &Entry) -> bool {
    match key {
        "torch_adam" => false,
        "betas" => betas(survey) != Ok(ADAM_BETAS),
        "eps" => entry.float() != Some(ADAM_EPS),
        "adam_w_mode" | "bias_correction" => true,
        _ => entry.flag() != Ok(false),
    }
}

fn argument(survey: &Survey, name: &str, key: &str, entry: &Entry) -> Result<Value, ConfigError> {
    Ok(match key {
        "betas" => json!(betas(survey)?),
        "eps" if name == "Adafactor" => match entry.items().as_deref() {
            Some([first, second]) => {
                let first = first.is_set().then(|| first.non_negative()).transpose()?;
                json!([first, second.non_negative()?])
            }
            _ => return Err(entry.expected("two numbers such as [1e-30, 0.001]")),
        },
        "adam_w_mode" | "nesterov" | "centered" | "decoupled_weight_decay" => entry.flag()?.into(),
        "beta2_decay" => entry.within(Bound::Finite)?.into(),
        _ => entry.within(Bound::NonNegative)?.into(),
    })
}

fn amsgrad(adam: OptimizerConfig, name: &Entry) -> Result<ExternalOptimizer, ConfigError> {
    let OptimizerConfig::Adam {
        lr,
        betas,
        eps,
        weight_decay,
        decoupled_decay,
        bias_correction: true,
    } = adam
    else {
        return Err(name.error("amsgrad needs bias_correction"));
    };
    let params = [
        ("lr", json!(lr)),
        ("betas", json!(betas)),
        ("eps", json!(eps)),
        ("weight_decay", json!(weight_decay)),
        ("amsgrad", json!(true)),
    ];
    Ok(ExternalOptimizer {
        name: if decoupled_decay { "AdamW" } else { "Adam" },
        params: Map::from_iter(params.map(|(key, value)| (key.to_owned(), value))),
    })
}

fn adam(survey: &Survey, name: &Entry) -> Result<OptimizerConfig, ConfigError> {
    let adam_w_mode = survey.flag("optimizer.params.adam_w_mode", true)?;
    let decoupled_decay = adam_w_mode || name.is_word("AdamW");
    if decoupled_decay && !adam_w_mode {
        return Err(name.error(
            "\"AdamW\" contradicts adam_w_mode = false; remove that, or use \"Adam\" for L2 decay",
        ));
    }
    // With torch_adam, DeepSpeed builds torch.optim.AdamW and so inherits its default decay.
    let is_torch_adamw = survey.flag("optimizer.params.torch_adam", false)? && decoupled_decay;
    Ok(OptimizerConfig::Adam {
        lr: number(survey, "lr", 1e-3)?,
        betas: betas(survey)?,
        eps: number(survey, "eps", ADAM_EPS)?,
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
    Ok(given.unwrap_or(ADAM_BETAS))
}
