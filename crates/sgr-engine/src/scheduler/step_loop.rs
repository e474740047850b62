//! Runs the scheduler's steps on an executor, with up to two in flight.
//!
//! Where the scheduler allows it, a step's forward pass is enqueued before the previous step's output is read. The
//! host then handles that output and fills the new step's masks while the device is busy.

use std::time::{Duration, Instant};

use sgr_executor::{Executor, StepError};

use super::{ScheduledStep, Scheduler};
use crate::metrics::Metrics;

pub(crate) struct StepLoop {
    pub scheduler: Scheduler,
    executor: Box<dyn Executor>,
    /// A step whose sampling has been enqueued.
    in_flight: Option<ScheduledStep>,
    metrics: Metrics,
}

impl StepLoop {
    pub fn new(scheduler: Scheduler, executor: Box<dyn Executor>, metrics: Metrics) -> Self {
        Self { scheduler, executor, in_flight: None, metrics }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.scheduler.is_idle()
    }

    /// Returns whether it started or finished a step.
    pub fn run_iteration(&mut self) -> Result<bool, StepError> {
        let (started, mut executor_time) = (Instant::now(), Duration::ZERO);
        let next_step = self.scheduler.schedule_step(self.in_flight.is_some());
        let has_work = next_step.is_some() || self.in_flight.is_some();
        if next_step.is_some() {
            self.executor.execute_model(&self.scheduler.build_batch())?;
        }
        if let Some(step) = self.in_flight.take() {
            executor_time += self.finish_step(&step)?;
        }
        if let Some(step) = next_step {
            self.scheduler.prepare_sampling();
            self.executor.sample_tokens(&self.scheduler.build_sampling_rows())?;
            self.scheduler.run_deferred_work();
            if step.allows_overlap {
                self.in_flight = Some(step);
            } else {
                executor_time += self.finish_step(&step)?;
            }
        }
        self.metrics.host_seconds.inc_by(started.elapsed().saturating_sub(executor_time).as_secs_f64());
        Ok(has_work)
    }

    /// Returns the time that this thread spent waiting for the model or running it.
    fn finish_step(&mut self, step: &ScheduledStep) -> Result<Duration, StepError> {
        let started = Instant::now();
        let output = self.executor.wait_for_output()?;
        let executor_time =
            if self.executor.get_limits().is_asynchronous { started.elapsed() } else { output.device_time };
        self.metrics.passes.inc();
        self.metrics.device_seconds.inc_by(output.device_time.as_secs_f64());
        self.scheduler.update_from_output(step, output);
        Ok(executor_time)
    }
}
