//! Times forward passes with dummy weights, sampling included.
//!
//! Usage: `cargo bench --bench pass [-- CONFIG_JSON]`. The default shape is SmolLM2-360M's.

use std::error::Error;
use std::path::PathBuf;

use sgr_model::timing::{Pass, PassTime};
use sgr_model::{DtypeChoice, LoadOptions, ModelConfig, Weights};

const DECODE_PASS: Pass = Pass {
    sequence_count: 1,
    context_len: 600,
    shares_context: false,
    new_token_count: 1,
    logit_row_count: 1,
    repeat_count: 31,
};
const PASSES: [(&str, Pass); 4] = [
    ("prefill of 600 tokens", Pass { context_len: 0, new_token_count: 600, repeat_count: 7, ..DECODE_PASS }),
    ("1 row at position 600", DECODE_PASS),
    ("8 rows of one sequence", Pass { new_token_count: 8, logit_row_count: 8, ..DECODE_PASS }),
    ("1 row of 8 sequences", Pass { sequence_count: 8, ..DECODE_PASS }),
];

fn main() -> Result<(), Box<dyn Error>> {
    let get_default_path =
        || concat!(env!("CARGO_MANIFEST_DIR"), "/../../models/SmolLM2-360M-Instruct/config.json").into();
    let path = std::env::args()
        .skip(1)
        .find(|argument| argument.ends_with(".json"))
        .map_or_else(get_default_path, PathBuf::from);
    let config = ModelConfig::from_file(&path)?;
    let options = LoadOptions {
        dtype: DtypeChoice::Bfloat16,
        ..Pass::build_load_options(&PASSES.map(|(_, pass)| pass))
    };
    let mut executor = sgr_model::load_model(&config, &Weights::Dummy, &options)?;
    println!("{:<24}{:>12}{:>12}{:>12}{:>16}", "pass", "median ms", "best ms", "tokens/s", "weights GB/s");
    for (name, pass) in PASSES {
        pass.fill_contexts(&mut *executor)?;
        let PassTime { median_s, best_s, failed_row_count, .. } = pass.time_repeats(&mut *executor)?;
        if failed_row_count > 0 {
            return Err(format!("{name}: {failed_row_count} rows had logits that are not finite").into());
        }
        let tokens_per_second = (pass.sequence_count * pass.new_token_count) as f64 / median_s;
        let bandwidth = 2e-9 * config.count_parameters() as f64 / median_s;
        println!(
            "{name:<24}{:>12.1}{:>12.1}{tokens_per_second:>12.1}{bandwidth:>16.1}",
            1e3 * median_s,
            1e3 * best_s
        );
    }
    Ok(())
}
