//! The distance from a parser state to an accepting state. Some byte always reduces it, unless uniqueness
//! forbids that byte.

use super::arena::{Branch, Container, Expected, LexerState, ParserState, Scan, StackFrame, StringState};
use super::literals::LiteralPrefix;
use super::node::INFINITE_COST;
use super::scalars::make_number_prefix;
use super::{JsonRecognizer, KEYWORDS, LiteralSet, NodeId};
use crate::recognizer::pack_distance;

/// For each branch of a stack frame, the cost of the text after that frame closes.
type OuterCosts = Vec<u32>;

impl JsonRecognizer<'_> {
    pub(super) fn compute_distance_to_end(&self, parser_state: &ParserState) -> u64 {
        let frame = self.arena.get_frame(parser_state);
        match parser_state.lexer_state {
            LexerState::Done => 0,
            LexerState::Text(text_state) => pack_distance(
                self.get_tags().compute_cost_from(text_state, self.nodes),
                text_state.decoder.get_max_remaining_bytes(),
            ),
            LexerState::TagEnd(length) => pack_distance(self.get_tag_end(frame).len() as u32 - length, 0),
            LexerState::Whitespace(expected, state) => {
                let outer_costs = self.compute_outer_costs(frame);
                let costs = self.get_branches(frame).iter().zip(outer_costs);
                let cost = min_cost(costs.map(|(branch, outer_cost)| {
                    self.compute_whitespace_cost(frame, branch, expected).saturating_add(outer_cost)
                }));
                pack_distance(
                    cost,
                    self.get_whitespace_dfa(parser_state)
                        .map_or(0, |whitespace_dfa| whitespace_dfa.get_distance(state)),
                )
            }
            LexerState::Keyword { keyword_index, length } => {
                let remaining_cost = KEYWORDS[usize::from(keyword_index)].len() as u32 - u32::from(length);
                let after = self.compute_cost_after_value(frame, &self.compute_outer_costs(frame), |node| {
                    self.nodes[node].keywords[usize::from(keyword_index)]
                });
                pack_distance(remaining_cost.saturating_add(after), 0)
            }
            LexerState::Number { lexer, scans, digits_end } => {
                let (outer_costs, number_prefix) = (
                    self.compute_outer_costs(frame),
                    make_number_prefix(&self.arena.digits, lexer, digits_end),
                );
                let costs = self.arena.scans[scans.to_range()].iter().filter_map(|&scan| {
                    let Scan::Number { node, shape } = scan else { return None };
                    let remaining_cost =
                        self.nodes[node].numbers[shape as usize].compute_distance(number_prefix)?;
                    Some(remaining_cost.saturating_add(self.compute_cost_after_value(
                        frame,
                        &outer_costs,
                        |expected_node| expected_node == node,
                    )))
                });
                // Whitespace that a pattern requires ends the number, so it must also reduce the distance.
                pack_distance(min_cost(costs), u32::MAX)
            }
            LexerState::String(string) => {
                let outer_costs = self.compute_outer_costs(frame);
                let scans = self.arena.scans[string.scans.to_range()].iter();
                let cost = min_cost(
                    scans.map(|&scan| self.compute_scan_cost(parser_state, &string, scan, &outer_costs)),
                );
                pack_distance(cost, string.decoder.get_max_remaining_bytes())
            }
        }
    }

    fn get_branches(&self, frame: &StackFrame) -> &[Branch] {
        &self.arena.branches[frame.branches.to_range()]
    }

    fn compute_outer_costs(&self, innermost: &StackFrame) -> OuterCosts {
        let get_parent = |frame: &&StackFrame| {
            (frame.container != Container::Root).then(|| &self.arena.frames[frame.parent as usize])
        };
        let open_frames: Vec<&StackFrame> = std::iter::successors(Some(innermost), get_parent).collect();
        open_frames.windows(2).rev().fold(vec![0], |parent_outer_costs, pair| {
            let compute_branch_distance = |branch: &Branch| {
                self.compute_cost_after_value(pair[1], &parent_outer_costs, |expected_node| {
                    expected_node == branch.node
                })
            };
            self.get_branches(pair[0]).iter().map(compute_branch_distance).collect()
        })
    }

    /// The cost of the text after a value that satisfies the nodes for which `is_satisfied` is true.
    fn compute_cost_after_value(
        &self,
        frame: &StackFrame,
        outer_costs: &[u32],
        is_satisfied: impl Fn(NodeId) -> bool,
    ) -> u32 {
        let satisfied = self
            .get_branches(frame)
            .iter()
            .zip(outer_costs)
            .filter(|(branch, _)| is_satisfied(branch.expected_node));
        min_cost(
            satisfied.map(|(branch, &outer_cost)| {
                self.compute_closing_cost(frame, branch).saturating_add(outer_cost)
            }),
        )
    }

    fn compute_closing_cost(&self, frame: &StackFrame, branch: &Branch) -> u32 {
        match frame.container {
            Container::Root => self.get_tag_end(frame).len() as u32,
            Container::Array => self.get_array_shape(branch).compute_closing_cost(
                self.nodes.costs(),
                branch.position,
                frame.count,
            ),
            Container::Object => self
                .get_object_shape(branch)
                .compute_closing_cost(self.nodes.costs(), branch.get_object_state(frame)),
        }
    }

    fn compute_whitespace_cost(&self, frame: &StackFrame, branch: &Branch, expected: Expected) -> u32 {
        let costs = self.nodes.costs();
        match expected {
            Expected::FirstItem | Expected::FirstKey | Expected::Separator => {
                self.compute_closing_cost(frame, branch)
            }
            Expected::Value | Expected::Colon => sum_costs([
                (expected == Expected::Colon).into(),
                costs.get(branch.expected_node),
                self.compute_closing_cost(frame, branch),
            ]),
            Expected::Key => {
                let (object, object_state) = (self.get_object_shape(branch), branch.get_object_state(frame));
                let members = object.list_allowed_members(object_state).map(|index| {
                    (
                        object.members[index].compute_cost(costs),
                        object.advance_past_member(object_state, index),
                    )
                });
                let additional_properties = object
                    .additional_properties
                    .iter()
                    .filter(|_| object.allows_additional_key(object_state));
                let candidates = members.chain(additional_properties.map(|additional_properties| {
                    (additional_properties.compute_cost(costs), object_state.advance_past_additional_key())
                }));
                // A member's cost includes the comma, which has already been consumed.
                min_cost(candidates.map(|(cost, after)| {
                    (cost - 1).saturating_add(object.compute_closing_cost(costs, after))
                }))
            }
        }
    }

    /// A partial character counts as consumed.
    fn compute_scan_cost(
        &self,
        parser_state: &ParserState,
        string: &StringState,
        scan: Scan,
        outer_costs: &[u32],
    ) -> u32 {
        let (frame, costs) = (self.arena.get_frame(parser_state), self.nodes.costs());
        let partial_char_count = u32::from(!string.decoder.is_between_characters());
        let literal_suffix_cost = |literals: &LiteralSet, prefix: LiteralPrefix, index| {
            literals.get_suffix(prefix, index).chars().count() as u32 - partial_char_count
        };
        let dfa_suffix_cost = self.get_dfa_scan(parser_state, scan).map_or(0, |dfa_scan| {
            let match_distance =
                dfa_scan.dfa.get_distance_from(dfa_scan.state, string.decoder).unwrap_or(INFINITE_COST);
            match_distance.max(dfa_scan.min.saturating_sub(string.length + partial_char_count))
        });
        let cost_after_string = |node| {
            self.compute_cost_after_value(frame, outer_costs, |expected_node| expected_node == node)
                .saturating_add(1)
        };
        let cost_after_key = |branch: u32, value, after| {
            sum_costs([
                2,
                costs.get(value),
                self.get_key_branch(parser_state, branch).1.compute_closing_cost(costs, after),
                outer_costs[branch as usize],
            ])
        };
        match scan {
            Scan::Literal { node, prefix } => {
                let literals = &self.nodes[node].literals;
                let remaining_cost = min_cost(
                    literals
                        .list_candidates(prefix, string.decoder)
                        .map(|index| literal_suffix_cost(literals, prefix, index)),
                );
                remaining_cost.saturating_add(cost_after_string(node))
            }
            Scan::Language { node, .. } => dfa_suffix_cost.saturating_add(cost_after_string(node)),
            Scan::Member { branch, prefix } => {
                let (_, object, object_state) = self.get_key_branch(parser_state, branch);
                let literals = object.names.list_candidates(prefix, string.decoder);
                min_cost(
                    literals
                        .filter(|&literal| {
                            object.allows_member(object_state, object.get_member_index(literal))
                        })
                        .map(|literal| {
                            let index = object.get_member_index(literal);
                            let after = cost_after_key(
                                branch,
                                object.members[index].value,
                                object.advance_past_member(object_state, index),
                            );
                            literal_suffix_cost(&object.names, prefix, literal).saturating_add(after)
                        }),
                )
            }
            Scan::AdditionalKey { branch, class, .. } => {
                let (_, object, object_state) = self.get_key_branch(parser_state, branch);
                dfa_suffix_cost.saturating_add(cost_after_key(
                    branch,
                    object.additional_properties[class as usize].value,
                    object_state.advance_past_additional_key(),
                ))
            }
            Scan::Number { .. } => INFINITE_COST,
        }
    }
}

fn min_cost(costs: impl Iterator<Item = u32>) -> u32 {
    costs.min().unwrap_or(INFINITE_COST)
}

fn sum_costs<const N: usize>(costs: [u32; N]) -> u32 {
    costs.into_iter().fold(0, u32::saturating_add)
}
