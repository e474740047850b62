//! Loads everything that is needed to serve a model. The weights load last, so that other errors are reported early.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use sgr_engine::{Engine, EngineOptions};
use sgr_executor::Executor;
use sgr_grammar::MaskCache;
use sgr_model::{LoadError, LoadOptions, ModelConfig, Weights};

use crate::api::{GrammarCache, RequestMetrics};
use crate::cli::{Args, LoadFormat};
use crate::files::{ModelFiles, read_text};
use crate::generation_config::GenerationConfig;
use crate::text::{ChatTemplate, Tokenizer, TokenizerConfig};

const MASK_CACHE_BYTES: usize = 128 << 20;

/// The type of [`sgr_model::load_model`].
pub type ExecutorLoader = fn(&ModelConfig, &Weights, &LoadOptions) -> Result<Box<dyn Executor>, LoadError>;

pub struct ServedModel {
    /// Never empty.
    pub names: Vec<String>,
    pub defaults: GenerationConfig,
    pub tokenizer: Tokenizer,
    pub template: Option<ChatTemplate>,
    pub mask_cache: Arc<MaskCache>,
    pub grammar_cache: GrammarCache,
    pub request_metrics: RequestMetrics,
    pub engine: Engine,
}

impl ServedModel {
    /// The model name in responses.
    pub fn get_primary_name(&self) -> &str {
        &self.names[0]
    }

    pub async fn from_args(args: &Args, load_executor: ExecutorLoader) -> Result<Self> {
        let files = ModelFiles::from_name(args.get_model(), args.revision.as_deref(), "config.json").await?;
        let config = ModelConfig::from_file(&files.require_file("config.json").await?)?;
        let max_model_len = args.get_max_model_len().unwrap_or(config.max_position_embeddings);
        ensure!(
            max_model_len <= config.max_position_embeddings,
            "--max-model-len is {max_model_len}, but the model's max_position_embeddings is {}",
            config.max_position_embeddings
        );
        let defaults = GenerationConfig::new(&files.read_json_or_default("generation_config.json").await?)
            .with_context(|| format!("cannot apply generation_config.json of {}", args.get_model()))?;

        let tokenizer_files = match &args.tokenizer {
            Some(name) => &ModelFiles::from_name(name, None, "tokenizer_config.json").await?,
            None => &files,
        };
        let tokenizer_config: TokenizerConfig =
            tokenizer_files.read_json_or_default("tokenizer_config.json").await?;
        let tokenizer = Tokenizer::from_file(
            &tokenizer_files.require_file("tokenizer.json").await?,
            &tokenizer_config,
            config.vocab_size,
            &[&defaults.eos_token_ids[..], &config.eos_token_ids].concat(),
        )?;
        let source = match &args.chat_template {
            Some(argument) => Some(read_template_argument(argument)?),
            None => tokenizer_files.read_optional_text("chat_template.jinja").await?,
        };
        let template = ChatTemplate::from_source_or_config(source, &tokenizer_config)
            .context("cannot use the chat template")?;
        if template.is_none() {
            tracing::warn!("the tokenizer has no chat template, so only /v1/completions will work");
        }

        let weights = match args.load_format {
            LoadFormat::Auto | LoadFormat::Safetensors => {
                Weights::Safetensors(files.find_weight_files().await?)
            }
            LoadFormat::Dummy => Weights::Dummy,
        };
        let mut redownloaded_paths = Vec::new();
        let engine = loop {
            let error = match start_engine(args, &config, &weights, max_model_len, &tokenizer, load_executor)
            {
                Ok(engine) => break engine,
                Err(error) => error,
            };
            match error.downcast_ref() {
                Some(LoadError::Safetensors { path, .. })
                    if !redownloaded_paths.contains(path) && files.redownload_file(path).await? =>
                {
                    redownloaded_paths.push(path.clone())
                }
                _ => return Err(error),
            }
        };
        Ok(Self {
            names: args.get_served_names(),
            mask_cache: Arc::new(MaskCache::new(tokenizer.vocabulary().clone(), MASK_CACHE_BYTES)),
            grammar_cache: GrammarCache::new(),
            request_metrics: RequestMetrics::default(),
            defaults,
            tokenizer,
            template,
            engine,
        })
    }
}

/// As in vLLM, `--chat-template` is either a path or the template itself.
fn read_template_argument(argument: &str) -> Result<String> {
    if argument.contains("{{") || argument.contains("{%") {
        return Ok(argument.to_owned());
    }
    read_text(Path::new(argument)).context("cannot use --chat-template")
}

fn start_engine(
    args: &Args,
    config: &ModelConfig,
    weights: &Weights,
    max_model_len: usize,
    tokenizer: &Tokenizer,
    load_executor: ExecutorLoader,
) -> Result<Engine> {
    let device = args.device.resolve_device(args.kernels)?;
    let options = EngineOptions {
        max_sequences: args.get_max_sequences(device),
        max_batch_tokens: args.get_max_batch_tokens(device),
        enable_drafting: !args.no_drafting,
        enable_prefix_caching: args.is_prefix_caching_enabled(),
        max_requests: args.get_max_requests(device),
        ..EngineOptions::new(tokenizer.vocabulary().eos_token_ids().to_vec())
    };
    let load_options = LoadOptions {
        dtype: args.dtype,
        device,
        max_sequence_len: max_model_len,
        max_sequences: options.max_sequences.get(),
        max_batch_tokens: options.max_batch_tokens.get(),
        gpu_memory_utilization: args.gpu_memory_utilization,
        kernels: args.kernels,
        enforce_eager: args.enforce_eager,
        shared_prefix_attention: !args.disable_cascade_attn,
        kv_cache_bytes: args.kv_cache_memory_bytes.map(NonZeroUsize::get),
    };
    Ok(Engine::spawn_thread(load_executor(config, weights, &load_options)?, options)?)
}
