//! The config reader, through its public interface.

mod formats;
mod keys;
mod limits;
mod properties;
mod settings;

use offramp::config::{Config, ConfigError, Level};

fn try_read(json: impl ToString) -> Result<Config, ConfigError> {
    Config::from_json(&json.to_string(), 1)
}

#[track_caller]
fn read(json: impl ToString) -> Config {
    try_read(json).unwrap()
}

fn read_file(name: &str, contents: impl AsRef<[u8]>) -> Result<Config, ConfigError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, contents).unwrap();
    Config::from_path(&path, 1)
}

/// A config that holds only `value`, given as text, at a dotted path. An optimizer gets a type.
fn only(path: &str, value: &str) -> String {
    path.rsplit('.').fold(value.to_owned(), |inner, key| {
        let inner = match key == "optimizer" && path != "optimizer.type" {
            true => inner.replacen('{', r#"{"type": "Adam", "#, 1),
            false => inner,
        };
        format!("{{\"{key}\": {inner}}}")
    })
}

fn notices(config: &Config, level: Level) -> Vec<&str> {
    let of_level = config.notices.iter().filter(|notice| notice.level == level);
    of_level.map(|notice| notice.message.as_str()).collect()
}

#[track_caller]
fn assert_fails(result: Result<Config, ConfigError>, fragments: &[&str]) {
    let message = result.unwrap_err().to_string();
    for fragment in fragments {
        assert!(
            message.contains(fragment),
            "{fragment:?} is not in {message:?}"
        );
    }
}
