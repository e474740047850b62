//! `unevaluatedProperties` and `unevaluatedItems`, resolved when compiling.
//!
//! Which properties and items are evaluated depends on which branches of the adjacent combinators match. Each
//! outcome becomes one case of a union, in which the keyword is an ordinary rule for the remainder.

use std::rc::Rc;
use std::sync::Arc;

use serde_json::Value;

use super::arrays::ArraySet;
use super::document::{Draft, SchemaLocation};
use super::lower::{LowerResult, Lowering};
use super::objects::{ObjectSet, Property, PropertyOrigin};
use super::term::{Approximation, NameId, TermId};
use super::value_set::{ValueSet, remove_duplicates};
use crate::automata::Dfa;
use crate::error::CompileErrorKind;

const MAX_CASES: usize = 128;
const MAX_DEPTH: usize = 32;

/// The properties and items that are evaluated if all of `conditions` hold.
#[derive(Clone, Default)]
struct Case {
    conditions: Vec<TermId>,
    evaluates_all: bool,
    names: Vec<NameId>,
    patterns: Vec<Arc<Dfa>>,
    prefix: usize,
    contained: Vec<TermId>,
}

impl Case {
    fn from_condition(condition: TermId) -> Self {
        Self { conditions: vec![condition], ..Self::default() }
    }

    fn merge_with(&self, other: &Self) -> Self {
        Self {
            conditions: [&self.conditions[..], &other.conditions].concat(),
            evaluates_all: self.evaluates_all || other.evaluates_all,
            names: [&self.names[..], &other.names].concat(),
            patterns: [&self.patterns[..], &other.patterns].concat(),
            prefix: self.prefix.max(other.prefix),
            contained: [&self.contained[..], &other.contained].concat(),
        }
    }

    fn evaluates_nothing(&self) -> bool {
        !self.evaluates_all
            && self.names.len() + self.patterns.len() + self.prefix + self.contained.len() == 0
    }
}

#[derive(Clone, Copy)]
struct SearchContext<'a> {
    /// The value of the keyword being resolved.
    keyword: &'a Value,
    for_items: bool,
    approximation: Approximation,
    depth: usize,
}

impl<'a> Lowering<'a> {
    pub fn lower_unevaluated(
        &mut self,
        location: SchemaLocation<'a>,
        keyword: &str,
        schema: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        let rest = self.lower_child(location, schema, approximation)?;
        let context = SearchContext {
            keyword: schema,
            for_items: keyword == "unevaluatedItems",
            approximation,
            depth: 0,
        };
        let mut alternatives = Vec::new();
        for mut case in self.list_cases(location, context)? {
            if !case.evaluates_all {
                let remainder = if context.for_items {
                    let rest = self.terms.intern_disjunction(case.contained.into_iter().chain([rest]));
                    let array =
                        ArraySet { prefix: vec![TermId::TRUE; case.prefix], rest, ..ArraySet::default() };
                    ValueSet { arrays: vec![Rc::new(array)], ..ValueSet::new_universal() }
                } else {
                    remove_duplicates(&mut case.names);
                    let make_unconstrained =
                        |name| Property { value: TermId::TRUE, ..Property::new_forbidden(name) };
                    let mut object =
                        ObjectSet::from_properties(case.names.into_iter().map(make_unconstrained));
                    let rule = self.build_additional_keys_rule(case.patterns.iter().map(|dfa| &**dfa), rest);
                    object.rules.push(self.locate_result(schema, rule)?);
                    ValueSet::from_object_constraint(object)
                };
                case.conditions.push(self.terms.intern_set(remainder));
            }
            alternatives.push(self.terms.intern_conjunction(case.conditions));
        }
        Ok(self.terms.intern_disjunction(alternatives))
    }

