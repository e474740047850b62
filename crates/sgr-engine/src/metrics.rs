//! What the engine counts. None of it holds a prompt or an output.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

/// Clones share their counts.
#[derive(Clone, Default)]
pub struct Metrics {
    pub running: Gauge,
    pub waiting: Gauge,
    pub kv_usage: Gauge<f64, AtomicU64>,
    pub passes: Counter,
    pub prompt_tokens: Counter,
    pub generated_tokens: Counter,
    pub drafted_tokens: Counter,
    pub accepted_tokens: Counter,
    pub cached_tokens: Counter,
    pub preemptions: Counter,
    pub masks: Counter,
    pub mask_seconds: Counter<f64, AtomicU64>,
    pub device_seconds: Counter<f64, AtomicU64>,
    pub host_seconds: Counter<f64, AtomicU64>,
    pub first_token_seconds: LatencyHistogram,
    pub token_gap_seconds: LatencyHistogram,
}

/// A histogram from a millisecond to over an hour.
#[derive(Clone)]
pub struct LatencyHistogram(pub Histogram);

impl Default for LatencyHistogram {
    fn default() -> Self {
        let decades = [1, 10, 100, 1_000, 10_000, 100_000, 1_000_000].map(f64::from);
        Self(Histogram::new(
            decades.into_iter().flat_map(|decade| [1.0, 2.5, 5.0].map(|step| step * decade / 1e3)),
        ))
    }
}

impl Metrics {
    /// Those that vLLM has too, under its names.
    pub fn register_as_vllm(&self, registry: &mut Registry) {
        registry.register("vllm:num_requests_running", "Sequences in the batch", self.running.clone());
        registry.register("vllm:num_requests_waiting", "Sequences in the queue", self.waiting.clone());
        registry.register(
            "vllm:kv_cache_usage_perc",
            "The share of KV pages in use, from 0 to 1",
            self.kv_usage.clone(),
        );
        for (name, help, counter) in [
            ("vllm:prompt_tokens", "Tokens in prompts that have started", &self.prompt_tokens),
            ("vllm:generation_tokens", "Tokens in outputs", &self.generated_tokens),
            (
                "vllm:prefix_cache_queries",
                "Tokens that were looked for in the prefix cache",
                &self.prompt_tokens,
            ),
            ("vllm:prefix_cache_hits", "Tokens that came from the prefix cache", &self.cached_tokens),
            (
                "vllm:num_preemptions",
                "Sequences that were preempted because the KV cache was full",
                &self.preemptions,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, histogram) in [
            (
                "vllm:time_to_first_token_seconds",
                "From a request's arrival to its first token",
                &self.first_token_seconds,
            ),
            (
                "vllm:inter_token_latency_seconds",
                "Between the steps that add to an output",
                &self.token_gap_seconds,
            ),
        ] {
            registry.register(name, help, histogram.0.clone());
        }
    }

    pub fn register_own(&self, registry: &mut Registry) {
        for (name, help, counter) in [
            ("sgr_passes", "Forward passes", &self.passes),
            ("sgr_draft_tokens", "Tokens that were drafted", &self.drafted_tokens),
            ("sgr_draft_tokens_accepted", "Drafted tokens that were accepted", &self.accepted_tokens),
            ("sgr_masks", "Token masks that were filled", &self.masks),
        ] {
            registry.register(name, help, counter.clone());
        }
        for (name, help, counter) in [
            ("sgr_mask_seconds", "Time that steps spent on token masks", &self.mask_seconds),
            ("sgr_device_seconds", "Time that the device spent on steps", &self.device_seconds),
            (
                "sgr_host_seconds",
                "Time that the engine's thread spent on steps, without the device's",
                &self.host_seconds,
            ),
        ] {
            registry.register(name, help, counter.clone());
        }
    }
}
