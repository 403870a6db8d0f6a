//! The engine over weights that lie in a model's file.

use std::collections::HashSet;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::cast_slice;
use offramp_gpu::Host;
use offramp_simd::{Dtype, bf16};
use tempfile::NamedTempFile;

use super::Engine;
use crate::base::Result;
use crate::plan::{Parameter, Plan, SECTOR_BYTES, Settings, SwapFolder};
use crate::store::disk::simulated::{Fault, Schedule};
use crate::store::{ListedFile, Listing, Origin, Origins, Swap};

const ELEMENTS: usize = 100_001;
const HEADER_BYTES: usize = 13;
/// The file has the elements from here on before the others.
const CUT: usize = 30_007;

fn values() -> Vec<f32> {
    (0..ELEMENTS).map(|at| (at as f32).sin()).collect()
}

fn weights() -> Vec<u8> {
    let weights: Vec<_> = values().into_iter().map(bf16::from_f32).collect();
    cast_slice(&weights).to_vec()
}

fn contents() -> Vec<u8> {
    let values = values();
    let (first, second) = values.split_at(CUT);
    [&[7; HEADER_BYTES], cast_slice(second), cast_slice(first)].concat()
}

/// A frozen weight in bf16, which a file has in fp32, and then an adapter.
fn model() -> (NamedTempFile, Listing, Vec<Parameter>) {
    let mut file = NamedTempFile::new_in(env!("CARGO_MANIFEST_DIR")).unwrap();
    file.write_all(&contents()).unwrap();
    let status = file.as_file().metadata().unwrap();
    let middle = (HEADER_BYTES + (ELEMENTS - CUT) * size_of::<f32>()) as u64;
    let listing = Listing {
        files: vec![ListedFile {
            path: "drive/model".into(),
            link: file.path().to_owned(),
            len_bytes: status.len(),
            modified_nanoseconds: status.mtime() * 1_000_000_000 + status.mtime_nsec(),
        }],
        origins: vec![Some(Origin {
            stored: Dtype::F32,
            dtype: Dtype::Bf16,
            is_packed: false,
            runs: vec![(0, middle, status.len()), (0, HEADER_BYTES as u64, middle)],
        })],
    };
    let mut base = Parameter::new("base", ELEMENTS, Dtype::Bf16);
    (base.trainable, base.is_in_files) = (false, true);
    (
        file,
        listing,
        vec![base, Parameter::new("adapter", 9, Dtype::Bf16)],
    )
}

fn settings(folder: impl Into<std::path::PathBuf>, host_memory_bytes: Option<u64>) -> Settings {
    Settings {
        weights_folder: Some(SwapFolder::new(folder)),
        host_memory_bytes,
        threads: Some(1),
        ..Settings::default()
    }
}

fn read(engine: &Engine) -> Result<Vec<u8>> {
    let mut bytes = vec![0; 2 * ELEMENTS];
    engine.read_weights(0, 0, &mut bytes).map(|()| bytes)
}

#[test]
fn a_frozen_weight_takes_no_swap_until_it_is_written() {
    let folder = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
    for (cap_bytes, in_place) in [
        (None, 200_000..210_000),
        (Some(199_000), 1..200_000),
        (Some(1 << 30), 0..1),
    ] {
        let (file, listing, parameters) = model();
        let settings = settings(folder.path(), cap_bytes);
        let engine = Engine::from_files(parameters, listing, &settings, Arc::new(Host)).unwrap();
        drop(file);
        engine.load_origins(&mut |_| Ok(())).unwrap();
        engine.write_weights(1, &[1; 18]).unwrap();
        let mut expected = weights();
        assert!(read(&engine).unwrap() == expected);
        assert!(
            in_place.contains(&engine.plan().in_place_bytes()),
            "{cap_bytes:?}"
        );
        assert!(engine.plan().disk_bytes() <= 3 * SECTOR_BYTES as u64);
        assert!(engine.traffic().written_bytes <= SECTOR_BYTES as u64);
        expected[2 * ELEMENTS - 2] ^= 1;
        engine.write_weights(0, &expected).unwrap();
        assert!(read(&engine).unwrap() == expected);
    }
}

