//! Errors from compiling a constraint and from matching tokens.

/// A constraint that cannot be enforced. It is reported before any token is generated.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{kind}", format_location(.pointer.as_deref()))]
pub struct CompileError {
    /// The JSON pointer of the keyword or subschema that caused the error, if the constraint is a schema.
    pub pointer: Option<String>,
    /// The cause of the error.
    pub kind: CompileErrorKind,
}

impl CompileError {
    /// Prepends `pointer`, the location of the schema in an enclosing document, to the error's pointer.
    pub fn prefix_pointer(self, pointer: impl std::fmt::Display) -> Self {
        Self { pointer: Some(format!("{pointer}{}", self.pointer.unwrap_or_default())), ..self }
    }
}

fn format_location(pointer: Option<&str>) -> String {
    pointer
        .map_or(String::new(), |pointer| format!("at #{}: ", pointer.replace(char::is_control, "\u{fffd}")))
}

/// Why a constraint was rejected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum CompileErrorKind {
    #[error("expected {expected}, found {found}")]
    Malformed { expected: &'static str, found: String },
    #[error("{reason} at character {offset} of {text}")]
    Syntax { reason: &'static str, offset: usize, text: String },
    #[error("{subject} cannot be enforced; {suggestion}")]
    Unsupported { subject: String, suggestion: &'static str },
    #[error(
        "the reference {0} does not resolve within this schema, and remote references are never fetched; copy its target into $defs"
    )]
    UnresolvedReference(String),
    #[error("the rule {0} is used but not defined")]
    UndefinedRule(String),
    #[error(
        "no output can satisfy this constraint; remove a constraint that contradicts another, or say what is allowed instead of what is not"
    )]
    Unsatisfiable,
    #[error("{subject} is over the limit of {limit}; {suggestion}")]
    TooLarge { subject: &'static str, limit: usize, suggestion: &'static str },
    #[error(
        "the number of steps needed to compile this is over the limit of {0}; use fewer combined unions, or smaller counted repeats in patterns"
    )]
    StepLimitExceeded(usize),
}

impl From<CompileErrorKind> for CompileError {
    fn from(kind: CompileErrorKind) -> Self {
        Self { pointer: None, kind }
    }
}

/// Truncates user input to 80 characters for an error message.
pub(crate) fn make_excerpt(text: impl ToString) -> String {
    let text = text.to_string();
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// [`make_excerpt`] in quotes, with control characters escaped.
pub(crate) fn quote_excerpt(text: &str) -> String {
    serde_json::Value::from(make_excerpt(text)).to_string()
}

/// An error from a [`Matcher`](crate::Matcher) call. The matcher's state is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum MatchError {
    #[error("token {0} is not allowed here")]
    TokenRejected(u32),
    #[error("the mask has {found} words, and this vocabulary needs {expected}")]
    MaskLength { expected: usize, found: usize },
    #[error("the grammar is so ambiguous that one token takes more than {0} steps; remove the ambiguity")]
    WorkLimitExceeded(usize),
    #[error("the matcher exceeded its deadline")]
    DeadlineExceeded,
}
