//! Checks each kernel and each fast path against its reference, on the device that will run them.
//!
//! Each small random model has only one or two of the served model's dimensions, which keeps the check fast.

mod lockstep;
mod script;

use candle_core::Device;

use self::lockstep::LockstepOps;
use self::script::Script;
use crate::backends::device::Accelerator;
use crate::backends::gpu::{FastPath, GpuOps};
use crate::backends::reference::ReferenceOps;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::config::HeadConfig;
use crate::compute::thread_pool::ThreadPool;
use crate::model::builder::build_runner;
use crate::model::runner::ModelRunner;
use crate::options::Precision;
use crate::{DeviceChoice, LoadError, LoadOptions, ModelConfig};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct KernelCheck {
    /// A kernel, or a fast path.
    pub kernel: String,
    /// `None` if it agrees with its reference.
    #[serde(rename = "fault")]
    pub error: Option<String>,
}

/// Runs the server's startup check for this model: on a GPU, or for [`DeviceChoice::Cpu`] on the emulator.
pub fn check_kernels(config: &ModelConfig, device: DeviceChoice) -> Result<Vec<KernelCheck>, LoadError> {
    let accelerator = Accelerator::select_gpu_or_emulator(device)?;
    let checker = KernelChecker::new(&accelerator, config);
    let mut checks = checker.check_required_kernels()?;
    let fast_path_errors = checker.check_fast_paths(&script::OPTIONS)?.into_iter();
    checks.extend(fast_path_errors.map(|(path, error)| KernelCheck { kernel: path.to_string(), error }));
    Ok(checks)
}

/// Checks one layer and the LM head with all of the model's sizes and every fast path, which is too slow for startup.
pub fn check_full_size_layer(
    config: &ModelConfig,
    device: DeviceChoice,
) -> Result<Vec<KernelCheck>, LoadError> {
    let accelerator = Accelerator::select_gpu_or_emulator(device)?;
    let paths = FastPath::list_available(accelerator.create_runtime()?.get_properties(), &script::OPTIONS);
    let model = TestModel::new(ModelConfig { layer_count: 1, has_tied_embeddings: true, ..config.clone() });
    KernelChecker::new(&accelerator, config).run_in_lockstep(&[model], &paths, &script::ALL_ROW_COUNTS)
}

/// Returns the fast paths that may be used. A failed required kernel is an error, since it has no fallback.
pub(crate) fn run_startup_check(
    accelerator: &Accelerator,
    config: &ModelConfig,
    options: &LoadOptions,
) -> Result<Vec<FastPath>, LoadError> {
    let checker = KernelChecker::new(accelerator, config);
    for KernelCheck { kernel, error } in checker.check_required_kernels()? {
        error.map_or(Ok(()), |error| Err(LoadError::KernelCheckFailed { kernel, message: error }))?;
    }
    let mut passed_paths = Vec::new();
    for (path, error) in checker.check_fast_paths(options)? {
        match error {
            Some(error) => tracing::warn!("{path} is off, because it failed its startup check: {error}"),
            None => passed_paths.push(path),
        }
    }
    Ok(passed_paths)
}

/// A small model, and how its work is divided.
#[derive(Clone)]
struct TestModel {
    config: ModelConfig,
    /// With few SMs each block loops over many tiles. With many SMs the work is split between blocks.
    uses_one_sm: bool,
}

impl TestModel {
    fn new(config: ModelConfig) -> Self {
        Self { config, uses_one_sm: false }
    }

    fn with_one_sm(&self) -> Self {
        Self { uses_one_sm: true, ..self.clone() }
    }
}

struct KernelChecker<'a> {
    accelerator: &'a Accelerator,
    /// Each model has the dimension that its field names from the served model.
    heads: TestModel,
    hidden_size: TestModel,
    intermediate_size: TestModel,
    vocab_size: TestModel,
}

impl<'a> KernelChecker<'a> {
    fn new(accelerator: &'a Accelerator, config: &ModelConfig) -> Self {
        let small_config = ModelConfig {
            vocab_size: 1001,
            hidden_size: 72,
            intermediate_size: 40,
            layer_count: 2,
            heads: HeadConfig { query_head_count: 1, kv_head_count: 1, ..config.heads },
            has_tied_embeddings: true,
            ..config.clone()
        };
        Self {
            accelerator,
            heads: TestModel::new(ModelConfig { heads: config.heads, ..small_config.clone() }),
            hidden_size: TestModel::new(ModelConfig {
                hidden_size: config.hidden_size,
                vocab_size: 101,
                ..small_config.clone()
            }),
            intermediate_size: TestModel::new(ModelConfig {
                intermediate_size: config.intermediate_size,
                layer_count: 1,
                ..small_config.clone()
            }),
            vocab_size: TestModel::new(ModelConfig { vocab_size: config.vocab_size, ..small_config }),
        }
    }

