//! The engine's thread, and the handle through which requests reach it.

use std::num::NonZeroUsize;
use std::time::Duration;

use sgr_executor::{Executor, StepError};
use tokio::sync::mpsc;

use crate::admission::AdmissionController;
use crate::metrics::Metrics;
use crate::options::EngineOptions;
use crate::request::{AdmissionPermit, OutputStream, Request, RequestError, RequestLimits};
use crate::scheduler::Scheduler;
use crate::scheduler::step_loop::StepLoop;
use crate::sequence::Sequence;
use crate::threads::batch_pool::BatchPool;
use crate::threads::worker_pool::{Priority, WorkerPool};

/// How long the engine sleeps when every sequence is waiting for a background job.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// More than the sequences that a KV cache holds, with the jobs of cancelled ones.
const MAX_BACKGROUND_JOBS: usize = 16_384;

/// The handle of the engine's thread, which ends once this is dropped and its requests are done.
pub struct Engine {
    sender: mpsc::UnboundedSender<Sequence>,
    admission: AdmissionController,
}

impl Engine {
    pub fn spawn_thread(executor: Box<dyn Executor>, options: EngineOptions) -> std::io::Result<Self> {
        let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let worker_pool = WorkerPool::spawn_workers(
            "slow grammars",
            core_count.div_ceil(4),
            MAX_BACKGROUND_JOBS,
            Priority::Low,
        )?;
        let admission = AdmissionController::new(executor.get_limits(), &options, worker_pool);
        let batch_pool = BatchPool::spawn_workers(core_count)?;
        let scheduler = Scheduler::new(executor.get_limits(), options, batch_pool, admission.metrics.clone());
        let step_loop = StepLoop::new(scheduler, executor, admission.metrics.clone());
        let (sender, receiver) = mpsc::unbounded_channel();
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            if let Err(error) = run_engine_loop(step_loop, receiver) {
                tracing::error!("the engine has stopped: {error}");
            }
        })?;
        Ok(Self { sender, admission })
    }

    pub fn get_metrics(&self) -> &Metrics {
        &self.admission.metrics
    }

    pub fn get_limits(&self) -> RequestLimits {
        self.admission.limits
    }

    /// How many more requests it would admit now.
    pub fn count_available_permits(&self) -> usize {
        self.admission.count_available_permits()
    }

    /// False once a step has failed or panicked. Every request fails from then on.
    pub fn is_alive(&self) -> bool {
        !self.sender.is_closed()
    }

    /// Waits until [`Self::is_alive`] is false.
    pub async fn wait_until_stopped(&self) {
        self.sender.closed().await
    }

    /// Queues a request. Dropping its stream cancels it.
    pub fn submit_request(&self, request: Request) -> Result<OutputStream, RequestError> {
        Ok(self.submit_and_share_permit(request)?.0)
    }

    /// Also returns the request's permit, which stays taken for as long as the caller keeps it.
    pub fn submit_and_share_permit(
        &self,
        request: Request,
    ) -> Result<(OutputStream, AdmissionPermit), RequestError> {
        let (sequence, stream, permit) = Sequence::new(request, &self.admission)?;
        self.sender.send(sequence).map_err(|_| RequestError::EngineStopped)?;
        Ok((stream, permit))
    }
}

/// However this ends, `receiver` closes first and every sequence is then dropped, which fails its request.
fn run_engine_loop(
    mut step_loop: StepLoop,
    mut receiver: mpsc::UnboundedReceiver<Sequence>,
) -> Result<(), StepError> {
    while let Some(first) = receiver.blocking_recv() {
        step_loop.scheduler.add_sequence(first);
        while !step_loop.is_idle() {
            while let Ok(next) = receiver.try_recv() {
                step_loop.scheduler.add_sequence(next);
            }
            if !step_loop.run_iteration()? && !step_loop.is_idle() {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }
    Ok(())
}
