//! What a batch must do so that its activations fit the card.
//!
//! This is an estimate, made before the batch runs: a forward cannot be tried again, and WSL2's
//! driver never says that it is full. Chunks change the last bits of a result, so they depend only
//! on the model, the card and the batch's shape. Recomputing and offloading change none, and also
//! follow what has been measured.

use serde::{Deserialize, Serialize};

/// Of the card: what is left to the driver, and the widest tensor of a chunk.
const DRIVER_SHARE: f64 = 16.0;
const CHUNK_SHARE: f64 = 32.0;
/// What offloading keeps on the card, with what is on its way.
const WINDOWS_SHARE: f64 = 32.0;
/// A chunk has about this many of its widest tensors at once.
const TENSORS_A_CHUNK: f64 = 4.0;
/// A block's backward holds what was saved, and gradients beside it.
const BACKWARD_FACTOR: f64 = 1.5;
/// Eager attention makes several tensors of scores beside those that it saves.
const SCORES_FACTOR: f64 = 3.0;
/// Without gradients, a block frees most tensors as it goes.
const INFERENCE_FACTOR: f64 = 0.6;
/// Tensors that come and go leave gaps in the allocator's memory.
const GAP_FACTOR: f64 = 1.25;
/// Beside each logit, a loss holds this many fp32 values: in training, and without gradients.
const LOSS_COPIES: (f64, f64) = (3.0, 2.0);
/// A block holds this many tensors as large as its input, however much else runs in chunks.
const RESIDUALS: f64 = 4.0;

/// A model on its card. The package's class of the same name explains the fields.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Needs {
    room_bytes: f64,
    fixed_bytes: f64,
    head_sum_bytes: f64,
    element_bytes: f64,
    words: f64,
    blocks: f64,
    input_bytes: f64,
    saved_bytes: f64,
    block_bytes: f64,
    unchunked_bytes: f64,
    pair_bytes: f64,
}

/// A micro-batch. The package's class of the same name explains the fields.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Batch {
    sequences: f64,
    length: f64,
    trains: bool,
    is_checkpointed: bool,
    may_recompute: bool,
    reads_logits: bool,
    mask_bytes: f64,
    measured_bytes: f64,
    held_bytes: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
struct Measures {
    chunks_head: bool,
    /// Without gradients, this drops the cache of keys and values.
    recomputes: bool,
    offloads: bool,
    chunks_layers: bool,
}

/// The package's class of the same name explains the fields.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Choice {
    #[serde(flatten)]
    measures: Measures,
    chunk_bytes: u64,
    saved_bytes: u64,
    most_length: u64,
}

impl Needs {
    /// The cheapest measures with which `batch` fits, or all of them.
    pub fn choose(&self, batch: &Batch) -> Choice {
        let by_shape = Batch {
            may_recompute: true,
            reads_logits: false,
            mask_bytes: 0.0,
            measured_bytes: 0.0,
            held_bytes: 0.0,
            ..*batch
        };
        let chunks = self.cheapest(&by_shape, ladder(&by_shape));
        // A short batch's logits take less than the sum that chunks keep beside the head.
        let [chunked, whole] = [true, false].map(|how| self.head_work_bytes(&by_shape, how));
        let rungs = ladder(batch).map(|rung| Measures {
            chunks_head: chunks.chunks_head && chunked < whole,
            chunks_layers: chunks.chunks_layers,
            ..rung
        });
        Choice {
            measures: self.cheapest(batch, rungs),
            chunk_bytes: self.chunk_bytes() as u64,
            saved_bytes: self.all_saved_bytes(batch) as u64,
            most_length: self.most_length(batch),
        }
    }

    /// A power of two, so that a resumed job whose card has a little less room keeps its bits.
    fn chunk_bytes(&self) -> f64 {
        (self.room_bytes / CHUNK_SHARE).log2().floor().exp2()
    }

