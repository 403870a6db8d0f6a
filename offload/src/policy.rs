//! Decides from the gradient norm whether a step is taken, and how far it is scaled.

use crate::config::LossScale;

/// Skips in a row, with no lower loss scale left to try, that stop the job.
const MAX_HOPELESS_SKIPS: u64 = 50;
/// What `torch.nn.utils.clip_grad_norm_` adds to the norm that it divides by.
const CLIP_EPSILON: f64 = 1e-6;

#[derive(Debug)]
pub(crate) struct Policy {
    max_norm: Option<f64>,
    scaler: Option<Scaler>,
    pub skips_in_a_row: u64,
    hopeless_skips: u64,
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

    /// Counts a step with this unscaled norm. Returns the factor that unscales and clips.
    pub fn accept(&mut self, norm: f64) -> f64 {
        let clip = self
            .max_norm
            .map_or(1.0, |max| (max / (norm + CLIP_EPSILON)).min(1.0));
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
