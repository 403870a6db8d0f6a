//! Choosing an instruction set, and running the kernels on it.

use std::env;

use crate::accumulate::{AccumulateKernel, CopyKernel, Landing};
use crate::floats::{Floats, FloatsMut, with_slice};
use crate::masters::with_masters;
use crate::rules::{Step, with_formula};
use crate::squares::SquaresKernel;
use crate::update::UpdateKernel;
use crate::vector::{self, Kernel};
use crate::weights::Weights;

const VARIABLE: &str = "OFFRAMP_SIMD";
const NAMES: [&str; 4] = ["avx512", "avx2", "neon", "scalar"];

/// `OFFRAMP_SIMD` names an instruction set that is unknown, or that this processor lacks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{VARIABLE}={requested:?} is not an instruction set of this processor: \
     the choices are {}, of which it supports {}",
    NAMES.join(", "),
    supported.join(", ")
)]
pub struct IsaError {
    requested: String,
    supported: Vec<&'static str>,
}

/// The kernels of one instruction set. Holding a value proves that the processor supports it.
#[derive(Clone, Copy, Debug)]
pub struct Kernels(Isa);

#[derive(Clone, Copy, Debug)]
enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(vector::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(vector::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(vector::Neon),
    Scalar,
}

impl Kernels {
    /// The best instruction set available, or the one that `OFFRAMP_SIMD` forces: `avx512`, `avx2`,
    /// `neon` or `scalar`, in any case. An empty variable counts as unset.
    pub fn detect() -> Result<Self, IsaError> {
        let requested = env::var_os(VARIABLE).unwrap_or_default();
        Self::choose(&requested.to_string_lossy(), &Self::available())
    }

    fn choose(requested: &str, available: &[Self]) -> Result<Self, IsaError> {
        let fits =
            |kernels: &Self| requested.is_empty() || requested.eq_ignore_ascii_case(kernels.name());
        available
            .iter()
            .copied()
            .find(fits)
            .ok_or_else(|| IsaError {
                requested: requested.to_owned(),
                supported: available.iter().map(|kernels| kernels.name()).collect(),
            })
    }

    /// Every instruction set that this processor supports, best first. The last is `scalar`.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            vector::Avx512::detect().map(Isa::Avx512),
            #[cfg(target_arch = "x86_64")]
            vector::Avx2::detect().map(Isa::Avx2),
            #[cfg(target_arch = "aarch64")]
            vector::Neon::detect().map(Isa::Neon),
            Some(Isa::Scalar),
        ];
        candidates.into_iter().flatten().map(Self).collect()
    }

    /// The instruction set's name, as `OFFRAMP_SIMD` spells it.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(_) => "neon",
            Isa::Scalar => "scalar",
        }
    }

    /// Scales the gradients and updates the moments, the masters and the weights in one pass, as
    /// PyTorch would to fp32 rounding.
    ///
    /// # Panics
    ///
    /// If the lengths differ, or a moment that the rule does not keep is not empty.
    pub fn update(
        self,
        step: &Step,
        gradients: Floats,
        weights: Weights,
        exp_avg: &mut [f32],
        exp_avg_sq: &mut [f32],
    ) {
        let len = gradients.len();
        let lens = step.keeps().map(|is_kept| if is_kept { len } else { 0 });
        weights.assert_len(len);
        assert_eq!(exp_avg.len(), lens[0], "wrong length of exp_avg");
        assert_eq!(exp_avg_sq.len(), lens[1], "wrong length of exp_avg_sq");
        let (gradient_scale, moves_weights) = (step.gradient_scale, step.moves_weights);
        with_formula!(formula = step => with_slice!(Floats(gradients) = gradients => {
            with_masters!(masters = weights => self.run(UpdateKernel {
                formula, gradient_scale, moves_weights, gradients, masters, exp_avg, exp_avg_sq
            }))
        }));
    }

    /// Lands `addend * scale` on `total`, and returns [`Self::sum_of_squares`] of the new totals.
    ///
    /// Each total is computed in fp32 with one rounding, then rounded to nearest even in its own
    /// format. So overwriting with a scale of 1 is a cast, which keeps -0.0 and denormals.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    pub fn accumulate(self, total: FloatsMut, addend: Floats, scale: f32, landing: Landing) -> f64 {
        assert_eq!(addend.len(), total.len(), "wrong length of addend");
        let copies = landing == Landing::Overwrite && scale == 1.0;
        match (total, addend) {
            (FloatsMut::F32(total), Floats::F32(addend)) if copies => {
                self.run(CopyKernel { total, addend })
            }
            (FloatsMut::Bf16(total), Floats::Bf16(addend)) if copies => {
                self.run(CopyKernel { total, addend })
            }
            (FloatsMut::F16(total), Floats::F16(addend)) if copies => {
                self.run(CopyKernel { total, addend })
            }
            (total, addend) => {
                with_slice!(FloatsMut(total) = total => with_slice!(Floats(addend) = addend => {
                    self.run(AccumulateKernel { total, addend, scale, landing })
                }))
            }
        }
    }

    /// The sum of the squares in f64, which is finite exactly when all the values are.
    ///
    /// The order of summation depends on the length alone, so cut a long run into the same pieces
    /// each time to get the same bits.
    pub fn sum_of_squares(self, values: Floats) -> f64 {
        with_slice!(Floats(values) = values => self.run(SquaresKernel(values)))
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => simd.run(kernel),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => simd.run(kernel),
            Isa::Scalar => kernel.run(vector::Scalar),
        }
    }
}
