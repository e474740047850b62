//! Masks and samples on the device. Only tokens and log-probabilities are copied to the host.
//!
//! A step's rows nearly always fit one round. Otherwise each round is waited for before the next starts.

use std::ops::Range;
use std::time::Duration;

use candle_core::Result;
use sgr_executor::{Logprobs, RowError, SampledToken, SamplingMetadata, TokenCount, TokenId};
use sgr_kernels::{DevicePointer, LogitAdjustment, NONE, Sample, SampleRow, TokenLogprob};

use super::masks::MaskPool;
use super::queue::CommandQueue;
use super::runtime::{Buffer, Runtime};
use super::staging::{MetadataBuffer, StagedBuffer};
use crate::model::ops::{Fence, RowResult};
use crate::sampling::adjustments::{append_penalized_tokens, clamp_repetition_penalty, list_biases};
use crate::sampling::{SamplerConstants, get_row_error};

/// The capacity of a sampling round, on average over its rows.
const ADJUSTMENTS_PER_ROW: usize = 8192;
const TOP_LOGPROBS_PER_ROW: usize = 21;

/// A round that has been submitted, and whose results have not been read.
struct PendingRound {
    rows: Vec<SampleRow>,
    /// What each row reports if it has no finite logit.
    errors: Vec<RowError>,
    interval: Range<Fence>,
}

pub(super) struct Sampler {
    vocab_size: usize,
    pub max_row_count: usize,
    /// Float32, in rows of [`Sample::get_logit_stride`].
    pub logits: Buffer,
    /// The tokens of the last round, for the next step's embedding.
    pub sampled_token_ids: Buffer,
    segment_maxima: Buffer,
    masks: MaskPool,
    tables: MetadataBuffer,
    results: StagedBuffer,
    /// These have the layout of [`LogitAdjustment`], and come first in its table.
    penalized_tokens: Vec<TokenCount>,
    pending_round: Option<PendingRound>,
    device_time: Duration,
}

impl Sampler {
    pub fn new(runtime: &mut dyn Runtime, vocab_size: usize, max_row_count: usize) -> Result<Self> {
        // A round ends once it exceeds its budget, so the buffers hold one more row of any size.
        let adjustment_count = max_row_count * ADJUSTMENTS_PER_ROW + 2 * vocab_size;
        let result_count = max_row_count * (1 + TOP_LOGPROBS_PER_ROW) + vocab_size + 1;
        let table_bytes = max_row_count * size_of::<SampleRow>()
            + adjustment_count * size_of::<LogitAdjustment>()
            + result_count * size_of::<TokenId>();
        Ok(Self {
            vocab_size,
            max_row_count,
            logits: runtime
                .allocate_buffer(max_row_count * Sample::get_logit_stride(vocab_size) * size_of::<f32>())?,
            sampled_token_ids: runtime.allocate_buffer(max_row_count * size_of::<TokenId>())?,
            segment_maxima: runtime.allocate_buffer(max_row_count * Sample::SEGMENT_MAXIMA_BYTES)?,
            masks: MaskPool::new(runtime, vocab_size, max_row_count)?,
            tables: MetadataBuffer::new(runtime, 3, table_bytes, 1)?,
            results: StagedBuffer::new(runtime, result_count * size_of::<TokenLogprob>(), 1)?,
            penalized_tokens: Vec::new(),
            pending_round: None,
            device_time: Duration::ZERO,
        })
    }

