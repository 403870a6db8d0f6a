//! The file systems that this process sees.

use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;

/// One line of `mountinfo`, with its paths as they really are.
pub(crate) struct Mount {
    pub point: PathBuf,
    /// The folder of the file system that shows there.
    pub root: PathBuf,
    pub kind: String,
    pub source: String,
    /// Its major and minor number.
    pub device: String,
    pub options: Vec<String>,
}

/// In the order of their mounting. `root` stands for `/`.
pub(crate) fn all(root: &Path) -> Vec<Mount> {
    let table = std::fs::read(root.join("proc/self/mountinfo")).unwrap_or_default();
    parse(&String::from_utf8_lossy(&table))
}

/// Line by line, so that one odd mount does not hide the others.
pub(crate) fn parse(table: &str) -> Vec<Mount> {
    let found = table.lines().flat_map(MountInfo::from_line);
    let mounts = found.map(|found| Mount {
        point: unescaped(&found.mount_point.to_string_lossy()).into(),
        root: unescaped(&found.root).into(),
        kind: found.fs_type,
        source: unescaped(&found.mount_source.unwrap_or_default()),
        device: found.majmin,
        options: found.super_options.into_keys().collect(),
    });
    mounts.collect()
}

/// `mountinfo` writes these four characters in octal.
fn unescaped(path: &str) -> String {
    let spaced = path.replace(r"\040", " ").replace(r"\011", "\t");
    spaced.replace(r"\012", "\n").replace(r"\134", r"\")
}
