//! One config means the same however it was saved.

use offramp::config::{Config, Level, Offload};

use crate::{assert_fails, notices, only, read, read_file, try_read};

const JSON: &str = r#"{
  "gradient_accumulation_steps": 8,
  "bf16": {"enabled": true},
  "optimizer": {"type": "AdamW", "params": {"lr": 0.0003, "betas": [0.9, 0.95]}},
  "zero_optimization": {"offload_optimizer": {"device": "nvme", "nvme_path": "/données/swap"}},
  "offramp": {"host_memory": 1073741824}
}"#;

const HJSON: &str = r#"// It's a comment: "with quotes".
gradient_accumulation_steps: "8"  # another
bfloat16: {enabled: True, }
optimizer: {
  type: adamw
  /* the rate: 5 */ params: {'lr': 3e-4, betas: [.9, "0.95",], eps: None}
}
zero_optimization: {offload_optimizer: {
  device: NVMe
  nvme_path: /données/swap
}}
offramp: {host_memory: 1 GiB, threads: None}
"#;

const YAML: &str = r#"
log_dir: ${hydra:run.dir}
folder: /données
1: an integer key
defaults: &adam {type: Adam}
train: {rates: [3e-4], precision: {enabled: yes}}
alias: ${train}
deepspeed:
  gradient_accumulation_steps: 8.0
  bf16: ${train.precision}
  optimizer:
    <<: *adam
    type: AdamW
    params:
      lr: ${alias.rates[0]}
      betas: (0.9, 0.95)
  zero_optimization:
    offload_optimizer:
      device: nvme
      nvme_path: ${folder}/swap
  offramp:
    host_memory: 1_073_741_824
"#;

#[test]
fn every_syntax_gives_the_same_config() {
    let expected = read(JSON);
    assert_eq!(
        expected.optimizer_offload,
        Offload::Nvme {
            path: "/données/swap".into()
        }
    );
    for (name, text) in [
        ("a.hjson", HJSON),
        ("a.JSON", HJSON),
        ("a.yml", YAML),
        ("a", YAML),
        ("a.yaml", JSON),
        ("a.txt", JSON),
    ] {
        assert_eq!(read_file(name, text).unwrap(), expected, "{name}");
    }
}

#[test]
fn every_encoding_gives_the_same_config() {
    for (name, text) in [("a.json", JSON), ("a.hjson", HJSON), ("a.yaml", YAML)] {
        let utf16 =
            |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
        let with_bom = format!("\u{feff}{text}");
        let saved: [Vec<u8>; 9] = [
            utf16(&with_bom, u16::to_le_bytes),
            utf16(&with_bom, u16::to_be_bytes),
            utf16(text, u16::to_le_bytes),
            utf16(text, u16::to_be_bytes),
            with_bom.into(),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\r").into(),
            text.replace(' ', "\u{a0}").into(),
            format!("```json\n{text}\n```\n").into(),
        ];
        for (index, bytes) in saved.iter().enumerate() {
            assert_eq!(
                read_file(name, bytes).unwrap(),
                read(JSON),
                "{name}, form {index}"
            );
        }
    }
}

#[test]
fn a_guessed_encoding_warns() {
    let latin1: Vec<u8> = JSON.chars().map(|character| character as u8).collect();
    let config = read_file("a.json", latin1).unwrap();
    assert_eq!(config.optimizer_offload, read(JSON).optimizer_offload);
    assert!(notices(&config, Level::Warning)[0].contains("Windows-1252"));
}

#[test]
fn python_dumps_are_read_exactly() {
    let config = read(
        r#"{"gradient_clipping": 0.30000000000000004, "steps_per_print": Infinity, "aio": 99999999999999999999999}"#,
    );
    assert_eq!(
        (config.gradient_clipping, config.steps_per_print),
        (Some(0.1 + 0.2), None)
    );
    let section = r#"{"device": "nvme", "nvme_path": "/\ud83d\ude80"}"#;
    let config = read(only("zero_optimization.offload_param", section));
    assert_eq!(
        config.parameter_offload,
        Offload::Nvme {
            path: "/🚀".into()
        }
    );
}

