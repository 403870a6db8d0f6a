//! Sums of squares in an order that no instruction set changes.

use crate::element::Element;
use crate::vector::{BLOCK, Kernel, Scalar, Simd};

/// A running sum in f64, which no count of finite fp32 squares can overflow.
///
/// Value `i` goes to partial sum `i % BLOCK`, whatever the width of the vectors.
pub struct Squares([f64; BLOCK]);

impl Squares {
    pub const ZERO: Self = Self([0.0; BLOCK]);

    /// Adds a whole block, or a shorter last one if `simd` is [`Scalar`].
    #[inline(always)]
    pub fn add<S: Simd, T: Element>(&mut self, simd: S, block: &[T]) {
        for vector in 0..block.len() / S::LANES {
            let at = vector * S::LANES;
            simd.add_squares(&mut self.0[at..], T::load(simd, &block[at..]));
        }
    }

    /// Adds the last few values, then folds the upper half onto the lower until one sum is left.
    #[inline(always)]
    pub fn finish<T: Element>(mut self, tail: &[T]) -> f64 {
        self.add(Scalar, tail);
        let mut width = BLOCK;
        while width > 1 {
            width /= 2;
            for at in 0..width {
                self.0[at] += self.0[at + width];
            }
        }
        self.0[0]
    }
}

/// The sum of the squares of a slice.
pub struct SquaresKernel<'a, T>(pub &'a [T]);

impl<T: Element> Kernel for SquaresKernel<'_, T> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f64 {
        let (blocks, tail) = self.0.as_chunks::<BLOCK>();
        let mut squares = Squares::ZERO;
        for block in blocks {
            squares.add(simd, block);
        }
        squares.finish(tail)
    }
}
