use std::fmt;
use std::path::PathBuf;

/// Why a model could not be loaded. Each message is complete, with its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: std::io::Error },
    #[error("{} is not valid: {cause}", path.display())]
    Json { path: PathBuf, cause: serde_json::Error },
    #[error("config.json has no `{0}`")]
    MissingSetting(&'static str),
    #[error("`{name}` is {value} in config.json, but must be {expected}")]
    InvalidSetting { name: &'static str, value: String, expected: String },
    #[error("`{name}` is {value} in config.json, which is not implemented: {hint}")]
    UnsupportedSetting { name: &'static str, value: String, hint: &'static str },
    #[error("{} names the shard {name:?}, which is not a file in the model directory", index.display())]
    ShardOutsideDirectory { index: PathBuf, name: String },
    #[error("{} is truncated or is not a safetensors file: {cause}", path.display())]
    Safetensors { path: PathBuf, cause: safetensors::SafeTensorError },
    #[error("the weights lack the tensor `{0}`")]
    MissingTensor(String),
    #[error("the weights hold the tensor `{0}`, which the model in config.json does not use")]
    UnexpectedTensor(String),
    #[error("the tensor `{0}` is in more than one file")]
    DuplicateTensor(String),
    #[error("the tensor `{name}` has the shape {actual:?}, but config.json implies {expected:?}")]
    TensorShape { name: String, actual: Vec<usize>, expected: Vec<usize> },
    #[error(
        "the tensor `{name}` is of type {actual}, which is not implemented: use BF16, F16 or F32 weights"
    )]
    TensorType { name: String, actual: safetensors::Dtype },
    #[error("{option} is {value}, but must be from 1 to {limit}")]
    OptionOutOfRange { option: &'static str, value: usize, limit: usize },
    #[error(
        "one sequence of {max_sequence_len} tokens needs {} of KV cache, but there is {}: lower --max-model-len \
         to {max_fitting_len} or less, or give the cache more with --kv-cache-memory-bytes or, on a GPU, \
         --gpu-memory-utilization",
        ByteSize(*required_bytes), ByteSize(*available_bytes)
    )]
    KvCacheTooSmall {
        max_sequence_len: usize,
        required_bytes: usize,
        available_bytes: usize,
        max_fitting_len: usize,
    },
    #[error(
        "the weights need {} and a step's workspace {}, but the server may use {} of the GPU's {} that are free: use a \
         smaller model, --dtype bfloat16, a lower --max-num-batched-tokens or a higher --gpu-memory-utilization",
        ByteSize(*weight_bytes), ByteSize(*workspace_bytes), ByteSize(*limit_bytes), ByteSize(*free_bytes)
    )]
    ModelTooLarge { weight_bytes: usize, workspace_bytes: usize, limit_bytes: usize, free_bytes: usize },
    #[error("--gpu-memory-utilization is {0}, but must be above 0 and at most 1")]
    UtilizationOutOfRange(f64),
    #[error("--kv-cache-memory-bytes is {}, but the GPU has only {} available", ByteSize(*requested_bytes), ByteSize(*available_bytes))]
    KvCacheTooLarge { requested_bytes: usize, available_bytes: usize },
    #[error("cannot allocate {}: {cause}", ByteSize(*bytes))]
    Allocation { bytes: usize, cause: std::io::Error },
    #[error("cannot start a worker thread: {0}")]
    Thread(std::io::Error),
    #[error("this build has no CUDA support: build it with `cargo build --release --features cuda`")]
    CudaNotBuilt,
    #[error("cannot use cuda:{ordinal}: {reason}")]
    CudaUnavailable { ordinal: usize, reason: String },
    #[error("this build has no emulated GPU: build it with `--features sgr-model/host-kernels`")]
    EmulatorNotBuilt,
    #[error("--kernels emulated runs on the CPU, but --device names a GPU")]
    EmulatedOnGpu,
    #[error("the CUDA kernels cannot run this model: {0}")]
    KernelsUnsupported(String),
    #[error("the startup check of `{kernel}` failed: {message}. --kernels reference runs without it, slowly")]
    KernelCheckFailed { kernel: String, message: String },
    #[error(transparent)]
    Step(#[from] sgr_executor::StepError),
    #[error("the device failed: {0}")]
    Device(candle_core::Error),
}

impl From<candle_core::Error> for LoadError {
    fn from(error: candle_core::Error) -> Self {
        Self::Device(error)
    }
}

/// Displays a byte count in binary units.
pub(crate) struct ByteSize(pub usize);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| self.0 >> shift > 0);
        match unit {
            Some((shift, name)) => write!(f, "{:.2} {name}", self.0 as f64 / f64::from(1 << shift)),
            None => write!(f, "{} bytes", self.0),
        }
    }
}
