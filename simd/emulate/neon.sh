#!/usr/bin/env bash
# Lints the crate for aarch64 and runs its tests on NEON under QEMU.
#
# Uses the current Rust if it has the aarch64 target, and otherwise installs one from conda-forge.

# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

target=aarch64-unknown-linux-gnu
sysroot=/usr/aarch64-linux-gnu
conda_rust=1.94.0

require aarch64-linux-gnu-gcc=gcc-aarch64-linux-gnu "$sysroot/lib/libc.so=libc6-dev-arm64-cross" \
    qemu-aarch64-static=qemu-user-static

cache=$(cache_folder neon)

has_target() {
    [[ -d $(rustc --print target-libdir --target "$target") ]]
}

has_target || export PATH=$cache/rust/bin:$PATH
if ! has_target; then
    command -v micromamba >/dev/null || fail "run 'rustup target add $target', or install micromamba"
    micromamba create --yes --quiet --prefix "$cache/rust" --override-channels --channel conda-forge \
        "rust=$conda_rust" "rust-std-$target=$conda_rust"
    hash -r
fi

export CARGO_TARGET_DIR=$cache/build
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64-static -L $sysroot"

# Not `cargo clippy`, which prefers the clippy in cargo's home to the one beside this compiler.
clippy=$(rustc --print sysroot)/bin/cargo-clippy
if [[ -x $clippy ]]; then
    "$clippy" clippy -p offramp-simd --all-targets --target "$target" -- -D warnings
else
    echo "This Rust has no clippy, so the NEON code is not linted."
fi

OFFRAMP_SIMD=neon cargo test -p offramp-simd --test '*' --release --target "$target" |
    tee "$cache/tests.log"
require_executed neon "$cache/tests.log"
