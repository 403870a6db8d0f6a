//! Optimizer arithmetic on slices, the same bits on every instruction set.
