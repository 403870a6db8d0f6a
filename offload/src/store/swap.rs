//! An engine's swap files, and what has moved through them.

use std::iter::zip;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::disk::SwapFile;
use super::origins::Origins;
use super::volume::Volume;
use crate::base::{Error, Result, format_bytes};
use crate::plan::{Layout, Plan, Settings, SwapFolder};

/// The bytes that have moved through the swap files, and come from a model's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Read since the engine started.
    pub read_bytes: u64,
    /// Written since the engine started.
    pub written_bytes: u64,
}

impl Traffic {
    pub(crate) fn and(self, other: Self) -> Self {
        Self {
            read_bytes: self.read_bytes + other.read_bytes,
            written_bytes: self.written_bytes + other.written_bytes,
        }
    }

    pub(super) fn of<'a>(files: impl Iterator<Item = &'a Arc<SwapFile>>) -> Self {
        let each = files.map(|file| Self {
            read_bytes: file.read_bytes.load(Relaxed),
            written_bytes: file.written_bytes.load(Relaxed),
        });
        each.fold(Self::default(), Self::and)
    }
}

/// The files of one layout: one on each of its drives, or none if it has nothing on disk.
pub(crate) type Files = Vec<Arc<SwapFile>>;

/// The swap files. Those of the weights may be on other drives than the rest.
#[derive(Default)]
pub(crate) struct Swap {
    pub state: Files,
    pub gradients: Files,
    pub weights: Files,
    pub journal: Option<JournalFiles>,
    /// Where weights lie until they are written.
    pub origins: Option<Arc<Origins>>,
}

#[derive(Default)]
pub(crate) struct JournalFiles {
    pub bases: Files,
    pub logs: Files,
}

fn create_files(layout: &Layout, folders: &[&SwapFolder], settings: &Settings) -> Result<Files> {
    let is_needed = layout.unplaced().next().is_some();
    if folders.is_empty() || (!is_needed && layout.inherited_files() > 0) {
        return Ok(Files::new());
    }
    // The service has the files of all ranks in one process, which counts each of them.
    let ranks = match settings.shares_weights {
        true => 1,
        false => 1 + settings.peers as u64,
    };
    let sizes = layout.dealt_over(folders.len()).1;
    let files = zip(folders, sizes).map(|(folder, size)| SwapFile::create(folder, size, ranks));
    let mut files = files
        .map(|file| file.map(Arc::new))
        .collect::<Result<Files>>()?;
    files.retain(|_| is_needed);
    Ok(files)
}

/// For each folder, by its pool: what its file system must have free. The folders share
/// `dealt_bytes` equally, and the first also keeps `reserved_bytes`.
fn room_wanted(pools: &[&str], dealt_bytes: u64, reserved_bytes: u64) -> Vec<u64> {
    let wanted = |pool: &&str| {
        let shares = pools.iter().filter(|&other| other == pool).count();
        let reserved_bytes = reserved_bytes * u64::from(*pool == pools[0]);
        dealt_bytes * shares as u64 / pools.len() as u64 + reserved_bytes
    };
    pools.iter().map(wanted).collect()
}

impl JournalFiles {
    /// None if it would take the room that the job's checkpoints may need, or take RAM.
    fn create(
        plan: &Plan,
        settings: &Settings,
        folders: &[&SwapFolder],
        beside: &Swap,
    ) -> Option<Self> {
        let journal = plan.journal.as_ref()?;
        let added_bytes = journal.bases.added_bytes() + journal.logs.added_bytes();
        if added_bytes == 0 {
            return Some(Self::default());
        }
        let volumes: Vec<_> = folders.iter().map(|one| Volume::of(&one.path)).collect();
        if volumes.iter().any(Volume::is_in_ram) {
            return None;
        }
        if volumes.iter().any(|volume| volume.kind == "btrfs") {
            // Until then it reports the room that they have just reserved as free.
            for file in beside.files().flat_map(|swap| &swap.file) {
                let _ = file.sync_all();
            }
        }
        let create = |layout| create_files(layout, folders, settings).ok();
        let pools: Vec<_> = volumes.iter().map(|volume| &*volume.pool).collect();
        let ranks = 1 + settings.peers as u64;
        // A save keeps the last checkpoint until the next is whole. Other ranks need as much.
        let wanted = room_wanted(
            &pools,
            added_bytes * ranks,
            2 * plan.checkpoint_bytes() * ranks,
        );
        let short = zip(&volumes, &wanted)
            .position(|(volume, &wanted_bytes)| volume.check_room(wanted_bytes).is_err());
        let files = match short {
            Some(_) => None,
            None => create(&journal.bases).zip(create(&journal.logs)),
        };
        if files.is_none() {
            let at = short.unwrap_or(0);
            log::warn!(
                "{}: with {} free in {}, a journal of gradients would halve what each step \
                 writes. Results are the same",
                folders[at].key,
                format_bytes(wanted[at] as f64),
                folders[at].path.display()
            );
        }
        files.map(|(bases, logs)| Self { bases, logs })
    }
}

