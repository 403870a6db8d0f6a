//! Optimizers other than Adam, through the Rust API.

use std::sync::Arc;

use offramp::gpu::{Event, Host};
use offramp::{Dtype, Engine, Field, Floats, Group, Lion, Optimizer, Parameter, Rule, Settings};

#[test]
fn an_engine_refuses_the_groups_and_moments_of_another_optimizer() {
    let mut settings = Settings::default();
    settings.optimizer = Optimizer::Lion;
    let bias = Parameter::new("bias", 1, Dtype::F32);
    let engine = Engine::new(vec![bias], &settings, Arc::new(Host)).unwrap();
    engine.add_gradient(0, Floats::F32(&[3.0])).unwrap();

    let refusal = engine
        .step(&[Group::adamw(0.1)], Event::done())
        .unwrap_err();
    assert!(
        refusal.to_string().contains("'bias' is for Adam"),
        "{refusal}"
    );
    for refusal in [
        engine.read(0, Field::ExpAvgSq, 0, &mut [0.0]),
        engine.write(0, Field::ExpAvgSq, 0, &[0.0]),
    ] {
        assert_eq!(refusal.unwrap_err().to_string(), "Lion keeps no ExpAvgSq");
    }

    let lion = Lion {
        lr: 0.5,
        beta1: 0.9,
        beta2: 0.99,
        weight_decay: 0.0,
    };
    engine
        .step(&[Rule::Lion(lion).into()], Event::done())
        .unwrap();
    let mut master = [0.0];
    engine.read(0, Field::Master, 0, &mut master).unwrap();
    assert_eq!(master, [-0.5]);
}
