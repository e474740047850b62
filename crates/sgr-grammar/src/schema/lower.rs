//! Lowers a schema to terms. References and combinators are handled here, and type-specific keywords in
//! `keywords`.

use std::cell::OnceCell;
use std::sync::Arc;

use foldhash::HashMap;
use serde_json::{Map, Value};

use super::document::{Document, Draft, SchemaLocation};
use super::objects::{ObjectSet, Property, PropertyOrigin};
use super::pydantic::{self, DecimalBranch};
use super::term::{Approximation, NameId, Term, TermArena, TermId};
use super::value_set::ValueSet;
use crate::automata::{self, Dfa};
use crate::budget::Budget;
use crate::error::{CompileError, CompileErrorKind, make_excerpt};
use crate::options::UnlistedProperties;

pub type LowerResult<T = TermId> = Result<T, CompileError>;

pub struct Lowering<'a> {
    pub terms: TermArena<'a>,
    pub document: Document<'a>,
    pub unlisted: UnlistedProperties,
    is_pydantic: OnceCell<bool>,
    lowered: HashMap<(*const Value, Approximation), TermId>,
    /// The first subschema that produced each term, for error pointers.
    origins: HashMap<TermId, &'a Value>,
    /// A worklist of references, so that a chain of them cannot overflow the stack.
    unresolved: Vec<(TermId, SchemaLocation<'a>, Approximation)>,
    patterns: HashMap<&'a str, Arc<Dfa>>,
}

impl<'a> Lowering<'a> {
    pub fn new(schema: &'a Value, unlisted: UnlistedProperties, budget: &'a Budget) -> LowerResult<Self> {
        let (lowered, origins, unresolved, patterns) = Default::default();
        let (terms, document) = (TermArena::new(budget), Document::new(schema)?);

        Ok(Self {
            terms,
            document,
            unlisted,
            is_pydantic: OnceCell::new(),
            lowered,
            origins,
            unresolved,
            patterns,
        })
    }

    pub fn lower_root(&mut self) -> LowerResult {
        let root = self.lower_schema(self.document.get_root_location(), Approximation::Under)?;
        while let Some((reference, target, approximation)) = self.unresolved.pop() {
            if !self.terms.targets.contains_key(&reference) {
                let target = self.lower_schema(target, approximation)?;
                self.terms.targets.entry(reference).or_insert(target);
            }
        }
        Ok(root)
    }

    /// An error located at the first of `candidate_terms` that came from a subschema, or else at the root.
    pub fn locate_term_error(&self, candidate_terms: &[TermId], kind: CompileErrorKind) -> CompileError {
        let get_origin = |term: &TermId| self.origins.get(term).copied();
        self.document.locate_error(
            candidate_terms.iter().find_map(get_origin).unwrap_or(self.document.get_root_location().schema),
            kind,
        )
    }

    pub fn locate_result<T>(&self, source: &Value, result: Result<T, CompileErrorKind>) -> LowerResult<T> {
        result.map_err(|kind| self.document.locate_error(source, kind))
    }

