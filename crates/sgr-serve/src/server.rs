//! Accepts connections until a signal or an engine failure ends the process.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sgr_engine::Engine;
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

pub const LISTEN_BACKLOG: u32 = 2048;
/// How long a connection may stay idle, take to send a request's headers, or leave its response unread. It exceeds
/// the idle timeouts of load balancers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long the server keeps responding with 503 after an engine failure, so that load balancers notice it.
const ENGINE_FAILURE_GRACE_PERIOD: Duration = Duration::from_secs(2);

pub async fn bind_socket(host: &str, port: u16) -> Result<TcpSocket> {
    let addresses = lookup_host((host, port)).await?;
    let address = addresses.min_by_key(|address| address.is_ipv6()).context("the host has no address")?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

/// SIGTERM and SIGINT.
pub struct ShutdownSignals([Signal; 2]);

impl ShutdownSignals {
    pub fn install_handlers() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn wait_for_signal(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

pub async fn serve_connections(
    mut listener: TcpListener,
    router: Router,
    engine: &Engine,
    mut signals: ShutdownSignals,
    shutdown_timeout: Duration,
) -> Result<()> {
    // The usual soft limit of 1,024 file descriptors is below the capacity of the request queue.
    let max_open_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: max_open_files, maximum: max_open_files });

    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    let connections = GracefulShutdown::new();
    let accept_loop = async {
        loop {
            // Unlike tokio's `accept`, this retries after errors such as file descriptor exhaustion.
            let (stream, _) = Listener::accept(&mut listener).await;
            if let Err(error) = set_socket_options(&stream) {
                tracing::debug!("cannot set a connection's options: {error}");
            }
            let connection =
                http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
            tokio::spawn(connections.watch(connection));
        }
    };
    let engine_failure = async {
        engine.wait_until_stopped().await;
        sleep(ENGINE_FAILURE_GRACE_PERIOD).await;
    };
    tokio::select! {
        never = accept_loop => never,
        () = engine_failure => bail!("the engine has stopped"),
        () = signals.wait_for_signal() => drop(listener),
    }

    tracing::info!("shutting down: open requests have {} s to finish", shutdown_timeout.as_secs());
    let is_drained = tokio::select! {
        drained = timeout(shutdown_timeout, connections.shutdown()) => drained.is_ok(),
        () = signals.wait_for_signal() => false,
    };
    if !is_drained {
        tracing::warn!("aborting the requests that are still open");
    }
    Ok(())
}

fn set_socket_options(stream: &TcpStream) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    rustix::net::sockopt::set_tcp_user_timeout(stream, IDLE_TIMEOUT.as_millis() as u32)?;
    // Each streamed token is a small write that must be sent immediately.
    stream.set_nodelay(true)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use clap::Parser;
    use serde_json::{Value, json};
    use sgr_engine::EngineOptions;
    use sgr_executor::{
        Executor, ExecutorLimits, InputTokens, RowError, SampledToken, SamplingMetadata, ScheduledSequence,
        StepError, StepOutput,
    };

    use super::*;
    use crate::model::ServedModel;

    const NAN_TOKEN_ID: u32 = 7;
    const FATAL_TOKEN_ID: u32 = 8;

    #[derive(Default)]
    struct FailingExecutor(Vec<Result<SampledToken, RowError>>);

    impl Executor for FailingExecutor {
        fn get_limits(&self) -> ExecutorLimits {
            ExecutorLimits {
                vocab_size: 100,
                page_size: 16,
                page_count: 4,
                max_sequence_len: 64,
                max_logit_rows: 8,
                is_asynchronous: false,
            }
        }

        fn execute_model(&mut self, batch: &[ScheduledSequence<'_>]) -> Result<(), StepError> {
            let is_fatal = batch
                .iter()
                .any(|sequence| matches!(sequence.input, InputTokens::Known([FATAL_TOKEN_ID, ..])));
            if is_fatal { Err(StepError("the device is gone".into())) } else { Ok(()) }
        }

        fn sample_tokens(&mut self, rows: &[SamplingMetadata<'_>]) -> Result<(), StepError> {
            let sample_row = |row: &SamplingMetadata| match row.context[0] {
                NAN_TOKEN_ID => Err(RowError::NotFinite),
                token => Ok(SampledToken { token_id: token, logprobs: None }),
            };
            self.0 = rows.iter().map(sample_row).collect();
            Ok(())
        }

        fn wait_for_output(&mut self) -> Result<StepOutput, StepError> {
            Ok(StepOutput { rows: std::mem::take(&mut self.0), device_time: Duration::from_secs(1) })
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn row_error_fails_one_request_and_engine_failure_stops_server() {
        let model_directory = concat!(env!("CARGO_MANIFEST_DIR"), "/models/Qwen2-tiny");
        let tokenizer = "--tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct";
        let args = crate::Args::parse_from(["sgr-serve", model_directory, tokenizer, "--load-format=dummy"]);
        let engine =
            Engine::spawn_thread(Box::new(FailingExecutor::default()), EngineOptions::new(vec![0])).unwrap();
        let model = Arc::new(ServedModel {
            engine,
            ..ServedModel::from_args(&args, sgr_model::load_model).await.unwrap()
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let router = crate::api::build_router(model.clone(), &args).unwrap();

        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let post_prompt = |token, stream| {
            http.post(format!("{url}/v1/completions"))
                .json(&json!({"prompt": [token], "stream": stream}))
                .send()
        };
        let client = async {
            let mut statuses = Vec::new();
            let stream = post_prompt(NAN_TOKEN_ID, true).await.unwrap().text().await.unwrap();
            let event: Value = stream.lines().next().unwrap()["data: ".len()..].parse().unwrap();
            assert_eq!(event["error"]["code"], 500);
            for token in [NAN_TOKEN_ID, 50, FATAL_TOKEN_ID, 50] {
                statuses.push(post_prompt(token, false).await.unwrap().status().as_u16());
                statuses.push(http.get(format!("{url}/health")).send().await.unwrap().status().as_u16());
            }
            statuses
        };
        let server = serve_connections(
            listener,
            router,
            &model.engine,
            ShutdownSignals::install_handlers().unwrap(),
            Duration::ZERO,
        );
        let (statuses, result) = tokio::join!(client, server);
        assert_eq!(statuses, [500, 200, 200, 200, 503, 503, 503, 503]);
        assert_eq!(result.unwrap_err().to_string(), "the engine has stopped");
    }
}
