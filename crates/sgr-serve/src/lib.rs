//! An OpenAI-compatible inference server whose outputs follow their JSON Schema.
//!
//! A request flows in one direction: wire type, validated request with a compiled grammar, engine, events, wire type.
//! The `api` module implements that path, and the other modules load what it needs.

mod api;
mod check;
mod cli;
mod eval;
mod files;
mod generation_config;
mod model;
mod playground;
mod server;
mod settings;
mod text;
mod validation;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

pub use cli::Args;
pub use model::ExecutorLoader;
use model::ServedModel;

/// Runs the subcommand, or else loads the model and serves it until the process ends.
pub fn run_server(args: &Args) -> anyhow::Result<()> {
    run_with_executor(args, sgr_model::load_model)
}

/// [`run_server`] with a custom executor, for benchmarks of everything but the model.
pub fn run_with_executor(args: &Args, load_executor: ExecutorLoader) -> anyhow::Result<()> {
    let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        // Field reports and large responses are built on these threads.
        .max_blocking_threads(2 * core_count + 2)
        .enable_all()
        .build()?;
    let result = match &args.command {
        None => runtime.block_on(load_and_serve(args, load_executor)),
        Some(cli::Command::Check(args)) => check::run_check(args),
        Some(cli::Command::Eval(args)) => runtime.block_on(eval::run_eval(args)),
    };
    // A hanging DNS lookup must not delay the error message.
    runtime.shutdown_background();
    result
}

async fn load_and_serve(args: &Args, load_executor: ExecutorLoader) -> anyhow::Result<()> {
    let format_listen_error = || format!("cannot listen on --host {} --port {}", args.host, args.port);
    // Binding first reports a port in use before a long download. Connections are not accepted until `listen`.
    let socket = server::bind_socket(&args.host, args.port).await.with_context(format_listen_error)?;
    let model = Arc::new(ServedModel::from_args(args, load_executor).await?);
    let (router, signals) =
        (api::build_router(model.clone(), args)?, server::ShutdownSignals::install_handlers()?);
    let listener = socket.listen(server::LISTEN_BACKLOG).with_context(format_listen_error)?;
    tracing::info!("serving {}, listening on http://{}", model.get_primary_name(), listener.local_addr()?);
    server::serve_connections(
        listener,
        router,
        &model.engine,
        signals,
        Duration::from_secs(args.shutdown_timeout.into()),
    )
    .await
}
