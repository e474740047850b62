//! A client for a running OpenAI-compatible server, such as llama.cpp's or vLLM.

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

pub struct PeerServer {
    pub model: String,
    base_url: String,
    http_client: Client,
}

impl PeerServer {
    /// If `model` is `None`, requests name the first model that the server lists.
    pub fn new(base_url: &Url, model: Option<String>) -> Result<Self> {
        let http_client = Client::builder().no_proxy().timeout(None).build()?;
        let base_url = base_url.as_str().trim_end_matches('/').to_owned();
        let model = match model {
            Some(model) => model,
            None => {
                let models = send_request(http_client.get(format!("{base_url}/models")))?;
                let id = models["data"][0]["id"].as_str();
                id.with_context(|| format!("{base_url}/models lists no model: pass --model"))?.to_owned()
            }
        };
        Ok(Self { model, base_url, http_client })
    }

    pub fn post_chat_completion(&self, body: &Value) -> Result<Value> {
        let mut body = body.clone();
        body["model"] = self.model.as_str().into();
        send_request(self.http_client.post(format!("{}/chat/completions", self.base_url)).json(&body))
    }
}

fn send_request(request: RequestBuilder) -> Result<Value> {
    let response = request.send()?;
    let (url, status) = (response.url().clone(), response.status());
    ensure!(status.is_success(), "{url} returned {status}: {}", response.text()?);
    response.json().with_context(|| format!("{url} did not return JSON"))
}
