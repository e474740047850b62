//! The generation policy: which of the texts that satisfy a schema may be generated.

/// Which of the texts that satisfy a schema may be generated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct JsonOptions {
    /// The whitespace allowed between JSON tokens.
    pub whitespace: Whitespace,
    /// Which keys an object may have beyond those that it lists.
    pub unlisted_properties: UnlistedProperties,
}

/// The whitespace allowed between two JSON tokens. None is allowed before or after the root value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Whitespace {
    /// Allows compact, spaced and indented JSON, but bounds the length so that a model cannot loop on
    /// whitespace.
    #[default]
    Bounded,
    /// Compact JSON.
    None,
    /// A regular expression that the whitespace between any two tokens must match in full.
    Pattern(String),
}

/// Whether an object that lists its `properties` may have other keys. A key that is necessary to satisfy the
/// schema is always generated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum UnlistedProperties {
    /// Only where `additionalProperties`, `unevaluatedProperties` or `patternProperties` explicitly allows
    /// them.
    #[default]
    Invited,
    /// Wherever the standard allows them.
    Allow,
    /// Only where `patternProperties` explicitly allows them.
    Forbid,
}
