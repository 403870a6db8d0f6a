//! Cuts parameters into pages, and gives each page its tier.

use std::ops::Range;

use offramp_simd::{Dtype, MomentFormat};

use super::journal::state_traffic;
use super::{Budget, JournalPlan, Layout, Parameter, Settings};
use crate::base::{Bytes, Error, Result};
use crate::optim::{Field, Group, Optimizer};

/// Squares are summed over blocks of this length, counted from the start of their parameter.
/// Segments never split a block, so the page size cannot change the norm.
pub(crate) const BLOCK_ELEMENTS: usize = 16 << 10;
/// `O_DIRECT` needs offsets, lengths and buffers on this boundary.
pub(crate) const SECTOR_BYTES: usize = 4096;

const MAX_PAGE_ELEMENTS: usize = 512 << 10;
/// Bounds what is rewritten when one small tensor of a page on disk changes.
const MAX_PAGE_SEGMENTS: usize = 256;
/// Half as many left the drive idle for another twentieth of the time.
pub(crate) const MAX_RING_SLOTS: usize = 32;
/// Small pages cost more than few slots do, so a cap leaves only this many before pages shrink.
const AMPLE_RING_SLOTS: usize = 16;
const MIN_RING_SLOTS: usize = 2;
/// Under a tight cap the rings shrink to about this part of it, or to the lean one.
const RING_SHARE: usize = 8;
const LEAN_RING_SHARE: usize = 64;
/// Weight, gradient, master and moments at their widest.
const MAX_ELEMENT_BYTES: usize = 18;
/// Far beyond any machine, and small enough that no size computed from it overflows.
const MAX_TOTAL_ELEMENTS: usize = 1 << 40;
const MAX_PAGES: usize = MAX_TOTAL_ELEMENTS / MAX_PAGE_ELEMENTS;

/// A run of one parameter's elements, with its byte ranges inside its page's three extents.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub parameter: usize,
    pub page: usize,
    pub elements: Range<usize>,
    pub weights: Range<usize>,
    pub gradients: Range<usize>,
    /// What the fp32 master needs beyond the weight: nothing, a remainder, or all of it.
    pub master_extra: Range<usize>,
    /// A moment that the optimizer does not keep is empty.
    pub exp_avg: Range<usize>,
    pub exp_avg_sq: Range<usize>,
}

/// The part of a segment that a range of its parameter covers.
pub(crate) struct Piece<'a> {
    pub index: usize,
    pub segment: &'a Segment,
    /// Elements, counted from the segment's start.
    pub in_segment: Range<usize>,
    /// The same elements, counted from the range's start.
    pub in_range: Range<usize>,
}

impl Piece<'_> {
    /// Narrows one of the segment's byte ranges to this piece. Not for moments, which have blocks.
    pub fn narrow(&self, field: &Range<usize>) -> Range<usize> {
        let bytes = in_bytes(&self.in_segment, field.len() / self.segment.elements.len());
        field.start + bytes.start..field.start + bytes.end
    }
}

pub(crate) fn in_bytes(elements: &Range<usize>, element_bytes: usize) -> Range<usize> {
    elements.start * element_bytes..elements.end * element_bytes
}

/// The place of every parameter's weights, gradient and optimizer state.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) segments: Vec<Segment>,
    /// For each page, its range of `segments`.
    pub(crate) pages: Vec<Range<usize>>,
    pub(crate) state: Layout,
    pub(crate) gradients: Layout,
    pub(crate) weights: Layout,
    pub(crate) journal: Option<JournalPlan>,
    pub(crate) optimizer: Optimizer,
    pub(crate) moment_format: MomentFormat,
    /// What a moment holds before the first step.
    pub(crate) fresh_moment: f32,
    segments_of: Vec<Range<usize>>,
    gradient_dtype: Option<Dtype>,
    overhead_bytes: usize,
    has_card: bool,
}

