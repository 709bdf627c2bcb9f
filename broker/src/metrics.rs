//! Counters for Prometheus. They name no task and no path.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels<const N: usize> = [(&'static str, String); N];

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    calls: Family::default(),
    call_seconds: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.000_25, 4.0, 9))),
    records: Family::default(),
    file_operations: Counter::default(),
});

pub struct Metrics {
    calls: Family<Labels<2>, Counter>,
    call_seconds: Family<Labels<1>, Histogram>,
    records: Family<[(&'static str, &'static str); 1], Counter>,
    pub file_operations: Counter,
}

impl Metrics {
    pub fn count_call(&self, method: &str, code: tonic::Code, time: Duration) {
        self.calls.get_or_create(&[("method", method.into()), ("code", format!("{code:?}"))]).inc();
        self.call_seconds.get_or_create(&[("method", method.into())]).observe(time.as_secs_f64());
    }

    pub fn count_record(&self, kind: &'static str) {
        self.records.get_or_create(&[("kind", kind)]).inc();
    }

    /// The counters, and these gauges: each a name, a description and its value now.
    pub fn text(&self, gauges: &[(&str, &str, u64)]) -> String {
        let mut registry = Registry::with_prefix("leasefs");
        registry.register("calls", "gRPC calls", self.calls.clone());
        registry.register("call_seconds", "How long gRPC calls took", self.call_seconds.clone());
        registry.register("audit_records", "Audit records written", self.records.clone());
        registry.register("file_operations", "Requests from mounts", self.file_operations.clone());
        for &(name, help, value) in gauges {
            let gauge: Gauge = Gauge::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String accepts every write");
        text
    }
}
