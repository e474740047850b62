//! Runs the real server in a child process, by re-executing the benchmark's binary.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use reqwest::blocking::{Client, Response};

const SERVER_MODE_VARIABLE: &str = "SGR_BENCH_AS_SERVER";

/// Call this first in `main`. In the child process it runs the server and returns its result, and otherwise `None`.
pub fn run_server_if_child(load_executor: sgr_serve::ExecutorLoader) -> Option<Result<()>> {
    std::env::var_os(SERVER_MODE_VARIABLE)
        .map(|_| sgr_serve::run_with_executor(&sgr_serve::Args::from_command_line(), load_executor))
}

pub struct Server {
    pub process: Child,
    base_url: String,
    http_client: Client,
}

impl Server {
    pub fn spawn_process(model: &str, flags: &[&str]) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut command = Command::new(std::env::current_exe()?);
        let process = command
            .env(SERVER_MODE_VARIABLE, "1")
            .args([model, "--port", &port])
            .args(flags)
            .stdin(Stdio::null())
            .spawn()?;
        let http_client = Client::builder().no_proxy().timeout(None).build()?;
        let mut server = Self { process, base_url: format!("http://127.0.0.1:{port}"), http_client };
        while server.get_text("/health").is_err() {
            if let Some(status) = server.process.try_wait()? {
                bail!("the server did not start: {status}");
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }

    pub fn get_text(&self, path: &str) -> Result<String> {
        Ok(self.http_client.get(format!("{}{path}", self.base_url)).send()?.error_for_status()?.text()?)
    }

    pub fn send_post(&self, path: &str, body: String) -> Result<Response> {
        Ok(self.http_client.post(format!("{}{path}", self.base_url)).body(body).send()?)
    }

    pub fn post_json(&self, path: &str, body: String) -> Result<String> {
        let response = self.send_post(path, body)?;
        ensure!(response.status().is_success(), "{path}: {}", response.text()?);
        Ok(response.text()?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
