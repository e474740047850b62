//! One shape of object: named members, and additional properties anywhere among them.
//!
//! Members are ordered within their property group, and groups may interleave. Most objects have one group.

use std::ops::Range;
use std::sync::Arc;

use super::node::{Costs, INFINITE_COST};
use super::uniqueness::Digest;
use super::{LiteralSet, NodeId};
use crate::automata::Dfa;
use crate::budget::Budget;
use crate::error::CompileErrorKind;

/// The comma, the two quotes and the colon.
const PUNCTUATION_COST: u32 = 4;

pub struct Member {
    name: Arc<str>,
    pub value: NodeId,
    pub is_required: bool,
    group: u8,
    /// The number of required members, and of members with a live value, from this one to the end of its
    /// group.
    remaining_required_count: u32,
    remaining_live_count: u32,
    is_live: bool,
}

/// A range of members, and the bit field of `ObjectState::group_positions` that holds the position in it.
struct PropertyGroup {
    members: Range<usize>,
    shift: u32,
    mask: u64,
}

impl PropertyGroup {
    /// The members that may still come.
    fn get_remaining_members(&self, object_state: ObjectState) -> Range<usize> {
        self.members.start + (object_state.group_positions >> self.shift & self.mask) as usize
            ..self.members.end
    }
}

impl Member {
    pub fn new(name: Arc<str>, value: NodeId, is_required: bool) -> Self {
        Self {
            name,
            value,
            is_required,
            group: 0,
            remaining_required_count: 0,
            remaining_live_count: 0,
            is_live: false,
        }
    }

    pub fn compute_cost(&self, costs: &Costs) -> u32 {
        costs.get(self.value).saturating_add(PUNCTUATION_COST + self.name.chars().count() as u32)
    }
}

/// A class of keys that are not members. Classes do not overlap.
pub struct AdditionalProperties {
    pub keys: Arc<Dfa>,
    pub value: NodeId,
    /// In an unbounded class any key can be extended, so member names are rejected only at the closing quote.
    /// Other classes exclude them from `keys`.
    pub is_unbounded: bool,
    /// The number of its keys, capped at the number that the object requires.
    capacity: u32,
}

impl AdditionalProperties {
    /// `None` if every key of the class is a member name.
    pub fn new(
        keys: Arc<Dfa>,
        value: NodeId,
        members: &[Member],
        min_count: u32,
        budget: &Budget,
    ) -> Result<Option<Self>, CompileErrorKind> {
        if keys.is_unbounded() {
            return Ok(Some(Self { keys, value, is_unbounded: true, capacity: u32::MAX }));
        }
        let member_names = members.iter().map(|member| &*member.name).filter(|name| keys.is_match(name));
        let keys = keys.subtract_language(&Dfa::from_literals(member_names, budget)?, budget)?;
        let capacity = keys.count_matches(0, u32::MAX, min_count.max(1), budget)?;
        Ok((capacity > 0).then_some(Self { keys, value, is_unbounded: false, capacity }))
    }

    pub fn compute_cost(&self, costs: &Costs) -> u32 {
        costs.get(self.value).saturating_add(PUNCTUATION_COST + self.keys.get_distance(Dfa::START))
    }
}

/// The parsing state of one object.
#[derive(Clone, Copy, Default)]
pub struct ObjectState {
    /// The position in each property group, as packed bit fields.
    pub group_positions: u64,
    pub count: u32,
    /// The number of keys in `count` that are not members.
    pub additional_key_count: u32,
}

impl ObjectState {
    pub fn advance_past_additional_key(self) -> Self {
        Self { count: self.count + 1, additional_key_count: self.additional_key_count + 1, ..self }
    }
}

#[derive(Default)]
pub struct ObjectShape {
    pub members: Vec<Member>,
    groups: Vec<PropertyGroup>,
    pub additional_properties: Vec<AdditionalProperties>,
    pub min: u32,
    pub max: u32,
    pub names: LiteralSet,
    /// The member that each of `names` belongs to.
    member_indices: Vec<u32>,
    /// Sorted. Empty unless there are additional properties.
    name_digests: Vec<Digest>,
    capacity: u32,
    pub has_non_alphanumeric_name_end: bool,
    pub has_finite_keys: bool,
}

/// Tokens that close a key after a non-alphanumeric character are classified together, unless a known key
/// ends in such a character.
pub fn is_non_alphanumeric(last: char) -> bool {
    !last.is_alphanumeric()
}

impl ObjectShape {
    /// `group_sizes` partitions the members into groups. Groups whose positions do not fit in 64 bits are
    /// merged into the last group that fits.
    pub fn new(
        mut members: Vec<Member>,
        group_sizes: &[usize],
        additional_properties: Vec<AdditionalProperties>,
        min: u32,
        max: u32,
    ) -> Self {
        let (mut groups, mut start, mut shift) = (Vec::new(), 0, 0);
        for &size in group_sizes {
            let remaining_count = members.len() - start;
            let size = if shift + size.bit_width() + (remaining_count - size).bit_width() <= u64::BITS {
                size
            } else {
                remaining_count
            };
            members[start..start + size].iter_mut().for_each(|member| member.group = groups.len() as u8);
            groups.push(PropertyGroup {
                members: start..start + size,
                shift,
                mask: (1 << size.bit_width()) - 1,
            });
            (start, shift) = (start + size, shift + size.bit_width());
            if start == members.len() {
                break;
            }
        }
        Self { members, groups, additional_properties, min, max, ..Self::default() }
    }

