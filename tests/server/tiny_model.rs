//! A tiny Qwen2 for `--load-format dummy`. Its output is random, which is the hardest test of a constraint.

use std::path::Path;
use std::process::Command;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::client::merge_fields;
use crate::support::{Server, build_serve_command};

pub const MAX_MODEL_LEN: usize = 1024;
/// Like Qwen2.5, it has more logits than tokens.
pub const VOCAB_SIZE: usize = 300;

const TEMPLATE: &str = "{% for message in messages %}\
    <|im_start|>{{ message.role }} {{ message.name }}:{{ message.content }}<|im_end|>\
    {% endfor %}<|im_start|>assistant:";

pub struct TinyModel(TempDir);

impl TinyModel {
    pub fn new() -> Self {
        let model = Self(TempDir::new().unwrap());
        let config = json!({
            "architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2", "hidden_act": "silu",
            "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2,
            "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": MAX_MODEL_LEN,
            "rms_norm_eps": 1e-6, "rope_theta": 1e6, "tie_word_embeddings": false,
            "torch_dtype": "float32", "vocab_size": VOCAB_SIZE, "eos_token_id": 264,
        });
        model.write_file("config.json", config);
        model.write_file("generation_config.json", json!({"eos_token_id": [264, 262]}));
        model.write_file("tokenizer.json", build_tokenizer());
        model.write_file(
            "tokenizer_config.json",
            json!({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}),
        );
        model
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write_file(&self, file: &str, content: impl ToString) {
        std::fs::write(self.path().join(file), content.to_string()).unwrap();
    }

    /// Adds or replaces fields in one of its JSON files.
    pub fn set_json_fields(&self, file: &str, fields: Value) {
        let content = serde_json::from_slice(&std::fs::read(self.path().join(file)).unwrap()).unwrap();
        self.write_file(file, merge_fields(&content, fields));
    }

    /// Adds `text` as token 265, like Qwen2.5's `<tool_call>`.
    pub fn add_token(&self, text: &str) {
        let mut tokenizer = build_tokenizer();
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        added.push(merge_fields(&added[0], json!({"id": 265, "content": text, "special": false})));
        self.write_file("tokenizer.json", tokenizer);
    }

    pub fn build_command(&self) -> Command {
        let mut command = build_serve_command(self.path());
        command.args(["--load-format", "dummy", "--dtype", "float32", "--served-model-name", "tiny"]);
        command
    }

    pub fn start_server(&self, flags: &[&str]) -> Server {
        Server::from_command(self.build_command().args(flags)).unwrap()
    }
}

/// Byte-level BPE. Ids below 256 are their own byte, then come six merges and three special tokens.
fn build_tokenizer() -> Value {
    let mut placeholder_chars = '\u{100}'..;
    let byte_names = (0..=255).map(|byte| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte).to_string(),
        _ => placeholder_chars.next().unwrap().to_string(),
    });
    let merges = [["\"", ":"], ["\"", ","], ["{", "\""], ["\"", "}"], ["]", "}"], ["Ã", "©"]];
    let names = byte_names.chain(merges.map(|pair| pair.concat()));
    let vocab: Map<_, _> = names.zip(0..).map(|(name, id)| (name, id.into())).collect();
    let make_special_token = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
               "single_word": false, "lstrip": false, "rstrip": false})
    };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json!({
        "added_tokens": [
            make_special_token(262, "<|endoftext|>"), make_special_token(263, "<|im_start|>"), make_special_token(264, "<|im_end|>"),
        ],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}
