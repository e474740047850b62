//! `sgr-serve eval`: runs labeled cases against any OpenAI-compatible server.

mod cases;
mod client;
mod summary;

use std::fs::File;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::Url;
use serde_json::{Map, Value};

use self::client::Client;
use self::summary::{Outcome, Record, Summary};
use crate::files::read_json;

#[derive(Debug, clap::Args)]
pub struct EvalArgs {
    /// One case per line: {"messages": [...], "expected": {"/json/pointer": VALUE}}
    #[arg(value_name = "CASES.jsonl")]
    cases: PathBuf,

    /// The JSON Schema of the output
    #[arg(long, value_name = "SCHEMA.json")]
    schema: PathBuf,

    /// The server's base URL
    #[arg(long, default_value = "http://127.0.0.1:8000/v1")]
    url: Url,

    /// [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,

    #[arg(long, value_name = "KEY", env = "VLLM_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// The number of concurrent requests
    #[arg(long, value_name = "COUNT", default_value = "8")]
    concurrency: NonZeroUsize,

    #[arg(long, value_name = "TOKENS", default_value_t = 1024)]
    max_tokens: u32,

    #[arg(long, default_value_t = 0.0)]
    temperature: f64,

    /// More fields for each request, such as {"structured_outputs": {"field_report": true}}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    extra_body: Option<Map<String, Value>>,

    /// The timeout for one request
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,

    /// A new file for the responses [default: replies-TIME.jsonl]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub async fn run_eval(args: &EvalArgs) -> Result<()> {
    let (cases, schema) = (cases::read_cases(&args.cases)?, read_json(&args.schema)?);
    let validator = jsonschema::options().should_validate_formats(true).build(&schema);
    let validator =
        validator.map_err(|error| anyhow!("{} is not a schema: {error}", args.schema.display()))?;
    let client = Client::from_args(args, &schema).await?;
    let make_default_path =
        || chrono::Local::now().format("replies-%Y%m%d-%H%M%S%.3f.jsonl").to_string().into();
    let path: PathBuf = args.output.clone().unwrap_or_else(make_default_path);
    let format_write_error = || format!("cannot write {}", path.display());
    let mut file = File::create_new(&path).with_context(format_write_error)?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} cases, {eta} left")?;
    let (progress_bar, start_time) = (ProgressBar::new(cases.len() as u64).with_style(style), Instant::now());
    progress_bar.tick();
    let evaluate_case = async |case| Record::new(case, client.run_case(case).await, &validator);
    let (mut record_stream, mut records) =
        (stream::iter(&cases).map(evaluate_case).buffer_unordered(args.concurrency.get()), Vec::new());
    while let Some(record) = record_stream.next().await {
        file.write_all((serde_json::to_string(&record)? + "\n").as_bytes())
            .with_context(format_write_error)?;
        records.push(record);
        progress_bar.inc(1);
    }
    progress_bar.finish_and_clear();

    let summary = Summary { records: &records, schema: &schema, seconds: start_time.elapsed().as_secs_f64() };
    writeln!(std::io::stdout(), "{summary}\nThe responses are in {}", path.display())?;
    let failed = Vec::from_iter(records.iter().filter(|record| record.outcome == Outcome::RequestError));
    let first = failed.iter().min_by_key(|record| record.line);
    let cause = first.map(|record| {
        format!("line {}: {:?}", record.line, record.error_message.as_deref().unwrap_or_default())
    });
    ensure!(
        failed.is_empty(),
        "{} of {} requests failed, such as {}",
        failed.len(),
        records.len(),
        cause.unwrap_or_default()
    );
    Ok(())
}
