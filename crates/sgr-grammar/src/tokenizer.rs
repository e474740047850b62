//! Reads a [`Vocabulary`] from a Hugging Face tokenizer.

use foldhash::HashMap;
use tokenizers::Tokenizer;
use tokenizers::decoders::Decoder;
use tokenizers::pipeline::Model;

use crate::mask::{Vocabulary, VocabularyError};

impl Vocabulary {
    /// `vocab_size` is the number of logits, which may exceed the tokenizer's token count. The extra ids, and
    /// special tokens, are never allowed.
    pub fn from_tokenizer(
        tokenizer: &Tokenizer,
        vocab_size: usize,
        eos_token_ids: &[u32],
    ) -> Result<Self, VocabularyError> {
        if !matches!(tokenizer.get_model(), Model::BPE(_)) {
            return Err(VocabularyError::UnsupportedKind("model is not BPE"));
        }
        if !matches!(tokenizer.get_decoder(), Some(Decoder::ByteLevel(_))) {
            return Err(VocabularyError::UnsupportedKind("decoder is not ByteLevel"));
        }

        let char_to_byte = build_byte_level_alphabet();
        let bpe_tokens = tokenizer.get_vocab(false).map(|(text, token)| {
            let bytes: Option<Vec<u8>> = text.chars().map(|c| char_to_byte.get(&c).copied()).collect();
            (token, bytes.unwrap_or_default())
        });
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let added = added.map(|(token, added)| {
            (token, if added.special { Vec::new() } else { added.content.into_bytes() })
        });
        let mut tokens = vec![Vec::new(); vocab_size];
        for (token, bytes) in bpe_tokens.chain(added) {
            *tokens.get_mut(token as usize).ok_or(VocabularyError::OutOfRange { token, vocab_size })? = bytes;
        }
        Self::new(tokens, eos_token_ids)
    }
}

/// Byte-level BPE maps a printable byte to itself, and the others, in order, to U+0100 onwards.
fn build_byte_level_alphabet() -> HashMap<char, u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let (printable, unprintable): (Vec<u8>, Vec<u8>) = (0..=u8::MAX).partition(is_printable);
    printable.into_iter().map(|byte| (char::from(byte), byte)).chain(('\u{100}'..).zip(unprintable)).collect()
}
