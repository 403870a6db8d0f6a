//! The `csv_monitor`, `tensorboard` and `wandb` sections.

use std::path::PathBuf;

use super::entry::Entry;
use super::resolve::path;
use super::survey::Survey;
use super::{ConfigError, Monitor};

pub fn read(survey: &mut Survey) -> Vec<Monitor> {
    let mut monitors = Vec::new();
    for section in ["csv_monitor", "tensorboard", "wandb"] {
        match read_section(survey, section) {
            Ok(monitor) => monitors.extend(monitor),
            Err(fault) => survey.warn_of_monitor(&fault),
        }
    }
    monitors
}

fn read_section(survey: &Survey, section: &str) -> Result<Option<Monitor>, ConfigError> {
    if !survey.flag(&format!("{section}.enabled"), false)? {
        return Ok(None);
    }
    let given = |key| {
        let entry = survey.entry(&format!("{section}.{key}"));
        entry.filter(|entry| !entry.is_word(""))
    };
    let name = |key| given(key).map(Entry::name);
    let folder = || -> Result<PathBuf, ConfigError> {
        let root = given("output_path").map(|entry| path(entry, "a folder's path"));
        let job = name("job_name").unwrap_or_else(|| "DeepSpeedJobName".to_owned());
        Ok(root.transpose()?.unwrap_or_default().join(job))
    };
    Ok(Some(match section {
        "csv_monitor" => Monitor::Csv { folder: folder()? },
        "tensorboard" => Monitor::Tensorboard { folder: folder()? },
        _ => Monitor::Wandb {
            project: name("project").unwrap_or_else(|| "deepspeed".to_owned()),
            group: name("group"),
            team: name("team"),
        },
    }))
}
