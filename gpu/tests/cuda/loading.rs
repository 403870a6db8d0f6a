//! The driver as installations really have it: beside a stub, and newer than we are.

use offramp_gpu::{Cuda, Device};
use offramp_gpu_double::Double;

use crate::support::*;

#[test]
fn cuda_opens_although_the_toolkits_stub_is_there() {
    let double = Double::load(0);
    // SAFETY: this is the signature in `cuda.h`.
    let stub_init: extern "C" fn(u32) -> u32 = unsafe { function("libcuda.so", "cuInit") };
    assert_eq!(stub_init(0), 34);
    assert_round_trip(&double, &Cuda::open(0, RING_BYTES).unwrap(), &[100], 1);
    double.assert_clean();
}

#[test]
fn cuda_results_of_later_releases_are_errors_with_their_number() {
    let double = Double::load(0);
    let cuda = Cuda::open(0, RING_BYTES).unwrap();
    // The first two came after CUDA 12.0. The last is past the range of its enum.
    for status in [226, 917, 70_000] {
        double.fail_with(status);
        double.fail_call(1);
        assert_eq!(
            cuda.allocate(1).unwrap_err().to_string(),
            format!("cuMemAlloc_v2 failed: the driver gives no reason (CUDA error {status})")
        );
    }
    drop(cuda);
    double.assert_clean();
}
