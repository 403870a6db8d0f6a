//! Memory for the kernels to work on: at a chosen misalignment, between guards.

use std::ops::Range;

use offramp_simd::{Dtype, Floats, FloatsMut, bf16, f16};

const GUARD: u8 = 0xa5;
const LINE_BYTES: usize = 64;

pub struct Buffer {
    dtype: Dtype,
    storage: Vec<u8>,
    window: Range<usize>,
}

impl Buffer {
    /// Holds the low bytes of each of `bits`, starting `offset` values past a cache line.
    pub fn from_bits(dtype: Dtype, bits: impl IntoIterator<Item = u32>, offset: usize) -> Self {
        let size = dtype.size_bytes();
        let bytes: Vec<u8> = bits
            .into_iter()
            .flat_map(|bits| bits.to_le_bytes().into_iter().take(size))
            .collect();
        let mut storage = vec![GUARD; offset * size + bytes.len() + 3 * LINE_BYTES];
        let start = storage.as_ptr().align_offset(LINE_BYTES) + LINE_BYTES + offset * size;
        let window = start..start + bytes.len();
        storage[window.clone()].copy_from_slice(&bytes);
        Self {
            dtype,
            storage,
            window,
        }
    }

    pub fn new(dtype: Dtype, values: impl IntoIterator<Item = f32>, offset: usize) -> Self {
        let bits = values.into_iter().map(|value| match dtype {
            Dtype::F32 => value.to_bits(),
            Dtype::Bf16 => bf16::from_f32(value).to_bits().into(),
            Dtype::F16 => f16::from_f32(value).to_bits().into(),
        });
        Self::from_bits(dtype, bits, offset)
    }

    /// The extra state of weights of `dtype`.
    pub fn extra(dtype: Dtype, bits: impl IntoIterator<Item = u32>, offset: usize) -> Self {
        match dtype {
            Dtype::F32 => Self::from_bits(Dtype::F32, [], offset),
            Dtype::Bf16 => Self::from_bits(Dtype::Bf16, bits, offset),
            Dtype::F16 => Self::from_bits(Dtype::F32, bits, offset),
        }
    }

    /// Fails if anything was written outside the values.
    pub fn bytes(&self) -> &[u8] {
        let (before, after) = (
            &self.storage[..self.window.start],
            &self.storage[self.window.end..],
        );
        assert!(
            before.iter().chain(after).all(|&byte| byte == GUARD),
            "a guard was overwritten"
        );
        &self.storage[self.window.clone()]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.window.clone()]
    }

    pub fn floats(&self) -> Floats<'_> {
        Floats::from_bytes(self.dtype, self.bytes())
    }

    pub fn floats_mut(&mut self) -> FloatsMut<'_> {
        FloatsMut::from_bytes(self.dtype, self.bytes_mut())
    }

    pub fn f32s_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    pub fn values(&self) -> Vec<f32> {
        match self.floats() {
            Floats::F32(values) => values.to_vec(),
            Floats::Bf16(values) => values.iter().map(|value| value.to_f32()).collect(),
            Floats::F16(values) => values.iter().map(|value| value.to_f32()).collect(),
        }
    }
}

/// Compares bit for bit, except that any NaN equals any other.
#[track_caller]
pub fn assert_same(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (at, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let (actual_bits, expected_bits) = (actual.to_bits(), expected.to_bits());
        assert!(
            actual_bits == expected_bits || (actual.is_nan() && expected.is_nan()),
            "{what}[{at}] is {actual:e} ({actual_bits:#x}), not {expected:e} ({expected_bits:#x})"
        );
    }
}
