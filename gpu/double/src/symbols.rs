//! The functions of `cuda.h` and `nccl.h` that the Rust tests reach. The shim includes this too.

/// `ncclUniqueId`, the only argument that is passed as a structure.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// Hands the list to `$consumer`. Handles and device addresses are `usize`.
macro_rules! with_symbols {
    ($consumer:ident) => {
        $consumer! {
            cuInit(flags: u32) -> u32;
            cuGetErrorString(status: u32, text: *mut *const std::ffi::c_char) -> u32;
            cuDeviceGet(device: *mut i32, ordinal: i32) -> u32;
            cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) -> u32;
            cuDevicePrimaryCtxRelease_v2(device: i32) -> u32;
            cuCtxPushCurrent_v2(context: usize) -> u32;
            cuCtxPopCurrent_v2(context: *mut usize) -> u32;
            cuThreadExchangeStreamCaptureMode(mode: *mut u32) -> u32;
            cuStreamCreate(stream: *mut usize, flags: u32) -> u32;
            cuStreamDestroy_v2(stream: usize) -> u32;
            cuStreamWaitEvent(stream: usize, event: usize, flags: u32) -> u32;
            cuStreamSynchronize(stream: usize) -> u32;
            cuEventCreate(event: *mut usize, flags: u32) -> u32;
            cuEventDestroy_v2(event: usize) -> u32;
            cuEventRecord(event: usize, stream: usize) -> u32;
            cuEventSynchronize(event: usize) -> u32;
            cuMemAlloc_v2(address: *mut usize, len: usize) -> u32;
            cuMemFree_v2(address: usize) -> u32;
            cuMemHostAlloc(address: *mut usize, len: usize, flags: u32) -> u32;
            cuMemFreeHost(address: usize) -> u32;
            cuMemHostRegister_v2(start: usize, len: usize, flags: u32) -> u32;
            cuMemHostUnregister(start: usize) -> u32;
            cuMemsetD8Async(to: usize, value: u8, len: usize, stream: usize) -> u32;
            cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32;
            cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32;
            cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> u32;
            ncclGetErrorString(status: u32) -> *const std::ffi::c_char;
            ncclGetUniqueId(id: *mut UniqueId) -> u32;
            ncclCommInitRank(comm: *mut usize, ranks: i32, id: UniqueId, rank: i32) -> u32;
            ncclCommDestroy(comm: usize) -> u32;
            ncclCommAbort(comm: usize) -> u32;
            ncclReduceScatter(
                from: usize, to: usize, count: usize, dtype: u32, op: u32, comm: usize, stream: usize
            ) -> u32;
            ncclAllReduce(
                from: usize, to: usize, count: usize, dtype: u32, op: u32, comm: usize, stream: usize
            ) -> u32;
        }
    };
}

macro_rules! declare_table {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        #[repr(C)]
        pub struct Table {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }
    };
}
with_symbols!(declare_table);
