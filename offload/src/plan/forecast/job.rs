//! What is known of a job before it runs. The package's classes of the same names explain the
//! fields that come from there.

use offramp_simd::Dtype;
use serde::{Deserialize, Serialize};

use crate::plan::{Ram, Rates, Settings};

/// The driver's context, and cuBLAS's workspaces. A size below any GPU's is a part of one, and so is
/// all for tensors.
const CONTEXT_BYTES: u64 = 600 << 20;
const SMALLEST_GPU_BYTES: u64 = 2 << 30;

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Weight {
    pub name: String,
    pub elements: usize,
    pub is_trained: bool,
    pub is_converted: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Moment {
    pub kept_bytes: f64,
    pub offloaded_bytes: f64,
    pub fixed_bytes: f64,
    pub follows_gradients: bool,
    pub tile_bytes: f64,
    pub unpacked_bytes: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Pass {
    pub moments: Vec<Moment>,
    pub saved_bytes: f64,
    pub saved_piece_bytes: f64,
    pub leaving_bytes: f64,
    pub forward_flops: f64,
    pub backward_flops: f64,
    pub forward_weight_bytes: f64,
    pub backward_weight_bytes: f64,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Workload {
    pub weights: Vec<Weight>,
    pub dtype: Dtype,
    pub block_bytes: f64,
    pub buffer_bytes: f64,
    pub most_tile_bytes: f64,
    pub sequence_tokens: Option<f64>,
    /// Without activation checkpointing, and with it.
    pub passes: [Option<Pass>; 2],
    pub has_reference: bool,
    /// What would keep its trainer from taking turns on its own account.
    pub objection: Option<String>,
}

impl Workload {
    pub fn sizes_bytes(&self, only_trained: bool) -> impl Iterator<Item = f64> {
        let weights = (self.weights.iter()).filter(move |one| one.is_trained || !only_trained);
        weights.map(|one| one.elements as f64 * self.element_bytes())
    }

    pub fn size_bytes(&self, only_trained: bool) -> f64 {
        self.sizes_bytes(only_trained)
            .fold(0.0, |sum, one| sum + one)
    }

    pub fn largest_bytes(&self, only_trained: bool) -> f64 {
        self.sizes_bytes(only_trained).fold(0.0, f64::max)
    }

    pub fn element_bytes(&self) -> f64 {
        self.dtype.size_bytes() as f64
    }

    /// A job with a reference model is taken to be DPO, whose samples are pairs.
    pub fn sequences_a_sample(&self) -> f64 {
        1.0 + f64::from(self.has_reference)
    }

    /// Under LoRA, the reference is the same model without its adapters.
    pub fn has_reference_weights(&self) -> bool {
        self.has_reference && self.weights.iter().all(|one| one.is_trained)
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Machine {
    pub gpu_bytes: Option<u64>,
    pub ram_bytes: u64,
    pub gpus: usize,
    pub rates: Rates,
    pub free_gpu_bytes: Option<u64>,
}

impl Machine {
    pub fn usable_ram_bytes(&self) -> u64 {
        Ram::usable_bytes(self.ram_bytes)
    }

    pub fn usable_gpu_bytes(&self) -> Option<u64> {
        let less_context = |bytes| bytes - CONTEXT_BYTES * u64::from(bytes >= SMALLEST_GPU_BYTES);
        self.free_gpu_bytes.or(self.gpu_bytes.map(less_context))
    }

    pub fn has_card(&self) -> bool {
        self.gpu_bytes.is_some()
    }
}

/// What a config decides.
#[derive(Clone, Debug)]
pub(crate) struct Setup {
    /// For the whole machine.
    pub settings: Settings,
    pub streams_weights: bool,
    pub device_memory_bytes: Option<u64>,
    pub max_live_parameters: Option<u64>,
    /// What bounds a cache if neither of those does.
    pub default_live_parameters: u64,
    pub offloads_activations: bool,
    pub turns: Option<bool>,
    pub has_service: bool,
    pub accumulation_steps: u64,
}

/// Of one GPU.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Batch {
    pub samples: u64,
    pub accumulation_steps: u64,
    pub checkpoints: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub workload: &'a Workload,
    pub machine: &'a Machine,
    pub setup: &'a Setup,
    /// None if activations are left out of the plan.
    pub batch: Option<Batch>,
}

impl Job<'_> {
    /// A sequence's, and the sequences of a micro-batch.
    pub(super) fn pass(&self) -> Option<(&Pass, f64)> {
        let batch = self.batch?;
        let pass = self.workload.passes[usize::from(batch.checkpoints)].as_ref()?;
        Some((
            pass,
            batch.samples as f64 * self.workload.sequences_a_sample(),
        ))
    }

    pub(super) fn micro_batches(&self) -> u64 {
        (self.batch).map_or(self.setup.accumulation_steps, |one| one.accumulation_steps)
    }

    pub(super) fn ranks(&self) -> f64 {
        self.machine.gpus as f64
    }

    pub fn offloads_activations(&self) -> bool {
        self.setup.offloads_activations && self.machine.has_card()
    }

    /// What a micro-batch has saved and keeps in RAM, or else on disk, in a round of that size.
    pub(super) fn leaving_bytes(&self, round_size: usize) -> f64 {
        let leaves = self.offloads_activations() || round_size > 1;
        match self.pass().filter(|_| leaves) {
            Some((pass, sequences)) if self.machine.has_card() => pass.leaving_bytes * sequences,
            Some((pass, sequences)) => pass.saved_bytes * sequences,
            None => 0.0,
        }
    }

    /// Of all GPUs together.
    pub fn tokens_a_step(&self) -> Option<f64> {
        let sequences = self.pass()?.1 * self.micro_batches() as f64 * self.ranks();
        Some(sequences * self.workload.sequence_tokens?)
    }
}
