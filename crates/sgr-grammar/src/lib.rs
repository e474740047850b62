//! Compiles JSON Schema, regular expressions and EBNF into token masks for constrained decoding.
//!
//! A [`Vocabulary`] and a [`MaskCache`] are built once for each tokenizer, a [`Grammar`] once for each
//! constraint, and a [`Matcher`] once for each output. The first three may be shared between threads. With the
//! feature `tokenizers`, `Vocabulary::from_tokenizer` reads a Hugging Face tokenizer.
//! `examples/decoding_loop.rs` applies the masks to logits.
//!
//! ```
//! use std::sync::Arc;
//! use sgr_grammar::{Grammar, JsonOptions, MaskCache, Matcher, Vocabulary};
//!
//! // Once for each tokenizer.
//! let tokens = ["", "{\"", "ok", "\":", " true", " maybe", "}"].map(|text| text.as_bytes().to_vec());
//! let vocabulary = Arc::new(Vocabulary::new(tokens.to_vec(), &[0])?);
//! let cache = Arc::new(MaskCache::new(vocabulary.clone(), 64 << 20));
//!
//! // Once for each schema.
//! let schema = serde_json::json!({
//!     "type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]
//! });
//! let grammar = Grammar::json_schema(&schema, &JsonOptions::default())?;
//!
//! // Once for each output. This mock model always picks the allowed token with the highest id.
//! let mut matcher = Matcher::new(&grammar, &cache);
//! let (mut mask, mut output) = (vec![0; vocabulary.mask_words()], Vec::new());
//! while !matcher.is_finished() {
//!     matcher.fill_mask(&mut mask)?;
//!     let token = mask[0].ilog2();
//!     matcher.accept(token)?;
//!     output.extend_from_slice(vocabulary.bytes(token));
//! }
//! assert_eq!(output, br#"{"ok": true}"#);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod automata;
mod budget;
mod byte_set;
mod calls;
mod deadline;
mod decoder;
mod ebnf;
mod error;
mod grammar;
mod json;
mod mask;
mod matcher;
mod options;
mod recognizer;
mod scanner;
mod schema;
#[cfg(feature = "tokenizers")]
mod tokenizer;

pub use calls::{Content, Tool, ToolCalls};
pub use deadline::{Deadline, NoDeadline};
pub use error::{CompileError, CompileErrorKind, MatchError};
pub use grammar::{Grammar, Source, Structure};
pub use json::Alternatives;
pub use mask::{MaskCache, TokenBitmask, Vocabulary, VocabularyError};
pub use matcher::Matcher;
pub use options::{JsonOptions, UnlistedProperties, Whitespace};
