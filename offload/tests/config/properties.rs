//! Seeded property tests.

use offramp::config::{Config, OptimizerConfig};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::{read, read_file};

const SAMPLE: &str = r#"{
  "train_batch_size": 8, "gradient_accumulation_steps": "${zero_optimization.stage}",
  "fp16": {"enabled": true, "initial_scale_power": 12},
  "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.9, 0.99]}},
  "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
  "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme", "nvme_path": "s"}},
  "offramp": {"host_memory": "2GiB"}
}"#;

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "", "{", "}", "[", "]", ",", ":", "\"", "'", "'''", "\\", "\\u", "\n", "\t", " ", "#", "//", "/*",
    "*/", "${", "${.}", "&a ", "*a", "!", "-", ".", "0", "9", "e999", "NaN", "None", "é", "数", "🚀",
];

fn assert_usable(config: &Config) {
    assert!(config.batch.accumulation_steps >= 1 && config.stage <= 3);
    assert!(
        config
            .gradient_clipping
            .is_none_or(|norm| norm.is_finite() && norm > 0.0)
    );
    assert!(
        config
            .loss_scale
            .is_none_or(|scale| (scale.initial as f32).is_normal())
    );
    if let Some(OptimizerConfig::Adam { lr, betas, .. } | OptimizerConfig::Lion { lr, betas, .. }) =
        config.optimizer
    {
        assert!(lr.is_finite() && lr >= 0.0);
        assert!(betas.iter().all(|beta| (0.0..1.0).contains(beta)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_config_is_an_error_or_usable(
        edits in prop::collection::vec((any::<Index>(), 0..4usize, select(FRAGMENTS)), 1..4),
        name in select(&["a.json", "a.yaml"][..]),
    ) {
        let mut text: Vec<char> = SAMPLE.chars().collect();
        for (at, removed, inserted) in edits {
            let start = at.index(text.len() - removed);
            text.splice(start..start + removed, inserted.chars());
        }
        if let Ok(config) = read_file(name, String::from_iter(text)) {
            assert_usable(&config);
        }
    }

    #[test]
    fn noise_never_panics(
        fragments in prop::collection::vec(select(FRAGMENTS), 0..12),
        bytes in any::<Vec<u8>>(),
    ) {
        for name in ["a.json", "a.yaml"] {
            for result in [read_file(name, fragments.concat()), read_file(name, &bytes)] {
                if let Err(error) = result {
                    prop_assert!(error.to_string().contains(name));
                }
            }
        }
    }

    #[test]
    fn numbers_and_paths_keep_their_exact_values(
        norm in prop::num::f64::POSITIVE | prop::num::f64::NORMAL,
        path in "/[ -#%-~à-ÿ一-龥]{0,20}",
    ) {
        let offload = json!({"offload_param": {"device": "nvme", "nvme_path": path}});
        for written in [json!(norm), json!(format!("{norm:E}"))] {
            let json = json!({"gradient_clipping": written, "zero_optimization": offload});
            let config = read(&json);
            prop_assert_eq!(config.gradient_clipping, Some(norm));
            prop_assert_eq!(&json!(config.parameter_offload)["path"], &path);
            prop_assert_eq!(read_file("a.yaml", json.to_string()).unwrap(), config);
        }
    }

    #[test]
    fn any_two_batch_keys_give_the_third(
        (micro, steps, ranks) in (1..100u64, 1..100u64, 1..9u64),
        omitted in select(&["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"][..]),
    ) {
        let mut json = json!({
            "train_batch_size": micro * steps * ranks,
            "train_micro_batch_size_per_gpu": micro,
            "gradient_accumulation_steps": steps,
        });
        json[omitted] = "auto".into();
        let batch = Config::from_json(&json.to_string(), ranks).unwrap().batch;
        prop_assert_eq!(batch.train_batch_size, Some(micro * steps * ranks));
        prop_assert_eq!((batch.micro_batch_size, batch.accumulation_steps), (Some(micro), steps));
    }
}
