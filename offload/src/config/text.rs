//! From a file's bytes to plain text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

use super::{ConfigError, MAX_BYTES, Notice};

/// Reads and decodes a file. The notice says when its encoding had to be guessed.
pub fn read(path: &Path) -> Result<(String, Option<Notice>), ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::new(format!("cannot read the config: {error}")))?;
    check_size(bytes.len())?;
    decode(&bytes)
}

pub fn check_size(bytes: usize) -> Result<(), ConfigError> {
    if bytes > MAX_BYTES {
        return Err(ConfigError::new(format!(
            "the config is larger than the limit of {} MiB; check that it is the right file",
            MAX_BYTES >> 20
        )));
    }
    Ok(())
}

/// `encoding_rs` decodes, and follows a BOM. The choice without a BOM is ours, since `chardetng`
/// and `charset-normalizer-rs` do not know UTF-16 without one.
fn decode(bytes: &[u8]) -> Result<(String, Option<Notice>), ConfigError> {
    // A config starts with an ASCII character, which gives away UTF-16 that has no BOM.
    let without_bom = match bytes {
        [0, _, ..] => UTF_16BE,
        [_, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    let (text, encoding, malformed) = without_bom.decode(bytes);
    if text.contains('\0') || (malformed && encoding != UTF_8) {
        return Err(ConfigError::new(
            "this is not UTF-8 or UTF-16 text; save the config as UTF-8",
        ));
    }
    if malformed {
        let guess = "the config is not valid UTF-8 and was read as Windows-1252; \
                     save it as UTF-8 if a path in it has non-ASCII letters";
        let text = WINDOWS_1252.decode(bytes).0;
        return Ok((text.into_owned(), Some(Notice::warning(guess))));
    }
    Ok((text.into_owned(), None))
}

/// Undoes what editors and web pages add: byte order marks, line endings, special spaces and
/// Markdown fences. Line numbers stay as they were.
pub fn normalize(text: &str) -> String {
    let plain = text
        .replace(['\u{feff}', '\u{200b}'], "")
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace('\u{a0}', " ");
    let is_fence = |line: &str| line.starts_with("```");
    plain
        .lines()
        .flat_map(|line| [if is_fence(line) { "" } else { line }, "\n"])
        .collect()
}
