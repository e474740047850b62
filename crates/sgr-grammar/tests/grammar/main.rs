//! Tests of the public API: what grammars accept and reject, and that their masks agree.

mod calls;
mod compile_errors;
mod keywords;
mod masks;
mod policy;
mod random_schemas;
mod random_walks;
mod support;
mod text_constraints;
