//! Honoured keys have DeepSpeed's meanings and defaults.

use offramp::MomentFormat;
use offramp::config::{Config, Level, LossScale, Offload, OptimizerConfig, Precision};
use serde_json::{Value, json};

use crate::{assert_fails, notices, only, read, try_read};

#[test]
fn every_field_reaches_python() {
    let config = read(json!({
        "train_micro_batch_size_per_gpu": 2,
        "managed_gradient_accumulation": false,
        "dataloader_drop_last": true,
        "activation_checkpointing": {"cpu_checkpointing": true},
        "gradient_clipping": 0.5,
        "steps_per_print": 1e5,
        "fp16": {
            "enabled": true, "auto_cast": true, "initial_scale_power": 4, "loss_scale_window": 7,
            "hysteresis": 3, "consecutive_hysteresis": true, "min_loss_scale": 0.5,
        },
        "data_types": {"grad_accum_dtype": "torch.float32", "buffer_dtype": "BF16", "param_dtype": "half",
            "keep_in_fp32_modules": ["norm"]},
        "torch_autocast": {"enabled": true, "dtype": "float16"},
        "csv_monitor": {"enabled": true, "output_path": "logs", "job_name": 7},
        "optimizer": {"type": "Adam", "params": {
            "lr": 0.1, "betas": [0.2, 0.3], "eps": 0.4, "weight_decay": 0.6, "bias_correction": false,
        }},
        "scheduler": {"type": "warmuplr"},
        "zero_optimization": {
            "stage": 3, "max_live_parameters": 0, "stage3_prefetch_bucket_size": 15099494.4,
            "cpu_offload": true, "offload_param": {"device": "nvme", "nvme_path": "swap"},
        },
        "offramp": {"host_memory": "1.5GiB", "device_memory": "512 mb", "threads": 6, "moments": "int8",
            "turns": true, "fit_activations": true, "timeline": "t.json",
            "service": {"socket": "s", "job": 42}},
        "wall_clock_breakdown": true,
    }));
    let expected = json!({
        "batch": {"train_batch_size": 2, "micro_batch_size": 2, "accumulation_steps": 1},
        "managed_accumulation": false,
        "drop_last_batch": true,
            "external_optimizer": null,
            "bf16_is_automatic": false,
        "clips_by_default": false,
            "offloads_activations": true,
        "gradient_clipping": 0.5,
        "steps_per_print": 100_000,
        "precision": "fp16", "gradient_dtype": "fp32", "buffer_dtype": "bf16", "auto_cast_inputs": true,
        "keep_in_fp32": ["norm"], "autocast": {"dtype": "fp16"},
        "monitors": [{"type": "csv", "folder": "logs/7"}],
        "loss_scale": {
            "initial": 16.0, "dynamic": true, "window": 7, "hysteresis": 3,
            "consecutive_hysteresis": true, "minimum": 0.5,
        },
        "optimizer": {
            "type": "Adam", "lr": 0.1, "betas": [0.2, 0.3], "eps": 0.4, "weight_decay": 0.6,
            "decoupled_decay": true, "bias_correction": false,
        },
        "scheduler": {"name": "WarmupLR", "params": {}},
        "further_optimizer_paths": [], "further_parameter_paths": [],
        "stage": 3, "max_live_parameters": 0, "prefetch_parameters": 15_099_494,
        "optimizer_offload": {"device": "cpu"},
        "parameter_offload": {"device": "nvme", "path": "swap"},
        "host_memory_bytes": 3u64 << 29, "device_memory_bytes": 512_000_000, "threads": 6,
        "moments": "int8", "turns": true, "fit_activations": true,
        "wall_clock_breakdown": true, "timeline": "t.json", "service": {"socket": "s", "job": "42"},
        "notices": [],
    });
    assert_eq!(serde_json::to_value(config).unwrap(), expected);
}

#[test]
fn an_empty_config_clips_and_says_where_state_goes() {
    let config = read("{}");
    assert_eq!(config.gradient_clipping, Some(1.0));
    assert!(config.managed_accumulation);
    assert_eq!(
        (config.precision, config.loss_scale, config.optimizer),
        (None, None, None)
    );
    assert_eq!(
        (config.stage, &config.optimizer_offload),
        (0, &Offload::None)
    );
    assert_eq!(config.notices.len(), 1);
    assert!(notices(&config, Level::Info)[0].contains("CPU RAM"));
}

