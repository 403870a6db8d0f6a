//! Optimizers other than Adam, through the Rust API.

use std::sync::Arc;

use offramp::binding::check_hyperparameter;
use offramp::config::Config;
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

#[test]
fn code_and_configs_are_held_to_the_same_hyperparameters() {
    let keys = [
        "lr",
        "weight_decay",
        "eps",
        "lr_decay",
        "initial_accumulator_value",
        "betas",
    ];
    for key in keys {
        for value in [-1e-9, 0.0, 0.5, 1.0, 7.0, f64::INFINITY, f64::NAN] {
            let (name, given, limit) = match key {
                "betas" => ("Adam", format!("[0.9, \"{value}\"]"), 1.0),
                _ => ("Adagrad", format!("\"{value}\""), f64::INFINITY),
            };
            let text =
                format!(r#"{{"optimizer": {{"type": "{name}", "params": {{"{key}": {given}}}}}}}"#);
            let is_usable = (0.0..limit).contains(&value);
            assert_eq!(Config::from_json(&text, 1).is_ok(), is_usable, "{text}");
            match check_hyperparameter(key, value) {
                Ok(()) => assert!(is_usable, "{key} {value}"),
                Err(refusal) => {
                    let name = if key == "lr" { "learning rate" } else { key };
                    let start = format!("{name} is {value}; it must be ");
                    assert!(
                        !is_usable && refusal.to_string().starts_with(&start),
                        "{refusal}"
                    );
                }
            }
        }
    }
}
