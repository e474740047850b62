//! API key authentication and cache isolation.

use serde_json::{Value, json};

use crate::client::*;
use crate::support::Server;
use crate::tiny_model::TinyModel;

fn get_status(server: &Server, path: &str, authorization: Option<&str>) -> u16 {
    let request = HTTP.get(format!("{}{path}", server.url));
    let request =
        authorization.into_iter().fold(request, |request, value| request.header("authorization", value));
    request.send().unwrap().status().as_u16()
}

#[test]
fn all_non_public_routes_require_api_key() {
    let model = TinyModel::new();
    let flag_server = model.start_server(&["--api-key", "one", "two"]);
    let environment_server = Server::from_command(model.build_command().env("VLLM_API_KEY", "two")).unwrap();
    for server in [flag_server, environment_server] {
        for path in
            [CHAT, COMPLETIONS, RESPONSES, "/tokenize", "/v1/models", "/version", "/openapi.json", "/other"]
        {
            for invalid_header in [None, Some("two"), Some("Bearer "), Some("Bearer tw"), Some("Basic two")] {
                assert_eq!(get_status(&server, path, invalid_header), 401, "{path} {invalid_header:?}");
            }
            assert_ne!(get_status(&server, path, Some("bearer two")), 401, "{path}");
        }
        assert_eq!(["/health", "/metrics"].map(|path| get_status(&server, path, None)), [200; 2]);
    }
    crate::startup::assert_exits(model.build_command().env("VLLM_API_KEY", ""), "--api-key");
}

#[test]
fn caches_are_isolated_by_api_key_and_salt() {
    let server = TinyModel::new().start_server(&["--api-key", "one", "--api-key", "two"]);
    let schema = json!({"type": "string", "pattern": "^[a-zA-Z]{40}$"});
    let detect_cache_hits = |key: &str, salt: Option<&str>| {
        let read_counters = || {
            ["vllm:prefix_cache_hits", "sgr_compiles", "sgr_draft_tokens_accepted"]
                .map(|name| server.get_counter(name))
        };
        let (before, body) = (
            read_counters(),
            json!({"prompt": vec![49; 40], "guided_json": schema, "seed": 1, "max_tokens": 99, "cache_salt": salt}),
        );
        let response =
            HTTP.post(format!("{}{COMPLETIONS}", server.url)).bearer_auth(key).json(&body).send().unwrap();
        parse_valid_value(&response.json::<Value>().unwrap(), &schema);
        let after = read_counters();
        [after[0] > before[0], after[1] == before[1], after[2] - before[2] > 10.0]
    };
    let repeats = Vec::from_iter((0..6).map(|_| detect_cache_hits("one", None)));
    assert_eq!([repeats[0], repeats[5]], [[false; 3], [true; 3]]);
    for (key, salt) in [("two", None), ("one", Some("1")), ("two", Some("1")), ("one", Some(""))] {
        assert_eq!(detect_cache_hits(key, salt), [false; 3], "{key} {salt:?}");
    }
}
