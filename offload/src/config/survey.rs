//! Sorts a document's keys into honoured, without effect, refused and unknown.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::entry::Entry;
use super::keys::{self, Treatment, Trigger, join};
use super::launcher::is_launcher_file;
use super::references::References;
use super::{ConfigError, Notice};

/// Past this many, unknown keys are counted rather than listed.
const MAX_UNKNOWN_KEYS: usize = 20;
/// Finding the nearest key is slow, and a file with more is no config.
const MAX_LOOKED_UP_KEYS: usize = 500;

const TRL_KEYS: [&str; 3] = [
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
    "zero_optimization.stage3_prefetch_bucket_size",
];

#[derive(Default)]
pub struct Survey {
    /// Honoured keys by their present names, with references expanded.
    honoured: BTreeMap<String, Entry>,
    /// By their names, as they were written.
    sections: BTreeMap<String, Entry>,
    without_effect: Vec<String>,
    unknown_keys: usize,
    /// Unknown keys that seem meant for one that decides the training, by that one's name.
    slips: Vec<(String, ConfigError)>,
    notices: Vec<Notice>,
    /// The paths of keys left on "auto".
    pub automatic: Vec<String>,
    /// By the present names of their keys.
    pub refusals: Vec<(String, ConfigError)>,
}

impl Survey {
    pub fn of(document: &Value) -> Result<Survey, ConfigError> {
        let path = if document.get("deepspeed").is_some() {
            "deepspeed"
        } else {
            ""
        };
        let mut root = Entry::new(path, document.get("deepspeed").unwrap_or(document).clone());
        reject_other_files(document, &root)?;
        fill_in_automatic(&mut root)?;
        let mut survey = Survey::default();
        survey.walk("", root, &mut References::new(document, path))?;
        Ok(survey)
    }

    /// The entry of a key that is present, even if it is null or "auto".
    pub fn written(&self, key: &str) -> Option<&Entry> {
        self.honoured.get(key)
    }

