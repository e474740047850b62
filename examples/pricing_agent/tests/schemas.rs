use serde_json::Value;

use crate::customers::CustomerDatabase;
use crate::prompts;
use crate::schemas::{Proposal, Route, build_schema};

fn list_property_names(schema: &Value) -> Vec<&String> {
    schema["properties"].as_object().unwrap().keys().collect()
}

#[test]
fn reasoning_properties_precede_decision() {
    let route = build_schema::<Route>();
    assert_eq!(list_property_names(&route["anyOf"][0]), ["rationale", "tool_name", "user_id"]);
    assert_eq!(list_property_names(&route["anyOf"][1]), ["tool_name", "content"]);
    assert_eq!(
        list_property_names(&build_schema::<Proposal>()),
        ["churn_analysis", "financial_analysis", "margin_math", "max_discount_percent"]
    );
}

#[test]
fn generated_fields_have_description_and_upper_bound() {
    let route = build_schema::<Route>();
    for schema in [&route["anyOf"][0], &route["anyOf"][1], &build_schema::<Proposal>()] {
        for name in list_property_names(schema).into_iter().filter(|name| *name != "tool_name") {
            let field = &schema["properties"][name];
            assert!(field["description"].is_string(), "{name}");
            assert!(field["maxLength"].is_number() || field["maximum"].is_number(), "{name}");
        }
    }
}

#[test]
fn few_shot_examples_satisfy_their_schema() {
    let features = CustomerDatabase::open_synthetic().unwrap().get_features("user_102").unwrap().unwrap();
    for (prompt, schema) in [
        (prompts::build_routing_prompt("user_102", "Hi"), build_schema::<Route>()),
        (prompts::build_pricing_prompt(&features), build_schema::<Proposal>()),
    ] {
        for (_, output) in prompt.examples {
            assert!(jsonschema::is_valid(&schema, &output), "{output}");
        }
    }
}
