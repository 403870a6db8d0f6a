//! Follows a [`Recipe`] a run at a time, so that no tensor need be whole in memory.

use std::collections::HashMap;
use std::ops::Range;

use crate::base::{Error, Result};
use crate::checkpoint::origin::{Recipe, View};

/// Fills a buffer with the elements of a key, from one of them on.
pub(super) type ReadKey<'a> = dyn FnMut(&str, usize, &mut [u8]) -> Result<()> + 'a;

/// The reader of one recipe.
pub(super) struct Assembly {
    element_bytes: usize,
    /// What each view last took from, by the view's address. Every run of a transposed matrix
    /// needs all of that matrix.
    spans: HashMap<*const View, (Range<usize>, Buffer)>,
}

/// Bytes that are aligned for any element.
pub(super) struct Buffer {
    words: Vec<u64>,
    len_bytes: usize,
}

impl Buffer {
    pub fn new(len_bytes: usize) -> Self {
        let words = vec![0; len_bytes.div_ceil(size_of::<u64>())];
        Self { words, len_bytes }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.len_bytes]
    }
}

impl Assembly {
    pub fn new(element_bytes: usize) -> Self {
        Self {
            element_bytes,
            spans: HashMap::new(),
        }
    }

    /// Reads from element `start` on.
    pub fn read(
        &mut self,
        recipe: &Recipe,
        start: usize,
        out: &mut [u8],
        read_key: &mut ReadKey<'_>,
    ) -> Result<()> {
        match recipe {
            _ if out.is_empty() => Ok(()),
            Recipe::Key(key) => read_key(key, start, out),
            Recipe::View(view) => self.read_view(view, start, out, read_key),
            Recipe::Join { turns } => self.read_join(turns, start, out, read_key),
        }
    }

    fn read_view(
        &mut self,
        view: &View,
        start: usize,
        out: &mut [u8],
        read_key: &mut ReadKey<'_>,
    ) -> Result<()> {
        let size = self.element_bytes;
        let wanted = start..start + out.len() / size;
        if wanted.end > view.shape.iter().product() {
            return Err(Error::Invalid(
                "the manifest's layout reads past the end of a tensor".to_owned(),
            ));
        }
        let (Some(&row_len), Some(&step)) = (view.shape.last(), view.strides.last()) else {
            return self.read(&view.of, view.offset, out, read_key);
        };
        if view.strides == [1] {
            return self.read(&view.of, view.offset + start, out, read_key);
        }
        let needed = span_of(view, &wanted);
        let held = self.spans.remove(&std::ptr::from_ref(view));
        let held = held.filter(|(span, _)| span.start <= needed.start && needed.end <= span.end);
        let (span, mut buffer) = match held {
            Some(held) => held,
            None => {
                let mut buffer = Buffer::new(needed.len() * size);
                self.read(&view.of, needed.start, buffer.bytes(), read_key)?;
                (needed, buffer)
            }
        };
        let (source, mut at) = (buffer.bytes(), start);
        while at < wanted.end {
            let len = (row_len - at % row_len).min(wanted.end - at);
            let steps = indices(view, at).into_iter().zip(&view.strides);
            let first = view.offset + steps.map(|(index, stride)| index * stride).sum::<usize>();
            let row = &mut out[(at - start) * size..][..len * size];
            let run_bytes = if step == 1 { row.len() } else { size };
            for (index, run) in row.chunks_exact_mut(run_bytes).enumerate() {
                let from = (first - span.start + index * step) * size;
                run.copy_from_slice(&source[from..][..run_bytes]);
            }
            at += len;
        }
        self.spans.insert(view, (span, buffer));
        Ok(())
    }

