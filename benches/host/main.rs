//! Host overhead per step, measured without a GPU: `cargo bench --bench host`.
//!
//! The real engine and HTTP server run against an executor that only sleeps. Each client sends its next request as
//! soon as it has a response, with one of 32 schemas and a prompt whose first 1,000 tokens all requests share.

mod executor;
#[path = "../support/server.rs"]
mod server;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde_json::{Value, json};
use server::Server;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../models/Qwen2.5-7B-Instruct");
const WARMUP_DURATION: Duration = Duration::from_secs(5);
const MEASUREMENT_DURATION: Duration = Duration::from_secs(10);
const METRIC_NAMES: [&str; 6] = [
    "sgr_passes_total",
    "sgr_host_seconds_total",
    "sgr_mask_seconds_total",
    "sgr_device_seconds_total",
    "sgr_draft_tokens_total",
    "vllm:generation_tokens_total",
];

#[derive(Parser)]
struct Arguments {
    /// A Hugging Face id or an absolute path. The mask size follows the model's vocabulary, which is Qwen2.5's
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    tokenizer: String,
    #[arg(long, default_value_t = 256)]
    clients: usize,
    #[arg(long, hide = true)]
    bench: bool,
}

/// The schema has too many items to finish, so the output has `max_tokens` tokens.
fn build_request(index: usize) -> Value {
    let variant = index % 32;
    let properties = json!({
        format!("analysis_{variant}"): {"type": "string", "maxLength": 100 + variant},
        "score": {"type": "integer", "minimum": 0, "maximum": 10 + variant},
        "decision": {"enum": ["approve", "reject", format!("refer_{variant}")]},
    });
    let required =
        Vec::from_iter(properties.as_object().into_iter().flat_map(|properties| properties.keys()));
    let item = json!({"type": "object", "properties": properties, "required": required});
    json!({
        "prompt": Vec::from_iter((1000..2000).chain((0..50).map(|offset| 2000 + (index * 50 + offset) % 40_000))),
        "structured_outputs": {"json": {"type": "array", "items": item, "minItems": 1000}},
        "max_tokens": 100 + index * 37 % 200,
        "seed": index,
        "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05,
    })
}

fn send_request(server: &Server, index: usize) -> Result<()> {
    let request = build_request(index);
    let response: Value = serde_json::from_str(&server.post_json("/v1/completions", request.to_string())?)?;
    ensure!(
        response["usage"]["completion_tokens"] == request["max_tokens"],
        "an output ended early: {response}"
    );
    Ok(())
}

fn read_metrics(server: &Server) -> Result<Vec<f64>> {
    let text = server.get_text("/metrics")?;
    let read_metric = |name: &&str| {
        let line = text.lines().find(|line| line.starts_with(name));
        line.and_then(|line| line.rsplit(' ').next()?.parse().ok())
            .with_context(|| format!("/metrics has no {name}"))
    };
    METRIC_NAMES.iter().map(read_metric).collect()
}

/// Returns each metric's increase under a steady load, and the measurement's duration in seconds.
fn measure_steady_load(server: &Server, client_count: usize) -> Result<(Vec<f64>, f64)> {
    // Small batches calibrate the engine's step cost model, which must learn that rows are cheap on this device.
    send_request(server, 0)?;
    let (request_count, is_done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let run_client = || {
        while !is_done.load(Relaxed) {
            send_request(server, request_count.fetch_add(1, Relaxed))?;
        }
        anyhow::Ok(())
    };
    let measure_deltas = || {
        std::thread::sleep(WARMUP_DURATION);
        let (before, start_time) = (read_metrics(server)?, Instant::now());
        std::thread::sleep(MEASUREMENT_DURATION);
        let deltas =
            read_metrics(server)?.into_iter().zip(before).map(|(after, before)| after - before).collect();
        Ok((deltas, start_time.elapsed().as_secs_f64()))
    };
    std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..client_count).map(|_| scope.spawn(run_client)));
        let deltas = measure_deltas();
        is_done.store(true, Relaxed);
        clients.into_iter().try_for_each(|client| client.join().expect("a client does not panic")).and(deltas)
    })
}

fn main() -> Result<()> {
    if let Some(result) = server::run_server_if_child(executor::load_executor) {
        return result;
    }
    let Arguments { tokenizer, clients, .. } = Arguments::parse();
    println!("{clients} constrained clients, and {:?} for each step", executor::STEP_TIME);
    println!(
        "{:<12}{:>14}{:>14}{:>12}{:>16}{:>16}",
        "drafting", "host ms/step", "of it masks", "busy share", "drafts/step", "tokens/step"
    );
    for (name, extra_flags) in [("off", &["--no-drafting"][..]), ("on", &[])] {
        let max_sequences = clients.to_string();
        let flags = [
            "--load-format=dummy",
            "--device=cpu",
            "--max-num-batched-tokens=4096",
            "--max-num-seqs",
            &max_sequences,
            "--tokenizer",
            &tokenizer,
        ];
        let (deltas, seconds) =
            measure_steady_load(&Server::spawn_process(MODEL, &[&flags, extra_flags].concat())?, clients)?;
        let [step_count, host_s, mask_s, device_s, draft_count, token_count] = deltas[..] else {
            unreachable!("there is one delta for each of METRIC_NAMES")
        };
        let [host_ms, mask_ms, drafts_per_step, tokens_per_step] =
            [1e3 * host_s, 1e3 * mask_s, draft_count, token_count].map(|total| total / step_count);
        println!(
            "{name:<12}{host_ms:>14.2}{mask_ms:>14.2}{:>12.3}{drafts_per_step:>16.1}{tokens_per_step:>16.1}",
            device_s / seconds
        );
    }
    Ok(())
}
