//! Keys that are unknown, without effect, or refused.

use offramp::MomentFormat;
use offramp::config::{Config, Level, Monitor, Precision};
use serde_json::json;

use crate::{assert_fails, notices, only, read, try_read};

#[test]
fn one_notice_lists_the_keys_without_effect() {
    let config = read(json!({
        "_comment": "skipped",
        "aio": {"block_size": -1},
        "zero_optimization": {
            "sub_group_size": 1e14,
            "max_reuse_distance": 0,
            "offload_optimizer": {"device": "cpu", "buffer_count": "many"},
        },
    }));
    assert_eq!(config.notices.len(), 1);
    assert_eq!(
        notices(&config, Level::Info),
        [
            "these keys have no effect in Offramp: aio, zero_optimization.max_reuse_distance, \
          zero_optimization.offload_optimizer.buffer_count, zero_optimization.sub_group_size"
        ]
    );
}

#[test]
fn unknown_keys_warn_and_suggest() {
    for (written, meant) in [
        ("offload_optimizer", "zero_optimization.offload_optimizer"),
        (
            "zero_optimization.nvme_path",
            "zero_optimization.offload_param.nvme_path",
        ),
        ("offramp.thread", "offramp.threads"),
        ("offload_optimiser", "zero_optimization.offload_optimizer"),
        (
            "zero_optimization.cpu_checkpointing",
            "activation_checkpointing.cpu_checkpointing",
        ),
    ] {
        let config = read(only(written, "1"));
        let warning = format!("{written}: unknown key, ignored; did you mean {meant}?");
        assert_eq!(notices(&config, Level::Warning), [warning]);
    }
}

#[test]
fn a_slip_that_could_change_the_training_is_refused() {
    for (written, meant) in [
        ("gradient_cliping", "gradient_clipping"),
        ("max_grad_norm", "gradient_clipping"),
        ("BF16", "bf16"),
        ("oframp", "offramp"),
        ("optimizer.lr", "optimizer.params.lr"),
        (
            "optimizer.params.weight_decy",
            "optimizer.params.weight_decay",
        ),
        ("zero_optimization.gradient_clipping", "gradient_clipping"),
        ("aio.train_batch_size", "train_batch_size"),
    ] {
        let (start, hint) = (format!("{written}: unknown key"), format!("mean {meant}?"));
        assert_fails(try_read(only(written, "1")), &[&start, &hint]);
    }
    assert_fails(
        try_read(only("optimizer.params.zzz", "1")),
        &["params.zzz: unknown key"],
    );
    assert_fails(
        try_read(json!({"fp16.enabled": true})),
        &["enabled inside a section fp16?"],
    );
    let beside_the_real_one = read(json!({"max_grad_norm": 2, "gradient_clipping": 2}));
    assert_eq!(notices(&beside_the_real_one, Level::Warning).len(), 1);
}

#[test]
fn an_unknown_key_that_cannot_change_the_training_only_gets_a_warning() {
    for config in [
        json!({"bf16": {"enabled": true, "auto_cast": true}}),
        json!({"bf16": {"enabled": true, "hysteresis": 2}}),
        json!({"fp16": {"enabled": false, "min_scale": 1}}),
        json!({"gradient_accumulation_steps": 4, "eval_batch_size": 8}),
        json!({"train": true}),
        json!({"dataloader": true}),
        json!({"gradient_cliping": null}),
    ] {
        assert_eq!(notices(&read(config), Level::Warning).len(), 1);
    }
    assert_fails(
        try_read(json!({"fp16": {"enabled": true, "min_scale": 1}})),
        &["mean fp16.min_loss_scale?"],
    );
}

#[test]
fn a_monitor_s_job_name_cannot_leave_its_output_path() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("logs");
    std::fs::create_dir_all(root.join("real")).unwrap();
    for (link, target) in [("out", ".."), ("dangling", "../new"), ("latest", "real")] {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    for section in ["csv_monitor", "tensorboard"] {
        let with = |job: &str| {
            try_read(json!({section: {"enabled": true, "output_path": root, "job_name": job}}))
        };
        let absolute = folder.path().to_str().unwrap();
        let links = ["out", "out/new", "dangling/a"];
        for job in ["..", "a/../../b", absolute, "file:///a"]
            .into_iter()
            .chain(links)
        {
            assert_fails(
                with(job),
                &[&format!("{section}.job_name: "), "inside output_path"],
            );
        }
        for job in ["a", "a/b", "./a", "latest", "a..b"] {
            assert_eq!(with(job).unwrap().monitors.len(), 1);
        }
    }
}

#[test]
fn no_key_is_suggested_that_is_far_fetched_or_would_do_nothing() {
    for written in [
        "fp16.opt_level",
        "fp16.type",
        "zero_optimization.enabled",
        "zero_optimization.overlap_com",
        "zero_optimization.pin_memory",
        "zero_optimization.zero_quantized_weight",
        "reduce_bucket_size",
        "aio.blocksize",
    ] {
        let config = read(only(written, "1"));
        let warning = format!("{written}: unknown key, ignored");
        assert_eq!(notices(&config, Level::Warning), [warning]);
    }
}

