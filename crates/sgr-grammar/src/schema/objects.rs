//! Sets of objects.

use std::rc::Rc;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::term::{NameId, TermArena, TermId};
use super::value_set::{CountRange, remove_duplicates};
use crate::automata::Dfa;
use crate::error::CompileErrorKind;

/// How a schema introduces a key: only as a side effect of another constraint, by explicitly allowing or
/// requiring it, or in `properties`. It determines generation order and policy, never validity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum PropertyOrigin {
    Implicit,
    Explicit,
    Listed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Property {
    pub name: NameId,
    pub value: TermId,
    pub is_required: bool,
    pub origin: PropertyOrigin,
    /// Equal for all the properties whose order was declared together.
    pub group_id: NameId,
}

impl Property {
    pub fn new_required(name: NameId, value: TermId) -> Self {
        Self { name, value, is_required: true, origin: PropertyOrigin::Implicit, group_id: name }
    }

    pub fn new_forbidden(name: NameId) -> Self {
        Self { is_required: false, ..Self::new_required(name, TermId::FALSE) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyRule {
    pub keys: Arc<Dfa>,
    pub value: TermId,
    pub origin: PropertyOrigin,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ObjectSet {
    /// The listed properties come first. Each entry has all the constraints on its name.
    pub properties: Vec<Property>,
    /// For a key that is not in `properties`, every matching rule applies.
    pub rules: Vec<KeyRule>,
    pub sizes: CountRange,
    pub has_properties_keyword: bool,
    pub excluded: Vec<Rc<ObjectSet>>,
}

impl Default for ObjectSet {
    fn default() -> Self {
        let (properties, rules, excluded) = Default::default();
        Self { properties, rules, sizes: CountRange::ANY, has_properties_keyword: false, excluded }
    }
}

impl ObjectSet {
    pub fn from_properties(properties: impl IntoIterator<Item = Property>) -> Self {
        Self { properties: properties.into_iter().collect(), ..Self::default() }
    }

    /// Adds a property to this set's only property group.
    pub fn add_listed_property(&mut self, name: NameId, value: TermId, is_required: bool) {
        let group_id = self.properties.first().map_or(name, |first| first.group_id);
        self.properties.push(Property { name, value, is_required, origin: PropertyOrigin::Listed, group_id });
    }

    /// The properties, grouped by `group_id`.
    pub fn group_properties(&self) -> Vec<Vec<&Property>> {
        let mut groups = IndexMap::<NameId, Vec<_>, RandomState>::default();
        self.properties
            .iter()
            .for_each(|property| groups.entry(property.group_id).or_default().push(property));
        groups.into_values().collect()
    }

    fn list_declared(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|property| property.origin == PropertyOrigin::Listed)
    }

    pub fn find_property(&self, name: NameId) -> Option<&Property> {
        self.properties.iter().find(|property| property.name == name)
    }

    pub fn list_required(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|property| property.is_required)
    }

    fn list_constrained_properties(&self) -> impl Iterator<Item = &Property> {
        self.properties.iter().filter(|property| property.is_required || property.value != TermId::TRUE)
    }

    fn constrains_only_properties(&self) -> bool {
        self.sizes == CountRange::ANY
            && self.excluded.is_empty()
            && self.rules.iter().all(|rule| rule.value == TermId::TRUE)
    }
}

impl TermArena<'_> {
    /// The constraints of `object` on a key, whether or not it is in `properties`.
    pub fn resolve_property(&mut self, object: &ObjectSet, name: NameId) -> Property {
        object
            .find_property(name)
            .copied()
            .unwrap_or_else(|| self.resolve_property_by_rules(&object.rules, name))
    }

    pub fn resolve_property_by_rules(&mut self, rules: &[KeyRule], name: NameId) -> Property {
        let mut property = Property { value: TermId::TRUE, ..Property::new_forbidden(name) };
        for rule in rules {
            if rule.keys.is_match(self.get_name(name)) {
                property.value = self.intersect_terms(property.value, rule.value);
                property.origin = property.origin.max(rule.origin);
            }
        }
        property
    }

    /// Partitions the keys by the rules that they match, omitting the keys that can have no value.
    pub fn partition_keys(&mut self, rules: &[KeyRule]) -> Result<Vec<KeyRule>, CompileErrorKind> {
        let budget = self.budget;

        let mut classes = vec![KeyRule {
            keys: Dfa::get_universal(),
            value: TermId::TRUE,
            origin: PropertyOrigin::Implicit,
        }];
        for rule in rules {
            for class in std::mem::take(&mut classes) {
                let value = self.intersect_terms(class.value, rule.value);

                if value != TermId::FALSE {
                    let keys = class.keys.intersect_language(&rule.keys, budget)?;
                    classes.push(KeyRule { keys, value, origin: class.origin.max(rule.origin) });
                }
                if !rule.keys.is_universal_state(Dfa::START) {
                    classes
                        .push(KeyRule { keys: class.keys.subtract_language(&rule.keys, budget)?, ..class });
                }
            }
            classes.retain(|class| !class.keys.is_empty());
        }
        Ok(classes)
    }

    /// Whether the sets are provably disjoint.
    pub fn are_disjoint_objects(&mut self, a: &ObjectSet, b: &ObjectSet) -> bool {
        let mut has_conflict = |left: &ObjectSet, right: &ObjectSet| {
            left.list_required().count() > right.sizes.max as usize
                || left.list_required().any(|property| {
                    let other = self.resolve_property(right, property.name);
                    self.budget.consume_steps(1 + right.properties.len() / 16).is_ok()
                        && self.are_disjoint(property.value, other.value)
                })
        };
        a.sizes.intersect_set(b.sizes).is_empty() || has_conflict(a, b) || has_conflict(b, a)
    }

    /// `None` if the set is trivially empty.
    pub fn intersect_objects(
        &mut self,
        a: &ObjectSet,
        b: &ObjectSet,
    ) -> Result<Option<ObjectSet>, CompileErrorKind> {
        if self.are_disjoint_objects(a, b) {
            return Ok(None);
        }
        let (left_count, right_count) = (a.properties.len(), b.properties.len());
        self.budget.consume_steps(
            8 + 2 * (left_count + right_count)
                + left_count * right_count / 16
                + a.excluded.len()
                + b.excluded.len(),
        )?;
        let (names, shared_groups) = merge_property_order(a, b);
        let merge_property = |name| {
            let (left, right) = (self.resolve_property(a, name), self.resolve_property(b, name));
            let listing = if left.origin == PropertyOrigin::Listed { left } else { right };
            Property {
                name,
                value: self.intersect_terms(left.value, right.value),
                is_required: left.is_required || right.is_required,
                origin: left.origin.max(right.origin),
                // Groups that share a name are merged.
                group_id: if shared_groups.contains(&listing.group_id) {
                    shared_groups[0]
                } else {
                    listing.group_id
                },
            }
        };
        let mut intersection = ObjectSet {
            properties: names.into_iter().map(merge_property).collect(),
            rules: [&a.rules[..], &b.rules].concat(),
            sizes: a.sizes.intersect_set(b.sizes),
            has_properties_keyword: a.has_properties_keyword || b.has_properties_keyword,
            excluded: [&a.excluded[..], &b.excluded].concat(),
        };
        remove_duplicates(&mut intersection.rules);
        Ok(Some(intersection))
    }

    /// `None` if the set is trivially empty.
    pub fn exclude_objects(
        &mut self,
        object: &ObjectSet,
        others: &[Rc<ObjectSet>],
    ) -> Result<Option<ObjectSet>, CompileErrorKind> {
        self.budget.consume_steps(object.properties.len() + object.excluded.len())?;
        let mut remainder = object.clone();
        for other in others {
            // If there is only one possible violation, applying it now prunes chains of conditions early.
            let mut constrained = other.list_constrained_properties();
            let only_violation = match (constrained.next(), constrained.next()) {
                _ if !other.constrains_only_properties() => None,
                (None, _) => return Ok(None),
                (Some(only), None) if only.value == TermId::TRUE => Some(Property::new_forbidden(only.name)),
                (Some(only), None) if !only.is_required => {
                    Some(Property::new_required(only.name, self.negate_term(only.value)))
                }
                _ => None,
            };
            match only_violation {
                Some(property) => {
                    match self.intersect_objects(&remainder, &ObjectSet::from_properties([property]))? {
                        Some(restricted) => remainder = restricted,
                        None => return Ok(None),
                    }
                }
                None if self.are_disjoint_objects(&remainder, other) => {}
                None => remainder.excluded.push(other.clone()),
            }
        }
        Ok(Some(remainder))
    }
}

/// The names of both sets, and the groups that share a name. The listed names of `a` keep their order. A name
/// that only `b` lists comes before the next shared name in `b`, or else after all the names of `a`.
fn merge_property_order(a: &ObjectSet, b: &ObjectSet) -> (Vec<NameId>, Vec<NameId>) {
    let mut names: Vec<NameId> = a.list_declared().map(|property| property.name).collect();
    let (mut pending_names, mut shared_groups) = (Vec::new(), Vec::new());
    for right in b.list_declared() {
        let Some(left) = a.find_property(right.name).filter(|left| left.origin == PropertyOrigin::Listed)
        else {
            pending_names.push(right.name);
            continue;
        };
        shared_groups.extend([left.group_id, right.group_id]);
        if !pending_names.is_empty() {
            let index = names.iter().position(|&name| name == right.name).unwrap_or(names.len());
            names.splice(index..index, pending_names.drain(..));
        }
    }
    names.extend(
        pending_names
            .into_iter()
            .chain(a.properties.iter().chain(&b.properties).map(|property| property.name)),
    );
    remove_duplicates(&mut names);
    remove_duplicates(&mut shared_groups);
    (names, shared_groups)
}