impl Swap {
    /// The files for the pages that have no place yet.
    pub fn create(plan: &Plan, settings: &Settings) -> Result<Self> {
        let [for_state, for_weights] = &settings.drives();
        let create = |layout: &Layout, own: &[&SwapFolder], other: &[&SwapFolder]| {
            // A bad folder is refused even by a job that would not need it.
            let borrows = own.is_empty() && layout.disk_bytes() > 0;
            create_files(layout, if borrows { other } else { own }, settings).map_err(
                |mut error| {
                    if let Error::SwapFolder {
                        cause,
                        needed_bytes,
                        ..
                    } = &mut error
                        && plan.disk_bytes() > *needed_bytes
                    {
                        let all = format_bytes(plan.disk_bytes() as f64);
                        *cause += &format!(". All of the job's swap takes {all}");
                    }
                    error
                },
            )
        };
        let for_spills = match for_state.is_empty() {
            true => for_weights,
            false => for_state,
        };
        let mut swap = Self {
            state: create(&plan.state, for_state, for_weights)?,
            gradients: create(&plan.gradients, &[], for_spills)?,
            weights: create(&plan.weights, for_weights, for_state)?,
            ..Self::default()
        };
        swap.journal = JournalFiles::create(plan, settings, for_spills, &swap);
        Ok(swap)
    }

    /// Those of the layouts in the order of [`Plan::layouts`], and then of the journal's two.
    fn by_layout(&self) -> impl Iterator<Item = &Files> {
        let journal = self.journal.iter().flat_map(|of| [&of.bases, &of.logs]);
        [&self.weights, &self.gradients, &self.state]
            .into_iter()
            .chain(journal)
    }

    /// Leaves the pages of `plan` the places that they have here under the `earlier` one.
    pub fn bequeath(&self, earlier: &Plan, plan: &mut Plan) {
        let journal = earlier.journal.iter().flat_map(|of| [&of.bases, &of.logs]);
        let mut had = earlier.layouts().chain(journal).zip(self.by_layout());
        let mut inherit = |layout: &mut Layout| {
            if let Some((earlier, files)) = had.next() {
                layout.inherit(earlier, files.len());
            }
        };
        plan.layouts_mut().into_iter().for_each(&mut inherit);
        if let Some(journal) = &mut plan.journal {
            [&mut journal.bases, &mut journal.logs]
                .into_iter()
                .for_each(inherit);
        }
    }

    /// These files, behind those that `plan` has inherited from `earlier`.
    pub fn behind(self, earlier: &Self, plan: &Plan) -> Self {
        let join = |layout: &Layout, had: &Files, added: Files| {
            [&had[..layout.inherited_files()], &added].concat()
        };
        let none = JournalFiles::default();
        let had = earlier.journal.as_ref().unwrap_or(&none);
        Self {
            weights: join(&plan.weights, &earlier.weights, self.weights),
            gradients: join(&plan.gradients, &earlier.gradients, self.gradients),
            state: join(&plan.state, &earlier.state, self.state),
            journal: (plan.journal.as_ref().zip(self.journal)).map(|(planned, added)| {
                JournalFiles {
                    bases: join(&planned.bases, &had.bases, added.bases),
                    logs: join(&planned.logs, &had.logs, added.logs),
                }
            }),
            origins: earlier.origins.clone(),
        }
    }

    /// What has moved through those of its files that `later` lacks.
    pub fn traffic_lost_to(&self, later: &Self) -> Traffic {
        Traffic::of(
            (self.files()).filter(|file| !later.files().any(|kept| Arc::ptr_eq(file, kept))),
        )
    }

    pub fn traffic(&self) -> Traffic {
        let mut traffic = Traffic::of(self.files());
        traffic.read_bytes += (self.origins.as_ref()).map_or(0, |all| all.read_bytes.load(Relaxed));
        traffic
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<SwapFile>> {
        self.by_layout().flatten()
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
        settings.shares_weights = true; // Or a drive that sets nothing aside would refuse the state.
        assert!(Swap::create(&plan, &settings).unwrap().journal.is_none());
    }

    #[test]
    fn folders_on_one_file_system_need_their_shares_together() {
        assert_eq!(room_wanted(&["a"], 12, 100), [112]);
        assert_eq!(room_wanted(&["a", "a"], 12, 100), [112, 112]);
        assert_eq!(room_wanted(&["a", "b", "b"], 12, 100), [104, 8, 8]);
    }
}
