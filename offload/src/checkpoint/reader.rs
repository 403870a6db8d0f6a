//! Reads any range of any saved tensor, whatever the ranks, type and layout that it was saved with.

use std::collections::HashMap;
use std::collections::btree_map::{BTreeMap, Entry};
use std::path::{Path, PathBuf};

use offramp_simd::{Dtype, Floats, FloatsMut, Kernels, Landing, Weights};

use super::StoredType;
use super::folder::{find, read_manifest};
use super::foreign::Foreign;
use super::manifest::{Adapter, Contents, Kind, Model, Role, Tensor, float_type};
use super::origin::Origin;
use super::tensor_file::{Outline, TensorReader};
use crate::base::{Error, Result, machine};

/// An open checkpoint. Its files are opened as they are first needed, and stay open.
pub struct Checkpoint {
    folder: PathBuf,
    pub(super) contents: Contents,
    /// The saved rank whose buffers and state this reader gets.
    rank: usize,
    index_of: HashMap<String, usize>,
    files: BTreeMap<(usize, Role), TensorReader>,
    /// Takes the place of those files, if DeepSpeed saved it.
    foreign: Option<Foreign>,
    /// The last tensor that was wanted in another layout than it was saved in, so rearranged.
    rearranged: BTreeMap<Role, (Tensor, Vec<u8>)>,
    kernels: Kernels,
}

/// One rank's run of a tensor.
struct Piece {
    rank: usize,
    offset_bytes: usize,
    len_bytes: usize,
}

impl Checkpoint {
    /// Opens `tag` under `root`, by default the latest, for one `rank` of `ranks`. Returns None if
    /// no tag is given and nothing was ever saved there.
    pub fn open(root: &Path, tag: Option<&str>, rank: usize, ranks: usize) -> Result<Option<Self>> {
        let Some(folder) = find(root, tag)? else {
            return Ok(None);
        };
        let contents = read_manifest(&folder)?;
        let has_own_share = contents.ranks.len() == ranks && rank < ranks;
        Self::of(folder, contents, if has_own_share { rank } else { 0 }).map(Some)
    }

    /// Opens DeepSpeed's files in `folder`, given a `description` of them in JSON.
    pub fn open_foreign(folder: &Path, description: &str) -> Result<Self> {
        let (foreign, contents) = Foreign::new(folder, description)?;
        Ok(Self {
            foreign: Some(foreign),
            ..Self::of(folder.to_owned(), contents, 0)?
        })
    }

    fn of(folder: PathBuf, contents: Contents, rank: usize) -> Result<Self> {
        let tensors = contents.model.tensors.iter().enumerate();
        let names = tensors.flat_map(|(index, tensor)| {
            let names = std::iter::once(&tensor.name).chain(&tensor.keys);
            names.map(move |name| (name.clone(), index))
        });
        Ok(Self {
            rank,
            index_of: names.collect(),
            files: BTreeMap::new(),
            foreign: None,
            rearranged: BTreeMap::new(),
            kernels: machine::kernels()?,
            folder,
            contents,
        })
    }

    /// Opens the [`folder`](Self::folder) of a checkpoint that the caller has open too.
    pub(crate) fn reopen(folder: &Path, identity: &str) -> Result<Self> {
        let same = Self::open(folder, None, 0, 1)?.filter(|found| found.identity() == identity);
        same.ok_or_else(|| Error::refusing(folder, "another job saved over it just now"))
    }

    /// Differs between any two saves.
    pub fn identity(&self) -> &str {
        self.contents.files().next().map_or("", |file| &file.name)
    }

    /// The folder of its tag.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The tensors that it holds.
    pub fn model(&self) -> &Model {
        &self.contents.model
    }

    /// Tells it what its files do not say. They stay as they are.
    pub fn set_origin(&mut self, origin: Origin, adapter: Option<Adapter>) {
        (self.contents.model.origin, self.contents.model.adapter) = (Some(origin), adapter);
    }

    /// The JSON that this rank saved, or that the first did if the number of ranks has changed.
    pub fn state(&self) -> &str {
        self.contents.ranks[self.rank].state.get()
    }

    /// The parameters that had a gradient.
    pub fn gradients(&self) -> &[String] {
        &self.contents.optimizer().gradients
    }

    /// The saved tensor that has this name or key.
    pub(super) fn tensor(&self, name: &str) -> Option<&Tensor> {
        let index = self.index_of.get(name)?;
        Some(&self.contents.model.tensors[*index])
    }

    pub(super) fn needed(&self, name: &str) -> Result<&Tensor> {
        (self.tensor(name)).ok_or_else(|| self.wrong_model(format!("it lacks '{name}'")))
    }