impl Plan {
    /// Plans `parameters`, given in forward order, beside a device's `pinned_bytes`.
    ///
    /// Fails, with the figures, when they cannot fit `settings.host_memory_bytes`.
    pub fn new(
        parameters: Vec<Parameter>,
        settings: &Settings,
        pinned_bytes: usize,
    ) -> Result<Self> {
        let plan = |share| Self::with_rings(parameters.clone(), settings, pinned_bytes, share);
        let ample = plan(RING_SHARE)?;
        if ample.spilled_bytes() == 0 {
            return Ok(ample);
        }
        // Smaller rings slow the drive a little, but what spills crosses it at every micro-batch.
        let gains = |lean: &Self| lean.spilled_bytes() < ample.spilled_bytes() / 4 * 3;
        Ok(plan(LEAN_RING_SHARE).ok().filter(gains).unwrap_or(ample))
    }

    fn with_rings(
        parameters: Vec<Parameter>,
        settings: &Settings,
        pinned_bytes: usize,
        ring_share: usize,
    ) -> Result<Self> {
        let elements = parameters
            .iter()
            .map(|p| p.elements)
            .fold(0, usize::saturating_add);
        if elements > MAX_TOTAL_ELEMENTS {
            return Err(Error::Invalid(format!(
                "{elements} parameters are too many for one engine"
            )));
        }
        let budget = Budget::of(settings).cap_bytes().map(|bytes| bytes as usize);
        let ring_elements = budget.unwrap_or(usize::MAX) / ring_share / MAX_ELEMENT_BYTES;
        let page_blocks = ring_elements / AMPLE_RING_SLOTS / BLOCK_ELEMENTS;
        let page_elements = (page_blocks * BLOCK_ELEMENTS).clamp(BLOCK_ELEMENTS, MAX_PAGE_ELEMENTS);
        let ring_slots = (ring_elements / page_elements).clamp(MIN_RING_SLOTS, MAX_RING_SLOTS);

        if elements / page_elements > MAX_PAGES {
            return Err(Error::Invalid(format!(
                "offramp.host_memory is too small even for the plan of {elements} parameters"
            )));
        }

        settings.check_folders()?;
        let mut plan = Plan {
            parameters,
            optimizer: settings.optimizer,
            moment_format: settings.moment_format,
            fresh_moment: settings.fresh_moment()?,
            gradient_dtype: settings.gradient_dtype,
            overhead_bytes: pinned_bytes + elements / BLOCK_ELEMENTS * size_of::<f64>(),
            has_card: pinned_bytes > 0,
            ..Plan::default()
        };
        plan.gradients.is_staged = true;
        plan.cut_pages(page_elements);
        plan.choose_tiers(settings, ring_slots)?;
        Ok(plan.with_journal(settings, ring_slots).unwrap_or(plan))
    }

    /// The RAM that an engine with this plan holds.
    pub fn host_bytes(&self) -> u64 {
        (self.overhead_bytes + self.layouts().map(Layout::ram_bytes).sum::<usize>()) as u64
    }

    /// The size of its swap files. A drive with room to spare gets a journal too.
    pub fn disk_bytes(&self) -> u64 {
        self.layouts().map(Layout::disk_bytes).sum()
    }

    /// The size of that journal.
    #[doc(hidden)]
    pub fn journal_bytes(&self) -> u64 {
        self.journal.as_ref().map_or(0, JournalPlan::disk_bytes)
    }

    /// What a step reads and writes of the state and its journal.
    #[doc(hidden)]
    pub fn state_traffic_bytes(&self) -> (u64, u64) {
        state_traffic(self)
    }

    /// The bytes in RAM and on disk of the weights, the gradients and the optimizer state.
    #[doc(hidden)]
    pub fn tiers(&self) -> [(u64, u64); 3] {
        [&self.weights, &self.gradients, &self.state]
            .map(|layout| (layout.ram_bytes() as u64, layout.disk_bytes()))
    }

