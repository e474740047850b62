//! Times each fast path against its fallback on the loaded model, and keeps the faster.

use sgr_executor::Executor;

use crate::backends::gpu::{FastPath, GpuOps};
use crate::model::input_batch::PAGE_SIZE;
use crate::model::runner::ModelRunner;
use crate::model::synthetic_pass::Pass;
use crate::{LoadError, LoadOptions};

/// A fast path stays on unless it is slower by this factor, so that noise does not change the choice between starts.
const TIE_MARGIN: f64 = 1.02;
const MAX_SHARING_SEQUENCES: usize = 64;

const ONE_ROW: Pass = Pass {
    sequence_count: 1,
    context_len: 0,
    shares_context: false,
    new_token_count: 1,
    logit_row_count: 1,
    repeat_count: 3,
};

/// Builds the kind of pass that `path` accelerates, within the first `token_count` slots of the KV cache.
fn build_tuning_pass(path: FastPath, options: &LoadOptions, token_count: usize) -> Pass {
    match path {
        FastPath::SkinnyGemm { row_capacity } => {
            let row_count = row_capacity.min(token_count);
            Pass { new_token_count: row_count, logit_row_count: row_count, ..ONE_ROW }
        }
        FastPath::SharedPrefixAttention => {
            let page_count = token_count / PAGE_SIZE;
            let sequence_count = (page_count / 4).min(options.max_sequences).clamp(1, MAX_SHARING_SEQUENCES);
            let context_len = page_count.saturating_sub(sequence_count) * PAGE_SIZE;
            Pass { sequence_count, context_len, shares_context: true, ..ONE_ROW }
        }
        FastPath::DependentLaunch | FastPath::Graphs => ONE_ROW,
    }
}

/// Enables those of `candidates` that are not slower than their fallbacks.
pub(crate) fn select_fast_paths(
    runner: &mut ModelRunner<GpuOps>,
    candidates: &[FastPath],
    options: &LoadOptions,
) -> Result<(), LoadError> {
    let slot_count = runner.get_limits().page_count * PAGE_SIZE;
    let token_count = slot_count.min(options.max_batch_tokens).min(options.max_sequence_len);
    let mut selected = candidates.to_vec();
    for &path in candidates {
        let (pass, other_paths) =
            (build_tuning_pass(path, options, token_count), path.remove_from(&selected));
        pass.fill_contexts(runner)?;
        let mut time_with = |paths: &[FastPath]| {
            runner.ops.set_fast_paths(paths);
            pass.time_repeats(runner).map(|time| 1e3 * time.device_s)
        };
        let (fast_ms, plain_ms) = (time_with(&selected)?, time_with(&other_paths)?);
        let is_kept = fast_ms <= TIE_MARGIN * plain_ms;
        let state = if is_kept { "on" } else { "off" };
        tracing::info!(
            "{path} is {state}: a trial pass takes {fast_ms:.2} ms with it and {plain_ms:.2} ms without"
        );
        if !is_kept {
            selected = other_paths;
        }
    }
    runner.ops.set_fast_paths(&selected);
    Ok(())
}
