//! Many threads on one ring.

use std::thread;

use offramp_gpu::{Cuda, Device};
use offramp_gpu_double::Double;

use crate::support::*;

#[test]
fn cuda_threads_share_even_the_smallest_ring() {
    for_each_seed(|double| {
        for ring_bytes in [128 << 10, RING_BYTES] {
            let cuda = &Cuda::open(0, ring_bytes).unwrap();
            thread::scope(|scope| {
                for salt in 0..6 {
                    scope.spawn(move || {
                        assert_round_trip(double, cuda, &LENGTHS, salt);
                        assert!(!double.has_current_context());
                    });
                }
            });
        }
    });
}

#[test]
fn cuda_copies_go_on_while_another_thread_captures_a_graph() {
    for_each_seed(|double| {
        let cuda = Cuda::open(0, RING_BYTES).unwrap();
        double.begin_capture();
        assert_round_trip(double, &cuda, &LENGTHS, 0);
    });
}

#[test]
fn cuda_sink_may_wait_for_an_upload_on_another_thread() {
    for_each_seed(|double| {
        let cuda = Cuda::open(0, RING_BYTES).unwrap();
        let contents = patterns(&[2 * RING_BYTES], 1);
        let copy = double.tensor(0, contents[0].len());
        cuda.download(produce_all(double, &cuda, &contents), &mut |chunk| {
            let target = copy.slice(chunk.offset_bytes..chunk.offset_bytes + chunk.bytes.len());
            thread::scope(|scope| {
                scope.spawn(|| cuda.upload(&[(target, chunk.bytes)]).unwrap());
            });
        })
        .unwrap();
        assert!(double.peek(&copy) == contents[0]);
    });
}

#[test]
fn cuda_lost_device_fails_the_threads_that_wait_for_its_slots() {
    let double = Double::load(0);
    let cuda = Cuda::open(0, RING_BYTES).unwrap();
    let large = || vec![double.tensor(0, 2 * RING_BYTES)];
    thread::scope(|scope| {
        let mut others = Vec::new();
        let result = cuda.download(large(), &mut |_| {
            double.fail_all_calls(0);
            others.extend((0..4).map(|_| scope.spawn(|| fetch(&cuda, large()))));
        });
        assert!(result.is_err());
        assert!(
            others
                .into_iter()
                .all(|other| other.join().unwrap().is_err())
        );
    });
    double.assert_no_violations();
}
