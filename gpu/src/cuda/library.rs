//! Loads the driver at run time.
//!
//! The types are cudarc's, but its loader tries `libcuda.so` first. That is the name of the
//! toolkit's stub, which exists for linking and fails every call.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUevent, CUstream};

use crate::Error;

const FILE_NAME: &str = "libcuda.so.1";

/// A plain number, because CUDA's releases add results that an enum would lack.
type Status = c_uint;
type Register = unsafe extern "C" fn(*mut c_void, usize, c_uint) -> Status;
type Unregister = unsafe extern "C" fn(*mut c_void) -> Status;
type ExchangeMode = unsafe extern "C" fn(*mut c_uint) -> Status;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// The functions that we call, under their names in `cuda.h`.
        #[allow(non_snake_case)]
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> Status,)*
            /// Only speed depends on these, so a stand-in for the driver may lack them.
            pub registration: Option<(Register, Unregister)>,
            /// A stand-in that has no graphs may lack this too.
            pub exchange_capture_mode: Option<ExchangeMode>,
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: loading the driver runs only its own initializers, the fields have the
                // signatures in `cuda.h`, and the library is kept beside them.
                unsafe {
                    let loaded = libloading::Library::new(FILE_NAME)?;
                    let register = loaded.get("cuMemHostRegister_v2").map(|found| *found);
                    let unregister = loaded.get("cuMemHostUnregister").map(|found| *found);
                    let exchange = loaded.get("cuThreadExchangeStreamCaptureMode");
                    Ok(Self {
                        exchange_capture_mode: exchange.map(|found| *found).ok(),
                        registration: register.ok().zip(unregister.ok()),
                        $($name: *loaded.get(stringify!($name))?,)*
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorString(Status, *mut *const c_char);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
}

impl Library {
    /// The library, which stays loaded: the driver's threads outlive its contexts.
    pub fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        if let Some(library) = LOADED.get() {
            return Ok(library);
        }
        let library = Self::load().map_err(|error| {
            let meaning = match error {
                libloading::Error::DlSym { .. } => "the driver is older than CUDA 11",
                _ => "no NVIDIA driver was found",
            };
            let said = std::error::Error::source(&error).unwrap_or(&error);
            Error::Unavailable {
                library: FILE_NAME,
                cause: format!("{meaning} ({said})"),
            }
        })?;
        Ok(LOADED.get_or_init(|| library))
    }

    pub fn check(&self, call: &'static str, status: Status) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        let mut text: *const c_char = ptr::null();
        // SAFETY: the driver leaves `text` null, or points it at a static C string.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        };
        let text = text.as_deref().unwrap_or("the driver gives no reason");
        let cause = format!("{text} (CUDA error {status})");
        Err(Error::Failed { call, cause })
    }
}