    /// Whether all weights are in RAM.
    pub fn keeps_weights_resident(&self) -> bool {
        self.weights.disk_bytes() == 0
    }

    /// The parameters that were planned.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The moments that the optimizer keeps beside each master.
    pub fn moments(&self) -> &'static [Field] {
        self.optimizer.moments()
    }

    pub(crate) fn moments_of(&self, parameter: &Parameter) -> &'static [Field] {
        match parameter.trainable && !parameter.is_external {
            true => self.moments(),
            false => &[],
        }
    }

    /// The type that a parameter's gradients add up in.
    pub fn gradient_dtype(&self, parameter: usize) -> Dtype {
        self.gradient_dtype
            .unwrap_or(self.parameters[parameter].dtype)
    }

    /// About what a checkpoint of these parameters takes.
    pub(crate) fn checkpoint_bytes(&self) -> u64 {
        let trained_bytes = size_of::<f32>() * (1 + self.moments().len());
        let bytes = |p: &Parameter| {
            p.elements
                * if p.trainable {
                    trained_bytes
                } else {
                    p.dtype.size_bytes()
                }
        };
        self.parameters.iter().map(bytes).sum::<usize>() as u64
    }

    pub(crate) fn segments_of(&self, parameter: usize) -> &[Segment] {
        &self.segments[self.segments_of[parameter].clone()]
    }

    pub(crate) fn segments_in(&self, page: usize) -> &[Segment] {
        &self.segments[self.pages[page].clone()]
    }

    /// The pieces that make up `len` elements of a parameter from `start` on.
    pub(crate) fn pieces(
        &self,
        parameter: usize,
        start: usize,
        len: usize,
    ) -> impl Iterator<Item = Piece<'_>> {
        let all = self.segments_of[parameter].clone();
        let before = self
            .segments_of(parameter)
            .partition_point(|s| s.elements.end <= start);
        (all.start + before..all.end).map_while(move |index| {
            let segment = &self.segments[index];
            let origin = segment.elements.start;
            let (from, to) = (origin.max(start), segment.elements.end.min(start + len));
            (from < to).then(|| Piece {
                index,
                segment,
                in_segment: from - origin..to - origin,
                in_range: from - start..to - start,
            })
        })
    }

    pub(crate) fn check_groups(&self, groups: &[Group]) -> Result<()> {
        let (given, wanted) = (groups.len(), self.parameters().len());
        if given != wanted {
            return Err(Error::Invalid(format!(
                "{given} groups for {wanted} parameters"
            )));
        }
        let planned = self.optimizer;
        for (group, parameter) in groups.iter().zip(self.parameters()) {
            if parameter.trainable && group.optimizer() != planned {
                return Err(Error::Invalid(format!(
                    "the group of '{}' is for {}, but Settings::optimizer is {planned}",
                    parameter.name,
                    group.optimizer()
                )));
            }
        }
        groups.iter().try_for_each(Group::check)
    }

    pub(crate) fn parameter(&self, index: usize) -> Result<&Parameter> {
        let all = self.parameters();
        all.get(index)
            .ok_or_else(|| Error::Invalid(format!("no parameter {index}: there are {}", all.len())))
    }

    pub(crate) fn check_trainable(&self, parameter: usize) -> Result<()> {
        match self.parameter(parameter)? {
            Parameter {
                trainable: true, ..
            } => Ok(()),
            Parameter { name, .. } => Err(Error::Invalid(format!("'{name}' is frozen"))),
        }
    }

    pub(crate) fn check_whole(
        &self,
        parameter: usize,
        len_bytes: usize,
        dtype: Dtype,
    ) -> Result<()> {
        let Parameter { name, elements, .. } = self.parameter(parameter)?;
        if len_bytes == elements * dtype.size_bytes() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "'{name}' has {elements} elements, which are not {len_bytes} bytes of {dtype}"
        )))
    }

    pub(crate) fn check_kept(&self, parameter: usize, field: Field) -> Result<()> {
        self.check_trainable(parameter)?;
        let moments = self.moments_of(self.parameter(parameter)?);
        if field == Field::Master || moments.contains(&field) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{} keeps no {field:?}",
            self.optimizer
        )))
    }

    /// Puts every page on disk, to test the disk.
    pub(crate) fn swap_everything(&mut self, ring_slots: usize) {
        for layout in self.layouts_mut() {
            layout.swap_out(ring_slots);
        }
        self.journal = JournalPlan::new(self);
    }

    /// None if no page would gain, or if its rings would push weights or gradients out of RAM.
    fn with_journal(&self, settings: &Settings, ring_slots: usize) -> Option<Self> {
        let rings_bytes = JournalPlan::new(self)?.ram_bytes();
        let mut plan = self.clone();
        plan.overhead_bytes += rings_bytes;
        plan.choose_tiers(settings, ring_slots).ok()?;
        plan.journal = JournalPlan::new(&plan);
        let spills = |plan: &Self| [&plan.weights, &plan.gradients].map(|l| l.disk_bytes() > 0);
        let fits = plan.journal.as_ref()?.ram_bytes() <= rings_bytes;
        (fits && spills(&plan) == spills(self)).then_some(plan)
    }

    fn spilled_bytes(&self) -> u64 {
        self.weights.disk_bytes() + self.gradients.disk_bytes()
    }

    fn layouts(&self) -> impl Iterator<Item = &Layout> {
        [&self.state, &self.gradients, &self.weights].into_iter()
    }

    fn cut_pages(&mut self, page_elements: usize) {
        let mut room = 0;
        for parameter in 0..self.parameters.len() {
            let (first_segment, elements) =
                (self.segments.len(), self.parameters[parameter].elements);
            let mut start = 0;
            while start < elements {
                let left = elements - start;
                let len = if left <= room {
                    left
                } else {
                    room - room % BLOCK_ELEMENTS
                };
                if len == 0
                    || self
                        .pages
                        .last()
                        .is_some_and(|page| page.len() == MAX_PAGE_SEGMENTS)
                {
                    self.open_page();
                    room = page_elements;
                    continue;
                }
                self.append_segment(parameter, start..start + len);
                (start, room) = (start + len, room - len);
            }
            self.segments_of.push(first_segment..self.segments.len());
        }
    }

    fn open_page(&mut self) {
        self.pages.push(self.segments.len()..self.segments.len());
        for layout in self.layouts_mut() {
            layout.open_page();
        }
    }

    fn append_segment(&mut self, parameter: usize, elements: Range<usize>) {
        let (len, dtype) = (elements.len(), self.parameters[parameter].dtype);
        let trained = if self.parameters[parameter].trainable {
            len
        } else {
            0
        };
        let gradient_bytes = trained * self.gradient_dtype(parameter).size_bytes();
        let moments = self.moments_of(&self.parameters[parameter]);
        let [exp_avg_bytes, exp_avg_sq_bytes] =
            [Field::ExpAvg, Field::ExpAvgSq].map(|field| match moments.contains(&field) {
                true => self.moment_format.size_bytes(trained),
                false => 0,
            });
        let page = self.pages.len() - 1;
        self.pages[page].end += 1;
        self.segments.push(Segment {
            parameter,
            page,
            elements,
            weights: self.weights.append(len * dtype.size_bytes()),
            gradients: self.gradients.append(gradient_bytes),
            master_extra: self.state.append(trained * dtype.master_extra_bytes()),
            exp_avg: self.state.append(exp_avg_bytes),
            exp_avg_sq: self.state.append(exp_avg_sq_bytes),
        });
    }

    fn choose_tiers(&mut self, settings: &Settings, ring_slots: usize) -> Result<()> {
        let asked_on_disk = [
            settings.weights_folder.is_some(),
            false,
            settings.swap_folder.is_some(),
        ];
        for (layout, on_disk) in self.layouts_mut().into_iter().zip(asked_on_disk) {
            match on_disk {
                true => layout.swap_out(ring_slots),
                false => layout.keep_resident(),
            }
        }
        let can_spill = settings.folder_for_state().is_some();
        let Some(cap_bytes) = Budget::of(settings).cap_bytes() else {
            let exceeded = Budget::of(settings).default_budget_bytes();
            let exceeded = exceeded.filter(|&budget| can_spill && budget < self.host_bytes());
            if let Some(budget_bytes) = exceeded {
                self.spill(budget_bytes, [0; 2], asked_on_disk, ring_slots);
            }
            return Ok(());
        };
        if can_spill {
            let budget = Budget::of(settings);
            self.spill(
                cap_bytes,
                [budget.headroom_bytes(), budget.activation_bytes()],
                [false; 3],
                ring_slots,
            );
        }
        match self.host_bytes() <= cap_bytes {
            true => Ok(()),
            false => Err(self.refusal(settings, cap_bytes)),
        }
    }

    /// Keeps in RAM what `budget_bytes` allow of the layouts that need not `stay_on_disk`. Optimizer
    /// state, and any layout that has to spill anyway, leaves `headroom_bytes` unspent. State that
    /// has to spill leaves `activation_bytes` too, as those would cross the drive more often.
    fn spill(
        &mut self,
        budget_bytes: u64,
        [headroom_bytes, activation_bytes]: [u64; 2],
        stay_on_disk: [bool; 3],
        ring_slots: usize,
    ) {
        for (layout, stays) in self.layouts_mut().into_iter().zip(stay_on_disk) {
            layout.swap_out(ring_slots);
            if !stays {
                layout.grow(0); // One no larger than its ring gains nothing on disk.
            }
        }
        // Gradients on disk are rewritten for each micro-batch. Weights are rewritten once a step,
        // and not read while a card keeps them. The CPU, though, computes on the weights in RAM.
        let claims = if self.has_card { [1, 0, 2] } else { [0, 1, 2] };
        for claim in claims.into_iter().filter(|&claim| !stay_on_disk[claim]) {
            let spare_bytes = budget_bytes.saturating_sub(self.host_bytes()) as usize;
            let is_state = claim == stay_on_disk.len() - 1;
            let layout = &mut self.layouts_mut()[claim];
            let allowed_bytes = spare_bytes.saturating_sub(headroom_bytes as usize);
            match is_state {
                false if layout.fits_in_ram_with(spare_bytes) => layout.keep_resident(),
                true if !layout.fits_in_ram_with(allowed_bytes) => {
                    layout.grow(allowed_bytes.saturating_sub(activation_bytes as usize));
                }
                _ => layout.grow(allowed_bytes),
            }
        }
    }

    fn refusal(&self, settings: &Settings, cap_bytes: u64) -> Error {
        let share = match settings.peers {
            0 => String::new(),
            peers => format!(" for each of this machine's {} ranks", peers + 1),
        };
        let others = match settings.ram.held_under_cap_bytes {
            0 => String::new(),
            held => format!(
                " beside the {} of this process's other engines",
                Bytes(held)
            ),
        };
        let remedy = match settings.folder_for_state() {
            Some(_) => "Raise it",
            None => "Raise it, or set zero_optimization.offload_optimizer.device to \"nvme\"",
        };
        Error::Invalid(format!(
            "offramp.host_memory allows {}{share}{others}, but this job needs {}: {} for weights, \
             {} for gradients and {} for optimizer state. {remedy}",
            Bytes(cap_bytes),
            Bytes(self.host_bytes()),
            Bytes(self.weights.ram_bytes() as u64),
            Bytes(self.gradients.ram_bytes() as u64),
            Bytes(self.state.ram_bytes() as u64),
        ))
    }

    fn layouts_mut(&mut self) -> [&mut Layout; 3] {
        [&mut self.weights, &mut self.gradients, &mut self.state]
    }
}
