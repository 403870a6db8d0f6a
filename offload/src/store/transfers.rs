//! For transfers that no ring of slots serves: threads to wait on, and aligned memory.

use std::cell::RefCell;

use parking_lot::Mutex;

use crate::base::{Arena, Error, OnProgress, Result};
use crate::plan::SECTOR_BYTES;

/// Enough transfers in flight to keep a drive busy.
const THREADS: usize = 8;

/// Has several threads `work` through `items`. Each returns the bytes that `progress` hears of.
pub(super) fn side_by_side<T>(
    items: impl ExactSizeIterator<Item = T> + Send,
    work: impl Fn(T) -> Result<u64> + Sync,
    progress: OnProgress<'_>,
) -> Result<()> {
    if items.len() <= 1 {
        return items.into_iter().try_for_each(|item| progress(work(item)?));
    }
    let (threads, items) = (THREADS.min(items.len()), Mutex::new(items));
    let next = || items.lock().next();
    // Not rayon's pool, whose threads are too few to wait, and are missing in a forked process.
    std::thread::scope(|scope| {
        let (sender, results) = std::sync::mpsc::channel();
        for sender in std::iter::repeat_n(sender, threads) {
            let (next, work) = (&next, &work);
            // They stop as soon as nobody listens.
            scope.spawn(move || {
                std::iter::from_fn(next)
                    .all(|item| sender.send(Error::catching(|| work(item))).is_ok())
            });
        }
        results.into_iter().try_for_each(|bytes| progress(bytes?))
    })
}

/// Lends this thread's memory for `O_DIRECT`: the whole sectors that hold `len_bytes`.
pub(super) fn with_sectors<T>(len_bytes: usize, work: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
    thread_local! {
        static SECTORS: RefCell<Option<Arena>> = const { RefCell::new(None) };
    }
    let len_bytes = len_bytes.next_multiple_of(SECTOR_BYTES);
    SECTORS.with_borrow_mut(|kept| {
        let buffer = match kept {
            Some(buffer) if buffer.len_bytes() >= len_bytes => buffer,
            _ => {
                let larger = Arena::new(len_bytes.next_power_of_two())?;
                larger.set_inherited(true); // A forked child has this thread's variables.
                kept.insert(larger)
            }
        };
        Ok(work(&mut buffer.bytes_mut()[..len_bytes]))
    })
}
