//! Oversized input is refused, not expanded.

use offramp::config::{Level, MAX_BYTES, MAX_DEPTH};
use serde_json::{Value, json};

use crate::{assert_fails, notices, read, read_file, try_read};

#[test]
fn size_is_limited() {
    let padded = |bytes: usize| "{}".to_owned() + &" ".repeat(bytes - 2);
    read_file("a.json", padded(MAX_BYTES)).unwrap();
    assert_fails(
        read_file("a.json", padded(MAX_BYTES + 1)),
        &["limit of 1 MiB"],
    );
    assert_fails(try_read(padded(MAX_BYTES + 1)), &["limit of 1 MiB"]);
}

#[test]
fn nesting_is_limited() {
    let nested = |depth| format!("{{\"aio\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
    for name in ["a.json", "a.yaml"] {
        read_file(name, nested(MAX_DEPTH)).unwrap();
        assert_fails(
            read_file(name, nested(MAX_DEPTH + 1)),
            &["aio", "limit of 32 levels"],
        );
        assert_fails(read_file(name, nested(100_000)), &["limit"]);
    }
}

#[test]
fn yaml_aliases_are_limited() {
    let doubling = |level: usize| format!("a{0}: &a{0} [*a{level}, *a{level}]\n", level + 1);
    let many_values = "a0: &a0 x\n".to_owned() + &(0..25).map(doubling).collect::<String>();
    assert_fails(read_file("a.yaml", many_values), &["limit"]);
    let much_text = format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a, ".repeat(50));
    assert_fails(read_file("a.yaml", much_text), &["limit"]);
}

#[test]
fn references_are_limited() {
    let chain = |length: usize, copies: usize| {
        let mut config = json!({"steps_per_print": format!("${{k{length}}}"), "k0": 1});
        for link in 0..length {
            config[format!("k{}", link + 1)] = format!("${{k{link}}}").repeat(copies).into();
        }
        try_read(config)
    };
    assert_eq!(chain(50, 1).unwrap().steps_per_print, Some(1));
    assert_fails(chain(5000, 1), &["steps_per_print: ", "limit of 64 steps"]);
    assert_fails(chain(50, 2), &["steps_per_print: ", "limit of 256 KiB"]);
    let cycle = json!({"steps_per_print": "${a}", "a": "${steps_per_print}"});
    assert_fails(
        try_read(cycle),
        &["cycle (steps_per_print -> a -> steps_per_print)"],
    );
}

#[test]
fn warnings_are_limited() {
    let config = read(
        (0..1000)
            .map(|index| (format!("k{index}"), 1))
            .collect::<Value>(),
    );
    let warnings = notices(&config, Level::Warning);
    assert_eq!(warnings[20..], ["980 more unknown keys are ignored"]);
}
