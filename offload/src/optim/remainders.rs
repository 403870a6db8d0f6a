//! Which bf16 weights a user has overwritten, so that only their remainders are cleared.
//!
//! Clearing every remainder of a written tensor would stop learning under a per-step clamp.

const WORD_BITS: usize = u64::BITS as usize;

/// One bit a weight, allocated by the first change.
#[derive(Debug, Default)]
pub(crate) struct Overwritten(Vec<u64>);

impl Overwritten {
    /// Notes where `before` and `after` differ, or everywhere without `before`. Both are the bf16
    /// weights from `start` on.
    pub fn note(&mut self, start: usize, before: Option<&[u8]>, after: &[u8]) {
        if before == Some(after) {
            return;
        }
        let (before, after) = (
            before.map(|bytes| bytes.as_chunks::<2>().0),
            after.as_chunks().0,
        );
        let words = (start + after.len()).div_ceil(WORD_BITS);
        self.0.resize(words.max(self.0.len()), 0);
        for (at, new) in after.iter().enumerate() {
            let changed = before.is_none_or(|old| old[at] != *new);
            self.0[(start + at) / WORD_BITS] |= u64::from(changed) << ((start + at) % WORD_BITS);
        }
    }

    /// Zeroes the noted elements' remainders, and forgets them.
    pub fn clear_in(&mut self, remainders: &mut [u8]) {
        let groups = remainders.as_chunks_mut::<2>().0.chunks_mut(WORD_BITS);
        for (mut word, group) in std::mem::take(&mut self.0).into_iter().zip(groups) {
            while word != 0 {
                group[word.trailing_zeros() as usize] = [0; 2];
                word &= word - 1;
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
