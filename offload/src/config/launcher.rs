//! Accelerate's launcher files, which name a DeepSpeed config or hold its main settings.

use std::path::Path;

use serde_json::{Value, json};

use super::entry::Entry;
use super::resolve::{path, resolve};
use super::survey::Survey;
use super::syntax::{self, Format};
use super::{Config, ConfigError, Notice, text};

pub(super) fn is_launcher_file(document: &Value) -> bool {
    document.get("compute_environment").is_some() || document.get("distributed_type").is_some()
}

/// Reads a config, or what a job under this launcher file would get. The world size defaults to
/// the launcher file's, or 1.
pub fn read_any(file: &Path, world_size: Option<u64>) -> Result<Config, ConfigError> {
    let parsed = text::read(file).and_then(|(text, _)| {
        let text = text::normalize(&text);
        syntax::parse(&text, Format::of(file, &text))
    });
    match parsed {
        Ok(document) if is_launcher_file(&document) => read_launcher(&document, world_size)
            .map_err(|error| match error.file {
                Some(_) => error,
                None => error.in_file(file),
            }),
        _ => Config::from_path(file, world_size.unwrap_or(1)),
    }
}

fn read_launcher(document: &Value, world_size: Option<u64>) -> Result<Config, ConfigError> {
    let entry = |key: &str| {
        let value = key.split('.').fold(document, |section, key| &section[key]);
        Entry::new(key, value.clone())
    };
    let kind = entry("distributed_type");
    if !kind.is_word("DEEPSPEED") {
        return Err(kind.expected("DEEPSPEED, without which Accelerate does not use Offramp"));
    }
    let processes = Some(entry("num_processes")).filter(Entry::is_set);
    let processes = processes.map(|count| count.count()).transpose()?;
    let world_size = world_size.or(processes).unwrap_or(1);
    let own = |key: &str| entry(&format!("deepspeed_config.{key}"));
    let named = own("deepspeed_config_file");
    let mut config = match named.is_set() {
        true => Config::from_path(&path(&named, "a file's path")?, world_size)?,
        false => {
            let or = |key, default: Value| {
                Some(own(key).value)
                    .filter(|v| !v.is_null())
                    .unwrap_or(default)
            };
            let offload = |part| {
                json!({
                    "device": own(&format!("offload_{part}_device")).value,
                    "nvme_path": own(&format!("offload_{part}_nvme_path")).value,
                })
            };
            let precision = entry("mixed_precision");
            let mut settings = json!({
                "gradient_accumulation_steps": own("gradient_accumulation_steps").value,
                "bf16": {"enabled": precision.is_word("bf16")},
                "fp16": {"enabled": precision.is_word("fp16")},
                "zero_optimization": {
                    "stage": or("zero_stage", json!(2)),
                    "offload_optimizer": offload("optimizer"),
                    "offload_param": offload("param"),
                },
            });
            settings["gradient_clipping"] = or("gradient_clipping", json!("auto"));
            resolve(Survey::of(&settings)?, world_size)?
        }
    };
    config.notices.push(Notice::info(
        "this is an Accelerate launcher file; \
         start the job with `offramp exec accelerate launch --config_file`",
    ));
    Ok(config)
}
