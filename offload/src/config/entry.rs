//! One key's value, read as the type that the key needs however it was spelled.

use serde_json::Value;

use super::ConfigError;
use super::keys::join;
use crate::optim::Bound;

const BYTE_UNITS: [(&str, u64); 10] = [
    ("", 1),
    ("B", 1),
    ("kB", 1_000),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
    ("KiB", 1 << 10),
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
];

/// Above this, an `f64` no longer holds every integer.
pub const MAX_COUNT: u64 = 1 << 53;

#[derive(Clone)]
pub struct Entry {
    /// The key's path as the config spells it.
    pub path: String,
    pub value: Value,
}

impl Entry {
    pub fn new(path: impl Into<String>, value: Value) -> Entry {
        Entry {
            path: path.into(),
            value,
        }
    }

    pub fn error(&self, problem: impl Into<String>) -> ConfigError {
        ConfigError::at(&self.path, problem)
    }

    pub fn expected(&self, what: &str) -> ConfigError {
        self.error(format!("expected {what}, found {}", self.shown()))
    }

    /// The value for a message, cut short if it is long.
    pub fn shown(&self) -> String {
        let whole = self.value.to_string();
        let start = format!("{whole:.80}");
        if start == whole { whole } else { start + "..." }
    }

    /// The value as text. A name such as 42 is a number to YAML.
    pub fn name(&self) -> String {
        let text = self.value.as_str();
        text.map_or_else(|| self.value.to_string(), str::to_owned)
    }

    pub fn is_word(&self, word: &str) -> bool {
        self.value
            .as_str()
            .is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
    }

    pub fn is_auto(&self) -> bool {
        self.is_word("auto")
    }

    pub fn is_null(&self) -> bool {
        self.value.is_null() || self.is_word("none") || self.is_word("null")
    }

    pub fn is_set(&self) -> bool {
        !self.is_auto() && !self.is_null()
    }

    pub fn flag(&self) -> Result<bool, ConfigError> {
        let says = |words: [&str; 3]| words.iter().any(|word| self.is_word(word));
        match self.value {
            Value::Bool(flag) => Ok(flag),
            _ if says(["true", "yes", "on"]) || self.float() == Some(1.0) => Ok(true),
            _ if says(["false", "no", "off"]) || self.float() == Some(0.0) => Ok(false),
            _ => Err(self.expected("true or false")),
        }
    }

    /// The value as a number, which may be infinite or NaN.
    pub fn float(&self) -> Option<f64> {
        match &self.value {
            Value::String(text) => parse_number(text),
            other => other.as_f64(),
        }
    }

    /// A finite number that passes `accept`, which `what` puts into words.
    pub fn number(&self, what: &str, accept: impl Fn(f64) -> bool) -> Result<f64, ConfigError> {
        self.float()
            .filter(|&number| number.is_finite() && accept(number))
            .ok_or_else(|| self.expected(what))
    }

    pub fn within(&self, bound: Bound) -> Result<f64, ConfigError> {
        let what = match bound {
            Bound::Finite => "a finite number",
            Bound::NonNegative => "a finite number of at least 0",
            Bound::Fraction => "a number of at least 0 and below 1",
        };
        self.number(what, |number| bound.admits(number))
    }

    pub fn non_negative(&self) -> Result<f64, ConfigError> {
        self.within(Bound::NonNegative)
    }

    pub fn fraction(&self) -> Result<f64, ConfigError> {
        self.within(Bound::Fraction)
    }

    pub fn whole(&self, min: u64, max: u64) -> Result<u64, ConfigError> {
        let limit = if max == MAX_COUNT {
            "2^53".to_owned()
        } else {
            max.to_string()
        };
        self.number(&format!("a whole number from {min} to {limit}"), |number| {
            number.fract() == 0.0 && (min as f64..=max as f64).contains(&number)
        })
        .map(|number| number as u64)
    }

    pub fn count(&self) -> Result<u64, ConfigError> {
        self.whole(1, MAX_COUNT)
    }

    pub fn bytes(&self) -> Result<u64, ConfigError> {
        let with_unit = |text: &str| {
            let amount = text.trim().trim_end_matches(char::is_alphabetic);
            let unit = &text.trim()[amount.len()..];
            let (_, scale) = BYTE_UNITS
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(unit))?;
            Some(parse_number(amount)? * *scale as f64)
        };
        self.value
            .as_str()
            .map_or(self.value.as_f64(), with_unit)
            .filter(|bytes| (1.0..=MAX_COUNT as f64).contains(bytes))
            .map(|bytes| bytes.round() as u64)
            .ok_or_else(|| {
                self.expected("a number of bytes or a size such as \"24GiB\" or \"512 MB\"")
            })
    }

    /// The meaning of the word that the value spells, in any letter case.
    pub fn choice<T: Copy>(&self, what: &str, words: &[(&str, T)]) -> Result<T, ConfigError> {
        let chosen = words.iter().find(|(word, _)| self.is_word(word));
        chosen
            .map(|&(_, meaning)| meaning)
            .ok_or_else(|| self.expected(what))
    }

    /// The keys and entries of a section. Any other value has none.
    pub fn children(&self) -> Vec<(String, Entry)> {
        let contents = self.value.as_object().into_iter().flatten();
        contents
            .map(|(key, value)| {
                (
                    key.clone(),
                    Entry::new(join(&self.path, key), value.clone()),
                )
            })
            .collect()
    }

    /// The items of a list. YAML leaves a Python tuple as text, so that counts as a list too.
    pub fn items(&self) -> Option<Vec<Entry>> {
        let values = match &self.value {
            Value::Array(values) => values.clone(),
            Value::String(text) => {
                let inner = text
                    .trim()
                    .strip_prefix(['(', '['])?
                    .strip_suffix([')', ']'])?;
                if inner.contains(['(', '[']) {
                    return None;
                }
                inner
                    .split_terminator(',')
                    .map(|item| item.trim().into())
                    .collect()
            }
            _ => return None,
        };
        let item = |(index, value)| Entry::new(format!("{}[{index}]", self.path), value);
        Some(values.into_iter().enumerate().map(item).collect())
    }
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().replace('_', "").parse().ok()
}
