//! JSON and Hjson, with the bare words that Python writes into them.

use deser_hjson::{Error, ErrorCode};
use serde_json::Value;

use super::syntax::Document;

const PYTHON_WORDS: [&str; 7] = ["True", "False", "None", "NaN", "nan", "Infinity", "inf"];

const BAD_ESCAPE: &str = "a backslash starts no valid escape; write \\\\ or / in paths";

pub fn parse(text: &str) -> Result<Document, String> {
    let text = quote_bare_values(text)?;
    // Some valid JSON, such as an escaped surrogate pair, is beyond the Hjson parser.
    parse_hjson(&text).or_else(|problem| serde_json::from_str(&text).map_err(|_| problem))
}

fn parse_hjson(text: &str) -> Result<Document, String> {
    // The parser panics on a `'''` string at the very start or end of its input, and on a `\u`
    // escape that ends inside a character.
    let padded = format!(" {text}\n    ");
    let mut escapes = padded.match_indices("\\u");
    if let Some((at, _)) = escapes.find(|(at, _)| !padded.is_char_boundary(at + 6)) {
        return Err(at_line(text, line_of(&padded, at), BAD_ESCAPE));
    }
    deser_hjson::from_str(&padded).map_err(|error| describe(&error, text))
}

fn describe(error: &Error, text: &str) -> String {
    let (line, code) = match error {
        Error::Syntax { line, code, .. } => (line, code),
        Error::Serde { line, message, .. } => return format!("line {line}: {message}"),
        other => return format!("not valid JSON or Hjson: {other}"),
    };
    let problem = match code {
        ErrorCode::Eof => "the text ends early; look for an unclosed quote, bracket or brace",
        ErrorCode::ExpectedMapColon => "expected a key and a colon, here or on the line before",
        ErrorCode::InvalidEscapeSequence => BAD_ESCAPE,
        ErrorCode::TrailingCharacters => "text follows the config's closing brace",
        _ => "look for a stray or missing quote, comma, bracket or brace",
    };
    at_line(text, *line, problem)
}

fn line_of(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

fn at_line(text: &str, line: usize, problem: &str) -> String {
    let line = line.min(text.trim_end().lines().count()).max(1);
    let content = text.lines().nth(line - 1).unwrap_or_default().trim();
    format!("not valid JSON or Hjson at line {line} (`{content:.60}`): {problem}")
}

/// Quotes values such as `NaN`, `True` and `24GiB`. Hjson would take the first two for strings
/// that run to the end of the line, swallowing the keys after them, and its parser stumbles on
/// the last.
fn quote_bare_values(text: &str) -> Result<String, String> {
    let mut quoted = String::with_capacity(text.len());
    let mut open_brackets = Vec::new();
    let mut after_colon = false;
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        if let Some(length) = blank_length(rest) {
            quoted.push_str(&rest[..length]);
            rest = &rest[length..];
            continue;
        }
        let is_value = after_colon || open_brackets.last() == Some(&'[');
        let mut needs_quotes = false;
        let length = match first {
            '{' | '[' => {
                open_brackets.push(first);
                1
            }
            '}' | ']' => {
                open_brackets.pop();
                1
            }
            ':' | ',' => 1,
            '"' | '\'' => string_length(rest, first),
            '“' | '”' | '‘' | '’' => {
                let line = line_of(text, text.len() - rest.len());
                return Err(at_line(
                    text,
                    line,
                    "replace the curly quotes with straight ones",
                ));
            }
            _ if is_value => {
                let word = bare_word(rest);
                let is_literal = is_json_literal(word);
                needs_quotes = !is_literal && looks_like_literal(word);
                if is_literal || needs_quotes {
                    word.len()
                } else {
                    length_until(rest, "\n")
                }
            }
            _ => rest.find([':', '\n', '{', '}']).unwrap_or(rest.len()),
        };
        let (token, tail) = rest.split_at(length);
        let quote = if needs_quotes { "\"" } else { "" };
        quoted.extend([quote, token, quote]);
        after_colon = first == ':';
        rest = tail;
    }
    Ok(quoted)
}

fn length_until(text: &str, end: &str) -> usize {
    text.find(end).unwrap_or(text.len())
}

/// The length of the space or comment that `text` starts with.
fn blank_length(text: &str) -> Option<usize> {
    if text.starts_with('#') || text.starts_with("//") {
        Some(length_until(text, "\n"))
    } else if let Some(comment) = text.strip_prefix("/*") {
        Some((length_until(comment, "*/") + 4).min(text.len()))
    } else {
        text.chars()
            .next()
            .filter(|first| first.is_whitespace())
            .map(char::len_utf8)
    }
}

fn string_length(text: &str, quote: char) -> usize {
    if let Some(multiline) = text.strip_prefix("'''") {
        return (length_until(multiline, "'''") + 6).min(text.len());
    }
    let mut escaped = false;
    let closing = text[1..].find(|character| {
        let closes = character == quote && !escaped;
        escaped = character == '\\' && !escaped;
        closes
    });
    closing.map_or(text.len(), |offset| offset + 2)
}

fn bare_word(text: &str) -> &str {
    let is_part =
        |character: char| character.is_ascii_alphanumeric() || "+-._ ".contains(character);
    text[..text
        .find(|character| !is_part(character))
        .unwrap_or(text.len())]
        .trim_end()
}

/// Integers too long for 64 bits do not count, as the Hjson parser refuses them.
fn is_json_literal(word: &str) -> bool {
    let is_long_integer = word.len() > 18 && !word.contains(['.', 'e', 'E']);
    !is_long_integer && serde_json::from_str::<Value>(word).is_ok()
}

fn looks_like_literal(word: &str) -> bool {
    let word = word.trim_start_matches(['+', '-', '.']);
    PYTHON_WORDS.contains(&word) || word.starts_with(|first: char| first.is_ascii_digit())
}