#[test]
fn auto_is_the_default_and_null_clipping_is_none() {
    let config = read(json!({"gradient_clipping": "auto", "bf16": {"enabled": "Auto"}}));
    assert_eq!(
        (config.gradient_clipping, config.precision),
        (Some(1.0), None)
    );
    assert!(
        notices(&config, Level::Info)[0].ends_with("defaults: bf16.enabled, gradient_clipping")
    );
    for off in ["0", "null", "None"] {
        assert_eq!(read(only("gradient_clipping", off)).gradient_clipping, None);
    }
}

#[test]
fn old_names_still_work() {
    assert_eq!(read(only("zero_optimization", "true")).stage, 1);
    let config = read(only("zero_optimization.cpu_offload_params", "true"));
    assert_eq!(config.parameter_offload, Offload::Cpu);
    let config = read(json!({"bf16": {"enabled": "auto"}, "bfloat16": {"enabled": true}}));
    assert_eq!(config.precision, Some(Precision::Bf16));
}

#[test]
fn batch_sizes_resolve_against_the_world_size() {
    let on_two_ranks = |sizes: [Option<u64>; 3]| {
        let config = json!({
            "train_batch_size": sizes[0],
            "train_micro_batch_size_per_gpu": sizes[1],
            "gradient_accumulation_steps": sizes[2],
        });
        Config::from_json(&config.to_string(), 2)
    };
    for (given, expected) in [
        ([Some(24), Some(4), Some(3)], (Some(24), Some(4), 3)),
        ([Some(24), Some(4), None], (Some(24), Some(4), 3)),
        ([Some(24), None, Some(3)], (Some(24), Some(4), 3)),
        ([None, Some(4), Some(3)], (Some(24), Some(4), 3)),
        ([Some(24), None, None], (Some(24), Some(12), 1)),
        ([None, Some(4), None], (Some(8), Some(4), 1)),
        ([None, None, Some(3)], (None, None, 3)),
    ] {
        let batch = on_two_ranks(given).unwrap().batch;
        assert_eq!(
            (
                batch.train_batch_size,
                batch.micro_batch_size,
                batch.accumulation_steps
            ),
            expected
        );
    }
    assert_fails(
        on_two_ranks([Some(48), Some(4), Some(3)]),
        &["48 is not equal to 24"],
    );
    assert_fails(
        on_two_ranks([Some(4), Some(4), None]),
        &["4 is not a multiple of 8"],
    );
    assert_fails(
        on_two_ranks([Some(7), None, None]),
        &["train_batch_size: ", "world size 2"],
    );
    assert_fails(
        on_two_ranks([None, Some(1 << 40), Some(1 << 40)]),
        &["too large"],
    );
    assert_fails(Config::from_json("{}", 0), &["world size"]);
}

#[test]
fn loss_scale_is_dynamic_unless_given() {
    let scale = |fp16: Value| try_read(json!({"fp16": fp16}));
    let dynamic = LossScale {
        initial: 65536.0,
        dynamic: true,
        window: 1000,
        hysteresis: 2,
        consecutive_hysteresis: false,
        minimum: 1.0,
    };
    assert_eq!(
        scale(json!({"enabled": true, "loss_scale": 0}))
            .unwrap()
            .loss_scale,
        Some(dynamic)
    );
    let fixed = scale(json!({"enabled": true, "loss_scale": 128, "loss_scale_window": 0}));
    assert_eq!(
        fixed.unwrap().loss_scale,
        Some(LossScale {
            initial: 128.0,
            dynamic: false,
            ..dynamic
        })
    );
    assert_fails(
        scale(json!({"enabled": true, "loss_scale_window": 0})),
        &["loss_scale_window"],
    );
    assert_fails(
        scale(json!({"enabled": true, "min_loss_scale": 1e6})),
        &["min_loss_scale"],
    );
}

#[test]
fn adam_decays_as_deepspeed_does() {
    for (name, params, weight_decay, decoupled_decay) in [
        ("Adam", json!({}), 0.0, true),
        ("Adam", json!({"adam_w_mode": false}), 0.0, false),
        ("Adam", json!({"torch_adam": true}), 0.01, true),
        (
            "Adam",
            json!({"torch_adam": true, "adam_w_mode": false}),
            0.0,
            false,
        ),
    ] {
        let config = read(json!({"optimizer": {"type": name, "params": params}}));
        assert_eq!(
            config.optimizer,
            Some(OptimizerConfig::Adam {
                lr: 1e-3,
                betas: [0.9, 0.999],
                eps: 1e-8,
                weight_decay,
                decoupled_decay,
                bias_correction: true,
            })
        );
        assert_eq!(notices(&config, Level::Warning), [""; 0]);
    }
    let both = json!({"optimizer": {"type": "AdamW", "params": {"adam_w_mode": false}}});
    assert_fails(try_read(both), &["contradicts adam_w_mode"]);
    let betas =
        |betas| try_read(json!({"optimizer": {"type": "Adam", "params": {"betas": betas}}}));
    assert_fails(betas(json!([0.9, 1])), &["optimizer.params.betas[1]: "]);
    assert_fails(
        betas(json!([0.9])),
        &["optimizer.params.betas: ", "two numbers"],
    );
}

