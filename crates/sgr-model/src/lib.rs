//! The Qwen2 and Llama decoder of sgr-serve, on the CPU and on CUDA.
//!
//! [`load_model`] turns a [`ModelConfig`] and its [`Weights`] into an [`sgr_executor::Executor`]. The forward
//! pass is written once (`model::runner`) over a trait of operations (`model::ops`), which has three `backends`:
//! `reference`, in plain candle calls, and the optimized `cpu` and `gpu`, which are tested against it.

mod backends;
mod checkpoint;
mod compute;
mod error;
mod loading;
mod model;
mod options;
mod sampling;
#[cfg(test)]
mod tests;
pub mod timing;

pub use checkpoint::config::ModelConfig;
pub use checkpoint::{Weights, list_weight_files};
pub use error::LoadError;
pub use loading::check::{KernelCheck, check_full_size_layer, check_kernels};
pub use loading::load_model;
pub use options::{DeviceChoice, DtypeChoice, KernelChoice, LoadOptions, UnknownChoice};
