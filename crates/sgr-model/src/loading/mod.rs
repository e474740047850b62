//! Checks the options, builds the model runner for a device, and sizes its KV cache.

pub(crate) mod check;
mod memory_budget;
mod tuning;

use candle_core::Device;
use sgr_executor::Executor;

use self::check::run_startup_check;
use self::memory_budget::MemoryBudget;
use self::tuning::select_fast_paths;
use crate::backends::cpu::CpuOps;
use crate::backends::device::Accelerator;
use crate::backends::gpu::{FastPath, GpuOps, check_kernel_support};
use crate::backends::reference::{MAX_TENSOR_VALUES, ReferenceOps};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::host_tensor::DType;
use crate::compute::simd::Isa;
use crate::compute::thread_pool::ThreadPool;
use crate::model::builder::{MAX_COUNT, build_runner, build_runner_without_cache, compute_kv_page_count};
use crate::model::input_batch::PAGE_SIZE;
use crate::model::ops::Ops;
use crate::model::runner::ModelRunner;
use crate::options::Precision;
use crate::{DtypeChoice, KernelChoice, LoadError, LoadOptions, ModelConfig, Weights};

/// Loads a model onto the chosen device, and logs which one that is.
pub fn load_model(
    config: &ModelConfig,
    weights: &Weights,
    options: &LoadOptions,
) -> Result<Box<dyn Executor>, LoadError> {
    check_options(config, options)?;
    let checkpoint = Checkpoint::from_weights(weights)?;
    let (create_pool, uses_reference_kernels) = (
        || ThreadPool::new(std::thread::available_parallelism().map_or(1, usize::from)),
        options.kernels == KernelChoice::Reference,
    );
    let accelerator = Accelerator::select_device(options.device, options.kernels)?;
    let checkpoint_dtype = checkpoint.get_matrix_dtype().unwrap_or(config.declared_dtype);
    let precision = choose_precision(options.dtype, checkpoint_dtype, accelerator.is_some());
    if options.gpu_memory_utilization.is_some() && (accelerator.is_none() || options.kv_cache_bytes.is_some())
    {
        tracing::warn!("--gpu-memory-utilization has no effect on the CPU, or with --kv-cache-memory-bytes");
    }
    let runner: Box<dyn Executor> = match accelerator {
        None if uses_reference_kernels => {
            tracing::info!("running on cpu in {precision}, with the reference kernels");
            let ops = ReferenceOps::new(config, precision, Device::Cpu, create_pool()?);
            Box::new(build_runner(ops, config, checkpoint, options)?)
        }
        None => {
            let (isa, pool) = (Isa::detect_best(), create_pool()?);
            tracing::info!("running on cpu ({} threads, {isa}) in {precision}", pool.get_thread_count());
            Box::new(build_runner(CpuOps::new(config, precision, isa, pool), config, checkpoint, options)?)
        }
        Some(accelerator) => match (check_kernel_support(config, precision), accelerator.get_candle_device())
        {
            (None, _) if !uses_reference_kernels => {
                tracing::info!("running on {} in {precision}", accelerator.get_name());
                let fast_paths = run_startup_check(&accelerator, config, options)?;
                Box::new(load_with_kernels(&accelerator, config, checkpoint, options, &fast_paths)?)
            }
            (reason, None) => return Err(LoadError::KernelsUnsupported(reason.unwrap_or_default())),
            (reason, Some(device)) => {
                tracing::info!(
                    "running on {} in {precision}, with the reference kernels",
                    accelerator.get_name()
                );
                if let Some(reason) = reason.filter(|_| !uses_reference_kernels) {
                    tracing::warn!("this is many times slower than the CUDA kernels, but {reason}");
                }
                let mut budget = MemoryBudget::new(&accelerator, options)?;
                budget.reserved_workspace_bytes =
                    ReferenceOps::estimate_workspace_bytes(config, options.max_batch_tokens);
                budget.max_kv_bytes = 2 * config.layer_count * MAX_TENSOR_VALUES * precision.size_in_bytes();
                budget
                    .check_weights_fit(config.count_parameters().saturating_mul(precision.size_in_bytes()))?;
                let ops = ReferenceOps::new(config, precision, device, create_pool()?);
                Box::new(build_runner_within_budget(ops, config, checkpoint, options, &budget, |_| Ok(()))?)
            }
        },
    };
    let limits = runner.get_limits();
    tracing::info!("the KV cache holds up to {} tokens", limits.page_count * limits.page_size);
    Ok(runner)
}

