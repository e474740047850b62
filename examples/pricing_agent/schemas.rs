//! The schemas of the model's outputs.
//!
//! Doc comments here become the descriptions that the model reads, and fields are generated in the
//! order in which they are declared, so reasoning precedes the decision.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Deserialize;
use serde_json::{Number, Value};

use crate::policy::MAX_DISCOUNT_PERCENT;

// Without a length limit, a small model can repeat itself until it reaches `max_tokens`.
const MAX_SENTENCE_CHARS: usize = 200;
const MAX_CONTENT_CHARS: usize = 300;
const MAX_USER_ID_CHARS: usize = 32;

// An internally tagged enum would put `tool_name` ahead of `rationale`, so each tag is a field.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields)]
#[expect(dead_code, reason = "the tags only discriminate the variants")]
pub enum Route {
    /// For a customer who wants a discount, finds the price too high or may leave
    FetchUserFeatures {
        /// One sentence on why a discount should be considered
        #[schemars(length(max = MAX_SENTENCE_CHARS))]
        rationale: String,
        tool_name: FetchTag,
        /// The customer's id
        #[schemars(length(max = MAX_USER_ID_CHARS))]
        user_id: String,
    },
    /// For any other message
    Respond {
        tool_name: RespondTag,
        /// A short, polite answer that offers no discount
        #[schemars(length(max = MAX_CONTENT_CHARS))]
        content: String,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FetchTag {
    FetchUserFeatures,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RespondTag {
    Respond,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Proposal {
    /// One sentence on how likely the customer is to leave
    #[schemars(length(max = MAX_SENTENCE_CHARS))]
    pub churn_analysis: String,
    /// One sentence on the lifetime value, the cart value and the margin
    #[schemars(length(max = MAX_SENTENCE_CHARS))]
    pub financial_analysis: String,
    /// The gross profit: cart value times margin
    #[schemars(length(max = MAX_SENTENCE_CHARS))]
    pub margin_math: String,
    /// The largest discount to offer, in percent
    // With serde_json's `arbitrary_precision`, a `Number` keeps the digits that the model wrote.
    #[schemars(range(min = 0, max = MAX_DISCOUNT_PERCENT))]
    pub max_discount_percent: Number,
}

/// Returns the schema of `T` with each `$ref` inlined, so that the model need not resolve references in the prompt.
pub fn build_schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    settings.into_generator().into_root_schema_for::<T>().to_value()
}
