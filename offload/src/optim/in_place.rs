//! An update of tensors that the caller owns, finished before the call returns.

use offramp_simd::{Dtype, Floats, Kernels, Step, Weights};
use rayon::ThreadPool;
use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};

use super::{Field, Group};
use crate::base::{Error, Result, machine};

/// Long enough to stream at full speed, short enough to keep all threads busy to the end.
const RUN_ELEMENTS: usize = 256 << 10;

/// One tensor's arguments to [`InPlaceOptimizer::step`].
pub struct InPlaceTensor<'a> {
    /// Its hyperparameters.
    pub group: Group,
    /// Which of its updates this is, from 1.
    pub step: u64,
    /// The type of `weights`.
    pub dtype: Dtype,
    /// Left as it is.
    pub gradient: Floats<'a>,
    /// Updated in place.
    pub weights: &'a mut [u8],
    /// [`Dtype::master_extra_bytes`] for each weight; zeros at first.
    pub master_extra: &'a mut [u8],
    /// The first moment; empty under Adagrad.
    pub exp_avg: &'a mut [f32],
    /// The second moment, or Adagrad's sum; empty under Lion.
    pub exp_avg_sq: &'a mut [f32],
    /// For bf16 weights that others may write: what the last step left, and this one renews.
    /// A weight that differs from it loses its remainder.
    pub shadow: Option<&'a mut [u8]>,
}

/// The engine's kernel and threads without its stores: no clipping, no skipping, no disk.
pub struct InPlaceOptimizer {
    kernels: Kernels,
    pool: ThreadPool,
}

impl InPlaceOptimizer {
    /// Starts `threads` workers, or one for each core.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        Ok(Self {
            kernels: machine::kernels()?,
            pool: machine::thread_pool(threads)?,
        })
    }

    /// Updates every tensor, or none if one of them is unusable.
    pub fn step(&self, tensors: Vec<InPlaceTensor<'_>>) -> Result<()> {
        tensors.iter().try_for_each(InPlaceTensor::check)?;
        let mut runs = Vec::new();
        for mut tensor in tensors {
            let step = tensor.group.at(tensor.step, 1.0);
            while tensor.gradient.len() > RUN_ELEMENTS {
                runs.push((step, tensor.split_off_front(RUN_ELEMENTS)));
            }
            runs.push((step, tensor));
        }
        self.pool.install(|| {
            runs.into_par_iter()
                .with_max_len(1)
                .for_each(|(step, run)| self.update(&step, run))
        });
        Ok(())
    }

    fn update(&self, step: &Step, run: InPlaceTensor<'_>) {
        let mut weights = Weights::from_bytes(run.dtype, run.weights, run.master_extra);
        if let Some(shadow) = run.shadow {
            weights = weights.watched(shadow);
        }
        self.kernels
            .update(step, run.gradient, weights, run.exp_avg, run.exp_avg_sq);
    }
}

impl<'a> InPlaceTensor<'a> {
    fn check(&self) -> Result<()> {
        let len = self.gradient.len();
        let fits = self.step > 0
            && self.weights.len() == len * self.dtype.size_bytes()
            && self.master_extra.len() == len * self.dtype.master_extra_bytes()
            && [self.exp_avg.len(), self.exp_avg_sq.len()] == self.moment_lengths(len)
            && self.shadow.as_ref().is_none_or(|shadow| {
                self.dtype == Dtype::Bf16 && shadow.len() == self.weights.len()
            });
        if !fits {
            return Err(Error::Invalid(format!(
                "the optimizer state does not fit a parameter of {len} elements"
            )));
        }
        self.group.check()
    }

    fn moment_lengths(&self, len: usize) -> [usize; 2] {
        let kept = self.group.optimizer().moments();
        [Field::ExpAvg, Field::ExpAvgSq].map(|field| if kept.contains(&field) { len } else { 0 })
    }

    fn split_off_front(&mut self, len: usize) -> Self {
        fn front<'a, T>(slice: &mut &'a mut [T], len: usize) -> &'a mut [T] {
            slice.split_off_mut(..len).expect("lengths are checked")
        }
        let (gradient, weight_bytes) = (self.gradient, len * self.dtype.size_bytes());
        let [exp_avg_len, exp_avg_sq_len] = self.moment_lengths(len);
        self.gradient = gradient.slice(len..gradient.len());
        Self {
            gradient: gradient.slice(0..len),
            weights: front(&mut self.weights, weight_bytes),
            master_extra: front(
                &mut self.master_extra,
                len * self.dtype.master_extra_bytes(),
            ),
            exp_avg: front(&mut self.exp_avg, exp_avg_len),
            exp_avg_sq: front(&mut self.exp_avg_sq, exp_avg_sq_len),
            shadow: self
                .shadow
                .as_mut()
                .map(|shadow| front(shadow, weight_bytes)),
            ..*self
        }
    }
}
