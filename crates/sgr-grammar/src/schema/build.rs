//! Builds the automaton's nodes from terms, applies the generation policy, and prunes unsatisfiable nodes.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::arrays::{ArraySet, Contains};
use super::cardinality::CardinalityCounter;
use super::negation::eliminate_exclusions;
use super::objects::{ObjectSet, PropertyOrigin};
use super::term::{TermArena, TermId};
use super::value_set::CountRange;
use crate::error::CompileErrorKind;
use crate::json::{
    AdditionalProperties, ArrayShape, ItemState, Items, LiteralSet, Member, Node, NodeId, Nodes, ObjectShape,
};
use crate::options::UnlistedProperties;

const MAX_COMPARED_ITEMS: usize = 64;

pub struct BuildError {
    /// The term that caused the error, followed by its ancestors.
    pub terms: Vec<TermId>,
    pub kind: CompileErrorKind,
}

pub fn build_nodes(
    terms: &mut TermArena,
    root: TermId,
    unlisted: UnlistedProperties,
    nodes: &mut Nodes,
) -> Result<NodeId, BuildError> {
    let first_node_index = nodes.len();
    let (node_terms, parents, deferred_objects) = Default::default();
    let mut builder = Builder {
        terms,
        nodes,
        unlisted,
        first_node_index,
        node_terms,
        parents,
        deferred_objects,
        current_index: 0,
    };
    let root = builder.get_or_add_node(root);
    builder.build_all(root).map(|()| root).map_err(|kind| {
        let ancestors = std::iter::successors(Some(builder.current_index), |&index| {
            (index > 0).then(|| builder.parents[index])
        });
        BuildError { terms: ancestors.map(|index| builder.node_terms[index]).collect(), kind }
    })
}

struct Builder<'t, 'a> {
    terms: &'t mut TermArena<'a>,
    nodes: &'t mut Nodes,
    unlisted: UnlistedProperties,
    /// The id of this schema's first node. The indices in the other fields are relative to it.
    first_node_index: usize,
    node_terms: IndexSet<TermId, RandomState>,
    parents: Vec<usize>,
    /// Objects that need a key which the policy forbids. They are built only if their node is otherwise
    /// unsatisfiable.
    deferred_objects: Vec<(usize, ObjectSet)>,
    current_index: usize,
}

impl Builder<'_, '_> {
    fn get_or_add_node(&mut self, term: TermId) -> NodeId {
        let term =
            self.terms.targets.get(&term).copied().filter(|&target| target != TermId::FALSE).unwrap_or(term);
        let (index, is_new) = self.node_terms.insert_full(term);
        self.parents.extend(is_new.then_some(self.current_index));
        self.get_node_id(index)
    }

    fn get_node_id(&self, index: usize) -> NodeId {
        NodeId((self.first_node_index + index) as u32)
    }

    fn build_all(&mut self, root: NodeId) -> Result<(), CompileErrorKind> {
        loop {
            while self.nodes.len() < self.first_node_index + self.node_terms.len() {
                self.current_index = self.nodes.len() - self.first_node_index;
                let node = self.build_node(self.node_terms[self.current_index])?;
                self.nodes.push(node);
            }
            self.current_index = 0;
            self.nodes.compute_min_lengths(self.first_node_index, self.terms.budget)?;
            let (needed, unneeded) = std::mem::take(&mut self.deferred_objects)
                .into_iter()
                .partition::<Vec<_>, _>(|&(index, _)| !self.nodes.is_live(self.get_node_id(index)));
            self.deferred_objects = unneeded;
            if needed.is_empty() {
                break;
            }
            for (index, object) in needed {
                self.current_index = index;
                let (id, shape) = (
                    self.get_node_id(index),
                    self.build_object_shape(
                        &object,
                        object.sizes.min as usize > object.list_required().count(),
                    )?,
                );
                self.nodes[id].objects.push(shape);
            }
        }
        if !self.nodes.is_live(root) {
            self.current_index = self.nodes.find_unsatisfiable_node(root).0 as usize - self.first_node_index;
            return Err(CompileErrorKind::Unsatisfiable);
        }
        self.nodes.prune_unsatisfiable(self.first_node_index);
        for index in 0..self.node_terms.len() {
            self.current_index = index;
            let (id, term_of) = (self.get_node_id(index), |id: NodeId| {
                self.node_terms[id.0 as usize - self.first_node_index]
            });
            CardinalityCounter { nodes: self.nodes, terms: self.terms, term_of: &term_of }
                .check_unique_items(id)?;
        }
        Ok(())
    }

