//! Downloads the files of SmolLM2-135M-Instruct, the benchmarks' default model.

use std::path::PathBuf;

use anyhow::Result;

pub fn download_default_model_file(file_name: &str) -> Result<PathBuf> {
    let repository = hf_hub::HFClient::new()?.model("HuggingFaceTB", "SmolLM2-135M-Instruct");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(repository.download_file().filename(file_name).send())?)
}
