//! Loads NCCL at run time.
//!
//! The types are cudarc's, but its loader never tries `libnccl.so.2`, which is the only name that
//! NVIDIA's wheels and run-time packages install.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::nccl::sys::{cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use crate::Error;

const FILE_NAME: &str = "libnccl.so.2";

/// A plain number, because NCCL's releases add results that an enum would lack.
type Status = c_int;

/// `ncclReduceScatter` and `ncclAllReduce` take the same arguments.
pub(super) type Reduction = unsafe extern "C" fn(
    input: *const c_void,
    output: *mut c_void,
    output_elements: usize,
    ncclDataType_t,
    ncclRedOp_t,
    ncclComm_t,
    cudaStream_t,
) -> Status;

pub(super) struct Library {
    pub get_unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    pub comm_init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    pub comm_destroy: unsafe extern "C" fn(ncclComm_t) -> Status,
    pub comm_abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    pub reduce_scatter: Reduction,
    pub all_reduce: Reduction,
    get_error_string: unsafe extern "C" fn(Status) -> *const c_char,
    _loaded: libloading::Library,
}

impl Library {
    /// The library, which stays loaded: NCCL's threads outlive its communicators.
    pub fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library = Self::load().map_err(|error| Error::Unavailable {
            library: FILE_NAME,
            cause: std::error::Error::source(&error)
                .unwrap_or(&error)
                .to_string(),
        })?;
        Ok(LOADED.get_or_init(|| library))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: loading NCCL runs only its own initializers, the fields have the signatures in
        // `nccl.h`, and the library is kept beside them.
        unsafe {
            let loaded = libloading::Library::new(FILE_NAME)?;
            Ok(Self {
                get_unique_id: *loaded.get("ncclGetUniqueId")?,
                comm_init_rank: *loaded.get("ncclCommInitRank")?,
                comm_destroy: *loaded.get("ncclCommDestroy")?,
                comm_abort: *loaded.get("ncclCommAbort")?,
                reduce_scatter: *loaded.get("ncclReduceScatter")?,
                all_reduce: *loaded.get("ncclAllReduce")?,
                get_error_string: *loaded.get("ncclGetErrorString")?,
                _loaded: loaded,
            })
        }
    }

    pub fn check(&self, call: &'static str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static C string for every number, known to it or not.
        let text = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy();
        let cause = format!("{text} (NCCL error {status})");
        Err(Error::Failed { call, cause })
    }
}
