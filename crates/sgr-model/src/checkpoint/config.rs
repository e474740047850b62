//! Reads `config.json`, and rejects settings that the model does not implement.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::host_tensor::DType;
use crate::LoadError;

/// Sizes stay exact in an `f32`, as positions must, and far from overflowing when multiplied.
const MAX_SIZE: usize = 1 << 24;

/// The shape of a Qwen2 or Llama model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub eos_token_ids: Vec<u32>,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) layer_count: usize,
    pub(crate) heads: HeadConfig,
    pub(crate) has_qkv_bias: bool,
    pub(crate) has_tied_embeddings: bool,
    pub(crate) rms_norm_eps: f32,
    pub(crate) rope_theta: f32,
    /// The dtype in `config.json`. The dtype of a checkpoint's tensors takes precedence.
    pub(crate) declared_dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HeadConfig {
    pub query_head_count: usize,
    pub kv_head_count: usize,
    pub head_dim: usize,
}

impl HeadConfig {
    /// Query heads that share one KV head.
    pub fn get_group_size(self) -> usize {
        self.query_head_count / self.kv_head_count
    }

    pub fn get_query_width(self) -> usize {
        self.query_head_count * self.head_dim
    }

    pub fn get_kv_width(self) -> usize {
        self.kv_head_count * self.head_dim
    }

