//! Validates a text against a grammar's token masks, and reports where and why it is rejected.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;
use sgr_executor::TokenId;
use sgr_grammar::{Deadline, MatchError, Matcher, TokenBitmask, Vocabulary};

/// Limits on the length and the number of continuations in `expected`.
const MAX_SHOWN_BYTES: usize = 40;
const MAX_SHOWN_CONTINUATIONS: usize = 16;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Verdict")]
pub struct ValidationResult {
    accepted: bool,
    #[serde(flatten)]
    pub rejection: Option<Rejection>,
}

#[derive(Serialize, JsonSchema)]
pub struct Rejection {
    /// The length of the valid prefix, in characters.
    pub offset: usize,
    pub expected: String,
}

impl ValidationResult {
    pub fn from_tokens(
        tokens: &[TokenId],
        mut matcher: Matcher,
        vocabulary: &Vocabulary,
        deadline: &dyn Deadline,
    ) -> Result<Self, MatchError> {
        let (initial_matcher, mut mask, mut text) =
            (matcher.clone(), vec![0; vocabulary.mask_words()], Vec::new());
        for &token in tokens.iter().chain(&vocabulary.eos_token_ids()[..1]) {
            matcher.fill_mask_with_deadline(&mut mask, deadline)?;
            let bytes =
                if vocabulary.eos_token_ids().contains(&token) { &[] } else { vocabulary.bytes(token) };
            if !TokenBitmask(&mask).contains(token) {
                text.extend_from_slice(&bytes[..matcher.accept_bytes(bytes)?]);
                return Ok(Self {
                    accepted: false,
                    rejection: Some(Rejection::from_valid_prefix(&text, initial_matcher)?),
                });
            }
            matcher.accept(token)?;
            text.extend_from_slice(bytes);
        }
        Ok(Self { accepted: true, rejection: None })
    }
}

impl Rejection {
    /// `valid_prefix` may end inside the rejected character.
    fn from_valid_prefix(valid_prefix: &[u8], mut matcher: Matcher) -> Result<Self, MatchError> {
        let valid_prefix = valid_prefix.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        matcher.accept_bytes(valid_prefix.as_bytes())?;
        let mut bytes = matcher.list_allowed_bytes();
        // Whitespace is listed only if nothing else is allowed.
        if !bytes.iter().all(u8::is_ascii_whitespace) {
            bytes.retain(|byte| !byte.is_ascii_whitespace());
        }
        let shown =
            bytes.iter().take(MAX_SHOWN_CONTINUATIONS).map(|&byte| format_forced_text(matcher.clone(), byte));
        let mut continuations = shown.collect::<Result<Vec<_>, _>>()?;
        if bytes.len() > MAX_SHOWN_CONTINUATIONS {
            continuations.push(format!("{} other characters", bytes.len() - MAX_SHOWN_CONTINUATIONS));
        }
        continuations.extend(matcher.is_accepting().then(|| "the end of the text".to_owned()));
        Ok(Self { offset: valid_prefix.chars().count(), expected: continuations.join(" or ") })
    }
}

/// `first_byte` and the text that the grammar forces after it, in backticks.
fn format_forced_text(mut matcher: Matcher, first_byte: u8) -> Result<String, MatchError> {
    let (mut text, mut allowed_bytes) = (Vec::new(), vec![first_byte]);
    while let [byte] = allowed_bytes[..] {
        matcher.accept_bytes(&[byte])?;
        text.push(byte);
        allowed_bytes = if matcher.is_accepting() || text.len() == MAX_SHOWN_BYTES {
            Vec::new()
        } else {
            matcher.list_allowed_bytes()
        };
    }
    let escape_control = |character: char| {
        if character.is_control() {
            Value::from(character.to_string()).to_string().replace('"', "")
        } else {
            character.into()
        }
    };
    Ok(format!("`{}`", String::from_utf8_lossy(&text).chars().map(escape_control).collect::<String>()))
}
