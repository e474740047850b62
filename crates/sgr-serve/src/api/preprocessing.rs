//! Receives a request's body, and parses, tokenizes and compiles it on a worker pool.
//!
//! A request starts on the pool for its body size, with [`CompileBudget::Reduced`]. If its grammar work (the compile,
//! and the completion search for `on_length: "close"`) exceeds that budget, only that work is retried on the slow
//! compile pool. The large-body and slow compile pools have low priority and queues of their own, so a cheap request
//! never waits behind an expensive one.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use axum::RequestExt;
use axum::body::{BodyDataStream, Bytes};
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use sgr_engine::{Priority, WorkerPool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::AppState;
use super::access_log::RequestLog;
use super::auth::ApiKeyIndex;
use super::body::RequestBody;
use super::error::ApiError;
use crate::model::ServedModel;

const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_SMALL_BODY_BYTES: usize = 128 << 10;
/// The limit on the total size of large bodies that are being received or are queued.
const MAX_BUFFERED_BYTES: usize = 256 << 20;
/// The limit on the estimated memory of the requests in the slow compile pool, for each body size class.
const MAX_DEFERRED_BYTES: usize = 256 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// A stalled client must release its share of `MAX_BUFFERED_BYTES`.
const CHUNK_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a rejected body is drained. A client that is still sending would otherwise get a TCP reset instead of the
/// error.
const DISCARD_TIMEOUT: Duration = Duration::from_millis(500);

/// How much grammar work a request may do on the current pool.
#[derive(Clone, Copy, PartialEq)]
pub enum CompileBudget {
    /// A few milliseconds, on a pool that cheap requests share.
    Reduced,
    /// The documented limits, on the slow compile pool.
    Full,
}

pub enum GrammarJobError {
    /// The work exceeds [`CompileBudget::Reduced`], and must be retried with [`CompileBudget::Full`].
    CompileBudgetExceeded,
    Rejected(ApiError),
}

impl From<ApiError> for GrammarJobError {
    fn from(error: ApiError) -> Self {
        Self::Rejected(error)
    }
}

/// A parsed and validated request whose grammar work remains.
pub trait GrammarJob: Send + 'static {
    type GrammarOutput;
    type Output: Send + 'static;

    /// The only step that may run twice.
    fn run_grammar_work(&mut self, budget: CompileBudget) -> Result<Self::GrammarOutput, GrammarJobError>;

    fn finish_job(self, grammar_output: Self::GrammarOutput) -> Result<Self::Output, ApiError>;
}

enum FirstAttempt<J: GrammarJob> {
    Finished(J::Output),
    /// The permit is the job's share of `MAX_DEFERRED_BYTES`.
    Deferred(J, OwnedSemaphorePermit),
}

#[derive(Clone)]
struct NamedPool {
    name: &'static str,
    queue_capacity: usize,
    pool: WorkerPool,
}

impl NamedPool {
    /// A panic in `job` fails this request only.
    async fn run_job<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Self { name, queue_capacity, pool } = self;
        let receiver = pool.submit_job(job).map_err(|_| {
            ApiError::from_overload(format!("{queue_capacity} requests are queued for the {name} pool"))
        })?;
        receiver.await.map_err(|_| ApiError::from_panic())?
    }
}

#[derive(Clone)]
pub struct PreprocessingPools {
    small_body_pool: NamedPool,
    large_body_pool: NamedPool,
    slow_compile_pool: NamedPool,
    buffered_bytes: Arc<Semaphore>,
    /// Large bodies have their own limit, so that they cannot cause a 429 for small ones.
    small_body_deferred_bytes: Arc<Semaphore>,
    large_body_deferred_bytes: Arc<Semaphore>,
}

