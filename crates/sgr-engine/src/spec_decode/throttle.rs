//! Suspends drafting while it costs more than it saves.
//!
//! Drafting needs the last token on the host, so an asynchronous device idles between two steps that may draft. With
//! drafting suspended, steps overlap instead.

/// The fraction of a step that drafts may lose without a suspension, so drafting continues through unconstrained text.
const TOLERATED_LOSS: f32 = 0.01;
/// The range of `net_saved_steps`.
const MIN_NET_SAVED_STEPS: f32 = -0.25;
const MAX_NET_SAVED_STEPS: f32 = 8.0;
const SUSPENSION_STEP_COUNT: u32 = 64;

#[derive(Default)]
pub(crate) struct DraftThrottle {
    /// The time that recent drafts have saved, in steps.
    net_saved_steps: f32,
    suspended_step_count: u32,
}

impl DraftThrottle {
    pub fn is_suspended(&self) -> bool {
        self.suspended_step_count > 0
    }

    pub fn is_about_to_resume(&self) -> bool {
        self.suspended_step_count == 1
    }

    /// `net_saving` is the time that the step's drafts saved minus their cost, as a fraction of the step.
    pub fn record_drafting_step(&mut self, net_saving: f32) {
        self.net_saved_steps = (self.net_saved_steps + net_saving + TOLERATED_LOSS).min(MAX_NET_SAVED_STEPS);
        if self.net_saved_steps < MIN_NET_SAVED_STEPS {
            *self = Self { net_saved_steps: 0.0, suspended_step_count: SUSPENSION_STEP_COUNT };
        }
    }

    pub fn record_step_without_drafts(&mut self) {
        self.suspended_step_count = self.suspended_step_count.saturating_sub(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fraction of 2,000 steps that may draft.
    fn measure_drafting_fraction(get_net_saving: fn(usize) -> f32) -> f32 {
        let mut throttle = DraftThrottle::default();
        let drafting_steps = (0..2000).filter(|&step| {
            let may_draft = !throttle.is_suspended();
            if may_draft {
                throttle.record_drafting_step(get_net_saving(step))
            } else {
                throttle.record_step_without_drafts()
            }
            may_draft
        });
        drafting_steps.count() as f32 / 2000.0
    }

    #[test]
    fn drafting_is_suspended_only_while_it_loses_time() {
        assert!(measure_drafting_fraction(|_| -0.2) < 0.04);
        // Ten steps of keys and punctuation offset the loss of 290 steps of prose.
        assert_eq!(measure_drafting_fraction(|step| if step % 300 < 10 { 2.0 } else { -0.03 }), 1.0);
        assert!((0.47..0.53).contains(&measure_drafting_fraction(|step| if step < 1000 {
            -0.2
        } else {
            0.5
        })));
    }
}
