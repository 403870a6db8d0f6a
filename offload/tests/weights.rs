//! Writing weights and fetching them, through the Rust API, in RAM and on disk.

use std::sync::Arc;
use std::time::Duration;

use offramp::gpu::{Device, DeviceBuffer, Event, Host};
use offramp::{
    Dtype, Engine, Error, Field, Floats, Group, Lion, Milestone, Optimizer, Parameter, Rule,
    Settings, SwapFolder, bf16,
};

/// More than a page, and no whole number of blocks.
const ELEMENTS: usize = 600_001;
/// The parameter under test. A small one lies before it, so that it starts within a page.
const WEIGHT: usize = 1;

fn on_each_tier(test: impl Fn(&Engine)) {
    let folder = tempfile::tempdir().unwrap();
    for on_disk in [false, true] {
        let mut settings = Settings::default();
        settings.optimizer = Optimizer::Lion;
        settings.swap_folder = on_disk.then(|| SwapFolder::new(folder.path()));
        settings.weights_folder = settings.swap_folder.clone();
        let parameters = vec![
            Parameter::new("bias", 3, Dtype::F32),
            Parameter::new("weight", ELEMENTS, Dtype::Bf16),
        ];
        let engine = Engine::new(parameters, &settings, Arc::new(Host)).unwrap();
        assert_eq!(engine.plan().keeps_weights_resident(), !on_disk);
        test(&engine);
    }
}

/// Whole numbers that bf16 holds exactly, with a period that no page shares.
fn pattern() -> Vec<f32> {
    (0..ELEMENTS).map(|at| (at % 251) as f32 + 1.0).collect()
}

fn as_weights(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|&value| bf16::from_f32(value).to_le_bytes())
        .collect()
}

fn contents(buffer: DeviceBuffer) -> Vec<u8> {
    let mut bytes = Vec::new();
    Host.download(vec![buffer], &mut |chunk| {
        bytes.extend_from_slice(chunk.bytes)
    })
    .unwrap();
    bytes
}

fn fetched(engine: &Engine) -> Vec<u8> {
    let target = Host.allocate(2 * ELEMENTS).unwrap();
    engine.fetch(WEIGHT, &target).unwrap();
    assert!(
        engine
            .wait_for(Milestone::Fetched(WEIGHT), Duration::from_secs(120))
            .unwrap()
    );
    contents(target)
}

fn masters(engine: &Engine) -> Vec<f32> {
    let mut masters = vec![0.0; ELEMENTS];
    engine.read(WEIGHT, Field::Master, 0, &mut masters).unwrap();
    masters
}

#[test]
fn written_weights_become_the_masters_and_are_fetched() {
    on_each_tier(|engine| {
        let weights = as_weights(&pattern());
        engine.write_weights(WEIGHT, &weights).unwrap();
        assert!(fetched(engine) == weights);
        assert!(masters(engine) == pattern());
    });
}

#[test]
fn a_fetch_right_after_a_step_gets_the_updated_weights() {
    on_each_tier(|engine| {
        engine
            .write_weights(WEIGHT, &as_weights(&pattern()))
            .unwrap();
        engine
            .add_gradient(WEIGHT, Floats::F32(&vec![1.0; ELEMENTS]))
            .unwrap();
        // Without decay, Lion moves every weight by exactly its rate.
        let lion = Lion {
            lr: 1.0,
            beta1: 0.9,
            beta2: 0.99,
            weight_decay: 0.0,
        };
        let groups = [Group::from(Rule::Lion(lion)); 2];
        engine.step(&groups, Event::done()).unwrap();
        let lowered: Vec<_> = pattern().iter().map(|weight| weight - 1.0).collect();
        assert!(fetched(engine) == as_weights(&lowered));
    });
}

#[test]
fn a_write_keeps_the_masters_of_unchanged_weights_and_leaves_the_mirror() {
    on_each_tier(|engine| {
        let mirror = Host.allocate(2 * ELEMENTS).unwrap();
        engine.attach_mirror(WEIGHT, mirror.clone()).unwrap();
        // Too little to change a weight.
        let mut expected: Vec<_> = pattern().iter().map(|weight| weight * 1.0001).collect();
        engine.write(WEIGHT, Field::Master, 0, &expected).unwrap();

        let mut weights = pattern();
        for at in [0, ELEMENTS - 1] {
            (weights[at], expected[at]) = (-5.0, -5.0);
        }
        engine.write_weights(WEIGHT, &as_weights(&weights)).unwrap();
        assert!(masters(engine) == expected);
        assert!(contents(mirror) == as_weights(&pattern()));
    });
}

#[test]
fn a_wrong_size_or_index_is_refused_and_changes_nothing() {
    on_each_tier(|engine| {
        let small = Host.allocate(2).unwrap();
        for refusal in [
            engine.write_weights(WEIGHT, &[1; 2]),
            engine.write_weights(2, &[]),
            engine.fetch(WEIGHT, &small),
            engine.fetch(2, &small),
        ] {
            assert!(matches!(refusal, Err(Error::Invalid(_))), "{refusal:?}");
        }
        assert!(fetched(engine) == vec![0; 2 * ELEMENTS]);
    });
}
