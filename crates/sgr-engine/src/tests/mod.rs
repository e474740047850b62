mod drafting;
mod fake_executor;
mod overlap;
mod scheduling;
mod simulation;

use std::assert_matches;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sgr_executor::{Executor, SamplingParams, TokenId};
use sgr_grammar::{Grammar, JsonOptions, MaskCache, Matcher, Vocabulary};

use crate::admission::AdmissionController;
use crate::scheduler::Scheduler;
use crate::scheduler::step_loop::StepLoop;
use crate::sequence::Sequence;
use crate::threads::batch_pool::BatchPool;
use crate::{
    EngineEvent, EngineOptions, GenerationError, Metrics, OutputStream, Request, StopConditions, WorkerPool,
};
use fake_executor::{EOS, FakeExecutor, OverlapCounts, Steps, VOCAB_SIZE};

fn build_options(max_sequences: usize, max_batch_tokens: usize) -> EngineOptions {
    EngineOptions {
        max_sequences: max_sequences.try_into().unwrap(),
        max_batch_tokens: max_batch_tokens.try_into().unwrap(),
        enable_drafting: false,
        max_requests: 1 << 20,
        grammar_step_timeout: Duration::from_secs(3600),
        ..EngineOptions::new(vec![EOS])
    }
}

/// A request for exactly `max_tokens` free tokens.
fn build_request(prompt: impl IntoIterator<Item = TokenId>, max_tokens: usize) -> Request {
    let stop = StopConditions { ignore_eos: true, ..StopConditions::default() };
    Request { stop_conditions: stop, ..Request::new_greedy(prompt.into_iter().collect(), max_tokens) }
}

static MASK_CACHE: LazyLock<Arc<MaskCache>> = LazyLock::new(|| {
    let tokens = (0..VOCAB_SIZE as u8).map(|byte| if byte.is_ascii() { vec![byte] } else { Vec::new() });
    Arc::new(MaskCache::new(Arc::new(Vocabulary::new(tokens.collect(), &[EOS]).unwrap()), 1 << 20))
});

fn compile_matcher(schema: serde_json::Value) -> Matcher {
    Matcher::new(&Grammar::json_schema(&schema, &JsonOptions::default()).unwrap(), &MASK_CACHE)
}

/// A scheduler that the test steps itself.
struct SchedulerHarness {
    step_loop: StepLoop,
    admission: AdmissionController,
    steps: Steps,
    overlap_counts: Arc<OverlapCounts>,
    metrics: Metrics,
}

impl SchedulerHarness {
    fn new(page_count: usize, page_size: usize, options: EngineOptions) -> Self {
        Self::from_executor(
            FakeExecutor::new(page_count, page_size, false),
            options,
            WorkerPool::INLINE,
            BatchPool::default(),
        )
    }

    fn new_overlapping(page_count: usize, page_size: usize, options: EngineOptions) -> Self {
        Self::from_executor(
            FakeExecutor::new(page_count, page_size, true),
            options,
            WorkerPool::INLINE,
            BatchPool::default(),
        )
    }

    fn from_executor(
        executor: FakeExecutor,
        options: EngineOptions,
        worker_pool: WorkerPool,
        batch_pool: BatchPool,
    ) -> Self {
        let admission = AdmissionController::new(executor.get_limits(), &options, worker_pool);
        let scheduler = Scheduler::new(executor.get_limits(), options, batch_pool, admission.metrics.clone());
        Self {
            steps: executor.steps.clone(),
            overlap_counts: executor.overlap_counts.clone(),
            step_loop: StepLoop::new(scheduler, Box::new(executor), admission.metrics.clone()),
            metrics: admission.metrics.clone(),
            admission,
        }
    }

    fn submit_request(&mut self, request: Request) -> OutputStream {
        let (sequence, stream, _) = Sequence::new(request, &self.admission).unwrap();
        self.step_loop.scheduler.add_sequence(sequence);
        stream
    }

    fn run_step(&mut self) {
        self.step_loop.run_iteration().unwrap();
    }

    /// Runs until idle, and returns the steps since the last call.
    fn run_until_idle(&mut self) -> Vec<Vec<(usize, usize, usize)>> {
        for _ in 0..100_000 {
            if self.step_loop.is_idle() {
                return std::mem::take(&mut self.steps.lock().unwrap());
            }
            self.run_step();
        }
        panic!("a request never ends");
    }
}

/// The events received so far.
fn drain_events(stream: &mut OutputStream) -> Vec<Result<EngineEvent, GenerationError>> {
    std::iter::from_fn(|| stream.0.try_recv().ok()).collect()
}