impl PreprocessingPools {
    pub fn start_workers() -> std::io::Result<Self> {
        let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let start_pool =
            |name, thread_count, queue_capacity, priority| {
                WorkerPool::spawn_workers(name, thread_count, queue_capacity, priority)
                    .map(|pool| NamedPool { name, queue_capacity, pool })
            };
        Ok(Self {
            small_body_pool: start_pool("small-body", core_count.clamp(2, 16), 4096, Priority::Normal)?,
            large_body_pool: start_pool("large-body", (core_count / 4).clamp(1, 4), 256, Priority::Low)?,
            slow_compile_pool: start_pool("slow-compile", (core_count / 4).clamp(1, 4), 256, Priority::Low)?,
            buffered_bytes: Arc::new(Semaphore::new(MAX_BUFFERED_BYTES)),
            small_body_deferred_bytes: Arc::new(Semaphore::new(MAX_DEFERRED_BYTES)),
            large_body_deferred_bytes: Arc::new(Semaphore::new(MAX_DEFERRED_BYTES)),
        })
    }
}

/// A request whose body is received but not parsed.
pub struct RawRequest {
    app: AppState,
    log: Arc<RequestLog>,
    key_index: ApiKeyIndex,
    bytes: Bytes,
}

/// A body with its share of `MAX_BUFFERED_BYTES`. A queued job outlives a client that disconnects, so the permit
/// is released with the bytes and not with the request.
struct BufferedBody {
    bytes: Vec<u8>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for BufferedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl FromRequest<AppState> for RawRequest {
    type Rejection = ApiError;

    async fn from_request(mut request: Request, app: &AppState) -> Result<Self, ApiError> {
        let key_index = request.extract_parts().await?;
        let log = RequestLog::from_request(&request).clone();
        let content_length =
            request.headers().get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        let mut chunks = request.into_body().into_data_stream();
        let received =
            timeout(BODY_TIMEOUT, receive_body(&mut chunks, content_length, &app.pools.buffered_bytes)).await;
        let received = received.unwrap_or_else(|_| Err(make_timeout_error("the body", BODY_TIMEOUT)));
        if received.is_err() {
            let _ = timeout(DISCARD_TIMEOUT, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
        }
        received.map(|bytes| Self { app: app.clone(), log, key_index, bytes })
    }
}

async fn receive_body(
    chunks: &mut BodyDataStream,
    content_length: Option<usize>,
    buffered_bytes: &Arc<Semaphore>,
) -> Result<Bytes, ApiError> {
    let (mut bytes, mut buffer_permit) = (Vec::new(), None::<OwnedSemaphorePermit>);
    loop {
        let size = content_length.unwrap_or(bytes.len());
        if size > MAX_BODY_BYTES {
            let message =
                format!("the body has {size} bytes or more, but the limit is {MAX_BODY_BYTES} bytes");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let chunk = timeout(CHUNK_TIMEOUT, chunks.next())
            .await
            .map_err(|_| make_timeout_error("the next chunk of the body", CHUNK_TIMEOUT))?;
        let Some(chunk) = chunk else {
            return Ok(Bytes::from_owner(BufferedBody { bytes, _permit: buffer_permit }));
        };
        let chunk = chunk.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("cannot receive the body: {error}"))
        })?;
        if bytes.len() + chunk.len() > MAX_SMALL_BODY_BYTES {
            let chunk_permit = buffered_bytes.clone().try_acquire_many_owned(chunk.len() as u32);
            let chunk_permit = chunk_permit.map_err(|_| {
                ApiError::from_overload(format!(
                    "buffered large bodies reach their limit of {MAX_BUFFERED_BYTES} bytes"
                ))
            })?;
            match &mut buffer_permit {
                Some(buffer_permit) => buffer_permit.merge(chunk_permit),
                None => buffer_permit = Some(chunk_permit),
            }
        }
        bytes.extend_from_slice(&chunk);
    }
}

fn make_timeout_error(subject: &str, timeout: Duration) -> ApiError {
    ApiError::new(
        StatusCode::REQUEST_TIMEOUT,
        format!("{subject} took longer to arrive than the limit of {timeout:?}"),
    )
}

impl RawRequest {
    pub fn model(&self) -> &ServedModel {
        &self.app.model
    }