    fn check_required_kernels(&self) -> Result<Vec<KernelCheck>, LoadError> {
        let Self { heads, hidden_size, intermediate_size, vocab_size, .. } = self;
        let models = [
            heads.clone(),
            heads.with_one_sm(),
            hidden_size.clone(),
            intermediate_size.clone(),
            vocab_size.clone(),
        ];
        let mut checks = self.run_in_lockstep(&models, &[], &script::EVERY_BATCH_KIND)?;
        let [overlapped, serial] = [true, false].map(|is_overlap_enabled| {
            script::run_decoding(&mut self.create_runner(&[])?, is_overlap_enabled)
        });
        checks.push(KernelCheck {
            kernel: "overlap".into(),
            error: script::find_row_mismatch(&overlapped?, &serial?),
        });
        Ok(checks)
    }

    /// Each fast path that the device and `options` allow, with its error if it fails.
    fn check_fast_paths(&self, options: &LoadOptions) -> Result<Vec<(FastPath, Option<String>)>, LoadError> {
        let (mut errors, mut passed_paths) = (Vec::new(), Vec::new());
        for path in FastPath::list_available(self.accelerator.create_runtime()?.get_properties(), options) {
            // A launch that the device rejects fails only this path. If the device is lost, loading fails next.
            let error =
                self.check_fast_path(path, &passed_paths).unwrap_or_else(|error| Some(error.to_string()));
            passed_paths.extend(error.is_none().then_some(path));
            errors.push((path, error));
        }
        Ok(errors)
    }

    /// `passed_paths` are the fast paths that have passed so far.
    fn check_fast_path(
        &self,
        path: FastPath,
        passed_paths: &[FastPath],
    ) -> Result<Option<String>, LoadError> {
        Ok(match path {
            FastPath::SkinnyGemm { row_capacity } => {
                let models = [self.hidden_size.clone(), self.intermediate_size.with_one_sm()];
                // An odd row count, which only this capacity serves.
                let step = [(row_capacity / 2, row_capacity / 2), (3, 3)];
                self.find_mismatch(&models, &[path], &Script { shared_len: 0, steps: &[step] })?
            }
            FastPath::SharedPrefixAttention => {
                self.find_mismatch(std::slice::from_ref(&self.heads), &[path], &script::SHARED_PREFIX)?
            }
            // These affect only a whole pass, and must not change its results.
            FastPath::DependentLaunch | FastPath::Graphs => {
                let [actual, expected] = [&[passed_paths, &[path]].concat(), passed_paths].map(|paths| {
                    let mut runner = self.create_runner(paths)?;
                    let row_results = script::REPEATED_SIZES.run_steps(&mut runner)?;
                    Ok::<_, LoadError>([row_results, script::run_decoding(&mut runner, true)?].concat())
                });
                script::find_row_mismatch(&actual?, &expected?)
            }
        })
    }

    fn create_runner(&self, paths: &[FastPath]) -> Result<ModelRunner<GpuOps>, LoadError> {
        let ops = self.create_ops(&self.hidden_size, paths)?;
        build_runner(ops, &self.hidden_size.config, Checkpoint::RandomForChecks, &script::OPTIONS)
    }

    fn create_ops(&self, model: &TestModel, paths: &[FastPath]) -> Result<GpuOps, LoadError> {
        let mut ops = GpuOps::new(self.accelerator.create_runtime()?, &model.config, &script::OPTIONS)?;
        if model.uses_one_sm {
            ops.use_one_sm();
        }
        ops.set_fast_paths(paths);
        Ok(ops)
    }

    fn run_in_lockstep(
        &self,
        models: &[TestModel],
        paths: &[FastPath],
        script: &Script<'_>,
    ) -> Result<Vec<KernelCheck>, LoadError> {
        models.iter().try_fold(Vec::new(), |checks, model| {
            // Each operation is submitted by itself, so there is no pass to capture as a graph.
            let gpu = self.create_ops(model, &FastPath::Graphs.remove_from(paths))?;
            let reference =
                ReferenceOps::new(&model.config, Precision::F32, Device::Cpu, ThreadPool::new(1)?);
            let mut runner = build_runner(
                LockstepOps { gpu, reference, checks },
                &model.config,
                Checkpoint::RandomForChecks,
                &script::OPTIONS,
            )?;
            script.run_steps(&mut runner)?;
            Ok(runner.ops.checks)
        })
    }

    fn find_mismatch(
        &self,
        models: &[TestModel],
        paths: &[FastPath],
        script: &Script<'_>,
    ) -> Result<Option<String>, LoadError> {
        let mut checks = self.run_in_lockstep(models, paths, script)?.into_iter();
        Ok(checks.find_map(|KernelCheck { kernel, error }| Some(format!("in `{kernel}`, {}", error?))))
    }
}
