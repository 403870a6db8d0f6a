//! Steering the cache, which changes speed and never a result. Only x86-64 is steered.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::Pod;

use crate::vector::BLOCK;

/// Starts to fetch the block that lies `distance` values past `block`, if there is one.
#[inline(always)]
pub fn prefetch<T>(block: &[T], distance: usize) {
    for line in block.chunks_exact(64 / size_of::<T>()) {
        prefetch_line(&line[0], distance);
    }
}

/// The same for the cache line of a single value.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch_line<T>(value: &T, distance: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch does not fault on any address.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).wrapping_add(distance).cast());
    }
}

/// Blocks to be overwritten without first being read into the cache, which saves a third of a
/// copy's memory traffic if they are aligned to 16 bytes. Dropping this value orders the writes
/// before later accesses, so it must not be leaked.
pub struct Streamed<'a, T>(&'a mut [[T; BLOCK]]);

impl<'a, T: Pod> Streamed<'a, T> {
    #[inline(always)]
    pub fn new(blocks: &'a mut [[T; BLOCK]]) -> Self {
        Self(blocks)
    }

    /// Overwrites the next block.
    #[inline(always)]
    pub fn push(&mut self, from: &[T; BLOCK]) {
        let to = self.0.split_off_first_mut().expect("a block is left");
        #[cfg(target_arch = "x86_64")]
        if let Ok(pieces) = bytemuck::try_cast_slice_mut::<T, u128>(to) {
            for (to, from) in pieces
                .iter_mut()
                .zip(from.chunks_exact(16 / size_of::<T>()))
            {
                // SAFETY: every x86-64 has SSE2. Both pieces hold 16 bytes, and a `u128` is aligned
                // to as many. Nothing else can reach the block until `drop` has fenced.
                unsafe {
                    _mm_stream_si128((&raw mut *to).cast(), _mm_loadu_si128(from.as_ptr().cast()))
                };
            }
            return;
        }
        *to = *from;
    }
}

impl<T> Drop for Streamed<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 has SSE.
        unsafe {
            _mm_sfence();
        }
    }
}