    pub fn get_score_scale(self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

impl ModelConfig {
    /// Reads a `config.json` as transformers 4 or 5 writes it.
    pub fn from_file(path: &Path) -> Result<Self, LoadError> {
        Self::from_settings(read_json(path)?)
    }

    pub(crate) fn from_settings(settings: Map<String, Value>) -> Result<Self, LoadError> {
        let settings = Settings(settings);
        let is_qwen2 = settings.is_qwen2()?;
        settings.require_standard_layers()?;
        let hidden_size = settings.parse_size("hidden_size", None)?;
        let layer_count = settings.parse_size("num_hidden_layers", None)?;
        settings.require_full_attention(layer_count)?;
        Ok(Self {
            vocab_size: settings.parse_size("vocab_size", None)?,
            max_position_embeddings: settings.parse_size("max_position_embeddings", None)?,
            eos_token_ids: settings.parse_eos_token_ids()?,
            hidden_size,
            intermediate_size: settings.parse_size("intermediate_size", None)?,
            layer_count,
            heads: settings.parse_heads(hidden_size)?,
            has_qkv_bias: is_qwen2,
            has_tied_embeddings: settings
                .parse_value("tie_word_embeddings", "true or false")?
                .unwrap_or(false),
            rms_norm_eps: settings.parse_positive_float("rms_norm_eps")?.unwrap_or(1e-6),
            rope_theta: settings.parse_rope_theta()?,
            declared_dtype: settings.parse_declared_dtype()?,
        })
    }

    /// The number of parameters in the weights.
    pub fn count_parameters(&self) -> usize {
        let qkv_width = self.heads.get_query_width() + 2 * self.heads.get_kv_width();
        let rows_per_layer = qkv_width + self.heads.get_query_width() + 3 * self.intermediate_size + 2;
        let layer_parameter_count = rows_per_layer
            .saturating_mul(self.hidden_size)
            .saturating_add(usize::from(self.has_qkv_bias) * qkv_width);
        let embedding_parameter_count =
            if self.has_tied_embeddings { 1 } else { 2 } * self.vocab_size * self.hidden_size;
        layer_parameter_count
            .saturating_mul(self.layer_count)
            .saturating_add(embedding_parameter_count + self.hidden_size)
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, LoadError> {
    let bytes = std::fs::read(path).map_err(|cause| LoadError::Read { path: path.into(), cause })?;
    serde_json::from_slice(&bytes).map_err(|cause| LoadError::Json { path: path.into(), cause })
}

/// A JSON object in which `null` means absent.
struct Settings(Map<String, Value>);

impl Settings {
    fn get_value(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    fn format_value(&self, name: &str) -> String {
        self.get_value(name).unwrap_or(&Value::Null).to_string()
    }

    fn make_invalid_error(&self, name: &'static str, expected: impl Into<String>) -> LoadError {
        LoadError::InvalidSetting { name, value: self.format_value(name), expected: expected.into() }
    }

    fn make_unsupported_error(&self, name: &'static str, hint: &'static str) -> LoadError {
        LoadError::UnsupportedSetting { name, value: self.format_value(name), hint }
    }

    fn parse_value<T: DeserializeOwned>(
        &self,
        name: &'static str,
        expected: &str,
    ) -> Result<Option<T>, LoadError> {
        self.get_value(name)
            .map(T::deserialize)
            .transpose()
            .map_err(|_| self.make_invalid_error(name, expected))
    }

    fn parse_size(&self, name: &'static str, default: Option<usize>) -> Result<usize, LoadError> {
        let expected = format!("an integer from 1 to {MAX_SIZE}");
        match self.parse_value(name, &expected)?.or(default) {
            Some(size @ 1..=MAX_SIZE) => Ok(size),
            Some(_) => Err(self.make_invalid_error(name, expected)),
            None => Err(LoadError::MissingSetting(name)),
        }
    }

    fn parse_positive_float(&self, name: &'static str) -> Result<Option<f32>, LoadError> {
        let expected = "a number above 0";
        match self.parse_value::<f32>(name, expected)? {
            Some(number) if !(number > 0.0 && number.is_finite()) => {
                Err(self.make_invalid_error(name, expected))
            }
            number => Ok(number),
        }
    }

    /// Rejects a setting unless it is absent or one of `allowed`.
    fn require_one_of(
        &self,
        name: &'static str,
        allowed: &[Value],
        hint: &'static str,
    ) -> Result<(), LoadError> {
        match self.get_value(name) {
            Some(value) if !allowed.contains(value) => Err(self.make_unsupported_error(name, hint)),
            _ => Ok(()),
        }
    }

    fn is_qwen2(&self) -> Result<bool, LoadError> {
        let hint = "use a Qwen2ForCausalLM (qwen2) or LlamaForCausalLM (llama) model";
        let model_type = self.get_value("model_type").ok_or(LoadError::MissingSetting("model_type"))?;
        let architecture = match model_type.as_str() {
            Some("qwen2") => "Qwen2ForCausalLM",
            Some("llama") => "LlamaForCausalLM",
            _ => return Err(self.make_unsupported_error("model_type", hint)),
        };
        self.require_one_of("architectures", &[json!([architecture])], hint)?;
        Ok(model_type == "qwen2")
    }

    fn require_standard_layers(&self) -> Result<(), LoadError> {
        self.require_one_of("quantization_config", &[], "use weights that are not quantized")?;
        self.require_one_of("hidden_act", &[json!("silu"), json!("swish")], "the activation must be silu")?;
        for name in ["attention_bias", "mlp_bias"] {
            self.require_one_of(
                name,
                &[json!(false)],
                "only Qwen2's query, key and value biases are supported",
            )?;
        }
        Ok(())
    }

    fn require_full_attention(&self, layer_count: usize) -> Result<(), LoadError> {
        let hint = "every layer must attend to the whole context";
        self.require_one_of("dual_chunk_attention_config", &[], hint)?;
        self.require_one_of("is_causal", &[json!(true)], "attention must be causal")?;
        if let Some(types) = self.parse_value::<Vec<String>>("layer_types", "a list of names")? {
            let is_full_attention = types.iter().all(|kind| kind == "full_attention");
            return if is_full_attention {
                Ok(())
            } else {
                Err(self.make_unsupported_error("layer_types", hint))
            };
        }
        // Qwen2.5 sets `sliding_window` but disables it. Layers below `max_window_layers` always use full attention.
        let uses_sliding_window = self.parse_value("use_sliding_window", "true or false")?.unwrap_or(false)
            && self.0.get("sliding_window") != Some(&Value::Null)
            && self.parse_value("max_window_layers", "an integer")?.unwrap_or(0) < layer_count;
        if uses_sliding_window {
            Err(self.make_unsupported_error("use_sliding_window", hint))
        } else {
            Ok(())
        }
    }

    fn parse_heads(&self, hidden_size: usize) -> Result<HeadConfig, LoadError> {
        let query_head_count = self.parse_size("num_attention_heads", None)?;
        let kv_head_count = self.parse_size("num_key_value_heads", Some(query_head_count))?;
        if !query_head_count.is_multiple_of(kv_head_count) {
            return Err(self.make_invalid_error(
                "num_key_value_heads",
                format!("a divisor of the {query_head_count} query heads"),
            ));
        }
        if self.get_value("head_dim").is_none() && !hidden_size.is_multiple_of(2 * query_head_count) {
            return Err(self.make_invalid_error(
                "hidden_size",
                format!("an even multiple of the {query_head_count} query heads"),
            ));
        }
        let head_dim = self.parse_size("head_dim", Some(hidden_size / query_head_count))?;
        if !head_dim.is_multiple_of(2) {
            return Err(self.make_invalid_error("head_dim", "even"));
        }
        Ok(HeadConfig { query_head_count, kv_head_count, head_dim })
    }

    fn parse_rope_theta(&self) -> Result<f32, LoadError> {
        let hint = "rotary embeddings must be of the default kind, with no scaling";
        let require_full_rotary_dim =
            |settings: &Self| match settings.parse_positive_float("partial_rotary_factor")? {
                None | Some(1.0) => Ok(()),
                Some(_) => Err(settings.make_unsupported_error("partial_rotary_factor", hint)),
            };
        self.require_one_of("rope_interleaved", &[json!(false)], hint)?;
        require_full_rotary_dim(self)?;
        let mut theta = self.parse_positive_float("rope_theta")?;
        for name in ["rope_parameters", "rope_scaling"] {
            let Some(rope) = self.parse_value(name, "an object")?.map(Settings) else { continue };
            let is_default_rope = rope.0.iter().all(|(key, value)| match key.as_str() {
                "rope_type" | "type" => value == "default",
                key => matches!(key, "rope_theta" | "partial_rotary_factor"),
            });
            if !is_default_rope {
                return Err(self.make_unsupported_error(name, hint));
            }
            require_full_rotary_dim(&rope)?;
            theta = rope.parse_positive_float("rope_theta")?.or(theta);
        }
        Ok(theta.unwrap_or(10_000.0))
    }

    fn parse_eos_token_ids(&self) -> Result<Vec<u32>, LoadError> {
        let (name, expected) = ("eos_token_id", "a token id or a list of them");
        match self.get_value(name) {
            Some(Value::Array(_)) => Ok(self.parse_value(name, expected)?.unwrap_or_default()),
            _ => Ok(Vec::from_iter(self.parse_value::<u32>(name, expected)?)),
        }
    }

    fn parse_declared_dtype(&self) -> Result<DType, LoadError> {
        let name = if self.get_value("dtype").is_some() { "dtype" } else { "torch_dtype" };
        match self.parse_value::<String>(name, "the name of a type")?.as_deref() {
            None | Some("bfloat16") => Ok(DType::Bf16),
            Some("float16") => Ok(DType::F16),
            Some("float32") => Ok(DType::F32),
            Some(_) => Err(self.make_unsupported_error(name, "use bfloat16, float16 or float32 weights")),
        }
    }
}
