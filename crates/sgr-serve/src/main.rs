use std::io::IsTerminal;
use std::process::ExitCode;

use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    let args = sgr_serve::Args::from_command_line();
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new("warn,hf_hub=off,sgr_serve=info,sgr_engine=info,sgr_model=info"));
    // If stderr is not being read, log lines are dropped instead of blocking requests.
    let (log_writer, flush_guard) = tracing_appender::non_blocking::NonBlockingBuilder::default()
        .buffered_lines_limit(16_384)
        .finish(std::io::stderr());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(log_writer)
        .with_ansi(std::io::stderr().is_terminal())
        .init();

    let result = sgr_serve::run_server(&args);
    drop(flush_guard);
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
