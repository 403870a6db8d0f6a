//! The engine over storage that misbehaves.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use offramp_gpu::{Event, Host};
use parking_lot::Mutex;

use super::core::Swap;
use crate::disk::{Storage, SwapFile};
use crate::plan::SECTOR_BYTES;
use crate::{
    Dtype, Engine, Error, Field, Floats, Group, Parameter, Plan, Result, Settings, SwapFolder,
};

const ELEMENTS: usize = 200_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// Delays, short transfers and `EINTR` on every call: all harmless.
    Jitter,
    Refuse,
    Panic,
    FlipBit,
    LoseWrite,
}

struct Drive {
    bytes: Mutex<Vec<u8>>,
    random: Mutex<fastrand::Rng>,
    fault: Fault,
    writes_until_fault: usize,
    writes: AtomicUsize,
    reads: Arc<AtomicUsize>,
}

impl Drive {
    /// How much of a transfer goes through.
    fn admit(&self, len_bytes: usize) -> io::Result<usize> {
        if self.fault != Fault::Jitter {
            return Ok(len_bytes);
        }
        let draw = self.random.lock().usize(..);
        std::thread::sleep(Duration::from_micros(draw as u64 % 300));
        match draw % 4 {
            0 => Err(io::ErrorKind::Interrupted.into()),
            1 => Ok(len_bytes.min(SECTOR_BYTES + draw % len_bytes)),
            _ => Ok(len_bytes),
        }
    }
}

impl Storage for Drive {
    fn read(&self, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        let len = self.admit(buffer.len())?;
        buffer[..len].copy_from_slice(&self.bytes.lock()[offset_bytes as usize..][..len]);
        self.reads.fetch_add(1, Relaxed);
        Ok(len)
    }

    fn write(&self, buffer: &[u8], offset_bytes: u64) -> io::Result<usize> {
        let len = self.admit(buffer.len())?;
        let strikes = self.writes.fetch_add(1, Relaxed) == self.writes_until_fault;
        let stored = &mut self.bytes.lock()[offset_bytes as usize..][..len];
        match self.fault {
            Fault::Refuse if strikes => return Err(io::ErrorKind::StorageFull.into()),
            Fault::Panic if strikes => panic!("the drive is on fire"),
            Fault::LoseWrite if strikes => return Ok(len),
            _ => stored.copy_from_slice(&buffer[..len]),
        }
        stored[len / 2] ^= u8::from(strikes && self.fault == Fault::FlipBit);
        Ok(len)
    }
}

/// An engine of 13 pages behind a ring of 2, and its drive's count of reads.
fn engine_on(fault: Fault, seed: usize) -> (Engine, Arc<AtomicUsize>) {
    let settings = Settings {
        swap_folder: Some(SwapFolder::new("drive")),
        host_memory_bytes: Some(1_200_000),
        ..Settings::default()
    };
    let plan = Plan::new(vec![parameter()], &settings, 0).unwrap();
    assert_eq!(
        (
            plan.pages.len(),
            plan.state.resident_pages,
            plan.state.ring_slots
        ),
        (13, 0, 2)
    );
    let reads = Arc::new(AtomicUsize::new(0));
    let drive = Drive {
        bytes: Mutex::new(vec![0; plan.disk_bytes() as usize]),
        random: Mutex::new(fastrand::Rng::with_seed(seed as u64)),
        fault,
        writes_until_fault: seed,
        writes: AtomicUsize::new(0),
        reads: reads.clone(),
    };
    let file = Arc::new(SwapFile::over(Box::new(drive), "drive".into()));
    let swap = Swap {
        state_and_gradients: Some(file),
        weights: None,
    };
    (
        Engine::over(plan, &settings, Arc::new(Host), swap).unwrap(),
        reads,
    )
}

fn parameter() -> Parameter {
    Parameter::new("weight", ELEMENTS, Dtype::Bf16)
}

fn add_gradient(engine: &Engine, step: usize) -> Result<()> {
    let gradient: Vec<f32> = (0..ELEMENTS)
        .map(|at| ((at * 7 + step * 3) % 11) as f32 - 5.0)
        .collect();
    engine.add_gradient(0, Floats::F32(&gradient))
}

fn train(engine: &Engine) -> Result<Vec<f32>> {
    for step in 0..4 {
        add_gradient(engine, step)?;
        engine.step(&[Group::adamw(0.01)], Event::done())?;
    }
    let mut masters = vec![0.0; ELEMENTS];
    engine
        .read(0, Field::Master, 0, &mut masters)
        .map(|()| masters)
}

#[test]
fn delays_and_short_transfers_change_no_bit() {
    let in_ram = Engine::new(vec![parameter()], &Settings::default(), Arc::new(Host)).unwrap();
    let expected = train(&in_ram).unwrap();
    for seed in 0..8 {
        assert!(
            train(&engine_on(Fault::Jitter, seed).0).unwrap() == expected,
            "seed {seed}"
        );
    }
}

#[test]
fn a_failure_names_its_cause_and_latches() {
    let faults = [
        (Fault::Refuse, "cannot write"),
        (Fault::Panic, "on fire"),
        (Fault::FlipBit, "checksum"),
        (Fault::LoseWrite, "checksum"),
    ];
    for (fault, cause) in faults {
        // In the first and second pass: the lost write leaves zeros, or a stale but whole page.
        for write in [3, 18] {
            let (engine, _) = engine_on(fault, write);
            let first = train(&engine).map(drop).unwrap_err().to_string();
            assert!(first.contains(cause), "{fault:?} at write {write}: {first}");
            let later = [
                engine.synchronize(),
                engine.norm().map(drop),
                engine.clear_gradient(0),
            ];
            assert!(
                later
                    .into_iter()
                    .all(|result| result.unwrap_err().to_string() == first)
            );
        }
    }
}

#[test]
fn the_first_gradient_starts_the_reads() {
    let (engine, reads) = engine_on(Fault::Refuse, usize::MAX);
    add_gradient(&engine, 0).unwrap();
    engine.step(&[Group::adamw(0.01)], Event::done()).unwrap();
    engine.synchronize().unwrap();
    assert_eq!(reads.load(Relaxed), 0, "fresh pages need no reads");
    add_gradient(&engine, 1).unwrap();
    drop(engine);
    assert!(reads.load(Relaxed) > 0);
}

#[test]
fn bad_arguments_do_not_latch() {
    let (engine, _) = engine_on(Fault::Jitter, 0);
    let refusals = [
        engine.add_gradient(0, Floats::F32(&[1.0])),
        engine.clear_gradient(1),
        engine.read(0, Field::ExpAvg, ELEMENTS, &mut [0.0]),
        engine.step(&[], Event::done()).map(drop),
        engine
            .step(&[Group::adamw(f64::NAN)], Event::done())
            .map(drop),
    ];
    assert!(
        refusals
            .iter()
            .all(|result| matches!(result, Err(Error::Invalid(_))))
    );
    train(&engine).unwrap();
}
