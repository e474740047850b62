//! The command line. Flags have vLLM's names and meanings.

mod vllm;

use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use axum::http::HeaderValue;
use clap::builder::NonEmptyStringValueParser;
use clap::{ArgGroup, Parser, Subcommand, ValueEnum};
use sgr_model::{DeviceChoice, DtypeChoice, KernelChoice};

use crate::check::CheckArgs;
use crate::eval::EvalArgs;

/// An OpenAI-compatible inference server whose outputs follow their JSON Schema.
#[derive(Debug, Parser)]
#[command(name = "sgr-serve", version, args_override_self = true, max_term_width = 110)]
#[command(after_help = "A flag may be written with underscores, as in --max_model_len.")]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
#[command(group = ArgGroup::new("source").required(true).args(["positional_model", "model"]))]
pub struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,

    /// The same as --model
    #[arg(value_name = "MODEL")]
    positional_model: Option<String>,

    /// A Hugging Face id, such as Qwen/Qwen2.5-7B-Instruct, or a directory
    #[arg(long, value_name = "ID|DIR", help_heading = "Model")]
    model: Option<String>,

    /// Where the tokenizer and chat template come from [default: the model]
    #[arg(long, value_name = "ID|DIR", help_heading = "Model")]
    pub(crate) tokenizer: Option<String>,

    /// A Jinja chat template, or its file [default: the tokenizer's]
    #[arg(long, value_name = "FILE|TEXT", help_heading = "Model")]
    pub(crate) chat_template: Option<String>,

    /// The model's branch, tag or commit on the hub [default: main]
    #[arg(long, help_heading = "Model")]
    pub(crate) revision: Option<String>,

    /// The type of the weights: auto, bfloat16 or float32
    #[arg(long, default_value = "auto", help_heading = "Model")]
    pub(crate) dtype: DtypeChoice,

    /// Where the model runs: auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", help_heading = "Model")]
    pub(crate) device: DeviceChoice,

    /// The kernels to run: auto, reference (unoptimized), or emulated (the GPU kernels, on the CPU)
    #[arg(long, default_value = "auto", help_heading = "Model")]
    pub(crate) kernels: KernelChoice,

    /// Launch a GPU's kernels one by one, with no CUDA graphs
    #[arg(long, help_heading = "Model")]
    pub(crate) enforce_eager: bool,

    /// Replay CUDA graphs [default]
    #[arg(long, overrides_with = "enforce_eager", help_heading = "Model")]
    no_enforce_eager: bool,

    /// On a GPU, read a prefix for each sequence that shares it, and not once for all of them
    #[arg(long, help_heading = "Model")]
    pub(crate) disable_cascade_attn: bool,

    /// Read a shared prefix once for the batch [default]
    #[arg(long, overrides_with = "disable_cascade_attn", help_heading = "Model")]
    no_disable_cascade_attn: bool,

    /// Where the weights come from; dummy makes seeded random ones from config.json alone
    #[arg(long, value_enum, default_value = "auto", help_heading = "Model")]
    pub(crate) load_format: LoadFormat,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    pub(crate) host: String,

    /// The port to listen on; 0 selects a free one
    #[arg(long, default_value_t = 8000, help_heading = "Server")]
    pub(crate) port: u16,

    /// The model's names in the API; responses use the first [default: the value of --model]
    #[arg(long, value_name = "NAME", num_args = 1.., help_heading = "Server")]
    served_model_name: Vec<String>,

    /// Keys, one of which a request must send as a bearer token [default: none is needed]
    #[arg(long, value_name = "KEY", num_args = 1.., help_heading = "Server")]
    #[arg(env = "VLLM_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) api_key: Vec<String>,

    /// The origins whose web pages may call the API, such as https://app.example.com, or * [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_parser = vllm::parse_origins, help_heading = "Server")]
    allowed_origins: Vec<Arc<[HeaderValue]>>,

    /// How long open requests may take to finish, after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value_t = 25, help_heading = "Server")]
    pub(crate) shutdown_timeout: u32,

    /// The maximum tokens in a prompt and its output together, such as 8192 or 8K [default: the model's context
    /// length]
    #[arg(long, value_name = "TOKENS", value_parser = vllm::parse_count, help_heading = "Capacity")]
    max_model_len: Option<NonZeroUsize>,

    /// The maximum number of running requests; others wait [default: 256 on a GPU, 32 on a CPU]
    #[arg(long, value_name = "COUNT", help_heading = "Capacity")]
    max_num_seqs: Option<NonZeroUsize>,

    /// The maximum number of running and waiting requests; others get a 429 [default: --max-num-seqs plus 1024]
    #[arg(long, value_name = "COUNT", help_heading = "Capacity")]
    max_num_queued_reqs: Option<NonZeroU32>,

    /// The maximum tokens in one forward pass [default: 4096 on a GPU, 512 on a CPU]
    #[arg(long, value_name = "TOKENS", value_parser = vllm::parse_count, help_heading = "Capacity")]
    max_num_batched_tokens: Option<NonZeroUsize>,

    /// The fraction of GPU memory to use for the weights and the KV cache [default: 0.9]
    #[arg(long, value_name = "FRACTION", help_heading = "Capacity")]
    pub(crate) gpu_memory_utilization: Option<f64>,

    /// The size of the KV cache [default: sized for the device]
    #[arg(long, value_name = "BYTES", value_parser = vllm::parse_count, help_heading = "Capacity")]
    pub(crate) kv_cache_memory_bytes: Option<NonZeroUsize>,

    /// Reuse the KV cache of prompts with a common prefix [default]
    #[arg(long, overrides_with = "no_enable_prefix_caching", help_heading = "Capacity")]
    enable_prefix_caching: bool,

    /// Compute every prompt in full
    #[arg(long, help_heading = "Capacity")]
    no_enable_prefix_caching: bool,

    /// Disable speculative decoding, and sample one token per sequence in each step
    #[arg(long, help_heading = "Capacity")]
    pub(crate) no_drafting: bool,

    #[command(flatten)]
    _ignored_vllm_args: vllm::IgnoredVllmArgs,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Check that a schema can be enforced and that it accepts some instances, without a model
    Check(CheckArgs),
    /// Run labeled cases against any OpenAI-compatible server, and score the responses
    Eval(Box<EvalArgs>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LoadFormat {
    Auto,
    Safetensors,
    Dummy,
}

impl Args {
    /// Parses the process's arguments, or exits with a message.
    pub fn from_command_line() -> Self {
        Self::parse_from(vllm::normalize_args(std::env::args_os()))
    }

    pub(crate) fn get_allowed_origins(&self) -> Arc<[HeaderValue]> {
        self.allowed_origins.concat().into()
    }

    pub(crate) fn get_served_names(&self) -> Vec<String> {
        if self.served_model_name.is_empty() {
            vec![self.get_model().to_owned()]
        } else {
            self.served_model_name.clone()
        }
    }

    pub(crate) fn get_max_model_len(&self) -> Option<usize> {
        self.max_model_len.map(NonZeroUsize::get)
    }

    pub(crate) fn get_model(&self) -> &str {
        self.model.as_deref().or(self.positional_model.as_deref()).expect("clap requires one of the two")
    }

    pub(crate) fn is_prefix_caching_enabled(&self) -> bool {
        !self.no_enable_prefix_caching
    }

    pub(crate) fn get_max_sequences(&self, device: DeviceChoice) -> NonZeroUsize {
        self.max_num_seqs.unwrap_or(choose_default(device, 256, 32))
    }

    pub(crate) fn get_max_requests(&self, device: DeviceChoice) -> usize {
        self.max_num_queued_reqs
            .map_or(self.get_max_sequences(device).get().saturating_add(1024), |count| count.get() as usize)
    }

    /// Decoding sequences stall for the duration of a step, and a CPU takes far longer per token.
    pub(crate) fn get_max_batch_tokens(&self, device: DeviceChoice) -> NonZeroUsize {
        self.max_num_batched_tokens.unwrap_or(choose_default(device, 4096, 512))
    }
}

/// `device` comes from [`DeviceChoice::resolve`], so that a CUDA build which finds no GPU gets the CPU's limits.
fn choose_default(device: DeviceChoice, gpu_default: usize, cpu_default: usize) -> NonZeroUsize {
    let default = if matches!(device, DeviceChoice::Cuda(_)) { gpu_default } else { cpu_default };
    NonZeroUsize::new(default).expect("the defaults are not zero")
}