    pub fn advance_past_member(&self, object_state: ObjectState, index: usize) -> ObjectState {
        let group = &self.groups[usize::from(self.members[index].group)];
        let skipped_count = (index + 1 - group.get_remaining_members(object_state).start) as u64;
        ObjectState {
            group_positions: object_state.group_positions + (skipped_count << group.shift),
            count: object_state.count + 1,
            ..object_state
        }
    }

    pub fn compute_closing_cost(&self, costs: &Costs, object_state: ObjectState) -> u32 {
        let remaining_members =
            || self.groups.iter().flat_map(|group| &self.members[group.get_remaining_members(object_state)]);
        let required_members = remaining_members().filter(|member| member.is_required);
        let count = object_state.count + required_members.clone().count() as u32;
        if count.max(self.min) > self.max {
            return INFINITE_COST;
        }
        let mut total =
            required_members.fold(1u32, |total, member| total.saturating_add(member.compute_cost(costs)));
        let mut missing_count = self.min.saturating_sub(count);
        if missing_count > 0 {
            let mut unassigned_count = object_state.additional_key_count;
            let additional_properties = self
                .additional_properties
                .iter()
                .filter(|additional_properties| costs.is_live(additional_properties.value))
                .map(|additional_properties| {
                    let used_count = unassigned_count.min(additional_properties.capacity);
                    unassigned_count -= used_count;
                    (additional_properties.compute_cost(costs), additional_properties.capacity - used_count)
                });
            let optional = remaining_members()
                .filter(|member| !member.is_required)
                .map(|member| (member.compute_cost(costs), 1));
            let mut candidates: Vec<(u32, u32)> = optional.chain(additional_properties).collect();
            candidates.sort_unstable();
            for (cost, available) in candidates {
                total = total.saturating_add(cost.saturating_mul(missing_count.min(available)));
                missing_count -= missing_count.min(available);
            }
        }
        if missing_count > 0 { INFINITE_COST } else { total }
    }

    pub fn prune_unsatisfiable(&mut self, costs: &Costs) {
        self.additional_properties.retain(|additional_properties| costs.is_live(additional_properties.value));
        self.capacity = self
            .additional_properties
            .iter()
            .fold(0, |sum, additional_properties| sum.saturating_add(additional_properties.capacity));
        self.has_finite_keys = self
            .additional_properties
            .iter()
            .any(|additional_properties| !additional_properties.is_unbounded);
        if !self.additional_properties.is_empty() {
            self.name_digests =
                self.members.iter().map(|member| Digest::STRING.append_text(&member.name)).collect();
            self.name_digests.sort_unstable();
        }
        self.has_non_alphanumeric_name_end =
            self.members.iter().filter_map(|member| member.name.chars().next_back()).any(is_non_alphanumeric);

        for group in &self.groups {
            let (mut required_count, mut live_count) = (0, 0);
            for member in self.members[group.members.clone()].iter_mut().rev() {
                member.is_live = costs.is_live(member.value);
                required_count += u32::from(member.is_required);
                live_count += u32::from(member.is_live);
                (member.remaining_required_count, member.remaining_live_count) = (required_count, live_count);
            }
        }
        self.member_indices =
            (0..self.members.len() as u32).filter(|&index| self.members[index as usize].is_live).collect();
        self.member_indices.sort_unstable_by_key(|&index| &self.members[index as usize].name);
        self.names = LiteralSet::new(
            self.member_indices.iter().map(|&index| self.members[index as usize].name.clone()).collect(),
        );
    }

    /// Sums `count` over the first remaining member of each group.
    fn sum_over_groups(&self, object_state: ObjectState, count: impl Fn(&Member) -> u32) -> u32 {
        self.groups
            .iter()
            .filter_map(|group| self.members[group.get_remaining_members(object_state)].first())
            .map(count)
            .sum()
    }

    pub fn get_member_index(&self, name_index: usize) -> usize {
        self.member_indices[name_index] as usize
    }

    pub fn has_name(&self, key: Digest) -> bool {
        self.name_digests.binary_search(&key).is_ok()
    }

    /// Whether this member may come next.
    #[inline]
    pub fn allows_member(&self, object_state: ObjectState, index: usize) -> bool {
        let member = &self.members[index];
        let next = self.groups[usize::from(member.group)].get_remaining_members(object_state).start;
        let reachable_size = || {
            let members = self.sum_over_groups(object_state, |first| first.remaining_live_count)
                - (self.members[next].remaining_live_count - member.remaining_live_count);
            (object_state.count + members)
                .saturating_add(self.capacity.saturating_sub(object_state.additional_key_count))
        };
        index >= next
            && member.is_live
            && member.remaining_required_count == self.members[next].remaining_required_count
            && (member.is_required || self.has_capacity(object_state))
            && (object_state.count >= self.min || reachable_size() >= self.min)
    }

    /// Whether a key that is not a member may come next.
    pub fn allows_additional_key(&self, object_state: ObjectState) -> bool {
        !self.additional_properties.is_empty() && self.has_capacity(object_state)
    }

    pub fn list_allowed_members(&self, object_state: ObjectState) -> impl Iterator<Item = usize> {
        self.groups
            .iter()
            .flat_map(move |group| group.get_remaining_members(object_state))
            .filter(move |&index| self.allows_member(object_state, index))
    }

    fn has_capacity(&self, object_state: ObjectState) -> bool {
        self.max == u32::MAX
            || object_state.count + self.sum_over_groups(object_state, |first| first.remaining_required_count)
                < self.max
    }

    pub fn can_close(&self, object_state: ObjectState) -> bool {
        self.sum_over_groups(object_state, |first| first.remaining_required_count) == 0
            && object_state.count >= self.min
    }
}
