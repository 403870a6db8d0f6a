//! What LoRA adds to a weight, worked out for any run of its elements.

use super::read_widened;
use crate::base::{Error, Result};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::origin::Update;

/// An [`Update`] whose factors are known to fit each other.
pub(super) struct Product<'a> {
    pub update: &'a Update,
    inputs: usize,
    outputs: usize,
    rank: usize,
}

/// The values of a [`Product`]'s tensors, laid out as PEFT keeps them: `a` by expert, rank and
/// input, and `b` by output, rank and expert.
pub(super) struct Factors {
    a: Vec<f32>,
    b: Vec<f32>,
    magnitude: Vec<f32>,
}

/// One factor, from a feature on: its strides from feature to feature, and along the rank.
struct Side<'a>(&'a [f32], usize, usize);

impl<'a> Product<'a> {
    pub fn new(checkpoint: &Checkpoint, update: &'a Update) -> Result<Self> {
        let refuse = |cause: String| Error::refusing(checkpoint.folder(), cause);
        let as_matrix = |key: &str| match checkpoint.tensor(key) {
            Some(tensor) => {
                let (rows, rest) = tensor.shape.split_first().unwrap_or((&0, &[]));
                Ok((*rows, rest.iter().product::<usize>()))
            }
            None => Err(refuse(format!(
                "it lacks the adapter's '{key}', since it was saved without frozen weights"
            ))),
        };
        let (stacked_rank, inputs) = update.a.as_deref().map_or(Ok((1, 1)), as_matrix)?;
        let (outputs, columns) = as_matrix(&update.b)?;
        let lengths = update.magnitude.as_deref().map(as_matrix).transpose()?;
        let is_sound = [stacked_rank, inputs, outputs].iter().all(|&len| len > 0)
            && stacked_rank == columns
            && stacked_rank.is_multiple_of(update.experts)
            && (inputs.checked_mul(outputs)).is_some_and(|len| len.checked_mul(columns).is_some())
            && lengths.is_none_or(|(rows, rest)| {
                rows * rest == outputs && update.experts == 1 && !update.is_transposed
            });
        match is_sound {
            true => Ok(Self {
                update,
                inputs,
                outputs,
                rank: stacked_rank / update.experts,
            }),
            false => Err(refuse(format!(
                "the factors of '{}' do not fit each other",
                update.key
            ))),
        }
    }

    pub fn elements(&self) -> usize {
        self.update.experts * self.outputs * self.inputs
    }

    pub fn row_len(&self) -> usize {
        match self.update.is_transposed {
            true => self.outputs,
            false => self.inputs,
        }
    }

    pub fn load(&self, checkpoint: &mut Checkpoint) -> Result<Factors> {
        let mut read = |key: Option<&str>| {
            let Some(key) = key else {
                return Ok(vec![1.0]);
            };
            let mut values = vec![0.0; checkpoint.tensor(key).map_or(0, |t| t.elements())];
            read_widened(checkpoint, key, 0, &mut values).map(|()| values)
        };
        Ok(Factors {
            a: read(self.update.a.as_deref())?,
            b: read(Some(&self.update.b))?,
            magnitude: read(self.update.magnitude.as_deref())?,
        })
    }

    /// Adds it to the weight's elements from `start` on.
    pub fn add_to(&self, factors: &Factors, start: usize, mut weights: &mut [f32]) -> Result<()> {
        let Update { key, experts, .. } = self.update;
        if start + weights.len() > self.elements() {
            return Err(Error::Invalid(format!(
                "'{key}' is larger than its adapter"
            )));
        }
        let (matrix_len, row_len) = (self.inputs * self.outputs, self.row_len());
        let mut at = start;
        while !weights.is_empty() {
            let (expert, row, column) = (at / matrix_len, at % matrix_len / row_len, at % row_len);
            let left = weights.len().min(matrix_len - at % matrix_len);
            let columns = left.min(row_len - column);
            let rows = if column == 0 { left / columns } else { 1 };
            let a = |input| {
                let first = expert * self.rank * self.inputs + input;
                Side(&factors.a[first..], 1, self.inputs)
            };
            let b = |output| {
                let stride = self.rank * experts;
                Side(&factors.b[output * stride + expert..], stride, *experts)
            };
            let (now, later) = weights.split_at_mut(rows * columns);
            match self.update.is_transposed {
                true => self.multiply_into(now, columns, a(row), b(column)),
                false => self.multiply_into(now, columns, b(row), a(column)),
            }
            (at, weights) = (at + now.len(), later);
        }
        Ok(())
    }

    fn multiply_into(&self, total: &mut [f32], columns: usize, left: Side<'_>, right: Side<'_>) {
        let rows = total.len() / columns;
        for (Side(values, across, along), features) in [(&left, rows), (&right, columns)] {
            assert!((features - 1) * across + (self.rank - 1) * along < values.len());
        }
        // SAFETY: The last element of each factor has just been checked to lie in its slice, so no
        // stride overflows. `total` has `rows` rows of `columns`, and is borrowed alone.
        unsafe {
            matrixmultiply::sgemm(
                rows,
                self.rank,
                columns,
                self.update.scale,
                left.0.as_ptr(),
                left.1.cast_signed(),
                left.2.cast_signed(),
                right.0.as_ptr(),
                right.2.cast_signed(),
                right.1.cast_signed(),
                1.0,
                total.as_mut_ptr(),
                columns.cast_signed(),
                1,
            );
        }
    }

    /// Gives whole rows, from element `start` on, the lengths that DoRA has learnt.
    pub fn set_lengths(&self, factors: &Factors, start: usize, rows: &mut [f32]) {
        let lengths = &factors.magnitude[start / self.inputs..];
        for (row, length) in rows.chunks_exact_mut(self.inputs).zip(lengths) {
            let squares: f64 = row.iter().map(|&value| f64::from(value).powi(2)).sum();
            let factor = length / squares.sqrt() as f32;
            row.iter_mut().for_each(|value| *value *= factor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_any_length_get_each_expert_s_own_product() {
        let (experts, inputs, outputs, rank) = (3, 4, 5, 2);
        let numbers = |len: usize| (0..len).map(|n| (n * 7 % 11) as f32 - 5.0).collect();
        let factors = Factors {
            a: numbers(experts * rank * inputs),
            b: numbers(outputs * rank * experts),
            magnitude: Vec::new(),
        };
        for is_transposed in [false, true] {
            let update = Update {
                key: String::new(),
                a: None,
                b: String::new(),
                scale: 0.5,
                experts,
                is_transposed,
                magnitude: None,
            };
            let product = Product {
                update: &update,
                inputs,
                outputs,
                rank,
            };
            let element = |at: usize| {
                let (expert, at) = (at / (inputs * outputs), at % (inputs * outputs));
                let (output, input) = match is_transposed {
                    true => (at % outputs, at / outputs),
                    false => (at / inputs, at % inputs),
                };
                let terms = (0..rank).map(|k| {
                    factors.b[(output * rank + k) * experts + expert]
                        * factors.a[(expert * rank + k) * inputs + input]
                });
                1.0 + 0.5 * terms.sum::<f32>()
            };
            let expected: Vec<f32> = (0..product.elements()).map(element).collect();
            for len in 1..=expected.len() {
                let mut found = vec![1.0; expected.len()];
                for (index, run) in found.chunks_mut(len).enumerate() {
                    product.add_to(&factors, index * len, run).unwrap();
                }
                assert_eq!(found, expected, "in runs of {len}");
            }
        }
    }
}
