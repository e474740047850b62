//! The cost of constrained decoding: `cargo bench --bench overhead`. `masks` times the grammar in isolation.

#[expect(dead_code, reason = "only the tokenizer and the hub are needed here")]
mod support;
#[path = "support/tiny_model.rs"]
mod tiny_model;

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use sgr_engine::{Engine, EngineEvent, EngineOptions, Request, StopConditions};
use sgr_executor::{Executor, InputTokens, SamplingMetadata, SamplingParams, ScheduledSequence};
use sgr_grammar::{Grammar, JsonOptions, MaskCache, Matcher};
use sgr_model::{LoadOptions, ModelConfig, Weights};
use tiny_model::compute_median;

const SAMPLING_PARAMS: SamplingParams =
    SamplingParams { temperature: 0.7, top_k: 20, top_p: 0.8, ..SamplingParams::GREEDY };
const MAX_SEQUENCES: usize = 128;
const MAX_BATCH_TOKENS: usize = 512;
const OUTPUT_TOKEN_COUNT: usize = 48;
const ROUND_COUNT: usize = 3;

fn load_executor(config_path: &Path, weights: &Weights) -> Result<Box<dyn Executor>> {
    let options = LoadOptions::new(256, MAX_SEQUENCES, MAX_BATCH_TOKENS);
    Ok(sgr_model::load_model(&ModelConfig::from_file(config_path)?, weights, &options)?)
}

/// Samples one row of Qwen2.5's vocabulary size, from a model whose own time is negligible.
fn benchmark_masked_sampling() -> Result<()> {
    const VOCAB_SIZE: usize = 152_064;
    let mut executor =
        load_executor(&tiny_model::write_model_directory()?.join("config.json"), &Weights::Dummy)?;

    let mut rng = fastrand::Rng::with_seed(1);
    let mut make_random_mask = |allowed_fraction: f64| -> Vec<u32> {
        (0..VOCAB_SIZE / 32)
            .map(|_| (0..32).fold(0, |word, bit| word | u32::from(rng.f64() < allowed_fraction) << bit))
            .collect()
    };
    println!("{:<44}{:>12}", "masking and sampling one row", "median µs");
    for (name, mask) in [
        ("no mask", None),
        ("97% allowed, as in a string", Some(make_random_mask(0.97))),
        ("0.2% allowed, as between fields", Some(make_random_mask(0.002))),
    ] {
        let row = SamplingMetadata {
            params: SAMPLING_PARAMS,
            context: &[1],
            mask: mask.as_deref(),
            ..SamplingMetadata::GREEDY
        };
        let mut times = Vec::new();
        for _ in 0..501 {
            executor.execute_model(&[ScheduledSequence {
                input: InputTokens::Known(&[1]),
                start_position: 0,
                pages: &[0],
                logit_row_count: 1,
            }])?;
            let start_time = Instant::now();
            executor.sample_and_wait(&[row])?.rows.remove(0)?;
            times.push(start_time.elapsed().as_secs_f64() * 1e6);
        }
        println!("{name:<44}{:>12.0}", compute_median(times));
    }
    Ok(())
}

async fn measure_throughput(engine: &Engine, request: &Request, client_count: usize) -> Result<f64> {
    let start_time = Instant::now();
    let submit_with_seed = |seed| {
        engine.submit_request(Request {
            sampling_params: SamplingParams { seed, ..SAMPLING_PARAMS },
            ..request.clone()
        })
    };
    let mut token_count = 0;
    for mut output_stream in (0..client_count as u64).map(submit_with_seed).collect::<Result<Vec<_>, _>>()? {
        while let event @ (EngineEvent::Started { .. } | EngineEvent::Token(_)) =
            output_stream.next_event().await?
        {
            token_count += usize::from(matches!(event, EngineEvent::Token(_)));
        }
    }
    ensure!(
        token_count == client_count * OUTPUT_TOKEN_COUNT,
        "expected {OUTPUT_TOKEN_COUNT} tokens in each of {client_count} outputs, but got {token_count} in total"
    );
    Ok(token_count as f64 / start_time.elapsed().as_secs_f64())
}

fn benchmark_generation() -> Result<()> {
    let tokenizer = tokenizers::from_file(support::download_default_model_file("tokenizer.json")?)
        .map_err(|error| anyhow!(error))?;
    let cache =
        Arc::new(MaskCache::new(Arc::new(support::build_vocabulary(&tokenizer)?), support::MASK_CACHE_BYTES));
    let weights = Weights::Safetensors(vec![support::download_default_model_file("model.safetensors")?]);
    let options = EngineOptions {
        max_sequences: NonZeroUsize::try_from(MAX_SEQUENCES)?,
        max_batch_tokens: NonZeroUsize::try_from(MAX_BATCH_TOKENS)?,
        enable_drafting: false,
        ..EngineOptions::new(cache.vocabulary().eos_token_ids().to_vec())
    };
    let engine = Engine::spawn_thread(
        load_executor(&support::download_default_model_file("config.json")?, &weights)?,
        options,
    )?;

    // Too many items to finish, so that every output has the same length.
    let review_schema = json!({"properties": {"summary": {"type": "string", "maxLength": 60}, "score": {"type": "integer"}}, "required": ["summary", "score"], "type": "object"});
    let grammar = Grammar::json_schema(
        &json!({"type": "array", "items": review_schema, "minItems": 100}),
        &JsonOptions::default(),
    )?;
    let prompt = support::encode_text(&tokenizer, "Reviews of a kettle that is loud but quick, as JSON:\n")?;
    let stop = StopConditions { ignore_eos: true, ..StopConditions::default() };
    let unconstrained_request =
        Request { stop_conditions: stop, ..Request::new_greedy(prompt, OUTPUT_TOKEN_COUNT) };
    let constrained_request =
        Request { constraint: Some(Matcher::new(&grammar, &cache)), ..unconstrained_request.clone() };

    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    println!("\n{:<32}{:>12}{:>12}{:>8}", "SmolLM2-135M, tokens/s", "no schema", "schema", "ratio");
    for client_count in [1, 16, MAX_SEQUENCES] {
        let (mut unconstrained_rates, mut constrained_rates) = (Vec::new(), Vec::new());
        for _ in 0..ROUND_COUNT {
            unconstrained_rates.push(runtime.block_on(measure_throughput(
                &engine,
                &unconstrained_request,
                client_count,
            ))?);
            constrained_rates.push(runtime.block_on(measure_throughput(
                &engine,
                &constrained_request,
                client_count,
            ))?);
        }
        let (unconstrained_rate, constrained_rate) =
            (compute_median(unconstrained_rates), compute_median(constrained_rates));
        println!(
            "{:<32}{unconstrained_rate:>12.1}{constrained_rate:>12.1}{:>8.2}",
            format!("{client_count} concurrent"),
            constrained_rate / unconstrained_rate
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    benchmark_masked_sampling()?;
    benchmark_generation()
}
