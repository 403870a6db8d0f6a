//! NCCL's types of element, and the arithmetic of its reductions.

use half::{bf16, f16};

use crate::machine::{Outcome, violation};

/// In the order of `ncclDataType_t`.
#[derive(Clone, Copy, Debug)]
pub enum Element {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    Bf16,
}

/// In the order of `ncclRedOp_t`.
#[derive(Clone, Copy, Debug)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
    Mean,
}

impl Reduction {
    pub fn from_code(code: u32) -> Outcome<Self> {
        let all = [Self::Sum, Self::Product, Self::Max, Self::Min, Self::Mean];
        all.get(code as usize)
            .copied()
            .ok_or_else(|| violation("this reduction is not simulated"))
    }

    fn of_floats(self, values: impl ExactSizeIterator<Item = f64>) -> f64 {
        let count = values.len() as f64;
        match self {
            Self::Sum => values.sum(),
            Self::Product => values.product(),
            Self::Max => values.fold(f64::NEG_INFINITY, f64::max),
            Self::Min => values.fold(f64::INFINITY, f64::min),
            Self::Mean => values.sum::<f64>() / count,
        }
    }

    fn of_integers(self, values: impl ExactSizeIterator<Item = i128>) -> i128 {
        let count = values.len() as i128;
        match self {
            Self::Sum => values.sum(),
            Self::Product => values.fold(1, i128::wrapping_mul),
            Self::Max => values.fold(i128::MIN, i128::max),
            Self::Min => values.fold(i128::MAX, i128::min),
            Self::Mean => values.sum::<i128>() / count,
        }
    }
}

impl Element {
    pub fn from_code(code: u32) -> Outcome<Self> {
        use Element::*;
        let all = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16];
        all.get(code as usize)
            .copied()
            .ok_or_else(|| violation("this type is not simulated"))
    }

    pub fn size_bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Combines the ranks' inputs element by element, in a wider type, and rounds once.
    pub fn reduce(self, reduction: Reduction, inputs: &[Vec<u8>]) -> Vec<u8> {
        macro_rules! each {
            ($type:ty, $combine:ident, $narrow:expr) => {{
                let inputs: Vec<&[_]> = inputs.iter().map(|input| input.as_chunks().0).collect();
                let combined = (0..inputs[0].len()).map(|at| {
                    reduction.$combine(
                        inputs
                            .iter()
                            .map(|input| <$type>::from_ne_bytes(input[at]).into()),
                    )
                });
                combined
                    .map($narrow)
                    .flat_map(<$type>::to_ne_bytes)
                    .collect()
            }};
        }
        match self {
            Self::I8 => each!(i8, of_integers, |wide| wide as i8),
            Self::U8 => each!(u8, of_integers, |wide| wide as u8),
            Self::I32 => each!(i32, of_integers, |wide| wide as i32),
            Self::U32 => each!(u32, of_integers, |wide| wide as u32),
            Self::I64 => each!(i64, of_integers, |wide| wide as i64),
            Self::U64 => each!(u64, of_integers, |wide| wide as u64),
            Self::F16 => each!(f16, of_floats, f16::from_f64),
            Self::F32 => each!(f32, of_floats, |wide| wide as f32),
            Self::F64 => each!(f64, of_floats, |wide| wide),
            Self::Bf16 => each!(bf16, of_floats, bf16::from_f64),
        }
    }
}
