//! `${a.b}` references, as Hydra and OmegaConf write them.
//!
//! They are expanded only where a value is used, because the rest of a larger file often holds
//! references that only its own program can resolve.

use serde_json::Value;

use super::keys::join;

/// How many references and levels of nesting one expansion may pass through.
const MAX_STEPS: usize = 64;

/// How many bytes all of a config's references may expand to, counting one for each value.
const MAX_EXPANSION: usize = 1 << 18;

pub struct References<'a> {
    document: &'a Value,
    /// The path of the engine's section, which is searched after the top level.
    section: &'a str,
    in_progress: Vec<String>,
    budget: usize,
}

impl<'a> References<'a> {
    pub fn new(document: &'a Value, section: &'a str) -> References<'a> {
        References {
            document,
            section,
            in_progress: Vec::new(),
            budget: MAX_EXPANSION,
        }
    }

    /// Copies `value`, which lies at `path`, with every reference in it replaced.
    pub fn expand(&mut self, value: &Value, path: &str) -> Result<Value, String> {
        if self.in_progress.iter().any(|visited| visited == path) {
            return Err(format!(
                "references form a cycle ({} -> {path}); give one of them a value",
                self.in_progress.join(" -> ")
            ));
        }
        if self.in_progress.len() == MAX_STEPS {
            return Err(format!(
                "references chain past the limit of {MAX_STEPS} steps"
            ));
        }
        let cost = 1 + path.len() + value.as_str().map_or(0, str::len);
        self.budget = self.budget.checked_sub(cost).ok_or_else(|| {
            format!(
                "values and references expand past the limit of {} KiB",
                MAX_EXPANSION >> 10
            )
        })?;
        self.in_progress.push(path.to_owned());
        let expanded = match value {
            Value::String(text) => self.interpolate(text, path),
            Value::Array(items) => items
                .iter()
                .enumerate()
                .map(|(index, item)| self.expand(item, &join(path, &index.to_string())))
                .collect(),
            Value::Object(section) => section
                .iter()
                .map(|(key, item)| Ok((key.as_str(), self.expand(item, &join(path, key))?)))
                .collect(),
            scalar => Ok(scalar.clone()),
        };
        self.in_progress.pop();
        expanded
    }

    fn interpolate(&mut self, text: &str, path: &str) -> Result<Value, String> {
        let mut joined = String::new();
        let mut rest = text;
        while let Some((before, opened)) = rest.split_once("${") {
            let (reference, after) = opened
                .split_once('}')
                .ok_or_else(|| format!("the reference in {text:?} lacks its closing brace"))?;
            let target = self.follow(reference.trim(), path)?;
            if reference.len() + "${}".len() == text.len() {
                return Ok(target);
            }
            joined.push_str(before);
            match target {
                Value::String(piece) => joined.push_str(&piece),
                other => joined.push_str(&other.to_string()),
            }
            rest = after;
        }
        Ok((joined + rest).into())
    }

    fn follow(&mut self, reference: &str, from: &str) -> Result<Value, String> {
        if reference.contains(':') {
            return Err(format!(
                "${{{reference}}} calls a resolver, which only OmegaConf can run; \
                 write the value, or pass the resolved config as a dict"
            ));
        }
        let name = reference.trim_start_matches('.');
        let levels_up = reference.len() - name.len();
        let name = name.replace('[', ".").replace(']', "");
        let bases = if levels_up == 0 {
            vec!["", self.section]
        } else {
            vec![(0..levels_up).fold(from, |path, _| path.rsplit_once('.').unwrap_or_default().0)]
        };
        for base in bases {
            if let Some(target) = self.look_up(&join(base, &name))? {
                return Ok(target);
            }
        }
        std::env::var(reference).map(Value::from).map_err(|_| {
            format!(
                "${{{reference}}} refers to no key in this config, and to no environment variable; \
                 write the value instead"
            )
        })
    }

    fn look_up(&mut self, path: &str) -> Result<Option<Value>, String> {
        let mut value = self.document;
        let mut reached = String::new();
        let mut keys = path.split('.');
        // A string on the way may itself refer to the section that holds the remaining keys.
        while !value.is_string()
            && let Some(key) = keys.next()
        {
            let Some(inner) = child(value, key) else {
                return Ok(None);
            };
            value = inner;
            reached = join(&reached, key);
        }
        let expanded = self.expand(value, &reached)?;
        Ok(keys.try_fold(&expanded, child).cloned())
    }
}

fn child<'v>(value: &'v Value, key: &str) -> Option<&'v Value> {
    match value {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => value.get(key),
    }
}
