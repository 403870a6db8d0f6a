//! Libraries register their compiled kernels as they load, which must succeed. Launching one is a
//! fault, like every function that is not defined here. These ignore their arguments, so they do
//! not declare them.

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary() -> &'static usize {
    &0
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd() {}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary() {}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction() {}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar() {}
