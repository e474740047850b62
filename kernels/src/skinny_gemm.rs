//! Chooses the grid of `cuda/skinny_gemm.cu` for a layer and a device, and launches it.

use crate::{CHUNK, DevicePointer, DeviceProperties, Launch, WARP_SIZE, to_u32};

// These mirror the kernel's constants.
const STAGE_WIDTH: usize = 8 * CHUNK;
const WARP_FEATURES: usize = 32;
const MAX_WEIGHT_WARPS: usize = 11;
const MAX_STAGES: usize = 9;

/// With fewer, too few bytes are in flight while a stage is multiplied.
const MIN_STAGES: usize = 3;
/// A shorter split spends its time filling the ring.
const MIN_STEPS_PER_SPLIT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epilogue {
    /// A float32 matrix for each split of the input features, to be read as a [`crate::LinearOutput`].
    PartialSums,
    /// One float32 matrix.
    Float32,
    /// The weights are gates and then as many ups, and the output is their SwiGLU in bfloat16.
    SwiGlu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SkinnyGemmConfig {
    pub epilogue: Epilogue,
    pub split_count: usize,
    row_capacity: usize,
    weight_warp_count: usize,
    stage_count: usize,
}

impl SkinnyGemmConfig {
    /// There is a kernel for up to each of these row counts.
    pub const ROW_CAPACITIES: [usize; 3] = [16, 32, Self::MAX_ROWS];
    pub const MAX_ROWS: usize = 64;
    pub const MAX_SPLITS: usize = 8;

    /// The grid whose busiest multiprocessor moves the fewest bytes, or `None` if the kernel cannot run.
    /// `feature_count` is the width of the output.
    pub fn choose_config(
        device: DeviceProperties,
        row_capacity: usize,
        feature_count: usize,
        input_width: usize,
        epilogue: Epilogue,
    ) -> Option<Self> {
        // The kernel indexes the chunks of the weights with 32 bits.
        u32::try_from(2 * feature_count * input_width / CHUNK).ok()?;
        let step_count = input_width.div_ceil(STAGE_WIDTH);
        let candidates = (1..=MAX_WEIGHT_WARPS).filter_map(|weight_warp_count| {
            let mut config =
                Self { epilogue, split_count: 1, row_capacity, weight_warp_count, stage_count: 1 };
            let (stage_bytes, column_count) =
                (config.count_shared_bytes(), config.count_grid_columns(feature_count));
            config.stage_count = (device.max_shared_bytes / stage_bytes).min(MAX_STAGES);
            if epilogue == Epilogue::PartialSums {
                let max_split_count = (step_count / MIN_STEPS_PER_SPLIT).min(Self::MAX_SPLITS);
                config.split_count = (device.sm_count / column_count).min(max_split_count).max(1);
            }
            let wave_count = (column_count * config.split_count).div_ceil(device.sm_count);
            // A block writes its sums, and the next kernel reads them back.
            let output_bytes = 2 * row_capacity * weight_warp_count * WARP_FEATURES * size_of::<f32>();
            let cost = wave_count * (step_count.div_ceil(config.split_count) * stage_bytes + output_bytes);
            (config.stage_count >= MIN_STAGES).then_some((cost, config))
        });
        candidates.min_by_key(|&(cost, _)| cost).map(|(_, config)| config)
    }

    fn count_shared_bytes(self) -> usize {
        self.stage_count
            * (self.row_capacity + self.weight_warp_count * WARP_FEATURES)
            * STAGE_WIDTH
            * size_of::<u16>()
    }

    fn count_grid_columns(self, feature_count: usize) -> usize {
        let warp_features = if self.epilogue == Epilogue::SwiGlu { WARP_FEATURES / 2 } else { WARP_FEATURES };
        feature_count.div_ceil(warp_features * self.weight_warp_count)
    }
}

pub struct SkinnyGemm {
    pub output: DevicePointer,
    pub input: DevicePointer,
    /// Row-major, with a row for each output feature.
    pub weights: DevicePointer,
    pub row_count: usize,
    pub feature_count: usize,
    pub input_width: usize,
    /// Even, since features are stored in pairs.
    pub output_stride: usize,
    pub config: SkinnyGemmConfig,
}

impl SkinnyGemm {
    pub fn build_launch(self) -> Launch {
        let Self { output, input, weights, row_count, feature_count, input_width, output_stride, config } =
            self;
        assert!(row_count <= config.row_capacity && output_stride >= feature_count.next_multiple_of(2));
        let kernel = match config.row_capacity {
            16 => "skinny_gemm_16",
            32 => "skinny_gemm_32",
            64 => "skinny_gemm_64",
            row_capacity => panic!("no skinny GEMM has a row_capacity of {row_capacity}"),
        };
        let is_gated = usize::from(config.epilogue == Epilogue::SwiGlu);
        let counts =
            [row_count, feature_count, input_width / CHUNK, output_stride, config.stage_count, is_gated];
        let (grid, thread_count) = (
            [config.count_grid_columns(feature_count), config.split_count],
            (config.weight_warp_count + 1) * WARP_SIZE,
        );
        Launch {
            shared_bytes: to_u32(config.count_shared_bytes()),
            ..Launch::new(kernel, grid, thread_count, &[output, input, weights], &counts)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn config_for_7b_layers_fills_most_sms_within_shared_memory_limit() {
        let layers = [
            (4608, 3584, Epilogue::PartialSums),
            (3584, 3584, Epilogue::PartialSums),
            (18944, 3584, Epilogue::SwiGlu),
            (3584, 18944, Epilogue::PartialSums),
            (152_064, 3584, Epilogue::Float32),
        ];
        // H100, A100, RTX 4090 and L4.
        for (sm_count, shared_kib) in [(132, 227), (108, 163), (128, 99), (58, 99)] {
            let device = DeviceProperties {
                sm_count,
                max_shared_bytes: shared_kib << 10,
                supports_dependent_launch: false,
            };
            for row_capacity in SkinnyGemmConfig::ROW_CAPACITIES {
                for (feature_count, input_width, epilogue) in layers {
                    let config = SkinnyGemmConfig::choose_config(
                        device,
                        row_capacity,
                        feature_count,
                        input_width,
                        epilogue,
                    )
                    .unwrap();
                    let block_count = config.count_grid_columns(feature_count) * config.split_count;
                    println!("{sm_count} {feature_count} {input_width} {config:?} {block_count}");
                    assert!(config.count_shared_bytes() <= device.max_shared_bytes);
                    assert!(
                        4 * block_count >= 3 * block_count.next_multiple_of(sm_count),
                        "{config:?} on {device:?}"
                    );
                }
            }
        }
    }
}
