//! Loads the test cases and the tokenizer of the grammar benchmarks.

mod builtin_cases;
mod hub;

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
pub use hub::download_default_model_file;
use serde_json::Value;
use sgr_grammar::{JsonOptions, UnlistedProperties, Vocabulary};
use tokenizers::{EncodeOptions, Token, Tokenizer};

/// The capacity of the server's mask cache.
pub const MASK_CACHE_BYTES: usize = 128 << 20;

#[derive(clap::Args)]
pub struct InputArguments {
    /// JSON Lines, or .gz of it: {"name", "schema", "valid": [text], "invalid": [text]} [default: the built-in cases]
    #[arg(long)]
    cases: Option<PathBuf>,
    /// A directory with tokenizer.json [default: SmolLM2's, from the hub]
    #[arg(long)]
    tokenizer: Option<PathBuf>,
    /// Run only the cases whose name contains this string
    #[arg(long, default_value = "")]
    name: String,
    /// Run only every Nth case
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    every: u32,
    /// Cargo passes this flag to every benchmark
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(serde::Deserialize)]
pub struct TestCase {
    pub name: String,
    #[serde(default)]
    pub schema: Value,
    pub valid: Vec<String>,
    pub invalid: Vec<String>,
}

/// Resolves `path` against the workspace root, since Cargo runs a benchmark in its package's directory.
pub fn resolve_workspace_path(path: &Path) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn read_lines(path: &Path) -> Result<std::io::Lines<impl BufRead + use<>>> {
    let file = std::fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let is_gzipped = path.extension().is_some_and(|extension| extension == "gz");
    let reader: Box<dyn Read> =
        if is_gzipped { Box::new(flate2::read::GzDecoder::new(file)) } else { Box::new(file) };
    Ok(BufReader::new(reader).lines())
}

impl InputArguments {
    pub fn load_cases(&self) -> Result<impl Iterator<Item = Result<TestCase>>> {
        let cases: Box<dyn Iterator<Item = Result<TestCase>>> = match &self.cases {
            Some(path) => Box::new(
                read_lines(&resolve_workspace_path(path))?.map(|line| Ok(serde_json::from_str(&line?)?)),
            ),
            None => Box::new(builtin_cases::make_builtin_cases().into_iter().map(Ok)),
        };
        let is_selected = |case: &TestCase| case.name.contains(&self.name) && !case.schema.is_null();
        Ok(cases.step_by(self.every as usize).filter(move |case| case.as_ref().map_or(true, is_selected)))
    }

    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        let path = match &self.tokenizer {
            Some(directory) => resolve_workspace_path(directory).join("tokenizer.json"),
            None => download_default_model_file("tokenizer.json")?,
        };
        let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut definition: serde_json::Map<String, Value> = serde_json::from_slice(&bytes)?;
        // Generated text is not normalized.
        definition.remove("normalizer");
        tokenizers::from_str(&serde_json::to_string(&definition)?)
            .map_err(|error| anyhow!("{}: {error}", path.display()))
    }
}

pub fn build_vocabulary(tokenizer: &Tokenizer) -> Result<Vocabulary> {
    let eos_token_id =
        tokenizer.token_to_id("<|endoftext|>").context("the tokenizer has no <|endoftext|>")?;
    Ok(Vocabulary::from_tokenizer(tokenizer, tokenizer.get_vocab_size(true), &[eos_token_id])?)
}

/// A special token in `text` is ordinary text, as in an output.
pub fn encode_text(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let options = EncodeOptions::no_specials().with_encode_special_tokens(true);
    let mut tokens = Vec::new();
    tokenizer.encode_into(text, &options, &mut tokens).map_err(|error| anyhow!(error))?;
    Ok(tokens.into_iter().map(Token::id).collect())
}

/// Allows unlisted properties, as the JSON Schema specification does. The public cases' labels assume this.
pub fn make_permissive_options() -> JsonOptions {
    JsonOptions { unlisted_properties: UnlistedProperties::Allow, ..JsonOptions::default() }
}
