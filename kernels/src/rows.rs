//! Launches the kernels that process each row independently.

use crate::{AttentionShape, CHUNK, DevicePointer, Launch, MAX_THREADS, WARP_SIZE};

/// A linear layer's output before the end of its epilogue, which the kernel that reads it applies.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinearOutput {
    pub values: DevicePointer,
    /// Float32. May be null.
    pub bias: DevicePointer,
    /// How many float32 matrices of partial sums `values` has. Zero means one bfloat16 matrix.
    pub split_count: usize,
}

/// Gathers the rows of `table` that `tokens` lists, as float32.
pub struct Embed {
    pub output: DevicePointer,
    pub table: DevicePointer,
    pub tokens: DevicePointer,
    pub sampled_token_ids: DevicePointer,
    pub row_count: usize,
    pub width: usize,
}

impl Embed {
    /// Marks an entry of `tokens` as an index into `sampled_token_ids`.
    pub const SAMPLED_TOKEN_FLAG: u32 = 1 << 31;

    pub fn build_launch(self) -> Launch {
        let chunk_count = self.width / CHUNK;
        let pointers = [self.output, self.table, self.tokens, self.sampled_token_ids];
        Launch::new_row_launch("embed_tokens", self.row_count, chunk_count, &pointers, &[chunk_count])
    }
}

/// Copies the rows that `indices` lists.
pub struct SelectRows {
    pub output: DevicePointer,
    pub input: DevicePointer,
    pub indices: DevicePointer,
    pub row_count: usize,
    pub row_bytes: usize,
}

impl SelectRows {
    pub fn build_launch(self) -> Launch {
        let (chunk_count, pointers) = (self.row_bytes / 16, [self.output, self.input, self.indices]);
        Launch::new_row_launch("select_rows", self.row_count, chunk_count, &pointers, &[chunk_count])
    }
}

pub struct AddRmsNorm {
    pub output: DevicePointer,
    /// Float32.
    pub residual: DevicePointer,
    pub update: Option<LinearOutput>,
    /// Float32.
    pub weight: DevicePointer,
    pub row_count: usize,
    pub width: usize,
    pub epsilon: f32,
}

impl AddRmsNorm {
    pub const MAX_WIDTH: usize = MAX_THREADS * CHUNK;

    pub fn build_launch(self) -> Launch {
        let (chunk_count, update) = (self.width / CHUNK, self.update.unwrap_or_default());
        let pointers = [self.output, self.residual, self.weight, update.values, update.bias];
        let (thread_count, counts) =
            (chunk_count.next_multiple_of(WARP_SIZE), [update.split_count, chunk_count]);
        Launch::new("add_rms_norm", [self.row_count, 1], thread_count, &pointers, &counts)
            .with_f32_argument(self.epsilon)
    }
}

pub struct SwiGlu {
    pub output: DevicePointer,
    /// Twice as wide as the output.
    pub gate_up: DevicePointer,
    pub row_count: usize,
    pub width: usize,
}

impl SwiGlu {
    pub fn build_launch(self) -> Launch {
        let (chunk_count, pointers) = (self.width / CHUNK, [self.output, self.gate_up]);
        Launch::new_row_launch("swiglu", self.row_count, chunk_count, &pointers, &[chunk_count])
    }
}

pub struct RopeAndStore {
    pub queries: DevicePointer,
    /// Slots by KV heads by head size, like `values`.
    pub keys: DevicePointer,
    pub values: DevicePointer,
    pub qkv: LinearOutput,
    /// Float32: for each position, half a head of cosines and then of sines.
    pub cos_sin_cache: DevicePointer,
    pub positions: DevicePointer,
    /// Nothing is written for a row whose slot is [`crate::NONE`].
    pub slots: DevicePointer,
    pub row_count: usize,
    pub shape: AttentionShape,
}

impl RopeAndStore {
    pub fn build_launch(self) -> Launch {
        let Self { queries, keys, values, qkv, cos_sin_cache, positions, slots, row_count, shape } = self;
        let AttentionShape { kv_head_count, group_size, head_size } = shape;
        let pointers = [queries, keys, values, cos_sin_cache, positions, slots, qkv.values, qkv.bias];
        let counts = [qkv.split_count, group_size * kv_head_count, kv_head_count, head_size / CHUNK];
        let thread_count = (group_size + 2) * kv_head_count * head_size / CHUNK;
        Launch::new_row_launch("rope_and_store", row_count, thread_count, &pointers, &counts)
    }
}
