//! The engine on its real CUDA path, over the strict double of the driver.

#[expect(dead_code, reason = "only its `train` is run here")]
#[path = "../examples/whole_chain.rs"]
mod whole_chain;

use std::sync::Arc;
use std::time::Duration;

use offramp::gpu::{Cuda, Device, Event, Host, NcclId};
use offramp::{
    Dtype, Engine, Error, Field, Floats, Group, Milestone, Parameter, Result, Settings, SwapFolder,
    bf16,
};
use offramp_gpu_double::Double;

const LAYERS: [usize; 6] = [3, 600_001, 0, 1, 40_000, 7];
const GROUPS: usize = LAYERS.len();
const STEPS: usize = 3;

fn engine(device: Arc<dyn Device>, swap: Option<&tempfile::TempDir>) -> Result<Engine> {
    let mut settings = Settings::default();
    settings.gradient_clipping = Some(1.0);
    settings.swap_folder = swap.map(|folder| SwapFolder::new(folder.path()));
    let parameters = LAYERS.map(|elements| Parameter::new("", elements, Dtype::Bf16));
    Engine::new(parameters.into(), &settings, device)
}

fn values(layer: usize, salt: usize) -> Vec<bf16> {
    let value = |at: usize| bf16::from_f32(((at * 13 + layer + salt * 5) % 29) as f32 / 16.0 - 1.0);
    (0..LAYERS[layer]).map(value).collect()
}

/// The weights before each step and after the last, from a synchronous run on the host.
fn expected_weights() -> Vec<Vec<u8>> {
    let engine = engine(Arc::new(Host), None).unwrap();
    let mirrors = LAYERS.map(|elements| Host.allocate(2 * elements).unwrap());
    for (layer, mirror) in mirrors.iter().enumerate() {
        engine.attach_mirror(layer, mirror.clone()).unwrap();
        let masters: Vec<f32> = values(layer, 99).into_iter().map(f32::from).collect();
        engine.write(layer, Field::Master, 0, &masters).unwrap();
    }
    let mut history = Vec::new();
    for step in 0..=STEPS {
        let mut weights = Vec::new();
        Host.download(mirrors.to_vec(), &mut |chunk| {
            weights.extend_from_slice(chunk.bytes)
        })
        .unwrap();
        history.push(weights);
        for (micro_batch, layer) in
            (0..2).flat_map(|batch| (0..GROUPS).map(move |layer| (batch, layer)))
        {
            engine
                .add_gradient(layer, Floats::Bf16(&values(layer, 2 * step + micro_batch)))
                .unwrap();
        }
        engine
            .step(&[Group::adamw(0.01); GROUPS], Event::done())
            .unwrap();
        engine.synchronize().unwrap();
    }
    history
}

/// Trains as a framework would, never synchronizing its stream. Returns what kernels queued just
/// before each step saw of the weights.
fn train_on_cuda(
    double: &Double,
    cuda: Cuda,
    swap: Option<&tempfile::TempDir>,
) -> Result<Vec<Vec<u8>>> {
    let (engine, stream) = (engine(Arc::new(cuda.clone()), swap)?, double.stream(0));
    let produce = |values: Vec<bf16>| -> Result<_> {
        let tensor = double.tensor(0, 2 * values.len());
        stream.write(&tensor, bytemuck::cast_slice(&values));
        Ok(tensor.after(cuda.record(stream.handle())?))
    };
    let mut mirrors = Vec::new();
    for layer in 0..GROUPS {
        mirrors.push(produce(values(layer, 99))?);
        engine.pull_weights(layer, mirrors[layer].clone())?;
        engine.attach_mirror(layer, mirrors[layer].clone())?;
    }
    let mut readbacks = Vec::new();
    for step in 0..=STEPS {
        for (micro_batch, layer) in
            (0..2).flat_map(|batch| (0..GROUPS).rev().map(move |layer| (batch, layer)))
        {
            engine.push_gradient(
                layer,
                produce(values(layer, 2 * step + micro_batch))?,
                Dtype::Bf16,
                1.0,
            )?;
        }
        let mut reads = Vec::new();
        for (layer, mirror) in mirrors.iter().enumerate() {
            engine.wait_for(Milestone::Weights(layer), Duration::MAX)?;
            reads.push(stream.read(mirror));
        }
        readbacks.push(reads);
        engine.step(&[Group::adamw(0.01); GROUPS], cuda.record(stream.handle())?)?;
    }
    engine.synchronize()?;
    Ok(readbacks
        .into_iter()
        .map(|reads| reads.into_iter().flat_map(|read| read.wait()).collect())
        .collect())
}

