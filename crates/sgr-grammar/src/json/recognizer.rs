//! The JSON recognizer. This module handles whitespace and punctuation, and its siblings handle values.

use super::arena::{Checkpoint, Container, Expected, LexerState, ParserState, StateArena};
use super::number::NumberLexer;
use super::tagged::TextState;
use super::{JsonAutomaton, KEYWORDS, Nodes, Root, WHITESPACE};
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::mask::{TrieNode, TrieWalker};
use crate::recognizer::Recognizer;

pub struct JsonRecognizer<'a> {
    pub(super) automaton: &'a JsonAutomaton,
    pub(super) nodes: &'a Nodes,
    pub(super) arena: &'a mut StateArena,
}

impl<'a> JsonRecognizer<'a> {
    pub fn new(automaton: &'a JsonAutomaton, arena: &'a mut StateArena) -> Self {
        Self { automaton, nodes: &automaton.nodes, arena }
    }

    pub fn create_start_state(&mut self) -> ParserState {
        match self.automaton.root {
            Root::Value(root) => self.open_root(root, 0),
            Root::Tagged(_) => ParserState {
                lexer_state: LexerState::Text(TextState::START),
                ..self.open_root(Default::default(), 0)
            },
        }
    }

    /// Whitespace is allowed only inside a container.
    pub(super) fn get_whitespace_dfa(&self, parser_state: &ParserState) -> Option<&'a Dfa> {
        let whitespace = &self.automaton.whitespace;
        match parser_state.lexer_state {
            LexerState::Whitespace(Expected::Colon, _) => Some(&whitespace.before_colon),
            _ => {
                (self.arena.get_frame(parser_state).container != Container::Root).then_some(&whitespace.other)
            }
        }
    }

    #[inline]
    fn step_whitespace(
        &mut self,
        parser_state: &ParserState,
        expected: Expected,
        state: StateId,
        byte: u8,
    ) -> Option<ParserState> {
        let whitespace_dfa = self.get_whitespace_dfa(parser_state);
        if WHITESPACE.contains(byte) {
            return Some(ParserState {
                lexer_state: LexerState::Whitespace(
                    expected,
                    whitespace_dfa?.next_state(state, byte.into())?,
                ),
                ..*parser_state
            });
        }
        if whitespace_dfa.is_some_and(|whitespace_dfa| !whitespace_dfa.is_match_state(state)) {
            return None;
        }
        let parser_state = &ParserState { is_known_live: false, ..*parser_state };
        match (expected, byte) {
            (Expected::FirstItem | Expected::Separator, b']') => {
                self.close_container(parser_state, Container::Array)
            }
            (Expected::FirstKey | Expected::Separator, b'}') => {
                self.close_container(parser_state, Container::Object)
            }
            (Expected::FirstItem, _) => {
                let item = self.begin_item(parser_state)?;
                self.begin_value(&item, byte)
            }
            (Expected::Value, _) => self.begin_value(parser_state, byte),
            (Expected::FirstKey | Expected::Key, b'"') => self.begin_key(parser_state),
            (Expected::Colon, b':') => Some(parser_state.with_expected(Expected::Value)),
            (Expected::Separator, b',') => self.consume_comma(parser_state),
            _ => None,
        }
    }

    /// The bytes that may start the next JSON token.
    pub(super) fn list_token_start_bytes(&self, parser_state: &ParserState, expected: Expected) -> ByteSet {
        let frame = self.arena.get_frame(parser_state);
        let branches = self.arena.branches[frame.branches.to_range()].iter();
        match expected {
            Expected::Value => branches
                .fold(ByteSet::EMPTY, |bytes, branch| bytes | self.nodes[branch.expected_node].first_bytes),
            Expected::FirstItem => branches
                .flat_map(|branch| self.get_array_shape(branch).list_transitions(branch.position, 0))
                .fold(const { ByteSet::from_bytes(b"]") }, |bytes, (item, _)| {
                    bytes | self.nodes[item].first_bytes
                }),
            Expected::FirstKey => const { ByteSet::from_bytes(b"\"}") },
            Expected::Key => const { ByteSet::from_bytes(b"\"") },
            Expected::Colon => const { ByteSet::from_bytes(b":") },
            Expected::Separator if frame.container == Container::Array => {
                const { ByteSet::from_bytes(b",]") }
            }
            Expected::Separator => const { ByteSet::from_bytes(b",}") },
        }
    }
}

impl ParserState {
    pub(super) fn with_expected(&self, expected: Expected) -> Self {
        Self { lexer_state: LexerState::Whitespace(expected, Dfa::START), ..*self }
    }
}

