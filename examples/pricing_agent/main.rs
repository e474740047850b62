//! A retention-discount agent: the model reasons along a schema, and deterministic code decides.
//!
//! ```text
//! cargo run --release --example pricing_agent -- "I want a discount or I'm leaving!" user_102
//! ```

mod agent;
mod audit;
mod client;
mod customers;
mod evaluation;
mod number;
mod policy;
mod prompts;
mod schemas;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use clap::Parser;
use reqwest::Url;

use crate::audit::AuditLog;

/// Responds to a customer's message, and computes the discount that the pricing policy allows.
#[derive(Parser)]
#[command(name = "pricing_agent")]
struct Args {
    /// The customer's message
    #[arg(required_unless_present = "evaluate", requires = "user_id")]
    message: Option<String>,
    /// The caller's id: one of the synthetic customers, user_101 to user_105
    user_id: Option<String>,
    /// Run the labelled messages in messages.jsonl instead, and count each kind of failure
    #[arg(long, conflicts_with = "message")]
    evaluate: bool,
    /// The server's OpenAI-compatible base URL
    #[arg(long, env = "SGR_SERVE_URL", default_value = "http://127.0.0.1:8000/v1")]
    url: Url,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match args.message.zip(args.user_id) {
        Some((message, user_id)) => {
            let mut audit = AuditLog::default();
            let outcome = agent::handle_message(&args.url, &user_id, &message, &mut audit);
            print!("{audit}");
            outcome.map(drop)
        }
        None => {
            evaluation::evaluate_cases(&args.url, evaluation::load_cases()).map(|counts| print!("{counts}"))
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {:#}", anyhow::Error::new(error));
            ExitCode::FAILURE
        }
    }
}