#[test]
fn lion_and_adagrad_have_deepspeeds_defaults() {
    let optimizer = |name| {
        read(json!({"optimizer": {"type": name}}))
            .optimizer
            .unwrap()
    };
    let lion = OptimizerConfig::Lion {
        lr: 1e-3,
        betas: [0.9, 0.999],
        weight_decay: 0.0,
    };
    let adagrad = OptimizerConfig::Adagrad {
        lr: 1e-2,
        lr_decay: 0.0,
        eps: 1e-10,
        weight_decay: 0.0,
        initial_accumulator_value: 0.0,
    };
    assert_eq!([optimizer("lion"), optimizer("AdaGrad")], [lion, adagrad]);
}

#[test]
fn another_optimizers_parameter_is_refused_unless_it_asks_for_nothing() {
    for (name, key, asked, idle) in [
        ("Lion", "eps", json!(0.5), json!(1e-8)),
        ("Adagrad", "betas", json!([0.5, 0.5]), json!([0.9, 0.999])),
        ("AdamW", "momentum", json!(0.9), json!(0)),
    ] {
        let with = |value| try_read(json!({"optimizer": {"type": name, "params": {key: value}}}));
        let problem = format!("{name:?} has no such parameter");
        assert_fails(with(asked), &[&format!("params.{key}: "), &problem]);
        assert!(notices(&with(idle).unwrap(), Level::Warning)[0].ends_with(&problem));
    }
}

#[test]
fn moments_have_three_formats() {
    let moments = |name| try_read(json!({"offramp": {"moments": name}}));
    assert_eq!(read(json!({})).moments, MomentFormat::Fp32);
    assert_eq!(moments("BF16").unwrap().moments, MomentFormat::Bf16);
    assert_eq!(moments("int8").unwrap().moments, MomentFormat::Int8);
    assert_fails(moments("fp16"), &["offramp.moments: ", "\"int8\""]);
}

#[test]
fn a_section_without_a_type_is_refused_unless_it_is_empty() {
    for section in ["optimizer", "scheduler"] {
        for (contents, lost) in [
            (json!({"params": {"lr": 1}}), "params.lr"),
            (json!({"params": {"lr": "auto"}, "type": null}), "params.lr"),
            (json!({"type": "auto"}), "type"),
            (json!({"name": "AdamW"}), "name"),
        ] {
            let message = format!(
                "{section}: it has no type, so {section}.{lost} would be lost; set {section}.type"
            );
            assert_fails(try_read(json!({section: contents})), &[&message]);
        }
        for empty in [
            json!({}),
            json!({"_why": "none", "type": null, "params": {}}),
        ] {
            let config = read(json!({section: empty}));
            let warnings = notices(&config, Level::Warning);
            assert!(warnings[0].starts_with(&format!("{section}: it is empty")));
        }
        let config = read(json!({section: null}));
        assert_eq!(notices(&config, Level::Warning), [""; 0]);
    }
}

fn scheduler(name: &str, params: Value) -> Value {
    json!({"scheduler": {"type": name, "params": params}})
}

