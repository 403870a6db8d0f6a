//! Optimizer arithmetic on slices, with the same bits on every instruction set.
//!
//! [`Kernels`] picks AVX-512, AVX2, NEON or scalar code at run time. Each kernel is written once,
//! so all four fuse the same multiplications and sum in the same order.
//!
//! The sign and payload of a NaN are the one exception: where one instruction set stores a NaN,
//! every other stores some NaN. The calling thread must have the default floating-point mode,
//! which rounds to nearest and keeps denormals.
//!
//! ```
//! use offramp_simd::{Adam, Floats, Kernels, Rule, Step, Weights, bf16};
//!
//! let adam = Adam {
//!     lr: 0.25,
//!     beta1: 0.9,
//!     beta2: 0.999,
//!     eps: 1e-8,
//!     weight_decay: 0.0,
//!     decoupled_decay: true,
//!     bias_correction: true,
//! };
//! let (mut weights, mut remainders) = ([bf16::ONE; 3], [0; 3]);
//! let (mut exp_avg, mut exp_avg_sq) = ([0.0; 3], [0.0; 3]);
//!
//! Kernels::detect()?.update(
//!     &Step::new(&Rule::Adam(adam), 1, 1.0),
//!     Floats::F32(&[3.0, 0.0, -0.5]),
//!     Weights::Bf16 { weights: &mut weights, remainders: &mut remainders },
//!     &mut exp_avg,
//!     &mut exp_avg_sq,
//! );
//! assert_eq!(weights.map(bf16::to_f32), [0.75, 1.0, 1.25]);
//! # Ok::<(), offramp_simd::IsaError>(())
//! ```

mod accumulate;
mod cache;
mod element;
mod floats;
mod kernels;
mod limit;
mod masters;
mod moments;
mod rules;
mod squares;
mod update;
mod vector;
mod weights;

pub use accumulate::Landing;
pub use floats::{Dtype, Floats, FloatsMut};
pub use half::{bf16, f16};
pub use kernels::{IsaError, Kernels};
#[doc(hidden)]
pub use limit::move_bytes;
pub use moments::{Moment, MomentFormat, Moments};
pub use rules::{Adagrad, Adam, Lion, Rule, Step};
pub use weights::{Weights, read_masters};
