//! The size of the ring, on systems that do and do not limit pinning.

use std::cell::RefCell;

use offramp_gpu::{Cuda, Device, Error, room_to_pin};
use offramp_gpu_double::Double;

use crate::support::*;

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = RefCell::default();
}

struct WarningCollector;

impl log::Log for WarningCollector {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        WARNINGS.with_borrow_mut(|warnings| warnings.push(record.args().to_string()));
    }

    fn flush(&self) {}
}

fn open_with_warnings(ring_bytes: usize) -> (Cuda, Vec<String>) {
    // Another test may have installed it already.
    let _ = log::set_logger(&WarningCollector);
    log::set_max_level(log::LevelFilter::Warn);
    WARNINGS.take();
    (Cuda::open(0, ring_bytes).unwrap(), WARNINGS.take())
}

#[test]
fn cuda_ring_nearly_fills_its_budget_without_a_warning() {
    for ring_bytes in [128 << 10, 200_000, 3_000_000, 80 << 20] {
        let double = Double::load(0);
        let (cuda, warnings) = open_with_warnings(ring_bytes);
        assert!((ring_bytes * 9 / 10..=ring_bytes).contains(&cuda.pinned_bytes()));
        assert_eq!(cuda.pinned_bytes(), double.pinned_bytes());
        assert_eq!(warnings, [""; 0]);
    }
}

#[test]
fn cuda_ring_shrinks_with_one_warning_when_pinning_fails() {
    for (limit_bytes, expected_bytes) in [
        (64 << 20, 48 << 20),
        (5 << 20, 4 << 20),
        (150_000, 128 << 10),
    ] {
        let double = Double::load(1);
        double.limit_pinning(limit_bytes);
        let (cuda, warnings) = open_with_warnings(256 << 20);
        assert_eq!(
            (cuda.pinned_bytes(), double.pinned_bytes()),
            (expected_bytes, expected_bytes)
        );
        assert_eq!(warnings.len(), 1);
        assert!(warnings[0].contains(&format!("{expected_bytes} bytes instead of 268435456")));
        assert_round_trip(&double, &cuda, &[5, expected_bytes / 2 + 1, 70_000], 1);
        drop(cuda);
        double.assert_clean();
    }
}

#[test]
fn cuda_rings_that_just_fit_still_leave_a_quarter_of_the_limit() {
    let double = Double::load(0);
    double.limit_pinning(16 << 20);
    let (first, warnings) = open_with_warnings(8 << 20);
    assert_eq!((first.pinned_bytes(), warnings.len()), (8 << 20, 0));
    let (second, warnings) = open_with_warnings(8 << 20);
    assert_eq!((second.pinned_bytes(), warnings.len()), (4 << 20, 1));
    assert_eq!(double.pinned_bytes(), 12 << 20);
}

#[test]
fn cuda_room_to_pin_ends_before_the_last_quarter_of_the_limit() {
    let (double, ring_bytes, limit_bytes) = (Double::load(0), 4 << 20, 64 << 20);
    let _cuda = Cuda::open(0, ring_bytes).unwrap();
    let mut held_bytes = 0;
    loop {
        // As if another allocator had pinned those.
        double.limit_pinning(limit_bytes - held_bytes);
        match room_to_pin(0, held_bytes, 1 << 20).unwrap() {
            0 => break,
            granted_bytes => held_bytes += granted_bytes,
        }
    }
    assert!((limit_bytes / 2..=limit_bytes * 3 / 4).contains(&(ring_bytes + held_bytes)));
    assert_eq!(double.pinned_bytes(), ring_bytes);
    assert_eq!(room_to_pin(0, 8 << 30, 1).unwrap(), 256 << 20);
}

#[test]
fn cuda_without_room_for_the_smallest_ring_is_an_error() {
    let double = Double::load(0);
    assert!(matches!(Cuda::open(0, 100_000), Err(Error::Misuse { .. })));
    for limit_bytes in [0, 100_000] {
        double.limit_pinning(limit_bytes);
        let message = Cuda::open(0, 64 << 20).unwrap_err().to_string();
        assert!(
            message.starts_with("cannot pin the 131072 bytes"),
            "{message}"
        );
        assert!(message.contains("out of memory"), "{message}");
    }
    double.assert_clean();
}

/// Uploads a tensor that is larger than the ring, and returns the copies that it took.
fn copies_of_an_upload(double: &Double, cuda: &Cuda, bytes: &[u8]) -> usize {
    let before = count_calls(double, "cuMemcpyHtoDAsync_v2");
    // The upload must also wait for the kernel that is still writing its target.
    let target = produce(double, cuda, 0, &vec![7; bytes.len()]).unwrap();
    cuda.upload(&[(target.clone(), bytes)]).unwrap();
    assert!(fetch(cuda, vec![target]).unwrap() == [bytes]);
    count_calls(double, "cuMemcpyHtoDAsync_v2") - before
}

#[test]
fn cuda_uploads_skip_the_ring_while_their_bytes_are_pinned_in_place() {
    for_each_seed(|double| {
        let (cuda, bytes) = (Cuda::open(0, RING_BYTES).unwrap(), pattern(1 << 20, 1));
        // SAFETY: the bytes outlive the pin.
        let pinned = unsafe { cuda.pin_in_place(&bytes[..900_000]) }.unwrap();
        assert_eq!(copies_of_an_upload(double, &cuda, &bytes[5..900_000]), 1);
        assert_eq!(copies_of_an_upload(double, &cuda, &bytes), 16);
        drop(pinned);
        assert_eq!(double.pinned_bytes(), RING_BYTES);
        assert_eq!(copies_of_an_upload(double, &cuda, &bytes[5..900_000]), 14);
    });
}

#[test]
fn cuda_uploads_keep_to_the_ring_where_pinning_is_limited() {
    let double = Double::load(0);
    let (cuda, bytes) = (Cuda::open(0, RING_BYTES).unwrap(), pattern(1 << 20, 1));
    // The bytes would fit, but leave the script next to nothing.
    double.limit_pinning(RING_BYTES + bytes.len() + 1000);
    // SAFETY: the bytes outlive any pin.
    assert!(unsafe { cuda.pin_in_place(&*bytes) }.is_none());
    assert_eq!(copies_of_an_upload(&double, &cuda, &bytes), 16);
    drop(cuda);
    double.assert_clean();
}
