//! The shards and the buckets of a reduction.

use offramp_gpu::Dtype::{self, Bf16, F32};
use offramp_gpu::buckets::{Gradient, Table, pack};
use offramp_gpu::shard_range;

const LENGTHS: [usize; 8] = [0, 1, 7, 0, 64, 2, 33, 5];

#[test]
fn the_shards_are_the_tensor_in_order() {
    for world_size in 1..6 {
        for elements in 0..20 {
            let shards = (0..world_size).flat_map(|rank| shard_range(elements, rank, world_size));
            assert!(shards.eq(0..elements));
        }
    }
}

#[test]
fn however_a_table_is_cut_each_row_gets_its_ranks_shards_and_nothing_else() {
    for (world_size, width) in [(1, 4), (2, 4), (3, 8), (5, 12), (4, 1000)] {
        let table = Table::new(LENGTHS, world_size);
        let mut rows = vec![Vec::new(); world_size];
        for columns in table.cut(width, 4) {
            assert!(columns.len() <= width && columns.len() % 4 == 0);
            let mut bucket = vec![None; world_size * columns.len()];
            for (index, entry) in table.entries_in(&columns) {
                for piece in table.pieces(entry, &columns) {
                    assert_eq!(piece.source.len(), piece.target.len());
                    for (element, place) in piece.source.zip(piece.target) {
                        assert_eq!(bucket[place].replace((index, element)), None);
                    }
                }
            }
            for (row, part) in rows.iter_mut().zip(bucket.chunks(columns.len())) {
                row.extend_from_slice(part);
            }
        }
        for (rank, row) in rows.iter_mut().enumerate() {
            for (index, entry) in table.entries().iter().enumerate() {
                let found = row[table.shard_columns(entry, rank)].iter_mut();
                let shard = shard_range(LENGTHS[index], rank, world_size);
                assert!(
                    found
                        .map(Option::take)
                        .eq(shard.map(|at| Some((index, at))))
                );
            }
            assert!(row.iter().all(Option::is_none));
        }
    }
}

/// Buckets of 100 bytes, for gradients of the given bytes, type and block.
fn packed(gradients: &[(usize, Dtype, Option<usize>)]) -> Vec<Vec<usize>> {
    let gradient = |&(bytes, dtype, block): &(usize, Dtype, _)| Gradient {
        elements: bytes / dtype.size_bytes(),
        dtype,
        block,
    };
    pack(&gradients.iter().map(gradient).collect::<Vec<_>>(), 100)
}

fn in_blocks<const N: usize>(gradients: [(usize, usize); N]) -> Vec<Vec<usize>> {
    packed(&gradients.map(|(bytes, block)| (bytes, Bf16, Some(block))))
}

#[test]
fn buckets_fill_from_the_last_gradient_and_a_large_one_goes_alone() {
    let gradients = [10, 0, 300, 2, 60, 40].map(|bytes| (bytes, Bf16, None));
    assert_eq!(packed(&gradients), [&[5, 4][..], &[3], &[2], &[1, 0]]);
    assert!(packed(&[]).is_empty());
}

#[test]
fn a_bucket_has_one_type_and_closes_once_two_are_behind_it() {
    let (small, large) = ((4, F32, None), (80, Bf16, None));
    let gradients = [small, large, small, large, small];
    assert_eq!(packed(&gradients), [&[4, 2][..], &[3], &[1], &[0]]);
}

#[test]
fn buckets_are_cut_between_blocks() {
    let gradients = [(30, 0), (30, 0), (30, 1), (30, 1), (20, 2), (20, 2)];
    assert_eq!(in_blocks(gradients), [&[5, 4, 3, 2][..], &[1, 0]]);
    let gradients = [(30, 0), (30, 0), (30, 1), (30, 1)];
    assert_eq!(in_blocks(gradients), [[3, 2], [1, 0]]);
}

#[test]
fn a_block_that_fits_no_bucket_starts_one_and_is_cut_between_its_gradients() {
    let gradients = [(10, 0), (60, 1), (60, 1), (10, 1), (10, 2)];
    assert_eq!(in_blocks(gradients), [&[4][..], &[3, 2], &[1, 0]]);
}

#[test]
fn a_scattered_block_goes_when_backward_has_reached_all_of_it() {
    let gradients = [(40, 9), (90, 0), (90, 1), (40, 9)];
    assert_eq!(in_blocks(gradients), [&[2][..], &[1], &[3, 0]]);
}

#[test]
fn a_blocks_gradients_of_each_type_stay_together() {
    let layer = |block| [(4, F32), (60, Bf16), (60, Bf16), (4, F32)].map(|(b, d)| (b, d, block));
    let gradients = [layer(Some(0)), layer(Some(1))].concat();
    let expected = [&[6][..], &[5], &[7, 4], &[2], &[1], &[3, 0]];
    assert_eq!(packed(&gradients), expected);
}
