//! The limit that updates are measured against: the same bytes moved, and nothing computed.

use crate::cache::prefetch;

const LINE_WORDS: usize = 8;
/// In words. The kernels prefetch too, and would otherwise beat their limit.
const PREFETCH_DISTANCE: usize = 256;

/// Reads `read`, and rewrites each of `written` as it is, a `turns`-th of each at a time.
///
/// Whether many turns or one are faster depends on the processor.
pub fn move_bytes(read: &[u64], written: Vec<&mut [u64]>, turns: usize) {
    let share = |words: usize| {
        words
            .div_ceil(turns.max(1))
            .next_multiple_of(LINE_WORDS)
            .max(1)
    };
    let mut written: Vec<_> = written
        .into_iter()
        .map(|words| words.chunks_mut(share(words.len())))
        .collect();
    let (zero, mut seen) = (std::hint::black_box(0), 0);
    for words in read.chunks(share(read.len())) {
        for line in words.as_chunks::<LINE_WORDS>().0 {
            prefetch(line, PREFETCH_DISTANCE);
            seen ^= line.iter().fold(0, |seen, word| seen ^ word);
        }
        for words in written.iter_mut().filter_map(Iterator::next) {
            for line in words.as_chunks_mut::<LINE_WORDS>().0 {
                prefetch(line, PREFETCH_DISTANCE);
                line.iter_mut().for_each(|word| *word ^= zero);
            }
        }
    }
    std::hint::black_box(seen);
}
