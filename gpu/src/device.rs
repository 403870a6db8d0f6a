//! The one interface behind which every kind of device sits.

use crate::{DeviceBuffer, Error, Event, PinnedInPlace, Stream};

/// Every chunk starts at a multiple of this within its source.
pub const CHUNK_ALIGN_BYTES: usize = 64 << 10;

/// Consecutive bytes of one source of a download.
#[derive(Debug)]
pub struct Chunk<'a> {
    /// The index in `sources`.
    pub source: usize,
    /// Where `bytes` start within the source.
    pub offset_bytes: usize,
    /// Never empty. Aligned to 64 bytes when they come from a ring, else as the source is.
    pub bytes: &'a [u8],
}

/// Somewhere that gradients come from and weights go to. Threads may call it at the same time.
pub trait Device: Send + Sync {
    /// Zeroed memory, aligned to 64 bytes, which is freed with the last buffer that refers to it.
    fn allocate(&self, len_bytes: usize) -> Result<DeviceBuffer, Error>;

    /// An event that completes with all the work queued on `stream` so far.
    fn record(&self, stream: Stream) -> Result<Event, Error>;

    /// Hands `sink` the bytes of `sources` in order, and returns when it has had them all.
    ///
    /// Later copies are in flight while `sink` works. A source is dropped as soon as its last
    /// chunk has left the device. `sink` may upload or wait for an upload, but must not wait for
    /// another download.
    fn download(
        &self,
        sources: Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<(), Error>;

    /// [`download`](Self::download) of what `more` gives, until it has none and all have arrived.
    /// Sources are numbered through. `more` must not wait: it is asked while copies are in flight,
    /// so that the bus does not rest between one batch and the next.
    fn download_all(
        &self,
        more: &mut dyn FnMut() -> Vec<DeviceBuffer>,
        sink: &mut dyn FnMut(Chunk<'_>),
    ) -> Result<(), Error> {
        let mut earlier = 0;
        loop {
            let sources = more();
            let count = sources.len();
            if count == 0 {
                return Ok(());
            }
            self.download(sources, &mut |chunk| {
                let source = earlier + chunk.source;
                sink(Chunk { source, ..chunk });
            })?;
            earlier += count;
        }
    }

    /// Fills each buffer, after its event, with the slice of the same length beside it.
    /// On return the bytes are on the device, so any stream may use them.
    fn upload(&self, pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error>;

    /// Lets uploads from `bytes` skip the ring. None if the device has none, or if the system
    /// would have too little pinned memory left. It may wait for all of the device's work.
    ///
    /// # Safety
    ///
    /// Until the result is dropped, the memory must stay mapped to the same pages: none may be
    /// given back to the kernel, or shared with a forked child until either writes it.
    #[doc(hidden)]
    unsafe fn pin_in_place(&self, _bytes: *const [u8]) -> Option<PinnedInPlace> {
        None
    }

    /// How much host memory this device has allocated pinned.
    fn pinned_bytes(&self) -> usize;
}

pub(crate) fn check_lengths(pieces: &[(DeviceBuffer, &[u8])]) -> Result<(), Error> {
    for (index, (target, bytes)) in pieces.iter().enumerate() {
        let (given, room) = (bytes.len(), target.len_bytes());
        if given != room {
            let cause = format!("piece {index} has {given} bytes for a buffer of {room}");
            return Err(Error::misuse("upload", cause));
        }
    }
    Ok(())
}
