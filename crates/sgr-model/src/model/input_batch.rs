//! Checks a step's inputs, and flattens them into the tables that the operations read.

use sgr_executor::{
    ExecutorLimits, InputTokens, MIN_LOGIT_BIAS, PageId, SamplingMetadata, ScheduledSequence, TokenId,
};
use sgr_kernels::Embed;

use crate::{LoadOptions, ModelConfig};

/// Positions in a KV page: the keys that one warp loads at a time, and one vector of scores on the CPU.
pub(crate) const PAGE_SIZE: usize = sgr_kernels::PAGE_SIZE;

/// A call that breaks the executor's contract.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum BatchError {
    #[error("the batch has {token_count} tokens, but must have from 1 to {limit}")]
    TokenCount { token_count: usize, limit: usize },
    #[error("a sequence has no new tokens")]
    EmptySequence,
    #[error("a sequence has {len} positions, but the limit is {limit}")]
    TooLong { len: usize, limit: usize },
    #[error("a sequence has {page_count} pages, too few for {len} positions")]
    TooFewPages { page_count: usize, len: usize },
    #[error("page {page} is outside the pool of {page_count}")]
    UnknownPage { page: PageId, page_count: usize },
    #[error("two new tokens are both written to one position of page {0}")]
    SharedSlot(usize),
    #[error("token {token_id} is outside the vocabulary of {vocab_size}")]
    UnknownToken { token_id: TokenId, vocab_size: usize },
    #[error("{logit_row_count} rows are sampled from {token_count} new tokens")]
    TooManySampled { logit_row_count: usize, token_count: usize },
    #[error("{actual} rows are to be sampled, but the forward pass left {expected}")]
    RowCount { actual: usize, expected: usize },
    #[error("a sequence continues from sampled row {row}, but the last step sampled {row_count}")]
    UnknownSampledRow { row: usize, row_count: usize },
    #[error("`sample_tokens` was called again before `wait_for_output`")]
    OutputNotTaken,
    #[error("`wait_for_output` was called with no `sample_tokens` before it")]
    NoStepSampled,
    #[error("token_counts cover {counted_len} tokens, but the context has {context_len}")]
    CountsPastContext { counted_len: usize, context_len: usize },
    #[error("a mask has {actual} words, but must have {expected}")]
    MaskLength { actual: usize, expected: usize },
    #[error("{name} is {value}, which is out of range")]
    ParameterOutOfRange { name: &'static str, value: f32 },
}

/// Consecutive query rows of one sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuerySpan<'a> {
    /// The position of the first row.
    pub first_position: usize,
    pub row_count: usize,
    /// How many positions earlier steps wrote.
    pub cached_key_count: usize,
    pub pages: &'a [PageId],
}

impl QuerySpan<'_> {
    pub fn get_end_position(&self) -> usize {
        self.first_position + self.row_count
    }

    /// Where a position's key and value lie in the pool.
    pub fn get_slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_SIZE] as usize * PAGE_SIZE + position % PAGE_SIZE
    }
}

/// A validated batch. Its rows are the new tokens of every sequence, in order.
#[derive(Default)]
pub(crate) struct InputBatch<'a> {
    pub tokens: Vec<TokenId>,
    pub slots: Vec<usize>,
    pub positions: Vec<u32>,
    pub spans: Vec<QuerySpan<'a>>,
    /// The rows that get logits, and the spans that those alone make up.
    pub sampled_rows: Vec<u32>,
    pub sampled_spans: Vec<QuerySpan<'a>>,
}

/// The rows of the last `sample_tokens`, which a step may continue from.
#[derive(Default)]
pub(crate) struct LastSampled {
    /// The tokens of the first rows. Those of the other rows are still on the device.
    pub token_ids: Vec<TokenId>,
    pub row_count: usize,
}

impl LastSampled {
    /// The row's token, or else its flagged index among the rows on the device.
    fn resolve_token(&self, row: usize) -> Result<TokenId, BatchError> {
        if row >= self.row_count {
            return Err(BatchError::UnknownSampledRow { row, row_count: self.row_count });
        }
        Ok(self
            .token_ids
            .get(row)
            .copied()
            .unwrap_or_else(|| Embed::SAMPLED_TOKEN_FLAG | (row - self.token_ids.len()) as u32))
    }
}

pub(crate) struct InputBatchBuilder {
    pub limits: ExecutorLimits,
    max_batch_tokens: usize,
}

impl InputBatchBuilder {
    /// The page count starts at zero.
    pub fn new(config: &ModelConfig, options: &LoadOptions, is_asynchronous: bool) -> Self {
        let limits = ExecutorLimits {
            vocab_size: config.vocab_size,
            page_size: PAGE_SIZE,
            page_count: 0,
            max_sequence_len: options.max_sequence_len,
            max_logit_rows: options.get_max_logit_rows(),
            is_asynchronous,
        };
        Self { limits, max_batch_tokens: options.max_batch_tokens }
    }

