//! Bounds the requests that run and wait, and holds what each needs to become a sequence.

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use sgr_executor::{ExecutorLimits, TokenId};
use tokio::sync::Semaphore;

use crate::metrics::Metrics;
use crate::options::EngineOptions;
use crate::request::{AdmissionPermit, RequestError, RequestKind, RequestLimits};
use crate::threads::worker_pool::WorkerPool;

pub(crate) struct AdmissionController {
    pub limits: RequestLimits,
    pub eos_token_ids: Vec<TokenId>,
    pub metrics: Metrics,
    /// For grammar work that exceeds `grammar_step_timeout`.
    pub worker_pool: WorkerPool,
    pub grammar_step_timeout: Duration,
    permits: Arc<Semaphore>,
}

impl AdmissionController {
    pub fn new(executor_limits: ExecutorLimits, options: &EngineOptions, worker_pool: WorkerPool) -> Self {
        Self {
            limits: RequestLimits::from_executor_limits(executor_limits, options.max_requests),
            eos_token_ids: options.eos_token_ids.clone(),
            metrics: Metrics::default(),
            worker_pool,
            grammar_step_timeout: options.grammar_step_timeout,
            permits: Arc::new(Semaphore::new(options.max_requests)),
        }
    }

    pub fn count_available_permits(&self) -> usize {
        self.permits.available_permits()
    }

    pub fn admit_request(&self, kind: &RequestKind) -> Result<AdmissionGuard, RequestError> {
        let permit = match kind {
            RequestKind::Generate => match self.permits.clone().try_acquire_owned() {
                Ok(permit) => AdmissionPermit { _permit: Arc::new(permit) },
                Err(_) => return Err(RequestError::QueueFull { limit: self.limits.max_requests }),
            },
            RequestKind::Score { parent_permit, .. } => parent_permit.clone(),
        };
        self.metrics.waiting.inc();
        Ok(AdmissionGuard { permit, gauge: self.metrics.waiting.clone() })
    }
}

/// Holds a request's permit, and counts the request in the gauge of those that wait or that of those that run.
pub(crate) struct AdmissionGuard {
    pub permit: AdmissionPermit,
    gauge: Gauge,
}

impl AdmissionGuard {
    pub fn move_to_gauge(&mut self, gauge: &Gauge) {
        gauge.inc();
        std::mem::replace(&mut self.gauge, gauge.clone()).dec();
    }
}

impl Drop for AdmissionGuard {
    fn drop(&mut self) {
        self.gauge.dec();
    }
}
