//! From text to a tree, without duplicate keys and within the nesting limit.

use std::cell::OnceCell;
use std::fmt;
use std::path::Path;

use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};
use serde_saphyr::options::{AliasLimits, DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::keys::join;
use super::{ConfigError, MAX_DEPTH, hjson};

/// How many keys and values YAML aliases may expand to.
const MAX_ALIASED_EVENTS: usize = 100_000;

/// How much text a YAML document may hold once its aliases are expanded.
const MAX_ALIASED_BYTES: usize = 8 << 20;

#[derive(Clone, Copy)]
pub enum Format {
    /// Includes plain JSON.
    Hjson,
    Yaml,
}

impl Format {
    pub fn of(path: &Path, text: &str) -> Format {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("json" | "jsonc" | "json5" | "hjson") => Format::Hjson,
            Some("yaml" | "yml") => Format::Yaml,
            _ if first_line(text).is_some_and(|line| line.starts_with(['{', '/'])) => Format::Hjson,
            _ => Format::Yaml,
        }
    }
}

fn first_line(text: &str) -> Option<&str> {
    let mut lines = text.lines().map(str::trim);
    lines.find(|line| !line.is_empty() && !line.starts_with('#') && !line.starts_with("//"))
}

/// Parses a document whose top level is a set of keys.
pub fn parse(text: &str, format: Format) -> Result<Value, ConfigError> {
    if first_line(text).is_none() {
        return Err(ConfigError::new("the config is empty"));
    }
    let parsed = match format {
        Format::Hjson => hjson::parse(text),
        Format::Yaml => parse_yaml(text),
    };
    let document = parsed.map_err(ConfigError::new)?;
    match document.duplicate {
        Some(path) => Err(ConfigError::at(&path, "this key appears twice; remove one")),
        None => Ok(document.root),
    }
}

fn parse_yaml(text: &str) -> Result<Document, String> {
    let mut alias_limits = AliasLimits::default();
    alias_limits.max_total_replayed_events = MAX_ALIASED_EVENTS;
    let options = serde_saphyr::options! {
        alias_limits: alias_limits,
        budget: serde_saphyr::budget! { max_total_scalar_bytes: MAX_ALIASED_BYTES },
        // `Tree` reports duplicates, because it knows their paths.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        strict_booleans: true,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| match error.to_string() {
        cause if cause.contains("budget breached") => {
            format!("the YAML expands past a limit: {cause}")
        }
        cause => format!("not a YAML file of keys and values: {cause}"),
    })
}

/// A parsed file. A plain `Value` would keep the last of two duplicate keys and turn NaN into null.
pub struct Document {
    pub root: Value,
    /// The path of the first key that appears twice.
    pub duplicate: Option<String>,
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Document, D::Error> {
        let duplicate = OnceCell::new();
        // Asking for a map also admits Hjson's top level without braces.
        let root = deserializer.deserialize_map(Tree {
            path: "",
            depth: 0,
            duplicate: &duplicate,
        })?;
        Ok(Document {
            root,
            duplicate: duplicate.into_inner(),
        })
    }
}

/// Builds the value at `path`.
#[derive(Clone, Copy)]
struct Tree<'a> {
    path: &'a str,
    depth: usize,
    duplicate: &'a OnceCell<String>,
}

impl<'a> Tree<'a> {
    fn child(self, path: &'a str) -> Tree<'a> {
        Tree {
            path,
            depth: self.depth + 1,
            ..self
        }
    }
}

impl<'de> DeserializeSeed<'de> for Tree<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth > MAX_DEPTH {
            return Err(de::Error::custom(format_args!(
                "{:.80} nests deeper than the limit of {MAX_DEPTH} levels",
                self.path
            )));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Tree<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a config value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.child(self.path))? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut section = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            // Cut short, or one huge key would be copied for every value beneath it.
            let path = join(self.path, &format!("{key:.64}"));
            let value = access.next_value_seed(self.child(&path))?;
            if section.insert(key, value).is_some() {
                self.duplicate.get_or_init(|| path);
            }
        }
        Ok(section.into())
    }
}