    fn cheapest(&self, batch: &Batch, rungs: [Measures; 6]) -> Measures {
        (rungs.into_iter().find(|rung| self.fits(batch, *rung))).unwrap_or(rungs[5])
    }

    fn most_length(&self, batch: &Batch) -> u64 {
        let fits = |length: u64| {
            let longer = Batch {
                length: length as f64,
                measured_bytes: batch.measured_bytes * length as f64 / batch.length.max(1.0),
                ..*batch
            };
            ladder(batch).iter().any(|rung| self.fits(&longer, *rung))
        };
        let with_bit = |length: u64, bit: u32| Some(length | 1 << bit).filter(|&more| fits(more));
        (0..32)
            .rev()
            .fold(0, |length, bit| with_bit(length, bit).unwrap_or(length))
    }

    /// What all blocks save if none is recomputed, or without gradients their keys and values.
    fn all_saved_bytes(&self, batch: &Batch) -> f64 {
        let tokens = batch.sequences * batch.length;
        if !batch.trains {
            return tokens * 2.0 * self.blocks * self.input_bytes;
        }
        let token_bytes = self.saved_bytes + self.blocks * self.pair_bytes * batch.length;
        (tokens * token_bytes).max(self.blocks * batch.measured_bytes)
    }

    fn fits(&self, batch: &Batch, measures: Measures) -> bool {
        let tokens = batch.sequences * batch.length;
        let kept_bytes = match (batch.trains, measures.recomputes || batch.is_checkpointed) {
            _ if measures.offloads => self.room_bytes / WINDOWS_SHARE + tokens * self.input_bytes,
            (true, true) => tokens * self.blocks * self.input_bytes,
            (false, true) => 0.0,
            (_, false) => self.all_saved_bytes(batch),
        };
        let work_bytes = (GAP_FACTOR * self.block_work_bytes(batch, measures.chunks_layers))
            .max(self.head_work_bytes(batch, measures.chunks_head && !batch.reads_logits));
        let mask_bytes = tokens * batch.length * batch.mask_bytes;
        let others_bytes = self.fixed_bytes + batch.held_bytes + self.room_bytes / DRIVER_SHARE;
        others_bytes + kept_bytes + work_bytes + mask_bytes * GAP_FACTOR <= self.room_bytes
    }

    fn block_work_bytes(&self, batch: &Batch, in_chunks: bool) -> f64 {
        let tokens = batch.sequences * batch.length;
        let scores_bytes = tokens * batch.length * self.pair_bytes * SCORES_FACTOR;
        let factor = if batch.trains {
            BACKWARD_FACTOR
        } else {
            INFERENCE_FACTOR
        };
        if in_chunks {
            let token_bytes = self.unchunked_bytes + RESIDUALS * self.input_bytes;
            tokens * token_bytes * factor + scores_bytes
        } else {
            (tokens * self.block_bytes * factor + scores_bytes).max(batch.measured_bytes * factor)
        }
    }

    fn head_work_bytes(&self, batch: &Batch, in_chunks: bool) -> f64 {
        let tokens = batch.sequences * batch.length;
        let (copies, sum_bytes) = match batch.trains {
            true => (LOSS_COPIES.0, self.head_sum_bytes),
            false => (LOSS_COPIES.1, 0.0),
        };
        // Whole logits are a few large tensors, which leave no gaps.
        let logits_bytes = match in_chunks {
            true => GAP_FACTOR * (sum_bytes + TENSORS_A_CHUNK * self.chunk_bytes()),
            false => tokens * self.words * (self.element_bytes + 4.0 * copies),
        };
        logits_bytes + 2.0 * tokens * self.input_bytes
    }
}