    /// The pool for the body's size, and the semaphore for the requests that it defers.
    fn select_pool(&self) -> (&NamedPool, &Arc<Semaphore>) {
        let pools = &self.app.pools;
        if self.bytes.len() <= MAX_SMALL_BODY_BYTES {
            (&pools.small_body_pool, &pools.small_body_deferred_bytes)
        } else {
            (&pools.large_body_pool, &pools.large_body_deferred_bytes)
        }
    }

    /// Parses the body and runs `handler`, on the pool for the body's size.
    pub async fn run_handler<T: Send + 'static>(
        &self,
        handler: impl FnOnce(&RequestBody, &Arc<ServedModel>) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (pool, _) = self.select_pool();
        let (bytes, log, model) = (self.bytes.clone(), self.log.clone(), self.app.model.clone());
        let key_index = self.key_index;
        pool.run_job(move || handler(&RequestBody::new(bytes, log, key_index)?, &model)).await
    }

    /// Builds a job and runs it with the reduced budget. A job that exceeds it moves to the slow compile pool.
    pub async fn run_grammar_job<J: GrammarJob>(
        self,
        build_job: fn(&RequestBody, &Arc<ServedModel>) -> Result<J, ApiError>,
    ) -> Result<J::Output, ApiError> {
        let deferred_bytes = self.select_pool().1.clone();
        let first_attempt = self.run_handler(move |body, model| {
            let mut job = build_job(body, model)?;
            match job.run_grammar_work(CompileBudget::Reduced) {
                Ok(grammar_output) => job.finish_job(grammar_output).map(FirstAttempt::Finished),
                Err(GrammarJobError::Rejected(error)) => Err(error),
                Err(GrammarJobError::CompileBudgetExceeded) => {
                    let permit =
                        deferred_bytes.try_acquire_many_owned(body.estimate_preprocessed_bytes() as u32);
                    permit.map(|permit| FirstAttempt::Deferred(job, permit)).map_err(|_| {
                        ApiError::from_overload(format!(
                            "requests with slow constraints exceed {MAX_DEFERRED_BYTES} bytes"
                        ))
                    })
                }
            }
        });
        let (mut job, permit) = match first_attempt.await? {
            FirstAttempt::Finished(output) => return Ok(output),
            FirstAttempt::Deferred(job, permit) => (job, permit),
        };
        let retry_job = move || {
            // A job outlives a client that disconnects, so the job owns the permit.
            let _permit = permit;
            match job.run_grammar_work(CompileBudget::Full) {
                Ok(grammar_output) => job.finish_job(grammar_output),
                Err(GrammarJobError::Rejected(error)) => Err(error),
                Err(GrammarJobError::CompileBudgetExceeded) => {
                    unreachable!("exceeding the full budget is a 400")
                }
            }
        };
        self.app.pools.slow_compile_pool.run_job(retry_job).await
    }
}

/// Runs a job whose cost grows with the output, off the async threads. A panic fails this request only.
pub async fn run_blocking<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(job).await.map_err(|_| ApiError::from_panic())
}

#[cfg(test)]
mod tests {
    use axum::body::Body;

    use super::*;

    #[tokio::test]
    async fn large_body_holds_its_permit_until_the_last_clone_is_dropped() {
        let buffered_bytes = Arc::new(Semaphore::new(MAX_BUFFERED_BYTES));
        let mut chunks = Body::from(vec![b' '; 1 << 20]).into_data_stream();
        let Ok(request_bytes) = receive_body(&mut chunks, None, &buffered_bytes).await else {
            panic!("the body is within the limits")
        };
        let job_bytes = request_bytes.clone();
        drop(request_bytes);
        assert_eq!(buffered_bytes.available_permits(), MAX_BUFFERED_BYTES - (1 << 20));
        drop(job_bytes);
        assert_eq!(buffered_bytes.available_permits(), MAX_BUFFERED_BYTES);
    }
}
