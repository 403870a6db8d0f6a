//! Fits `y = 3x - 2` with the optimizer state on disk: the Rust API without Python or a GPU.
//!
//! `cargo run --release -p offramp --example fit_line`

use std::sync::Arc;

use offramp::config::Config;
use offramp::gpu::{Event, Host};
use offramp::{Dtype, Engine, Field, Floats, Group, Parameter, Rule, Settings, SwapFolder};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut settings = Settings::from(&Config::from_json(r#"{"gradient_clipping": 5}"#, 1)?);
    settings.swap_folder = Some(SwapFolder::new(std::env::temp_dir()));
    let line = Parameter::new("line", 2, Dtype::Bf16);
    let engine = Engine::new(vec![line], &settings, Arc::new(Host))?;

    let mut group = Group::adamw(0.05);
    if let Rule::Adam(adam) = &mut group.rule {
        adam.weight_decay = 0.0;
    }
    let mut line = [0.0; 2];
    for _ in 0..300 {
        for x in [-1.0, 0.5, 2.0] {
            let error = line[0] * x + line[1] - (3.0 * x - 2.0);
            engine.add_gradient(0, Floats::F32(&[error * x, error]))?;
        }
        engine.step(&[group], Event::done())?;
        engine.read(0, Field::Master, 0, &mut line)?;
    }
    println!("y = {:.3}x {:+.3}", line[0], line[1]);
    Ok(())
}
