//! Parses strings, keys, numbers and keywords.

use super::arena::{Branch, Expected, LexerState, ParserState, Scan, Span, StackFrame, StringState};
use super::number::{NumberLexer, NumberPrefix};
use super::object::{ObjectState, is_non_alphanumeric};
use super::uniqueness::Digest;
use super::{JsonRecognizer, KEYWORDS, NodeId, ObjectShape};
use crate::automata::{Dfa, StateId};
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded, Encoding, MUST_ESCAPE};
use crate::recognizer::Recognizer;

/// A scan that runs a DFA, for a string value or a key.
pub struct DfaScan<'a> {
    pub dfa: &'a Dfa,
    pub state: StateId,
    pub min: u32,
    pub max: u32,
    pub is_unbounded: bool,
}

impl<'a> JsonRecognizer<'a> {
    pub(super) fn get_key_branch(
        &self,
        parser_state: &ParserState,
        branch: u32,
    ) -> (Branch, &'a ObjectShape, ObjectState) {
        let frame = self.arena.get_frame(parser_state);
        let branch = self.arena.branches[frame.branches.to_range().start + branch as usize];
        (branch, self.get_object_shape(&branch), branch.get_object_state(frame))
    }

    #[inline]
    pub(super) fn get_dfa_scan(&self, parser_state: &ParserState, scan: Scan) -> Option<DfaScan<'a>> {
        match scan {
            Scan::Language { node, shape, state } => {
                let shape = &self.nodes[node].strings[shape as usize];
                Some(DfaScan {
                    dfa: &shape.dfa,
                    state,
                    min: shape.min,
                    max: shape.max,
                    is_unbounded: shape.is_unbounded,
                })
            }
            Scan::AdditionalKey { branch, class, state } => {
                let additional_properties =
                    &self.get_key_branch(parser_state, branch).1.additional_properties[class as usize];
                Some(DfaScan {
                    dfa: &additional_properties.keys,
                    state,
                    min: 0,
                    max: u32::MAX,
                    is_unbounded: additional_properties.is_unbounded,
                })
            }
            _ => None,
        }
    }

    /// Starts a value of the nodes in `arena.nodes`.
    pub(super) fn begin_scalar(&mut self, parser_state: &ParserState, byte: u8) -> Option<ParserState> {
        if let Some(keyword_index) = KEYWORDS.iter().position(|keyword| keyword[0] == byte) {
            return Some(ParserState {
                lexer_state: LexerState::Keyword { keyword_index: keyword_index as u8, length: 1 },
                ..*parser_state
            });
        }
        let (start, scans) = (self.arena.scans.len(), &mut self.arena.scans);
        if byte == b'"' {
            for &node in &self.arena.nodes {
                let (literals, shape_count) =
                    (&self.nodes[node].literals, self.nodes[node].strings.len() as u32);
                scans.extend(
                    (!literals.is_empty())
                        .then(|| Scan::Literal { node, prefix: literals.get_root_prefix() }),
                );
                scans.extend((0..shape_count).map(|shape| Scan::Language { node, shape, state: Dfa::START }));
            }
            return self.begin_string(parser_state, false, start);
        }
        for &node in &self.arena.nodes {
            scans
                .extend((0..self.nodes[node].numbers.len() as u32).map(|shape| Scan::Number { node, shape }));
        }
        let (scans, digits_end) = (Span::from_appended(start, scans)?, self.arena.digits.len() as u32);
        self.step_number(
            &ParserState {
                lexer_state: LexerState::Number { lexer: NumberLexer::default(), scans, digits_end },
                ..*parser_state
            },
            byte,
        )
    }

    pub(super) fn begin_key(&mut self, parser_state: &ParserState) -> Option<ParserState> {
        let start = self.arena.scans.len();
        for branch in 0..self.arena.get_frame(parser_state).branches.to_range().len() as u32 {
            let (_, object, object_state) = self.get_key_branch(parser_state, branch);
            if object.list_allowed_members(object_state).next().is_some() {
                self.arena.scans.push(Scan::Member { branch, prefix: object.names.get_root_prefix() });
            }
            if object.allows_additional_key(object_state) {
                let classes = 0..object.additional_properties.len() as u32;
                self.arena.scans.extend(classes.map(|class| Scan::AdditionalKey {
                    branch,
                    class,
                    state: Dfa::START,
                }));
            }
        }
        self.begin_string(parser_state, true, start)
    }

    fn begin_string(
        &mut self,
        parser_state: &ParserState,
        is_key: bool,
        first_scan: usize,
    ) -> Option<ParserState> {
        let scans = Span::from_appended(first_scan, &self.arena.scans)?;
        let string = StringState {
            is_key,
            scans,
            decoder: CharDecoder::default(),
            length: 0,
            last_char: 'a',
            digest: Digest::STRING,
        };
        Some(ParserState { lexer_state: LexerState::String(string), ..*parser_state })
    }

    pub(super) fn step_string(
        &mut self,
        parser_state: &ParserState,
        mut string: StringState,
        byte: u8,
    ) -> Option<ParserState> {
        if byte == b'"' && string.decoder.is_between_characters() {
            return if string.is_key {
                self.end_key(parser_state, &string)
            } else {
                self.end_string(parser_state, &string)
            };
        }
        let decoded = string.decoder.push_byte(byte, Encoding::JsonString)?;
        let start = self.arena.scans.len();
        for index in string.scans.to_range() {
            let next = self.advance_scan(parser_state, &string, self.arena.scans[index], decoded);
            self.arena.scans.extend(next);
        }
        string.scans = Span::from_appended(start, &self.arena.scans)?;
        let (frame, mut is_known_distinct) =
            (self.arena.get_frame(parser_state), parser_state.is_known_distinct);
        let is_tracked = frame.needs_digest || (string.is_key && frame.has_finite_keys);
        match decoded {
            Decoded::Partial(decoder) => {
                // Without this, a mask would run the uniqueness search from every partial character in the
                // vocabulary.
                let is_lead = string.decoder.is_between_characters() && !byte.is_ascii();
                is_known_distinct |= is_tracked
                    && is_lead
                    && !self.arena.digest_set.contains(string.digest.append_lead_byte(byte));
                string.decoder = decoder;
            }
            Decoded::Character(last_char) => {
                let (length, digest) = (string.length + 1, string.digest.append_u64(last_char.into()));
                if is_tracked {
                    is_known_distinct |= self.arena.digest_set.insert(digest);
                    if !last_char.is_ascii() {
                        self.arena.digest_set.insert(
                            string.digest.append_lead_byte(last_char.encode_utf8(&mut [0; 4]).as_bytes()[0]),
                        );
                    }
                }
                string = StringState { decoder: CharDecoder::default(), length, last_char, digest, ..string };
            }
        }
        Some(ParserState { lexer_state: LexerState::String(string), is_known_distinct, ..*parser_state })
    }

    #[inline]
    fn advance_scan(
        &self,
        parser_state: &ParserState,
        string: &StringState,
        mut scan: Scan,
        decoded: Decoded,
    ) -> Option<Scan> {
        let dfa_scan = self.get_dfa_scan(parser_state, scan);
        match &mut scan {
            Scan::Literal { node, prefix } => {
                *prefix =
                    self.nodes[*node].literals.advance_prefix(*prefix, string.decoder, decoded, |_| true)?
            }
            Scan::Member { branch, prefix } => {
                let (_, object, object_state) = self.get_key_branch(parser_state, *branch);
                let is_allowed =
                    |literal| object.allows_member(object_state, object.get_member_index(literal));
                *prefix = object.names.advance_prefix(*prefix, string.decoder, decoded, is_allowed)?;
            }
            Scan::Language { state, .. } | Scan::AdditionalKey { state, .. } => {
                let dfa_scan = dfa_scan?;
                let match_distance;
                (*state, match_distance) = dfa_scan.dfa.next_state_decoded(*state, decoded)?;
                (string.length + 1 + match_distance <= dfa_scan.max).then_some(())?;
            }
            Scan::Number { .. } => return None,
        }
        Some(scan)
    }

    pub(super) fn list_string_bytes(
        &self,
        parser_state: &ParserState,
        string: &StringState,
        include_optional_escapes: bool,
    ) -> ByteSet {
        if !string.decoder.is_between_characters() {
            return string.decoder.list_next_bytes();
        }
        let scan_bytes = |&scan: &Scan| match scan {
            Scan::Literal { node, prefix } => {
                self.nodes[node].literals.list_next_bytes(prefix, include_optional_escapes, |_| true)
            }
            Scan::Member { branch, prefix } => {
                let (_, object, object_state) = self.get_key_branch(parser_state, branch);
                object.names.list_next_bytes(prefix, include_optional_escapes, |literal| {
                    object.allows_member(object_state, object.get_member_index(literal))
                })
            }
            _ => self.get_dfa_scan(parser_state, scan).map_or(ByteSet::EMPTY, |dfa_scan| {
                let bytes = dfa_scan.dfa.list_next_bytes(dfa_scan.state);
                let is_escaped = include_optional_escapes || !(bytes & MUST_ESCAPE).is_empty();
                bytes | ByteSet::from_bytes(if is_escaped { b"\"\\" } else { b"\"" })
            }),
        };
        self.arena.scans[string.scans.to_range()]
            .iter()
            .map(scan_bytes)
            .fold(ByteSet::EMPTY, |union, bytes| union | bytes)
    }

    fn end_string(&mut self, parser_state: &ParserState, string: &StringState) -> Option<ParserState> {
        self.arena.nodes.clear();
        for &scan in &self.arena.scans[string.scans.to_range()] {
            self.arena.nodes.extend(match scan {
                Scan::Literal { node, prefix } => {
                    self.nodes[node].literals.find_exact_match(prefix).map(|_| node)
                }
                Scan::Language { node, shape, state } => {
                    let shape = &self.nodes[node].strings[shape as usize];
                    (shape.dfa.is_match_state(state) && string.length >= shape.min).then_some(node)
                }
                _ => None,
            });
        }
        self.end_value(parser_state, string.digest)
    }

    fn end_key(&mut self, parser_state: &ParserState, string: &StringState) -> Option<ParserState> {
        let start = self.arena.branches.len();
        let mut is_unseen = None;
        for index in string.scans.to_range() {
            match self.arena.scans[index] {
                Scan::Member { branch, prefix } => {
                    let (branch, object, object_state) = self.get_key_branch(parser_state, branch);
                    let member =
                        object.names.find_exact_match(prefix).map(|literal| object.get_member_index(literal));
                    let member = member.filter(|&member| object.allows_member(object_state, member));
                    self.arena.branches.extend(member.map(|index| {
                        branch.with_object_state(
                            object.advance_past_member(object_state, index),
                            object.members[index].value,
                        )
                    }));
                }
                Scan::AdditionalKey { branch, class, state } => {
                    let object = self.get_key_branch(parser_state, branch).1;
                    let key = self.arena.get_frame(parser_state).id.append_digest(string.digest);
                    if object.additional_properties[class as usize].keys.is_match_state(state)
                        && !object.has_name(string.digest)
                        && *is_unseen.get_or_insert_with(|| self.arena.digest_set.insert(key))
                    {
                        self.push_additional_key(parser_state, branch, class);
                    }
                }
                _ => {}
            }
        }
        self.finish_key(parser_state, start, string.digest, is_non_alphanumeric(string.last_char))
    }

    pub(super) fn push_additional_key(&mut self, parser_state: &ParserState, branch: u32, class: u32) {
        let (branch, object, object_state) = self.get_key_branch(parser_state, branch);
        self.arena.branches.push(branch.with_object_state(
            object_state.advance_past_additional_key(),
            object.additional_properties[class as usize].value,
        ));
    }

    /// The state after a key, whose branches are those from index `first_branch` on.
    pub(super) fn finish_key(
        &mut self,
        parser_state: &ParserState,
        first_branch: usize,
        key_digest: Digest,
        has_non_alphanumeric_end: bool,
    ) -> Option<ParserState> {
        let (frame, branches) =
            (*self.arena.get_frame(parser_state), Span::from_appended(first_branch, &self.arena.branches)?);
        let frame = StackFrame {
            branches,
            count: frame.count + 1,
            key_digest,
            has_non_alphanumeric_key_end: frame.has_non_alphanumeric_key_end || has_non_alphanumeric_end,
            ..frame
        };
        Some(ParserState {
            frame_index: self.arena.push_frame(frame),
            ..parser_state.with_expected(Expected::Colon)
        })
    }

    pub(super) fn step_number(&mut self, parser_state: &ParserState, byte: u8) -> Option<ParserState> {
        if let Some(extended) = self.extend_number(parser_state, byte) {
            return Some(extended);
        }
        // Inside a container no number is followed by a byte of a number.
        if NumberLexer::BYTES.contains(byte) && self.get_whitespace_dfa(parser_state).is_some() {
            return None;
        }
        let next = self.end_number(parser_state)?;
        self.next_state(&next, byte)
    }

    fn extend_number(&mut self, parser_state: &ParserState, byte: u8) -> Option<ParserState> {
        let LexerState::Number { lexer, scans, digits_end } = parser_state.lexer_state else { return None };
        let lexer = lexer.push_byte(byte)?;
        self.arena.digits.truncate(digits_end as usize);
        self.arena.digits.extend(lexer.ends_in_mantissa_digit().then(|| byte - b'0'));
        let (start, digits_end) = (self.arena.scans.len(), self.arena.digits.len() as u32);
        let number_prefix = make_number_prefix(&self.arena.digits, lexer, digits_end);
        for index in scans.to_range() {
            if let scan @ Scan::Number { node, shape } = self.arena.scans[index]
                && self.nodes[node].numbers[shape as usize].is_live(number_prefix)
            {
                self.arena.scans.push(scan);
            }
        }
        let scans = Span::from_appended(start, &self.arena.scans)?;
        Some(ParserState { lexer_state: LexerState::Number { lexer, scans, digits_end }, ..*parser_state })
    }

    pub(super) fn end_number(&mut self, parser_state: &ParserState) -> Option<ParserState> {
        let LexerState::Number { lexer, scans, digits_end } = parser_state.lexer_state else { return None };
        let number_prefix = make_number_prefix(&self.arena.digits, lexer, digits_end);
        self.arena.nodes.clear();
        for &scan in &self.arena.scans[scans.to_range()] {
            if let Scan::Number { node, shape } = scan
                && self.nodes[node].numbers[shape as usize].is_accepting(number_prefix)
            {
                self.arena.nodes.push(node);
            }
        }
        if !self.arena.get_frame(parser_state).needs_digest {
            return self.end_value(parser_state, Digest::NUMBER);
        }
        let digest = Digest::from_number(number_prefix);
        let is_known_distinct = self.arena.digest_set.insert(digest) || parser_state.is_known_distinct;
        self.end_value(&ParserState { is_known_distinct, ..*parser_state }, digest)
    }

    pub(super) fn step_keyword(
        &mut self,
        parser_state: &ParserState,
        keyword_index: u8,
        length: u8,
        byte: u8,
    ) -> Option<ParserState> {
        let rest = KEYWORDS[usize::from(keyword_index)][usize::from(length)..].strip_prefix(&[byte])?;
        if !rest.is_empty() {
            return Some(ParserState {
                lexer_state: LexerState::Keyword { keyword_index, length: length + 1 },
                ..*parser_state
            });
        }
        let branches = &self.arena.branches[self.arena.get_frame(parser_state).branches.to_range()];
        let has_keyword = |node: &NodeId| self.nodes[*node].keywords[usize::from(keyword_index)];
        self.arena.nodes.clear();
        self.arena.nodes.extend(branches.iter().map(|branch| branch.expected_node).filter(has_keyword));
        self.end_value(parser_state, Digest::KEYWORD.append_u64(keyword_index.into()))
    }
}

pub fn make_number_prefix(digits: &[u8], lexer: NumberLexer, end: u32) -> NumberPrefix<'_> {
    NumberPrefix { lexer, digits: &digits[end as usize - lexer.count_mantissa_digits()..end as usize] }
}