    /// Appends the results of any earlier round to `row_results`, and starts a round for as many of `rows` as fit.
    /// Returns how many that is, which is at least one.
    ///
    /// # Safety
    /// `logits` must have a row for each of `rows` from `first_row` on, and `rows` must have passed
    /// `InputBatchBuilder::check_rows`.
    pub unsafe fn start_round(
        &mut self,
        queue: &mut CommandQueue,
        first_row: usize,
        rows: &[SamplingMetadata<'_>],
        row_results: &mut Vec<RowResult>,
    ) -> Result<usize> {
        self.finish_round(queue, row_results)?;
        self.tables.clear();
        self.penalized_tokens.clear();
        let (mut table, mut biases, mut logprob_token_ids, mut top_logprob_count) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        for row in rows {
            table.push(self.build_sample_row(row, top_logprob_count, &mut biases, &mut logprob_token_ids));
            top_logprob_count += row
                .count_reported_tokens()
                .map_or(0, |count| count.min(self.vocab_size) + usize::from(row.returns_masked_mass));
            if self.penalized_tokens.len() + biases.len() > self.max_row_count * ADJUSTMENTS_PER_ROW
                || top_logprob_count > self.max_row_count * TOP_LOGPROBS_PER_ROW
            {
                break;
            }
        }
        let rows = &rows[..table.len()];
        // SAFETY: only rounds read the masks, and `finish_round` has waited for the last.
        let mask_indices = unsafe { self.masks.upload_masks(queue, rows.iter().map(|row| row.mask)) }?;
        for (entry, mask_index) in table.iter_mut().zip(mask_indices) {
            entry.mask_index = mask_index;
            entry.first_top_logprob += rows.len() as u32;
            entry.first_bias += self.penalized_tokens.len() as u32;
        }
        let adjustments = self.tables.push_table(&self.penalized_tokens)?;
        self.tables.extend_table(&biases)?;
        let sample = Sample {
            results: self.results.get_device_address(),
            sampled_token_ids: self.sampled_token_ids.address,
            logits: self.logits.address
                + (first_row * Sample::get_logit_stride(self.vocab_size) * size_of::<f32>()) as DevicePointer,
            segment_maxima: self.segment_maxima.address,
            adjustments: if self.penalized_tokens.is_empty() && biases.is_empty() { 0 } else { adjustments },
            rows: self.tables.push_table(&table)?,
            masks: self.masks.get_device_address(),
            logprob_token_ids: self.tables.push_table(&logprob_token_ids)?,
            row_count: rows.len(),
            vocab_size: self.vocab_size,
        };
        // SAFETY: only rounds read the tables, and `finish_round` has waited for the last.
        unsafe { self.tables.upload_on_copy_stream(queue) }?;
        let start = queue.record_fence()?;
        // SAFETY: the buffers were sized for a full round, and the caller guarantees the logits and the rows.
        sample.build_launches().for_each(|launch| unsafe { queue.push_launch(launch) });
        queue.submit_commands(None)?;
        self.results
            .enqueue_download(queue, 0..(rows.len() + top_logprob_count) * size_of::<TokenLogprob>())?;
        let (errors, interval) = (rows.iter().map(get_row_error).collect(), start..queue.record_fence()?);
        self.pending_round = Some(PendingRound { rows: table, errors, interval });
        Ok(rows.len())
    }

    /// Waits for the pending round, if there is one, and appends its results.
    pub fn finish_round(&mut self, queue: &mut CommandQueue, row_results: &mut Vec<RowResult>) -> Result<()> {
        let Some(PendingRound { rows, errors, interval }) = self.pending_round.take() else { return Ok(()) };
        self.device_time += queue.measure_interval(interval)?;
        let results: &[TokenLogprob] = self.results.acquire_pinned_buffer(queue)?;
        row_results.extend((rows.iter().zip(errors).zip(results)).map(|((row, error), sampled)| {
            if sampled.token_id == NONE { Err(error) } else { Ok(read_sampled_token(row, *sampled, results)) }
        }));
        Ok(())
    }

    /// The time of the rounds that have finished since the last call.
    pub fn take_device_time(&mut self) -> Duration {
        std::mem::take(&mut self.device_time)
    }

    /// The caller fills in the mask, and offsets `first_top_logprob` and `first_bias`.
    fn build_sample_row(
        &mut self,
        row: &SamplingMetadata<'_>,
        first_top_logprob: usize,
        biases: &mut Vec<LogitAdjustment>,
        logprob_token_ids: &mut Vec<TokenId>,
    ) -> SampleRow {
        let (first_penalty, first_bias, first_logprob_token) =
            (self.penalized_tokens.len(), biases.len(), logprob_token_ids.len());
        append_penalized_tokens(row, &mut self.penalized_tokens);
        biases.extend(
            list_biases(row)
                .into_iter()
                .map(|(token_id, bias)| LogitAdjustment { token_id, bits: bias.to_bits() }),
        );
        logprob_token_ids.extend(row.top_logprobs.map_or(&[][..], |_| row.logprob_token_ids));
        let SamplerConstants { noise_key, scale, min_p_offset } = SamplerConstants::from_row(row);
        SampleRow {
            noise_key,
            scale,
            min_p_offset,
            top_p: row.params.top_p,
            repetition_penalty: clamp_repetition_penalty(&row.params),
            presence_penalty: row.params.presence_penalty,
            frequency_penalty: row.params.frequency_penalty,
            top_k: if row.params.top_k < self.vocab_size { row.params.top_k as u32 } else { 0 },
            mask_index: NONE,
            target_token_id: row.target_token_id.unwrap_or(NONE),
            first_bias: first_bias as u32,
            bias_count: (biases.len() - first_bias) as u32,
            first_penalty: first_penalty as u32,
            penalty_count: (self.penalized_tokens.len() - first_penalty) as u32,
            first_top_logprob: first_top_logprob as u32,
            top_logprob_count: row
                .count_reported_tokens()
                .map_or(NONE, |count| count.min(self.vocab_size) as u32),
            first_logprob_token: if row.logprob_token_ids.is_empty() {
                NONE
            } else {
                first_logprob_token as u32
            },
            returns_masked_mass: row.returns_masked_mass.into(),
            padding: 0,
        }
    }
}

fn read_sampled_token(row: &SampleRow, sampled: TokenLogprob, results: &[TokenLogprob]) -> SampledToken {
    let logprobs = (row.top_logprob_count != NONE).then(|| {
        let (top, rest) = results[row.first_top_logprob as usize..].split_at(row.top_logprob_count as usize);
        let top = top
            .iter()
            .take_while(|entry| entry.token_id != NONE)
            .map(|entry| (entry.token_id, entry.logprob));
        Logprobs {
            sampled_logprob: sampled.logprob,
            top_logprobs: top.collect(),
            masked_mass: (row.returns_masked_mass != 0).then(|| rest[0].logprob),
        }
    });
    SampledToken { token_id: sampled.token_id, logprobs }
}
