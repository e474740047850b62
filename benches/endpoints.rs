//! The server's overhead per request, for each endpoint: `cargo bench --bench endpoints`.
//!
//! The model is minimal, the prompt is in the prefix cache, and the output is one token. Each latency still
//! includes the model's and the client's time, so it is an upper bound.

#[path = "support/server.rs"]
mod server;
#[path = "support/tiny_model.rs"]
mod tiny_model;

use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use serde_json::{Value, json};
use server::Server;

const PROMPT_BYTES: [usize; 3] = [100, 10_000, 100_000];
const SAMPLE_COUNT: usize = 101;

#[derive(Parser)]
struct Arguments {
    /// A Hugging Face id or an absolute path
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    tokenizer: String,
    #[arg(long, hide = true)]
    bench: bool,
}

fn measure_median_latency_ms(server: &Server, path: &str, body: &Value) -> Result<f64> {
    let body = body.to_string();
    let time_request = |_| {
        let start_time = Instant::now();
        server.post_json(path, body.clone()).map(|_| start_time.elapsed().as_secs_f64() * 1e3)
    };
    Ok(tiny_model::compute_median((0..SAMPLE_COUNT).map(time_request).collect::<Result<_>>()?))
}

fn main() -> Result<()> {
    if let Some(result) = server::run_server_if_child(sgr_model::load_model) {
        return result;
    }
    let flags = ["--load-format", "dummy", "--tokenizer", &Arguments::parse().tokenizer];
    let server = Server::spawn_process(&tiny_model::write_model_directory()?.to_string_lossy(), &flags)?;
    let sample_text = include_str!("../LICENSE").split_whitespace().collect::<Vec<_>>().join(" ");
    let schema = json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]});
    let tools = json!([{"type": "function", "function": {"name": "decide", "parameters": schema}}]);

    println!(
        "{:<40}{}",
        "median ms, for a prompt of",
        PROMPT_BYTES.map(|bytes| format!("{bytes:>10} B")).concat()
    );
    let prompts = PROMPT_BYTES.map(|bytes| String::from_iter(sample_text.chars().cycle().take(bytes)));
    let print_row = |name: &str, path: &str, build_body: &dyn Fn(&str) -> Result<Value>| -> Result<()> {
        let cells = prompts.iter().map(|text| {
            Ok(format!("{:>12.2}", measure_median_latency_ms(&server, path, &build_body(text)?)?))
        });
        println!("{name:<40}{}", cells.collect::<Result<String>>()?);
        Ok(())
    };
    for (stream, label_suffix) in [(false, ""), (true, ", streamed")] {
        let build_messages = |text: &str| json!([{"role": "user", "content": text}]);
        print_row(&format!("chat{label_suffix}"), "/v1/chat/completions", &|text| {
            Ok(
                json!({"messages": build_messages(text), "guided_json": schema, "max_tokens": 1, "stream": stream}),
            )
        })?;
        print_row(&format!("chat with a tool{label_suffix}"), "/v1/chat/completions", &|text| {
            Ok(
                json!({"messages": build_messages(text), "tools": tools, "tool_choice": "required", "max_tokens": 1, "stream": stream}),
            )
        })?;
        print_row(&format!("completions{label_suffix}"), "/v1/completions", &|text| {
            Ok(json!({"prompt": text, "guided_json": schema, "max_tokens": 1, "stream": stream}))
        })?;
        print_row(&format!("responses{label_suffix}"), "/v1/responses", &|text| {
            Ok(json!({"input": text, "guided_json": schema, "max_output_tokens": 1, "stream": stream}))
        })?;
    }
    print_row("tokenize", "/tokenize", &|text| Ok(json!({"prompt": text})))?;
    print_row("detokenize", "/detokenize", &|text| {
        Ok(server.post_json("/tokenize", json!({"prompt": text}).to_string())?.parse()?)
    })?;
    print_row("check", "/v1/structured_outputs/check", &|text| {
        Ok(json!({"guided_json": {"type": "string"}, "texts": [Value::from(text).to_string()]}))
    })
}
