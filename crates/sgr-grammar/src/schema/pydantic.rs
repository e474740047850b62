//! Detects Pydantic types that accept fewer values than their schema allows. Each is restricted, so that the
//! client can parse the output.

use serde_json::{Map, Value};

/// The strings that `Decimal` parses.
pub const DECIMAL_PATTERN: &str = r"^-?\d+(\.\d+)?$";

/// The strings to generate for the string branch of a `Decimal` union.
pub enum DecimalBranch {
    Digits,
    /// No strings, because the bounds are declared only on the number branch.
    None,
}

/// Whether any property has the title that Pydantic derives from its name.
pub fn is_pydantic_schema(root: &Value) -> bool {
    let definitions = root["$defs"].as_object().into_iter().flat_map(Map::values);
    let mut properties =
        definitions.chain([root]).filter_map(|model| model["properties"].as_object()).flatten();
    properties.any(|(name, schema)| {
        let is_derived_from_name =
            |title: &str| title != name && title.replace(' ', "_").eq_ignore_ascii_case(name);
        schema["title"].as_str().is_some_and(is_derived_from_name)
    })
}

/// `Decimal` is a number branch followed by an unconstrained string branch, whose index this returns. `float
/// | str` also has that form, but `str | float` does not.
pub fn find_decimal_branch(any_of: &[Value]) -> Option<(usize, DecimalBranch)> {
    let count_keywords = |schema: &Value| schema.as_object().map_or(0, Map::len);
    let is_decimal = |[number, string]: &[Value; 2]| {
        number["type"] == "number" && string["type"] == "string" && count_keywords(string) == 1
    };
    let number = any_of.array_windows().position(is_decimal)?;
    Some((
        number + 1,
        if count_keywords(&any_of[number]) == 1 { DecimalBranch::Digits } else { DecimalBranch::None },
    ))
}

/// `HttpUrl` differs from any URI only in these lengths.
pub fn is_http_url(schema: &Value) -> bool {
    schema["format"] == "uri"
        && (&schema["minLength"], &schema["maxLength"]) == (&1.into(), &2083.into())
        && schema.get("pattern").is_none()
}
