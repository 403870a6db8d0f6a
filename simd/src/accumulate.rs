//! Scaling, casting and adding a gradient, and measuring the result in the same pass.

use crate::cache::{Streamed, prefetch};
use crate::element::Element;
use crate::squares::Squares;
use crate::vector::{BLOCK, Kernel, Scalar, Simd};

/// In values.
const PREFETCH_DISTANCE: usize = 2048;

/// What arriving values do to the totals already there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Landing {
    /// Replace them, whatever they hold.
    Overwrite,
    /// Add to them.
    Add,
}

/// One landing of `addend` on a `total` of equal length.
pub(crate) struct AccumulateKernel<'a, T, A> {
    pub total: &'a mut [T],
    pub addend: &'a [A],
    pub scale: f32,
    pub landing: Landing,
}

impl<T: Element, A: Element> Kernel for AccumulateKernel<'_, T, A> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f64 {
        let (totals, total_tail) = self.total.as_chunks_mut::<BLOCK>();
        let (addends, addend_tail) = self.addend.as_chunks::<BLOCK>();
        let mut squares = Squares::ZERO;
        for (total, addend) in totals.iter_mut().zip(addends) {
            prefetch(addend, PREFETCH_DISTANCE);
            prefetch(total, PREFETCH_DISTANCE);
            land(simd, total, addend, self.scale, self.landing);
            squares.add(simd, total);
        }
        land(Scalar, total_tail, addend_tail, self.scale, self.landing);
        squares.finish(total_tail)
    }
}

#[inline(always)]
fn land<S: Simd, T: Element, A: Element>(
    simd: S,
    total: &mut [T],
    addend: &[A],
    scale: f32,
    landing: Landing,
) {
    let scale = simd.splat(scale);
    for vector in 0..total.len() / S::LANES {
        let at = vector * S::LANES;
        let arriving = A::load(simd, &addend[at..]);
        let landed = match landing {
            Landing::Overwrite => simd.mul(arriving, scale),
            Landing::Add => simd.mul_add(arriving, scale, T::load(simd, &total[at..])),
        };
        T::store(simd, &mut total[at..], landed);
    }
}

/// A landing that changes no bits, as a step's first gradient usually does. With no rounding to
/// do it is bound by memory, which the general kernel is not.
pub(crate) struct CopyKernel<'a, T> {
    pub total: &'a mut [T],
    pub addend: &'a [T],
}

impl<T: Element> Kernel for CopyKernel<'_, T> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f64 {
        let (totals, total_tail) = self.total.as_chunks_mut::<BLOCK>();
        let (addends, addend_tail) = self.addend.as_chunks::<BLOCK>();
        let mut totals = Streamed::new(totals);
        let mut squares = Squares::ZERO;
        for addend in addends {
            prefetch(addend, PREFETCH_DISTANCE);
            totals.push(addend);
            squares.add(simd, addend);
        }
        total_tail.copy_from_slice(addend_tail);
        squares.finish(addend_tail)
    }
}
