//! The options for loading a model.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoadOptions {
    pub dtype: DtypeChoice,
    pub device: DeviceChoice,
    /// The most positions in one sequence. At most the model's `max_position_embeddings`.
    pub max_sequence_len: usize,
    /// The most sequences that run at once, which bounds the default size of the KV cache.
    pub max_sequences: usize,
    /// The most new tokens in one step.
    pub max_batch_tokens: usize,
    /// `None` sizes the KV cache for the device.
    pub kv_cache_bytes: Option<usize>,
    /// The fraction of a GPU's memory to fill, if not the default.
    pub gpu_memory_utilization: Option<f64>,
    pub kernels: KernelChoice,
    /// Turns CUDA graphs off.
    pub enforce_eager: bool,
    /// Whether a GPU may read a prefix once for all the sequences of a batch that share it.
    pub shared_prefix_attention: bool,
}

/// The minimum of `max_logit_rows`, so that draft tokens fit even when `max_sequences` is small.
const MIN_LOGIT_ROWS: usize = 64;

impl LoadOptions {
    pub(crate) fn get_max_logit_rows(&self) -> usize {
        self.max_sequences.max(MIN_LOGIT_ROWS).min(self.max_batch_tokens)
    }

    /// The other options get their defaults.
    pub const fn new(max_sequence_len: usize, max_sequences: usize, max_batch_tokens: usize) -> Self {
        Self {
            dtype: DtypeChoice::Auto,
            device: DeviceChoice::Auto,
            max_sequence_len,
            max_sequences,
            max_batch_tokens,
            kv_cache_bytes: None,
            gpu_memory_utilization: None,
            kernels: KernelChoice::Auto,
            enforce_eager: false,
            shared_prefix_attention: true,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KernelChoice {
    /// The optimized kernels, if they support the model.
    #[default]
    Auto,
    /// Plain candle calls.
    Reference,
    /// The CUDA kernels on the CPU, very slowly. It needs the feature `host-kernels`.
    Emulated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DtypeChoice {
    /// bfloat16 on a GPU and for bfloat16 checkpoints. Otherwise float32, which is lossless.
    #[default]
    Auto,
    Bfloat16,
    Float32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The first GPU if this build can use one, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

/// The type of the weights and of the KV cache, once `auto` is resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    Bf16,
    F32,
}

impl Precision {
    pub fn size_in_bytes(self) -> usize {
        match self {
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not implemented: use {choices}")]
pub struct UnknownChoice {
    value: String,
    choices: &'static str,
}

impl FromStr for DtypeChoice {
    type Err = UnknownChoice;

    fn from_str(text: &str) -> Result<Self, UnknownChoice> {
        match text {
            "auto" => Ok(Self::Auto),
            "bfloat16" => Ok(Self::Bfloat16),
            "float32" | "float" => Ok(Self::Float32),
            _ => Err(UnknownChoice { value: text.into(), choices: "auto, bfloat16 or float32" }),
        }
    }
}

impl FromStr for KernelChoice {
    type Err = UnknownChoice;

    fn from_str(text: &str) -> Result<Self, UnknownChoice> {
        match text {
            "auto" => Ok(Self::Auto),
            "reference" => Ok(Self::Reference),
            "emulated" => Ok(Self::Emulated),
            _ => Err(UnknownChoice { value: text.into(), choices: "auto, reference or emulated" }),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = UnknownChoice;

    fn from_str(text: &str) -> Result<Self, UnknownChoice> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse::<u16>().ok()))
                .map(|ordinal| Self::Cuda(ordinal.into()))
                .ok_or_else(|| UnknownChoice { value: text.into(), choices: "auto, cpu, cuda or cuda:N" }),
        }
    }
}

impl fmt::Display for DtypeChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Bfloat16 => Precision::Bf16.fmt(f),
            Self::Float32 => Precision::F32.fmt(f),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bfloat16",
            Self::F32 => "float32",
        })
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(0) => f.write_str("cuda"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}
