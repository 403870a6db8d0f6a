//! The `csv_monitor`, `tensorboard` and `wandb` sections.

use std::path::{Component, Path, PathBuf};

use super::entry::Entry;
use super::resolve::path;
use super::survey::Survey;
use super::{ConfigError, Monitor};

pub fn read(survey: &mut Survey) -> Result<Vec<Monitor>, ConfigError> {
    let mut monitors = Vec::new();
    for section in ["csv_monitor", "tensorboard", "wandb"] {
        match survey.flag(&format!("{section}.enabled"), false) {
            Ok(false) => {}
            Ok(true) if section == "wandb" => monitors.push(wandb(survey)),
            Ok(true) => match root_and_job(survey, section) {
                Ok((root, job)) => {
                    check_job_folder(section, &root, &job)?;
                    let folder = root.join(job);
                    monitors.push(match section {
                        "csv_monitor" => Monitor::Csv { folder },
                        _ => Monitor::Tensorboard { folder },
                    });
                }
                Err(fault) => survey.warn_of_monitor(&fault),
            },
            Err(fault) => survey.warn_of_monitor(&fault),
        }
    }
    Ok(monitors)
}

fn wandb(survey: &Survey) -> Monitor {
    let name = |key| given(survey, "wandb", key).map(Entry::name);
    Monitor::Wandb {
        project: name("project").unwrap_or_else(|| "deepspeed".to_owned()),
        group: name("group"),
        team: name("team"),
    }
}

fn given<'a>(survey: &'a Survey, section: &str, key: &str) -> Option<&'a Entry> {
    let entry = survey.entry(&format!("{section}.{key}"));
    entry.filter(|entry| !entry.is_word(""))
}

fn root_and_job(survey: &Survey, section: &str) -> Result<(PathBuf, PathBuf), ConfigError> {
    let root = given(survey, section, "output_path").map(|entry| path(entry, "a folder's path"));
    let job = given(survey, section, "job_name").map(Entry::name);
    let job = job.as_deref().unwrap_or("DeepSpeedJobName").into();
    Ok((root.transpose()?.unwrap_or_default(), job))
}

/// Neither its name nor a link may take the job's folder out of `output_path`.
fn check_job_folder(section: &str, root: &Path, job: &Path) -> Result<(), ConfigError> {
    let root = Path::new(".").join(root);
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    let leads_out = |place: PathBuf| match (place.canonicalize(), root.canonicalize()) {
        (Ok(place), Ok(root)) => !place.starts_with(root),
        _ => place.is_symlink(),
    };
    // TensorBoard takes these for the marks of a URL.
    let is_url = ["://", "::"].map(|mark| job.to_string_lossy().contains(mark)) != [false; 2];
    if !is_url
        && job.components().all(is_plain)
        && !job.ancestors().map(|at| root.join(at)).any(leads_out)
    {
        return Ok(());
    }
    Err(ConfigError::at(
        &format!("{section}.job_name"),
        format!(
            "{job:?} is not a folder inside output_path. Give it a plain name that is no link, and \
             put the place in output_path"
        ),
    ))
}
