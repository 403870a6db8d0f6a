//! Other projects' configs, which are not ours to commit. Skipped where they are absent.

use std::path::Path;

use offramp::config::{Config, Level};

use crate::{assert_fails, notices};

const REFUSED: [(&str, &str); 3] = [
    ("bert_lamb", "optimizer.type: the optimizer \"Lamb\""),
    (
        "bert_onebitadam",
        "optimizer.type: the optimizer \"OneBitAdam\"",
    ),
    ("launcher", "Accelerate launcher file"),
];

/// The configs that hold misspelled or misplaced keys, and how many.
const SLIPS: [(&str, usize); 3] = [("megatron_infinity", 1), ("SwissArmy", 1), ("hydra", 2)];

#[test]
fn published_configs_get_their_verdicts() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/configs");
    let Ok(files) = folder.read_dir() else {
        eprintln!("skipped: the published configs are absent");
        return;
    };
    let paths = files.map(|file| file.unwrap().path());
    let paths: Vec<_> = paths
        .filter(|path| !path.ends_with("SOURCES.tsv"))
        .collect();
    assert!(paths.len() > REFUSED.len());
    for path in paths {
        let name = path.file_name().unwrap().to_string_lossy();
        let result = Config::from_path(&path, 1);
        if let Some((_, reason)) = REFUSED.iter().find(|(part, _)| name.contains(part)) {
            assert_fails(result, &[&name, reason]);
            continue;
        }
        let config = result.unwrap();
        let warnings = notices(&config, Level::Warning);
        let unknown = warnings
            .iter()
            .filter(|warning| warning.contains("unknown key"));
        let slips = SLIPS.iter().find(|(part, _)| name.contains(part));
        assert_eq!(
            unknown.count(),
            slips.map_or(0, |slips| slips.1),
            "{name}: {warnings:?}"
        );
    }
}
