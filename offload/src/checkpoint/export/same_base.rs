//! Holds a base's files to the frozen weights that a checkpoint has left out.

use std::collections::BTreeMap;

use offramp_simd::{Dtype, Floats, FloatsMut, Landing};

use super::assembly::Buffer;
use super::merge::cannot_merge;
use super::pretrained::{Pretrained, Stored};
use crate::base::{OnProgress, Result, machine};
use crate::checkpoint::chunks;
use crate::checkpoint::manifest::float_type;
use crate::checkpoint::origin::Trace;

/// `taken` has the base's tensors that a merge takes, by the keys of the weights that they make up.
pub(super) fn check_same(
    base: &Pretrained,
    taken: &BTreeMap<Vec<&str>, Vec<&Stored>>,
    traces: &BTreeMap<String, Trace>,
    progress: OnProgress<'_>,
) -> Result<()> {
    for (keys, tensors) in taken {
        let known: Option<Vec<_>> = keys.iter().map(|&key| traces.get(key)).collect();
        let Some(known @ [first, ..]) = known.as_deref() else {
            continue;
        };
        let elements: u128 = known.iter().map(|trace| trace.elements as u128).sum();
        let are_those = known.iter().all(|trace| trace.is_fp16 == first.is_fp16)
            && tensors.iter().all(|one| float_type(one.dtype).is_some())
            && elements
                == tensors
                    .iter()
                    .map(|one| elements_of(one) as u128)
                    .sum::<u128>();
        if !are_those {
            continue; // Its files have only a part of these weights, or more, or no floats.
        }
        let dtype = if first.is_fp16 {
            Dtype::F16
        } else {
            Dtype::Bf16
        };
        let mut rest = (known.iter()).fold(0u64, |sum, trace| sum.wrapping_add(trace.squares));
        for tensor in tensors {
            rest = rest.wrapping_sub(squares_of(base, tensor, dtype, progress)?);
        }
        if rest != 0 {
            return Err(cannot_merge(&format!(
                "{} is not the model that it was trained on: '{}' has other values. Perhaps the \
                 script changed that weight, or loaded another revision. Save a checkpoint that \
                 holds the frozen weights, or name the base that you want with --base",
                base.folder.display(),
                keys[0],
            )));
        }
    }
    Ok(())
}

fn squares_of(
    base: &Pretrained,
    tensor: &Stored,
    dtype: Dtype,
    progress: OnProgress<'_>,
) -> Result<u64> {
    let (kernels, mut sum) = (machine::kernels()?, 0u64);
    let stored_type = float_type(tensor.dtype).expect("the caller has looked");
    for chunk in chunks(elements_of(tensor)) {
        let mut stored = Buffer::new(chunk.len() * stored_type.size_bytes());
        base.read(tensor, chunk.start, stored.bytes())?;
        progress(stored.bytes().len() as u64)?;
        let mut bits = vec![0i16; chunk.len()];
        let rounded = FloatsMut::from_bytes(dtype, bytemuck::cast_slice_mut(&mut bits));
        let stored = Floats::from_bytes(stored_type, stored.bytes());
        kernels.accumulate(rounded, stored, 1.0, Landing::Overwrite);
        sum = sum.wrapping_add(bits.iter().map(|&one| i32::from(one).pow(2) as u64).sum());
    }
    Ok(sum)
}

fn elements_of(tensor: &Stored) -> usize {
    tensor.shape.iter().product()
}
