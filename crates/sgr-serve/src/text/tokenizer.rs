//! The model's tokenizer, as `tokenizer.json` defines it.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, ensure};
use sgr_executor::TokenId;
use sgr_grammar::Vocabulary;
use tokenizers::vocab::AddedToken;
use tokenizers::{EncodeOptions, Token};

use super::TokenizerConfig;
use super::escape::{Escaper, unescape_text};

/// A limit on the average over a prompt. Prose has about 4, and indented code 6.
const MAX_BYTES_PER_TOKEN: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum EncodeError {
    #[error("the prompt has {bytes} bytes, but the limit for a maximum context length of {max_model_len} tokens is {} bytes", .max_model_len * MAX_BYTES_PER_TOKEN)]
    TooLong { bytes: usize, max_model_len: usize },
    #[error("it has a byte for which this tokenizer has no token")]
    UnrepresentableByte,
    #[error("the prompt cannot be tokenized: {0}")]
    Tokenizer(#[from] tokenizers::Error),
}

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    vocabulary: Arc<Vocabulary>,
    escaper: Escaper,
    special_tokens: Vec<(TokenId, AddedToken)>,
    /// Pattern `i` is `special_tokens[i]`.
    special_token_finder: AhoCorasick,
}

impl Tokenizer {
    /// The EOS tokens are `eos_token_ids` and the tokenizer's own `eos_token`.
    pub fn from_file(
        path: &Path,
        config: &TokenizerConfig,
        vocab_size: usize,
        eos_token_ids: &[TokenId],
    ) -> anyhow::Result<Self> {
        let format_load_error = || format!("cannot use {}", path.display());
        let inner =
            tokenizers::from_file(path).map_err(anyhow::Error::from_boxed).with_context(format_load_error)?;

        let mut eos_token_ids = eos_token_ids.to_vec();
        eos_token_ids.extend(config.get_token_text("eos_token").and_then(|text| inner.token_to_id(text)));
        eos_token_ids.sort_unstable();
        eos_token_ids.dedup();
        ensure!(!eos_token_ids.is_empty(), "the model has no EOS token: set eos_token_id in its config.json");
        let vocabulary =
            Vocabulary::from_tokenizer(&inner, vocab_size, &eos_token_ids).with_context(format_load_error)?;

        let added_tokens = inner.get_added_vocabulary().get_added_tokens_decoder();
        let special_tokens: Vec<_> = added_tokens.filter(|(_, token)| token.special).collect();
        let special_texts = special_tokens.iter().map(|(_, token)| &token.content);
        let escaper = Escaper::new(special_texts.clone().cloned().collect());
        let special_token_finder =
            AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(special_texts)?;
        Ok(Self { inner, vocabulary: Arc::new(vocabulary), escaper, special_tokens, special_token_finder })
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// Tokenizes a raw prompt. Special tokens in `text` are parsed as special tokens.
    pub fn encode_prompt(
        &self,
        text: &str,
        add_special_tokens: bool,
        max_model_len: usize,
    ) -> Result<Vec<TokenId>, EncodeError> {
        check_size(text, max_model_len)?;
        let mut tokens = Vec::new();
        self.inner.encode_into(text, &make_encode_options(add_special_tokens), &mut tokens)?;
        Ok(tokens.into_iter().map(Token::id).collect())
    }

    /// Escapes user text for a template, so that [`Self::encode_rendered`] finds no special token in it.
    pub fn escape_special_tokens(&self, text: &str) -> String {
        self.escaper.escape_text(text)
    }

    /// Tokenizes a rendered template. The special tokens are split off first, so that neither unescaping nor
    /// normalization can turn user text into one.
    pub fn encode_rendered(&self, text: &str, max_model_len: usize) -> Result<Vec<TokenId>, EncodeError> {
        check_size(text, max_model_len)?;
        let mut tokens = Vec::new();
        let mut remaining_text = text;
        loop {
            let special = self
                .special_token_finder
                .find(remaining_text)
                .map(|found| (found, &self.special_tokens[found.pattern()]));
            let segment = match special {
                Some((found, (_, token))) if token.lstrip => remaining_text[..found.start()].trim_end(),
                Some((found, _)) => &remaining_text[..found.start()],
                None => remaining_text,
            };
            self.encode_plain_text(unescape_text(segment).as_deref().unwrap_or(segment), &mut tokens)?;
            let Some((found, (id, token))) = special else {
                return Ok(tokens.into_iter().map(Token::id).collect());
            };
            tokens.push(Token::from(*id));
            remaining_text = &remaining_text[found.end()..];
            if token.rstrip {
                remaining_text = remaining_text.trim_start();
            }
        }
    }

    /// Tokens whose bytes are exactly `text`, as in an output: not normalized, and with no special token.
    pub fn encode_output(&self, text: &str) -> Result<Vec<TokenId>, EncodeError> {
        let mut tokens = Vec::new();
        self.encode_plain_text(text, &mut tokens)?;
        let tokens: Vec<_> = tokens.into_iter().map(Token::id).collect();
        if tokens.iter().flat_map(|&token| self.get_output_bytes(token)).eq(text.as_bytes()) {
            return Ok(tokens);
        }
        // The normalizer changed `text`, which therefore has no canonical tokenization.
        self.vocabulary.tokenize_shortest(text.as_bytes()).ok_or(EncodeError::UnrepresentableByte)
    }

    /// Appends the tokens of `text`, in which a special token is ordinary text.
    fn encode_plain_text(&self, text: &str, tokens: &mut Vec<Token>) -> tokenizers::Result<()> {
        self.inner.encode_into(text, &make_encode_options(false).with_encode_special_tokens(true), tokens)
    }

    /// The bytes that a token adds to an output and that a grammar sees. Empty for a special or EOS token.
    pub fn get_output_bytes(&self, token: TokenId) -> &[u8] {
        if self.vocabulary.eos_token_ids().contains(&token) { &[] } else { self.vocabulary.bytes(token) }
    }

    /// A token's bytes, or the name of a special token.
    pub fn get_token_bytes(&self, token: TokenId) -> Cow<'_, [u8]> {
        match self.vocabulary.bytes(token) {
            [] => self.get_token_name(token).into_bytes().into(),
            bytes => bytes.into(),
        }
    }

    /// A token's name in `tokenizer.json`.
    pub fn get_token_name(&self, token: TokenId) -> String {
        self.inner.id_to_token(token).unwrap_or_default()
    }
}

/// Tokenizing takes far more memory than the text, so text that cannot fit is rejected first.
fn check_size(text: &str, max_model_len: usize) -> Result<(), EncodeError> {
    if text.len() > max_model_len * MAX_BYTES_PER_TOKEN {
        Err(EncodeError::TooLong { bytes: text.len(), max_model_len })
    } else {
        Ok(())
    }
}

/// The padding and truncation in `tokenizer.json` are left over from training, and would alter a prompt.
fn make_encode_options(add_special_tokens: bool) -> EncodeOptions {
    EncodeOptions::default()
        .with_add_special_tokens(add_special_tokens)
        .without_padding()
        .without_truncation()
}
