//! One shape of array.

use super::NodeId;
use super::node::{Costs, INFINITE_COST};
use crate::budget::Budget;
use crate::error::CompileErrorKind;

pub struct ArrayShape {
    pub items: Items,
    pub is_unique: bool,
    /// For `is_unique`: the items that the array may still require, each with the number of earlier items
    /// that it could duplicate. `None` if that is unknown.
    pub required_unique_items: Option<Vec<(NodeId, u32)>>,
}

pub enum Items {
    /// The length is counted outside the automaton, so its bounds add no states.
    Positional { prefix: Vec<NodeId>, rest: NodeId, min: u32, max: u32 },
    /// An NFA over items, for `contains`. State 0 is the start state.
    Counted(Vec<ItemState>),
}

pub struct ItemState {
    /// An item, and the state that it leads to.
    pub transitions: Vec<(NodeId, u64)>,
    pub can_close: bool,
    closing_cost: u32,
}

impl ItemState {
    pub fn new(transitions: Vec<(NodeId, u64)>, can_close: bool) -> Self {
        Self { transitions, can_close, closing_cost: if can_close { 1 } else { INFINITE_COST } }
    }

    /// The item on the shortest path to the end of the array, and the cost of that path.
    pub fn find_cheapest_transition(&self, costs: &Costs, states: &[Self]) -> Option<(NodeId, u32)> {
        let cost_via = |&(item, next): &(NodeId, u64)| {
            (item, get_item_cost(costs, item).saturating_add(states[next as usize].closing_cost))
        };
        self.transitions.iter().map(cost_via).min_by_key(|&(_, cost)| cost)
    }
}

/// An item and its comma.
fn get_item_cost(costs: &Costs, item: NodeId) -> u32 {
    costs.get(item).saturating_add(1)
}

impl ArrayShape {
    /// The items that may follow `count` others in `state`, each with the state after it.
    pub fn list_transitions(&self, state: u64, count: u32) -> impl Iterator<Item = (NodeId, u64)> {
        let (positional, counted) = match &self.items {
            Items::Positional { prefix, rest, max, .. } => {
                ((count < *max).then(|| (*prefix.get(count as usize).unwrap_or(rest), 0)), &[][..])
            }
            Items::Counted(states) => (None, &states[state as usize].transitions[..]),
        };
        positional.into_iter().chain(counted.iter().copied())
    }

    pub fn can_close(&self, state: u64, count: u32) -> bool {
        match &self.items {
            Items::Positional { min, .. } => count >= *min,
            Items::Counted(states) => states[state as usize].can_close,
        }
    }

    pub fn compute_closing_cost(&self, costs: &Costs, state: u64, count: u32) -> u32 {
        match &self.items {
            Items::Positional { prefix, rest, min, .. } => {
                let required_prefix = prefix.iter().take(*min as usize).skip(count as usize);
                let padding = get_item_cost(costs, *rest)
                    .saturating_mul(min.saturating_sub(count.max(prefix.len() as u32)));
                required_prefix.fold(padding.saturating_add(1), |total, &item| {
                    total.saturating_add(get_item_cost(costs, item))
                })
            }
            Items::Counted(states) => states[state as usize].closing_cost,
        }
    }

    pub fn list_required_items(&self) -> Vec<NodeId> {
        match &self.items {
            Items::Positional { prefix, rest, min, .. } => {
                prefix.iter().chain([rest]).take(*min as usize).copied().collect()
            }
            Items::Counted(_) => Vec::new(),
        }
    }

    /// Updates the closing cost of each state from the item costs, to a fixed point.
    pub fn compute_min_lengths(&mut self, costs: &Costs, budget: &Budget) -> Result<(), CompileErrorKind> {
        let Items::Counted(states) = &mut self.items else { return Ok(()) };
        let mut has_converged = false;
        while !std::mem::replace(&mut has_converged, true) {
            for index in (0..states.len()).rev() {
                budget.consume_steps(states[index].transitions.len())?;
                let cost = states[index]
                    .find_cheapest_transition(costs, states)
                    .map_or(INFINITE_COST, |(_, cost)| cost);
                if cost < states[index].closing_cost {
                    states[index].closing_cost = cost;
                    has_converged = false;
                }
            }
        }
        Ok(())
    }

    pub fn prune_unsatisfiable(&mut self, costs: &Costs) {
        match &mut self.items {
            Items::Positional { prefix, rest, max, .. } => {
                let first_unsatisfiable =
                    prefix.iter().chain([&*rest]).position(|&item| !costs.is_live(item));
                *max = first_unsatisfiable.map_or(*max, |index| (index as u32).min(*max));
            }
            Items::Counted(states) => {
                let is_live: Vec<bool> =
                    states.iter().map(|state| state.closing_cost != INFINITE_COST).collect();
                for state in states {
                    state.transitions.retain(|&(item, next)| costs.is_live(item) && is_live[next as usize]);
                }
            }
        }
    }
}
