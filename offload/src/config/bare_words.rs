//! Prepares the unquoted values that Python and people write into JSON for the Hjson parser.

use serde_json::Value;

/// Words that are meant as whole values, in any letter case.
const CONSTANTS: [&str; 8] = [
    "true", "false", "null", "none", "auto", "nan", "inf", "infinity",
];

/// Quotes values such as `NaN`, `True` and `24GiB`. Hjson would take the first two for strings
/// that run to the end of the line, swallowing the keys after them, and its parser stumbles on
/// the last. Fails with the line number of a curly quote, which would become part of a key.
pub fn quote_bare_values(text: &str) -> Result<String, usize> {
    let mut quoted = String::with_capacity(text.len());
    let mut open_brackets = Vec::new();
    let mut after_colon = false;
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        if let Some(length) = blank_length(rest) {
            let is_exotic_space = !first.is_ascii();
            quoted.push_str(if is_exotic_space {
                " "
            } else {
                &rest[..length]
            });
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
                return Err(text[..text.len() - rest.len()].matches('\n').count() + 1);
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
    CONSTANTS
        .iter()
        .any(|constant| word.eq_ignore_ascii_case(constant))
        || word.starts_with(|first: char| first.is_ascii_digit())
}
