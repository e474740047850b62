//! A client for an OpenAI-compatible server.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use reqwest::RequestBuilder;
use serde_json::{Map, Value, json};

use super::EvalArgs;
use super::cases::Case;
use crate::settings::format_excerpt;

pub struct Client {
    http: reqwest::Client,
    base_url: String,
    api_key: Option<String>,
    /// Every request field except `messages`.
    fields: Map<String, Value>,
}

pub struct CaseResponse {
    pub choice: Value,
    pub usage: Value,
    pub seconds: f64,
}

impl Client {
    pub async fn from_args(args: &EvalArgs, schema: &Value) -> Result<Self> {
        let mut http = reqwest::Client::builder().timeout(Duration::from_secs(args.timeout));
        if matches!(args.url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            http = http.no_proxy();
        }
        let version = if args.url.path() == "/" { "/v1" } else { "" };
        let base_url = args.url.as_str().trim_end_matches('/').to_owned() + version;
        let mut client =
            Self { http: http.build()?, base_url, api_key: args.api_key.clone(), fields: Map::new() };
        let model = match &args.model {
            Some(model) => model.as_str().into(),
            None => client
                .fetch_first_model()
                .await
                .context("cannot get the model's name: check --url, or pass --model")?,
        };
        let format = json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}});
        let default_fields = [
            ("model", model),
            ("response_format", format),
            ("temperature", args.temperature.into()),
            ("max_tokens", args.max_tokens.into()),
        ];
        client.fields.extend(default_fields.map(|(name, value)| (name.to_owned(), value)));
        client.fields.extend(args.extra_body.clone().unwrap_or_default());
        Ok(client)
    }

    async fn fetch_first_model(&self) -> Result<Value> {
        let models = self.send_request(self.http.get(format!("{}/models", self.base_url))).await?;
        models.pointer("/data/0/id").cloned().context("the server lists no model")
    }

    pub async fn run_case(&self, case: &Case) -> Result<CaseResponse> {
        let (mut body, start_time) = (self.fields.clone(), Instant::now());
        body.insert("messages".into(), json!(case.messages));
        let response = self
            .send_request(self.http.post(format!("{}/chat/completions", self.base_url)).json(&body))
            .await?;
        let choice = response.pointer("/choices/0").cloned().context("the response has no choice")?;
        Ok(CaseResponse {
            choice,
            usage: response["usage"].clone(),
            seconds: start_time.elapsed().as_secs_f64(),
        })
    }

    async fn send_request(&self, request: RequestBuilder) -> Result<Value> {
        let response = self.api_key.iter().fold(request, RequestBuilder::bearer_auth).send().await?;
        let (status, text) = (response.status(), response.text().await?);
        let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
        let get_message =
            || body.pointer("/error/message").map_or_else(|| format_excerpt(&body), Value::to_string);
        ensure!(status.is_success() && body.is_object(), "the server returned {status}: {}", get_message());
        Ok(body)
    }
}
