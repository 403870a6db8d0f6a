//! NCCL and the reducer, with ranks as threads.

use std::thread;

use half::{bf16, f16};
use offramp_gpu::{Collective, Cuda, Device, Dtype, Error, Host, Nccl, NcclId, Reducer};
use offramp_gpu_double::Double;

use crate::support::*;

const BUCKET_BYTES: usize = 400;
const ELEMENTS: [usize; 11] = [0, 1, 2, 3, 7, 1009, 0, 6, 97, 1, 0];

pub fn encode(dtype: Dtype, values: impl Iterator<Item = f32>) -> Vec<u8> {
    let encode_one = |value: f32| match dtype {
        Dtype::F32 => value.to_ne_bytes().to_vec(),
        Dtype::Bf16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
        Dtype::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
    };
    values.flat_map(encode_one).collect()
}

/// Small whole numbers, which every type holds exactly.
fn mean(salt: usize, element: usize) -> f32 {
    ((element * 31 + salt * 17) % 101) as f32
}

/// Differs from the mean by amounts that cancel over the ranks.
fn gradient(salt: usize, element: usize, rank: usize, world_size: usize) -> f32 {
    let spread = 2.0 * rank as f32 - (world_size - 1) as f32;
    mean(salt, element) + spread * (1 + element % 5) as f32
}

fn on_each_rank(world_size: usize, work: impl Fn(&Cuda, Nccl) + Sync) {
    let (id, work) = (NcclId::generate().unwrap(), &work);
    thread::scope(|scope| {
        for rank in 0..world_size {
            scope.spawn(move || {
                let cuda = Cuda::open(rank, RING_BYTES).unwrap();
                work(&cuda, Nccl::join(&cuda, id, rank, world_size).unwrap());
            });
        }
    });
}

/// Reduces twice before any download, so that the first shards must survive the second call.
pub fn shards_are_the_mean(double: &Double, world_size: usize, dtype: Dtype) {
    on_each_rank(world_size, |cuda, nccl| {
        let rank = nccl.rank();
        let mut reducer = Reducer::new(cuda, nccl, BUCKET_BYTES).unwrap();
        let (mut shards, mut expected) = (Vec::new(), Vec::new());
        for _ in 0..2 {
            let mut gradients = Vec::new();
            for elements in ELEMENTS {
                let salt = expected.len();
                let values = (0..elements).map(|at| gradient(salt, at, rank, world_size));
                gradients.push(produce(double, cuda, rank, &encode(dtype, values)).unwrap());
                let full_shard = elements.div_ceil(world_size);
                let owned = (0..elements).skip(rank * full_shard).take(full_shard);
                expected.push(encode(dtype, owned.map(|at| mean(salt, at))));
            }
            shards.extend(reducer.reduce(dtype, gradients).unwrap());
        }
        // One at a time, so that each shard has only its own event to rely on.
        for (shard, expected) in shards.into_iter().zip(expected) {
            assert!(fetch(cuda, vec![shard]).unwrap() == [expected]);
        }
    });
}

#[test]
fn cuda_shards_are_the_mean_on_one_to_three_ranks() {
    for world_size in 1..=3 {
        for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
            for_each_seed(|double| shards_are_the_mean(double, world_size, dtype));
        }
    }
}

#[test]
fn cuda_shard_that_ends_in_the_running_bucket_waits_for_it() {
    for_each_seed(|double| {
        on_each_rank(1, |cuda, nccl| {
            let mut reducer = Reducer::new(cuda, nccl, BUCKET_BYTES).unwrap();
            let bytes = encode(Dtype::F32, (0..BUCKET_BYTES / 4 + 1).map(|at| mean(1, at)));
            let gradient = produce(double, cuda, 0, &bytes).unwrap();
            let shards = reducer.reduce(Dtype::F32, vec![gradient]).unwrap();
            assert!(fetch(cuda, shards).unwrap() == [bytes]);
        });
    });
}

#[test]
fn cuda_reducer_frees_gradients_and_stops_allocating() {
    for_each_seed(|double| {
        on_each_rank(1, |cuda, nccl| {
            let mut reducer = Reducer::new(cuda, nccl, BUCKET_BYTES).unwrap();
            let idle_bytes = double.device_bytes(0);
            assert!(reducer.reduce(Dtype::F32, Vec::new()).unwrap().is_empty());
            let mut allocations = Vec::new();
            for _ in 0..6 {
                // The shards go unread, while their collective is still running.
                reducer
                    .reduce(Dtype::F32, vec![double.tensor(0, 4000)])
                    .unwrap();
                allocations.push(count_calls(double, "cuMemAlloc_v2"));
            }
            assert_eq!(allocations[1], allocations[5]);
            assert_eq!(double.device_bytes(0) - idle_bytes, 2 * 4000);
        });
    });
}

