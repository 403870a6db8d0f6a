//! The first process of the emulated machine: runs each program in `/tests`, then powers off.

use std::ffi::c_int;
use std::process::Command;

const POWER_OFF: c_int = 0x4321_fedc;

unsafe extern "C" {
    safe fn tcdrain(descriptor: c_int) -> c_int;
    safe fn reboot(command: c_int) -> c_int;
}

fn main() {
    let mut passed = true;
    for program in std::fs::read_dir("/tests").expect("listing the tests") {
        let status = Command::new(program.expect("listing the tests").path())
            .arg("--color=never")
            .env("INSIDE_BOCHS", "1")
            .env("OFFRAMP_SIMD", "avx512")
            .status();
        passed &= status.expect("starting a test program").success();
    }
    println!(
        "guest verdict: {}",
        if passed { "passed" } else { "failed" }
    );
    // Powering off would drop whatever the serial port has yet to send.
    tcdrain(1);
    reboot(POWER_OFF);
}