    fn list_cases(
        &mut self,
        location: SchemaLocation<'a>,
        context: SearchContext<'a>,
    ) -> LowerResult<Vec<Case>> {
        let too_large = |subject, limit| CompileErrorKind::TooLarge {
            subject,
            limit,
            suggestion: "use additionalProperties or items",
        };
        if context.depth > MAX_DEPTH {
            return self.locate_result(
                context.keyword,
                Err(too_large("the depth of the subschemas adjacent to this keyword", MAX_DEPTH)),
            );
        }
        let inner = SearchContext { depth: context.depth + 1, ..context };
        let mut cases = vec![self.collect_local_evaluations(location, context)?];
        for (keyword, value) in self.list_keywords(location, context.approximation) {
            // Each factor lists the outcomes of one independent choice.
            let mut factors = Vec::new();
            match keyword {
                "$ref" | "$dynamicRef" => {
                    factors.push(self.list_cases(self.resolve_target(location, keyword, value)?, inner)?)
                }
                "allOf" => {
                    for branch in self.expect_array(value)? {
                        factors.push(self.list_cases(self.document.locate_child(location, branch), inner)?);
                    }
                }
                "anyOf" | "oneOf" => {
                    for branch in self.expect_array(value)? {
                        factors.push(self.list_cases_if_valid(location, branch, inner)?);
                    }
                    if keyword == "oneOf" {
                        factors = vec![factors.concat()];
                    } else {
                        factors.iter_mut().for_each(|outcomes| outcomes.push(Case::default()));
                    }
                }
                "if" => factors.push(self.list_condition_cases(location, value, inner)?),
                "dependentSchemas" if !context.for_items => {
                    for (name, schema) in self.expect_object(value)? {
                        let name = self.terms.intern_name(name);
                        let present = Case::from_condition(
                            self.require_properties(vec![name], PropertyOrigin::Implicit),
                        );
                        let outcomes =
                            self.list_cases(self.document.locate_child(location, schema), inner)?;
                        factors.push(
                            outcomes
                                .iter()
                                .map(|case| case.merge_with(&present))
                                .chain([Case::default()])
                                .collect(),
                        );
                    }
                }
                _ => {}
            }
            for outcomes in factors.iter().filter(|outcomes| !outcomes.iter().all(Case::evaluates_nothing)) {
                if cases.len() * outcomes.len() > MAX_CASES {
                    let subject = "the number of outcomes of the unions adjacent to this keyword";
                    return self.locate_result(context.keyword, Err(too_large(subject, MAX_CASES)));
                }
                cases = compute_cross_product(&cases, outcomes);
            }
        }
        let size = cases.iter().map(|case| 32 + case.names.len() + case.conditions.len()).sum();
        self.locate_result(context.keyword, self.terms.budget.consume_steps(size))?;
        Ok(cases)
    }

    fn list_cases_if_valid(
        &mut self,
        parent: SchemaLocation<'a>,
        schema: &'a Value,
        context: SearchContext<'a>,
    ) -> LowerResult<Vec<Case>> {
        let location = self.document.locate_child(parent, schema);
        let valid = Case::from_condition(self.defer_lowering(location, context.approximation));
        Ok(compute_cross_product(&[valid], &self.list_cases(location, context)?))
    }

    fn list_condition_cases(
        &mut self,
        location: SchemaLocation<'a>,
        condition: &'a Value,
        context: SearchContext<'a>,
    ) -> LowerResult<Vec<Case>> {
        let passed = self.list_cases_if_valid(location, condition, context)?;
        let might_pass = self.defer_lowering(
            self.document.locate_child(location, condition),
            context.approximation.flip_direction(),
        );
        let failed = [Case::from_condition(self.terms.negate_term(might_pass))];
        let mut list_keyword_outcomes = |keyword| match location.schema.get(keyword) {
            Some(schema) => self.list_cases(self.document.locate_child(location, schema), context),
            None => Ok(vec![Case::default()]),
        };
        Ok([
            compute_cross_product(&passed, &list_keyword_outcomes("then")?),
            compute_cross_product(&failed, &list_keyword_outcomes("else")?),
        ]
        .concat())
    }

    fn collect_local_evaluations(
        &mut self,
        location: SchemaLocation<'a>,
        context: SearchContext<'a>,
    ) -> LowerResult<Case> {
        let mut case = Case::default();
        for (keyword, value) in self.list_keywords(location, context.approximation) {
            match (context.for_items, keyword) {
                (true, "items" | "prefixItems") if value.is_array() => {
                    case.prefix = self.expect_array(value)?.len()
                }
                (true, "additionalItems") => case.evaluates_all |= location.schema["items"].is_array(),
                (true, "items") | (false, "additionalProperties") => case.evaluates_all = true,
                (true, "unevaluatedItems") | (false, "unevaluatedProperties") => {
                    case.evaluates_all |= context.depth > 0
                }
                (true, "contains")
                    if self.document.draft >= Draft::V2020
                        || context.approximation == Approximation::Over =>
                {
                    case.contained.push(
                        self.defer_lowering(
                            self.document.locate_child(location, value),
                            context.approximation,
                        ),
                    );
                }
                (false, "properties") => case
                    .names
                    .extend(self.expect_object(value)?.keys().map(|name| self.terms.intern_name(name))),
                (false, "patternProperties") => {
                    for (pattern, schema) in self.expect_object(value)? {
                        case.patterns.push(self.compile_pattern(pattern, schema)?);
                    }
                }
                _ => {}
            }
        }
        Ok(case)
    }
}

fn compute_cross_product(first: &[Case], second: &[Case]) -> Vec<Case> {
    first.iter().flat_map(|a| second.iter().map(|b| a.merge_with(b))).collect()
}
