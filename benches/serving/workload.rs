//! The built-in workload. Its requests are model-written, and speculative decoding was not tuned on them.

use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
struct RequestFamily {
    name: String,
    /// The lines of the system prompt, which ends with the schema.
    instructions: Vec<String>,
    schema: Value,
    messages: Vec<String>,
}

/// Returns rows of `{"family", "body"}`, in round-robin order of the families.
pub fn build_schema_workload() -> Vec<Value> {
    let families: Vec<RequestFamily> =
        serde_json::from_str(include_str!("families.json")).expect("families.json is valid");
    let build_row = |RequestFamily { name, instructions, schema, messages }: &RequestFamily, index: usize| {
        let system_prompt =
            format!("{}\n\nReply with JSON that follows this schema:\n{schema:#}", instructions.join("\n"));
        let body = json!({
            "messages": [{"role": "system", "content": system_prompt}, {"role": "user", "content": messages.get(index)?}],
            "response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}},
            "temperature": 0.1, "top_p": 1, "seed": index, "max_tokens": 400,
        });
        Some(json!({"family": name, "body": body}))
    };
    let rounds =
        (0..).map(|index| Vec::from_iter(families.iter().filter_map(|family| build_row(family, index))));
    rounds.take_while(|round| !round.is_empty()).flatten().collect()
}

/// Returns unconstrained requests, for which most draft tokens are rejected.
pub fn build_prose_requests() -> Vec<Value> {
    let topics =
        ["a lighthouse keeper's last winter", "how bread rises", "a market in the rain", "why bridges hum"];
    let build_body = |(seed, topic)| {
        let messages = json!([{"role": "user", "content": format!("Write a page about {topic}.")}]);
        json!({"messages": messages, "temperature": 0.9, "seed": seed, "max_tokens": 150, "ignore_eos": true})
    };
    topics.into_iter().enumerate().map(build_body).collect()
}