pub fn reduce_scatter_waits_for_both_buffers_and_holds_them(double: &Double) {
    on_each_rank(2, |cuda, mut nccl| {
        let rank = nccl.rank();
        let mut results = Vec::new();
        for salt in 0..3 {
            let bytes = encode(Dtype::F32, (0..2).map(|at| gradient(salt, at, rank, 2)));
            let input = produce(double, cuda, rank, &bytes).unwrap();
            let (stream, output) = (double.stream(rank), cuda.allocate(4).unwrap());
            let reader = stream.read(&output);
            let output = output.after(cuda.record(stream.handle()).unwrap());
            let done = nccl.reduce_scatter(Dtype::F32, &input, &output).unwrap();
            results.push((salt, output.after(done), reader));
        }
        for (salt, output, reader) in results {
            assert_eq!(
                fetch(cuda, vec![output]).unwrap(),
                [mean(salt, rank).to_ne_bytes()]
            );
            assert_eq!(reader.wait(), [0; 4]);
        }
    });
}

#[test]
fn cuda_reduce_scatter_waits_for_both_buffers_and_holds_them() {
    for_each_seed(reduce_scatter_waits_for_both_buffers_and_holds_them);
}

#[test]
fn cuda_all_reduce_sums_host_values_at_full_precision() {
    for world_size in 1..=3 {
        for_each_seed(|_| {
            on_each_rank(world_size, |_, mut nccl| {
                let value = |rank: usize, at: usize| ((1 << 40) + at * (rank + 1)) as f64;
                for len in [0, 2, 9001] {
                    let mut values: Vec<_> = (0..len).map(|at| value(nccl.rank(), at)).collect();
                    nccl.all_reduce(&mut values).unwrap();
                    let sum = |at| (0..world_size).map(|rank| value(rank, at)).sum::<f64>();
                    assert!(values.into_iter().eq((0..len).map(sum)));
                }
            });
        });
    }
}

#[test]
fn cuda_collectives_refuse_buffers_that_do_not_fit() {
    fn assert_misuse<T>(result: Result<T, Error>) {
        assert!(matches!(result, Err(Error::Misuse { .. })));
    }
    let double = Double::load(0);
    on_each_rank(2, |cuda, mut nccl| {
        assert_misuse(Nccl::join(cuda, NcclId([0; 128]), 2, 2));
        let block = cuda.allocate(64).unwrap();
        for (input, output) in [
            (0..8, 32..40),
            (0..4, 32..34),
            (1..9, 32..36),
            (0..16, 8..16),
        ] {
            assert_misuse(nccl.reduce_scatter(
                Dtype::F32,
                &block.slice(input),
                &block.slice(output),
            ));
        }
        let on_host = Host.allocate(32).unwrap();
        assert_misuse(nccl.reduce_scatter(Dtype::F32, &block, &on_host));
        let mut reducer = Reducer::new(cuda, nccl, BUCKET_BYTES).unwrap();
        assert_misuse(reducer.reduce(Dtype::F32, vec![block.slice(0..6)]));
        assert_misuse(reducer.reduce(Dtype::F32, vec![on_host]));
        let mut ranks = [1.0];
        reducer.collective().all_reduce(&mut ranks).unwrap();
        assert_eq!(ranks, [2.0]);
    });
    on_each_rank(2, |cuda, nccl| assert_misuse(Reducer::new(cuda, nccl, 31)));
    double.assert_clean();
}

#[test]
fn cuda_failed_rank_latches_and_leaves_without_its_peer() {
    let double = Double::load(0);
    let id = NcclId::generate().unwrap();
    let join = move |rank| Nccl::join(&Cuda::open(rank, RING_BYTES).unwrap(), id, rank, 2).unwrap();
    let peer = thread::spawn(move || join(1));
    let (mut nccl, idle_peer) = (join(0), peer.join().unwrap());
    let (input, output) = (double.tensor(0, 8), double.tensor(0, 4));
    // The push, the collective and the pop succeed. Recording its event does not.
    double.fail_call(3);
    let failure = nccl
        .reduce_scatter(Dtype::F32, &input, &output)
        .unwrap_err();
    assert_eq!(count_calls(&double, "ncclReduceScatter"), 1);
    assert_eq!(
        nccl.all_reduce(&mut [1.0]).unwrap_err().to_string(),
        failure.to_string()
    );
    drop((input, output, nccl, idle_peer));
    assert_eq!(count_calls(&double, "ncclCommAbort"), 1);
    double.assert_clean();
}
