//! Decides from the gradient norm whether a step is taken, and how far it is scaled.

use serde::{Deserialize, Serialize};

/// Skips in a row, with no lower loss scale left to try, that stop the job.
const MAX_HOPELESS_SKIPS: u64 = 50;
/// What `torch.nn.utils.clip_grad_norm_` adds to the norm that it divides by.
const CLIP_EPSILON: f64 = 1e-6;

/// How the loss is scaled under fp16.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    /// The first scale, and the only one unless `dynamic` is set.
    pub initial: f64,
    /// Whether the scale adapts to overflows. The fields below apply only then.
    pub dynamic: bool,
    /// Steps without an overflow after which the scale doubles.
    pub window: u64,
    /// Overflows that it takes to halve the scale.
    pub hysteresis: u64,
    /// Whether every clean step restores the hysteresis.
    pub consecutive_hysteresis: bool,
    /// The lowest scale.
    pub minimum: f64,
}

#[derive(Debug)]
pub(crate) struct Policy {
    max_norm: Option<f64>,
    scaler: Option<Scaler>,
    pub skips_in_a_row: u64,
    hopeless_skips: u64,
}

/// What a checkpoint keeps of a policy. The rest comes from the config.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct PolicyState {
    pub loss_scale: f64,
    /// The overflows still tolerated and the clean steps so far, if the scale is dynamic.
    dynamic_scale: Option<(u64, u64)>,
    skips_in_a_row: u64,
    hopeless_skips: u64,
}

impl PolicyState {
    pub fn check(&self) -> Result<(), String> {
        let clean_steps = self.dynamic_scale.map_or(0, |(_, steps)| steps);
        let largest = clean_steps
            .max(self.skips_in_a_row)
            .max(self.hopeless_skips);
        match self.loss_scale > 0.0 && self.loss_scale.is_finite() && largest >> 62 == 0 {
            true => Ok(()),
            false => Err("its loss scale is out of range".to_owned()),
        }
    }
}

impl Policy {
    pub fn new(max_norm: Option<f64>, loss_scale: Option<&LossScale>) -> Self {
        let scaler = loss_scale.map(|config| Scaler {
            scale: config.initial,
            tolerance: config.hysteresis,
            clean_steps: 0,
            config: *config,
        });
        Self {
            max_norm,
            scaler,
            skips_in_a_row: 0,
            hopeless_skips: 0,
        }
    }

    pub fn loss_scale(&self) -> f64 {
        self.scaler.as_ref().map_or(1.0, |scaler| scaler.scale)
    }

    pub fn state(&self) -> PolicyState {
        let dynamic = self.scaler.as_ref().filter(|scaler| scaler.config.dynamic);
        PolicyState {
            loss_scale: self.loss_scale(),
            dynamic_scale: dynamic.map(|scaler| (scaler.tolerance, scaler.clean_steps)),
            skips_in_a_row: self.skips_in_a_row,
            hopeless_skips: self.hopeless_skips,
        }
    }

    pub fn restore(&mut self, state: &PolicyState) {
        (self.skips_in_a_row, self.hopeless_skips) = (state.skips_in_a_row, state.hopeless_skips);
        if let Some((scaler, counts)) = self.dynamic_scaler().zip(state.dynamic_scale) {
            (scaler.scale, (scaler.tolerance, scaler.clean_steps)) = (state.loss_scale, counts);
        }
    }

    /// The factor that clips gradients of this unscaled norm.
    pub fn clip(&self, norm: f64) -> f64 {
        self.max_norm
            .map_or(1.0, |max| (max / (norm + CLIP_EPSILON)).min(1.0))
    }

    /// Counts a step. Returns the factor that unscales, and clips by `clip`.
    pub fn accept(&mut self, clip: f64) -> f64 {
        let factor = clip / self.loss_scale();
        (self.skips_in_a_row, self.hopeless_skips) = (0, 0);
        if let Some(scaler) = self.dynamic_scaler() {
            scaler.on_clean_step();
        }
        factor
    }

    /// Counts a skipped step. Returns whether training may go on.
    pub fn skip(&mut self) -> bool {
        self.skips_in_a_row += 1;
        if !self.dynamic_scaler().is_some_and(Scaler::on_overflow) {
            self.hopeless_skips += 1;
        }
        self.hopeless_skips < MAX_HOPELESS_SKIPS
    }

    fn dynamic_scaler(&mut self) -> Option<&mut Scaler> {
        self.scaler.as_mut().filter(|scaler| scaler.config.dynamic)
    }
}

/// The fp16 loss scale. It moves on the same steps as DeepSpeed's.
#[derive(Debug)]
struct Scaler {
    config: LossScale,
    scale: f64,
    /// Overflows left until one halves the scale.
    tolerance: u64,
    clean_steps: u64,
}

impl Scaler {
    fn on_clean_step(&mut self) {
        let grows = self.clean_steps > 0 && self.clean_steps.is_multiple_of(self.config.window);
        if grows || self.config.consecutive_hysteresis {
            self.tolerance = self.config.hysteresis;
        }
        // Zero gradients never overflow, and must not carry the scale past what fp32 holds.
        if grows && self.scale * 2.0 <= f64::from(f32::MAX) {
            self.scale *= 2.0;
        }
        self.clean_steps += 1;
    }

    /// Returns whether there was still room to lower the scale.
    fn on_overflow(&mut self) -> bool {
        let has_room = self.scale > self.config.minimum;
        self.clean_steps = 0;
        if self.tolerance > 1 {
            self.tolerance -= 1;
        } else if has_room {
            self.scale = (self.scale / 2.0).max(self.config.minimum);
        }
        has_room
    }
}