    /// The saved tensor that has `wanted`'s name, if its values can become `wanted`'s.
    pub fn counterpart(&self, wanted: &Tensor) -> Result<&Tensor> {
        wanted.check().map_err(Error::Invalid)?;
        let name = &wanted.name;
        let saved = self.needed(name)?;
        let converts = float_type(saved.dtype)
            .and(float_type(wanted.dtype))
            .is_some();
        if saved.shape != wanted.shape || (saved.dtype != wanted.dtype && !converts) {
            return Err(self.wrong_model(format!(
                "its '{name}' is {} of shape {:?}, and the model's is {} of shape {:?}",
                saved.dtype, saved.shape, wanted.dtype, wanted.shape
            )));
        }
        Ok(saved)
    }

    /// Reads `wanted`'s weights in its type and layout, from element `start` on.
    pub fn read_weights(&mut self, wanted: &Tensor, start: usize, out: &mut [u8]) -> Result<()> {
        let saved = self.counterpart(wanted)?.without_keys();
        let stored = self.stored_as(&saved, Role::Weights)?;
        let Some(dtype) = float_type(wanted.dtype).filter(|_| stored != wanted.dtype) else {
            return self.read_stored(&saved, wanted, Role::Weights, start, out);
        };
        let mut values = vec![0.0; out.len() / dtype.size_bytes()];
        self.read_floats(wanted, Role::Weights, start, &mut values)?;
        if saved.dtype == wanted.dtype {
            // These are masters, and must round to the very weights that the model had.
            round_masters(&values, dtype, out);
        } else {
            let out = FloatsMut::from_bytes(dtype, out);
            self.kernels
                .accumulate(out, Floats::F32(&values), 1.0, Landing::Overwrite);
        }
        Ok(())
    }

    /// Reads `wanted`'s masters, moment or gradient in fp32 and in its layout.
    pub(super) fn read_floats(
        &mut self,
        wanted: &Tensor,
        role: Role,
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        let saved = self.counterpart(wanted)?.without_keys();
        let dtype = float_type(self.stored_as(&saved, role)?);
        let dtype =
            dtype.ok_or_else(|| self.wrong_model(format!("'{}' is no float", saved.name)))?;
        if dtype == Dtype::F32 {
            return self.read_stored(&saved, wanted, role, start, bytemuck::cast_slice_mut(out));
        }
        let mut halves = vec![0u16; out.len()];
        let bytes = bytemuck::cast_slice_mut(&mut halves);
        self.read_stored(&saved, wanted, role, start, bytes)?;
        let (out, values) = (FloatsMut::F32(out), Floats::from_bytes(dtype, bytes));
        self.kernels
            .accumulate(out, values, 1.0, Landing::Overwrite);
        Ok(())
    }

    /// The outline of a tensor that the state refers to.
    pub fn outline(&mut self, name: &str) -> Result<Outline> {
        let found = self.file(self.rank, Role::Local)?.metadata.info(name);
        let found = found.map(|info| (name.to_owned(), info.dtype, info.shape.clone()));
        found.ok_or_else(|| Error::refusing(&self.folder, format!("its files lack '{name}'")))
    }

    /// Reads the whole of such a tensor.
    pub fn read_whole(&mut self, name: &str, out: &mut [u8]) -> Result<()> {
        let file = self.file(self.rank, Role::Local)?;
        match file.metadata.info(name).map(|info| info.data_offsets) {
            Some((start, end)) if end - start == out.len() => file.read(start, out),
            _ => Err(Error::Invalid(format!("'{name}' has another size"))),
        }
    }

    /// Holds the size that the manifest gives a tensor to what the files hold.
    pub(super) fn check_size(&mut self, wanted: &Tensor) -> Result<()> {
        let saved = self.counterpart(wanted)?.without_keys();
        self.check_held(&saved, Role::Weights)
    }

    fn check_held(&mut self, saved: &Tensor, role: Role) -> Result<()> {
        match self.foreign {
            Some(_) => self.stored_as(saved, role).map(drop),
            None => self.pieces(saved, role).map(drop),
        }
    }

    fn stored_as(&self, saved: &Tensor, role: Role) -> Result<StoredType> {
        match &self.foreign {
            Some(foreign) => foreign.stored_as(saved, role),
            None => Ok(stored_in_own_files(saved)),
        }
    }

    fn wrong_model(&self, difference: String) -> Error {
        Error::refusing(
            &self.folder,
            format!("it is of another model: {difference}"),
        )
    }

    fn read_stored(
        &mut self,
        saved: &Tensor,
        wanted: &Tensor,
        role: Role,
        start: usize,
        out: &mut [u8],
    ) -> Result<()> {
        let element_bytes = self.stored_as(saved, role)?.bitsize() / 8;
        let end = start.saturating_add(out.len().div_ceil(element_bytes));
        if end > saved.elements() {
            let name = &saved.name;
            return Err(Error::Invalid(format!("'{name}' has no element {end}")));
        }
        if saved.order == wanted.order {
            return self.read_pieces(saved, role, start * element_bytes, out);
        }
        if self
            .rearranged
            .get(&role)
            .is_none_or(|held| held.0 != *wanted)
        {
            self.check_held(saved, role)?; // The size is real before it is allocated.
            let mut whole = vec![0; saved.elements() * element_bytes];
            self.read_pieces(saved, role, 0, &mut whole)?;
            let whole = rearrange(&whole, saved, wanted, element_bytes);
            self.rearranged.insert(role, (wanted.clone(), whole));
        }
        out.copy_from_slice(&self.rearranged[&role].1[start * element_bytes..][..out.len()]);
        Ok(())
    }

