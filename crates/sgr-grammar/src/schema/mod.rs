//! Compiles a JSON Schema into the typed nodes of a [`JsonAutomaton`](crate::json::JsonAutomaton).
//!
//! 1. `lower` lowers the keywords to interned Boolean terms over sets of values.
//! 2. `term` expands a term into a union of simple sets for each type, one level of JSON at a time. The
//!    sets inside an object or array stay terms, which is what makes expansion terminate on recursive schemas.
//! 3. `negation` eliminates the negations that expansion deferred.
//! 4. `build` applies the generation policy, and prunes the nodes that no finite text satisfies.
//!
//! Steps 1 and 2 keep the schema's meaning. Steps 3 and 4 may generate less than it allows, never more.

mod arrays;
mod build;
mod cardinality;
mod document;
mod keywords;
mod lower;
mod negation;
mod numbers;
mod objects;
mod pydantic;
mod strings;
mod term;
mod unevaluated;
mod value_set;

use serde_json::Value;

use self::value_set::ValueSet;
use crate::budget::Budget;
use crate::error::CompileError;
use crate::json::{NodeId, Nodes};
use crate::options::UnlistedProperties;

/// The type that the root value must have, in addition to its schema.
#[derive(Clone, Copy, PartialEq)]
pub enum RootType {
    Any,
    Object,
}

/// Adds the nodes of `schema` to `nodes`, and returns its root.
pub fn compile_schema(
    schema: &Value,
    root_type: RootType,
    unlisted: UnlistedProperties,
    nodes: &mut Nodes,
    budget: &Budget,
) -> Result<NodeId, CompileError> {
    let mut lowering = lower::Lowering::new(schema, unlisted, budget)?;
    let mut root = lowering.lower_root()?;
    if root_type == RootType::Object {
        let objects = ValueSet { objects: vec![Default::default()], ..ValueSet::default() };
        let objects = lowering.terms.intern_set(objects);
        root = lowering.terms.intersect_terms(root, objects);
    }
    build::build_nodes(&mut lowering.terms, root, unlisted, nodes)
        .map_err(|error| lowering.locate_term_error(&error.terms, error.kind))
}
