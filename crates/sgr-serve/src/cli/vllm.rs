//! Compatibility with vLLM command lines: ignored flags, value formats and flag spellings.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::http::HeaderValue;
use reqwest::Url;
use serde::Deserialize;

const BACKENDS: [&str; 5] = ["auto", "xgrammar", "guidance", "outlines", "lm-format-enforcer"];

/// Each flag accepts only the values that match this server's fixed behavior.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Accepted from vLLM, with no effect")]
pub struct IgnoredVllmArgs {
    /// Tool calling is always enabled
    #[arg(long)]
    enable_auto_tool_choice: bool,

    /// Tool calls are always in this format
    #[arg(long, value_name = "FORMAT", value_parser = ["hermes"])]
    tool_call_parser: Option<String>,

    /// The built-in grammar backend is always used
    #[arg(long = "structured-outputs-config.backend", visible_alias = "guided-decoding-backend")]
    #[arg(value_name = "NAME", value_parser = BACKENDS, hide_possible_values = true)]
    backend: Option<String>,

    /// The same, as {"backend": NAME}
    #[arg(long, value_name = "JSON", value_parser = parse_backend_json)]
    structured_outputs_config: Option<String>,

    /// A model runs on one device
    #[arg(long, visible_alias = "pipeline-parallel-size", value_name = "COUNT", value_parser = ["1"])]
    tensor_parallel_size: Option<String>,

    /// The KV cache is never quantized
    #[arg(long, value_name = "TYPE", value_parser = ["auto"])]
    kv_cache_dtype: Option<String>,

    /// The tokenizer is always tokenizer.json
    #[arg(long, value_name = "MODE", value_parser = ["auto", "hf"])]
    tokenizer_mode: Option<String>,

    /// The model's sampling defaults always apply
    #[arg(long, value_name = "SOURCE", value_parser = ["auto"])]
    generation_config: Option<String>,

    /// Statistics are never logged
    #[arg(long)]
    disable_log_stats: bool,

    /// A model's own code is never needed
    #[arg(long)]
    trust_remote_code: bool,

    /// Chunked prefill is always enabled
    #[arg(long)]
    enable_chunked_prefill: bool,

    /// Usage always includes cached_tokens
    #[arg(long)]
    enable_prompt_tokens_details: bool,

    /// Prompts are never logged
    #[arg(long, visible_alias = "no-enable-log-requests")]
    disable_log_requests: bool,
}

fn parse_backend_json(text: &str) -> Result<String, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Config {
        backend: Option<String>,
    }
    let config: Config = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let backend = config.backend.unwrap_or_else(|| BACKENDS[0].into());
    if BACKENDS.contains(&backend.as_str()) {
        Ok(backend)
    } else {
        Err(format!("the backends are {}", BACKENDS.join(", ")))
    }
}

/// Parses a count with an optional suffix: `k`, `m` and `g` are powers of 1000, and `K`, `M` and `G` of 1024.
pub fn parse_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    let units = [('k', 1e3), ('m', 1e6), ('g', 1e9), ('K', 1024.0), ('M', 1048576.0), ('G', 1073741824.0)];
    let count = match units.iter().find_map(|&(suffix, unit)| Some((text.strip_suffix(suffix)?, unit))) {
        Some((number, unit)) => number.parse().ok().map(|number: f64| (number * unit).round() as usize),
        None => text.parse().ok(),
    };
    count.and_then(NonZeroUsize::new).ok_or("expected a positive integer, such as 8192, 8k or 8K")
}

/// Parses an origin or a JSON list of origins, and normalizes each to the form that browsers send.
pub fn parse_origins(text: &str) -> Result<Arc<[HeaderValue]>, String> {
    let parse_origin = |text: String| {
        let url = Url::parse(&text).ok().filter(|url| url.has_host() && url.path() == "/");
        let origin =
            url.map(|url| url.origin().ascii_serialization()).or((text == "*").then(|| text.clone()));
        origin
            .and_then(|origin| origin.parse().ok())
            .ok_or(format!("{text} is not an origin, such as https://app.example.com"))
    };
    serde_json::from_str(text)
        .unwrap_or_else(|_| vec![text.to_owned()])
        .into_iter()
        .map(parse_origin)
        .collect()
}

/// Removes vLLM's `serve` subcommand, and rewrites each flag to its long form with hyphens.
pub fn normalize_args(arguments: impl Iterator<Item = OsString>) -> impl Iterator<Item = OsString> {
    let arguments =
        arguments.enumerate().filter(|(index, argument)| (*index, argument.to_str()) != (1, Some("serve")));
    arguments.map(|(_, argument)| match argument.to_str().filter(|text| text.starts_with("--")) {
        Some(flag) => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            (name.replace('_', "-") + value).into()
        }
        None if argument == "-tp" => "--tensor-parallel-size".into(),
        None if argument == "-pp" => "--pipeline-parallel-size".into(),
        None => argument,
    })
}
