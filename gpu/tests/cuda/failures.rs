//! Failing calls and panicking sinks.

use std::panic::{AssertUnwindSafe, catch_unwind};

use offramp_gpu::{Collective, Cuda, Device, Dtype, Error, Nccl, NcclId, Reducer};
use offramp_gpu_double::Double;

use crate::collectives::encode;
use crate::support::*;

/// Uses every entry point, with several slots and buckets in flight.
fn whole_step(double: &Double) -> Result<(), Error> {
    let cuda = Cuda::open(0, 256 << 10)?;
    let nccl = Nccl::join(&cuda, NcclId::generate()?, 0, 1)?;
    let mut reducer = Reducer::new(&cuda, nccl, 64)?;
    let small = encode(Dtype::F32, (0..25).map(|value| value as f32));
    let contents = [small, vec![7; 140_000]];
    let mut sources = reducer.reduce(Dtype::F32, vec![produce(double, &cuda, 0, &contents[0])?])?;
    sources.push(produce(double, &cuda, 0, &contents[1])?);
    assert!(fetch(&cuda, sources)? == contents);
    reducer.collective().all_reduce(&mut [1.0])?;
    let weights = [
        cuda.allocate(100)?,
        produce(double, &cuda, 0, &[0; 140_000])?,
    ];
    send(&cuda, &weights, &contents)?;
    assert!(
        weights
            .iter()
            .map(|weight| double.peek(weight))
            .eq(contents)
    );
    Ok(())
}

fn calls_of_a_whole_step() -> Vec<&'static str> {
    let double = Double::load(0);
    whole_step(&double).unwrap();
    double.assert_clean();
    double.calls()
}

/// The call that the one at `index` is part of: a push or a pop belongs to what it encloses.
fn purpose(calls: &[&'static str], index: usize) -> &'static str {
    match calls[index] {
        "cuCtxPushCurrent_v2" => calls[index + 1],
        "cuCtxPopCurrent_v2" => calls[index - 1],
        call => call,
    }
}

fn is_release(call: &str) -> bool {
    ["Destroy", "Free", "Release"]
        .iter()
        .any(|verb| call.contains(verb))
}

#[test]
fn cuda_each_call_failing_in_turn_is_an_error_and_nothing_worse() {
    let calls = calls_of_a_whole_step();
    // The wait in a destructor has nobody to report to.
    let last_wait = calls
        .iter()
        .rposition(|&call| call == "cuEventSynchronize")
        .unwrap();
    for (index, call) in calls.iter().enumerate() {
        let double = Double::load(index as u64 % 3);
        double.fail_call(index);
        let purpose = purpose(&calls, index);
        let is_absorbed =
            is_release(purpose) || purpose == "cuMemHostAlloc" || index >= last_wait - 1;
        match whole_step(&double) {
            Ok(()) => assert!(is_absorbed, "the failure of call {index}, {call}, was lost"),
            Err(error) => {
                let message = error.to_string();
                assert!(
                    message.contains(&format!("{call} failed: injected")),
                    "{message}"
                );
            }
        }
        double.assert_no_violations();
        // A failed release leaks, as does a creation whose handle went with a failed pop.
        if !is_release(purpose) && *call != "cuCtxPopCurrent_v2" {
            double.assert_clean();
        }
    }
}

#[test]
fn cuda_lost_at_any_call_never_frees_memory_under_a_copy() {
    let calls = calls_of_a_whole_step();
    let last_copy = calls
        .iter()
        .rposition(|call| call.starts_with("cuMemcpy"))
        .unwrap();
    for index in 0..calls.len() {
        let double = Double::load(0);
        double.fail_all_calls(index);
        let result = whole_step(&double);
        assert!(
            result.is_err() || index > last_copy,
            "the loss at call {index} went unnoticed"
        );
        double.assert_no_violations();
    }
}

#[test]
fn cuda_failed_transfer_gives_its_slots_back() {
    for countdown in 0..80 {
        let double = Double::load(0);
        let cuda = Cuda::open(0, 256 << 10).unwrap();
        let tensors = vec![double.tensor(0, 140_000)];
        double.fail_call(countdown);
        let _ = send(&cuda, &tensors, &[vec![1; 140_000]]).and_then(|()| fetch(&cuda, tensors));
        double.stop_failing();
        assert_round_trip(&double, &cuda, &[140_000], countdown);
        double.assert_no_violations();
    }
}

pub fn panicking_sink_leaves_the_device_usable(double: &Double) {
    let cuda = Cuda::open(0, RING_BYTES).unwrap();
    let contents = patterns(&LENGTHS, 1);
    let sources = produce_all(double, &cuda, &contents);
    let download = || cuda.download(sources, &mut |_| panic!("the sink gives up"));
    assert!(catch_unwind(AssertUnwindSafe(download)).is_err());
    assert_eq!(double.device_bytes(0), 0);
    assert_round_trip(double, &cuda, &LENGTHS, 2);
}

#[test]
fn cuda_panicking_sink_leaves_the_device_usable() {
    for_each_seed(panicking_sink_leaves_the_device_usable);
}
