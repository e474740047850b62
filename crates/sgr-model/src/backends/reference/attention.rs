//! Attention in f32, over keys and values gathered from their pages, in chunks of bounded size.

use candle_core::{DType, Device, Result, Tensor};

use super::LayerKvCache;
use crate::checkpoint::config::HeadConfig;
use crate::model::input_batch::QuerySpan;

/// Adjacent spans with equally many rows, padded to one length so that they share a batched matmul.
pub(crate) struct QueryGroup {
    first_row: usize,
    span_count: usize,
    row_count: usize,
    len: usize,
    /// The `len` slots of each span.
    slots: Tensor,
    /// The position of each query, shaped to broadcast over scores.
    query_positions: Tensor,
    key_positions: Tensor,
    minus_infinity: Tensor,
}

impl QueryGroup {
    /// Covers the rows of `spans` in order, with groups whose scores or keys stay near `max_values`.
    pub fn build_groups(
        spans: &[QuerySpan<'_>],
        heads: HeadConfig,
        max_values: usize,
        device: &Device,
    ) -> Result<Vec<Self>> {
        let chunks: Vec<QuerySpan<'_>> = (spans.iter())
            .flat_map(|span| {
                let row_count = (max_values / (heads.query_head_count * span.get_end_position())).max(1);
                let make_chunk = move |start| QuerySpan {
                    first_position: start,
                    row_count: row_count.min(span.get_end_position() - start),
                    ..*span
                };
                (span.first_position..span.get_end_position()).step_by(row_count).map(make_chunk)
            })
            .collect();
        let (mut groups, mut first_row, mut rest) = (Vec::new(), 0, &chunks[..]);
        while let [first, ..] = rest {
            let values_per_position = (heads.query_head_count * first.row_count).max(heads.get_kv_width());
            let (mut span_count, mut len) = (1, first.get_end_position());
            while let Some(next) = rest.get(span_count)
                && next.row_count == first.row_count
                && (span_count + 1) * len.max(next.get_end_position()) * values_per_position <= max_values
            {
                (span_count, len) = (span_count + 1, len.max(next.get_end_position()));
            }
            groups.push(Self::new(&rest[..span_count], first_row, len, device)?);
            (first_row, rest) = (first_row + span_count * first.row_count, &rest[span_count..]);
        }
        Ok(groups)
    }

    fn new(spans: &[QuerySpan<'_>], first_row: usize, len: usize, device: &Device) -> Result<Self> {
        let row_count = spans[0].row_count;
        // Padding repeats a span's own last slot: another sequence's might hold a NaN.
        let slots = spans.iter().flat_map(|span| {
            (0..len).map(|position| span.get_slot(position.min(span.get_end_position() - 1)) as u32)
        });
        let positions =
            spans.iter().flat_map(|span| span.first_position as u32..span.get_end_position() as u32);
        Ok(Self {
            first_row,
            span_count: spans.len(),
            row_count,
            len,
            slots: Tensor::from_iter(slots, device)?,
            query_positions: Tensor::from_iter(positions, device)?.reshape((
                spans.len(),
                1,
                row_count,
                1,
                1,
            ))?,
            key_positions: Tensor::arange(0, len as u32, device)?,
            minus_infinity: Tensor::new(f32::NEG_INFINITY, device)?,
        })
    }

    pub fn compute_attention(&self, input: &Tensor, heads: HeadConfig, kv: &LayerKvCache) -> Result<Tensor> {
        let &Self { span_count, row_count, len, .. } = self;
        let gather_cache = |cache: &Tensor| {
            let gathered = cache.index_select(&self.slots, 0)?.reshape((
                span_count,
                len,
                heads.kv_head_count,
                heads.head_dim,
            ))?;
            gathered.transpose(1, 2)?.to_dtype(DType::F32)?.contiguous()
        };
        // A KV head's whole group of query heads becomes rows of one matmul, so nothing is repeated.
        let queries = (input.narrow(0, self.first_row, span_count * row_count)?
            * f64::from(heads.get_score_scale()))?
        .reshape((span_count, row_count, heads.kv_head_count, heads.get_group_size() * heads.head_dim))?
        .transpose(1, 2)?
        .reshape((span_count, heads.kv_head_count, row_count * heads.get_group_size(), heads.head_dim))?;
        let scores = queries.matmul(&gather_cache(&kv.keys)?.t()?)?;

        let score_shape = (span_count, heads.kv_head_count, row_count, heads.get_group_size(), len);
        let causal_mask =
            self.key_positions.broadcast_le(&self.query_positions)?.broadcast_as(score_shape)?;
        let masked = causal_mask
            .where_cond(&scores.reshape(score_shape)?, &self.minus_infinity.broadcast_as(score_shape)?)?;
        let weights = candle_nn::ops::softmax_last_dim(&masked.reshape(scores.shape())?)?;

        (weights.matmul(&gather_cache(&kv.values)?)?)
            .reshape((span_count, heads.kv_head_count, row_count, heads.get_group_size() * heads.head_dim))?
            .transpose(1, 2)?
            .reshape((span_count * row_count, heads.get_query_width()))
    }
}