    pub fn build_input_batch<'a>(
        &self,
        batch: &[ScheduledSequence<'a>],
        last_sampled: &LastSampled,
    ) -> Result<InputBatch<'a>, BatchError> {
        let token_count = batch.iter().map(|sequence| sequence.input.count_tokens()).sum();
        if !(1..=self.max_batch_tokens).contains(&token_count) {
            return Err(BatchError::TokenCount { token_count, limit: self.max_batch_tokens });
        }
        let mut input_batch = InputBatch::default();
        for sequence in batch {
            let span = self.build_span(sequence)?;
            match sequence.input {
                InputTokens::Known(tokens) => {
                    self.check_tokens(tokens)?;
                    input_batch.tokens.extend(tokens);
                }
                InputTokens::LastSampled { row } => input_batch.tokens.push(last_sampled.resolve_token(row)?),
            }
            input_batch.positions.extend(span.first_position as u32..span.get_end_position() as u32);
            input_batch.slots.extend(
                (span.first_position..span.get_end_position()).map(|position| span.get_slot(position)),
            );
            input_batch.spans.push(span);
            if let row_count @ 1.. = sequence.logit_row_count {
                input_batch.sampled_rows.extend(
                    (input_batch.tokens.len() - row_count..input_batch.tokens.len()).map(|row| row as u32),
                );
                input_batch.sampled_spans.push(QuerySpan {
                    first_position: span.get_end_position() - row_count,
                    row_count,
                    ..span
                });
            }
        }
        let mut slots = input_batch.slots.clone();
        slots.sort_unstable();
        match slots.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(BatchError::SharedSlot(pair[0] / PAGE_SIZE)),
            None => Ok(input_batch),
        }
    }

    pub fn check_rows(&self, rows: &[SamplingMetadata<'_>], expected: usize) -> Result<(), BatchError> {
        if rows.len() != expected {
            return Err(BatchError::RowCount { actual: rows.len(), expected });
        }
        let word_count = self.limits.vocab_size.div_ceil(32);
        for SamplingMetadata {
            params,
            context,
            token_counts,
            logit_bias,
            mask,
            target_token_id,
            logprob_token_ids,
            ..
        } in rows
        {
            if let Some(mask) = mask.filter(|mask| mask.len() != word_count) {
                return Err(BatchError::MaskLength { actual: mask.len(), expected: word_count });
            }
            self.check_tokens(target_token_id.as_slice())?;
            self.check_tokens(logprob_token_ids)?;
            if logprob_token_ids.len() > self.limits.vocab_size {
                return Err(BatchError::ParameterOutOfRange {
                    name: "the length of logprob_token_ids",
                    value: logprob_token_ids.len() as f32,
                });
            }
            logit_bias.iter().try_for_each(|&(token, _)| self.check_tokens(&[token]))?;
            if params.has_penalties() && target_token_id.is_none() {
                let (counted_len, context_len) =
                    (token_counts.map_or(0, |counts| counts.counted_len()), context.len());
                let uncounted_tokens = context.get(counted_len..);
                self.check_tokens(
                    uncounted_tokens.ok_or(BatchError::CountsPastContext { counted_len, context_len })?,
                )?;
                self.check_tokens(token_counts.and_then(|counts| counts.max_token_id()).as_slice())?;
            }
            let (non_negative_range, bias_range) =
                (|| 0.0..=f32::INFINITY, || MIN_LOGIT_BIAS..=-MIN_LOGIT_BIAS);
            let settings = [
                ("repetition_penalty", params.repetition_penalty, non_negative_range()),
                ("presence_penalty", params.presence_penalty, bias_range()),
                ("frequency_penalty", params.frequency_penalty, bias_range()),
                ("temperature", params.temperature, non_negative_range()),
                ("min_p", params.min_p, 0.0..=1.0),
                ("top_p", params.top_p, non_negative_range()),
            ];
            let biases = logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, bias_range()));
            if let Some((name, value, _)) =
                settings.into_iter().chain(biases).find(|(_, value, range)| !range.contains(value))
            {
                return Err(BatchError::ParameterOutOfRange { name, value });
            }
        }
        Ok(())
    }

    fn build_span<'a>(&self, sequence: &ScheduledSequence<'a>) -> Result<QuerySpan<'a>, BatchError> {
        let &ScheduledSequence { input, start_position, pages, logit_row_count } = sequence;
        let token_count = input.count_tokens();
        let len = start_position.saturating_add(token_count);
        if token_count == 0 {
            return Err(BatchError::EmptySequence);
        }
        if len > self.limits.max_sequence_len {
            return Err(BatchError::TooLong { len, limit: self.limits.max_sequence_len });
        }
        if logit_row_count > token_count {
            return Err(BatchError::TooManySampled { logit_row_count, token_count });
        }
        let pages = (pages.get(..len.div_ceil(PAGE_SIZE)))
            .ok_or(BatchError::TooFewPages { page_count: pages.len(), len })?;
        // A maximum vectorizes, and a batch may list hundreds of thousands of pages.
        match pages.iter().copied().max().filter(|&page| page as usize >= self.limits.page_count) {
            Some(page) => Err(BatchError::UnknownPage { page, page_count: self.limits.page_count }),
            None => Ok(QuerySpan {
                first_position: start_position,
                row_count: token_count,
                cached_key_count: start_position,
                pages,
            }),
        }
    }

    fn check_tokens(&self, tokens: &[TokenId]) -> Result<(), BatchError> {
        let vocab_size = self.limits.vocab_size;
        match tokens.iter().find(|&&token_id| token_id as usize >= vocab_size) {
            Some(&token_id) => Err(BatchError::UnknownToken { token_id, vocab_size }),
            None => Ok(()),
        }
    }
}
