//! `OFFRAMP_SIMD`. This is a program with one test because it changes the environment.

use offramp_simd::Kernels;

fn detect_with(value: Option<&str>) -> Result<&'static str, String> {
    // SAFETY: the only other thread is the harness's, which is waiting for this test.
    unsafe {
        match value {
            Some(value) => std::env::set_var("OFFRAMP_SIMD", value),
            None => std::env::remove_var("OFFRAMP_SIMD"),
        }
    }
    Kernels::detect()
        .map(Kernels::name)
        .map_err(|error| error.to_string())
}

#[test]
fn the_variable_forces_a_supported_instruction_set_and_nothing_else() {
    let best_first = ["avx512", "avx2", "neon", "scalar"];
    let available: Vec<_> = Kernels::available()
        .into_iter()
        .map(Kernels::name)
        .collect();
    let (supported, lacking): (Vec<_>, Vec<_>) = best_first
        .into_iter()
        .partition(|name| available.contains(name));
    assert_eq!(available, supported);
    assert_eq!(available.last(), Some(&"scalar"));

    assert_eq!(detect_with(None), Ok(available[0]));
    assert_eq!(detect_with(Some("")), Ok(available[0]));
    for name in supported {
        assert_eq!(detect_with(Some(name)), Ok(name));
        assert_eq!(detect_with(Some(&name.to_uppercase())), Ok(name));
    }
    for name in lacking.into_iter().chain(["sse2", "avx"]) {
        let message = detect_with(Some(name)).unwrap_err();
        assert!(
            message.contains(&format!("OFFRAMP_SIMD={name:?}")),
            "{message}"
        );
        assert!(message.contains(&best_first.join(", ")), "{message}");
        assert!(
            message.ends_with(&format!("supports {}", available.join(", "))),
            "{message}"
        );
    }
}
