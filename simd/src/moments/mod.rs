//! Moments as they are stored: in fp32, or in a compact format.
//!
//! A compact update crosses memory once, and moves each weight by its unrounded moments.

mod codec;
mod dither;
mod update;

use std::iter::zip;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use self::codec::{Bf16, Codec, Decode, Encode, Int8};
use self::dither::Dither;
use self::update::{Blocks, CompactUpdate};
use crate::floats::{Floats, view, view_mut, with_slice};
use crate::kernels::Kernels;
use crate::masters::with_masters;
use crate::rules::{Step, with_formula};
use crate::vector::BLOCK;
use crate::weights::Weights;

const TILE_BLOCKS: usize = 8;
const TILE: usize = TILE_BLOCKS * BLOCK;

/// How moments are stored. In every format, bytes that are all zero hold zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MomentFormat {
    /// Exact.
    #[default]
    Fp32,
    /// The upper half of each fp32, rounded stochastically.
    Bf16,
    /// 8-bit floats with 3 bits of fraction, rounded stochastically, and a 16-bit scale for each
    /// block of 32. A first moment below about 2^-16 of its block's largest becomes zero. A second
    /// moment below about 2^-32 of it is raised to that, so no denominator is ever lost.
    Int8,
}

impl MomentFormat {
    /// The size of one moment of `len` weights. A compact format pads it to whole blocks of 32.
    pub const fn size_bytes(self, len: usize) -> usize {
        match self {
            Self::Fp32 => len * size_of::<f32>(),
            Self::Bf16 => len.div_ceil(BLOCK) * size_of::<<Bf16 as Codec>::Block>(),
            Self::Int8 => len.div_ceil(BLOCK) * size_of::<<Int8<true> as Codec>::Block>(),
        }
    }

    /// Where the blocks that hold `elements` are stored.
    fn bytes_of(self, elements: &Range<usize>) -> Range<usize> {
        self.size_bytes(elements.start)..self.size_bytes(elements.end)
    }
}

/// Which moment some bytes hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// An average of gradients.
    First,
    /// An average or a sum of their squares, whose sign [`MomentFormat::Int8`] does not keep.
    Second,
}

/// The stored moments of a run of one parameter's weights.
#[derive(Debug)]
pub struct Moments<'a> {
    /// The format of both.
    pub format: MomentFormat,
    /// The first moment; empty unless the rule keeps it.
    pub exp_avg: &'a mut [u8],
    /// The second moment; empty unless the rule keeps it.
    pub exp_avg_sq: &'a mut [u8],
    /// Stands for the parameter. With the step and an element's index it decides the rounding.
    pub seed: u64,
    /// The index of the run's first element in its parameter, a multiple of 32.
    pub start: usize,
}

/// Decoded moments, on cache lines.
#[repr(align(64))]
struct Tile([[f32; BLOCK]; TILE_BLOCKS]);

impl Tile {
    const ZEROS: Self = Self([[0.0; BLOCK]; TILE_BLOCKS]);
}

/// Evaluates `$body` with `$codec` naming the [`Codec`] of a compact format.
macro_rules! with_codec {
    ($codec:ident = ($format:expr, $moment:expr) => $body:expr) => {
        match ($format, $moment) {
            (MomentFormat::Fp32, _) => unreachable!("fp32 moments are used in place"),
            (MomentFormat::Bf16, _) => {
                type $codec = Bf16;
                $body
            }
            (MomentFormat::Int8, Moment::First) => {
                type $codec = Int8<true>;
                $body
            }
            (MomentFormat::Int8, Moment::Second) => {
                type $codec = Int8<false>;
                $body
            }
        }
    };
}

impl Kernels {
    /// [`update`](Self::update) for moments in any format. Cutting a parameter into other runs
    /// changes no bit.
    ///
    /// # Panics
    ///
    /// If the lengths do not fit together, the moments are misaligned, or they start inside a block.
    pub fn update_stored(
        self,
        step: &Step,
        gradients: Floats,
        mut weights: Weights,
        moments: Moments,
    ) {
        let Moments {
            format,
            exp_avg,
            exp_avg_sq,
            seed,
            start,
        } = moments;
        if format == MomentFormat::Fp32 {
            return self.update(
                step,
                gradients,
                weights,
                view_mut(exp_avg),
                view_mut(exp_avg_sq),
            );
        }
        let (len, keeps) = (gradients.len(), step.keeps());
        weights.assert_len(len);
        assert!(start.is_multiple_of(BLOCK), "a run starts inside a block");
        let expected = keeps.map(|is_kept| usize::from(is_kept) * format.size_bytes(len));
        assert_eq!(
            [exp_avg.len(), exp_avg_sq.len()],
            expected,
            "wrong length of moments"
        );

        let (whole, rest) = (0..len - len % BLOCK, len - len % BLOCK..len);
        let [(exp_avg, first), (exp_avg_sq, second)] =
            [(Moment::First, exp_avg), (Moment::Second, exp_avg_sq)].map(|(moment, stored)| {
                let dither = Dither::stochastic(seed, step.number, moment).skip(start / BLOCK);
                let (blocks, last) =
                    stored.split_at_mut(stored.len().min(format.size_bytes(whole.end)));
                (
                    (blocks, dither),
                    (moment, last, dither.skip(whole.end / BLOCK)),
                )
            });
        let update_blocks = match format {
            MomentFormat::Int8 => Self::update_blocks::<Int8<true>, Int8<false>>,
            _ => Self::update_blocks::<Bf16, Bf16>,
        };
        update_blocks(
            self,
            step,
            gradients.slice(whole.clone()),
            weights.slice(whole),
            [exp_avg, exp_avg_sq],
        );
        if !rest.is_empty() {
            self.update_last_block(
                step,
                gradients.slice(rest.clone()),
                weights.slice(rest),
                format,
                [first, second],
            );
        }
    }

