//! Starts the real binary for a test. Any test target can use it, with `#[path]`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, mpsc};

/// The smallest real chat model, which the server fetches from the hub.
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The command that serves `model` on a free port.
pub fn build_serve_command(model: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sgr-serve"));
    command.arg(model).args(["--port", "0"]).env_remove("RUST_LOG").env_remove("VLLM_API_KEY");
    command
}

/// A running server, which is killed when this is dropped.
#[derive(Debug)]
pub struct Server {
    pub child: Child,
    /// Receives the lines that it logs after startup.
    pub log_receiver: Mutex<mpsc::Receiver<String>>,
    /// Such as `http://127.0.0.1:4321`.
    pub url: String,
    /// The lines that it logged during startup.
    pub startup_log: String,
}

impl Server {
    /// Waits until the server is listening. If it exits instead, the error is its log.
    pub fn from_command(command: &mut Command) -> Result<Self, String> {
        let mut child = command.stderr(Stdio::piped()).spawn().expect("the binary is built");
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let (log_sender, log_receiver) = mpsc::channel();
        let mut server =
            Self { child, log_receiver: log_receiver.into(), url: String::new(), startup_log: String::new() };
        while let Some(line) = lines.next() {
            server.startup_log += &format!("{line}\n");
            if let Some((_, url)) = line.split_once("listening on ") {
                server.url = url.to_owned();
                // A full pipe would block the server.
                std::thread::spawn(move || {
                    for line in lines {
                        if !line.contains(" INFO ") {
                            eprintln!("{line}");
                        }
                        let _ = log_sender.send(line);
                    }
                });
                return Ok(server);
            }
        }
        assert!(!server.child.wait().unwrap().success(), "it exited with success: {}", server.startup_log);
        Err(server.startup_log.clone())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
