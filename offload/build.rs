//! Names this build by its sources, since the service talks only to clients of the very same code.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

/// The service's messages are made of these crates' own types.
const SOURCES: [&str; 2] = ["src", "../simd/src"];

fn main() {
    let mut hasher = DefaultHasher::new();
    for folder in SOURCES.map(Path::new).into_iter().filter(|at| at.is_dir()) {
        println!("cargo::rerun-if-changed={}", folder.display());
        hash_sources(folder, &mut hasher);
    }
    println!("cargo::rustc-env=OFFRAMP_SOURCES={:016x}", hasher.finish());
}

fn hash_sources(path: &Path, hasher: &mut impl Hasher) {
    if let Ok(entries) = path.read_dir() {
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        paths.iter().for_each(|path| hash_sources(path, hasher));
    } else if path.extension().is_some_and(|end| end == "rs") {
        std::fs::read(path).expect("a source file").hash(hasher);
    }
}
