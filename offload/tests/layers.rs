//! Each folder of `src` imports only those below it.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: [&str; 10] = [
    "base",
    "optim",
    "plan",
    "store",
    "config",
    "engine",
    "checkpoint",
    "session",
    "service",
    "tools",
];

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
}

/// The Rust files under `folder`, each with the number of `super`s that lead from it to the root.
fn sources(folder: &Path, depth: usize) -> Vec<(PathBuf, usize)> {
    let mut found = Vec::new();
    for path in entries(folder) {
        if path.is_dir() {
            found.extend(sources(&path, depth + 1));
        } else if path.extension().is_some_and(|end| end == "rs") {
            let depth = depth + usize::from(!path.ends_with("mod.rs"));
            found.push((path, depth));
        }
    }
    found
}

/// Whether a line reaches anything but the `allowed` folders. The root counts as above them all,
/// since its re-exports would hide where a name comes from.
fn reaches_up(line: &str, depth: usize, allowed: &[&str]) -> bool {
    let is_allowed = |path: &str| {
        let first = path
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .next();
        first.is_some_and(|folder| allowed.contains(&folder))
    };
    let code = line.split("//").next().unwrap_or_default();
    // This is how a test module within a file takes that file's names.
    let is_inner = code == "    use super::*;";
    !code.split("crate::").skip(1).all(is_allowed)
        || (code.contains(&"super::".repeat(depth)) && !is_inner)
}

#[test]
fn no_folder_imports_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut faults = Vec::new();
    for folder in entries(&root).filter(|path| !path.ends_with("lib.rs")) {
        let level = LAYERS.iter().position(|layer| folder.ends_with(layer));
        let level = level.unwrap_or_else(|| panic!("{} is in no layer", folder.display()));
        for (path, depth) in sources(&folder, 1) {
            for (index, line) in fs::read_to_string(&path).unwrap().lines().enumerate() {
                if reaches_up(line, depth, &LAYERS[..=level]) {
                    faults.push(format!("{}:{}: {line}", path.display(), index + 1));
                }
            }
        }
    }
    assert!(
        faults.is_empty(),
        "imports from above:\n{}",
        faults.join("\n")
    );
}

#[test]
fn every_way_up_is_seen() {
    let in_optim = |line| reaches_up(line, 2, &LAYERS[..2]);
    assert!(!in_optim("use crate::base::{Error, Result};"));
    assert!(!in_optim("use super::Group; // Unlike crate::engine."));
    for line in [
        "use crate::engine::Engine;",
        "use crate::Engine;",
        "use crate::{base::Error, plan::Plan};",
        "use super::super::plan::Plan;",
        "let sizes = (crate::base::SIZE, crate::plan::SECTOR_BYTES);",
    ] {
        assert!(in_optim(line), "{line}");
    }
}
