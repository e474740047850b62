//! Lowers type-specific keywords and constants to sets of values.

use std::rc::Rc;

use bigdecimal::{BigDecimal, Signed, ToPrimitive};
use serde_json::Value;

use super::arrays::{ArraySet, Contains};
use super::document::{Draft, SchemaLocation};
use super::lower::{LowerResult, Lowering};
use super::numbers::{IntervalBound, NumberSet, Side, parse_decimal};
use super::objects::{KeyRule, ObjectSet, Property, PropertyOrigin};
use super::pydantic;
use super::strings::Language;
use super::term::{Approximation, TermId};
use super::value_set::{CountRange, ValueSet};
use crate::automata::{Dfa, formats};
use crate::error::CompileErrorKind;
use crate::options::UnlistedProperties;

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

impl<'a> Lowering<'a> {
    /// The values that `type` and the type-specific keywords allow.
    pub fn lower_type_keywords(
        &mut self,
        location: SchemaLocation<'a>,
        approximation: Approximation,
    ) -> LowerResult {
        let mut types = [true; TYPES.len()];
        if let Some((_, names)) =
            self.list_keywords(location, approximation).find(|&(keyword, _)| keyword == "type")
        {
            types.fill(false);
            for name in names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice) {
                let expected = "null, boolean, integer, number, string, array or object";
                types[self
                    .cast_value(name, expected, |name| TYPES.iter().position(|known| name == known))?] = true;
            }
        }
        let [null, boolean, is_integer, number, string, array, object] = types;
        let mut set = ValueSet { keywords: [null, boolean, boolean], ..ValueSet::default() };
        if is_integer || number {
            set.numbers
                .extend(self.lower_number_keywords(location, approximation, !number)?.into_non_empty());
        }
        if string {
            set.strings
                .languages
                .extend(self.lower_string_keywords(location, approximation)?.into_non_empty());
        }
        if array {
            set.arrays.push(Rc::new(self.lower_array_keywords(location, approximation)?));
        }
        if object {
            set.objects.push(Rc::new(self.lower_object_keywords(location, approximation)?));
        }
        Ok(self.terms.intern_set(set))
    }

    fn read_decimal(&self, value: &'a Value) -> LowerResult<BigDecimal> {
        self.locate_result(value, parse_decimal(self.cast_value(value, "a number", Value::as_number)?))
    }

    /// A count too large for any output to reach is treated as unbounded.
    fn read_count(&self, value: &'a Value) -> LowerResult<u32> {
        let count = self.cast_value(value, "a non-negative integer", |value| {
            let build_exact_term = || {
                parse_decimal(value.as_number()?)
                    .ok()
                    .filter(|count| count.is_integer() && !count.is_negative())
            };
            value.as_u64().or_else(|| Some(build_exact_term()?.to_u64().unwrap_or(u64::MAX)))
        })?;
        Ok(if count < 1 << 30 { count as u32 } else { u32::MAX })
    }

    /// A minimum length or count, which the output must reach.
    fn read_min_count(&self, value: &'a Value) -> LowerResult<u32> {
        const LIMIT: u32 = 1_000_000;
        let too_large = CompileErrorKind::TooLarge {
            subject: "this count",
            limit: LIMIT as usize,
            suggestion: "no output is that long",
        };
        self.locate_result(
            value,
            Some(self.read_count(value)?).filter(|&count| count <= LIMIT).ok_or(too_large),
        )
    }

    fn lower_number_keywords(
        &mut self,
        location: SchemaLocation<'a>,
        approximation: Approximation,
        is_integer: bool,
    ) -> LowerResult<NumberSet> {
        let mut set = NumberSet::new_universal();
        set.divisibility.is_integer = is_integer;
        let (low, high) = &mut set.ranges[0];
        // Draft 4 marks a bound as exclusive with a sibling boolean keyword.
        let is_flag_set = |flag: &str| location.schema[flag] == true;
        for (keyword, value) in self.list_keywords(location, approximation) {
            let make_bound = |is_above: bool| -> LowerResult<IntervalBound> {
                Ok(IntervalBound::At(
                    self.read_decimal(value)?,
                    if is_above { Side::Above } else { Side::Below },
                ))
            };
            match keyword {
                "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => {}
                "minimum" => *low = make_bound(is_flag_set("exclusiveMinimum"))?.max(low.clone()),
                "exclusiveMinimum" => *low = make_bound(true)?.max(low.clone()),
                "maximum" => *high = make_bound(!is_flag_set("exclusiveMaximum"))?.min(high.clone()),
                "exclusiveMaximum" => *high = make_bound(false)?.min(high.clone()),
                "multipleOf" => {
                    let step = self.read_decimal(value)?;
                    set.divisibility.multiple_of =
                        Some(self.cast_value(value, "a number above 0", |_| {
                            step.is_positive().then(|| step.clone())
                        })?);
                }
                _ => {}
            }
        }
        Ok(set)
    }

    fn lower_string_keywords(
        &mut self,
        location: SchemaLocation<'a>,
        approximation: Approximation,
    ) -> LowerResult<Language> {
        let Language { mut dfa, mut lengths } = Language::new_universal();
        for (keyword, value) in self.list_keywords(location, approximation) {
            match keyword {
                "minLength" => lengths.min = self.read_min_count(value)?,
                "maxLength" => lengths.max = lengths.max.min(self.read_count(value)?),
                "pattern" => {
                    let pattern =
                        self.compile_pattern(self.cast_value(value, "a string", Value::as_str)?, value)?;
                    dfa = self.locate_result(value, dfa.intersect_language(&pattern, self.terms.budget))?;
                }
                "format" => {
                    let Some(format) =
                        formats::find_format(self.cast_value(value, "a string", Value::as_str)?)
                    else {
                        continue;
                    };
                    let language = if approximation == Approximation::Under {
                        &format.strict
                    } else {
                        &format.permissive
                    };
                    dfa = self.locate_result(
                        value,
                        dfa.intersect_language(&language.get_dfa(), self.terms.budget),
                    )?;
                    if approximation == Approximation::Under && pydantic::is_http_url(location.schema) {
                        let http_prefix = self.compile_pattern("^https?://", value)?;
                        dfa = self
                            .locate_result(value, dfa.intersect_language(&http_prefix, self.terms.budget))?;
                    }
                    if let (Approximation::Under, Some(max)) = (approximation, format.max_length) {
                        lengths.max = lengths.max.min(max);
                    }
                }
                _ => {}
            }
        }
        Ok(Language { dfa, lengths })
    }

    /// The set of only the strings that contain a match of `pattern`.
    pub fn lower_pattern(&mut self, pattern: &'a str, source: &Value) -> LowerResult {
        let mut set = ValueSet::default();
        set.strings
            .languages
            .push(Language { dfa: self.compile_pattern(pattern, source)?, lengths: CountRange::ANY });
        Ok(self.terms.intern_set(set))
    }

    fn lower_array_keywords(
        &mut self,
        location: SchemaLocation<'a>,
        approximation: Approximation,
    ) -> LowerResult<ArraySet> {
        let mut set = ArraySet::default();
        let mut contains_counts = CountRange::at_least(1);
        for (keyword, value) in self.list_keywords(location, approximation) {
            let min_draft = if keyword == "prefixItems" { Draft::V2020 } else { Draft::V2019 };
            match keyword {
                // These keywords relax their siblings, so no output is valid both with and without them.
                "prefixItems" | "minContains" if self.document.draft < min_draft => {
                    let subject = format!("{keyword}, which the draft in $schema does not have,");
                    return self.locate_result(
                        value,
                        Err(CompileErrorKind::Unsupported { subject, suggestion: "remove $schema" }),
                    );
                }
                "items" if !value.is_array() => {
                    set.rest = self.lower_child(location, value, approximation)?
                }
                "items" if location.schema.get("prefixItems").is_some() => {
                    self.cast_value(value, "a schema, as prefixItems has the list", Value::as_object)?;
                }
                "items" | "prefixItems" => {
                    set.prefix = self.lower_children(location, value, approximation)?
                }
                "additionalItems" if location.schema["items"].is_array() => {
                    set.rest = self.lower_child(location, value, approximation)?
                }
                "minItems" => set.lengths.min = self.read_min_count(value)?,
                "maxItems" => set.lengths.max = self.read_count(value)?,
                "uniqueItems" => set.is_unique = self.cast_value(value, "true or false", Value::as_bool)?,
                "minContains" => contains_counts.min = self.read_min_count(value)?,
                "maxContains"
                    if approximation == Approximation::Under || self.document.draft >= min_draft =>
                {
                    contains_counts.max = self.read_count(value)?
                }
                "contains" => {
                    let (min_matching, max_matching) = (
                        self.lower_child(location, value, approximation)?,
                        self.lower_child(location, value, approximation.flip_direction())?,
                    );
                    set.contains.push(Contains {
                        from: 0,
                        min_matching,
                        max_matching,
                        counts: CountRange::ANY,
                    });
                }
                _ => {}
            }
        }
        set.contains.iter_mut().for_each(|contains| contains.counts = contains_counts);
        Ok(set)
    }

    fn lower_object_keywords(
        &mut self,
        location: SchemaLocation<'a>,
        approximation: Approximation,
    ) -> LowerResult<ObjectSet> {
        let mut set = ObjectSet::default();
        let (mut is_required, mut additional) = (Vec::new(), None);
        for (keyword, value) in self.list_keywords(location, approximation) {
            match keyword {
                "properties" => {
                    set.has_properties_keyword = true;
                    for (name, schema) in self.expect_object(value)? {
                        let (name, value) = (
                            self.terms.intern_name(name),
                            self.lower_child(location, schema, approximation)?,
                        );
                        set.add_listed_property(name, value, false);
                    }
                }
                "patternProperties" => {
                    for (pattern, schema) in self.expect_object(value)? {
                        let (keys, value) = (
                            self.compile_pattern(pattern, schema)?,
                            self.lower_child(location, schema, approximation)?,
                        );
                        set.rules.push(KeyRule { keys, value, origin: PropertyOrigin::Explicit });
                    }
                }
                "additionalProperties" => additional = Some(value),
                "required" => is_required = self.parse_names(value)?,
                "minProperties" => set.sizes.min = self.read_min_count(value)?,
                "maxProperties" => set.sizes.max = self.read_count(value)?,
                _ => {}
            }
        }
        for property in &mut set.properties {
            let by_patterns = self.terms.resolve_property_by_rules(&set.rules, property.name).value;
            property.value = self.terms.intersect_terms(property.value, by_patterns);
        }
        if let Some(schema) = additional {
            let value = self.lower_child(location, schema, approximation)?;
            let rule = self.build_additional_keys_rule(set.rules.iter().map(|rule| &*rule.keys), value);
            set.rules.push(self.locate_result(schema, rule)?);
        }
        self.locate_result(
            location.schema,
            self.terms
                .budget
                .consume_steps(is_required.len() * set.properties.len().max(is_required.len()) / 16),
        )?;
        for name in is_required {
            match set.properties.iter_mut().find(|property| property.name == name) {
                Some(property) => property.is_required = true,
                None => {
                    let value = self.terms.resolve_property_by_rules(&set.rules, name).value;
                    set.properties.push(Property {
                        origin: PropertyOrigin::Explicit,
                        ..Property::new_required(name, value)
                    });
                }
            }
        }
        Ok(set)
    }

    /// The rule for the keys that none of `patterns` matches.
    pub fn build_additional_keys_rule<'d>(
        &self,
        mut patterns: impl Iterator<Item = &'d Dfa>,
        value: TermId,
    ) -> Result<KeyRule, CompileErrorKind> {
        let keys = patterns.try_fold(Dfa::get_universal(), |keys, pattern| {
            keys.subtract_language(pattern, self.terms.budget)
        })?;
        let is_explicit = self.unlisted != UnlistedProperties::Forbid && value != TermId::FALSE;
        Ok(KeyRule {
            keys,
            value,
            origin: if is_explicit { PropertyOrigin::Explicit } else { PropertyOrigin::Implicit },
        })
    }

    /// The set of exactly `values`. Errors are reported at `source`.
    pub fn lower_constants(&mut self, values: &'a [Value], source: &Value) -> LowerResult {
        let mut set = ValueSet::default();
        for value in values {
            match value {
                Value::Null => set.keywords[0] = true,
                Value::Bool(boolean) => set.keywords[1 + usize::from(*boolean)] = true,
                Value::Number(_) => set.numbers.push(NumberSet::from_value(self.read_decimal(value)?)),
                Value::String(text) => set.strings.literals.push(text.as_str().into()),
                Value::Array(items) => {
                    let prefix =
                        items.iter().map(|item| self.lower_constants(std::slice::from_ref(item), item));
                    let prefix = prefix.collect::<LowerResult<_>>()?;
                    let lengths = CountRange { min: items.len() as u32, max: items.len() as u32 };
                    set.arrays.push(Rc::new(ArraySet { prefix, lengths, ..ArraySet::default() }));
                }
                Value::Object(members) => {
                    let mut object = ObjectSet::default();
                    for (name, member) in members {
                        let (name, value) = (
                            self.terms.intern_name(name),
                            self.lower_constants(std::slice::from_ref(member), member)?,
                        );
                        object.add_listed_property(name, value, true);
                    }
                    object.rules.push(self.locate_result(
                        value,
                        self.build_additional_keys_rule([].into_iter(), TermId::FALSE),
                    )?);
                    set.objects.push(Rc::new(object));
                }
            }
        }
        let set = self.locate_result(source, set.normalize_set())?;
        Ok(self.terms.intern_set(set))
    }
}