    fn build_node(&mut self, term: TermId) -> Result<Node, CompileErrorKind> {
        let set = self.terms.expand_term(term)?;
        self.terms.budget.consume_steps(64 + 4 * set.estimate_size())?;
        let mut node = Node {
            keywords: set.keywords,
            literals: LiteralSet::new(set.strings.literals.clone()),
            ..Node::default()
        };
        node.numbers.extend(set.numbers.iter().filter_map(|numbers| numbers.to_shape()));
        for language in &set.strings.languages {
            node.strings.extend(language.to_shape(self.terms.budget)?);
        }
        for arrays in &set.arrays {
            for array in eliminate_exclusions(self.terms, &**arrays)? {
                node.arrays.extend(self.build_array_shape(&array)?);
            }
        }
        for objects in &set.objects {
            for object in eliminate_exclusions(self.terms, &**objects)? {
                let explicit_count = object
                    .properties
                    .iter()
                    .filter(|property| property.origin > PropertyOrigin::Implicit)
                    .count();
                let is_closed = self.unlisted != UnlistedProperties::Allow
                    && object.has_properties_keyword
                    && object.sizes.min as usize <= explicit_count;
                let needs_unlisted =
                    object.list_required().any(|property| property.origin == PropertyOrigin::Implicit);
                if !(is_closed && needs_unlisted) {
                    node.objects.push(self.build_object_shape(&object, !is_closed)?);
                }
                if is_closed && (needs_unlisted || object.sizes.min > 0) {
                    self.deferred_objects.push((self.current_index, object));
                }
            }
        }
        Ok(node)
    }

    fn build_object_shape(
        &mut self,
        object: &ObjectSet,
        is_open: bool,
    ) -> Result<ObjectShape, CompileErrorKind> {
        let budget = self.terms.budget;
        budget.consume_steps(32 + 16 * object.properties.len())?;
        let is_allowed = |origin| is_open || origin > PropertyOrigin::Implicit;
        // The keys of one `properties` keyword are unlisted in another. If unlisted keys are allowed, groups
        // may interleave.
        let groups = if self.unlisted == UnlistedProperties::Allow {
            object.group_properties()
        } else {
            vec![object.properties.iter().collect()]
        };
        let mut members = Vec::with_capacity(object.properties.len());
        for property in groups.iter().flatten() {
            let value = if property.is_required || is_allowed(property.origin) {
                property.value
            } else {
                TermId::FALSE
            };
            members.push(Member::new(
                self.terms.get_name(property.name).into(),
                self.get_or_add_node(value),
                property.is_required,
            ));
        }
        let mut additional_properties = Vec::new();
        for class in
            self.terms.partition_keys(&object.rules)?.into_iter().filter(|class| is_allowed(class.origin))
        {
            let value = self.get_or_add_node(class.value);
            additional_properties.extend(AdditionalProperties::new(
                class.keys,
                value,
                &members,
                object.sizes.min,
                budget,
            )?);
        }
        let group_sizes: Vec<usize> = groups.iter().map(Vec::len).collect();
        Ok(ObjectShape::new(members, &group_sizes, additional_properties, object.sizes.min, object.sizes.max))
    }

    fn build_array_shape(&mut self, array: &ArraySet) -> Result<Option<ArrayShape>, CompileErrorKind> {
        let CountRange { min, max } = array.lengths;
        if array.lengths.is_empty() || array.contains.iter().any(|contains| contains.counts.is_empty()) {
            return Ok(None);
        }
        self.terms.budget.consume_steps(16 + array.prefix.len())?;
        let items = if array.contains.is_empty() {
            let prefix = array.prefix.iter().map(|&item| self.get_or_add_node(item)).collect();
            Items::Positional { prefix, rest: self.get_or_add_node(array.rest), min, max }
        } else {
            Items::Counted(self.build_contains_states(array)?)
        };
        let is_unique = array.is_unique && max > 1;
        Ok(Some(ArrayShape {
            items,
            is_unique,
            required_unique_items: is_unique.then(|| self.list_required_unique_items(array)).flatten(),
        }))
    }

