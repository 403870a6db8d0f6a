//! Holds every instruction set to one naive oracle, and the oracle to f64 arithmetic.
//!
//! With `OFFRAMP_SIMD` set, only that instruction set is tested, and it must be available.

mod accumulate;
mod buffer;
mod inputs;
mod masters;
mod misuse;
mod moments;
mod oracle;
mod update;

use std::io::Write;

use offramp_simd::{Floats, Kernels};

fn backends() -> Vec<Kernels> {
    match std::env::var_os("OFFRAMP_SIMD") {
        Some(name) if !name.is_empty() => vec![Kernels::detect().unwrap()],
        _ => Kernels::available(),
    }
}

/// The emulation scripts look for this test's output, which the harness would hide if printed.
#[test]
fn each_backend_executes() {
    for kernels in backends() {
        assert_eq!(kernels.sum_of_squares(Floats::F32(&[3.0; 100])), 900.0);
        writeln!(std::io::stdout(), "executed {}", kernels.name()).unwrap();
    }
}
