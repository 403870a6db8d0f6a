//! JSON and Hjson.

use deser_hjson::{Error, ErrorCode};
use serde_json::Value;

use super::bare_words::quote_bare_values;
use super::syntax::Document;

/// Encloses the code point of a character that is hidden from the Hjson parser.
const MASK: char = '\x7f';

pub fn parse(text: &str) -> Result<Document, String> {
    let text = quote_bare_values(text)
        .map_err(|line| at_line(text, line, "replace the curly quotes with straight ones"))?;
    // Some valid JSON, such as an escaped surrogate pair, is beyond the Hjson parser.
    parse_hjson(&text).or_else(|problem| serde_json::from_str(&text).map_err(|_| problem))
}

fn parse_hjson(text: &str) -> Result<Document, String> {
    // The parser panics on a `'''` string at the very start or end of its input, and on syntax
    // errors next to a non-ASCII character. So it gets padded text, all in ASCII.
    let padded = format!(" {}\n  ", mask(text));
    let document: Document =
        deser_hjson::from_str(&padded).map_err(|error| describe(&error, text))?;
    Ok(Document {
        root: unmask_all(document.root),
        duplicate: document.duplicate.as_deref().map(unmask),
    })
}

fn mask(text: &str) -> String {
    let mut masked = String::with_capacity(text.len());
    for character in text.chars() {
        if character < MASK {
            masked.push(character);
        } else {
            masked += &format!("{MASK}{}{MASK}", u32::from(character));
        }
    }
    masked
}

fn unmask(text: &str) -> String {
    let restore = |(index, piece): (usize, &str)| {
        let masked = piece
            .parse()
            .ok()
            .and_then(char::from_u32)
            .filter(|_| index % 2 == 1);
        masked.map_or_else(|| piece.to_owned(), String::from)
    };
    text.split(MASK).enumerate().map(restore).collect()
}

fn unmask_all(value: Value) -> Value {
    match value {
        Value::String(text) => unmask(&text).into(),
        Value::Array(items) => items.into_iter().map(unmask_all).collect(),
        Value::Object(section) => section
            .into_iter()
            .map(|(key, item)| (unmask(&key), unmask_all(item)))
            .collect(),
        scalar => scalar,
    }
}

fn describe(error: &Error, text: &str) -> String {
    let (line, code) = match error {
        Error::Syntax { line, code, .. } => (line, code),
        Error::Serde { line, message, .. } => return format!("line {line}: {}", unmask(message)),
        other => return format!("not valid JSON or Hjson: {other}"),
    };
    let problem = match code {
        ErrorCode::Eof => "the text ends early; look for an unclosed quote, bracket or brace",
        ErrorCode::ExpectedMapColon => "expected a key and a colon, here or on the line before",
        ErrorCode::InvalidEscapeSequence => {
            "a backslash starts no valid escape; write \\\\ or / in paths"
        }
        ErrorCode::TrailingCharacters => "text follows the config's closing brace",
        _ => "look for a stray or missing quote, comma, bracket or brace",
    };
    at_line(text, *line, problem)
}

fn at_line(text: &str, line: usize, problem: &str) -> String {
    let line = line.min(text.trim_end().lines().count()).max(1);
    let content = text.lines().nth(line - 1).unwrap_or_default().trim();
    format!("not valid JSON or Hjson at line {line} (`{content:.60}`): {problem}")
}
