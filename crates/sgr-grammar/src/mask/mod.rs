//! Token masks.
//!
//! Nearly every token is either consumed entirely by the DFA of the current string, whitespace or terminal,
//! or rejected by it. That depends only on the DFA state and not on the stack, so the result is cached under
//! the DFA's fingerprint and shared by every schema, like XGrammar's adaptive token mask. The few
//! context-dependent tokens, which leave the DFA, are checked against the full parser state.

mod adaptive_mask;
mod bitmask;
mod cache;
mod loop_class;
mod mask_builder;
mod trie;
mod trie_walker;
mod vocab_scan;
mod vocabulary;

pub use adaptive_mask::{AdaptiveTokenMask, ClosingToken, MaskQuery};
pub use bitmask::TokenBitmask;
pub use cache::MaskCache;
pub use trie::TrieNode;
pub use trie_walker::TrieWalker;
pub use vocabulary::{Vocabulary, VocabularyError};
