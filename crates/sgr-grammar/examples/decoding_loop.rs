//! Constrains a decoding loop of your own: `cargo run --example decoding_loop`.
//!
//! The mock model here prefers tokens that the schema forbids.

use std::error::Error;
use std::sync::Arc;

use serde_json::json;
use sgr_grammar::{Grammar, JsonOptions, MaskCache, Matcher, TokenBitmask, Vocabulary};

const EOS_TOKEN_ID: u32 = 0;
const TOKENS: [&str; 12] =
    ["", "Sure!", " maybe", "}", "{\"", "risk", "\":", " \"", "extreme", "high", "low", "\""];

/// A mock forward pass: lower token ids have higher logits, regardless of the context.
fn compute_logits(_context: &[u32]) -> Vec<f32> {
    (0..TOKENS.len()).map(|token| -(token as f32)).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    // Once for each tokenizer. `Vocabulary::from_tokenizer` reads a Hugging Face one.
    let vocabulary =
        Arc::new(Vocabulary::new(TOKENS.map(|text| text.as_bytes().to_vec()).to_vec(), &[EOS_TOKEN_ID])?);
    let cache = Arc::new(MaskCache::new(vocabulary.clone(), 64 << 20));

    // Once for each schema.
    let schema =
        json!({"type": "object", "properties": {"risk": {"enum": ["low", "high"]}}, "required": ["risk"]});
    let grammar = Grammar::json_schema(&schema, &JsonOptions::default())?;

    // Once for each output.
    let (mut matcher, mut mask, mut output) =
        (Matcher::new(&grammar, &cache), vec![0; vocabulary.mask_words()], Vec::new());
    while !matcher.is_finished() {
        matcher.fill_mask(&mut mask)?;
        let allowed =
            (0..).zip(compute_logits(&output)).filter(|&(token, _)| TokenBitmask(&mask).contains(token));
        let (token, _) =
            allowed.max_by(|a, b| a.1.total_cmp(&b.1)).ok_or("the vocabulary has no allowed token")?;
        matcher.accept(token)?;
        output.push(token);
    }
    println!("{}", String::from_iter(output.iter().map(|&token| TOKENS[token as usize])));
    Ok(())
}