#[test]
fn keys_are_refused_only_for_values_that_change_the_training() {
    for (path, harmful, harmless) in [
        (
            "amp",
            r#"{"enabled": "true"}"#,
            r#"{"enabled": "auto", "opt_level": "O2"}"#,
        ),
        (
            "quantization",
            r#"{"subchannel": {"enabled": true}}"#,
            r#"{"subchannel": {}}"#,
        ),
        (
            "data_efficiency",
            r#"{"enabled": 1}"#,
            r#"{"enabled": 0, "a": {"enabled": true}}"#,
        ),
        ("sparse_attention", r#"{"mode": "fixed"}"#, "null"),
        ("gradient_allreduce_op", r#""sum""#, r#""MEAN""#),
        ("tensor_parallel.autotp_size", "2", "0"),
        ("optimizer.params.maximize", "true", "false"),
        ("optimizer.params.fp32_optimizer_states", "false", "true"),
        ("optimizer.params.max_grad_norm", "1.0", "0"),
        ("bf16.bf16_master_weights_and_grads", "true", "false"),
        ("zero_optimization.zero_quantized_weights", "true", "false"),
        ("optimizer.type", r#""Lamb""#, r#""ADAM""#),
    ] {
        assert_fails(
            try_read(only(path, harmful)),
            &[&format!("{path}: "), "not supported"],
        );
        assert_eq!(
            notices(&read(only(path, harmless)), Level::Warning),
            [""; 0]
        );
    }
}

#[test]
fn bf16_optimizer_states_give_bf16_moments_and_excuse_their_companions() {
    let mut settings = json!({
        "bf16": {"bf16_optimizer_states": true, "bf16_master_weights_and_grads": true},
        "optimizer": {"type": "Adam", "params": {"fp32_optimizer_states": false}},
    });
    assert_eq!(read(settings.clone()).moments, MomentFormat::Bf16);
    settings["offramp"] = json!({"moments": "int8"});
    assert_eq!(read(settings).moments, MomentFormat::Int8);
}

#[test]
fn ranks_that_are_to_add_up_in_fp32_do() {
    let with = |ranks, accumulated: Option<&str>| {
        let types = json!({"grad_accum_dtype": accumulated});
        let config = json!({"communication_data_type": "fp32", "data_types": types});
        Config::from_json(&config.to_string(), ranks)
    };
    assert_eq!(with(1, None).unwrap().gradient_dtype, None);
    for accumulated in [None, Some("bf16")] {
        let config = with(2, accumulated).unwrap();
        assert_eq!(config.gradient_dtype, Some(Precision::Fp32));
    }
}

#[test]
fn autocast_to_fp16_brings_a_loss_scale() {
    let with = |dtype| try_read(json!({"torch_autocast": {"enabled": true, "dtype": dtype}}));
    assert_eq!(with("bfloat16").unwrap().loss_scale, None);
    assert!(with("float16").unwrap().loss_scale.unwrap().dynamic);
    assert_fails(with("fp32"), &["torch_autocast.dtype: "]);
}

#[test]
fn a_fault_in_a_monitor_only_turns_it_off() {
    let config = read(json!({
        "csv_monitor": {"enabled": true, "output_path": "logs", "job_name": 7},
        "tensorboard": {"enabled": true, "output_path": "${oc.env:LOGS}"},
        "wandb": {"enabled": false, "project": "${absent}"},
    }));
    let folder = "logs/7".into();
    assert_eq!(config.monitors, [Monitor::Csv { folder }]);
    let warnings = notices(&config, Level::Warning);
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].starts_with("tensorboard.output_path: "));
}

#[test]
fn contradictions_name_both_keys() {
    let offload = json!({"cpu_offload": true, "offload_optimizer": {"device": "none"}});
    for (config, keys) in [
        (
            json!({"fp16": {"enabled": true}, "bfloat16": {"enabled": true}}),
            ["fp16.enabled", "bfloat16.enabled"],
        ),
        (
            json!({"bf16": {"enabled": false}, "bfloat16": {"enabled": true}}),
            ["bf16.enabled", "bfloat16.enabled"],
        ),
        (
            json!({"zero_optimization": offload}),
            ["cpu_offload", "offload_optimizer.device"],
        ),
        (
            json!({"data_types": {"param_dtype": "bf16"}}),
            ["param_dtype", "bf16.enabled"],
        ),
    ] {
        assert_fails(try_read(config), &[keys[0], keys[1], "contradicts"]);
    }
}

#[test]
fn bad_values_name_the_key_and_the_value() {
    for (path, value) in [
        ("train_batch_size", "0"),
        ("train_batch_size", "1e+30"),
        ("gradient_accumulation_steps", "2.5"),
        ("gradient_accumulation_steps", "true"),
        ("gradient_clipping", "-1"),
        ("fp16", "true"),
        ("bf16.enabled", r#""maybe""#),
        ("data_types.grad_accum_dtype", r#""int8""#),
        ("zero_optimization", "2"),
        ("zero_optimization.stage", "4"),
        ("zero_optimization.offload_optimizer.device", r#""gpu""#),
        ("zero_optimization.offload_optimizer.device", r#""nvme""#),
        ("offramp.host_memory", r#""24G""#),
        ("offramp.threads", "0"),
        ("scheduler.type", r#""Warmup""#),
    ] {
        assert_fails(try_read(only(path, value)), &[&format!("{path}: "), value]);
    }
}