#[test]
fn scheduler_params_get_their_types() {
    for (name, written, typed) in [
        (
            "WarmupDecayLR",
            json!({"total_num_steps": 1e4, "warmup_num_steps": "0", "warmup_type": "Linear",
                   "warmup_min_lr": "auto", "warmup_max_lr": [1, "2e-3"]}),
            json!({"total_num_steps": 10_000, "warmup_num_steps": 0, "warmup_type": "linear",
                   "warmup_max_lr": [1.0, 2e-3]}),
        ),
        (
            "WarmupDecayLR",
            json!({"total_num_steps": 5000, "warmup_max_lr": "auto"}),
            json!({"total_num_steps": 5000, "warmup_max_lr": null}),
        ),
        (
            "OneCycle",
            json!({"cycle_min_lr": 0, "cycle_max_lr": 1, "cycle_momentum": "False",
                   "cycle_second_step_size": null, "last_batch_iteration": -1}),
            json!({"cycle_min_lr": 0.0, "cycle_max_lr": 1.0, "cycle_momentum": false,
                   "last_batch_iteration": -1}),
        ),
        (
            "OneCycleLR",
            json!({"total_steps": 1e3, "max_lr": ["0.5"], "three_phase": "true", "epochs": "auto",
                   "anneal_strategy": "cos", "steps_per_epoch": "None"}),
            json!({"total_steps": 1000, "max_lr": [0.5], "three_phase": true,
                   "anneal_strategy": "cos", "steps_per_epoch": null}),
        ),
    ] {
        let config = read(scheduler(name, written));
        assert_eq!(notices(&config, Level::Warning), [""; 0]);
        assert_eq!(Value::Object(config.scheduler.unwrap().params), typed);
    }
}

#[test]
fn doubtful_scheduler_params_warn() {
    for (params, warning) in [
        (json!({"total_num_steps": "auto"}), "never decays"),
        (
            json!({"total_num_steps": 50}),
            "within the 1000 warm-up steps",
        ),
    ] {
        let config = read(scheduler("WarmupDecayLR", params));
        assert!(
            notices(&config, Level::Warning)[0].contains(warning),
            "{:?}",
            config.notices
        );
    }
}

#[test]
fn bad_schedulers_are_errors() {
    for (name, params, problem) in [
        (
            "WarmupLR",
            json!({"warmup_steps": 9}),
            "mean warmup_num_steps?",
        ),
        ("WarmupDecay", json!({}), "did you mean WarmupDecayLR?"),
        (
            "WarmupCosineLR",
            json!({}),
            "scheduler.params.total_num_steps",
        ),
        (
            "OneCycle",
            json!({"cycle_min_lr": 0, "cycle_max_lr": "auto"}),
            "params.cycle_max_lr",
        ),
        (
            "WarmupLR",
            json!({"warmup_type": "cosine"}),
            "scheduler.params.warmup_type: ",
        ),
        ("WarmupLR", json!([1]), "scheduler.params: "),
        (
            "StepLR",
            json!({"gamma": "NaN"}),
            "scheduler.params.gamma: ",
        ),
    ] {
        assert_fails(try_read(scheduler(name, params)), &[problem]);
    }
}

#[test]
fn nvme_path_takes_a_list_of_folders() {
    let with = |paths| {
        let section = json!({"device": "nvme", "nvme_path": paths});
        try_read(json!({"zero_optimization": {"offload_param": section}}))
    };
    let config = with(json!(["a", "b", "c"])).unwrap();
    assert_eq!(config.parameter_offload, Offload::Nvme { path: "a".into() });
    assert_eq!(
        config.further_parameter_paths,
        ["b", "c"].map(std::path::Path::new)
    );
    let config = with(json!("[a, b]")).unwrap();
    assert_eq!(
        config.parameter_offload,
        Offload::Nvme {
            path: "[a, b]".into()
        }
    );
    assert_fails(with(json!([])), &["nvme_path", "or a list of them"]);
    assert_fails(with(json!(["a", 3])), &["nvme_path[1]", "found 3"]);
}

#[test]
fn offramp_auto_fills_in_only_what_is_still_automatic() {
    let with = |values: Value| {
        try_read(json!({
            "gradient_clipping": "auto",
            "gradient_accumulation_steps": 3,
            "bf16": {"enabled": "AUTO"},
            "offramp": {"auto": values},
        }))
    };
    let values = json!({
        "gradient_clipping": 0.25, "gradient_accumulation_steps": 5, "bf16.enabled": true,
    });
    let config = with(values).unwrap();
    assert_eq!(config.gradient_clipping, Some(0.25));
    assert_eq!(config.batch.accumulation_steps, 3);
    assert_eq!(config.precision, Some(Precision::Bf16));
    assert!(!notices(&config, Level::Info).concat().contains("auto"));
    let dropped = json!({"fp16.enabled": true, "scheduler.params.warmup_max_lr": 1});
    assert_eq!(with(dropped).unwrap().precision, None);
    assert_fails(with(json!({"bf16.enable": true})), &["auto.bf16.enable"]);
    assert_fails(with(json!({"gradient_clipping": -1})), &["gradient_clip"]);
    assert_fails(with(json!([1])), &["offramp.auto"]);
}