/// Uses those of `fast_paths` that are faster on this device.
pub(crate) fn load_with_kernels(
    accelerator: &Accelerator,
    config: &ModelConfig,
    checkpoint: Checkpoint,
    options: &LoadOptions,
    fast_paths: &[FastPath],
) -> Result<ModelRunner<GpuOps>, LoadError> {
    let budget = MemoryBudget::new(accelerator, options)?;
    let ops = GpuOps::new(accelerator.create_runtime()?, config, options)?;
    budget.check_weights_fit(config.count_parameters().saturating_mul(Precision::Bf16.size_in_bytes()))?;
    let tune_runner = |runner: &mut _| select_fast_paths(runner, fast_paths, options);
    build_runner_within_budget(ops, config, checkpoint, options, &budget, tune_runner)
}

/// Builds a runner whose KV cache takes the memory that remains after warm-up. `tune_runner` runs before the warm-up.
fn build_runner_within_budget<O: Ops>(
    ops: O,
    config: &ModelConfig,
    checkpoint: Checkpoint,
    options: &LoadOptions,
    budget: &MemoryBudget<'_>,
    tune_runner: impl FnOnce(&mut ModelRunner<O>) -> Result<(), LoadError>,
) -> Result<ModelRunner<O>, LoadError> {
    let (mut runner, page_bytes) = build_runner_without_cache(ops, config, checkpoint, options)?;
    // A cache that cannot fit now will not fit after the warm-up, which needs part of it.
    compute_kv_page_count(options, page_bytes, Some(budget.get_available_kv_bytes(0)?))?;
    let max_token_count = options.max_batch_tokens.min(options.max_sequence_len);
    runner.allocate_pages(max_token_count.div_ceil(PAGE_SIZE))?;
    tune_runner(&mut runner)?;
    runner.warm_up(max_token_count)?;
    let device_available_bytes =
        budget.get_available_kv_bytes(max_token_count.div_ceil(PAGE_SIZE) * page_bytes)?;
    runner.allocate_pages(compute_kv_page_count(options, page_bytes, Some(device_available_bytes))?)?;
    // Graphs hold the addresses of the pages, so they are captured again.
    runner.warm_up(max_token_count)?;
    Ok(runner)
}

fn check_options(config: &ModelConfig, options: &LoadOptions) -> Result<(), LoadError> {
    if let Some(utilization) =
        options.gpu_memory_utilization.filter(|utilization| !(f64::MIN_POSITIVE..=1.0).contains(utilization))
    {
        return Err(LoadError::UtilizationOutOfRange(utilization));
    }
    let limits = [
        ("--max-model-len", options.max_sequence_len, config.max_position_embeddings),
        ("--max-num-seqs", options.max_sequences, MAX_COUNT),
        ("--max-num-batched-tokens", options.max_batch_tokens, MAX_COUNT),
    ];
    match limits.into_iter().find(|&(_, value, limit)| !(1..=limit).contains(&value)) {
        Some((option, value, limit)) => Err(LoadError::OptionOutOfRange { option, value, limit }),
        None => Ok(()),
    }
}

fn choose_precision(choice: DtypeChoice, checkpoint_dtype: DType, is_gpu: bool) -> Precision {
    match (choice, checkpoint_dtype) {
        (DtypeChoice::Auto | DtypeChoice::Bfloat16, DType::Bf16) => Precision::Bf16,
        (DtypeChoice::Float32, _) => Precision::F32,
        (DtypeChoice::Bfloat16, _) => {
            tracing::warn!("--dtype bfloat16 rounds these weights, which are stored more precisely");
            Precision::Bf16
        }
        (DtypeChoice::Auto, _) if is_gpu => {
            tracing::info!(
                "the weights are rounded to bfloat16, which the CUDA kernels need: --dtype float32 keeps them"
            );
            Precision::Bf16
        }
        (DtypeChoice::Auto, _) => {
            tracing::info!(
                "the weights are not bfloat16: --dtype bfloat16 rounds them, and takes half the memory"
            );
            Precision::F32
        }
    }
}
