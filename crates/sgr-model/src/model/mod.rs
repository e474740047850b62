//! The model and its executor, independent of the backend.

pub(crate) mod builder;
pub(crate) mod input_batch;
pub(crate) mod ops;
pub(crate) mod rope;
pub(crate) mod runner;
pub(crate) mod synthetic_pass;
