//! JSON values between fixed texts: structural tags and tool calls.
//!
//! Outside the values, the text is matched by a DFA that reaches a match state at the end of a tag's `begin`.

use std::sync::Arc;

use super::arena::{LexerState, ParserState, StackFrame};
use super::literals::LiteralPrefix;
use super::node::INFINITE_COST;
use super::number::NumberLexer;
use super::{JsonRecognizer, LiteralSet, NodeId, Nodes, Root};
use crate::automata::{Alphabet, Dfa, StateId};
use crate::budget::Budget;
use crate::byte_set::ByteSet;
use crate::decoder::{CharDecoder, Decoded, Encoding};
use crate::error::{CompileErrorKind, quote_excerpt};
use crate::recognizer::Recognizer;

pub struct Tag {
    pub begin: String,
    pub value: NodeId,
    pub end: String,
}

/// The text that may precede a tag.
#[derive(Clone, Copy)]
pub enum TagLeadIn<'a> {
    /// Any text, in which each of these triggers forces a tag.
    FreeText(&'a [&'a str]),
    /// This text, followed by a tag.
    Required(&'a str),
    /// This text followed by a tag, or the end of the output.
    Optional(&'a str),
}

pub struct TagSet {
    /// The text before the first tag, and the text after each tag if any is allowed.
    texts: Vec<TextAutomaton>,
    text_after_tag: Option<u8>,
    /// The last tag may have an empty `begin`, and then represents the untagged value.
    tags: Vec<Tag>,
    untagged_value: Option<u32>,
    /// The maximum cost of any tag after its `begin`.
    max_body_cost: u32,
}

struct TextAutomaton {
    dfa: Arc<Dfa>,
    phases: Vec<TextPhase>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TextPhase {
    CanEnd,
    Committed,
    BeginMatched(u32),
}

/// A position outside the JSON values.
#[derive(Clone, Copy)]
pub struct TextState {
    text: u8,
    pub state: StateId,
    pub decoder: CharDecoder,
}

impl TextState {
    pub const START: Self = Self { text: 0, state: Dfa::START, decoder: CharDecoder::BetweenCharacters };
}

impl TextAutomaton {
    fn new(tags: &[Tag], lead_in: TagLeadIn, budget: &Budget) -> Result<Self, CompileErrorKind> {
        #[derive(Clone, PartialEq, Eq, Hash)]
        enum Key {
            /// The longest suffix of the free text that is a prefix of a trigger.
            Free(String),
            InBegin(LiteralPrefix),
        }
        let (triggers, before) = match lead_in {
            TagLeadIn::FreeText(triggers) => (triggers, ""),
            TagLeadIn::Required(before) | TagLeadIn::Optional(before) => (&[][..], before),
        };
        let mut order: Vec<usize> = (0..tags.len()).collect();
        order.sort_by_key(|&index| &tags[index].begin);
        let begins = order.iter().map(|&index| format!("{before}{}", tags[index].begin).into());
        let begins = LiteralSet::new(begins.collect());
        let advance_prefix = |prefix, c| {
            begins.advance_prefix(prefix, CharDecoder::default(), Decoded::Character(c), |_| true)
        };
        let after_free_text = |extended: String| {
            let mut suffixes = extended.char_indices().map(|(start, _)| &extended[start..]);
            if let Some(trigger) = suffixes.clone().find(|suffix| triggers.contains(suffix)) {
                return trigger.chars().try_fold(begins.get_root_prefix(), advance_prefix).map(Key::InBegin);
            }
            let partial = suffixes.find(|suffix| triggers.iter().any(|trigger| trigger.starts_with(suffix)));
            Some(Key::Free(partial.unwrap_or_default().to_owned()))
        };

        let alphabet = Alphabet::from_chars(begins.iter().flat_map(str::chars));
        let is_free = matches!(lead_in, TagLeadIn::FreeText(_));
        let start = if is_free { Key::Free(String::new()) } else { Key::InBegin(begins.get_root_prefix()) };
        let (dfa, keys) =
            Dfa::from_reachable_states(alphabet, start, budget, |key, representatives, row| match key {
                Key::Free(tail) => {
                    budget
                        .consume_steps(representatives.len() * (1 + tail.len()) * (8 + triggers.len()) / 8)?;
                    row.extend(representatives.iter().map(|c| after_free_text(format!("{tail}{c}"))));
                    Ok(false)
                }
                Key::InBegin(prefix) => {
                    row.extend(representatives.iter().map(|&c| advance_prefix(*prefix, c).map(Key::InBegin)));
                    Ok(begins.find_exact_match(*prefix).is_some())
                }
            })?;
        let get_phase = |key: &Key| match *key {
            Key::Free(_) => TextPhase::CanEnd,
            Key::InBegin(prefix) => match begins.find_exact_match(prefix) {
                Some(literal) => TextPhase::BeginMatched(order[literal] as u32),
                None if matches!(lead_in, TagLeadIn::Optional(_)) && prefix == begins.get_root_prefix() => {
                    TextPhase::CanEnd
                }
                None => TextPhase::Committed,
            },
        };
        Ok(Self { dfa: Arc::new(dfa), phases: keys.iter().map(get_phase).collect() })
    }
}

impl TagSet {
    /// Free text around any number of tags.
    pub fn from_triggers(
        tags: Vec<Tag>,
        triggers: &[&str],
        nodes: &Nodes,
        budget: &Budget,
    ) -> Result<Self, CompileErrorKind> {
        validate_tags(&tags, triggers, nodes, budget)?;
        let tag_set = Self::new(tags, TagLeadIn::FreeText(triggers), None, None, nodes, budget)?;
        Ok(Self { text_after_tag: Some(0), ..tag_set })
    }

    /// No tag's `begin` may be a prefix of another's. An `untagged_value` is an alternative to the tags and
    /// to a required `first` lead-in, and must differ from them in its first byte.
    pub fn new(
        mut tags: Vec<Tag>,
        first: TagLeadIn,
        separator: Option<TagLeadIn>,
        untagged_value: Option<NodeId>,
        nodes: &Nodes,
        budget: &Budget,
    ) -> Result<Self, CompileErrorKind> {
        if tags.is_empty() {
            return Err(CompileErrorKind::Malformed {
                expected: "at least one structure",
                found: "none".into(),
            });
        }
        let texts =
            [first].into_iter().chain(separator).map(|lead_in| TextAutomaton::new(&tags, lead_in, budget));
        let texts = texts.collect::<Result<_, _>>()?;
        tags.extend(untagged_value.map(|value| Tag { begin: String::new(), value, end: String::new() }));
        let body_costs =
            tags.iter().map(|tag| nodes.costs().get(tag.value).saturating_add(tag.end.len() as u32));
        Ok(Self {
            texts,
            text_after_tag: separator.map(|_| 1),
            untagged_value: untagged_value.map(|_| tags.len() as u32 - 1),
            max_body_cost: body_costs.max().unwrap_or_default(),
            tags,
        })
    }

    pub(super) fn get_dfa(&self, text_state: TextState) -> &Dfa {
        &self.texts[usize::from(text_state.text)].dfa
    }

    fn get_phase(&self, text_state: TextState) -> TextPhase {
        self.texts[usize::from(text_state.text)].phases[text_state.state as usize]
    }

    pub(super) fn can_end(&self, text_state: TextState) -> bool {
        text_state.decoder.is_between_characters() && self.get_phase(text_state) == TextPhase::CanEnd
    }

    pub(super) fn compute_cost_from(&self, text_state: TextState, nodes: &Nodes) -> u32 {
        if self.get_phase(text_state) == TextPhase::CanEnd {
            return 0;
        }
        let begin_distance = self.get_dfa(text_state).get_distance_from(text_state.state, text_state.decoder);
        let untagged = self
            .get_untagged_value(text_state)
            .map_or(INFINITE_COST, |tag| nodes.costs().get(self.tags[tag as usize].value));
        begin_distance
            .map_or(INFINITE_COST, |distance| self.max_body_cost.saturating_add(distance + 1))
            .min(untagged)
    }

    /// The tag index of the untagged value, if it may start here.
    fn get_untagged_value(&self, text_state: TextState) -> Option<u32> {
        self.untagged_value.filter(|_| {
            (text_state.text, text_state.state) == (0, Dfa::START)
                && text_state.decoder.is_between_characters()
        })
    }
}

/// Every tag must be reachable, and distinguishable from the others before its value starts.
fn validate_tags(
    tags: &[Tag],
    triggers: &[&str],
    nodes: &Nodes,
    budget: &Budget,
) -> Result<(), CompileErrorKind> {
    let make_malformed_error =
        |expected, found: &str| Err(CompileErrorKind::Malformed { expected, found: quote_excerpt(found) });
    let texts = triggers.iter().copied().chain(tags.iter().map(|tag| tag.begin.as_str()));
    budget.consume_steps(
        (tags.len() + triggers.len()) * texts.map(|text| 1 + text.len() / 16).sum::<usize>(),
    )?;
    for (index, trigger) in triggers.iter().enumerate().filter(|_| !tags.is_empty()) {
        if trigger.is_empty() || !tags.iter().any(|tag| tag.begin.starts_with(trigger)) {
            return make_malformed_error("a trigger that is the start of a structure's begin", trigger);
        }
        if triggers.iter().enumerate().any(|(other, text)| other != index && trigger.contains(text)) {
            return make_malformed_error("a trigger that does not contain another", trigger);
        }
    }
    for (index, tag) in tags.iter().enumerate() {
        if !nodes[tag.value].numbers.is_empty()
            && tag.end.bytes().next().is_some_and(|byte| NumberLexer::BYTES.contains(byte))
        {
            return make_malformed_error(
                "an end that cannot be parsed as a continuation of the number before it",
                &tag.end,
            );
        }
        if !triggers.iter().any(|trigger| tag.begin.starts_with(trigger)) {
            return make_malformed_error("a begin that starts with a trigger", &tag.begin);
        }
        if tags
            .iter()
            .enumerate()
            .any(|(other, other_tag)| other != index && tag.begin.starts_with(&other_tag.begin))
        {
            return make_malformed_error(
                "a begin that does not start with another structure's begin",
                &tag.begin,
            );
        }
    }
    Ok(())
}

impl<'a> JsonRecognizer<'a> {
    pub(super) fn get_tags(&self) -> &'a TagSet {
        match &self.automaton.root {
            Root::Tagged(tags) => tags,
            Root::Value(_) => unreachable!("only tagged text has states outside its JSON values"),
        }
    }

    fn get_tag_index(&self, root: &StackFrame) -> u32 {
        self.arena.branches[root.branches.to_range().start].shape
    }

    /// The `end` text that follows the root value.
    pub(super) fn get_tag_end(&self, root: &StackFrame) -> &'a [u8] {
        match &self.automaton.root {
            Root::Tagged(tags) => tags.tags[self.get_tag_index(root) as usize].end.as_bytes(),
            Root::Value(_) => &[],
        }
    }

    fn open_tag(&mut self, tag: u32) -> ParserState {
        self.open_root(self.get_tags().tags[tag as usize].value, tag)
    }

    /// The start state of the untagged value, if it may start here.
    pub(super) fn open_untagged_value(&mut self, text_state: TextState) -> Option<ParserState> {
        self.get_tags().get_untagged_value(text_state).map(|tag| self.open_tag(tag))
    }

    pub(super) fn list_text_bytes(&self, text_state: TextState) -> ByteSet {
        let tags = self.get_tags();
        if !text_state.decoder.is_between_characters() {
            return text_state.decoder.list_next_bytes();
        }
        let untagged = tags
            .get_untagged_value(text_state)
            .map(|tag| self.nodes[tags.tags[tag as usize].value].first_bytes);
        tags.get_dfa(text_state).list_next_bytes(text_state.state) | untagged.unwrap_or(ByteSet::EMPTY)
    }

    pub(super) fn step_text(
        &mut self,
        parser_state: &ParserState,
        text_state: TextState,
        byte: u8,
    ) -> Option<ParserState> {
        let decoded = text_state.decoder.push_byte(byte, Encoding::Utf8)?;
        let Some((state, _)) =
            self.get_tags().get_dfa(text_state).next_state_decoded(text_state.state, decoded)
        else {
            let value = self.open_untagged_value(text_state)?;
            return self.next_state(&value, byte);
        };
        Some(match decoded {
            Decoded::Partial(decoder) => ParserState {
                lexer_state: LexerState::Text(TextState { decoder, ..text_state }),
                ..*parser_state
            },
            Decoded::Character(_) => self.enter_text(parser_state, text_state, state),
        })
    }

    /// The state at a character boundary in the same text as `before`.
    pub(super) fn enter_text(
        &mut self,
        parser_state: &ParserState,
        before: TextState,
        state: StateId,
    ) -> ParserState {
        let text_state = TextState { state, decoder: CharDecoder::default(), ..before };
        match self.get_tags().get_phase(text_state) {
            TextPhase::BeginMatched(tag) => self.open_tag(tag),
            _ => ParserState { lexer_state: LexerState::Text(text_state), ..*parser_state },
        }
    }

    pub(super) fn step_tag_end(
        &mut self,
        parser_state: &ParserState,
        length: u32,
        byte: u8,
    ) -> Option<ParserState> {
        (self.get_tag_end(self.arena.get_frame(parser_state))[length as usize] == byte)
            .then(|| self.enter_tag_end(parser_state, length + 1))
    }

    pub(super) fn enter_tag_end(&self, parser_state: &ParserState, length: u32) -> ParserState {
        let (tags, root) = (self.get_tags(), self.arena.get_frame(parser_state));
        let lexer_state =
            match tags.text_after_tag.filter(|_| tags.untagged_value != Some(self.get_tag_index(root))) {
                _ if (length as usize) < self.get_tag_end(root).len() => LexerState::TagEnd(length),
                Some(text) => LexerState::Text(TextState { text, ..TextState::START }),
                None => LexerState::Done,
            };
        ParserState { lexer_state, ..*parser_state }
    }
}