/// In the order of their cost in time. A head in chunks runs its forward twice, and a checkpoint
/// that of the whole model.
fn ladder(batch: &Batch) -> [Measures; 6] {
    let rung = |chunks_head, step: u8| Measures {
        chunks_head,
        recomputes: step >= 1 && batch.may_recompute && !batch.is_checkpointed,
        offloads: step >= 2 && batch.trains,
        chunks_layers: step >= 3,
    };
    [
        rung(false, 0),
        rung(true, 0),
        rung(false, 1),
        rung(true, 1),
        rung(true, 2),
        rung(true, 3),
    ]
}

#[cfg(test)]
mod tests {
    use super::{Batch, Measures, Needs};

    /// An 8B Llama in bf16 on a card of 12 GiB.
    const LLAMA: Needs = Needs {
        room_bytes: 12.88e9,
        fixed_bytes: 2.93e9,
        head_sum_bytes: 2.1e9,
        element_bytes: 2.0,
        words: 128_256.0,
        blocks: 32.0,
        input_bytes: 8192.0,
        saved_bytes: 32.0 * 237e3,
        block_bytes: 237e3,
        unchunked_bytes: 41e3,
        pair_bytes: 0.0,
    };

    fn batch(length: f64) -> Batch {
        Batch {
            sequences: 1.0,
            length,
            trains: true,
            is_checkpointed: false,
            may_recompute: true,
            reads_logits: false,
            mask_bytes: 0.0,
            measured_bytes: 0.0,
            held_bytes: 0.0,
        }
    }

    /// The head, recomputation, the offload and the layers.
    fn chosen(batch: Batch) -> [bool; 4] {
        let Measures {
            chunks_head,
            recomputes,
            offloads,
            chunks_layers,
        } = LLAMA.choose(&batch).measures;
        [chunks_head, recomputes, offloads, chunks_layers]
    }

    #[test]
    fn a_longer_batch_gets_more() {
        assert_eq!(chosen(batch(512.0)), [false; 4]);
        assert_eq!(chosen(batch(2048.0)), [false, true, false, false]);
        assert_eq!(chosen(batch(8192.0)), [true, true, false, false]);
        assert_eq!(chosen(batch(16384.0)), [true, true, true, false]);
        assert_eq!(chosen(batch(45056.0)), [true; 4]);
    }

    #[test]
    fn a_head_that_fills_the_card_is_not_chunked_for_a_short_batch() {
        let small_card = Needs {
            room_bytes: 3e9,
            ..LLAMA
        };
        assert!(!small_card.choose(&batch(64.0)).measures.chunks_head);
    }

    #[test]
    fn a_script_s_own_checkpoints_count() {
        assert_eq!(
            chosen(Batch {
                is_checkpointed: true,
                ..batch(4096.0)
            }),
            [false; 4]
        );
    }

    #[test]
    fn what_cannot_be_recomputed_is_offloaded() {
        let stateful = Batch {
            may_recompute: false,
            ..batch(2048.0)
        };
        assert_eq!(chosen(stateful), [false, false, true, false]);
    }

    #[test]
    fn measurements_never_change_the_chunks() {
        let measured = Batch {
            measured_bytes: 1e9,
            ..batch(512.0)
        };
        assert_eq!(chosen(measured), [false, true, false, false]);
        let crowded = Batch {
            held_bytes: 9e9,
            ..batch(512.0)
        };
        assert_eq!(chosen(crowded), [false, true, true, false]);
    }

    #[test]
    fn whole_logits_masks_and_more_sequences_shorten_what_fits() {
        let most = |batch: Batch| LLAMA.choose(&batch).most_length;
        let alone = most(batch(1.0));
        assert!(alone >= 45056);
        assert_eq!(
            most(Batch {
                sequences: 2.0,
                ..batch(1.0)
            }),
            alone / 2
        );
        assert!(
            most(Batch {
                mask_bytes: 3.0,
                ..batch(1.0)
            }) < alone * 3 / 4
        );
        assert!(
            most(Batch {
                reads_logits: true,
                ..batch(1.0)
            }) < 6144
        );
    }
}
