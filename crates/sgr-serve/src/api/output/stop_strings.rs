//! Ends an output at a stop string.

use std::sync::Arc;

use sgr_grammar::Matcher;

use super::stream_matcher::StreamMatcher;

pub struct StopStringChecker {
    stream_matcher: StreamMatcher,
    includes_stop_string: bool,
    /// It has accepted the emitted text, but not the buffered text.
    constraint: Option<Matcher>,
}

impl StopStringChecker {
    pub fn new(strings: Arc<[String]>, includes_stop_string: bool, constraint: Option<Matcher>) -> Self {
        Self { stream_matcher: StreamMatcher::new(strings), includes_stop_string, constraint }
    }

    /// Returns the text that is now certain to be in the output, and the stop string that ends it, if any. A stop
    /// string applies only if the output would then satisfy its constraint.
    pub fn push(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        // A grammar may be slow, and other streams share this thread.
        if self.constraint.is_some() {
            tokio::task::block_in_place(|| self.push_text(text, may_stop))
        } else {
            self.push_text(text, may_stop)
        }
    }

    fn push_text(&mut self, text: &str, may_stop: bool) -> (String, Option<String>) {
        let mut emitted_text = String::new();
        for character in text.chars() {
            let previous_len = emitted_text.len();
            self.stream_matcher.push(character, &mut emitted_text);
            if let Some(matcher) = &mut self.constraint {
                // The engine's matcher has already accepted these bytes.
                let _ = matcher.accept_bytes(&emitted_text.as_bytes()[previous_len..]);
            }
            let buffered_text = &self.stream_matcher.buffered_text;
            let get_final_text = |stop_string: &str| {
                &buffered_text
                    [..buffered_text.len() - if self.includes_stop_string { 0 } else { stop_string.len() }]
            };
            let matches = self
                .stream_matcher
                .find_matches()
                .filter(|stop_string| may_stop && self.is_satisfied_after(get_final_text(stop_string)));
            if let Some(stop_string) = matches.max_by_key(|stop_string| stop_string.len()) {
                let result = (emitted_text + get_final_text(stop_string), Some(stop_string.to_owned()));
                self.stream_matcher.buffered_text.clear();
                return result;
            }
        }
        (emitted_text, None)
    }

    /// The text that is still buffered when the output ends for another reason.
    pub fn take_buffered_text(&mut self) -> String {
        std::mem::take(&mut self.stream_matcher.buffered_text)
    }

    fn is_satisfied_after(&self, text: &str) -> bool {
        self.constraint.clone().is_none_or(|mut matcher| {
            matcher.accept_bytes(text.as_bytes()) == Ok(text.len()) && matcher.is_accepting()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_stop_position_matches_full_text_search() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut generate_word = |max_len| {
                String::from_iter((0..rng.usize(1..max_len)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]))
            };
            let (strings, text) = ([generate_word(6), generate_word(5)], generate_word(20));
            let match_ranges =
                strings.iter().filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start)));
            let expected = &text[..match_ranges.min().map_or(text.len(), |(_, start)| start)];

            let (mut stop, mut output) = (StopStringChecker::new(strings.into(), false, None), String::new());
            for chunk in Vec::from_iter(text.chars()).chunks(rng.usize(1..5)) {
                let (emitted_text, stop_string) = stop.push(&String::from_iter(chunk), true);
                output += &emitted_text;
                if stop_string.is_some() {
                    break;
                }
            }
            assert_eq!(output + &stop.take_buffered_text(), expected);
        }
    }
}
