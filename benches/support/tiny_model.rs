//! A minimal model, for timing everything except the forward pass.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Writes the `config.json` of a one-layer model with Qwen2.5's vocabulary size, and returns its directory.
pub fn write_model_directory() -> Result<PathBuf> {
    let mut config: Value =
        serde_json::from_str(include_str!("../../models/Qwen2.5-7B-Instruct/config.json"))?;
    for (key, size) in [
        ("hidden_size", 16),
        ("intermediate_size", 16),
        ("num_hidden_layers", 1),
        ("num_attention_heads", 1),
        ("num_key_value_heads", 1),
    ] {
        config[key] = size.into();
    }
    let model_directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("tiny-model");
    std::fs::create_dir_all(&model_directory)?;
    std::fs::write(model_directory.join("config.json"), config.to_string())?;
    Ok(model_directory)
}
