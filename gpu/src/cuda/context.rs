//! The primary context that we share with PyTorch.

use std::ffi::c_uint;
use std::sync::Arc;
use std::{fmt, ptr};

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};

use super::library::Library;
use crate::Error;

/// Makes one driver call with a context current, and names the call if it fails.
macro_rules! driver {
    ($context:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $context
            .bound(|| ($context.library.$call)($($argument),*))
            .and_then(|status| $context.library.check(stringify!($call), status))
    };
}
pub(super) use driver;

/// One reference to a device's primary context. Everything created in it holds an `Arc` of this.
pub(crate) struct Context {
    pub(super) library: &'static Library,
    device: CUdevice,
    handle: usize,
}

impl Context {
    pub fn retain(ordinal: usize) -> Result<Arc<Self>, Error> {
        let library = Library::get()?;
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: the driver is loaded, and the outputs are locals.
        unsafe {
            library.check("cuInit", (library.cuInit)(0))?;
            let status = (library.cuDeviceGet)(&mut device, ordinal.try_into().unwrap_or(i32::MAX));
            library.check("cuDeviceGet", status)?;
            let status = (library.cuDevicePrimaryCtxRetain)(&mut handle, device);
            library.check("cuDevicePrimaryCtxRetain", status)?;
        }
        let handle = handle as usize;
        Ok(Arc::new(Self {
            library,
            device,
            handle,
        }))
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
        let status = unsafe { (self.library.cuCtxPushCurrent_v2)(self.handle as CUcontext) };
        self.library.check("cuCtxPushCurrent_v2", status)?;
        // In the default mode, a wait here would fail, and spoil a graph that any thread captures.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
        self.exchange_capture_mode(&mut mode);
        let result = work();
        self.exchange_capture_mode(&mut mode);
        // SAFETY: this undoes the push above, and the output is a temporary.
        let status = unsafe { (self.library.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
        self.library.check("cuCtxPopCurrent_v2", status)?;
        Ok(result)
    }

    fn exchange_capture_mode(&self, mode: &mut c_uint) {
        if let Some(exchange) = self.library.exchange_capture_mode {
            // SAFETY: it only swaps a valid mode with this thread's, and fails only for others.
            unsafe { exchange(mode) };
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Context")
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // Like every release in this crate, this fails harmlessly once the driver has shut down.
        // SAFETY: this gives back the reference that `retain` took.
        let _ = unsafe { (self.library.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
