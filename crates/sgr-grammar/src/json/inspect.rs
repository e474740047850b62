//! Queries about the JSON value at a parser state.

use std::collections::BTreeSet;

use serde_json::Value;

use super::arena::{Expected, LexerState, ParserState};
use super::{JsonRecognizer, KEYWORDS, Node, NodeId};

/// The JSON values that may start at one position.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alternatives {
    /// The values are not an enumeration of scalars, or no value may start there.
    NotEnumerable,
    /// There are more values than the limit.
    TooMany,
    /// Each value as JSON text: enum members, union discriminators, booleans and null.
    Listed(Vec<String>),
}

impl JsonRecognizer<'_> {
    /// The list may include values that `uniqueItems` rejects as duplicates.
    pub fn list_alternatives(&mut self, parser_state: &ParserState, limit: usize) -> Alternatives {
        let value_state = match parser_state.lexer_state {
            LexerState::Whitespace(Expected::Value, _) => Some(*parser_state),
            LexerState::Whitespace(Expected::FirstItem, _) => self.begin_item(parser_state),
            LexerState::Text(text_state) => self.open_untagged_value(text_state),
            _ => None,
        };
        let Some(parser_state) = value_state else { return Alternatives::NotEnumerable };
        let branches = &self.arena.branches[self.arena.get_frame(&parser_state).branches.to_range()];
        let expected_nodes: BTreeSet<NodeId> = branches.iter().map(|branch| branch.expected_node).collect();
        let nodes = expected_nodes.iter().map(|&id| &self.nodes[id]);
        let is_enumerable = |node: &Node| {
            node.strings.is_empty()
                && node.arrays.is_empty()
                && node.objects.is_empty()
                && node.numbers.iter().all(|shape| shape.is_enumeration())
        };
        if !nodes.clone().all(is_enumerable) {
            return Alternatives::NotEnumerable;
        }
        let mut texts = BTreeSet::new();
        for node in nodes {
            let keywords = KEYWORDS.iter().zip(node.keywords).filter(|&(_, is_allowed)| is_allowed);
            let keywords = keywords.map(|(text, _)| String::from_utf8_lossy(text).into_owned());
            let literals = node.literals.iter().map(|literal| Value::from(literal).to_string());
            for text in
                keywords.chain(literals).chain(node.numbers.iter().flat_map(|shape| shape.list_values()))
            {
                texts.insert(text);
                if texts.len() > limit {
                    return Alternatives::TooMany;
                }
            }
        }
        Alternatives::Listed(texts.into_iter().collect())
    }

    pub fn is_at_max_length(&self, parser_state: &ParserState) -> bool {
        let LexerState::String(string) = parser_state.lexer_state else { return false };
        let scans = self.arena.scans[string.scans.to_range()].iter();
        let within_limit =
            scans.filter_map(|&scan| self.get_dfa_scan(parser_state, scan)).flat_map(|language| {
                language
                    .dfa
                    .list_transitions(language.state)
                    .map(move |(_, next)| string.length + 1 + language.dfa.get_distance(next) <= language.max)
            });
        // A transition exists, but every one exceeds the maximum length.
        within_limit.max() == Some(false)
    }
}
