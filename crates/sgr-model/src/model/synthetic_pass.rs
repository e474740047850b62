//! A synthetic batch, and the time that an executor takes to run it.

use std::time::Instant;

use sgr_executor::{
    Executor, InputTokens, PageId, SamplingMetadata, SamplingParams, ScheduledSequence, StepError,
    TokenCounts, TokenId,
};

use crate::LoadOptions;

/// Qwen2.5's defaults.
const SAMPLING: SamplingParams = SamplingParams {
    repetition_penalty: 1.05,
    temperature: 0.7,
    top_k: 20,
    top_p: 0.8,
    ..SamplingParams::GREEDY
};

/// A batch of sequences with equal lengths.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
pub struct Pass {
    #[serde(rename = "sequences")]
    pub sequence_count: usize,
    /// The number of tokens that each sequence already has in the KV cache.
    #[serde(rename = "context")]
    pub context_len: usize,
    /// Whether all sequences share the full pages of that context.
    #[serde(default)]
    pub shares_context: bool,
    #[serde(rename = "new_tokens")]
    pub new_token_count: usize,
    #[serde(rename = "sampled_rows")]
    pub logit_row_count: usize,
    #[serde(rename = "repeats")]
    pub repeat_count: usize,
}

#[derive(Clone, Debug, serde::Serialize)]
pub struct PassTime {
    /// From the first call of a step to its output, with no other step in flight.
    pub median_s: f64,
    pub best_s: f64,
    /// The median device time.
    pub device_s: f64,
    /// Rows whose logits were not finite, which the sampler does less work for.
    pub failed_row_count: usize,
}

impl Pass {
    /// Returns options whose limits admit each of `passes`.
    pub fn build_load_options(passes: &[Self]) -> LoadOptions {
        let get_max = |size: fn(&Self) -> usize| passes.iter().map(size).fold(1, usize::max);
        LoadOptions::new(
            get_max(|pass| pass.context_len + pass.new_token_count),
            get_max(|pass| pass.sequence_count),
            get_max(|pass| pass.sequence_count * pass.new_token_count).max(get_max(|pass| pass.context_len)),
        )
    }

    fn build_tokens(self, executor: &dyn Executor) -> Vec<TokenId> {
        (0..self.context_len + self.new_token_count)
            .map(|index| (index * 37 % executor.get_limits().vocab_size) as TokenId)
            .collect()
    }

    /// Each sequence's page table, and how many positions they all share.
    fn build_page_tables(self, executor: &dyn Executor) -> (Vec<Vec<PageId>>, usize) {
        let page_size = executor.get_limits().page_size;
        let shared_count = if self.shares_context { self.context_len / page_size } else { 0 };
        let unshared_count = (self.context_len + self.new_token_count).div_ceil(page_size) - shared_count;
        let tables = (0..self.sequence_count).map(|index| {
            let unshared_pages = (shared_count + index * unshared_count..).take(unshared_count);
            (0..shared_count).chain(unshared_pages).map(|page| page as PageId).collect()
        });
        (tables.collect(), shared_count * page_size)
    }

    /// Computes the keys and values of the contexts.
    pub fn fill_contexts(self, executor: &mut dyn Executor) -> Result<(), StepError> {
        let (tokens, (page_tables, shared_len)) =
            (self.build_tokens(executor), self.build_page_tables(executor));
        for (index, pages) in page_tables.iter().enumerate() {
            let start = if index == 0 { 0 } else { shared_len };
            if start < self.context_len {
                let input = InputTokens::Known(&tokens[start..self.context_len]);
                executor.execute_model(&[ScheduledSequence {
                    input,
                    start_position: start,
                    pages,
                    logit_row_count: 0,
                }])?;
                executor.sample_and_wait(&[])?;
            }
        }
        Ok(())
    }

    /// [`Self::fill_contexts`] must have been called.
    pub fn time_repeats(self, executor: &mut dyn Executor) -> Result<PassTime, StepError> {
        let (tokens, (page_tables, _)) = (self.build_tokens(executor), self.build_page_tables(executor));
        let batch = Vec::from_iter(page_tables.iter().map(|pages| ScheduledSequence {
            input: InputTokens::Known(&tokens[self.context_len..]),
            start_position: self.context_len,
            pages,
            logit_row_count: self.logit_row_count,
        }));
        let mut token_counts = TokenCounts::default();
        token_counts.update_from_context(&tokens, 0);
        let row = SamplingMetadata {
            params: SAMPLING,
            context: &tokens,
            token_counts: Some(&token_counts),
            ..SamplingMetadata::GREEDY
        };
        let rows = vec![row; self.sequence_count * self.logit_row_count];
        let mut failed_row_count = 0;
        let mut time_step = || {
            let start_time = Instant::now();
            executor.execute_model(&batch)?;
            let output = executor.sample_and_wait(&rows)?;
            failed_row_count += output.rows.iter().filter(|row| row.is_err()).count();
            Ok((start_time.elapsed().as_secs_f64(), output.device_time.as_secs_f64()))
        };
        // A warm-up step, which may capture a graph.
        time_step()?;
        let (mut wall_s, mut device_s): (Vec<f64>, Vec<f64>) =
            (0..self.repeat_count.max(1)).map(|_| time_step()).collect::<Result<_, _>>()?;
        wall_s.sort_by(f64::total_cmp);
        device_s.sort_by(f64::total_cmp);
        Ok(PassTime {
            median_s: wall_s[wall_s.len() / 2],
            best_s: wall_s[0],
            device_s: device_s[device_s.len() / 2],
            failed_row_count,
        })
    }
}
