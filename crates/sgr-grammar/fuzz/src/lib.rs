//! The check that every fuzz target runs on a grammar that compiled.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use sgr_grammar::{Grammar, MaskCache, Matcher, NoDeadline, TokenBitmask, Vocabulary};

const EOS_TOKEN_ID: u32 = 256;

static CACHE: LazyLock<Arc<MaskCache>> = LazyLock::new(|| {
    let tokens = (0..=u8::MAX).map(|byte| vec![byte]).chain([Vec::new()]).collect();
    Arc::new(MaskCache::new(
        Arc::new(Vocabulary::new(tokens, &[EOS_TOKEN_ID]).expect("the vocabulary is valid")),
        1 << 20,
    ))
});

/// Accepts up to 24 tokens chosen by a hash of `input`. No mask may be empty, and no token in a mask may be
/// rejected.
pub fn run_random_walk(grammar: &Grammar, input: &str) {
    let (mut matcher, mut mask, mut hasher) = (Matcher::new(grammar, &CACHE), [0; 9], DefaultHasher::new());
    input.hash(&mut hasher);
    for step in 0..24 {
        if matcher.fill_mask(&mut mask).is_err() {
            return;
        }
        let allowed: Vec<u32> = TokenBitmask(&mask).iter().collect();
        assert!(!allowed.is_empty(), "the mask is empty");
        hasher.write_u8(step);
        let token = allowed[hasher.finish() as usize % allowed.len()];
        assert_ne!(matcher.accept(token), Err(sgr_grammar::MatchError::TokenRejected(token)));
    }
    let _ = matcher.find_completion_bytes(32, &NoDeadline);
}
