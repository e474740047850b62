//! The compiled form of a schema: an arena of nodes, each a union of shapes for each type.
//!
//! A cost approximates the minimum text length, in characters. The least fixed point of the costs also
//! determines liveness: a node whose cost stays [`INFINITE_COST`] has no finite text, and is pruned.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::{ArrayShape, LiteralSet, NumberShape, ObjectShape};
use crate::automata::Dfa;
use crate::budget::Budget;
use crate::byte_set::ByteSet;
use crate::error::CompileErrorKind;

pub const KEYWORDS: [&[u8]; 3] = [b"null", b"false", b"true"];

/// Costs saturate here.
pub const INFINITE_COST: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u32);

#[derive(Default)]
pub struct Node {
    pub keywords: [bool; 3],
    pub numbers: Vec<NumberShape>,
    pub literals: LiteralSet,
    pub strings: Vec<StringShape>,
    pub arrays: Vec<ArrayShape>,
    pub objects: Vec<ObjectShape>,
    pub first_bytes: ByteSet,
}

/// A prefix is live if a match is within `max` characters: the DFA can always pad a match up to `min`.
pub struct StringShape {
    pub dfa: Arc<Dfa>,
    pub min: u32,
    pub max: u32,
    pub is_unbounded: bool,
}

impl StringShape {
    pub fn new(dfa: Arc<Dfa>, min: u32, max: u32) -> Self {
        // A bound that the pattern already enforces would only slow down its masks.
        let max = if max != u32::MAX && dfa.has_max_length(max) { u32::MAX } else { max };
        Self { is_unbounded: max == u32::MAX && dfa.is_unbounded(), dfa, min, max }
    }
}

#[derive(Default)]
pub struct Nodes {
    nodes: Vec<Node>,
    costs: Costs,
}

#[derive(Default)]
pub struct Costs(Vec<u32>);

impl Costs {
    pub fn get(&self, id: NodeId) -> u32 {
        self.0[id.0 as usize]
    }

    pub fn is_live(&self, id: NodeId) -> bool {
        self.get(id) != INFINITE_COST
    }
}

impl Nodes {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn costs(&self) -> &Costs {
        &self.costs
    }

    pub fn is_live(&self, id: NodeId) -> bool {
        self.costs.is_live(id)
    }

    pub fn push(&mut self, node: Node) {
        let keywords = KEYWORDS
            .iter()
            .zip(node.keywords)
            .filter(|&(_, allowed)| allowed)
            .map(|(text, _)| text.len() as u32);
        let numbers = node.numbers.iter().map(NumberShape::compute_cost);
        let literals = node.literals.iter().map(|literal| literal.chars().count() as u32 + 2);
        let strings = node.strings.iter().map(|shape| shape.dfa.get_distance(Dfa::START).max(shape.min) + 2);
        self.costs
            .0
            .push(keywords.chain(numbers).chain(literals).chain(strings).min().unwrap_or(INFINITE_COST));
        self.nodes.push(node);
    }

    /// Lowers the costs of the nodes from `first_index` on to their fixed point.
    pub fn compute_min_lengths(
        &mut self,
        first_index: usize,
        budget: &Budget,
    ) -> Result<(), CompileErrorKind> {
        let mut has_converged = false;
        while !std::mem::replace(&mut has_converged, true) {
            // Children mostly come after their parents.
            for (index, node) in self.nodes.iter_mut().enumerate().skip(first_index).rev() {
                let mut closing_cost = INFINITE_COST;
                for array in &mut node.arrays {
                    array.compute_min_lengths(&self.costs, budget)?;
                    closing_cost = closing_cost.min(array.compute_closing_cost(&self.costs, 0, 0));
                }
                for object in &node.objects {
                    budget.consume_steps(object.members.len())?;
                    closing_cost =
                        closing_cost.min(object.compute_closing_cost(&self.costs, Default::default()));
                }
                budget.consume_steps(1)?;
                if closing_cost.saturating_add(1) < self.costs.0[index] {
                    self.costs.0[index] = closing_cost + 1;
                    has_converged = false;
                }
            }
        }
        Ok(())
    }

    /// Follows required children from an unsatisfiable node to the one that is the root cause.
    pub fn find_unsatisfiable_node(&self, root: NodeId) -> NodeId {
        let mut path = vec![root];
        loop {
            let last = path[path.len() - 1];
            let required_children = match (&self[last].objects[..], &self[last].arrays[..]) {
                ([object], []) => object
                    .members
                    .iter()
                    .filter(|member| member.is_required)
                    .map(|member| member.value)
                    .collect(),
                ([], [array]) => array.list_required_items(),
                _ => Vec::new(),
            };
            match required_children.into_iter().find(|&child| !self.is_live(child) && !path.contains(&child))
            {
                Some(child) => path.push(child),
                None => return last,
            }
        }
    }

    /// Removes every transition to an unsatisfiable node from the nodes from `first_index` on.
    pub fn prune_unsatisfiable(&mut self, first_index: usize) {
        let costs = &self.costs;
        for node in &mut self.nodes[first_index..] {
            node.arrays.retain(|array| array.compute_closing_cost(costs, 0, 0) != INFINITE_COST);
            node.arrays.iter_mut().for_each(|array| array.prune_unsatisfiable(costs));
            node.objects
                .retain(|object| object.compute_closing_cost(costs, Default::default()) != INFINITE_COST);
            node.objects.iter_mut().for_each(|object| object.prune_unsatisfiable(costs));

            let keywords = KEYWORDS.iter().zip(node.keywords).map(|(text, allowed)| (text[0], allowed));
            let has_strings = !(node.literals.is_empty() && node.strings.is_empty());
            let other_types =
                [(b'"', has_strings), (b'[', !node.arrays.is_empty()), (b'{', !node.objects.is_empty())];
            node.first_bytes =
                keywords.chain(other_types).filter(|&(_, allowed)| allowed).map(|(byte, _)| byte).collect();
            if !node.numbers.is_empty() {
                node.first_bytes |= const { ByteSet::from_bytes(b"-0123456789") };
            }
        }
    }
}

impl Index<NodeId> for Nodes {
    type Output = Node;
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl IndexMut<NodeId> for Nodes {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }
}
