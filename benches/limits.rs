//! A stream's inter-token latency beside expensive requests, and the cost of large ones: `cargo bench --bench limits`.

#[path = "support/server.rs"]
mod server;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "support/tiny_model.rs"]
mod tiny_model;

use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use serde_json::{Map, Value, json};
use server::Server;

const COMPLETIONS_PATH: &str = "/v1/completions";
const STREAM_TOKEN_COUNT: usize = 600;
const CLIENT_COUNT: usize = 4;

#[derive(Parser)]
struct Arguments {
    /// The model for the inter-token latency benchmark
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    /// The tokenizer for the request size benchmark: a Hugging Face id or an absolute path
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    tokenizer: String,
    #[arg(long, hide = true)]
    bench: bool,
}

/// A name and a builder. Each `salt` gives a distinct constraint, so the grammar cache never hits.
type ExpensiveConstraint = (&'static str, fn(usize) -> Value);

/// A name, a base size, and a function that builds the request body for a size.
type ScalableRequest = (&'static str, usize, fn(usize) -> Value);

const EXPENSIVE_CONSTRAINTS: [ExpensiveConstraint; 7] = [
    ("a pattern past the limit", |salt| json!({"regex": format!("{salt}[ab]*a[ab]{{17}}[a-z]{{50}}")})),
    ("a pattern just within it", |salt| json!({"regex": format!("[ab]*a[ab]{{15}}{salt}")})),
    ("unions that multiply", |salt| {
        let make_union =
            |n| json!({"anyOf": [{"required": [format!("a{n}{salt}")]}, {"required": [format!("b{n}")]}]});
        json!({"json": {"type": "object", "allOf": Vec::from_iter((0..12).map(make_union))}})
    }),
    ("a union of 1,000 patterns", |salt| {
        let make_pattern =
            |n| json!({"pattern": format!("^[^{}]*{n}-{salt}$", char::from(b'a' + (n % 26) as u8))});
        json!({"json": {"type": "string", "anyOf": Vec::from_iter((0..1000).map(make_pattern))}})
    }),
    (
        "an enum of 3 MB",
        |salt| json!({"json": {"enum": Vec::from_iter((0..200_000).map(|n| format!("{salt} item {n}")))}}),
    ),
    ("an ambiguous grammar", |salt| {
        let make_rule = |n| format!("r{n} ::= r{} root | root r{} | [a-z ]\n", (n + 1) % 60, (n + 7) % 60);
        json!({"grammar": format!("root ::= r0 | \"{salt}\"\n{}", String::from_iter((0..60).map(make_rule)))})
    }),
    ("closing 1,000 unique items", |salt| {
        let items = json!({"type": "integer", "minimum": -(salt as i64)});
        json!({"json": {"type": "array", "items": items, "uniqueItems": true, "minItems": 1000}, "on_length": "close"})
    }),
];

/// Streams a completion under `constraint`, and returns the HTTP status.
fn send_constrained_request(server: &Server, constraint: Value) -> Result<u16> {
    let max_tokens = if constraint.get("on_length").is_some() { 8000 } else { 16 };
    let body = json!({"prompt": "a", "structured_outputs": constraint, "max_tokens": max_tokens, "stream": true, "ignore_eos": true});
    let response = server.send_post(COMPLETIONS_PATH, body.to_string())?;
    let status = response.status().as_u16();
    // Reads 16 events. Dropping the response then cancels the request.
    BufReader::new(response).lines().take(32).try_for_each(|line| line.map(drop))?;
    Ok(status)
}

/// Returns the p50 and p99 of one stream's inter-token latency, in milliseconds.
fn measure_inter_token_latency(server: &Server) -> Result<[f64; 2]> {
    let body = json!({"prompt": "Once upon a time", "max_tokens": STREAM_TOKEN_COUNT, "ignore_eos": true, "stream": true, "seed": 1});
    let lines = BufReader::new(server.send_post(COMPLETIONS_PATH, body.to_string())?).lines().step_by(2);
    let timestamps = lines.map(|line| line.map(|_| Instant::now())).collect::<Result<Vec<_>, _>>()?;
    let mut latencies = Vec::from_iter(
        timestamps.array_windows().map(|[before, after]| (*after - *before).as_secs_f64() * 1e3),
    );
    latencies.sort_by(f64::total_cmp);
    Ok([50, 99].map(|percentile| latencies[latencies.len() * percentile / 100]))
}

fn benchmark_interference(model: &str) -> Result<()> {
    println!(
        "{:<30}{:>16}{:>10}{:>10}{:>10}{:>8}",
        "concurrent requests", "isolated: status", "ms", "ITL p50", "p99", "ratio"
    );
    let [p50, baseline_p99] = measure_inter_token_latency(&Server::spawn_process(model, &[])?)?;
    println!("{:<56}{p50:>10.1}{baseline_p99:>10.1}", "none");
    for (name, build_constraint) in EXPENSIVE_CONSTRAINTS {
        let (server, next_salt, is_finished) =
            (Server::spawn_process(model, &[])?, AtomicUsize::new(1), AtomicBool::new(false));
        let (first_constraint, start_time) = (build_constraint(0), Instant::now());
        let (status, isolated_ms) =
            (send_constrained_request(&server, first_constraint)?, start_time.elapsed().as_millis());
        let [p50, p99] = std::thread::scope(|scope| {
            for _ in 0..CLIENT_COUNT {
                scope.spawn(|| {
                    let next_constraint = || {
                        (!is_finished.load(Relaxed))
                            .then(|| build_constraint(next_salt.fetch_add(1, Relaxed)))
                    };
                    std::iter::from_fn(next_constraint)
                        .try_for_each(|constraint| send_constrained_request(&server, constraint).map(drop))
                        .expect("the server responds")
                });
            }
            let percentiles = measure_inter_token_latency(&server);
            is_finished.store(true, Relaxed);
            percentiles
        })?;
        println!("{name:<30}{status:>16}{isolated_ms:>10}{p50:>10.1}{p99:>10.1}{:>8.1}", p99 / baseline_p99);
    }
    Ok(())
}

fn read_peak_rss_mb(server: &Server) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id()))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .context("/proc/PID/status has no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1e3)
}