    fn update_blocks<A: Codec, B: Codec>(
        self,
        step: &Step,
        gradients: Floats,
        weights: Weights,
        [first, second]: [(&mut [u8], Dither); 2],
    ) {
        let exp_avg = Blocks::<A> {
            stored: view_mut(first.0),
            dither: first.1,
        };
        let exp_avg_sq = Blocks::<B> {
            stored: view_mut(second.0),
            dither: second.1,
        };
        with_formula!(formula = step => with_slice!(Floats(gradients) = gradients => {
            with_masters!(masters = weights => self.run(CompactUpdate {
                formula, step, gradients, masters, exp_avg, exp_avg_sq
            }))
        }));
    }

    /// Fewer values than a block go through the fp32 kernel.
    fn update_last_block(
        self,
        step: &Step,
        gradients: Floats,
        weights: Weights,
        format: MomentFormat,
        moments: [(Moment, &mut [u8], Dither); 2],
    ) {
        let mut tiles = [Tile::ZEROS; 2];
        for ((moment, stored, _), tile) in zip(&moments, &mut tiles) {
            self.decode(format, *moment, stored, tile);
        }
        let [first, second] = step
            .keeps()
            .map(|is_kept| usize::from(is_kept) * gradients.len());
        let [exp_avg, exp_avg_sq] = tiles.each_mut().map(|tile| &mut tile.0[0]);
        self.update(
            step,
            gradients,
            weights,
            &mut exp_avg[..first],
            &mut exp_avg_sq[..second],
        );
        for ((moment, stored, dither), tile) in zip(moments, &tiles) {
            self.encode(format, moment, tile, dither, stored);
        }
    }

    /// Decodes the values of a `stored` moment from `start` on, which is exact.
    ///
    /// # Panics
    ///
    /// If `stored` is misaligned or too short.
    pub fn read_moment(
        self,
        format: MomentFormat,
        moment: Moment,
        stored: &[u8],
        start: usize,
        out: &mut [f32],
    ) {
        if format == MomentFormat::Fp32 {
            return out.copy_from_slice(&view(stored)[start..][..out.len()]);
        }
        let mut tile = Tile::ZEROS;
        for (covering, in_tile, in_range) in tiles(start, out.len()) {
            self.decode(
                format,
                moment,
                &stored[format.bytes_of(&covering)],
                &mut tile,
            );
            out[in_range].copy_from_slice(&tile.0.as_flattened()[in_tile]);
        }
    }

    /// Sets the values of a `stored` moment from `start` on, rounded to nearest. Writing what was
    /// read restores the same bytes. Under `Int8`, a new largest value rescales its whole block.
    ///
    /// # Panics
    ///
    /// If `stored` is misaligned or too short.
    pub fn write_moment(
        self,
        format: MomentFormat,
        moment: Moment,
        stored: &mut [u8],
        start: usize,
        values: &[f32],
    ) {
        if format == MomentFormat::Fp32 {
            return view_mut(stored)[start..][..values.len()].copy_from_slice(values);
        }
        let mut tile = Tile::ZEROS;
        for (covering, in_tile, in_range) in tiles(start, values.len()) {
            let stored = &mut stored[format.bytes_of(&covering)];
            self.decode(format, moment, stored, &mut tile);
            tile.0.as_flattened_mut()[in_tile].copy_from_slice(&values[in_range]);
            self.encode(format, moment, &tile, Dither::Half, stored);
        }
    }

    fn decode(self, format: MomentFormat, moment: Moment, stored: &[u8], tile: &mut Tile) {
        with_codec!(C = (format, moment) => {
            self.run(Decode::<C> { blocks: view(stored), values: &mut tile.0 })
        });
    }

    fn encode(
        self,
        format: MomentFormat,
        moment: Moment,
        tile: &Tile,
        dither: Dither,
        stored: &mut [u8],
    ) {
        with_codec!(C = (format, moment) => {
            self.run(Encode::<C> { values: &tile.0, dither, blocks: view_mut(stored) })
        });
    }
}

/// For each tile that `len` elements from `start` on touch: the elements up to the last of them,
/// and their place in the tile and in the range.
fn tiles(
    start: usize,
    len: usize,
) -> impl Iterator<Item = (Range<usize>, Range<usize>, Range<usize>)> {
    let end = start + len;
    (start - start % BLOCK..end)
        .step_by(TILE)
        .map(move |origin| {
            let (from, to) = (origin.max(start), end.min(origin + TILE));
            (
                origin..to,
                from - origin..to - origin,
                from - start..to - start,
            )
        })
}
