//! Downloading a model, from a mock hub on loopback.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::startup::assert_exits;
use crate::support::{Server, build_serve_command};
use crate::tiny_model::TinyModel;

const TOKEN: &str = "hf_for_this_test";

#[derive(Default)]
struct Repository {
    directory: PathBuf,
    commit: AtomicUsize,
    should_hang: AtomicBool,
    /// Whether the tokenizer's download is interrupted halfway.
    should_truncate: AtomicBool,
    request_count: AtomicUsize,
    download_count: AtomicUsize,
}

async fn handle_resolve(
    State(repository): State<Arc<Repository>>,
    Path((revision, file)): Path<(String, String)>,
    method: Method,
    headers: HeaderMap,
) -> Response {
    repository.request_count.fetch_add(1, SeqCst);
    if repository.should_hang.load(SeqCst) {
        std::future::pending::<()>().await;
    }
    if headers.get("authorization").is_none_or(|value| *value != format!("Bearer {TOKEN}")) {
        return StatusCode::UNAUTHORIZED.into_response();
    }
    let commit = format!("{:040x}", repository.commit.load(SeqCst));
    let content = std::fs::read(repository.directory.join(&file))
        .ok()
        .filter(|_| revision == "main" || revision == commit);
    let Some(content) = content else { return StatusCode::NOT_FOUND.into_response() };
    repository.download_count.fetch_add(usize::from(method == Method::GET), SeqCst);
    let headers = [
        ("etag", format!("\"{commit}-{file}\"")),
        ("x-repo-commit", commit),
        ("content-length", content.len().to_string()),
    ];
    if repository.should_truncate.load(SeqCst) && file == "tokenizer.json" {
        let half =
            futures_util::stream::iter([Ok::<_, std::io::Error>(content[..content.len() / 2].to_vec())]);
        return (headers, axum::body::Body::from_stream(half)).into_response();
    }
    (headers, content).into_response()
}

struct MockHub {
    model: TinyModel,
    repository: Arc<Repository>,
    url: String,
    home: TempDir,
    _runtime: Runtime,
}

impl MockHub {
    fn start_mock() -> Self {
        let model = TinyModel::new();
        let repository = Arc::new(Repository { directory: model.path().into(), ..Repository::default() });
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let routes = axum::Router::new()
            .route("/acme/tiny/resolve/{revision}/{file}", axum::routing::get(handle_resolve));
        runtime.spawn(axum::serve(listener, routes.with_state(repository.clone())).into_future());
        Self { model, repository, url, home: TempDir::new().unwrap(), _runtime: runtime }
    }

    fn build_command(&self) -> Command {
        let mut command = build_serve_command("acme/tiny");
        command.args(["--load-format", "dummy"]).env("HF_HOME", self.home.path());
        command.envs([("HF_ENDPOINT", self.url.as_str()), ("HF_TOKEN", TOKEN), ("NO_PROXY", "127.0.0.1")]);
        for inherited in
            ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN"]
        {
            command.env_remove(inherited);
        }
        command
    }
}

fn get_max_model_len(command: &mut Command) -> Value {
    Server::from_command(command).unwrap().send_get("/v1/models").json::<Value>().unwrap()["data"][0]["max_model_len"]
        .take()
}

#[test]
fn files_are_cached_until_branch_moves() {
    let hub = MockHub::start_mock();
    assert!(
        Server::from_command(&mut hub.build_command())
            .unwrap()
            .startup_log
            .contains("downloading tokenizer.json")
    );
    assert!(hub.home.path().join("hub/models--acme--tiny/refs/main").exists());
    assert_eq!(get_max_model_len(&mut hub.build_command()), 1024);
    assert_eq!(hub.repository.download_count.load(SeqCst), 4);

    hub.model.set_json_fields("config.json", json!({"max_position_embeddings": 512}));
    hub.repository.commit.store(1, SeqCst);
    assert_eq!(get_max_model_len(&mut hub.build_command()), 512);
    assert_eq!(get_max_model_len(hub.build_command().env("HF_HUB_OFFLINE", "1")), 512);
}

#[test]
fn warm_cache_works_without_hub() {
    let hub = MockHub::start_mock();
    assert_exits(hub.build_command().env("HF_HUB_OFFLINE", "1"), "not in the cache");
    assert_eq!(get_max_model_len(&mut hub.build_command()), 1024);

    hub.repository.request_count.store(0, SeqCst);
    assert_eq!(get_max_model_len(hub.build_command().env("HF_HUB_OFFLINE", "1")), 1024);
    assert_eq!(hub.repository.request_count.load(SeqCst), 0);

    hub.repository.should_hang.store(true, SeqCst);
    assert!(
        Server::from_command(&mut hub.build_command()).unwrap().startup_log.contains("using the cached copy")
    );
}

#[test]
fn hub_rejection_error_names_likely_causes() {
    let hub = MockHub::start_mock();
    assert_exits(hub.build_command().env("HF_TOKEN", "hf_wrong"), "needs HF_TOKEN");
    assert_exits(hub.build_command().args(["--revision", "missing"]), "Check the id, the revision");
}

#[test]
fn interrupted_download_and_full_disk_are_reported_and_recoverable() {
    let hub = MockHub::start_mock();
    hub.repository.should_truncate.store(true, SeqCst);
    assert_exits(&mut hub.build_command(), "error: cannot fetch tokenizer.json of acme/tiny");
    hub.repository.should_truncate.store(false, SeqCst);

    // A limit on the size of files makes a write fail halfway, as a full disk does.
    let (base_command, mut size_limited_command) = (hub.build_command(), Command::new("sh"));
    size_limited_command
        .args(["-c", r#"trap "" XFSZ; ulimit -f 2; exec "$@""#, "sh"])
        .arg(base_command.get_program())
        .args(base_command.get_args());
    for (name, value) in base_command.get_envs() {
        match value {
            Some(value) => size_limited_command.env(name, value),
            None => size_limited_command.env_remove(name),
        };
    }
    assert_exits(&mut size_limited_command, "File too large");
    assert_eq!(get_max_model_len(&mut hub.build_command()), 1024);
}

#[test]
fn truncated_cached_weights_are_downloaded_again() {
    let hub = MockHub::start_mock();
    let get_startup_error =
        || Server::from_command(hub.build_command().args(["--load-format", "auto"])).unwrap_err();
    // This is a valid file with no tensors, so the next error is a missing tensor.
    hub.model.write_file("model.safetensors", "\u{2}\0\0\0\0\0\0\0{}");
    let expected_error = get_startup_error().lines().last().unwrap().to_owned();
    let cached_path =
        hub.home.path().join(format!("hub/models--acme--tiny/snapshots/{:040x}/model.safetensors", 0));
    std::fs::write(&cached_path, "\u{2}\0").unwrap();
    assert_exits(
        hub.build_command().args(["--load-format", "auto"]).env("HF_HUB_OFFLINE", "1"),
        "is truncated",
    );
    assert!(
        get_startup_error().trim_end().ends_with(&expected_error) && !expected_error.contains("truncated")
    );
}
