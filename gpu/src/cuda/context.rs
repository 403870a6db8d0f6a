//! The driver, and the primary context that we share with PyTorch.

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult};

use crate::Error;

/// Makes one driver call with a context current, and names the call if it fails.
macro_rules! driver {
    ($context:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $context
            .bound(|| cudarc::driver::sys::$call($($argument),*))
            .and_then(|status| $crate::cuda::context::check(stringify!($call), status))
    };
}
pub(super) use driver;

/// One reference to a device's primary context. Everything created in it holds an `Arc` of this.
#[derive(Debug)]
pub(crate) struct Context {
    device: CUdevice,
    handle: usize,
}

impl Context {
    pub fn retain(ordinal: usize) -> Result<Arc<Self>, Error> {
        load_driver()?;
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: the driver is loaded, and the outputs are locals.
        unsafe {
            check("cuInit", sys::cuInit(0))?;
            let status = sys::cuDeviceGet(&mut device, ordinal.try_into().unwrap_or(i32::MAX));
            check("cuDeviceGet", status)?;
            let status = sys::cuDevicePrimaryCtxRetain(&mut handle, device);
            check("cuDevicePrimaryCtxRetain", status)?;
        }
        let handle = handle as usize;
        Ok(Arc::new(Self { device, handle }))
    }

    pub fn is_same_device(&self, other: &Self) -> bool {
        self.device == other.device
    }

    /// Runs `work` with this context current, then restores the thread's own.
    ///
    /// Binding for one call at a time means that sinks and owners' destructors, which run between
    /// calls, still see the device that their thread chose.
    pub fn bound<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        // SAFETY: `self` keeps the context retained.
        let status = unsafe { sys::cuCtxPushCurrent_v2(self.handle as CUcontext) };
        check("cuCtxPushCurrent_v2", status)?;
        let result = work();
        // SAFETY: this undoes the push above, and the output is a temporary.
        let status = unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        check("cuCtxPopCurrent_v2", status)?;
        Ok(result)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Like every release in this crate, this fails harmlessly once the driver has shut down.
        // SAFETY: this gives back the reference that `retain` took.
        let _ = unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Finds out beforehand whether cudarc would panic over a missing library or symbol.
fn load_driver() -> Result<(), Error> {
    const NEWEST_SYMBOL: &[u8] = b"cuDevicePrimaryCtxRelease_v2";
    let unavailable = |cause: &str| Error::Unavailable {
        library: "libcuda.so.1",
        cause: cause.into(),
    };
    // SAFETY: loading the driver runs only its own initializers.
    if !unsafe { sys::is_culib_present() } {
        return Err(unavailable("no NVIDIA driver was found"));
    }
    // SAFETY: the library is present, and the symbol is not called.
    match unsafe { sys::culib().get::<unsafe extern "C" fn()>(NEWEST_SYMBOL) } {
        Ok(_) => Ok(()),
        Err(_) => Err(unavailable("the driver is older than CUDA 11")),
    }
}

pub(super) fn check(call: &'static str, status: CUresult) -> Result<(), Error> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text: *const c_char = ptr::null();
    // SAFETY: the driver leaves `text` null, or points it at a static C string.
    let text = unsafe {
        let _ = sys::cuGetErrorString(status, &mut text);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    let text = text.as_deref().unwrap_or("the driver gives no reason");
    let cause = format!("{text} (CUDA error {})", status as u32);
    Err(Error::Failed { call, cause })
}
