//! Runs nearly the whole vocabulary through a DFA, for the states whose initial mask needs too many
//! corrections.
//!
//! A trie traversal mispredicts a branch at most nodes. This scan processes all first characters, then all
//! second characters, and so on, so that consecutive transitions have no data dependency.

use std::cell::RefCell;

use super::TokenBitmask;
use super::trie::{Trie, TrieNode};
use crate::automata::{Dfa, StateId};
use crate::decoder::{CharDecoder, Decoded, Encoding};

thread_local! {
/// Reused, because page faults on newly allocated memory would make a scan 50% slower.
static SCRATCH: RefCell<[Vec<u32>; 3]> = RefCell::default();
}

/// A character that extends the prefix at index `parent` of the previous level.
#[derive(Clone, Copy)]
struct Edge {
    parent: u32,
    character: u16,
}

/// The prefixes of one length. Those that are tokens come first.
struct TrieLevel {
    edges: Vec<Edge>,
    tokens: Vec<u32>,
}

/// The tokens that consist only of complete, unescaped JSON string characters from the Basic Multilingual
/// Plane.
pub struct PlainTokens(Vec<TrieLevel>);

impl PlainTokens {
    /// Also returns the other tokens.
    pub fn split_from(trie: &Trie<u32>) -> (Self, Vec<u32>) {
        let (mut levels, mut other_tokens, mut parents) = (Vec::new(), Vec::new(), vec![TrieNode::ROOT]);
        while !parents.is_empty() {
            let mut level = Vec::new();
            for (&node, parent) in parents.iter().zip(0..) {
                let mut on_char = |child, character| level.push((child, Edge { parent, character }));
                find_next_chars(trie, node, CharDecoder::default(), &mut on_char, &mut other_tokens);
            }
            level.sort_by_key(|&(node, _)| trie.get_values(node).is_empty());
            let edges;
            (parents, edges) = level.into_iter().unzip();
            let tokens = parents.iter().filter_map(|&node| trie.get_values(node).first().copied()).collect();
            other_tokens.extend(parents.iter().flat_map(|&node| trie.get_values(node).iter().skip(1)));
            levels.push(TrieLevel { edges, tokens });
        }
        (Self(levels), other_tokens)
    }

    /// Adds to `mask` the tokens that can reach a match within `max_chars` characters. Returns the maximum
    /// distance to a match after any token.
    pub fn scan_vocabulary(&self, dfa: &Dfa, start: StateId, max_chars: u32, mask: &mut [u32]) -> u32 {
        SCRATCH.with_borrow_mut(|[classes, states, next_states]| {
            classes.clear();
            for (range, class) in dfa.alphabet().list_ranges() {
                classes.resize((range.end as usize).min(1 << u16::BITS), class as u32);
            }
            let classes: &[u32; 1 << u16::BITS] =
                classes[..].try_into().expect("an alphabet has every character");
            states.splice(.., [start]);
            let mut max_match_distance = 0;
            for (TrieLevel { edges, tokens }, length) in self.0.iter().zip(1..=max_chars) {
                let follow_edge = |edge: &Edge| {
                    dfa.next_state_or_dead(states[edge.parent as usize], classes[usize::from(edge.character)])
                };
                next_states.clear();
                next_states.extend(edges.iter().map(follow_edge));
                for (&token, &state) in
                    tokens.iter().zip(&*next_states).filter(|&(_, &state)| state != Dfa::DEAD)
                {
                    let distance = dfa.get_distance(state);
                    max_match_distance = max_match_distance.max(distance);
                    TokenBitmask(&mut *mask).insert_if(token, length + distance <= max_chars);
                }
                std::mem::swap(states, next_states);
            }
            max_match_distance
        })
    }
}

/// Finds the nodes one plain character below `node`, and appends the tokens on other paths to `other_tokens`.
fn find_next_chars(
    trie: &Trie<u32>,
    node: TrieNode,
    decoder: CharDecoder,
    on_char: &mut impl FnMut(TrieNode, u16),
    other_tokens: &mut Vec<u32>,
) {
    for (byte, child) in trie.list_children(node) {
        match decoder.push_byte(byte, Encoding::JsonString) {
            Some(Decoded::Character(c)) if u16::try_from(c).is_ok() => on_char(child, c as u16),
            Some(Decoded::Partial(decoder)) if !decoder.is_in_escape() => {
                other_tokens.extend(trie.get_values(child));
                find_next_chars(trie, child, decoder, on_char, other_tokens);
            }
            _ => other_tokens.extend(trie.get_subtree_values(child)),
        }
    }
}
