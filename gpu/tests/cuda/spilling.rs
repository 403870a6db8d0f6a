//! The double with WSL2's driver, which puts in RAM what does not fit a card.

use offramp_gpu::{Cuda, Device};
use offramp_gpu_double::Double;

use crate::support::*;

#[test]
fn a_full_card_takes_more_and_reports_nothing_free() {
    let double = Double::load(0);
    double.resize(1000);
    let cuda = Cuda::open(0, RING_BYTES).unwrap();
    assert!(cuda.allocate(1001).is_err());

    double.spill(true);
    let fitting = cuda.allocate(600).unwrap();
    assert_eq!((double.free_bytes(0), double.spilled_bytes()), (400, 0));
    let spilled = [cuda.allocate(700).unwrap()];
    assert_eq!((double.free_bytes(0), double.spilled_bytes()), (0, 300));
    let contents = patterns(&[700], 0);
    send(&cuda, &spilled, &contents).unwrap();
    assert_eq!(fetch(&cuda, spilled.into()).unwrap(), contents);
    assert_eq!((double.free_bytes(0), double.spilled_bytes()), (400, 300));

    double.spill(false);
    assert_eq!(double.spilled_bytes(), 0);
    assert!(cuda.allocate(401).is_err());
    drop((fitting, cuda));
    double.assert_clean();
}

#[test]
fn the_spill_is_the_fullest_cards_and_counts_what_is_there_already() {
    let double = Double::load(0);
    double.resize(1000);
    double.spill(true);
    let _held = [double.tensor(0, 1100), double.tensor(1, 1200)];
    assert_eq!(double.spilled_bytes(), 200);
    double.resize(500);
    double.resize(1000);
    assert_eq!(double.spilled_bytes(), 700);
    double.spill(true);
    assert_eq!(double.spilled_bytes(), 200);
}

#[test]
fn pinned_memory_does_not_spill() {
    let double = Double::load(0);
    double.spill(true);
    double.limit_pinning(1000);
    assert!(Cuda::open(0, RING_BYTES).is_err());
}
