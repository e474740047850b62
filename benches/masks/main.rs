//! Compile time and time per mask, compared with llguidance: `cargo bench --bench masks`.
//!
//! Each engine compiles each schema once, on one thread, and consumes the same tokens of its valid texts.

mod engines;
mod report;
#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use clap::Parser;
use engines::{GrammarEngine, LlguidanceEngine, SgrEngine};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;
use sgr_grammar::MaskCache;
use support::InputArguments;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    inputs: InputArguments,
    /// Write the statistics to this JSON file
    #[arg(long)]
    json: Option<PathBuf>,
    /// List this many of sgr-grammar's slowest schemas
    #[arg(long, default_value_t = 0)]
    slowest: usize,
    /// Skip llguidance, for profiling
    #[arg(long)]
    alone: bool,
}

struct TokenizedCase {
    name: String,
    schema: String,
    valid: Vec<Vec<u32>>,
    invalid: Vec<Vec<u32>>,
}

/// An engine's timings for a schema that it passed, in microseconds.
#[derive(Default)]
pub struct SchemaTiming {
    first_mask: f64,
    first_output: Option<f64>,
    masks: Vec<f32>,
    slowest_mask_cpu: f64,
}

fn get_elapsed_micros(start_time: Instant) -> f64 {
    start_time.elapsed().as_secs_f64() * 1e6
}

fn get_thread_cpu_micros() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3
}

/// Returns `None` if the engine fails the case.
fn time_case<E: GrammarEngine>(engine: &E, case: &TokenizedCase, mask: &mut [u32]) -> Option<SchemaTiming> {
    let start_time = Instant::now();
    let initial_matcher = engine.compile_schema(&case.schema)?;
    let compile_micros = get_elapsed_micros(start_time);
    let mut timing = SchemaTiming::default();
    for token_ids in &case.valid {
        let mut matcher = E::clone_matcher(&initial_matcher);
        let mut cpu_before = get_thread_cpu_micros();
        for &token in token_ids {
            let start_time = Instant::now();
            let is_token_accepted = E::fill_mask(&mut matcher, mask)
                && sgr_grammar::TokenBitmask(&*mask).contains(token)
                && E::accept_token(&mut matcher, token);
            timing.masks.push(get_elapsed_micros(start_time) as f32);
            let cpu_now = get_thread_cpu_micros();
            timing.slowest_mask_cpu =
                timing.slowest_mask_cpu.max(cpu_now - std::mem::replace(&mut cpu_before, cpu_now));
            is_token_accepted.then_some(())?;
        }
        E::is_accepting(&mut matcher).then_some(())?;
        timing
            .first_output
            .get_or_insert_with(|| compile_micros + timing.masks.iter().copied().map(f64::from).sum::<f64>());
    }
    timing.first_mask = compile_micros
        + timing.masks.first().copied().map(f64::from).or_else(|| {
            let (mut matcher, start_time) = (E::clone_matcher(&initial_matcher), Instant::now());
            E::fill_mask(&mut matcher, mask).then(|| get_elapsed_micros(start_time))
        })?;
    let is_accepted = |token_ids: &Vec<u32>| {
        let mut matcher = E::clone_matcher(&initial_matcher);
        token_ids.iter().all(|&token| E::accept_token(&mut matcher, token)) && E::is_accepting(&mut matcher)
    };
    (!case.invalid.iter().any(is_accepted)).then_some(timing)
}

/// Reads `field` from `/proc/self/status`, in megabytes.
fn read_memory_mb(field: &str) -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes: f64 =
        status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()?;
    Some((kilobytes / 1024.0).round())
}

fn print_slowest_schemas(cases: &[TokenizedCase], timings: &[Option<SchemaTiming>], count: usize) {
    type Metric = fn(&SchemaTiming) -> f64;
    let metrics: [(&str, Metric); 3] = [
        ("first mask", |timing| timing.first_mask),
        ("all masks", |timing| timing.masks.iter().sum::<f32>().into()),
        ("slowest mask", |timing| timing.slowest_mask_cpu),
    ];
    for (label, get_metric) in metrics {
        let mut passed: Vec<_> =
            cases.iter().zip(timings).filter_map(|(case, timing)| Some((case, timing.as_ref()?))).collect();
        passed.sort_by(|a, b| get_metric(b.1).total_cmp(&get_metric(a.1)));
        for (case, timing) in passed.into_iter().take(count) {
            println!(
                "{label}: {:>9.0} µs  {:>6} masks  {}",
                get_metric(timing),
                timing.masks.len(),
                case.name
            );
        }
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let tokenizer = arguments.inputs.load_tokenizer()?;
    let (start_time, memory_before) = (Instant::now(), read_memory_mb("VmRSS:"));
    let vocabulary = Arc::new(support::build_vocabulary(&tokenizer)?);
    let sgr = SgrEngine(Arc::new(MaskCache::new(vocabulary.clone(), support::MASK_CACHE_BYTES)));
    let (setup_time, setup_memory) =
        (start_time.elapsed(), read_memory_mb("VmRSS:").zip(memory_before).map(|(now, before)| now - before));

    let encode_texts = |texts: &[String]| {
        texts.iter().map(|text| support::encode_text(&tokenizer, text)).collect::<Result<_>>()
    };
    let tokenize_case = |case: support::TestCase| {
        Ok(TokenizedCase {
            schema: case.schema.to_string(),
            valid: encode_texts(&case.valid)?,
            invalid: encode_texts(&case.invalid)?,
            name: case.name,
        })
    };
    let cases: Vec<TokenizedCase> =
        arguments.inputs.load_cases()?.map(|case| tokenize_case(case?)).collect::<Result<_>>()?;

    let mut mask = vec![0; vocabulary.mask_words()];
    let sgr_timings: Vec<_> = cases.iter().map(|case| time_case(&sgr, case, &mut mask)).collect();
    let peak_memory = read_memory_mb("VmHWM:");
    let llguidance = LlguidanceEngine::new(&vocabulary)?;
    let llguidance_timings: Vec<_> = cases
        .iter()
        .map(|case| if arguments.alone { None } else { time_case(&llguidance, case, &mut mask) })
        .collect();

    let list_passed_pairs = || {
        sgr_timings
            .iter()
            .zip(&llguidance_timings)
            .filter_map(|(timing, peer_timing)| Some((timing.as_ref()?, peer_timing.as_ref())))
    };
    let (sgr_common, llguidance_common): (Vec<_>, Vec<_>) =
        list_passed_pairs().filter_map(|(timing, peer_timing)| Some((timing, peer_timing?))).unzip();
    let sgr_only: Vec<_> = list_passed_pairs()
        .filter(|(_, peer_timing)| peer_timing.is_none())
        .map(|(timing, _)| timing)
        .collect();
    let report = json!({
        "sgr": report::compute_statistics(&sgr_common),
        "llguidance": report::compute_statistics(&llguidance_common),
        "sgr_only": report::compute_statistics(&sgr_only),
        "process": {
            "tokenizer_setup_ms": setup_time.as_millis(),
            "tokenizer_setup_mb": setup_memory,
            "mask_cache_mb": sgr.0.get_memory_usage() >> 20,
            "peak_mb_before_llguidance": peak_memory,
            "peak_mb": read_memory_mb("VmHWM:"),
        },
    });
    print_slowest_schemas(&cases, &sgr_timings, arguments.slowest);
    report::print_report(&report);
    if let Some(path) = arguments.json {
        std::fs::write(support::resolve_workspace_path(&path), report.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
