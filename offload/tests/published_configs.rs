//! Other projects' configs, which are not ours to commit. Where they are absent, the test is
//! reported as ignored, which Rust's own harness cannot decide at run time.

use std::path::Path;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};
use offramp::config::{Config, Level};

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

fn main() -> ExitCode {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/configs");
    let is_absent = !folder.is_dir();
    let trial = Trial::test("published_configs_get_their_verdicts", move || {
        check_verdicts(&folder);
        Ok(())
    });
    let trials = vec![trial.with_ignored_flag(is_absent)];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn check_verdicts(folder: &Path) {
    let files = folder.read_dir().unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let paths: Vec<_> = paths
        .filter(|path| !path.ends_with("SOURCES.tsv"))
        .collect();
    assert!(paths.len() > REFUSED.len());
    for path in paths {
        let name = path.file_name().unwrap().to_string_lossy();
        let result = Config::from_path(&path, 1);
        if let Some((_, reason)) = REFUSED.iter().find(|(part, _)| name.contains(part)) {
            let message = result.unwrap_err().to_string();
            assert!(
                message.contains(&*name) && message.contains(reason),
                "{message}"
            );
            continue;
        }
        let config = result.unwrap();
        let warnings = &config.notices;
        let unknown = warnings.iter().filter(|notice| {
            notice.level == Level::Warning && notice.message.contains("unknown key")
        });
        let slips = SLIPS.iter().find(|(part, _)| name.contains(part));
        assert_eq!(
            unknown.count(),
            slips.map_or(0, |slips| slips.1),
            "{name}: {warnings:?}"
        );
    }
}
