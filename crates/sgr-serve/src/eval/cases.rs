//! The file of labeled cases.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::read_text;

/// Unknown fields, such as a note, are ignored.
#[derive(Deserialize)]
#[serde(expecting = "an object with `messages` and `expected`")]
pub struct Case {
    #[serde(skip)]
    pub line: usize,
    pub id: Option<Value>,
    pub messages: Vec<Map<String, Value>>,
    /// Values by JSON pointer.
    pub expected: Map<String, Value>,
}

pub fn read_cases(path: &Path) -> Result<Vec<Case>> {
    let text = read_text(path)?;
    let lines = text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
    let cases = lines.map(|(text, line)| {
        parse_case(text, line).with_context(|| format!("{}, line {line}", path.display()))
    });
    let cases = cases.collect::<Result<Vec<_>>>()?;
    ensure!(!cases.is_empty(), "{} has no cases", path.display());
    Ok(cases)
}

fn parse_case(text: &str, line: usize) -> Result<Case> {
    let value: Value = match serde_json::from_str(text) {
        Ok(value) => value,
        // serde_json's message would report line 1.
        Err(error) => bail!("it is not JSON, from column {} on; each case takes one line", error.column()),
    };
    ensure!(value.is_object(), "it is not an object with `messages` and `expected`");
    let case: Case = serde_path_to_error::deserialize(&value)?;
    ensure!(!case.messages.is_empty(), "`messages` is empty");
    if let Some(key) = case.expected.keys().find(|key| !key.is_empty() && !key.starts_with('/')) {
        bail!(
            "`expected` has the key {key:?}, but its keys are JSON pointers, such as {:?}",
            format!("/{key}")
        );
    }
    Ok(Case { line, ..case })
}
