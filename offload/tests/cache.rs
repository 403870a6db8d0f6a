//! The schedule of the cache, with the engine's fetches, on a card whose driver never refuses memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use offramp::binding::{Gauge, Move, Schedule, Share, Visit};
use offramp::gpu::{Cuda, Device, DeviceBuffer};
use offramp::{Dtype, Engine, Milestone, Parameter, Settings};
use offramp_gpu_double::Double;

const LAYERS: usize = 32;
const LAYER_BYTES: usize = 4096;
const CARD_BYTES: usize = 24 * LAYER_BYTES;

struct Job<'a> {
    double: &'a Double,
    cuda: Cuda,
    engine: Engine,
    schedule: Schedule,
    slots: HashMap<usize, DeviceBuffer>,
    /// As a caching allocator keeps it: the largest so far, until it is trimmed.
    activations: Option<DeviceBuffer>,
    fetches: usize,
}

impl<'a> Job<'a> {
    fn new(double: &'a Double) -> Self {
        double.resize(CARD_BYTES);
        double.spill(true);
        let cuda = Cuda::open(0, 256 << 10).unwrap();
        let parameters = vec![Parameter::new("", LAYER_BYTES / 2, Dtype::Bf16); LAYERS];
        let engine = Engine::new(parameters, &Settings::default(), Arc::new(cuda.clone())).unwrap();
        let mut schedule = Schedule::default();
        let share = Share {
            bound_bytes: CARD_BYTES,
            floor_bytes: CARD_BYTES / 8,
            ahead_bytes: 2 * LAYER_BYTES,
        };
        schedule.set_share(0, share);
        for layer in 0..LAYERS {
            let weights = [layer as u8; LAYER_BYTES];
            engine.write_weights(layer, &weights).unwrap();
            schedule.add(0, LAYER_BYTES, 0);
        }
        Self {
            double,
            cuda,
            engine,
            schedule,
            slots: HashMap::new(),
            activations: None,
            fetches: 0,
        }
    }

    /// Of a batch whose activations take so many layers' bytes. Returns how many it fetched.
    fn pass(&mut self, batch: usize, trains: bool) -> usize {
        let (before, stream) = (self.fetches, self.double.stream(0));
        let forward = (0..LAYERS).map(|layer| (layer, false));
        let backward = (0..LAYERS).rev().map(|layer| (layer, true));
        let mut reads = Vec::new();
        for (layer, is_backward) in forward.chain(backward.filter(|_| trains)) {
            let used_bytes = self.double.device_bytes(0);
            let visit = Visit {
                is_backward,
                has_gradients: trains,
                input_elements: batch,
                gauge: Some(Gauge {
                    capacity_bytes: CARD_BYTES,
                    reserved_bytes: used_bytes,
                    allocated_bytes: self.slots.len() * LAYER_BYTES,
                }),
            };
            for one in self.schedule.enter(&[layer], visit) {
                let ready = self.cuda.record(stream.handle()).unwrap();
                match one {
                    Move::Evict(layer) => {
                        ready.wait().unwrap();
                        self.wait(layer);
                        self.slots.remove(&layer);
                    }
                    Move::Trim => self.activations = None,
                    Move::Fetch { block, from, .. } => {
                        let old = from.inspect(|&from| self.wait(from));
                        let slot = old.and_then(|from| self.slots.remove(&from));
                        let slot = slot.unwrap_or_else(|| self.cuda.allocate(LAYER_BYTES).unwrap());
                        self.engine
                            .fetch(block, &slot.clone().after(ready))
                            .unwrap();
                        self.slots.insert(block, slot);
                        self.fetches += 1;
                    }
                }
            }
            if (self
                .activations
                .take_if(|old| old.len_bytes() < batch * LAYER_BYTES))
            .is_some()
                || self.activations.is_none()
            {
                self.activations = Some(self.cuda.allocate(batch * LAYER_BYTES).unwrap());
            }
            self.wait(layer);
            reads.push((layer, stream.read(&self.slots[&layer])));
            assert!(self.schedule.leave(&[layer]).is_empty());
        }
        for (layer, read) in reads {
            assert!(read.wait() == [layer as u8; LAYER_BYTES]);
        }
        self.fetches - before
    }

    fn wait(&self, layer: usize) {
        (self
            .engine
            .wait_for(Milestone::Fetched(layer), Duration::MAX))
        .unwrap();
    }
}

#[test]
fn cuda_slots_take_what_passes_leave_and_give_way_to_each_larger_batch() {
    for seed in 0..3 {
        let double = Double::load(seed);
        let mut job = Job::new(&double);
        for batch in [2, 3, 8, 14] {
            for _ in 0..3 {
                job.pass(batch, true);
                assert!(double.free_bytes(0) >= CARD_BYTES / 16);
            }
            assert!(
                job.slots.len() + batch >= 20,
                "{} for {batch}",
                job.slots.len()
            );
        }
        let generated: Vec<_> = (0..7).map(|_| job.pass(1, false)).collect();
        assert!(generated[6] <= LAYERS - 17, "{generated:?}");
        job.pass(14, true);
        assert_eq!(double.spilled_bytes(), 0);
        drop(job);
        double.assert_clean();
    }
}
