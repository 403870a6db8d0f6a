//! What a user's writes have done to bf16 weights since their last update.
//!
//! A weight keeps its master's remainder if it has its old bits by the next update. Clearing more
//! would stop learning under a clamp, or under weights that are swapped out and back for each step.
//! So this keeps the bits that differ from the old ones, and a write that flips them back ends that.

/// Up to one change in this many weights is listed, which takes no more than a bit a weight.
const WEIGHTS_PER_LISTED_CHANGE: usize = 64;

/// Of one run of weights.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Overwritten {
    #[default]
    Nothing,
    /// The index and the flipped bits of each changed weight.
    Few(Vec<(u32, u16)>),
    /// The flipped bits of every weight.
    Many(Vec<u16>),
    /// The old bits are not known, so all weights count as changed.
    Unknown,
}

impl Overwritten {
    /// After a further write to a run of `len` weights, of which both slices hold those from
    /// `start` on.
    pub fn after_write(self, len: usize, start: usize, before: &[u8], after: &[u8]) -> Self {
        let mut flipped = match self {
            Self::Unknown => return self,
            Self::Many(flipped) => flipped,
            _ => {
                let mut flipped = vec![0; len];
                self.for_each(|at, bits| flipped[at] = bits);
                flipped
            }
        };
        let pairs = before.as_chunks().0.iter().zip(after.as_chunks().0);
        for (bits, (&old, &new)) in flipped[start..].iter_mut().zip(pairs) {
            *bits ^= u16::from_ne_bytes(old) ^ u16::from_ne_bytes(new);
        }
        match flipped.iter().filter(|&&bits| bits != 0).count() {
            0 => Self::Nothing,
            changes if changes > len / WEIGHTS_PER_LISTED_CHANGE => Self::Many(flipped),
            _ => Self::Few((0..).zip(flipped).filter(|&(_, bits)| bits != 0).collect()),
        }
    }

    /// Zeroes the changed weights' remainders.
    pub fn clear_in(&self, remainders: &mut [u8]) {
        let remainders = remainders.as_chunks_mut::<2>().0;
        match self {
            Self::Unknown => remainders.fill([0; 2]),
            _ => self.for_each(|at, _| remainders[at] = [0; 2]),
        }
    }

    /// Makes the weights and their remainders what they were before the writes, as far as known.
    pub fn undo_in(&self, weights: &mut [u8], remainders: &mut [u8]) {
        let weights = weights.as_chunks_mut().0;
        match self {
            Self::Unknown => remainders.fill(0),
            _ => self.for_each(|at, bits| {
                weights[at] = (u16::from_ne_bytes(weights[at]) ^ bits).to_ne_bytes();
            }),
        }
    }

    fn for_each(&self, mut visit: impl FnMut(usize, u16)) {
        match self {
            Self::Nothing | Self::Unknown => {}
            Self::Few(changes) => changes
                .iter()
                .for_each(|&(at, bits)| visit(at as usize, bits)),
            Self::Many(flipped) => {
                let changes = flipped.iter().enumerate().filter(|(_, bits)| **bits != 0);
                changes.for_each(|(at, &bits)| visit(at, bits));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_weights_that_end_up_changed_lose_their_remainders() {
        let old: Vec<u16> = (0..256).collect();
        for changed_every in [1, 2, 100, 256] {
            let swapped: Vec<u16> = old.iter().map(|bits| !bits).collect();
            let is_changed = |at: usize| at % changed_every == 1;
            let mut last = old.clone();
            (0..256)
                .filter(|&at| is_changed(at))
                .for_each(|at| last[at] += 7);
            let bytes = bytemuck::cast_slice::<u16, u8>;
            let overwritten = Overwritten::Nothing
                .after_write(256, 0, bytes(&old), bytes(&swapped))
                .after_write(256, 0, bytes(&swapped[..9]), bytes(&last[..9]))
                .after_write(256, 9, bytes(&swapped[9..]), bytes(&last[9..]));

            let mut remainders = [1_u16; 256];
            overwritten.clear_in(bytemuck::cast_slice_mut(&mut remainders));
            assert!((0..256).all(|at| (remainders[at] == 0) == is_changed(at)));
            overwritten.undo_in(bytemuck::cast_slice_mut(&mut last), &mut []);
            assert_eq!(last, old);
        }
    }
}
