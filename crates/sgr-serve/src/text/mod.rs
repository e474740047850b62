//! Messages and text into tokens, and tokens back into text.

mod config;
mod conversation;
mod escape;
mod template;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod utf8;

pub use config::TokenizerConfig;
pub use conversation::{Conversation, Message, ToolCall};
pub use template::{ChatTemplate, ToolSupport};
pub use tokenizer::Tokenizer;
pub use utf8::Utf8Decoder;
