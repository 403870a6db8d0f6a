//! The reader's one error.

use std::path::{Path, PathBuf};

use serde::Serialize;

/// Why a config cannot be used. It displays as `file: key: problem`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, thiserror::Error)]
#[error("{}{problem}", self.location())]
pub struct ConfigError {
    /// The file, if the config came from one.
    pub file: Option<PathBuf>,
    /// The dotted path of the key at fault, as the config spells it.
    pub key: Option<String>,
    /// What is wrong, and how to fix it.
    pub problem: String,
}

impl ConfigError {
    pub(super) fn new(problem: impl Into<String>) -> ConfigError {
        ConfigError {
            file: None,
            key: None,
            problem: problem.into(),
        }
    }

    pub(super) fn at(key: &str, problem: impl Into<String>) -> ConfigError {
        ConfigError {
            key: Some(key.to_owned()),
            ..ConfigError::new(problem)
        }
    }

    pub(super) fn in_file(self, file: &Path) -> ConfigError {
        ConfigError {
            file: Some(file.to_owned()),
            ..self
        }
    }

    fn location(&self) -> String {
        let file = self.file.as_ref().map(|file| file.display().to_string());
        file.iter()
            .chain(&self.key)
            .map(|part| format!("{part}: "))
            .collect()
    }
}
