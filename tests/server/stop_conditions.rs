//! Stop strings, stop tokens and `min_tokens`.

use serde_json::{Value, json};

use crate::client::*;
use crate::tiny_model::TinyModel;

/// The tiny model generates `abcabc…` for this request.
fn build_cycling_request() -> Value {
    let bias = json!({"97": 100, "98": 99.35, "99": 98.7});
    json!({"prompt": "x", "temperature": 0, "max_tokens": 7, "frequency_penalty": 2, "logit_bias": bias})
}

#[test]
fn stop_conditions_end_unconstrained_output() {
    let server = TinyModel::new().start_server(&[]);
    let full_text = get_choice_text(&server.post_json(COMPLETIONS, &build_cycling_request())).to_owned();
    let [first, second, third] = [0, 1, 2].map(|index| &full_text[index..=index]);
    assert_eq!(full_text[..6], [first, second, third].concat().repeat(2));
    let (pair, third_id) = (&full_text[2..4], third.as_bytes()[0]);
    for (fields, expected_len, expected_token_count, expected_stop_reason) in [
        (json!({"stop": pair}), 2, 4, json!(pair)),
        (json!({"stop": ["zz", pair], "include_stop_str_in_output": true}), 4, 4, json!(pair)),
        (json!({"stop": pair, "min_tokens": 4}), 5, 7, json!(pair)),
        (json!({"stop": format!("{}z", &full_text[5..])}), 7, 7, Value::Null),
        (json!({"stop_token_ids": [third_id], "stop": pair}), 2, 3, json!(third_id)),
        (
            json!({"stop_token_ids": [third_id], "include_stop_str_in_output": true, "ignore_eos": true}),
            3,
            3,
            json!(third_id),
        ),
    ] {
        let body = merge_fields(&build_cycling_request(), fields);
        let (response, chunks) =
            (server.post_json(COMPLETIONS, &body), server.post_stream(COMPLETIONS, &body));
        assert_eq!(
            (get_choice_text(&response), &response["usage"]["completion_tokens"]),
            (&full_text[..expected_len], &json!(expected_token_count)),
            "{body}"
        );
        assert_eq!(chunks.iter().map(get_choice_text).collect::<String>(), get_choice_text(&response));
        for last in [&response, chunks.last().unwrap()] {
            assert_eq!(
                get_finish_reason(last),
                if expected_stop_reason.is_null() { "length" } else { "stop" }
            );
            assert_eq!(last["choices"][0]["stop_reason"], expected_stop_reason);
        }
    }
}

#[test]
fn stop_tokens_are_suppressed_before_min_tokens() {
    let server = TinyModel::new().start_server(&[]);
    let stop_biased_body = json!({"prompt": "x", "min_tokens": 5, "stop_token_ids": [263], "logit_bias": {"262": 90, "263": 100, "264": 90}});
    for fields in [json!({}), json!({"guided_regex": "a*"})] {
        let response = server.post_json(COMPLETIONS, &merge_fields(&stop_biased_body, fields));
        assert_eq!(
            (&response["usage"]["completion_tokens"], &response["choices"][0]["stop_reason"]),
            (&json!(6), &json!(263))
        );
    }
    let eos_biased_body = json!({"prompt": "x", "ignore_eos": true, "logit_bias": {"264": 100}});
    assert_eq!(
        get_choice_text(
            &server
                .post_json(COMPLETIONS, &merge_fields(&eos_biased_body, json!({"guided_regex": "a{0,9}"})))
        ),
        "a".repeat(9)
    );
}

#[test]
fn stop_conditions_do_not_truncate_constrained_value() {
    let server = TinyModel::new().start_server(&[]);
    let stop_fields =
        json!({"stop": [".", "2", "_"], "stop_token_ids": [46, 50, 125, 264], "logit_bias": {"262": 100}});
    for (constraint, expected) in [
        (
            json!({"json": {"const": {"a": "one. two."}}, "disable_any_whitespace": true}),
            r#"{"a":"one. two."}"#,
        ),
        (json!({"json": {"const": 125}}), "125"),
        (json!({"choice": ["a_b.c"]}), "a_b.c"),
        (json!({"regex": r"a\.b"}), "a.b"),
    ] {
        let response = server.post_json(
            CHAT,
            &build_chat_request("Hi", merge_fields(&stop_fields, json!({"structured_outputs": constraint}))),
        );
        assert_eq!((get_choice_text(&response), get_finish_reason(&response)), (expected, &json!("stop")));
    }
    let extensible_regex_fields =
        json!({"guided_regex": r"a\.b(\.c)?", "stop": ".", "logit_bias": {"46": 100}});
    assert_eq!(
        get_choice_text(&server.post_json(CHAT, &build_chat_request("Hi", extensible_regex_fields))),
        "a.b"
    );
}

#[test]
fn stop_token_text_is_excluded_from_constrained_output() {
    let fields = json!({"guided_regex": "a+", "stop_token_ids": [33], "logit_bias": {"33": 100}, "include_stop_str_in_output": true});
    assert_eq!(
        get_choice_text(
            &TinyModel::new().start_server(&[]).post_json(CHAT, &build_chat_request("Hi", fields))
        ),
        "a"
    );
}