#[test]
fn a_weight_leaves_ram_unwritten_only_if_its_file_still_has_it() {
    let folder = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
    for change in ["none", "through its address", "to the file"] {
        let (file, listing, parameters) = model();
        let settings = settings(folder.path(), Some(4 << 20));
        let mut engine =
            Engine::from_files(parameters, listing, &settings, Arc::new(Host)).unwrap();
        engine.load_origins(&mut |_| Ok(())).unwrap();
        let (mut expected, address) = (weights(), engine.weights_address(0).unwrap().unwrap());
        if change == "through its address" {
            expected[5] ^= 1;
            // SAFETY: the engine is idle, and has these weights there.
            unsafe { *address.add(5) ^= 1 };
        } else if change == "to the file" {
            file.as_file().set_len(0).unwrap();
        }
        let all = engine.plan().pages.len();
        for pages in [0, all] {
            let plan = engine.plan().with_resident_pages([pages, all, all], 2);
            engine.move_to(plan, Swap::create).unwrap();
            assert!(read(&engine).unwrap() == expected, "{change}");
            assert_eq!(
                engine.weights_address(0).unwrap(),
                (pages > 0).then_some(address)
            );
        }
        let written_pages =
            engine.traffic().written_bytes / engine.plan().weights.extents[0].len() as u64;
        let expected_pages = match change {
            "none" => 0,
            "through its address" => 1,
            _ => 6,
        };
        assert_eq!(written_pages, expected_pages, "{change}");
    }
}

/// A file has no checksums, so a first read that is wrong shows only at the second.
#[test]
fn a_fault_schedule_over_a_model_s_file_ends_in_the_same_bits_or_in_an_error() {
    let schedules = std::env::var("OFFRAMP_SCHEDULES").map_or(200, |text| text.parse().unwrap());
    let ((_file, listing, parameters), settings) = (model(), settings("drive", Some(4 << 20)));
    let (mut padded, mut edited) = (contents(), weights());
    padded.resize(padded.len().next_multiple_of(SECTOR_BYTES), 0);
    edited[50_000..150_000].fill(0);
    let (mut clean, mut caught) = (0, HashSet::new());
    for seed in 0..schedules {
        let (schedule, fault) = Schedule::with_one_fault(seed, 30);
        let mut plan = Plan::new(parameters.clone(), &settings, 0).unwrap();
        plan.swap_everything(1);
        let mut origins = Origins::open(listing.clone()).unwrap();
        origins.read_through(0, schedule.drive(padded.clone()));
        let swap = Swap {
            state: schedule.swap_files("drive/state", &plan.state),
            gradients: schedule.swap_files("drive/gradients", &plan.gradients),
            weights: schedule.swap_files("drive/weights", &plan.weights),
            origins: Some(Arc::new(origins)),
            journal: None,
        };
        let engine = Engine::over(plan, &settings, Arc::new(Host), swap).unwrap();
        let outcome = read(&engine).and_then(|_| {
            engine.write_weights(0, &edited)?;
            read(&engine)
        });
        match outcome.map_err(|error| error.to_string()) {
            Ok(bytes) => {
                assert!(bytes == edited, "schedule {seed} is silently wrong");
                clean += 1;
            }
            Err(text) => {
                let is_nan = fault == Fault::FlippedRead && text.contains("non-finite");
                let fits = (is_nan || text.contains(fault.cause())) && text.contains("drive/");
                assert!(
                    fits && schedule.strikes.load(Relaxed) > 0,
                    "schedule {seed}: {text}"
                );
                assert_eq!(engine.synchronize().unwrap_err().to_string(), text);
                caught.extend(text.contains("drive/model").then_some(fault));
            }
        }
    }
    assert_eq!(caught, [Fault::ReadError, Fault::FlippedRead].into());
    assert!(clean > schedules / 4);
}
