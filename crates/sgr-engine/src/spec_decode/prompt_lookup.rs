//! Prompt lookup: proposes what followed the last few tokens earlier in the prompt or the output.

use std::hash::BuildHasher;

use foldhash::HashMap;
use sgr_executor::TokenId;

use super::acceptance_model::{Feature, MAX_MATCH};

/// The lengths of the n-grams that are indexed, longest first.
const ORDERS: [usize; 2] = [3, 1];
/// Of each order, how many of the most recent occurrences are compared.
const MAX_OCCURRENCES: usize = 24;
/// The search ends once it has this many tokens that the grammar allows.
const MAX_CANDIDATES: usize = 4;
/// A long prompt is indexed over several steps, so that it blocks none.
const MAX_INDEXED_PER_STEP: usize = 4096;
const NO_POSITION: u32 = 0;

/// A position is the index of the token after an n-gram.
#[derive(Default)]
pub(super) struct NgramIndex {
    /// By an n-gram's hash. A collision only wastes a comparison.
    last_positions: HashMap<u64, u32>,
    /// For each position and order, the position before it with the same n-gram.
    previous_positions: Vec<[u32; ORDERS.len()]>,
}

impl NgramIndex {
    fn hash_ngram(&self, ngram: &[TokenId]) -> u64 {
        self.last_positions.hasher().hash_one(ngram)
    }

    pub fn index_new_tokens(&mut self, tokens: &[TokenId]) {
        for position in (self.previous_positions.len()..tokens.len()).take(MAX_INDEXED_PER_STEP) {
            let previous_positions = ORDERS.map(|order| {
                let key = self.hash_ngram(&tokens[position.checked_sub(order)?..position]);
                self.last_positions.insert(key, position as u32)
            });
            self.previous_positions.push(previous_positions.map(|position| position.unwrap_or(NO_POSITION)));
        }
    }

    pub fn contains(&self, token: TokenId) -> bool {
        self.last_positions.contains_key(&self.hash_ngram(&[token]))
    }

    /// `add_candidate` adds a candidate, and returns whether a token is allowed.
    pub fn propose_candidates(
        &self,
        tokens: &[TokenId],
        prompt_len: usize,
        mut add_candidate: impl FnMut(TokenId, Feature) -> bool,
    ) {
        // Each token's longest match, whether that is in the output, and how many positions have the token.
        let mut matches: Vec<(TokenId, usize, bool, usize)> = Vec::new();
        let mut longer_order = usize::MAX;
        for (index, order) in ORDERS.into_iter().enumerate().filter(|&(_, order)| order <= tokens.len()) {
            let last = self.last_positions.get(&self.hash_ngram(&tokens[tokens.len() - order..])).copied();
            let positions = std::iter::successors(last, |&position| {
                Some(self.previous_positions[position as usize][index])
            });
            for position in positions
                .take_while(|&position| position != NO_POSITION)
                .take(MAX_OCCURRENCES)
                .map(|position| position as usize)
            {
                let pairs = tokens[..position].iter().rev().zip(tokens.iter().rev());
                let length = pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count();
                if !(order..longer_order).contains(&length) {
                    continue;
                }
                let (token, is_in_output, count) = (tokens[position], position >= prompt_len, matches.len());
                match matches.iter_mut().find(|known| known.0 == token) {
                    Some(known) if length > known.1 => *known = (token, length, is_in_output, known.3 + 1),
                    Some(known) => known.3 += 1,
                    None if count < MAX_CANDIDATES && add_candidate(token, Feature::Proposed) => {
                        matches.push((token, length, is_in_output, 1))
                    }
                    None => {}
                }
            }
            longer_order = order;
        }
        for &(token, length, is_in_output, positions) in &matches {
            add_candidate(token, Feature::Match { length, is_in_output });
            if positions > 1 {
                add_candidate(token, Feature::MatchedOften);
            }
            if matches.iter().all(|other| other.0 == token || other.1 < length) {
                add_candidate(token, Feature::LongestMatch);
            }
        }
    }
}
