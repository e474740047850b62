//! Host compute primitives, shared by the CPU backend, the host sampler and weight generation.

pub(crate) mod random;
pub(crate) mod simd;
pub(crate) mod thread_pool;