    /// `value` converted by `cast`, or an error that names what was `expected`.
    pub fn cast_value<T>(
        &self,
        value: &'a Value,
        expected: &'static str,
        cast: impl Fn(&'a Value) -> Option<T>,
    ) -> LowerResult<T> {
        self.locate_result(
            value,
            cast(value).ok_or_else(|| CompileErrorKind::Malformed { expected, found: make_excerpt(value) }),
        )
    }

    pub fn expect_object(&self, value: &'a Value) -> LowerResult<&'a Map<String, Value>> {
        self.cast_value(value, "an object", Value::as_object)
    }

    pub fn expect_array(&self, value: &'a Value) -> LowerResult<&'a Vec<Value>> {
        self.cast_value(value, "a list", Value::as_array)
    }

    pub fn parse_names(&mut self, value: &'a Value) -> LowerResult<Vec<NameId>> {
        let names = self.cast_value(value, "a list of property names", Value::as_array)?;
        names
            .iter()
            .map(|name| Ok(self.terms.intern_name(self.cast_value(name, "a string", Value::as_str)?)))
            .collect()
    }

    pub fn compile_pattern(&mut self, pattern: &'a str, source: &Value) -> LowerResult<Arc<Dfa>> {
        if !self.patterns.contains_key(pattern) {
            let dfa = self.locate_result(source, automata::compile_unanchored(pattern, self.terms.budget))?;
            self.patterns.insert(pattern, Arc::new(dfa));
        }
        Ok(self.patterns[pattern].clone())
    }

    pub fn lower_child(
        &mut self,
        parent: SchemaLocation<'a>,
        schema: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        self.lower_schema(self.document.locate_child(parent, schema), approximation)
    }

    pub fn lower_children(
        &mut self,
        parent: SchemaLocation<'a>,
        schemas: &'a Value,
        approximation: Approximation,
    ) -> LowerResult<Vec<TermId>> {
        self.expect_array(schemas)?
            .iter()
            .map(|schema| self.lower_child(parent, schema, approximation))
            .collect()
    }

    /// The keywords of a subschema that apply under `approximation`. A keyword that the schema's draft would
    /// ignore is still enforced, as its author intended, but never makes a value satisfy a negation.
    pub fn list_keywords(
        &self,
        location: SchemaLocation<'a>,
        approximation: Approximation,
    ) -> impl Iterator<Item = (&'a str, &'a Value)> + use<'a> {
        let draft = self.document.draft;
        let only_reference = approximation == Approximation::Over
            && draft <= Draft::V7
            && location.schema.get("$ref").is_some();
        let members = location.schema.as_object().into_iter().flatten();
        members.map(|(keyword, value)| (keyword.as_str(), value)).filter(move |&(keyword, _)| {
            approximation == Approximation::Under
                || (is_in_draft(keyword, draft) && (!only_reference || keyword == "$ref"))
        })
    }

    fn lower_schema(&mut self, location: SchemaLocation<'a>, approximation: Approximation) -> LowerResult {
        if let Some(&boolean) = location.schema.as_bool().as_ref() {
            return Ok(if boolean { TermId::TRUE } else { TermId::FALSE });
        }
        self.cast_value(location.schema, "a schema, which is an object or a boolean", Value::as_object)?;
        if let Some(&term) = self.lowered.get(&(location.schema, approximation)) {
            return Ok(term);
        }
        self.locate_result(location.schema, self.terms.budget.consume_steps(32))?;

        // Properties are generated in the order of the parts. Inherited properties keep their position in the
        // schema text, but a union or a condition only refines, so it comes last.
        let (mut parts, mut refinements) = (Vec::new(), Vec::new());
        let mut type_term = Some(self.lower_type_keywords(location, approximation)?);
        for (keyword, value) in self.list_keywords(location, approximation) {
            match keyword {
                "properties" => parts.extend(type_term.take()),
                "$ref" | "$dynamicRef" | "$recursiveRef" => {
                    parts.push(self.lower_reference(location, keyword, value, approximation)?)
                }
                "allOf" => parts.extend(self.lower_children(location, value, approximation)?),
                "anyOf" | "oneOf" => {
                    refinements.push(self.lower_union(location, keyword, value, approximation)?)
                }
                "const" => refinements.push(self.lower_constants(std::slice::from_ref(value), value)?),
                "enum" => refinements.push(self.lower_constants(self.expect_array(value)?, value)?),
                "not" => refinements.push(self.lower_negation(location, value, approximation)?),
                "if" => refinements.push(self.lower_condition(location, value, approximation)?),
                "propertyNames" => {
                    let names = self.lower_child(location, value, approximation)?;
                    refinements.push(self.terms.intern_term(Term::KeysIn(names)));
                }
                "dependencies" | "dependentRequired" | "dependentSchemas" => {
                    for (name, dependent) in self.expect_object(value)? {
                        refinements.push(self.lower_dependency(location, name, dependent, approximation)?);
                    }
                }
                "unevaluatedProperties" | "unevaluatedItems" => {
                    refinements.push(self.lower_unevaluated(location, keyword, value, approximation)?);
                }
                _ => {}
            }
        }
        let mut term = self.terms.intern_conjunction(type_term.into_iter().chain(parts).chain(refinements));
        if term == TermId::FALSE {
            // A contradiction gets its own term, so that an error can point to it.
            term = self
                .terms
                .intern_term(Term::Reference(std::ptr::from_ref(location.schema).addr(), approximation));
            self.terms.targets.insert(term, TermId::FALSE);
        }
        self.lowered.insert((location.schema, approximation), term);
        self.origins.entry(term).or_insert(location.schema);
        Ok(term)
    }

    fn lower_negation(
        &mut self,
        parent: SchemaLocation<'a>,
        schema: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        let inner = self.lower_child(parent, schema, approximation.flip_direction())?;
        Ok(self.terms.negate_term(inner))
    }

    pub fn resolve_target(
        &self,
        from: SchemaLocation<'a>,
        keyword: &str,
        reference: &'a Value,
    ) -> LowerResult<SchemaLocation<'a>> {
        let text = self.cast_value(reference, "a string", Value::as_str)?;
        if keyword == "$recursiveRef" || (keyword == "$dynamicRef" && self.document.is_dynamic(text)) {
            let subject = format!("a {keyword} whose target depends on how it is reached");
            return self.locate_result(
                reference,
                Err(CompileErrorKind::Unsupported { subject, suggestion: "name the target with $ref" }),
            );
        }
        self.locate_result(reference, self.document.resolve_reference(from, text))
    }

    fn lower_reference(
        &mut self,
        from: SchemaLocation<'a>,
        keyword: &str,
        reference: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        let target = self.resolve_target(from, keyword, reference)?;
        Ok(self.defer_lowering(target, approximation))
    }

    /// The term of a subschema whose lowering may be in progress.
    pub fn defer_lowering(&mut self, target: SchemaLocation<'a>, approximation: Approximation) -> TermId {
        let term =
            self.terms.intern_term(Term::Reference(std::ptr::from_ref(target.schema).addr(), approximation));
        self.unresolved.push((term, target, approximation));
        term
    }

    fn lower_union(
        &mut self,
        location: SchemaLocation<'a>,
        keyword: &str,
        list: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        let mut branches = self.lower_children(location, list, approximation)?;
        if approximation == Approximation::Under {
            for (branch, discriminators) in
                branches.iter_mut().zip(self.find_discriminators(location, self.expect_array(list)?))
            {
                let discriminators = self.require_properties(discriminators, PropertyOrigin::Explicit);
                *branch = self.terms.intersect_terms(*branch, discriminators);
            }
        }
        if keyword == "anyOf" {
            if let Some((index, text)) = pydantic::find_decimal_branch(self.expect_array(list)?)
                && approximation == Approximation::Under
                && *self
                    .is_pydantic
                    .get_or_init(|| pydantic::is_pydantic_schema(self.document.get_root_location().schema))
            {
                branches[index] = match text {
                    DecimalBranch::Digits => self.lower_pattern(pydantic::DECIMAL_PATTERN, list)?,
                    DecimalBranch::None => TermId::FALSE,
                };
            }
            return Ok(self.terms.intern_disjunction(branches));
        }
        let other_branches = self.lower_children(location, list, approximation.flip_direction())?;
        Ok(self.terms.intern_one_of(&branches, &other_branches))
    }

    /// The discriminator properties of each branch. Pydantic omits a discriminator with a default from
    /// `required`, but cannot parse a value that lacks it.
    fn find_discriminators(&mut self, union: SchemaLocation<'a>, branches: &'a [Value]) -> Vec<Vec<NameId>> {
        let discriminator = union.schema.pointer("/discriminator/propertyName").and_then(Value::as_str);
        let models: Vec<_> = branches
            .iter()
            .map(|branch| self.list_inherited_properties(self.document.locate_child(union, branch)))
            .collect();
        let has_multiple_models = models.iter().filter(|lists| !lists.is_empty()).count() > 1;
        let is_discriminator = |&(name, schema): &(&String, &Value)| {
            let is_constant =
                || schema.get("const").is_some() || schema["enum"].as_array().is_some_and(|e| e.len() == 1);
            Some(name.as_str()) == discriminator
                || (has_multiple_models && schema.get("default").is_some() && is_constant())
        };
        let list_discriminators = |model: Vec<&Map<_, _>>| {
            model
                .into_iter()
                .flatten()
                .filter(is_discriminator)
                .map(|(name, _)| self.terms.intern_name(name))
                .collect()
        };
        models.into_iter().map(list_discriminators).collect()
    }

    /// The `properties` of a subschema, and of the nearest subschemas that it includes through `$ref` and
    /// `allOf`.
    fn list_inherited_properties(&self, model: SchemaLocation<'a>) -> Vec<&'a Map<String, Value>> {
        const MAX_ANCESTORS: usize = 32;
        let (mut ancestors, mut processed_count) = (vec![model], 0);
        while let Some(&location) = ancestors.get(processed_count).filter(|_| processed_count < MAX_ANCESTORS)
        {
            ancestors.extend(
                location.schema["$ref"]
                    .as_str()
                    .and_then(|target| self.document.resolve_reference(location, target).ok()),
            );
            let included = location.schema["allOf"].as_array().into_iter().flatten().take(MAX_ANCESTORS);
            ancestors.extend(included.map(|part| self.document.locate_child(location, part)));
            processed_count += 1;
        }
        ancestors[..processed_count]
            .iter()
            .filter_map(|location| location.schema["properties"].as_object())
            .collect()
    }

    pub fn require_properties(&mut self, mut names: Vec<NameId>, origin: PropertyOrigin) -> TermId {
        if names.is_empty() {
            return TermId::TRUE;
        }
        super::value_set::remove_duplicates(&mut names);
        let properties =
            names.into_iter().map(|name| Property { origin, ..Property::new_required(name, TermId::TRUE) });
        self.terms.intern_set(ValueSet::from_object_constraint(ObjectSet::from_properties(properties)))
    }

    fn lower_condition(
        &mut self,
        location: SchemaLocation<'a>,
        condition: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        let mut lower_branch = |keyword| {
            location
                .schema
                .get(keyword)
                .map_or(Ok(TermId::TRUE), |s| self.lower_child(location, s, approximation))
        };
        let (then, otherwise) = (lower_branch("then")?, lower_branch("else")?);
        if then == otherwise {
            return Ok(then);
        }
        let (if_true, if_false) = (
            self.lower_child(location, condition, approximation)?,
            self.lower_negation(location, condition, approximation)?,
        );
        let cases =
            [self.terms.intersect_terms(if_true, then), self.terms.intersect_terms(if_false, otherwise)];
        Ok(self.terms.intern_disjunction(cases))
    }

    fn lower_dependency(
        &mut self,
        location: SchemaLocation<'a>,
        name: &str,
        dependent: &'a Value,
        approximation: Approximation,
    ) -> LowerResult {
        let dependent = if dependent.is_array() {
            let names = self.parse_names(dependent)?;
            self.require_properties(names, PropertyOrigin::Explicit)
        } else {
            self.lower_child(location, dependent, approximation)?
        };
        let name = self.terms.intern_name(name);
        let absent = self.terms.intern_set(ValueSet::from_object_constraint(ObjectSet::from_properties([
            Property::new_forbidden(name),
        ])));
        let present = self.require_properties(vec![name], PropertyOrigin::Implicit);
        let present = self.terms.intersect_terms(present, dependent);
        Ok(self.terms.intern_disjunction([absent, present]))
    }
}

fn is_in_draft(keyword: &str, draft: Draft) -> bool {
    match keyword {
        "const" | "contains" | "propertyNames" => draft >= Draft::V6,
        "if" => draft >= Draft::V7,
        "dependentRequired" | "dependentSchemas" | "unevaluatedItems" | "unevaluatedProperties" => {
            draft >= Draft::V2019
        }
        "$dynamicRef" => draft >= Draft::V2020,
        "dependencies" => draft <= Draft::V7,
        _ => true,
    }
}