    fn read_join(
        &mut self,
        turns: &[(Recipe, usize)],
        start: usize,
        out: &mut [u8],
        read_key: &mut ReadKey<'_>,
    ) -> Result<()> {
        let size = self.element_bytes;
        let (period, mut first) = (turns.iter().map(|(_, len)| len).sum::<usize>(), 0);
        for (part, len) in turns {
            let own_before =
                |at: usize| at / period * len + (at % period).saturating_sub(first).min(*len);
            let own = own_before(start)..own_before(start + out.len() / size);
            let mut buffer = Buffer::new(own.len() * size);
            self.read(part, own.start, buffer.bytes(), read_key)?;
            let mut at = own.start;
            while at < own.end {
                let run_bytes = (len - at % len).min(own.end - at) * size;
                let place = at / len * period + first + at % len - start;
                out[place * size..][..run_bytes]
                    .copy_from_slice(&buffer.bytes()[(at - own.start) * size..][..run_bytes]);
                at += run_bytes / size;
            }
            first += len;
        }
        Ok(())
    }
}

fn indices(view: &View, mut element: usize) -> Vec<usize> {
    let mut indices = vec![0; view.shape.len()];
    for (index, len) in indices.iter_mut().zip(&view.shape).rev() {
        (*index, element) = (element % len, element / len);
    }
    indices
}

/// A run of the view's source that holds its `wanted` elements. A dimension that is out of order
/// is taken whole, so that the next elements find the same span.
fn span_of(view: &View, wanted: &Range<usize>) -> Range<usize> {
    let (first, last) = (indices(view, wanted.start), indices(view, wanted.end - 1));
    let (mut span, mut is_whole) = (view.offset..view.offset + 1, false);
    for (at, &stride) in view.strides.iter().enumerate() {
        is_whole |= view.strides[at..].iter().any(|&inner| inner > stride);
        let (from, to) = match is_whole {
            true => (0, view.shape[at] - 1),
            false => (first[at], last[at]),
        };
        span = span.start + from * stride..span.end + to * stride;
        is_whole |= from != to;
    }
    span
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// Element `n` of the key "100" is 100 + n.
    fn element(recipe: &Recipe, at: usize) -> u32 {
        match recipe {
            Recipe::Key(key) => key.parse::<u32>().unwrap() + at as u32,
            Recipe::View(view) => {
                let (mut rest, mut source) = (at, view.offset);
                for (len, stride) in view.shape.iter().zip(&view.strides).rev() {
                    (rest, source) = (rest / len, source + rest % len * stride);
                }
                element(&view.of, source)
            }
            Recipe::Join { turns } => {
                let rounds = (0..).flat_map(|round| turns.iter().map(move |turn| (round, turn)));
                let mut all = rounds.flat_map(|(round, (part, len))| {
                    (round * len..(round + 1) * len).map(move |own| (part, own))
                });
                let (part, own) = all.nth(at).unwrap();
                element(part, own)
            }
        }
    }

    #[test]
    fn runs_of_any_length_give_the_elements_that_one_at_a_time_gives() {
        let transposed =
            json!({"of": "100", "offset": 2, "shape": [2, 3, 4], "strides": [12, 1, 3]});
        let half = json!({"of": "200", "offset": 6, "shape": [4, 6], "strides": [12, 1]});
        let joined = json!({"turns": [[transposed, 3], [half, 2], ["300", 1]]});
        let nested = json!({"of": joined, "offset": 1, "shape": [6, 4], "strides": [1, 6]});
        let flat = json!({"of": nested, "offset": 0, "shape": [24], "strides": [1]});
        for described in [transposed, half, joined, nested, flat] {
            let recipe: Recipe = from_value(described).unwrap();
            let expected: Vec<u32> = (0..24).map(|at| element(&recipe, at)).collect();
            for len in 1..=24 {
                let (mut assembly, mut found) = (Assembly::new(4), vec![0u32; 24]);
                for (index, run) in found.chunks_mut(len).enumerate() {
                    let run = bytemuck::cast_slice_mut(run);
                    let read = assembly.read(&recipe, index * len, run, &mut |key, start, out| {
                        let values = bytemuck::cast_slice_mut(out).iter_mut().zip(start..);
                        let key = Recipe::Key(key.to_owned());
                        values.for_each(|(value, at)| *value = element(&key, at));
                        Ok(())
                    });
                    read.unwrap();
                }
                assert_eq!(found, expected, "{recipe:?} in runs of {len}");
            }
        }
    }
}