    /// An array that still needs its first `contains` match has none yet, so any match is unique.
    fn list_required_unique_items(&mut self, array: &ArraySet) -> Option<Vec<(NodeId, u32)>> {
        let is_simple =
            |contains: &Contains| contains.from == 0 && contains.counts == CountRange::at_least(1);
        if !array.contains.iter().all(|contains| is_simple(contains) && array.prefix.is_empty()) {
            return None;
        }
        let min = array.lengths.min as usize;
        let mut required_unique_items = Vec::from_iter(
            (min > array.prefix.len()).then(|| (self.get_or_add_node(array.rest), min as u32 - 1)),
        );
        for (index, &item) in array.prefix.iter().enumerate().take(min) {
            let may_overlap = |&&earlier: &&TermId| !self.terms.are_disjoint(earlier, item);
            let overlap_count = if index < MAX_COMPARED_ITEMS {
                array.prefix[..index].iter().filter(may_overlap).count()
            } else {
                index
            };
            required_unique_items.push((self.get_or_add_node(item), overlap_count as u32));
        }
        Some(required_unique_items)
    }

    /// The NFA over items that counts the matches of each `contains`.
    fn build_contains_states(&mut self, array: &ArraySet) -> Result<Vec<ItemState>, CompileErrorKind> {
        /// The index of the next item, and for each `contains` a lower and an upper bound on its match count.
        type CountState = (usize, Arc<[(u32, u32)]>);
        let starts = array.contains.iter().map(|contains| contains.from);
        let last_index = array.lengths.get_upper_bound().unwrap_or(array.lengths.min) as usize;
        let last_index = starts.chain([last_index, array.prefix.len()]).max().unwrap_or_default();
        let mut count_states =
            IndexSet::<CountState, RandomState>::from_iter([(0, vec![(0, 0); array.contains.len()].into())]);
        let mut states = Vec::new();
        while let Some((index, match_counts)) = count_states.get_index(states.len()).cloned() {
            let mut choices = Vec::from_iter(
                (index < array.lengths.max as usize).then(|| (array.get_item(index), match_counts.to_vec())),
            );
            for (contains_index, contains) in
                array.contains.iter().enumerate().filter(|(_, contains)| index >= contains.from)
            {
                let (min_count, max_count) = match_counts[contains_index];
                let next_max_count = max_count + u32::from(contains.counts.get_upper_bound().is_some());
                let has_capacity = next_max_count <= contains.counts.max;
                let outcomes = [
                    (has_capacity && min_count < contains.counts.min)
                        .then_some((contains.min_matching, (min_count + 1, next_max_count))),
                    has_capacity.then_some((TermId::TRUE, (min_count, next_max_count))),
                    (next_max_count > max_count)
                        .then(|| (self.terms.negate_term(contains.max_matching), (min_count, max_count))),
                ];
                self.terms.budget.consume_steps(64 * choices.len())?;
                for (item, next) in std::mem::take(&mut choices) {
                    for (term, counts) in outcomes.into_iter().flatten() {
                        let (item, mut next) = (self.terms.intersect_terms(item, term), next.clone());
                        next[contains_index] = counts;
                        choices.extend((!self.terms.is_provably_empty(item)).then_some((item, next)));
                    }
                }
            }
            let transitions = choices.into_iter().map(|(item, next)| {
                (
                    self.get_or_add_node(item),
                    count_states.insert_full((last_index.min(index + 1), next.into())).0 as u64,
                )
            });
            let has_min_matches = array
                .contains
                .iter()
                .zip(&*match_counts)
                .all(|(contains, counts)| counts.0 >= contains.counts.min);
            states.push(ItemState::new(
                transitions.collect(),
                has_min_matches && array.lengths.contains(index as u32),
            ));
            self.terms.budget.consume_steps(64)?;
        }
        Ok(states)
    }
}
