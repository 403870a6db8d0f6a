//! Slices of floats whose format is known only at run time.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A floating-point format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// The upper half of an fp32.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Dtype {
    /// The size of one value.
    pub const fn size_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 | Self::F16 => 2,
        }
    }

    /// The bytes kept beside each weight to hold its fp32 master. See [`crate::Weights`].
    pub const fn master_extra_bytes(self) -> usize {
        match self {
            Self::F32 => 0,
            Self::Bf16 => 2,
            Self::F16 => 4,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "fp32",
            Self::Bf16 => "bf16",
            Self::F16 => "fp16",
        })
    }
}

/// A shared slice of any [`Dtype`].
#[derive(Clone, Copy, Debug)]
pub enum Floats<'a> {
    /// fp32 values.
    F32(&'a [f32]),
    /// bf16 values.
    Bf16(&'a [bf16]),
    /// fp16 values.
    F16(&'a [f16]),
}

impl<'a> Floats<'a> {
    /// Views `bytes` as values of `dtype`.
    ///
    /// # Panics
    ///
    /// If `bytes` is misaligned for `dtype` or ends inside a value.
    pub fn from_bytes(dtype: Dtype, bytes: &'a [u8]) -> Self {
        match dtype {
            Dtype::F32 => Self::F32(view(bytes)),
            Dtype::Bf16 => Self::Bf16(view(bytes)),
            Dtype::F16 => Self::F16(view(bytes)),
        }
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
        }
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The values at `range`.
    ///
    /// # Panics
    ///
    /// If `range` is out of bounds.
    pub fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::Bf16(values) => Self::Bf16(&values[range]),
            Self::F16(values) => Self::F16(&values[range]),
        }
    }
}

/// A mutable slice of any [`Dtype`].
#[derive(Debug)]
pub enum FloatsMut<'a> {
    /// fp32 values.
    F32(&'a mut [f32]),
    /// bf16 values.
    Bf16(&'a mut [bf16]),
    /// fp16 values.
    F16(&'a mut [f16]),
}

impl<'a> FloatsMut<'a> {
    /// Views `bytes` as values of `dtype`.
    ///
    /// # Panics
    ///
    /// If `bytes` is misaligned for `dtype` or ends inside a value.
    pub fn from_bytes(dtype: Dtype, bytes: &'a mut [u8]) -> Self {
        match dtype {
            Dtype::F32 => Self::F32(view_mut(bytes)),
            Dtype::Bf16 => Self::Bf16(view_mut(bytes)),
            Dtype::F16 => Self::F16(view_mut(bytes)),
        }
    }

    pub(crate) fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(values) => values.len(),
            Self::F16(values) => values.len(),
        }
    }
}

/// Casts bytes, accepting an empty slice at any address: `&[]` is not aligned for floats.
pub(crate) fn view<T: Pod>(bytes: &[u8]) -> &[T] {
    match bytes {
        [] => &[],
        _ => bytemuck::cast_slice(bytes),
    }
}

/// The mutable form of [`view`].
pub(crate) fn view_mut<T: Pod>(bytes: &mut [u8]) -> &mut [T] {
    match bytes {
        [] => &mut [],
        _ => bytemuck::cast_slice_mut(bytes),
    }
}

/// Evaluates `$body` with `$values` bound to the typed slice inside a `Floats` or `FloatsMut`.
macro_rules! with_slice {
    ($kind:ident($values:ident) = $floats:expr => $body:expr) => {
        match $floats {
            $kind::F32($values) => $body,
            $kind::Bf16($values) => $body,
            $kind::F16($values) => $body,
        }
    };
}
pub(crate) use with_slice;