    fn read_pieces(
        &mut self,
        saved: &Tensor,
        role: Role,
        mut skip_bytes: usize,
        mut out: &mut [u8],
    ) -> Result<()> {
        if let Some(foreign) = &mut self.foreign {
            return foreign.read(saved, role, skip_bytes, out);
        }
        let (role, pieces) = self.pieces(saved, role)?;
        for piece in pieces {
            let len = piece.len_bytes.saturating_sub(skip_bytes).min(out.len());
            let (now, later) = out.split_at_mut(len);
            if len > 0 {
                let file = self.file(piece.rank, role)?;
                file.read(piece.offset_bytes + skip_bytes, now)?;
            }
            (skip_bytes, out) = (skip_bytes.saturating_sub(piece.len_bytes), later);
        }
        Ok(())
    }

    /// Which files hold a tensor, and where. They are checked to hold all of it.
    fn pieces(&mut self, saved: &Tensor, role: Role) -> Result<(Role, Vec<Piece>)> {
        let (role, frozen, ranks) = match saved.kind {
            Kind::Trained | Kind::Frozen => (role, Role::Frozen, 0..self.contents.ranks.len()),
            Kind::Unmanaged => (Role::Local, Role::FrozenLocal, 0..1),
            Kind::Buffer => (Role::Local, Role::FrozenLocal, self.rank..self.rank + 1),
        };
        let is_apart = saved.kind != Kind::Trained && self.lists(ranks.start, frozen, saved)?;
        let role = if is_apart { frozen } else { role };
        let (dtype, mut pieces) = (stored_in_own_files(saved), Vec::new());
        for rank in ranks {
            let info = self.file(rank, role)?.metadata.info(&saved.name);
            pieces.extend(info.filter(|info| info.dtype == dtype).map(|info| Piece {
                rank,
                offset_bytes: info.data_offsets.0,
                len_bytes: info.data_offsets.1 - info.data_offsets.0,
            }));
        }
        let held_bytes: usize = pieces.iter().map(|piece| piece.len_bytes).sum();
        if held_bytes != saved.elements() * (dtype.bitsize() / 8) {
            let cause = format!("its files do not hold the '{}' of its manifest", saved.name);
            return Err(Error::refusing(&self.folder, cause));
        }
        Ok((role, pieces))
    }

    fn lists(&mut self, rank: usize, role: Role, saved: &Tensor) -> Result<bool> {
        Ok(self.contents.ranks[rank].files.contains_key(&role)
            && self.file(rank, role)?.metadata.info(&saved.name).is_some())
    }

    fn file(&mut self, rank: usize, role: Role) -> Result<&mut TensorReader> {
        match self.files.entry((rank, role)) {
            Entry::Occupied(open) => Ok(open.into_mut()),
            Entry::Vacant(place) => {
                let record = self.contents.ranks[rank].files.get(&role).ok_or_else(|| {
                    Error::refusing(&self.folder, format!("rank {rank} saved no {role:?}"))
                })?;
                let mut file = TensorReader::open(&self.folder, record)?;
                file.rest(); // With many ranks, most files are opened only for their header.
                Ok(place.insert(file))
            }
        }
    }
}

fn stored_in_own_files(saved: &Tensor) -> StoredType {
    match saved.kind {
        Kind::Trained => StoredType::F32,
        _ => saved.dtype,
    }
}

/// Rounds as the update does, which for bf16 takes ties away from zero.
fn round_masters(masters: &[f32], dtype: Dtype, weights: &mut [u8]) {
    let mut extra = vec![0u32; masters.len()];
    let extra =
        &mut bytemuck::cast_slice_mut(&mut extra)[..masters.len() * dtype.master_extra_bytes()];
    Weights::from_bytes(dtype, weights, extra).write_masters(masters);
}

/// The elements of `from`, in the order that `to` keeps them in memory.
fn rearrange(bytes: &[u8], from: &Tensor, to: &Tensor, element_bytes: usize) -> Vec<u8> {
    let (strides, dimensions) = (from.strides(), to.dimensions());
    let mut out = Vec::with_capacity(bytes.len());
    for element in 0..to.elements() {
        let (mut rest, mut source) = (element, 0);
        for &dimension in dimensions.iter().rev() {
            source += rest % to.shape[dimension] * strides[dimension];
            rest /= to.shape[dimension];
        }
        out.extend_from_slice(&bytes[source * element_bytes..][..element_bytes]);
    }
    out
}
