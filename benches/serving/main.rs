//! Valid throughput and tokens per forward pass over HTTP, with each optimization and option on and off:
//! `cargo bench --bench serving`.
//!
//! Every run starts a new server, since a repeated request would hit the caches. With `--url`, the same workload
//! is sent to a running OpenAI-compatible server instead.

mod peer;
#[path = "../support/server.rs"]
mod server;
#[expect(dead_code, reason = "the other benchmarks use the rest")]
#[path = "../support/mod.rs"]
mod support;
mod workload;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use peer::PeerServer;
use reqwest::Url;
use serde_json::{Value, json};
use server::Server;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";
const SERVER_CONFIGURATIONS: [(&str, &[&str]); 3] = [
    ("defaults", &[]),
    ("no drafting", &["--no-drafting"]),
    ("no prefix cache", &["--no-enable-prefix-caching"]),
];

#[derive(Parser)]
struct Arguments {
    /// The model to load, or with `--url` its name in requests [default: SmolLM2-360M-Instruct, or the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// Benchmark the running OpenAI-compatible server at this base URL, such as http://127.0.0.1:8080/v1
    #[arg(long)]
    url: Option<Url>,
    /// JSON Lines of {"body": CHAT_REQUEST} [default: the built-in workload]
    #[arg(long)]
    workload: Option<PathBuf>,
    /// The numbers of concurrent clients, with one run for each
    #[arg(long, value_delimiter = ',', default_value = "1,8")]
    clients: Vec<usize>,
    /// Write the built-in workload to this file, and exit
    #[arg(long)]
    write: Option<PathBuf>,
    #[arg(long, hide = true)]
    bench: bool,
}

impl Server {
    fn read_counter(&self, name: &str) -> Result<f64> {
        let metrics = self.get_text("/metrics")?;
        let line = metrics
            .lines()
            .find(|line| line.starts_with(name))
            .with_context(|| format!("/metrics has no {name}"))?;
        Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
    }
}

/// Returns `usage.completion_tokens`, or `None` if `body` has a schema and the output is truncated or invalid.
fn count_valid_tokens(body: &Value, response: &Value) -> Option<u64> {
    let choice = &response["choices"][0];
    let is_valid = body.pointer("/response_format/json_schema/schema").is_none_or(|schema| {
        let value = serde_json::from_str(choice["message"]["content"].as_str().unwrap_or_default());
        choice["finish_reason"] == "stop" && value.is_ok_and(|value| jsonschema::is_valid(schema, &value))
    });
    response["usage"]["completion_tokens"].as_u64().filter(|_| is_valid)
}

/// Sends each of `bodies` once from `client_count` threads, and returns the columns from "clients" to "valid tokens/s".
fn replay_workload(
    bodies: &[Value],
    client_count: usize,
    post_chat_completion: impl Fn(&Value) -> Result<Value> + Sync,
) -> Result<String> {
    let pending_bodies = Mutex::new(bodies.iter());
    let run_client = || {
        let next_body = || pending_bodies.lock().expect("no client panics").next();
        std::iter::from_fn(next_body)
            .map(|body| Ok(count_valid_tokens(body, &post_chat_completion(body)?)))
            .collect::<Result<Vec<_>>>()
    };
    let start_time = Instant::now();
    let token_counts = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..client_count).map(|_| scope.spawn(run_client)));
        threads.into_iter().map(|thread| thread.join().expect("no client panics")).collect::<Result<Vec<_>>>()
    })?;
    let seconds = start_time.elapsed().as_secs_f64();
    let valid_token_counts: Vec<u64> = token_counts.into_iter().flatten().flatten().collect();
    Ok(format!(
        "{client_count:>8}{:>8}{:>16.1}",
        format!("{}/{}", valid_token_counts.len(), bodies.len()),
        valid_token_counts.iter().sum::<u64>() as f64 / seconds,
    ))
}

fn benchmark_new_server(
    name: &str,
    model: &str,
    flags: &[&str],
    bodies: &[Value],
    client_count: usize,
) -> Result<()> {
    let server = Server::spawn_process(model, flags)?;
    let columns = replay_workload(bodies, client_count, |body| {
        Ok(server.post_json("/v1/chat/completions", body.to_string())?.parse()?)
    })?;
    println!(
        "{name:<24}{columns}{:>16.2}{:>16.0}%",
        server.read_counter("vllm:generation_tokens_total")? / server.read_counter("sgr_passes_total")?,
        100.0 * server.read_counter("sgr_draft_tokens_accepted_total")?
            / server.read_counter("sgr_draft_tokens_total")?.max(1.0),
    );
    Ok(())
}

fn benchmark_peer(peer: &PeerServer, bodies: &[Value], client_counts: &[usize]) -> Result<()> {
    println!("model: {}\n{:<24}{:>8}{:>8}{:>16}", peer.model, "", "clients", "valid", "valid tokens/s");
    for (index, &client_count) in client_counts.iter().enumerate() {
        // The peer is not restarted between runs, so its caches may already hold these prompts.
        let name = if index == 0 { "peer" } else { "peer, warm caches" };
        let columns = replay_workload(bodies, client_count, |body| peer.post_chat_completion(body))?;
        println!("{name:<24}{columns}");
    }
    Ok(())
}

fn main() -> Result<()> {
    if let Some(result) = server::run_server_if_child(sgr_model::load_model) {
        return result;
    }
    let arguments = Arguments::parse();
    if let Some(path) = arguments.write {
        let lines = workload::build_schema_workload().into_iter().map(|row| format!("{row}\n"));
        return Ok(std::fs::write(support::resolve_workspace_path(&path), String::from_iter(lines))?);
    }
    let rows = match &arguments.workload {
        None => workload::build_schema_workload(),
        Some(path) => {
            let file = std::fs::File::open(support::resolve_workspace_path(path))
                .with_context(|| format!("cannot read {}", path.display()))?;
            BufReader::new(file)
                .lines()
                .map(|line| Ok(serde_json::from_str(&line?)?))
                .collect::<Result<_>>()?
        }
    };
    let bodies = Vec::from_iter(rows.into_iter().map(|row: Value| row["body"].clone()));
    if let Some(url) = &arguments.url {
        return benchmark_peer(&PeerServer::new(url, arguments.model)?, &bodies, &arguments.clients);
    }
    let model = arguments.model.as_deref().unwrap_or(DEFAULT_MODEL);
    println!(
        "{:<24}{:>8}{:>8}{:>16}{:>16}{:>17}",
        "", "clients", "valid", "valid tokens/s", "tokens/pass", "drafts accepted"
    );
    for client_count in arguments.clients {
        SERVER_CONFIGURATIONS
            .iter()
            .try_for_each(|(name, flags)| benchmark_new_server(name, model, flags, &bodies, client_count))?;
    }
    for (name, option) in
        [("field_report", json!(true)), ("on_length", json!("close")), ("schema_in_prompt", json!(true))]
    {
        let mut bodies = bodies.clone();
        bodies.iter_mut().for_each(|body| body["structured_outputs"][name] = option.clone());
        benchmark_new_server(name, model, &[], &bodies, 1)?;
    }
    SERVER_CONFIGURATIONS[..2].iter().try_for_each(|(name, flags)| {
        benchmark_new_server(&format!("prose, {name}"), model, flags, &workload::build_prose_requests(), 1)
    })
}
