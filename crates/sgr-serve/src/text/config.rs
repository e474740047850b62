//! The parts of `tokenizer_config.json` that `tokenizer.json` does not repeat.

use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Default, Deserialize)]
pub struct TokenizerConfig(Map<String, Value>);

impl TokenizerConfig {
    /// The text of a token such as `eos_token`, which is written as a string or as an object.
    pub fn get_token_text(&self, name: &str) -> Option<&str> {
        let token = self.0.get(name)?;
        token.get("content").unwrap_or(token).as_str()
    }

    /// Each token that has a name, and its text.
    pub fn list_named_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let names = self.0.keys().filter(|name| name.ends_with("_token"));
        names.filter_map(|name| Some((name.as_str(), self.get_token_text(name)?)))
    }

    /// The only template, or the one in a list that is named `default`.
    pub fn get_chat_template(&self) -> Option<&str> {
        match self.0.get("chat_template")? {
            Value::Array(templates) => {
                templates.iter().find(|entry| entry["name"] == "default")?["template"].as_str()
            }
            template => template.as_str(),
        }
    }
}
