//! Plays the toolkit's `libcuda.so`, which exists for linking and is often on the library path.

const STUB_LIBRARY: u32 = 34;

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> u32 {
    STUB_LIBRARY
}