fn benchmark_request_sizes(tokenizer: &str) -> Result<()> {
    let requests: [ScalableRequest; 4] = [
        ("tokens in a prompt", 300, |size| json!({"prompt": " word".repeat(size), "max_tokens": 1})),
        ("properties in a schema", 30, |size| {
            let properties: Map<_, _> = (0..size)
                .map(|n| (format!("field_{n}"), json!({"type": "string", "maxLength": 9})))
                .collect();
            json!({"prompt": "a", "guided_json": {"type": "object", "required": Vec::from_iter(properties.keys()), "properties": properties}})
        }),
        (
            "members of an enum",
            1000,
            |size| json!({"prompt": "a", "guided_json": {"enum": Vec::from_iter((0..size).map(|n| format!("member {n}")))}}),
        ),
        (
            "sequences in the queue",
            10,
            |size| json!({"prompt": vec!["a"; size], "guided_json": {"type": "boolean"}}),
        ),
    ];
    println!("\n{:<26}{:>10}{:>10}{:>18}", "", "size", "ms", "RSS increase, MB");
    for (name, base_size, build_body) in requests {
        for size in [base_size, 10 * base_size, 100 * base_size] {
            let server = Server::spawn_process(
                &tiny_model::write_model_directory()?.to_string_lossy(),
                &["--load-format", "dummy", "--tokenizer", tokenizer],
            )?;
            server.post_json(
                COMPLETIONS_PATH,
                json!({"prompt": "b", "guided_json": {"type": "string"}}).to_string(),
            )?;
            // Resets the peak RSS to the current RSS.
            std::fs::write(format!("/proc/{}/clear_refs", server.process.id()), "5")?;
            let (initial_rss_mb, body, start_time) =
                (read_peak_rss_mb(&server)?, build_body(size).to_string(), Instant::now());
            server.post_json(COMPLETIONS_PATH, body)?;
            let elapsed_ms = start_time.elapsed().as_secs_f64() * 1e3;
            println!(
                "{name:<26}{size:>10}{elapsed_ms:>10.1}{:>18.1}",
                read_peak_rss_mb(&server)? - initial_rss_mb
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Some(result) = server::run_server_if_child(sgr_model::load_model) {
        return result;
    }
    let arguments = Arguments::parse();
    benchmark_request_sizes(&arguments.tokenizer)?;
    benchmark_interference(&arguments.model)
}
