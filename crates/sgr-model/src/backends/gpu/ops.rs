//! Records each of the model's operations as kernel launches and cuBLAS calls.
//!
//! # Safety of the commands
//! An output comes from `Workspace::allocate_activations`, which checks its size, and an input's format is
//! checked when its address is taken. The shapes are the configuration's, and the batch builder has checked
//! each token, position and page. The runner frees pages only after [`Ops::release_kv_cache`], and weights
//! only after it drops the [`GpuOps`].

use std::ops::Range;
use std::time::Duration;

use candle_core::{Error, Result};
use half::bf16;
use sgr_executor::{SamplingMetadata, TokenId};
use sgr_kernels::{
    AddRmsNorm, Attention, AttentionTables, DevicePointer, Embed, Epilogue, NONE, PAGE_SIZE, RopeAndStore,
    Sample, SelectRows, SkinnyGemmConfig, SplitKvMerge, SwiGlu, Tile, TileRow,
};

use super::linear::{LinearCall, LinearLayer, upload_floats};
use super::runtime::Buffer;
use super::support::get_attention_shape;
use super::workspace::{Activations, Format, pad_to_graph_size};
use super::{FastPath, GpuOps, LoadResult};
use crate::checkpoint::host_tensor::HostTensor;
use crate::model::input_batch::{InputBatch, QuerySpan};
use crate::model::ops::{Fence, Ops, RowResult};

pub(crate) struct LayerKvCache {
    pub(super) keys: Buffer,
    pub(super) values: Buffer,
}

pub(crate) struct SlotMapping {
    positions: DevicePointer,
    slots: DevicePointer,
}

pub(crate) struct AttentionMetadata {
    tiles: DevicePointer,
    tile_count: usize,
    tile_rows: DevicePointer,
    merges: Option<DevicePointer>,
    page_table: DevicePointer,
}

impl GpuOps {
    fn choose_skinny_gemm(
        &self,
        layer: &LinearLayer,
        row_count: usize,
        epilogue: Epilogue,
    ) -> Option<SkinnyGemmConfig> {
        let row_capacity =
            SkinnyGemmConfig::ROW_CAPACITIES.into_iter().find(|&capacity| row_count <= capacity)?;
        self.fast_paths.contains(&FastPath::SkinnyGemm { row_capacity }).then_some(())?;
        SkinnyGemmConfig::choose_config(
            self.device,
            row_capacity,
            layer.count_features(epilogue),
            layer.input_width,
            epilogue,
        )
    }

    /// Records a GEMM whose output has rows of `width`, in `format`.
    fn push_linear(
        &mut self,
        input: &Activations,
        layer: &LinearLayer,
        skinny_config: Option<SkinnyGemmConfig>,
        width: usize,
        format: Format,
    ) -> Activations {
        assert_eq!(input.width, layer.input_width);
        let output = self.workspace.allocate_activations(input.row_count, width, format);
        let call = LinearCall {
            input: input.get_address(Format::Bf16),
            output: output.get_address(format),
            row_count: input.row_count,
            output_stride: width,
            skinny_config,
            is_output_f32: false,
        };
        // SAFETY: see the top of this file.
        unsafe { layer.push_gemm(&mut self.queue, call) };
        output
    }

    /// Records the LM head for as many rows from `first_row` on as the sampler has logits for.
    fn push_lm_head(&mut self, hidden: &Activations, lm_head: &LinearLayer, first_row: usize) {
        let row_count = (hidden.row_count - first_row).min(self.sampler.max_row_count);
        let call = LinearCall {
            input: hidden.get_address(Format::Bf16)
                + (first_row * hidden.width * size_of::<bf16>()) as DevicePointer,
            output: self.sampler.logits.address,
            row_count,
            output_stride: Sample::get_logit_stride(lm_head.output_width),
            skinny_config: self.choose_skinny_gemm(lm_head, row_count, Epilogue::Float32),
            is_output_f32: true,
        };
        assert!(row_count * call.output_stride * size_of::<f32>() <= self.sampler.logits.bytes);
        // SAFETY: the logits fit, and the input is rows of `hidden`.
        unsafe { lm_head.push_gemm(&mut self.queue, call) };
    }
}

