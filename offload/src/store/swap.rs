//! An engine's swap files, and what has moved through them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::disk::SwapFile;
use crate::base::{Error, Result, format_bytes};
use crate::plan::{Plan, Settings, SwapFolder};

/// The bytes that have moved through the swap files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Read since the engine started.
    pub read_bytes: u64,
    /// Written since the engine started.
    pub written_bytes: u64,
}

/// The swap files, one for each layout. That of the weights may be on another drive.
#[derive(Default)]
pub(crate) struct Swap {
    pub state: Option<Arc<SwapFile>>,
    pub gradients: Option<Arc<SwapFile>>,
    pub weights: Option<Arc<SwapFile>>,
}

impl Swap {
    pub fn create(plan: &Plan, settings: &Settings) -> Result<Self> {
        let (for_state, for_weights) = (&settings.swap_folder, &settings.weights_folder);
        let create = |own: &Option<SwapFolder>, other: &Option<SwapFolder>, bytes| {
            // A bad folder is refused even by a job that would not need it.
            let folder = own.as_ref().or(other.as_ref().filter(|_| bytes > 0));
            let file = folder.map(|folder| SwapFile::create(folder, bytes));
            let file = file.transpose().map_err(|mut error| {
                if let Error::SwapFolder { cause, .. } = &mut error
                    && plan.disk_bytes() > bytes
                {
                    let all = format_bytes(plan.disk_bytes() as f64);
                    *cause += &format!(". All of the job's swap takes {all}");
                }
                error
            })?;
            Ok::<_, Error>(file.filter(|_| bytes > 0).map(Arc::new))
        };
        let spill_folder = settings.folder_for_state().cloned();
        Ok(Self {
            state: create(for_state, for_weights, plan.state.disk_bytes())?,
            gradients: create(&None, &spill_folder, plan.gradients.disk_bytes())?,
            weights: create(for_weights, for_state, plan.weights.disk_bytes())?,
        })
    }

    pub fn traffic(&self) -> Traffic {
        let files = || self.files();
        Traffic {
            read_bytes: files().map(|file| file.read_bytes.load(Relaxed)).sum(),
            written_bytes: files().map(|file| file.written_bytes.load(Relaxed)).sum(),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<SwapFile>> {
        self.state
            .iter()
            .chain(&self.gradients)
            .chain(&self.weights)
    }
}