#[test]
fn a_bare_word_does_not_swallow_the_keys_after_it() {
    for word in ["True", "FALSE", "None", "auto", "NaN", "-Infinity"] {
        let config = read(format!(
            "{{\n\"dump_state\": {word}, \"steps_per_print\": 7,\n}}"
        ));
        assert_eq!(config.steps_per_print, Some(7), "{word}");
    }
}

#[test]
fn non_finite_numbers_name_their_key() {
    for word in ["NaN", "Infinity", "-Infinity", "1e999"] {
        assert_fails(
            try_read(only("gradient_clipping", word)),
            &["gradient_clipping: ", word],
        );
    }
    assert_fails(
        read_file("a.yaml", "gradient_clipping: .nan"),
        &["gradient_clipping: ", "NaN"],
    );
}

#[test]
fn duplicates_name_the_file_and_the_key() {
    let json = r#"{"fp16": {"enabled": true, "enabled": false}}"#;
    let yaml = "fp16:\n  enabled: true\n  enabled: false\n";
    assert_fails(
        read_file("a.json", json),
        &["a.json: fp16.enabled: ", "twice"],
    );
    assert_fails(
        read_file("a.yaml", yaml),
        &["a.yaml: fp16.enabled: ", "twice"],
    );
}

#[test]
fn broken_files_say_what_is_wrong() {
    for (name, text, fragments) in [
        ("a.json", "// nothing\n", &["empty"][..]),
        ("a.json", "{\n\"fp16\": {\n", &["line 2", "ends early"]),
        (
            "a.json",
            "{\n\"a\": 1,000,\n\"b\": 2}",
            &["line 2", "1,000"],
        ),
        ("a.json", "{\n“stage”: 2}", &["line 2", "curly quotes"]),
        ("a.json", r#"{"nvme_path": "D:\swap"}"#, &["backslash"]),
        ("a.json", r#"{"nvme_path": "D:\u数据"}"#, &["backslash"]),
        ("a.json", r#"{"nvme_path": "D:\数据"}"#, &["backslash"]),
        ("a.json", r#"{"stage"：2}"#, &["colon"]),
        ("a.json", r#"{"é": 1, "é": 2}"#, &["é: ", "twice"]),
        ("a.json", "{} {}", &["follows"]),
        ("a.json", "a: '''b'", &["ends early"]),
        ("a.json", "PK\x03\x04\0\0", &["not UTF-8"]),
        ("a.json", "[{}]", &["not valid JSON"]),
        ("a.yaml", "- a\n- b", &["keys and values"]),
        ("a.yaml", "a:\n\tb: 1", &["tab", "line 2"]),
        (
            "a.yaml",
            "deepspeed: ds_z3.json",
            &["ds_z3.json", "pass it"],
        ),
        (
            "a.yaml",
            "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: z2.json}",
            &["Accelerate", "z2.json"],
        ),
    ] {
        assert_fails(read_file(name, text), fragments);
    }
    assert_fails(
        Config::from_path("absent.json".as_ref(), 1),
        &["absent.json: cannot read"],
    );
}

#[test]
fn references_may_be_relative_to_the_key_or_the_section() {
    for reference in ["${.steps_per_print}", "${steps_per_print}", "${..n}"] {
        let yaml =
            format!("n: 4\ndeepspeed:\n  steps_per_print: 4\n  train_batch_size: {reference}");
        assert_eq!(
            read_file("a.yaml", yaml).unwrap().batch.train_batch_size,
            Some(4)
        );
    }
}

#[test]
fn broken_references_matter_only_where_they_are_used() {
    for (reference, problem) in [
        ("${absent}", "no key"),
        ("${oc.env:N}", "resolver"),
        ("${a", "closing brace"),
    ] {
        let value = format!("{reference:?}");
        assert_fails(
            try_read(only("steps_per_print", &value)),
            &["steps_per_print: ", problem],
        );
        read(only("tensorboard.output_path", &value));
    }
}