    /// The entry of a key that has a value.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.written(key).filter(|entry| entry.is_set())
    }

    /// The honoured keys whose names start with `prefix`, without that.
    pub fn under(&self, prefix: &str) -> impl Iterator<Item = (&str, &Entry)> {
        let all = self.honoured.iter();
        all.filter_map(move |(name, entry)| Some((name.strip_prefix(prefix)?, entry)))
    }

    /// The `type` of the optimizer or the scheduler. DeepSpeed skips a section that lacks it, which
    /// loses its settings.
    pub fn type_of(&mut self, section: &str) -> Result<Option<Entry>, ConfigError> {
        if let Some(given) = self.entry(&join(section, "type")) {
            return Ok(Some(given.clone()));
        }
        let written = self.sections.get(section).cloned();
        let Some(written) = written.filter(|entry| entry.value.is_object()) else {
            return Ok(None);
        };
        let remedy = format!("set {}.type, or remove the section", written.path);
        if let Some(path) = first_setting(&written) {
            return Err(written.error(format!("it has no type, so {path} would be lost; {remedy}")));
        }
        let problem = format!("it is empty, so it chooses no {section}");
        self.warn(&written.path, &format!("{problem}; {remedy}"));
        Ok(None)
    }

    pub fn read<T>(
        &self,
        key: &str,
        convert: impl FnOnce(&Entry) -> Result<T, ConfigError>,
    ) -> Result<Option<T>, ConfigError> {
        self.entry(key).map(convert).transpose()
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool, ConfigError> {
        Ok(self.read(key, Entry::flag)?.unwrap_or(default))
    }

    pub fn warn(&mut self, path: &str, message: &str) {
        self.notices
            .push(Notice::warning(format!("{path}: {message}")));
    }

    pub fn warn_of_monitor(&mut self, fault: &ConfigError) {
        let message = format!("{fault}. That monitor stays off");
        self.notices.push(Notice::warning(message));
    }

    /// Where the config has the key that was meant as well, the unknown one is someone else's.
    pub fn refuse_slips(&self) -> Result<(), ConfigError> {
        let has = |key: &str| self.honoured.contains_key(key) || self.sections.contains_key(key);
        let is_fp16 = self.flag("fp16.enabled", false) != Ok(false);
        let is_idle = |key: &str| !is_fp16 && key.starts_with("fp16.") && key != "fp16.enabled";
        let slip = (self.slips.iter()).find(|slip| !has(&slip.0) && !is_idle(&slip.0));
        slip.map_or(Ok(()), |slip| Err(slip.1.clone()))
    }

    pub fn into_notices(mut self) -> Vec<Notice> {
        if self.unknown_keys > MAX_UNKNOWN_KEYS {
            let unlisted = self.unknown_keys - MAX_UNKNOWN_KEYS;
            self.notices.push(Notice::warning(format!(
                "{unlisted} more unknown keys are ignored"
            )));
        }
        for (heading, paths) in [
            ("these keys have no effect in Offramp", self.without_effect),
            (
                "these keys are still \"auto\" and take their defaults",
                self.automatic,
            ),
        ] {
            if !paths.is_empty() {
                self.notices
                    .push(Notice::info(format!("{heading}: {}", paths.join(", "))));
            }
        }
        self.notices
    }

    fn walk(
        &mut self,
        section: &str,
        mut entry: Entry,
        references: &mut References,
    ) -> Result<(), ConfigError> {
        if entry.value.is_string() {
            entry = expanded(&entry, references)?;
        }
        self.sections.insert(section.to_owned(), entry.clone());
        for (key, child) in children(section, &entry)? {
            match keys::find(section, &key) {
                Some((name, treatment)) => {
                    self.sort(join(section, name), treatment, child, references)?;
                }
                None if is_comment(&key) => {}
                // TRL adds these to a reference model's config, and DeepSpeed skips them too.
                None if TRL_KEYS.contains(&child.path.as_str()) => {
                    self.without_effect.push(child.path);
                }
                None => self.note_unknown(section, &key, &child),
            }
        }
        Ok(())
    }

    fn sort(
        &mut self,
        name: String,
        treatment: Treatment,
        entry: Entry,
        references: &mut References,
    ) -> Result<(), ConfigError> {
        match treatment {
            Treatment::Section if entry.is_auto() => self.honour(name, entry)?,
            Treatment::Section => self.walk(&name, entry, references)?,
            Treatment::Monitor => {
                let switch = entry.children().into_iter().find(|key| key.0 == "enabled");
                let switch = switch.and_then(|(_, switch)| expanded(&switch, references).ok());
                if switch.is_some_and(|switch| is_on(&switch.value))
                    && let Err(fault) = self.walk(&name, entry, references)
                {
                    self.honoured.remove(&join(&name, "enabled"));
                    self.warn_of_monitor(&fault);
                }
            }
            Treatment::Honoured => self.honour(name, expanded(&entry, references)?)?,
            Treatment::NoEffect => {
                self.check_spelling(&name, &entry);
                self.without_effect.push(entry.path);
            }
            Treatment::Refused(trigger, advice) => {
                // A disabled section may hold references that we cannot resolve and do not need.
                let entry = expanded(&entry, references).unwrap_or(entry);
                if is_triggered(trigger, &entry) {
                    let problem = format!("{} is not supported: {advice}", entry.shown());
                    self.refusals.push((name, entry.error(problem)));
                }
                self.without_effect.push(entry.path);
            }
        }
        Ok(())
    }

    fn honour(&mut self, name: String, entry: Entry) -> Result<(), ConfigError> {
        if entry.is_auto() {
            self.automatic.push(entry.path.clone());
        }
        match self.entry(&name) {
            None => {
                self.honoured.insert(name, entry);
            }
            Some(other) if entry.is_set() && !agree(other, &entry) => {
                return Err(entry.error(format!(
                    "{} contradicts {} = {}, another name for the same setting; remove one",
                    entry.shown(),
                    other.path,
                    other.shown()
                )));
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn check_spelling(&mut self, section: &str, entry: &Entry) {
        for (key, child) in entry.children() {
            if keys::has_rows(section) && keys::find(section, &key).is_none() && !is_comment(&key) {
                self.note_unknown(section, &key, &child);
            }
        }
    }

    fn note_unknown(&mut self, section: &str, key: &str, entry: &Entry) {
        self.unknown_keys += 1;
        let meant = (self.unknown_keys <= MAX_LOOKED_UP_KEYS).then(|| keys::suggest(section, key));
        let meant = meant.flatten();
        let hint = meant.as_ref().map(|meant| match meant.rsplit_once('.') {
            Some((outer, inner)) if *meant == join(section, key) => {
                format!("; did you mean {inner} inside a section {outer}?")
            }
            _ => format!("; did you mean {meant}?"),
        });
        let hint = hint.unwrap_or_default();
        let refusal = || {
            entry.error(format!(
                "unknown key, and ignoring it could change the training. Correct or remove it{hint}"
            ))
        };
        if section == "optimizer.params" && !entry.is_null() {
            self.refusals.push((join(section, key), refusal()));
        } else if let Some(meant) =
            meant.filter(|meant| entry.is_set() && keys::is_slip(key, meant))
        {
            self.slips.push((meant, refusal()));
        }
        if self.unknown_keys <= MAX_UNKNOWN_KEYS {
            self.warn(&entry.path, &format!("unknown key, ignored{hint}"));
        }
    }
}

/// Gives the keys that no trainer has filled in their values from `offramp.auto`.
fn fill_in_automatic(root: &mut Entry) -> Result<(), ConfigError> {
    let Some(values) = root.value.pointer("/offramp/auto") else {
        return Ok(());
    };
    let values = Entry::new(join(&root.path, "offramp.auto"), values.clone());
    if values.is_set() && !values.value.is_object() {
        return Err(values.expected("a section such as {\"bf16.enabled\": true}"));
    }
    for (path, entry) in values.children() {
        let pointer = format!("/{}", path.replace('.', "/"));
        match root.value.pointer_mut(&pointer) {
            Some(value) if Entry::new("", value.clone()).is_auto() => *value = entry.value,
            // Trainers drop sections, such as the optimizer of a reference model.
            None if !is_comment(&path) && !is_known(&path) => {
                return Err(entry.error("there is no such key to fill in"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The parameters of schedulers are too many to list, so any of those counts.
fn is_known(path: &str) -> bool {
    let (section, key) = path.rsplit_once('.').unwrap_or(("", path));
    section == "scheduler.params" || keys::find(section, key).is_some()
}

/// Recognises files that are often passed in place of the config that they point to.
fn reject_other_files(document: &Value, root: &Entry) -> Result<(), ConfigError> {
    if is_launcher_file(document) {
        let instead = match document.pointer("/deepspeed_config/deepspeed_config_file") {
            Some(file) => format!("the DeepSpeed config that it names, {file}"),
            None => "a DeepSpeed config (the kind with a zero_optimization section)".to_owned(),
        };
        return Err(ConfigError::new(format!(
            "this is an Accelerate launcher file, meant for `accelerate launch --config_file`; \
             pass {instead} instead"
        )));
    }
    let is_reference = root
        .value
        .as_str()
        .is_some_and(|text| text.starts_with("${"));
    if !root.value.is_object() && !is_reference {
        return Err(root.error(format!(
            "expected the DeepSpeed settings, found {}; if that names a file, pass it instead",
            root.shown()
        )));
    }
    Ok(())
}

fn expanded(entry: &Entry, references: &mut References) -> Result<Entry, ConfigError> {
    let value = references.expand(&entry.value, &entry.path);
    Ok(Entry::new(
        &entry.path,
        value.map_err(|problem| entry.error(problem))?,
    ))
}

fn children(section: &str, entry: &Entry) -> Result<Vec<(String, Entry)>, ConfigError> {
    if entry.value.is_object() || !entry.is_set() || entry.flag() == Ok(false) {
        return Ok(entry.children());
    }
    // The oldest configs switch stage 1 on this way.
    if section == "zero_optimization" && entry.flag() == Ok(true) {
        return Ok(Entry::new(&entry.path, json!({"stage": 1})).children());
    }
    let example = keys::first_honoured(section).unwrap_or("key");
    Err(entry.expected(&format!("a section such as {{\"{example}\": ...}}")))
}

/// The path of the first value in a section, or in the sections inside it, that is not null.
fn first_setting(entry: &Entry) -> Option<String> {
    if !entry.value.is_object() {
        return (!entry.is_null()).then(|| entry.path.clone());
    }
    let children = entry.children().into_iter();
    (children.filter(|(key, _)| !is_comment(key))).find_map(|(_, child)| first_setting(&child))
}

/// JSON has no comments, so people write them as keys.
pub fn is_comment(key: &str) -> bool {
    key.starts_with(['_', '#', '/', '$']) || key == "comment"
}

fn agree(a: &Entry, b: &Entry) -> bool {
    a.value == b.value
        || a.float().is_some_and(|number| b.float() == Some(number))
        || a.flag().is_ok_and(|flag| b.flag() == Ok(flag))
}

fn is_triggered(trigger: Trigger, entry: &Entry) -> bool {
    let is_empty = entry.value == json!({}) || entry.value == json!([]);
    if !entry.is_set() || is_empty {
        return false;
    }
    match trigger {
        Trigger::On => is_on(&entry.value),
        Trigger::Off => entry.flag() != Ok(true),
        Trigger::Present => entry.flag() != Ok(false),
        Trigger::AboveOne => !entry.float().is_some_and(|size| size <= 1.0),
        Trigger::Not(word) => !entry.is_word(word),
    }
}

/// A section without a switch of its own is on if any section inside it is.
fn is_on(value: &Value) -> bool {
    let Some(section) = value.as_object() else {
        let switch = Entry::new("", value.clone());
        return switch.is_set() && switch.flag() != Ok(false);
    };
    match section.get("enabled") {
        Some(switch) => is_on(switch),
        None => section
            .values()
            .any(|inner| inner.is_object() && is_on(inner)),
    }
}
