//! Memory that a file backs, for copies of a model that the budget has no RAM for.
//!
//! Libraries that save a model want the addresses of all its tensors at once, and then read them
//! without telling us. So one thread watches the process's mapped pages, and hands those of scratch
//! memory back to the page cache as they pile up.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memmap2::{MmapRaw, UncheckedAdvice};
use parking_lot::Mutex;

use super::volume::{Claim, Volume};
use crate::base::{Error, Result};

const WATCH_INTERVAL: Duration = Duration::from_millis(2);
const TRIM_AFTER_PAGES: u64 = 512;

/// The live maps, and the process that has a thread watching them.
static WATCHED: Mutex<(Vec<Weak<MmapRaw>>, Option<u32>)> = Mutex::new((Vec::new(), None));

/// Zeroed memory in a nameless file, which goes with it.
pub struct Scratch {
    map: Arc<MmapRaw>,
    _claim: Option<Arc<Claim>>,
}

impl Scratch {
    /// Reserves `len_bytes` in `folder`, so that no write to them can find the drive full.
    pub fn new(folder: &Path, len_bytes: usize) -> Result<Self> {
        let reserved = Volume::of(folder).reserve(len_bytes as u64, 1);
        let (file, claim) = reserved.map_err(Error::writing(folder))?;
        let map = Arc::new(MmapRaw::map_raw(&*file).map_err(Error::writing(folder))?);
        let (maps, watcher_pid) = &mut *WATCHED.lock();
        maps.push(Arc::downgrade(&map));
        if *watcher_pid != Some(std::process::id()) {
            // Without the thread, the kernel still takes the pages when it needs them.
            let thread = std::thread::Builder::new().name("offramp-scratch".to_owned());
            *watcher_pid = thread.spawn(watch).ok().map(|_| std::process::id());
        }
        Ok(Self { map, _claim: claim })
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }
}

/// Runs until no map is left.
fn watch() {
    let statm = File::open("/proc/self/statm").ok();
    let mapped_pages = || statm.as_ref().and_then(file_backed_pages).unwrap_or(0);
    let mut floor_pages = 0;
    loop {
        std::thread::sleep(WATCH_INTERVAL);
        let pages = mapped_pages();
        floor_pages = pages.min(floor_pages);
        let has_piled_up = pages > floor_pages + TRIM_AFTER_PAGES;
        let mut watched = WATCHED.lock();
        watched.0.retain(|map| map.strong_count() > 0);
        if watched.0.is_empty() {
            watched.1 = None;
            return;
        }
        if has_piled_up {
            let maps = watched.0.clone();
            drop(watched);
            for map in maps.iter().filter_map(Weak::upgrade) {
                // SAFETY: the map is shared with a file, so dropping its pages changes no byte.
                let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
            }
            floor_pages = mapped_pages();
        }
    }
}

/// The third figure of `statm`.
fn file_backed_pages(statm: &File) -> Option<u64> {
    let mut text = [0; 128];
    let len = statm.read_at(&mut text, 0).ok()?;
    let text = std::str::from_utf8(&text[..len]).ok()?;
    text.split(' ').nth(2)?.parse().ok()
}
