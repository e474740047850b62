//! Pushes and pops stack frames, and advances their branches from one value to the next.

use super::arena::{Branch, Container, Expected, LexerState, ParserState, Span, StackFrame};
use super::uniqueness::Digest;
use super::{ArrayShape, JsonRecognizer, NodeId, ObjectShape, Root};

impl<'a> JsonRecognizer<'a> {
    pub(super) fn get_array_shape(&self, branch: &Branch) -> &'a ArrayShape {
        &self.nodes[branch.node].arrays[branch.shape as usize]
    }

    pub(super) fn get_object_shape(&self, branch: &Branch) -> &'a ObjectShape {
        &self.nodes[branch.node].objects[branch.shape as usize]
    }

    fn create_frame(&mut self, container: Container, parent: u32, branches: Span) -> StackFrame {
        self.arena.opened_frame_count += 1;
        let contents_digest = if container == Container::Array { Digest::ARRAY } else { Digest::OBJECT };
        StackFrame {
            container,
            parent,
            branches,
            count: 0,
            id: Digest::FRAME.append_u64(self.arena.opened_frame_count),
            contents_digest,
            key_digest: contents_digest,
            needs_digest: false,
            is_in_non_first_unique_item: false,
            is_unique: false,
            has_finite_keys: false,
            has_non_alphanumeric_key_end: false,
        }
    }

    pub(super) fn open_root(&mut self, root: NodeId, tag: u32) -> ParserState {
        let start = self.arena.branches.len();
        self.arena.branches.push(Branch { shape: tag, expected_node: root, ..Branch::default() });
        let frame = self.create_frame(
            Container::Root,
            0,
            Span::from_appended(start, &self.arena.branches).unwrap_or_default(),
        );
        let frame_index = self.arena.push_frame(frame);
        ParserState {
            lexer_state: LexerState::Done,
            frame_index,
            is_known_distinct: false,
            is_known_live: false,
        }
        .with_expected(Expected::Value)
    }

    pub(super) fn begin_value(&mut self, parser_state: &ParserState, byte: u8) -> Option<ParserState> {
        let branches = &self.arena.branches[self.arena.get_frame(parser_state).branches.to_range()];
        let expected_nodes = branches.iter().map(|branch| branch.expected_node);
        self.arena.nodes.clear();
        self.arena.nodes.extend(expected_nodes.filter(|&node| self.nodes[node].first_bytes.contains(byte)));
        if self.arena.nodes.is_empty() {
            return None;
        }
        if self.arena.nodes.len() > 1 {
            self.arena.nodes.sort_unstable();
            self.arena.nodes.dedup();
        }
        match byte {
            b'[' => self.open_container(parser_state, Container::Array),
            b'{' => self.open_container(parser_state, Container::Object),
            _ => self.begin_scalar(parser_state, byte),
        }
    }

    fn open_container(&mut self, parser_state: &ParserState, container: Container) -> Option<ParserState> {
        let start = self.arena.branches.len();
        let (mut is_unique, mut has_finite_keys, mut has_non_alphanumeric_key_end) = (false, false, false);
        for &node in &self.arena.nodes {
            let shape_count = if container == Container::Array {
                is_unique |= self.nodes[node].arrays.iter().any(|array| array.is_unique);
                self.nodes[node].arrays.len()
            } else {
                has_finite_keys |= self.nodes[node].objects.iter().any(|object| object.has_finite_keys);
                has_non_alphanumeric_key_end |=
                    self.nodes[node].objects.iter().any(|object| object.has_non_alphanumeric_name_end);
                self.nodes[node].objects.len()
            };
            self.arena.branches.extend((0..shape_count as u32).map(|shape| Branch {
                node,
                shape,
                ..Branch::default()
            }));
        }
        let parent_frame = *self.arena.get_frame(parser_state);
        let frame = StackFrame {
            needs_digest: parent_frame.needs_digest || is_unique,
            is_in_non_first_unique_item: parent_frame.is_in_non_first_unique_item
                || (parent_frame.is_unique && parent_frame.count > 1),
            is_unique,
            has_finite_keys,
            has_non_alphanumeric_key_end,
            ..self.create_frame(
                container,
                parser_state.frame_index,
                Span::from_appended(start, &self.arena.branches)?,
            )
        };
        let expected = if container == Container::Array { Expected::FirstItem } else { Expected::FirstKey };
        Some(ParserState {
            frame_index: self.arena.push_frame(frame),
            ..parser_state.with_expected(expected)
        })
    }

    pub(super) fn begin_item(&mut self, parser_state: &ParserState) -> Option<ParserState> {
        let frame = *self.arena.get_frame(parser_state);
        let start = self.arena.branches.len();
        for index in frame.branches.to_range() {
            let branch = self.arena.branches[index];
            let transitions = self.get_array_shape(&branch).list_transitions(branch.position, frame.count);
            self.arena.branches.extend(transitions.map(|(expected_node, position)| Branch {
                position,
                expected_node,
                ..branch
            }));
        }
        // Paths through the `contains` NFA converge, so without deduplication the branches would double with
        // each item.
        if self.arena.branches.len() > start + 1 {
            let mut next = self.arena.branches.split_off(start);
            next.sort_unstable();
            next.dedup();
            self.arena.branches.append(&mut next);
        }
        let branches = Span::from_appended(start, &self.arena.branches)?;
        let is_known_distinct = parser_state.is_known_distinct && !frame.is_unique;
        let frame_index = self.arena.push_frame(StackFrame { branches, count: frame.count + 1, ..frame });
        Some(ParserState { frame_index, is_known_distinct, ..parser_state.with_expected(Expected::Value) })
    }

    pub(super) fn consume_comma(&mut self, parser_state: &ParserState) -> Option<ParserState> {
        let frame = self.arena.get_frame(parser_state);
        if frame.container == Container::Array {
            return self.begin_item(parser_state);
        }
        let allows_more_keys = self.arena.branches[frame.branches.to_range()].iter().any(|branch| {
            let (object, object_state) = (self.get_object_shape(branch), branch.get_object_state(frame));
            object.allows_additional_key(object_state)
                || object.list_allowed_members(object_state).next().is_some()
        });
        allows_more_keys.then(|| ParserState {
            is_known_distinct: parser_state.is_known_distinct && !frame.has_finite_keys,
            ..parser_state.with_expected(Expected::Key)
        })
    }

    pub(super) fn close_container(
        &mut self,
        parser_state: &ParserState,
        container: Container,
    ) -> Option<ParserState> {
        let frame = *self.arena.get_frame(parser_state);
        if frame.container != container {
            return None;
        }
        self.arena.nodes.clear();
        for index in frame.branches.to_range() {
            let branch = self.arena.branches[index];
            let can_close = match container {
                Container::Array => self.get_array_shape(&branch).can_close(branch.position, frame.count),
                _ => self.get_object_shape(&branch).can_close(branch.get_object_state(&frame)),
            };
            self.arena.nodes.extend(can_close.then_some(branch.node));
        }
        self.end_value(&ParserState { frame_index: frame.parent, ..*parser_state }, frame.contents_digest)
    }

    /// Ends a value that satisfies the nodes in `arena.nodes`, which the current frame expects.
    pub(super) fn end_value(&mut self, parser_state: &ParserState, value: Digest) -> Option<ParserState> {
        if self.arena.nodes.is_empty() {
            return None;
        }
        let mut frame = *self.arena.get_frame(parser_state);
        if frame.container == Container::Root {
            return Some(match self.automaton.root {
                Root::Value(_) => ParserState { lexer_state: LexerState::Done, ..*parser_state },
                Root::Tagged(_) => self.enter_tag_end(parser_state, 0),
            });
        }
        let next_state = parser_state.with_expected(Expected::Separator);
        if frame.branches.to_range().len() == 1 && !frame.needs_digest {
            return Some(next_state);
        }
        let is_duplicate = frame.is_unique && !self.arena.digest_set.insert(frame.id.append_digest(value));
        frame.contents_digest = match frame.container {
            Container::Array => frame.contents_digest.append_digest(value),
            _ => frame.contents_digest.combine_unordered(frame.key_digest.append_digest(value)),
        };
        self.arena.nodes.sort_unstable();
        let start = self.arena.branches.len();
        for index in frame.branches.to_range() {
            let branch = self.arena.branches[index];
            if self.arena.nodes.binary_search(&branch.expected_node).is_ok()
                && !(is_duplicate && self.get_array_shape(&branch).is_unique)
            {
                self.arena.branches.push(branch);
            }
        }
        frame.branches = Span::from_appended(start, &self.arena.branches)?;
        Some(ParserState { frame_index: self.arena.push_frame(frame), ..next_state })
    }
}
