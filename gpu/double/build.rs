//! Builds `shim.rs` into one shared library for each name that the double answers to.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=shim.rs");
    println!("cargo::rerun-if-changed=src/symbols.rs");
    let variable = |name| env::var(name).expect("Cargo sets this for build scripts");
    // The loader prefers a loaded library of the requested soname to any file. These are the names
    // that cudarc and we ask for first, so the double wins even where the real ones are installed.
    for soname in ["libcuda.so", "libnccl.so.2"] {
        let mut rustc = Command::new(variable("RUSTC"));
        rustc.args([
            "shim.rs",
            "--edition=2024",
            "--crate-type=cdylib",
            "-Cstrip=debuginfo",
        ]);
        rustc.arg(format!("--target={}", variable("TARGET")));
        rustc.arg(format!("-Clink-arg=-Wl,-soname,{soname}"));
        // The file has another name, so that no search of a library path can find it.
        rustc
            .arg("-o")
            .arg(format!("{}/double-{soname}", variable("OUT_DIR")));
        if let Ok(linker) = env::var("RUSTC_LINKER") {
            rustc.arg(format!("-Clinker={linker}"));
        }
        let status = rustc.status().expect("rustc starts");
        assert!(status.success(), "the shim for {soname} does not build");
    }
}
