//! Request scheduling and KV paging for sgr-serve.
//!
//! An [`Engine`] owns one thread, which sleeps while there is no work and otherwise runs steps on an
//! [`sgr_executor::Executor`]. Each step extends every running sequence: by one token and its drafts if it is
//! decoding, or by a chunk of its prompt. Requests join and leave between steps.
//!
//! The scheduler is plain data, and knows nothing of the executor, tensors or HTTP.

mod admission;
mod engine;
mod kv_cache;
mod metrics;
mod options;
mod request;
mod scheduler;
mod sequence;
mod spec_decode;
mod structured_output;
#[cfg(test)]
mod tests;
mod threads;

pub use engine::Engine;
pub use metrics::{LatencyHistogram, Metrics};
pub use options::EngineOptions;
pub use request::{
    AdmissionPermit, EngineEvent, FinishReason, GenerationError, OutputStream, OutputToken, Request,
    RequestError, RequestKind, RequestLimits, StopConditions,
};
pub use structured_output::deadline::CpuDeadline;
pub use structured_output::forced_completion::MAX_COMPLETION_BYTES;
pub use threads::worker_pool::{Priority, QueueFullError, WorkerPool};
