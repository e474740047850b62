//! Finds patterns in a text that arrives one character at a time.

use std::sync::Arc;

/// Buffers the text's suffix for as long as it is a prefix of a pattern.
pub struct StreamMatcher {
    patterns: Arc<[String]>,
    pub buffered_text: String,
}

impl StreamMatcher {
    pub fn new(patterns: Arc<[String]>) -> Self {
        Self { patterns, buffered_text: String::new() }
    }

    /// Appends `character`, and moves the text that can no longer be part of a match to `emitted_text`.
    pub fn push(&mut self, character: char, emitted_text: &mut String) {
        self.buffered_text.push(character);
        let mut starts = self.buffered_text.char_indices().map(|(start, _)| start);
        let buffer_start = starts.find(|&start| {
            self.patterns.iter().any(|pattern| pattern.starts_with(&self.buffered_text[start..]))
        });
        emitted_text.extend(self.buffered_text.drain(..buffer_start.unwrap_or(self.buffered_text.len())));
    }

    /// The patterns that the text now ends with.
    pub fn find_matches(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().map(String::as_str).filter(|pattern| self.buffered_text.ends_with(pattern))
    }
}
