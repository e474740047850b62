//! Scores the alternatives of one field.
//!
//! Each is substituted for the value and tokenized, up to the token that distinguishes it from the others. Their
//! tokens form a trie, and one engine request at each branch point gives the probabilities of all its children.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use sgr_executor::TokenId;
use sgr_grammar::Matcher;

use crate::text::Tokenizer;

/// Token ids, from the position where the alternatives start.
pub type TokenPath = Vec<TokenId>;
pub type BranchPoints = BTreeMap<TokenPath, Vec<TokenId>>;

/// Each branch point copies its path, and needs its own engine request.
const MAX_PATH_TOKENS: usize = 64;

pub struct AlternativeTrie {
    /// Each alternative's JSON text and tokens.
    alternatives: Vec<(String, TokenPath)>,
    /// The length of their common token prefix, whose probability cancels out in normalization.
    shared_prefix_len: usize,
}

impl AlternativeTrie {
    /// `matcher` is at a token boundary, and `prefix` is the text from there to the value. `suffix` is the text that
    /// followed the value in the output, up to a token boundary.
    pub fn new(
        texts: Vec<String>,
        matcher: &Matcher,
        prefix: &str,
        suffix: &str,
        tokenizer: &Tokenizer,
    ) -> Self {
        let substitute_value = |text: &String| {
            let (mut matcher, candidate) = (matcher.clone(), format!("{prefix}{text}"));
            (matcher.accept_bytes(candidate.as_bytes()) == Ok(candidate.len())).then_some(())?;
            // In another branch of a union, the grammar may require a different suffix.
            if matcher.clone().accept_bytes(suffix.as_bytes()) == Ok(suffix.len()) {
                return Some(candidate + suffix);
            }
            let separator = matcher.list_allowed_bytes().into_iter().find(|byte| b",]}".contains(byte));
            Some(candidate + &String::from_iter(separator.map(char::from)))
        };
        let candidates =
            Vec::from_iter(texts.into_iter().filter_map(|text| Some((substitute_value(&text)?, text))));
        let eos_token_id = tokenizer.vocabulary().eos_token_ids()[0];
        let alternatives = candidates.iter().filter_map(|(candidate, text)| {
            let count_common_bytes =
                |other: &String| candidate.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
            let common_len = candidates
                .iter()
                .filter(|(other, _)| other != candidate)
                .map(|(other, _)| count_common_bytes(other))
                .max();
            let (mut path, mut byte_count) = (TokenPath::new(), 0);
            // At the top level, only EOS distinguishes `1` from `10`.
            for token in tokenizer.encode_output(candidate).ok()?.into_iter().chain([eos_token_id]) {
                if common_len.is_some_and(|common_len| byte_count <= common_len) {
                    path.push(token);
                    byte_count += tokenizer.get_output_bytes(token).len();
                }
            }
            Some((text.clone(), path))
        });
        let alternatives = Vec::from_iter(alternatives);
        let iter_paths = || alternatives.iter().map(|(_, path)| path);
        let first = iter_paths().next().map_or(&[][..], Vec::as_slice);
        let shared_prefix_len = (0..first.len())
            .take_while(|&depth| iter_paths().all(|path| path.get(depth) == Some(&first[depth])))
            .count();
        Self { alternatives, shared_prefix_len }
    }

    /// The paths after which logprobs are needed, each with the tokens to score. `None` if a path exceeds
    /// `MAX_PATH_TOKENS`.
    pub fn list_branch_points(&self) -> Option<BranchPoints> {
        let mut branch_points = BranchPoints::new();
        for (_, path) in &self.alternatives {
            if path.len() > MAX_PATH_TOKENS {
                return None;
            }
            for depth in self.shared_prefix_len..path.len() {
                let branches = branch_points.entry(path[..depth].to_vec()).or_default();
                branches.extend((!branches.contains(&path[depth])).then_some(path[depth]));
            }
        }
        Some(branch_points)
    }

    /// Each alternative's normalized probability. `logprobs` has the logprob of the last token of each path.
    pub fn normalize_probabilities(&self, logprobs: &BTreeMap<TokenPath, f32>) -> Option<Map<String, Value>> {
        let sum_logprobs = |path: &TokenPath| {
            (self.shared_prefix_len..path.len())
                .map(|last| logprobs.get(&path[..=last]).copied().map(f64::from))
                .sum()
        };
        let scores: Vec<f64> =
            self.alternatives.iter().map(|(_, path)| sum_logprobs(path)).collect::<Option<_>>()?;
        let max_score = scores.iter().copied().reduce(f64::max)?;
        let total: f64 = scores.iter().map(|score| (score - max_score).exp()).sum();
        let build_map = |name: fn(&str) -> String| -> Map<String, Value> {
            let probabilities =
                scores.iter().map(|score| Value::from(((score - max_score).exp() / total) as f32));
            self.alternatives.iter().map(|(text, _)| name(text)).zip(probabilities).collect()
        };
        // Strings are unquoted, unless that would make `"true"` collide with `true`.
        let unquoted = build_map(|text| serde_json::from_str(text).unwrap_or_else(|_| text.to_owned()));
        Some(if unquoted.len() == scores.len() { unquoted } else { build_map(str::to_owned) })
    }
}
