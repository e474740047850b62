//! Metrics of finished requests. The engine cannot record them, because stop strings are matched in the server.

use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use sgr_engine::LatencyHistogram;

use super::output::FinishReason;

#[derive(Default)]
pub struct RequestMetrics {
    finished_count: Family<[(&'static str, &'static str); 1], Counter>,
    e2e_latency: LatencyHistogram,
}

impl RequestMetrics {
    pub fn register_as_vllm(&self, registry: &mut Registry) {
        for finish_reason in [FinishReason::Stop, FinishReason::Length] {
            self.get_counter(finish_reason);
        }
        registry.register("vllm:request_success", "Finished requests", self.finished_count.clone());
        registry.register(
            "vllm:e2e_request_latency_seconds",
            "Time from a request's arrival to the end of its output",
            self.e2e_latency.0.clone(),
        );
    }

    pub fn record_finished_request(&self, finish_reason: FinishReason, arrival_time: Instant) {
        self.get_counter(finish_reason).inc();
        self.e2e_latency.0.observe(arrival_time.elapsed().as_secs_f64());
    }

    fn get_counter(&self, finish_reason: FinishReason) -> Counter {
        let reason =
            if finish_reason == FinishReason::Length { FinishReason::Length } else { FinishReason::Stop };
        self.finished_count.get_or_create(&[("finished_reason", reason.as_str())]).clone()
    }
}
