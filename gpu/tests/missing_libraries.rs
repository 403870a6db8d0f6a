//! The machine as it is. These need a process of their own, in which no test loads the double.

use offramp_gpu::{Cuda, Error, NcclId};

fn is_installed(library: &str) -> bool {
    // SAFETY: loading one of NVIDIA's libraries runs only its own initializers.
    unsafe { libloading::Library::new(library) }.is_ok()
}

#[test]
fn cuda_without_a_driver_or_the_device_is_an_error() {
    let error = Cuda::open(usize::MAX, 1 << 20).unwrap_err();
    let has_driver = is_installed("libcuda.so.1");
    assert_eq!(
        matches!(error, Error::Unavailable { .. }),
        !has_driver,
        "{error}"
    );
}

#[test]
fn cuda_without_nccl_is_an_error() {
    if is_installed("libnccl.so.2") {
        return eprintln!("skipped: this machine has NCCL");
    }
    let message = NcclId::generate().unwrap_err().to_string();
    assert!(
        message.starts_with("cannot use libnccl.so.2: "),
        "{message}"
    );
}
