//! Every key that the reader knows, and what becomes of it.

/// The value that makes a key unacceptable.
#[derive(Clone, Copy)]
pub enum Trigger {
    /// True, or a section that is enabled.
    On,
    Off,
    /// Anything but false, zero or an empty section or list.
    Present,
    AboveOne,
    /// Anything but this word.
    Not(&'static str),
}

#[derive(Clone, Copy)]
pub enum Treatment {
    /// Holds keys that have rows of their own.
    Section,
    /// Such a section, but read only if it is enabled. A fault in it is only a warning, since it
    /// does not change the training.
    Monitor,
    Honoured,
    /// If the key is a section with rows of its own, those serve only to catch misspellings.
    NoEffect,
    /// Refused with this explanation when triggered, and otherwise without effect.
    Refused(Trigger, &'static str),
}

use Treatment::{Honoured, Monitor, NoEffect, Refused, Section};
use Trigger::{AboveOne, Not, Off, On, Present};

const DATA_PARALLEL_ONLY: &str = "Offramp is data-parallel only; remove it";
const NO_QUANTIZATION: &str = "Offramp does not quantize or compress; remove it";
const FP32_STATE: &str =
    "master weights are always fp32, and offramp.moments sets the type of moments; remove it";
const NOT_IMPLEMENTED: &str = "ignoring it would change the training; remove it";

/// Rows of a section, a treatment and the keys that get it.
#[rustfmt::skip]
const TABLE: &[(&str, Treatment, &str)] = &[
    ("", Section, "optimizer scheduler fp16 bf16 data_types zero_optimization tensor_parallel
        torch_autocast activation_checkpointing offramp"),
    ("", Monitor, "csv_monitor tensorboard wandb"),
    ("", Honoured, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
        managed_gradient_accumulation gradient_clipping steps_per_print wall_clock_breakdown dataloader_drop_last
        communication_data_type"),
    ("", NoEffect, "aio allgather_size autotuning checkpoint comet
        comms_logger compile data_parallel_size datastates_ckpt
        disable_allgather disable_python_gc dump_state flops_profiler gradient_predivide_factor
        graph_harvesting log_level memory_breakdown nebula pipeline prescale_gradients
        seq_parallel_communication_data_type sparse_gradients timers
        use_data_before_expert_parallelism vocabulary_size
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    ("", Refused(On, "enable bf16, fp16 or torch_autocast instead"), "amp"),
    ("", Refused(On, NO_QUANTIZATION), "compression_training eigenvalue quantization
        quantize_training"),
    ("", Refused(Present, NO_QUANTIZATION), "weight_quantization"),
    ("", Refused(On, NOT_IMPLEMENTED), "curriculum_learning data_efficiency elasticity hybrid_engine
        progressive_layer_drop"),
    ("", Refused(Present, NOT_IMPLEMENTED), "sparse_attention"),
    ("", Refused(On, "call torch.use_deterministic_algorithms(True) in the script instead"),
        "deterministic_mode"),
    ("", Refused(Not("mean"), "gradients are averaged over ranks; remove it and scale the loss"),
        "gradient_allreduce_op"),
    ("", Refused(On, DATA_PARALLEL_ONLY), "expert_parallel"),
    ("", Refused(AboveOne, DATA_PARALLEL_ONLY), "sequence_parallel_size"),

    ("optimizer", Section, "params"),
    ("optimizer", Honoured, "type"),
    ("optimizer", NoEffect, "legacy_fusion"),
    ("optimizer.params", Honoured, "lr betas eps weight_decay adam_w_mode bias_correction
        torch_adam lr_decay initial_accumulator_value amsgrad momentum muon_lr adam_lr dampening
        nesterov alpha centered momentum_decay decoupled_weight_decay rho beta2_decay d"),
    ("optimizer.params", NoEffect, "capturable foreach fused ns_method set_grad_none"),
    ("optimizer.params", Refused(On, NOT_IMPLEMENTED), "differentiable maximize per_head_muon"),
    ("optimizer.params", Refused(Off, FP32_STATE), "fp32_optimizer_states"),
    ("optimizer.params", Refused(Present, "set gradient_clipping at the top level instead"),
        "max_grad_norm"),
    ("scheduler", Honoured, "type params"),

    ("fp16", Honoured, "enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis
        consecutive_hysteresis min_loss_scale"),
    ("fp16", Refused(On, FP32_STATE), "fp16_master_weights_and_grads"),
    ("bf16", Honoured, "enabled bf16_optimizer_states"),
    ("bf16", NoEffect, "check_grad_overflow immediate_grad_update"),
    ("bf16", Refused(On, FP32_STATE), "bf16_master_weights_and_grads"),
    ("data_types", Honoured, "grad_accum_dtype buffer_dtype param_dtype keep_in_fp32_modules"),
    ("torch_autocast", Honoured, "enabled dtype"),
    ("torch_autocast", NoEffect, "lower_precision_safe_modules"),

    ("csv_monitor", Honoured, "enabled output_path job_name"),
    ("tensorboard", Honoured, "enabled output_path job_name"),
    ("wandb", Honoured, "enabled project group team"),

    ("zero_optimization", Section, "offload_optimizer offload_param"),
    ("zero_optimization", Honoured, "stage cpu_offload cpu_offload_param stage3_max_live_parameters
        stage3_prefetch_bucket_size"),
    ("zero_optimization", NoEffect, "allgather_bucket_size allgather_partitions compute_grad_norm
        contiguous_gradients cpu_offload_use_pin_memory elastic_checkpoint enable_sanity_checks
        ignore_unused_parameters leaf_module legacy_stage1 load_from_fp32_weights
        log_trace_cache_warnings memory_efficient_linear mics_hierarchical_params_gather
        mics_shard_size overlap_comm override_module_apply parameter_alignment
        pipeline_loading_checkpoint reduce_bucket_size reduce_scatter reflow
        retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory stage3_allgather_sequential
        stage3_gather_16bit_weights_on_model_save stage3_max_reuse_distance
        stage3_model_persistence_threshold stage3_module_granularity_threshold
        stage3_param_persistence_threshold stage3_use_all_reduce_for_fetch_params sub_group_size
        use_multi_rank_bucket_allreduce zenflow zero_hpz_partition_size"),
    ("zero_optimization", Refused(On, NO_QUANTIZATION), "zero_quantized_gradients
        zero_quantized_nontrainable_weights zero_quantized_weights"),
    ("zero_optimization", Refused(Present, NO_QUANTIZATION), "zeropp_loco_param"),
    ("zero_optimization.offload_optimizer", Honoured, "device nvme_path"),
    ("zero_optimization.offload_optimizer", NoEffect, "buffer_count cpuadam_cores_perc fast_init
        pin_memory pipeline_read pipeline_write ratio super_offload"),
    ("zero_optimization.offload_param", Honoured, "device nvme_path"),
    ("zero_optimization.offload_param", NoEffect, "buffer_count buffer_size max_in_cpu pin_memory"),

    ("tensor_parallel", Section, "tp"),
    ("tensor_parallel", Refused(AboveOne, DATA_PARALLEL_ONLY), "autotp_size"),
    ("tensor_parallel", NoEffect, "dtype injection_policy_tuple keep_module_on_host kernel_inject
        partition_config preset_model replace_with_kernel_inject tp_overlap_comm
        vocab_parallel_ce_backend vocab_parallel_embedding vocab_parallel_lm_head"),
    ("tensor_parallel.tp", Refused(AboveOne, DATA_PARALLEL_ONLY), "tp_size"),
    ("tensor_parallel.tp", NoEffect, "mpu tp_grain_size tp_group"),

    ("offramp", Honoured, "host_memory device_memory threads moments timeline turns auto
        fit_activations"),
    ("offramp", Section, "service"),
    ("offramp.service", Honoured, "socket job"),

    ("activation_checkpointing", Honoured, "cpu_checkpointing"),
    ("activation_checkpointing", NoEffect, "contiguous_memory_optimization number_checkpoints
        partition_activations profile synchronize_checkpoint_boundary"),
    ("aio", NoEffect, "block_size intra_op_parallelism overlap_events queue_depth single_submit
        thread_count use_gds"),
    ("comms_logger", NoEffect, "debug enabled prof_all prof_ops verbose"),
    ("flops_profiler", NoEffect, "detailed enabled module_depth output_file profile_step
        recompute_fwd_factor top_modules"),
];

/// Earlier spellings, as a section, the old key and the present one.
const OLD_NAMES: [(&str, &str, &str); 4] = [
    ("", "bfloat16", "bf16"),
    ("tensor_parallel", "tensor_parallel", "tp"),
    (
        "zero_optimization",
        "cpu_offload_params",
        "cpu_offload_param",
    ),
    (
        "zero_optimization",
        "stage3_gather_fp16_weights_on_model_save",
        "stage3_gather_16bit_weights_on_model_save",
    ),
];

/// Refused keys that DeepSpeed demands beside `bf16.bf16_optimizer_states`, and that pass with it.
pub const WITH_BF16_STATES: [&str; 2] = [
    "bf16.bf16_master_weights_and_grads",
    "optimizer.params.fp32_optimizer_states",
];

/// The keys and sections that decide what is trained, or whether it outlives the trainer.
const DECISIVE: &str = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
    managed_gradient_accumulation gradient_clipping dataloader_drop_last optimizer scheduler fp16
    bf16 data_types torch_autocast offramp.moments offramp.auto offramp.service";

/// Whether `key`, which resembles `meant`, would lose a setting that decides the training. Scripts
/// keep keys of their own in a config: single words, and those for evaluation.
pub fn is_slip(key: &str, meant: &str) -> bool {
    let name = meant.rsplit('.').next().unwrap_or(meant);
    let spelling = strsim::normalized_damerau_levenshtein(&key.to_lowercase(), name);
    let is_more_than_a_part = key.contains(['_', '.']) || spelling >= 0.7;
    is_more_than_a_part && !key.starts_with("eval_") && is_decisive(meant)
}

/// Whether `path` is such a key, lies in such a section, or is a section that holds one.
fn is_decisive(path: &str) -> bool {
    let holds = |outer: &str, inner: &str| format!("{inner}.").starts_with(&format!("{outer}."));
    (DECISIVE.split_whitespace()).any(|key| holds(key, path) || holds(path, key))
}

fn all() -> impl Iterator<Item = (&'static str, &'static str, Treatment)> {
    TABLE.iter().flat_map(|&(section, treatment, keys)| {
        keys.split_whitespace()
            .map(move |key| (section, key, treatment))
    })
}

fn in_section(section: &str) -> impl Iterator<Item = (&'static str, Treatment)> {
    let rows = TABLE.iter().filter(move |row| row.0 == section);
    rows.flat_map(|&(_, treatment, keys)| keys.split_whitespace().map(move |key| (key, treatment)))
}

/// The present name of a key, and its treatment. The `stage3_` prefix is optional.
pub fn find(section: &str, key: &str) -> Option<(&'static str, Treatment)> {
    let renamed = OLD_NAMES
        .iter()
        .find(|old| (old.0, old.1) == (section, key));
    let key = renamed.map_or(key, |old| old.2);
    in_section(section).find(|&(name, _)| name == key || name.strip_prefix("stage3_") == Some(key))
}

pub fn has_rows(section: &str) -> bool {
    in_section(section).next().is_some()
}

pub fn first_honoured(section: &str) -> Option<&'static str> {
    in_section(section)
        .find(|known| matches!(known.1, Honoured))
        .map(|known| known.0)
}

/// The path that the author of an unknown `key` in `section` most likely meant. None if that key
/// does nothing either, or would be refused.
pub fn suggest(section: &str, key: &str) -> Option<String> {
    if key == "max_grad_norm" {
        return Some("gradient_clipping".to_owned());
    }
    let takes_effect = |treatment| matches!(treatment, Section | Monitor | Honoured);
    let flattened = join(section, key);
    if let Some((outer, inner, treatment)) = all().find(|one| join(one.0, one.1) == flattened) {
        return takes_effect(treatment).then(|| join(outer, inner));
    }
    // A name that several sections have, such as "enabled", says nothing of an unrelated one.
    let elsewhere = |name: &str| {
        let homes: Vec<_> = all().filter(|known| known.1 == name).collect();
        let is_related = |home: &str| home.starts_with(section) || section.starts_with(home);
        let likely = (homes.iter().copied()).filter(|one| homes.len() == 1 || is_related(one.0));
        likely.min_by_key(|one| (!one.0.starts_with(section), one.0.len()))
    };
    let beside = || {
        let name = nearest(key, in_section(section).map(|known| known.0))?;
        all().find(|known| (known.0, known.1) == (section, name))
    };
    // Both misplaced and misspelled: among all keys, some name is always a little alike.
    let astray = || {
        let name = nearest(key, all().map(|known| known.1))?;
        elsewhere(name).filter(|_| strsim::normalized_damerau_levenshtein(key, name) >= 0.8)
    };
    let (home, name, treatment) = elsewhere(key).or_else(beside).or_else(astray)?;
    takes_effect(treatment).then(|| join(home, name))
}

/// The name that `word` is most likely a misspelling or an abbreviation of.
pub fn nearest<'a>(word: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let word = format!("{word:.64}").to_lowercase();
    let similarity = |name: &str| {
        let name = name.to_lowercase();
        let spelling = strsim::normalized_damerau_levenshtein(&word, &name);
        let is_part = word.len() >= 4 && word.split('_').all(|part| name.contains(part));
        if is_part {
            0.6 + 0.4 * spelling
        } else {
            spelling
        }
    };
    names
        .map(|name| (similarity(name), name))
        .filter(|&(score, _)| score >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

pub fn join(section: &str, key: &str) -> String {
    if section.is_empty() {
        key.to_owned()
    } else {
        format!("{section}.{key}")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The keys in the manual's table under `heading`, whose columns start with section and keys.
    fn documented(heading: &str) -> BTreeSet<String> {
        let manual = include_str!("../../../docs/configuration.md");
        let chapter = manual
            .split("\n#")
            .find(|chapter| chapter.starts_with(heading));
        let quoted = |cell: &'static str| cell.split('`').skip(1).step_by(2);
        let mut paths = BTreeSet::new();
        for row in chapter
            .expect(heading)
            .lines()
            .filter(|line| line.starts_with('|'))
        {
            let cells: Vec<_> = row.split('|').collect();
            let section = quoted(cells[1]).next().unwrap_or_default();
            paths.extend(quoted(cells[2]).map(|key| join(section, key)));
        }
        paths
    }

    fn treated(is_wanted: fn(Treatment) -> bool) -> BTreeSet<String> {
        let is_inside_idle_section = |section| matches!(find("", section), Some((_, NoEffect)));
        all()
            .filter(|&(section, _, how)| is_wanted(how) && !is_inside_idle_section(section))
            .map(|(section, key, _)| join(section, key))
            .collect()
    }

    #[test]
    fn the_manual_lists_every_key_under_its_treatment() {
        assert_eq!(
            documented("## Honoured"),
            treated(|how| matches!(how, Honoured))
        );
        assert_eq!(
            documented("## No effect"),
            treated(|how| matches!(how, NoEffect))
        );
        assert_eq!(
            documented("## Refused"),
            treated(|how| matches!(how, Refused(..)))
        );
    }
}
