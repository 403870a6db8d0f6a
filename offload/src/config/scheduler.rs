//! The `scheduler` section.

use serde_json::{Map, Value};

use super::entry::{Entry, MAX_COUNT};
use super::keys::nearest;
use super::survey::{Survey, is_comment};
use super::{ConfigError, SchedulerConfig};
use crate::optim::Bound;

/// DeepSpeed's schedulers and their parameters. All take `last_batch_iteration` as well.
const DEEPSPEED_SCHEDULERS: [(&str, &str); 5] = [
    (
        "WarmupLR",
        "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type",
    ),
    (
        "WarmupDecayLR",
        "total_num_steps warmup_min_lr warmup_max_lr warmup_num_steps warmup_type",
    ),
    (
        "WarmupCosineLR",
        "total_num_steps warmup_min_ratio warmup_num_steps cos_min_ratio warmup_type",
    ),
    (
        "OneCycle",
        "cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size
         cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum
         cycle_min_mom cycle_max_mom decay_mom_rate",
    ),
    (
        "LRRangeTest",
        "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate
         lr_range_test_staircase",
    ),
];

/// The classes of `torch.optim.lr_scheduler`, which check their own parameters.
const TORCH_SCHEDULERS: &str = "ChainedScheduler ConstantLR CosineAnnealingLR
    CosineAnnealingWarmRestarts CyclicLR ExponentialLR LambdaLR LinearLR MultiStepLR
    MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR StepLR";

const REQUIRED: [&str; 3] = ["total_num_steps", "cycle_min_lr", "cycle_max_lr"];

/// The name of each of DeepSpeed's schedulers, and all of its parameters.
fn deepspeed_schedulers() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    DEEPSPEED_SCHEDULERS.into_iter().map(|(name, own)| {
        let all = own.split_whitespace().chain(["last_batch_iteration"]);
        (name, all.collect())
    })
}

/// The least value of a number among those parameters, in a config or in a script.
pub fn scheduler_minimum(key: &str) -> i8 {
    match key {
        "cycle_first_step_size" | "lr_range_test_step_size" => 1,
        "last_batch_iteration" => -1,
        // Trainer fills in 0 warm-up steps by default.
        _ => 0,
    }
}

pub fn read(survey: &mut Survey) -> Result<Option<SchedulerConfig>, ConfigError> {
    let Some(class) = survey.type_of("scheduler")? else {
        return Ok(None);
    };
    let name = class_name(&class)?;
    let given = survey
        .read("scheduler.params", entries)?
        .unwrap_or_default();
    let params = match deepspeed_schedulers().find(|known| known.0 == name) {
        Some((_, accepted)) => {
            let params = deepspeed_params(survey, name, &accepted, &given)?;
            check_required(&class, &accepted, &given)?;
            params
        }
        None => torch_params(survey, &given)?,
    };
    Ok(Some(SchedulerConfig {
        name: name.to_owned(),
        params,
    }))
}

fn class_name(class: &Entry) -> Result<&'static str, ConfigError> {
    let deepspeed = DEEPSPEED_SCHEDULERS.map(|known| known.0);
    let names = || {
        deepspeed
            .into_iter()
            .chain(TORCH_SCHEDULERS.split_whitespace())
    };
    names().find(|name| class.is_word(name)).ok_or_else(|| {
        let meant = class.value.as_str().and_then(|word| nearest(word, names()));
        class.error(format!(
            "{} is not one of {} or a class of torch.optim.lr_scheduler{}",
            class.shown(),
            deepspeed.join(", "),
            meant
                .map(|name| format!("; did you mean {name}?"))
                .unwrap_or_default()
        ))
    })
}

fn entries(params: &Entry) -> Result<Vec<(String, Entry)>, ConfigError> {
    if !params.value.is_object() {
        return Err(params.expected("a section with the scheduler's arguments"));
    }
    Ok(params.children())
}

