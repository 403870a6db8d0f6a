//! Device gradients → reduce-scatter → pinned ring → CPU Adam → NVMe → device weights.
//!
//! `cargo run --release -p offramp --example whole_chain -- SWAP_FOLDER [RANK WORLD ID_FILE]`
//!
//! It needs CUDA and NCCL. Start one process for each GPU, all with the same new `ID_FILE`.
//! Each rank pulls its shard of the weights towards 1, and prints their mean distance from it.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use offramp::gpu::{
    self, Collective, Cuda, Device, DeviceBuffer, Nccl, NcclId, Reducer, Stream, shard_range,
};
use offramp::{Dtype, Engine, Group, Milestone, Norm, Parameter, Settings, SwapFolder};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LAYERS: [usize; 3] = [300_007, 2, 65_536];
const STEPS: usize = 8;
const RING_BYTES: usize = 4 << 20;
const BUCKET_BYTES: usize = 1 << 20;

/// Trains this rank's shards, and returns their weights as the device holds them.
pub fn train(swap_folder: &Path, id: NcclId, rank: usize, world_size: usize) -> Result<Vec<f32>> {
    let cuda = Cuda::open(rank, RING_BYTES)?;
    let mut reducer = Reducer::new(
        &cuda,
        Nccl::join(&cuda, id, rank, world_size)?,
        BUCKET_BYTES,
    )?;
    let shards = LAYERS.map(|elements| shard_range(elements, rank, world_size));
    let parameters = shards
        .iter()
        .enumerate()
        .map(|(layer, shard)| Parameter::new(format!("layer {layer}"), shard.len(), Dtype::F32));
    let mut settings = Settings::default();
    settings.swap_folder = Some(SwapFolder::new(swap_folder));
    settings.gradient_clipping = Some(1.0);
    let engine = Engine::new(parameters.collect(), &settings, Arc::new(cuda.clone()))?;
    let mut weights = Vec::new();
    for (layer, shard) in shards.iter().enumerate() {
        weights.push(cuda.allocate(shard.len() * size_of::<f32>())?);
        engine.attach_mirror(layer, weights[layer].clone())?;
    }

    for _ in 0..STEPS {
        // In place of a model's kernels: each layer waits for its own weights, and its gradient
        // is made on the host. Only the owner of a shard contributes to its mean.
        let mut gradients = Vec::new();
        for (layer, shard) in shards.iter().enumerate() {
            engine.wait_for(Milestone::Weights(layer), Duration::MAX)?;
            let mut gradient = vec![0.0; LAYERS[layer]];
            for (at, weight) in shard.clone().zip(download(&cuda, &weights[layer..=layer])?) {
                gradient[at] = (weight - 1.0) * world_size as f32;
            }
            gradients.push(cuda.allocate(size_of_val(&gradient[..]))?);
            cuda.upload(&[(gradients[layer].clone(), bytemuck::cast_slice(&gradient))])?;
        }
        for (layer, shard) in reducer
            .reduce(gpu::Dtype::F32, gradients)?
            .into_iter()
            .enumerate()
        {
            engine.push_gradient(layer, shard, Dtype::F32, 1.0)?;
        }
        let mut squares = [engine.norm()?.sum_of_squares];
        reducer.collective().all_reduce(&mut squares)?;
        let [sum_of_squares] = squares;
        let first_non_finite = (!sum_of_squares.is_finite()).then_some(0);
        let norm = Norm {
            sum_of_squares,
            first_non_finite,
            any_gradient: true,
        };
        engine.step_with_norm(
            norm,
            &[Group::adamw(0.1); LAYERS.len()],
            cuda.record(Stream::default())?,
        )?;
    }
    engine.synchronize()?;
    download(&cuda, &weights)
}

fn download(cuda: &Cuda, buffers: &[DeviceBuffer]) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    cuda.download(buffers.to_vec(), &mut |chunk| {
        values.extend_from_slice(bytemuck::cast_slice(chunk.bytes))
    })?;
    Ok(values)
}

/// Rank 0 writes the group's name to a file, and the others wait up to a minute for it.
fn share_id(file: &Path, rank: usize) -> Result<NcclId> {
    if rank == 0 {
        std::fs::write(file, NcclId::generate()?.0)?;
    }
    for _ in 0..600 {
        if let Ok(Ok(bytes)) = std::fs::read(file).map(TryInto::try_into) {
            return Ok(NcclId(bytes));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Err(format!("rank 0 did not write {}", file.display()).into())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let weights = match &arguments[..] {
        [swap] => train(swap.as_ref(), NcclId::generate()?, 0, 1)?,
        [swap, rank, world, file] => train(
            swap.as_ref(),
            share_id(file.as_ref(), rank.parse()?)?,
            rank.parse()?,
            world.parse()?,
        )?,
        _ => return Err("usage: whole_chain SWAP_FOLDER [RANK WORLD ID_FILE]".into()),
    };
    let distance = weights
        .iter()
        .map(|weight| f64::from(1.0 - weight))
        .sum::<f64>()
        / weights.len() as f64;
    println!("distance 1.000 -> {distance:.3}");
    Ok(())
}