impl Ops for GpuOps {
    type Activations = Activations;
    type LinearLayer = LinearLayer;
    type NormWeight = Buffer;
    type LayerKvCache = LayerKvCache;
    type SlotMapping<'a> = SlotMapping;
    type AttentionMetadata<'a> = AttentionMetadata;
    type Error = Error;

    const IS_ASYNCHRONOUS: bool = true;

    fn load_linear(&mut self, parts: &[HostTensor], bias: Option<Vec<f32>>) -> LoadResult<LinearLayer> {
        Ok(LinearLayer::from_host_tensors(&mut self.queue, parts, bias)?)
    }

    fn load_gate_up(&mut self, gate_up: &[HostTensor; 2]) -> LoadResult<LinearLayer> {
        self.load_linear(gate_up, None)
    }

    fn load_norm_weight(&mut self, values: Vec<f32>) -> LoadResult<Buffer> {
        Ok(upload_floats(&mut self.queue, &values)?)
    }

    fn get_kv_page_bytes(&self) -> usize {
        2 * PAGE_SIZE * self.heads.get_kv_width() * size_of::<bf16>()
    }

    fn allocate_kv_cache(&mut self, page_count: usize) -> LoadResult<LayerKvCache> {
        let bytes = page_count * self.get_kv_page_bytes() / 2;
        Ok(LayerKvCache {
            keys: self.queue.runtime.allocate_buffer(bytes)?,
            values: self.queue.runtime.allocate_buffer(bytes)?,
        })
    }

    fn release_kv_cache(&mut self) -> LoadResult<()> {
        Ok(self.queue.clear_graphs()?)
    }

    fn list_graph_row_counts(&self) -> Vec<usize> {
        let is_listed = |&row_count: &usize| {
            row_count == self.max_graph_rows || pad_to_graph_size(row_count) == row_count
        };
        (1..=self.max_graph_rows).rev().filter(is_listed).collect()
    }

    fn begin_pass(&mut self, input_batch: &InputBatch<'_>) -> Result<SlotMapping> {
        self.queue.begin_step();
        (self.pass_start, self.pass_command_count) = (None, 0);
        self.begin_segment(false, input_batch.tokens.len());
        let slots = Vec::from_iter(input_batch.slots.iter().map(|&slot| slot as u32));
        Ok(SlotMapping {
            positions: self.push_row_table(&input_batch.positions, 0)?.0,
            slots: self.push_row_table(&slots, NONE)?.0,
        })
    }

