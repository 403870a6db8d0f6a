//! Trains a small network to tell two spirals apart, with the optimizer's state on disk. It needs
//! neither Python nor a GPU.
//!
//! `cargo run --release -p offramp --example spirals FOLDER STEPS` trains up to that step, saves,
//! and exports the weights. Run it again with more steps, and it goes on from where it stopped.

use std::array;
use std::error::Error;
use std::f32::consts::PI;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use offramp::config::Config;
use offramp::gpu::{Event, Host};
use offramp::{Dtype, Engine, Field, Floats, Group, Parameter, Settings, SwapFolder};

/// Each layer is a matrix, whose last column is its bias.
const SHAPES: [[usize; 2]; 3] = [[16, 3], [16, 17], [1, 17]];
const POINTS: usize = 64;

type Layers = [Vec<f32>; SHAPES.len()];

fn main() -> Result<(), Box<dyn Error>> {
    let [_, folder, steps] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: spirals FOLDER STEPS".into());
    };
    let (right, file) = train(Path::new(folder), steps.parse()?)?;
    println!(
        "{right} of {POINTS} points are right, with {}",
        file.display()
    );
    Ok(())
}

/// Returns how many points the last step got right, and the file of the weights.
fn train(folder: &Path, steps: u64) -> Result<(usize, PathBuf), Box<dyn Error>> {
    let mut settings = Settings::from(&Config::from_json(r#"{"gradient_clipping": 1}"#, 1)?);
    settings.swap_folder = Some(SwapFolder::new(folder));
    let layer = |at: usize| Parameter::with_shape(format!("layer{at}"), &SHAPES[at], Dtype::F32);
    let engine = Engine::new(
        (0..SHAPES.len()).map(layer).collect(),
        &settings,
        Arc::new(Host),
    )?;

    let mut weights: Layers = SHAPES.map(|[rows, columns]| vec![0.0; rows * columns]);
    let mut step = engine.load::<u64>(folder, None)?.unwrap_or(0);
    if step == 0 {
        let mut random = fastrand::Rng::with_seed(0);
        for (at, layer) in weights.iter_mut().enumerate() {
            layer.fill_with(|| 2.0 * random.f32() - 1.0);
            engine.write(at, Field::Master, 0, layer)?;
        }
    }
    let right = loop {
        for (at, layer) in weights.iter_mut().enumerate() {
            engine.read(at, Field::Master, 0, layer)?;
        }
        let mut gradients: Layers = array::from_fn(|at| vec![0.0; weights[at].len()]);
        let points = (0..POINTS).filter(|&point| backward(&weights, point, &mut gradients));
        let right = points.count();
        if step >= steps {
            break right;
        }
        for (at, gradient) in gradients.iter().enumerate() {
            engine.add_gradient(at, Floats::F32(gradient))?;
        }
        engine.step(&[Group::adamw(0.02); SHAPES.len()], Event::done())?;
        step += 1;
    };
    engine.save(folder, &format!("step{step}"), &step)?;
    let file = offramp::export_weights(folder, None, &folder.join("spirals.safetensors"), None)?;
    Ok((right, file))
}

/// Adds one point's share of the logistic loss to `gradients`, and returns whether it was right.
fn backward(weights: &Layers, point: usize, gradients: &mut Layers) -> bool {
    let (side, radius) = (point % 2, 0.3 + 2.0 * point as f32 / POINTS as f32);
    let (sine, cosine) = (PI * (radius + side as f32)).sin_cos();
    let mut inputs = vec![vec![radius * cosine, radius * sine, 1.0]];
    let dot = |row: &[f32], input: &[f32]| row.iter().zip(input).map(|(w, x)| w * x).sum::<f32>();
    for (at, layer) in weights[..SHAPES.len() - 1].iter().enumerate() {
        let rows = layer.chunks(inputs[at].len());
        inputs.push(
            rows.map(|row| dot(row, &inputs[at]).tanh())
                .chain([1.0])
                .collect(),
        );
    }
    let logit = dot(&weights[SHAPES.len() - 1], &inputs[SHAPES.len() - 1]);

    let mut errors = vec![(1.0 / (1.0 + (-logit).exp()) - side as f32) / POINTS as f32];
    for (at, input) in inputs.iter().enumerate().rev() {
        let mut earlier = vec![0.0; input.len()];
        for (index, gradient) in gradients[at].iter_mut().enumerate() {
            let (error, column) = (errors[index / input.len()], index % input.len());
            *gradient += error * input[column];
            earlier[column] += error * weights[at][index] * (1.0 - input[column].powi(2));
        }
        errors = earlier;
    }
    (logit > 0.0) == (side == 1)
}

#[test]
fn it_learns_and_a_stop_changes_no_bit() -> Result<(), Box<dyn Error>> {
    let (unbroken, stopped) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let (right, expected) = train(unbroken.path(), 300)?;
    assert_eq!(right, POINTS);
    assert!(train(stopped.path(), 10)?.0 < POINTS);
    let found = std::fs::read(train(stopped.path(), 300)?.1)?;
    assert_eq!(found, std::fs::read(expected)?);
    let file = safetensors::SafeTensors::deserialize(&found)?;
    assert_eq!(file.tensor("layer1")?.shape(), SHAPES[1]);
    Ok(())
}
