//! Estimates the time that a row adds to a step, and the time that an accepted draft saves.
//!
//! A pass takes the longer of reading the weights and multiplying its rows, with a soft knee between the two.
//! Both times are fitted to the steps as they run, so the same rule suits two cores and a GPU.

/// The sharpness of the knee. It roughly fits passes of 1 to 600 rows on two cores.
const KNEE: i32 = 3;
/// Before any measurement, the rows whose GEMMs take as long as the weights.
const CPU_KNEE_ROWS: f32 = 8.0;
const ACCELERATOR_KNEE_ROWS: f32 = 200.0;
const FIT_RATE: f32 = 0.15;
/// A step is sometimes delayed by other work, but never sped up.
const MAX_LOG_DELAY: f32 = 0.3;
const AVERAGE_RATE: f32 = 0.02;

pub(crate) struct StepCostModel {
    weights_s: f32,
    row_s: f32,
    is_measured: bool,
    /// Recent averages, for one sequence in one step.
    rows_per_sequence: f32,
    tokens_per_sequence: f32,
}

impl StepCostModel {
    pub fn new(is_accelerator: bool) -> Self {
        Self {
            weights_s: if is_accelerator { ACCELERATOR_KNEE_ROWS } else { CPU_KNEE_ROWS },
            row_s: 1.0,
            is_measured: false,
            rows_per_sequence: 1.0,
            tokens_per_sequence: 1.0,
        }
    }

    pub fn estimate_step_seconds(&self, row_count: f32) -> f32 {
        self.weights_s * (1.0 + (row_count * self.row_s / self.weights_s).powi(KNEE)).powf(1.0 / KNEE as f32)
    }

    pub fn record_step_time(&mut self, row_count: usize, seconds: f32) {
        let expected = self.estimate_step_seconds(row_count as f32);
        let error = (seconds.max(1e-9) / expected).ln();
        let (weights_step, row_step) = if std::mem::replace(&mut self.is_measured, true) {
            let (step, weights_share) =
                (FIT_RATE * error.min(MAX_LOG_DELAY), (self.weights_s / expected).powi(KNEE));
            (step * weights_share, step * (1.0 - weights_share))
        } else {
            (error, error)
        };
        self.weights_s *= weights_step.exp();
        self.row_s *= row_step.exp();
        // Neither is ever so far below the other that no step could correct it.
        self.weights_s = self.weights_s.max(self.row_s);
        self.row_s = self.row_s.max(self.weights_s / 1024.0);
    }

    pub fn record_acceptance(&mut self, sequence_count: usize, row_count: usize, token_count: usize) {
        for (average, count) in
            [(&mut self.rows_per_sequence, row_count), (&mut self.tokens_per_sequence, token_count)]
        {
            *average += AVERAGE_RATE * ((count as f32 / sequence_count as f32).max(1.0) - *average);
        }
    }

    /// The break-even acceptance probability of a draft, in a step that has `row_count` rows already and samples for `sequence_count`.
    pub fn compute_break_even_probability(&self, sequence_count: usize, row_count: usize) -> f32 {
        let token_s = self.estimate_step_seconds(sequence_count as f32 * self.rows_per_sequence)
            / (sequence_count as f32 * self.tokens_per_sequence);
        // Even below the knee a row has a mask, attention and sampling of its own.
        let row_s = (self.estimate_step_seconds(row_count as f32 + 1.0)
            - self.estimate_step_seconds(row_count as f32))
        .max(self.row_s / 4.0);
        row_s / token_s
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit_cost_model(weights_s: f32, row_s: f32) -> StepCostModel {
        let (mut cost, mut random) = (StepCostModel::new(false), fastrand::Rng::with_seed(1));
        for step in 0..1000 {
            let row_count = if step % 20 == 0 { random.usize(100..2000) } else { random.usize(1..8) };
            let delay = if step % 37 == 5 { 20.0 } else { 1.0 };
            cost.record_step_time(row_count, weights_s.max(row_s * row_count as f32) * delay);
        }
        cost
    }

    #[test]
    fn break_even_probability_is_low_until_the_device_is_compute_bound() {
        let (cpu, gpu) = (fit_cost_model(0.03, 0.003), fit_cost_model(0.005, 0.000_025));
        assert!(
            cpu.compute_break_even_probability(1, 1) < 0.05
                && cpu.compute_break_even_probability(32, 32) > 0.9
        );
        assert!(
            gpu.compute_break_even_probability(32, 64) < 0.1
                && gpu.compute_break_even_probability(512, 512) > 0.9
        );
    }
}
