//! SmolLM2 with its real weights, which the server downloads from the hub.

use serde_json::json;

use crate::client::*;
use crate::support::{SMOLLM2, Server, build_serve_command};

#[test]
fn real_model_generates_unconstrained_and_constrained_output() {
    let server = Server::from_command(&mut build_serve_command(SMOLLM2)).unwrap();
    let greedy = json!({"model": SMOLLM2, "temperature": 0, "max_tokens": 120});

    let unconstrained =
        server.post_json(CHAT, &build_chat_request("What is the capital of France?", greedy.clone()));
    assert!(
        get_choice_text(&unconstrained).contains("Paris")
            && !get_choice_text(&unconstrained).contains("<|im_end|>"),
        "{unconstrained}"
    );
    assert_eq!(get_finish_reason(&unconstrained), "stop");

    let completion = server
        .post_json(COMPLETIONS, &merge_fields(&greedy, json!({"prompt": "1, 2, 3, 4,", "max_tokens": 5})));
    assert_eq!(get_choice_text(&completion), " 5, 6");

    let capitals = [("France", "Paris"), ("Japan", "Tokyo"), ("Italy", "Rome")];
    let schema = json!({
        "type": "object",
        "properties": {
            "country": {"type": "string", "maxLength": 20},
            "capital": {"enum": ["Tokyo", "Rome", "Paris"]},
            "confidence": {"type": "integer", "minimum": 1, "maximum": 5},
        },
        "required": ["country", "capital", "confidence"],
    });
    let constrained = merge_fields(&greedy, json!({"structured_outputs": {"json": schema}}));
    run_concurrently(capitals.len(), |index| {
        let (country, capital) = capitals[index];
        let response = server.post_json(
            CHAT,
            &build_chat_request(&format!("What is the capital of {country}?"), constrained.clone()),
        );
        assert_eq!(parse_valid_value(&response, &schema)["capital"], capital);
    });

    let any_object = merge_fields(&greedy, json!({"response_format": {"type": "json_object"}}));
    let response =
        server.post_json(CHAT, &build_chat_request(r#"Repeat this JSON: {"city": "Oslo"}"#, any_object));
    parse_valid_value(&response, &json!({"type": "object", "minProperties": 1}));
}

#[test]
fn drafting_caching_batching_and_preemption_do_not_change_outputs() {
    let schema = json!({
        "type": "object", "required": ["complaint", "product", "wants_refund"],
        "properties": {"complaint": {"type": "string", "maxLength": 60}, "product": {"enum": ["kettle", "toaster"]}, "wants_refund": {"type": "boolean"}},
    });
    let messages = ["My kettle leaks from the bottom.", "The toaster burns one side. Refund, please!"];
    let bodies = Vec::from_iter((0..6).map(|index| {
        let fields = json!({
            "guided_json": schema, "seed": index, "temperature": ([0.0, 0.7, 0.7][index % 3]), "max_tokens": ([90, 17][index / 5]),
            "frequency_penalty": 0.2, "logprobs": true, "top_logprobs": 2,
        });
        build_chat_request(&format!("Report this in JSON: {}", messages[index % 2]), fields)
    }));
    let start_smollm2 = |flags: &[&str]| {
        Server::from_command(build_serve_command(SMOLLM2).args(["--dtype", "float32"]).args(flags)).unwrap()
    };
    let get_choices =
        |server: &Server, index: usize| server.post_json(CHAT, &bodies[index])["choices"].take();

    let baseline_server = start_smollm2(&["--no-drafting", "--no-enable-prefix-caching"]);
    let expected = Vec::from_iter((0..bodies.len()).map(|index| get_choices(&baseline_server, index)));
    assert_eq!(
        (
            baseline_server.get_counter("sgr_draft_tokens"),
            baseline_server.get_counter("vllm:prefix_cache_hits")
        ),
        (0.0, 0.0)
    );
    assert_eq!(
        baseline_server.get_counter("sgr_passes"),
        baseline_server.get_counter("vllm:generation_tokens")
    );

    // Ten KV pages. Each sequence needs five or more.
    let small_cache_server = start_smollm2(&["--max-model-len", "144", "--kv-cache-memory-bytes", "7372800"]);
    assert_eq!(run_concurrently(bodies.len(), |index| get_choices(&small_cache_server, index)), expected);
    assert_eq!(
        Vec::from_iter((0..bodies.len()).map(|index| get_choices(&small_cache_server, index))),
        expected
    );
    for name in
        ["sgr_draft_tokens_accepted", "vllm:prefix_cache_hits", "vllm:num_preemptions", "sgr_mask_seconds"]
    {
        assert!(small_cache_server.get_counter(name) > 0.0, "{name}");
    }
    assert_eq!(small_cache_server.get_counter("sgr_compiles"), 1.0);
}