#[test]
fn cuda_overlapped_steps_have_the_bits_of_synchronous_ones() {
    let (expected, folder) = (expected_weights(), tempfile::tempdir().unwrap());
    assert!(expected.windows(2).all(|pair| pair[0] != pair[1]));
    for seed in 0..8 {
        let double = Double::load(seed);
        let cuda = Cuda::open(0, 256 << 10).unwrap();
        let seen = train_on_cuda(&double, cuda, (seed % 2 == 1).then_some(&folder)).unwrap();
        assert!(seen == expected, "seed {seed}");
        double.assert_clean();
    }
}

#[test]
fn cuda_gradients_in_one_buffer_have_the_bits_of_single_ones() {
    let folder = tempfile::tempdir().unwrap();
    let order = [0, 4, 2, 3, 1, 4, 5];
    let singly = engine(Arc::new(Host), None).unwrap();
    for layer in order {
        let gradient = values(layer, 0);
        singly.add_gradient(layer, Floats::Bf16(&gradient)).unwrap();
    }
    for seed in 0..4 {
        let double = Double::load(seed);
        let (cuda, stream) = (Cuda::open(0, 256 << 10).unwrap(), double.stream(0));
        let engine = engine(Arc::new(cuda.clone()), (seed % 2 == 1).then_some(&folder)).unwrap();
        let all = order.map(|layer| values(layer, 0)).concat();
        let tensor = double.tensor(0, 2 * all.len());
        stream.write(&tensor, bytemuck::cast_slice(&all));
        let tensor = tensor.after(cuda.record(stream.handle()).unwrap());
        for wrong in [&order[1..], &[], &[1, 1, 0], &[0, GROUPS]] {
            let refused = engine.push_gradients(wrong, tensor.clone(), Dtype::Bf16, 1.0);
            assert!(matches!(refused, Err(Error::Invalid(_))));
        }
        (engine.push_gradients(&order, tensor, Dtype::Bf16, 1.0)).unwrap();
        assert_eq!(engine.norm().unwrap(), singly.norm().unwrap());
        drop((engine, cuda, stream));
        double.assert_clean();
    }
}

#[test]
fn cuda_pinning_that_fails_past_64_mib_changes_no_bit() {
    let double = Double::load(1);
    double.limit_pinning(64 << 20);
    let cuda = Cuda::open(0, 128 << 20).unwrap();
    assert!((1..=64 << 20).contains(&cuda.pinned_bytes()));
    assert!(train_on_cuda(&double, cuda, None).unwrap() == expected_weights());
    double.assert_clean();
}

#[test]
fn cuda_failure_in_a_worker_latches() {
    let double = Double::load(2);
    let cuda = Cuda::open(0, 256 << 10).unwrap();
    let engine = engine(Arc::new(cuda.clone()), None).unwrap();
    engine
        .attach_mirror(1, cuda.allocate(2 * LAYERS[1]).unwrap())
        .unwrap();
    engine.add_gradient(1, Floats::Bf16(&values(1, 0))).unwrap();
    double.fail_all_calls(5);
    engine
        .step(&[Group::adamw(0.01); GROUPS], Event::done())
        .unwrap();
    assert!(matches!(engine.synchronize(), Err(Error::Device(_))));
    assert!(matches!(engine.clear_gradient(0), Err(Error::Device(_))));
    drop((engine, cuda));
    double.assert_no_violations();
}

#[test]
fn cuda_whole_chain_trains_alike_on_any_number_of_ranks() {
    let folder = tempfile::tempdir().unwrap();
    for world_size in 1..=3 {
        let double = Double::load(world_size as u64);
        let (id, swap) = (NcclId::generate().unwrap(), folder.path());
        let weights: Vec<f32> = std::thread::scope(|scope| {
            let ranks: Vec<_> = (0..world_size)
                .map(|rank| {
                    scope.spawn(move || whole_chain::train(swap, id, rank, world_size).unwrap())
                })
                .collect();
            ranks
                .into_iter()
                .flat_map(|rank| rank.join().unwrap())
                .collect()
        });
        // Clipping makes every gradient the same, so Adam moves by its rate, less the decay.
        let expected = (0..8).fold(0.0, |weight, _| weight * 0.999 + 0.1);
        assert_eq!(weights.len(), 365_545);
        assert!(
            weights
                .iter()
                .all(|weight| (weight - expected).abs() < 2e-5),
            "{}",
            weights[0]
        );
        double.assert_clean();
    }
}