impl Recognizer for JsonRecognizer<'_> {
    type ParserState = ParserState;
    type Checkpoint = Checkpoint;

    #[inline]
    fn create_checkpoint(&self) -> Checkpoint {
        self.arena.create_checkpoint()
    }

    #[inline]
    fn rollback_to(&mut self, checkpoint: Checkpoint) {
        self.arena.rollback_to(checkpoint);
    }

    fn commit_state(&mut self, parser_state: &mut ParserState) {
        self.arena.commit_state(parser_state);
    }

    #[inline]
    fn next_state(&mut self, parser_state: &ParserState, byte: u8) -> Option<ParserState> {
        match parser_state.lexer_state {
            LexerState::Whitespace(expected, state) => {
                self.step_whitespace(parser_state, expected, state, byte)
            }
            LexerState::String(string) => self.step_string(parser_state, string, byte),
            LexerState::Number { .. } => self.step_number(parser_state, byte),
            LexerState::Keyword { keyword_index, length } => {
                self.step_keyword(parser_state, keyword_index, length, byte)
            }
            LexerState::Text(text_state) => self.step_text(parser_state, text_state, byte),
            LexerState::TagEnd(length) => self.step_tag_end(parser_state, length, byte),
            LexerState::Done => None,
        }
    }

    #[inline]
    fn list_next_bytes(&self, parser_state: &ParserState) -> ByteSet {
        match parser_state.lexer_state {
            LexerState::Whitespace(expected, _) => {
                WHITESPACE | self.list_token_start_bytes(parser_state, expected)
            }
            LexerState::String(string) => self.list_string_bytes(parser_state, &string, true),
            LexerState::Number { .. } if self.get_whitespace_dfa(parser_state).is_none() => ByteSet::ALL,
            LexerState::Number { .. } => {
                NumberLexer::BYTES
                    | WHITESPACE
                    | self.list_token_start_bytes(parser_state, Expected::Separator)
            }
            LexerState::Keyword { keyword_index, length } => {
                ByteSet::from_bytes(&[KEYWORDS[usize::from(keyword_index)][usize::from(length)]])
            }
            LexerState::Text(text_state) => self.list_text_bytes(text_state),
            LexerState::TagEnd(length) => {
                ByteSet::from_bytes(&[self.get_tag_end(self.arena.get_frame(parser_state))[length as usize]])
            }
            LexerState::Done => ByteSet::EMPTY,
        }
    }

    fn list_canonical_bytes(&self, parser_state: &ParserState) -> ByteSet {
        let (whitespace_dfa, state) = match (self.get_whitespace_dfa(parser_state), parser_state.lexer_state)
        {
            (Some(whitespace_dfa), LexerState::Whitespace(_, state)) => (whitespace_dfa, state),
            (Some(whitespace_dfa), LexerState::Number { .. }) => (whitespace_dfa, Dfa::START),
            (_, LexerState::String(string)) => return self.list_string_bytes(parser_state, &string, false),
            _ => return self.list_next_bytes(parser_state),
        };
        let is_optional = |&byte: &u8| {
            whitespace_dfa
                .next_state(state, byte.into())
                .is_none_or(|next| whitespace_dfa.get_distance(next) >= whitespace_dfa.get_distance(state))
        };
        // Exponents would only add equivalent encodings to the search.
        self.list_next_bytes(parser_state)
            - WHITESPACE.iter().filter(is_optional).collect()
            - ByteSet::from_bytes(b"eE")
    }

    fn is_accepting(&mut self, parser_state: &ParserState) -> bool {
        match parser_state.lexer_state {
            LexerState::Done => true,
            LexerState::Text(text_state) => self.get_tags().can_end(text_state),
            LexerState::Number { .. } if self.get_whitespace_dfa(parser_state).is_none() => self
                .run_and_rollback(|recognizer| {
                    recognizer.end_number(parser_state).is_some_and(|next| recognizer.is_accepting(&next))
                }),
            _ => false,
        }
    }

    #[inline]
    fn is_live(&mut self, parser_state: &mut ParserState) -> bool {
        if parser_state.is_known_live || !self.may_be_dead_state(parser_state) {
            return true;
        }
        let is_live = self.has_unique_completion(parser_state);
        parser_state.is_known_live =
            is_live && matches!(parser_state.lexer_state, LexerState::Whitespace(..));
        is_live
    }

    fn compute_distance(&self, parser_state: &ParserState) -> u64 {
        self.compute_distance_to_end(parser_state)
    }

    fn apply_cached_mask(
        &mut self,
        walker: &mut TrieWalker,
        node: TrieNode,
        parser_state: &ParserState,
    ) -> ByteSet {
        self.apply_cached_masks(walker, node, parser_state)
    }
}