    fn build_attention_metadata(&mut self, spans: &[QuerySpan<'_>]) -> Result<AttentionMetadata> {
        let spans = Vec::from_iter(spans.iter().map(|span| sgr_kernels::QuerySpan {
            first_position: span.first_position,
            row_count: span.row_count,
            cached_key_count: span.cached_key_count,
            pages: span.pages,
        }));
        let AttentionTables { tiles, tile_rows, merges } = self.tile_planner.plan_tiles(&spans);
        let (tile_count, tile_row_count, merge_count) = match self.segment.graph_row_count {
            Some(row_count) => {
                let table_sizes = self.tile_planner.get_max_sizes(row_count);
                (table_sizes.tile_count, table_sizes.tile_row_count, row_count)
            }
            None => (tiles.len(), tile_rows.len(), merges.len()),
        };
        let tables = self.get_tables();
        let metadata = AttentionMetadata {
            tiles: tables.push_padded_table(&tiles, tile_count, Tile::default())?,
            tile_count,
            tile_rows: tables.push_padded_table(&tile_rows, tile_row_count, TileRow::default())?,
            merges: (merge_count > 0)
                .then(|| tables.push_padded_table(&merges, merge_count, SplitKvMerge::default()))
                .transpose()?,
            // Last, since its length alone differs between the passes of a graph.
            page_table: tables.push_table::<u32>(&[])?,
        };
        spans.iter().try_for_each(|span| tables.extend_table(span.pages))?;
        Ok(metadata)
    }

    fn embed_tokens(&mut self, table: &LinearLayer, tokens: &[TokenId]) -> Result<Activations> {
        let ((tokens, row_count), width) = (self.push_row_table(tokens, 0)?, table.input_width);
        let output = self.workspace.allocate_activations(row_count, width, Format::F32);
        let embed = Embed {
            output: output.get_address(Format::F32),
            table: table.weights.address,
            tokens,
            sampled_token_ids: self.sampler.sampled_token_ids.address,
            row_count,
            width,
        };
        // SAFETY: see the top of this file. The sampler writes only tokens of the vocabulary.
        unsafe { self.queue.push_launch(embed.build_launch()) };
        Ok(output)
    }

    fn gather_rows(&mut self, input: Activations, rows: &[u32]) -> Result<Activations> {
        if !self.segment.is_tail {
            self.submit_segment()?;
            self.begin_segment(true, rows.len());
        }
        let (indices, row_count) = self.push_row_table(rows, 0)?;
        let format = if input.format == Format::F32 { Format::F32 } else { Format::Bf16 };
        let output = self.workspace.allocate_activations(row_count, input.width, format);
        let select = SelectRows {
            output: output.get_address(format),
            input: input.get_address(format),
            indices,
            row_count,
            row_bytes: input.width * format.count_value_bytes(),
        };
        // SAFETY: see the top of this file.
        unsafe { self.queue.push_launch(select.build_launch()) };
        Ok(output)
    }

    fn add_rms_norm(
        &mut self,
        residual: &mut Activations,
        update: Option<Activations>,
        weight: &Buffer,
    ) -> Result<Activations> {
        let output = self.workspace.allocate_activations(residual.row_count, residual.width, Format::Bf16);
        let norm = AddRmsNorm {
            output: output.get_address(Format::Bf16),
            residual: residual.get_address(Format::F32),
            update: update.as_ref().map(Activations::as_linear_output),
            weight: weight.address,
            row_count: output.row_count,
            width: output.width,
            epsilon: self.epsilon,
        };
        // SAFETY: see the top of this file.
        unsafe { self.queue.push_launch(norm.build_launch()) };
        Ok(output)
    }

    fn apply_linear(&mut self, input: Activations, layer: &LinearLayer) -> Result<Activations> {
        let skinny_config = self.choose_skinny_gemm(layer, input.row_count, Epilogue::PartialSums);
        let format = Format::Linear {
            bias: layer.bias.as_ref().map_or(0, |bias| bias.address),
            split_count: skinny_config.map_or(0, |config| config.split_count),
        };
        Ok(self.push_linear(&input, layer, skinny_config, layer.output_width, format))
    }

    fn apply_swiglu(&mut self, input: Activations, gate_up: &LinearLayer) -> Result<Activations> {
        let (row_count, width) = (input.row_count, gate_up.count_features(Epilogue::SwiGlu));
        if let Some(config) = self.choose_skinny_gemm(gate_up, row_count, Epilogue::SwiGlu) {
            return Ok(self.push_linear(&input, gate_up, Some(config), width, Format::Bf16));
        }
        let gate_up_output = self.push_linear(&input, gate_up, None, 2 * width, Format::GateUp);
        let output = self.workspace.allocate_activations(row_count, width, Format::Bf16);
        let (output_address, gate_up) =
            (output.get_address(Format::Bf16), gate_up_output.get_address(Format::GateUp));
        // SAFETY: see the top of this file.
        unsafe {
            self.queue
                .push_launch(SwiGlu { output: output_address, gate_up, row_count, width }.build_launch())
        };
        Ok(output)
    }

    fn rope_and_store(
        &mut self,
        qkv: Activations,
        slot_mapping: &SlotMapping,
        kv: &mut LayerKvCache,
    ) -> Result<Activations> {
        let queries =
            self.workspace.allocate_activations(qkv.row_count, self.heads.get_query_width(), Format::Bf16);
        let rope = RopeAndStore {
            queries: queries.get_address(Format::Bf16),
            keys: kv.keys.address,
            values: kv.values.address,
            qkv: qkv.as_linear_output(),
            cos_sin_cache: self.cos_sin_cache.address,
            positions: slot_mapping.positions,
            slots: slot_mapping.slots,
            row_count: qkv.row_count,
            shape: get_attention_shape(self.heads),
        };
        // SAFETY: see the top of this file.
        unsafe { self.queue.push_launch(rope.build_launch()) };
        Ok(queries)
    }

    fn compute_attention(
        &mut self,
        input: Activations,
        metadata: &AttentionMetadata,
        kv: &LayerKvCache,
    ) -> Result<Activations> {
        let output = self.workspace.allocate_activations(input.row_count, input.width, Format::Bf16);
        let attention = Attention {
            output: output.get_address(Format::Bf16),
            queries: input.get_address(Format::Bf16),
            keys: kv.keys.address,
            values: kv.values.address,
            tile_rows: metadata.tile_rows,
            page_table: metadata.page_table,
            partial_outputs: self.workspace.partial_outputs.address,
            partial_lse: self.workspace.partial_lse.address,
            shape: get_attention_shape(self.heads),
        };
        let merge = metadata.merges.map(|merges| attention.build_merge_launch(merges, input.row_count));
        for launch in [attention.build_launch(metadata.tiles, metadata.tile_count)].into_iter().chain(merge) {
            // SAFETY: see the top of this file. The partial outputs were sized for the tile planner's limits.
            unsafe { self.queue.push_launch(launch) };
        }
        Ok(output)
    }

    fn end_pass(
        &mut self,
        hidden: Option<&Activations>,
        lm_head: &LinearLayer,
    ) -> Result<Option<Range<Fence>>> {
        if let Some(hidden) = hidden {
            self.push_lm_head(hidden, lm_head, 0);
        }
        self.submit_segment()?;
        self.pass_command_count = self.queue.get_step_commands().len();
        let end = self.queue.record_fence()?;
        Ok(self.pass_start.map(|start| start..end))
    }

    fn sample_tokens(
        &mut self,
        hidden: Activations,
        lm_head: &LinearLayer,
        rows: &[SamplingMetadata<'_>],
    ) -> Result<Vec<RowResult>> {
        assert!(rows.len() <= hidden.row_count);
        let mut row_results = Vec::with_capacity(rows.len());
        for (index, rows) in rows.chunks(self.sampler.max_row_count).enumerate() {
            if index > 0 {
                self.push_lm_head(&hidden, lm_head, index * self.sampler.max_row_count);
                self.queue.submit_commands(None)?;
            }
            let mut first_row = 0;
            while first_row < rows.len() {
                // SAFETY: the LM head of these rows has been submitted, and the batch builder has checked them.
                first_row += unsafe {
                    self.sampler.start_round(&mut self.queue, first_row, &rows[first_row..], &mut row_results)
                }?;
            }
        }
        Ok(row_results)
    }

    fn wait_for_step(
        &mut self,
        pass: Option<Range<Fence>>,
        row_results: &mut Vec<RowResult>,
    ) -> Result<Option<Duration>> {
        self.sampler.finish_round(&mut self.queue, row_results)?;
        let sampling_time = self.sampler.take_device_time();
        pass.map(|pass| Ok(self.queue.measure_interval(pass)? + sampling_time)).transpose()
    }
}
