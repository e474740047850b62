//! Checks that an array with `uniqueItems` cannot run out of distinct values before it reaches its required
//! length.
//!
//! If every required item has more values than there are earlier items that it could duplicate, one value is
//! always unused.

use super::term::{TermArena, TermId};
use crate::error::CompileErrorKind;
use crate::json::{ArrayShape, Items, NodeId, Nodes, ObjectShape};

/// The number of JSON nesting levels that are searched for distinct values.
const MAX_DEPTH: usize = 6;
/// More items than any output contains.
const UNBOUNDED_ITEM_COUNT: u32 = 1 << 20;

pub struct CardinalityCounter<'v, 'a> {
    pub nodes: &'v Nodes,
    pub terms: &'v mut TermArena<'a>,
    pub term_of: &'v dyn Fn(NodeId) -> TermId,
}

impl CardinalityCounter<'_, '_> {
    pub fn check_unique_items(&mut self, id: NodeId) -> Result<(), CompileErrorKind> {
        let nodes = self.nodes;
        for array in nodes[id].arrays.iter().filter(|array| array.is_unique) {
            let required_unique_items = match (&array.required_unique_items, &array.items) {
                (None, Items::Counted(states)) => {
                    let unclosable_states = states.iter().filter(|state| !state.can_close);
                    unclosable_states
                        .filter_map(|state| {
                            Some((
                                state.find_cheapest_transition(nodes.costs(), states)?.0,
                                UNBOUNDED_ITEM_COUNT,
                            ))
                        })
                        .collect()
                }
                (required_unique_items, _) => required_unique_items.clone().unwrap_or_default(),
            };
            for (item, overlap_count) in
                required_unique_items.into_iter().filter(|&(_, overlap_count)| overlap_count > 0)
            {
                if self.count_values(item, overlap_count + 1, MAX_DEPTH)? <= overlap_count {
                    let subject = "uniqueItems, where the items have too few distinct values to guarantee the required length,";
                    return Err(CompileErrorKind::Unsupported {
                        subject: subject.into(),
                        suggestion: "lower minItems, or allow the items more values",
                    });
                }
            }
        }
        Ok(())
    }

    /// A lower bound on the number of distinct values of a node, capped at `limit`.
    fn count_values(&mut self, id: NodeId, limit: u32, depth: usize) -> Result<u32, CompileErrorKind> {
        let (nodes, budget) = (self.nodes, self.terms.budget);
        budget.consume_steps(8)?;
        if depth == 0 || !nodes.is_live(id) {
            return Ok(nodes.is_live(id).into());
        }
        // Shapes of one type may overlap, so unless they are provably disjoint, only the largest counts.
        let node = &nodes[id];
        let number_count = node.numbers.iter().map(|shape| shape.count_values(limit)).max().unwrap_or(0);
        let mut string_count = node.literals.len() as u32;
        for shape in &node.strings {
            string_count = string_count.max(shape.dfa.count_matches(shape.min, shape.max, limit, budget)?);
        }
        let keyword_count = node.keywords.iter().filter(|&&allowed| allowed).count() as u32;
        let scalar_count = keyword_count.saturating_add(number_count).saturating_add(string_count);
        if scalar_count >= limit {
            return Ok(limit);
        }
        let mut array_count = 0;
        for shape in &node.arrays {
            array_count = array_count.max(self.count_arrays(shape, limit, depth - 1)?);
        }
        let combine = if self.has_disjoint_objects(id)? { u32::saturating_add } else { u32::max };
        let mut object_count = 0;
        for shape in &node.objects {
            object_count = combine(object_count, self.count_objects(shape, limit, depth - 1)?);
        }
        Ok(scalar_count.saturating_add(array_count).saturating_add(object_count).min(limit))
    }

    fn has_disjoint_objects(&mut self, id: NodeId) -> Result<bool, CompileErrorKind> {
        let sets = &self.terms.expand_term((self.term_of)(id))?.objects;
        // Each of these became at most one shape.
        let are_simple = sets.iter().all(|set| set.excluded.is_empty() && set.sizes.min == 0);
        Ok(are_simple
            && sets
                .iter()
                .enumerate()
                .all(|(index, a)| sets[..index].iter().all(|b| self.terms.are_disjoint_objects(a, b))))
    }

    fn count_arrays(
        &mut self,
        shape: &ArrayShape,
        limit: u32,
        depth: usize,
    ) -> Result<u32, CompileErrorKind> {
        let &Items::Positional { ref prefix, rest, min, max } = &shape.items else { return Ok(1) };
        let get_item = |index: u32| prefix.get(index as usize).copied().unwrap_or(rest);
        let mut value_count = 1u32;
        if !shape.is_unique || min <= 1 {
            for index in 0..min.min(32) {
                value_count = value_count.saturating_mul(self.count_values(get_item(index), limit, depth)?);
            }
        }
        if min < max && (!shape.is_unique || min == 0) {
            value_count = value_count.max(self.count_values(get_item(min), limit, depth)?.saturating_add(1));
        }
        Ok(if shape.is_unique { value_count } else { value_count.max((max - min).saturating_add(1)) })
    }

    fn count_objects(
        &mut self,
        shape: &ObjectShape,
        limit: u32,
        depth: usize,
    ) -> Result<u32, CompileErrorKind> {
        let required_count = shape.members.iter().filter(|member| member.is_required).count();
        let is_size_unconstrained = shape.min as usize <= required_count && shape.max == u32::MAX;
        let mut value_count = if is_size_unconstrained
            && shape
                .additional_properties
                .iter()
                .any(|additional_properties| additional_properties.is_unbounded)
        {
            limit
        } else {
            1
        };
        for member in shape.members.iter().filter(|member| member.is_required || is_size_unconstrained) {
            if value_count < limit {
                let choice_count = self
                    .count_values(member.value, limit, depth)?
                    .saturating_add(u32::from(!member.is_required));
                value_count = value_count.saturating_mul(choice_count);
            }
        }
        Ok(value_count)
    }
}
