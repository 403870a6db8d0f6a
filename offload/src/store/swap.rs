//! An engine's swap files, and what has moved through them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::disk::{SwapFile, check_free_space, is_in_ram};
use crate::base::{Error, Result, format_bytes};
use crate::plan::{Layout, Plan, Settings, SwapFolder};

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
    pub journal: Option<JournalFiles>,
}

pub(crate) struct JournalFiles {
    pub bases: Arc<SwapFile>,
    pub logs: Arc<SwapFile>,
}

impl JournalFiles {
    /// None if it would take the room that the job's checkpoints may need, or take RAM.
    fn create(plan: &Plan, settings: &Settings, state: &SwapFile) -> Option<Self> {
        let (journal, folder) = (plan.journal.as_ref()?, settings.folder_for_state()?);
        if is_in_ram(&folder.path) {
            return None;
        }
        // A save keeps the last checkpoint until the next is whole. Other ranks need as much.
        let wanted_bytes =
            (journal.disk_bytes() + 2 * plan.checkpoint_bytes()) * (1 + settings.peers as u64);
        let create = |layout: &Layout| {
            SwapFile::create(folder, layout.disk_bytes())
                .map(Arc::new)
                .ok()
        };
        let has_room = check_free_space(state.file.as_ref()?, wanted_bytes).is_ok();
        let files = has_room
            .then(|| create(&journal.bases).zip(create(&journal.logs)))
            .flatten();
        if files.is_none() {
            log::warn!(
                "{}: with {} free in {}, a journal of gradients would halve what each step \
                 writes. Results are the same",
                folder.key,
                format_bytes(wanted_bytes as f64),
                folder.path.display()
            );
        }
        files.map(|(bases, logs)| Self { bases, logs })
    }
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
        let state = create(for_state, for_weights, plan.state.disk_bytes())?;
        Ok(Self {
            gradients: create(&None, &spill_folder, plan.gradients.disk_bytes())?,
            weights: create(for_weights, for_state, plan.weights.disk_bytes())?,
            journal: (state.as_ref()).and_then(|state| JournalFiles::create(plan, settings, state)),
            state,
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
            .chain(
                self.journal
                    .iter()
                    .flat_map(|files| [&files.bases, &files.logs]),
            )
    }
}

#[cfg(test)]
mod tests {
    use offramp_simd::Dtype;

    use super::*;
    use crate::plan::Parameter;

    #[test]
    fn a_journal_is_kept_only_if_it_leaves_room_on_the_drive() {
        let folder = tempfile::tempdir_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        let mut settings = Settings {
            swap_folder: Some(SwapFolder::new(folder.path())),
            ..Settings::default()
        };
        let parameter = Parameter::new("weight", 1 << 20, Dtype::Bf16);
        let plan = Plan::new(vec![parameter], &settings, 0).unwrap();
        assert!(Swap::create(&plan, &settings).unwrap().journal.is_some());
        settings.peers = 1 << 30; // Together they would need petabytes.
        assert!(Swap::create(&plan, &settings).unwrap().journal.is_none());
    }
}