fn deepspeed_params(
    survey: &mut Survey,
    name: &str,
    accepted: &[&str],
    given: &[(String, Entry)],
) -> Result<Map<String, Value>, ConfigError> {
    let mut params = Map::new();
    for (key, entry) in given {
        if !accepted.contains(&key.as_str()) {
            if !entry.is_set() || is_comment(key) {
                continue;
            }
            let hint = nearest(key, accepted.iter().copied());
            let hint = hint.map(|meant| format!("; did you mean {meant}?"));
            return Err(entry.error(format!(
                "{name} has no such parameter. Correct or remove it{}",
                hint.unwrap_or_default()
            )));
        } else if entry.is_set() {
            params.insert(key.clone(), typed(key, entry)?);
        } else if key == "warmup_max_lr" {
            // None is not the default here: it means the optimizer's own rate.
            params.insert(key.clone(), Value::Null);
        } else if entry.is_auto() && key == "total_num_steps" {
            let consequence = "the rate holds after the warm-up and never decays";
            survey.warn(
                &entry.path,
                &format!("still \"auto\", so {consequence}; set a number"),
            );
        } else if entry.is_auto() {
            survey.automatic.push(entry.path.clone());
        }
    }
    let steps = |key| params.get(key).and_then(Value::as_u64);
    let warmup = steps("warmup_num_steps").unwrap_or(1000);
    if let Some(total) = steps("total_num_steps").filter(|&total| total < warmup) {
        let message = format!("total_num_steps ({total}) ends within the {warmup} warm-up steps");
        survey.warn("scheduler.params", &message);
    }
    Ok(params)
}

fn check_required(
    class: &Entry,
    accepted: &[&str],
    given: &[(String, Entry)],
) -> Result<(), ConfigError> {
    for required in REQUIRED.iter().filter(|key| accepted.contains(key)) {
        let can_be_auto = *required == "total_num_steps";
        let is_usable = |entry: &Entry| entry.is_set() || (can_be_auto && entry.is_auto());
        if !given
            .iter()
            .any(|(key, entry)| key == required && is_usable(entry))
        {
            return Err(class.error(format!(
                "{} needs a number for scheduler.params.{required}",
                class.shown()
            )));
        }
    }
    Ok(())
}

/// Stricter than the classes in the Python package, which also take fractional steps and
/// momenta of 1 and more from a script, as DeepSpeed's do.
fn typed(key: &str, entry: &Entry) -> Result<Value, ConfigError> {
    let least = scheduler_minimum(key);
    Ok(match key {
        "warmup_min_lr"
        | "warmup_max_lr"
        | "cycle_min_lr"
        | "cycle_max_lr"
        | "lr_range_test_min_lr" => per_group(entry, Entry::non_negative)?,
        "cycle_min_mom" | "cycle_max_mom" => per_group(entry, Entry::fraction)?,
        "total_num_steps" => entry.count()?.into(),
        "last_batch_iteration" if entry.float() == Some(least.into()) => least.into(),
        "warmup_num_steps"
        | "cycle_first_step_size"
        | "cycle_second_step_size"
        | "cycle_first_stair_count"
        | "cycle_second_stair_count"
        | "decay_step_size"
        | "lr_range_test_step_size"
        | "last_batch_iteration" => entry.whole(least.max(0) as u64, MAX_COUNT)?.into(),
        "cycle_momentum" | "lr_range_test_staircase" => entry.flag()?.into(),
        "warmup_type" => entry
            .choice(
                "\"log\" or \"linear\"",
                &[("log", "log"), ("linear", "linear")],
            )?
            .into(),
        _ => entry.non_negative()?.into(),
    })
}

/// One number for all parameter groups, or a list with one for each.
fn per_group(
    entry: &Entry,
    number: fn(&Entry) -> Result<f64, ConfigError>,
) -> Result<Value, ConfigError> {
    match entry.items() {
        Some(items) => items.iter().map(number).collect(),
        None => Ok(number(entry)?.into()),
    }
}

fn torch_params(
    survey: &mut Survey,
    given: &[(String, Entry)],
) -> Result<Map<String, Value>, ConfigError> {
    let mut params = Map::new();
    for (key, entry) in given {
        if entry.is_auto() {
            survey.automatic.push(entry.path.clone());
        } else {
            params.insert(key.clone(), inferred(entry)?);
        }
    }
    Ok(params)
}

/// The Python value that an entry spells, for a parameter whose type we do not know.
fn inferred(entry: &Entry) -> Result<Value, ConfigError> {
    if let Some(items) = entry.items() {
        return items.iter().map(inferred).collect();
    }
    if entry.float().is_some() {
        let number = entry.within(Bound::Finite)?;
        let is_whole = number.fract() == 0.0 && number.abs() <= MAX_COUNT as f64;
        return Ok(if is_whole {
            (number as i64).into()
        } else {
            number.into()
        });
    }
    if entry.is_null() {
        return Ok(Value::Null);
    }
    Ok(entry
        .flag()
        .map_or_else(|_| entry.value.clone(), Value::Bool))
}
