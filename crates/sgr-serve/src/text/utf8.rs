//! Incremental UTF-8 decoding of token bytes.

/// Buffers an incomplete character until its last byte arrives, and drops it if that never happens.
#[derive(Default)]
pub struct Utf8Decoder {
    pending: Vec<u8>,
}

impl Utf8Decoder {
    /// Returns the characters that these bytes complete. Invalid bytes become U+FFFD.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend_from_slice(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete_len = self.pending.len() - if is_unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..complete_len).as_slice()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decoded_text_does_not_depend_on_chunk_size() {
        let bytes = ["aé€🦀".as_bytes(), b"\xFFb\xE2\x82c\x80", "日".as_bytes(), b"\xF0\x9F"].concat();
        for chunk_size in 1..=bytes.len() {
            let mut decoder = Utf8Decoder::default();
            let text: String = bytes.chunks(chunk_size).map(|chunk| decoder.push(chunk)).collect();
            assert_eq!(text, "aé€🦀\u{FFFD}b\u{FFFD}c\u{FFFD}日", "chunks of {chunk_size}");
        }
    }
}
