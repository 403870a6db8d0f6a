//! Manifests that are wrong although their checksum is right, and saves that overlap.

use std::path::Path;
use std::sync::Arc;

use offramp_gpu::Host;
use offramp_simd::Dtype;
use serde_json::{Value, json};

use super::folder::MANIFEST;
use super::manifest::Kind;
use super::manifest::checksum_of;
use super::*;
use crate::base::{Error, Result};
use crate::engine::Engine;
use crate::plan::{Parameter, Settings};

fn engine_and_shards() -> (Engine, Vec<Shard>) {
    let parameters = vec![Parameter::new("weight", 6, Dtype::Bf16)];
    let tensor = Tensor {
        name: "weight".to_owned(),
        keys: vec!["weight".to_owned()],
        kind: Kind::Trained,
        dtype: StoredType::BF16,
        shape: vec![2, 3],
        order: Vec::new(),
    };
    let shard = Shard {
        parameter: 0,
        tensor,
        start: 0,
        with_gradient: false,
    };
    let engine = Engine::new(parameters, &Settings::default(), Arc::new(Host));
    (engine.unwrap(), vec![shard])
}

fn save(root: &Path) -> Result<()> {
    let ((engine, shards), save) = (engine_and_shards(), Save::begin(root, "tag", true)?);
    let share = write_shards(&engine, &shards, &save.place(0), &mut |_| Ok(()))?;
    let model = Model {
        tensors: vec![shards[0].tensor.clone()],
        without_frozen: false,
        config: None,
        adapter: None,
        origin: None,
    };
    save.commit(model, vec![share])
}

/// The results of verifying and of exporting a checkpoint with one value of its manifest replaced.
fn with_forged(pointer: &str, value: Value) -> [Result<()>; 2] {
    let root = tempfile::tempdir().unwrap();
    save(root.path()).unwrap();
    let path = root.path().join("tag").join(MANIFEST);
    let mut manifest: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    *manifest["contents"].pointer_mut(pointer).expect(pointer) = value;
    manifest["checksum"] = checksum_of(manifest["contents"].to_string().as_bytes()).into();
    std::fs::write(&path, manifest.to_string()).unwrap();
    let open = || Checkpoint::open(root.path(), None, 0, 1).map(Option::unwrap);
    let (engine, shards) = engine_and_shards();
    [
        open().and_then(|mut c| {
            verify_shards(&mut c, &engine, &shards, Restore::Everything, &mut |_| {
                Ok(())
            })
        }),
        open().and_then(|mut c| {
            export(&mut c, &root.path().join("out"), None, &mut |_| Ok(())).map(drop)
        }),
    ]
}

#[test]
fn forged_sizes_and_paths_are_refused_before_use() {
    assert!(
        with_forged("/model/without_frozen", json!(true))
            .iter()
            .all(Result::is_ok)
    );
    let file = |key: &str| format!("/ranks/0/files/weights/{key}");
    let tensor = |key: &str| format!("/model/tensors/0/{key}");
    let forgeries = [
        (file("name"), json!("../latest"), "outside the checkpoint"),
        (file("name"), json!("/dev/zero"), "outside the checkpoint"),
        (file("name"), json!(""), "outside the checkpoint"),
        (file("bytes"), json!(u64::MAX), "truncated or damaged"),
        (file("checksums"), json!([]), "do not cover it"),
        (
            tensor("shape"),
            json!([u64::MAX, u64::MAX, 0]),
            "impossible shape",
        ),
        (tensor("shape"), json!([1u64 << 40]), "'weight'"),
        (tensor("shape"), json!([-1]), "damaged"),
        (tensor("order"), json!([0, 7]), "impossible shape"),
        (tensor("dtype"), json!("I64"), "impossible shape or type"),
        (tensor("kind"), json!("frozen"), "do not hold"),
        (tensor("kind"), json!("buffer"), "saved no Local"),
        (tensor("keys"), json!(["a", "a"]), "listed twice"),
        ("/ranks".to_owned(), json!([]), "no optimizer"),
        (
            "/ranks/0/optimizer/policy/loss_scale".to_owned(),
            json!(0),
            "out of range",
        ),
        (
            "/ranks/0/optimizer/step_counts/weight".to_owned(),
            json!(u64::MAX),
            "out of range",
        ),
    ];
    for (pointer, value, cause) in forgeries {
        for result in with_forged(&pointer, value.clone()) {
            let error = result.expect_err(&pointer);
            let is_refusal = matches!(error, Error::Checkpoint { .. });
            assert!(
                is_refusal && error.to_string().contains(cause),
                "{pointer} = {value}: {error}"
            );
        }
    }
}

#[test]
fn a_tag_has_one_save_at_a_time_and_one_that_is_dropped_leaves_nothing() {
    let root = tempfile::tempdir().unwrap();
    let first = Save::begin(root.path(), "tag", true).unwrap();
    assert!(
        save(root.path())
            .unwrap_err()
            .to_string()
            .contains("another job")
    );
    let name = format!("weights-rank0-{}.safetensors", first.place(0).token);
    std::fs::write(first.folder().join(name), "half").unwrap();
    drop(first);
    assert_eq!(std::fs::read_dir(root.path()).unwrap().count(), 0);
    save(root.path()).unwrap();
}
