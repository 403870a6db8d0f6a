//! Builds a shared library for each name that the double answers to in the Rust tests.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=shim.rs");
    println!("cargo::rerun-if-changed=stub.rs");
    println!("cargo::rerun-if-changed=src/symbols.rs");
    let variable = |name| env::var(name).expect("Cargo sets this for build scripts");
    // The loader prefers a loaded library of the requested soname to any file, so the
    // double wins even where the real ones are installed.
    for (source, soname) in [
        ("shim.rs", "libcuda.so.1"),
        ("shim.rs", "libnccl.so.2"),
        ("stub.rs", "libcuda.so"),
    ] {
        let mut rustc = Command::new(variable("RUSTC"));
        rustc.args([
            source,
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
        assert!(status.success(), "{soname} does not build");
    }
}
