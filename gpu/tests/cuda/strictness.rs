//! Proves that the double notices mistakes, and so that the other tests can fail.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use offramp_gpu::{Cuda, Device, Dtype};
use offramp_gpu_double::{Double, WaitSite};

use crate::support::*;
use crate::{collectives, failures, transfers};

const DRIVER: &str = "libcuda.so.1";

const SCENARIOS: [fn(&Double); 5] = [
    |double| transfers::download_waits_for_each_producer(double, RING_BYTES),
    transfers::upload_waits_for_readers_and_then_lands,
    failures::panicking_sink_leaves_the_device_usable,
    |double| collectives::shards_are_the_mean(double, 1, Dtype::F32),
    collectives::reduce_scatter_waits_for_both_buffers_and_holds_them,
];

fn fails_without(site: WaitSite, scenario: fn(&Double)) -> bool {
    let double = Double::load(0);
    double.ignore_waits(site);
    catch_unwind(AssertUnwindSafe(|| scenario(&double))).is_err() || !double.violations().is_empty()
}

#[test]
fn cuda_every_wait_is_missed_when_it_is_ignored() {
    let mut sites = BTreeSet::new();
    for scenario in SCENARIOS {
        let double = Double::load(0);
        scenario(&double);
        double.assert_clean();
        sites.extend(double.wait_sites());
    }
    // Each of the four streams waits and is waited for, and a panic drains one of them.
    assert_eq!(sites.len(), 9, "{sites:#?}");
    for site in sites {
        let is_missed = SCENARIOS
            .iter()
            .any(|&scenario| fails_without(site, scenario));
        assert!(is_missed, "no scenario needs {site:?}");
    }
}

/// Makes a context current, as PyTorch does for the device that a thread has chosen.
fn with_context(device: i32, work: impl FnOnce()) {
    let (mut context, mut popped) = (0, 0);
    // SAFETY: these are the signatures in `cuda.h`, with handles as numbers.
    unsafe {
        let retain: extern "C" fn(&mut usize, i32) -> u32 =
            function(DRIVER, "cuDevicePrimaryCtxRetain");
        let push: extern "C" fn(usize) -> u32 = function(DRIVER, "cuCtxPushCurrent_v2");
        let pop: extern "C" fn(&mut usize) -> u32 = function(DRIVER, "cuCtxPopCurrent_v2");
        let release: extern "C" fn(i32) -> u32 = function(DRIVER, "cuDevicePrimaryCtxRelease_v2");
        assert_eq!((retain(&mut context, device), push(context)), (0, 0));
        work();
        assert_eq!((pop(&mut popped), release(device)), (0, 0));
    }
    assert_eq!(popped, context);
}

#[test]
fn cuda_leaves_the_callers_own_context_current() {
    for_each_seed(|double| {
        with_context(1, || {
            assert_round_trip(double, &Cuda::open(0, RING_BYTES).unwrap(), &LENGTHS, 1)
        });
    });
}

#[test]
fn cuda_double_reports_a_wrong_context_pageable_memory_and_use_after_free() {
    let double = Double::load(0);
    let (tensor, mut pageable) = (double.tensor(0, 4), [0_u8; 4]);
    let address = tensor.address();
    // SAFETY: this is the signature in `cuda.h`. The double checks every range before it touches any.
    let download: extern "C" fn(*mut u8, usize, usize, usize) -> u32 =
        unsafe { function(DRIVER, "cuMemcpyDtoHAsync_v2") };
    let mut copy = || assert_ne!(download(pageable.as_mut_ptr(), address, 4, 0), 0);
    copy();
    with_context(1, &mut copy);
    with_context(0, &mut copy);
    drop(tensor);
    with_context(0, &mut copy);
    let expected = [
        "no context is current",
        "the range is not within an allocation on this device",
        "the host range is not pinned",
        "use after free",
    ];
    assert_eq!(
        double.violations(),
        expected.map(|what| format!("cuMemcpyDtoHAsync_v2: {what}"))
    );
}

#[test]
#[should_panic(expected = r#"("device bytes", 5)"#)]
fn cuda_double_reports_leaks() {
    let double = Double::load(0);
    std::mem::forget(Cuda::open(0, RING_BYTES).unwrap().allocate(5));
    double.assert_clean();
}
