//! The cosines and sines of the rotary position embedding.

use crate::ModelConfig;

pub(crate) struct Rope {
    frequencies: Vec<f32>,
}

impl Rope {
    pub fn new(config: &ModelConfig) -> Self {
        // Rounded to f32 at each step as transformers does, since late positions magnify any difference.
        let dim = config.heads.head_dim;
        let compute_frequency = |index| config.rope_theta.powf(index as f32 / dim as f32).recip();
        Self { frequencies: (0..dim).step_by(2).map(compute_frequency).collect() }
    }

    /// For each position, half a head of cosines and then of sines.
    pub fn build_cos_sin_cache(&self, positions: impl ExactSizeIterator<Item = u32>) -> Vec<f32> {
        let half = self.frequencies.len();
        let mut cos_sin = vec![0.0; positions.len() * 2 * half];
        for (row, position) in cos_sin.chunks_exact_mut(2 * half).zip(positions) {
            for (index, frequency) in self.frequencies.iter().enumerate() {
                (row[half + index], row[index]) = (position as f32 * frequency).sin_cos();
            }
        }
        cos_sin
    }
}
