//! `sgr-serve check`: compiles a schema and validates instances against it, without a model.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use sgr_executor::TokenId;
use sgr_grammar::{Grammar, JsonOptions, MaskCache, Matcher, Vocabulary, Whitespace};

use crate::api::UnlistedPropertiesMode;
use crate::files::{read_json, read_text};
use crate::validation::{Rejection, ValidationResult};

const MASK_CACHE_BYTES: usize = 16 << 20;

#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    /// The JSON Schema
    #[arg(value_name = "SCHEMA.json")]
    schema: PathBuf,

    /// Outputs that the server should be able to generate
    #[arg(value_name = "INSTANCE.json")]
    instances: Vec<PathBuf>,

    /// Whether an object that lists its properties may have other keys
    #[arg(long, value_enum, default_value = "invited")]
    unlisted_properties: UnlistedPropertiesMode,

    /// The pattern for whitespace between JSON tokens [default: bounded whitespace]
    #[arg(long, value_name = "REGEX")]
    whitespace_pattern: Option<String>,
}

pub fn run_check(args: &CheckArgs) -> Result<()> {
    let path = args.schema.display();
    let schema = read_json(&args.schema)?;
    let options = JsonOptions {
        whitespace: args.whitespace_pattern.clone().map(Whitespace::Pattern).unwrap_or_default(),
        unlisted_properties: args.unlisted_properties.into(),
    };
    let grammar = Grammar::json_schema(&schema, &options).with_context(|| format!("{path} is rejected"))?;
    println!("{path}: can be enforced");

    // What a grammar allows does not depend on the tokenizer, so each byte is a token here.
    let tokens: Vec<Vec<u8>> = (0..=u8::MAX).map(|byte| vec![byte]).chain([Vec::new()]).collect();
    let vocabulary = Arc::new(Vocabulary::new(tokens, &[256])?);
    let matcher = Matcher::new(&grammar, &Arc::new(MaskCache::new(vocabulary.clone(), MASK_CACHE_BYTES)));
    let mut rejected_count = 0;
    for instance in &args.instances {
        let (path, text) = (instance.display(), read_text(instance)?);
        let tokens: Vec<TokenId> = text.trim_ascii().bytes().map(TokenId::from).collect();
        match ValidationResult::from_tokens(&tokens, matcher.clone(), &vocabulary, &sgr_grammar::NoDeadline)
            .with_context(|| format!("cannot check {path}"))?
            .rejection
        {
            None => println!("{path}: accepted"),
            Some(Rejection { offset, expected }) => {
                let valid_prefix = text.chars().take(text.len() - text.trim_ascii_start().len() + offset);
                let (line, column) = valid_prefix.fold((1, 1), |(line, column), character| {
                    if character == '\n' { (line + 1, 1) } else { (line, column + 1) }
                });
                println!("{path}:{line}:{column}: expected {expected}");
                rejected_count += 1;
            }
        }
    }
    ensure!(
        rejected_count == 0,
        "{rejected_count} of {} instances can never be generated; besides the schema, keys keep their declared order and whitespace is bounded",
        args.instances.len()
    );
    Ok(())
}
