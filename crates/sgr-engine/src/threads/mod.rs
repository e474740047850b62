//! The threads besides the engine's own.

pub(crate) mod batch_pool;
pub(crate) mod worker_pool;
