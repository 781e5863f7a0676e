//! One scrape's numbers. This is the only file that uses prometheus-client.

use std::fmt;

use anyhow::Result;
use byway_api::text::plain;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text::encode},
    metrics::MetricType,
    registry::Registry,
};

#[derive(Debug, Default)]
pub struct Sheet(Vec<Metric>);

#[derive(Debug)]
pub struct Metric {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Vec<(&'static str, String)>, u64)>,
}

impl Sheet {
    /// `name` has neither the `byway_` nor the `_total`.
    pub fn counter(&mut self, name: &'static str, help: &'static str) -> &mut Metric {
        self.metric(name, help, MetricType::Counter)
    }

    pub fn gauge(&mut self, name: &'static str, help: &'static str) -> &mut Metric {
        self.metric(name, help, MetricType::Gauge)
    }

    /// The same name gives the same metric, so it can be named where its samples are made.
    fn metric(&mut self, name: &'static str, help: &'static str, kind: MetricType) -> &mut Metric {
        let known = self.0.iter().position(|metric| metric.name == name);
        let position = known.unwrap_or_else(|| {
            self.0.push(Metric {
                name,
                help,
                kind,
                samples: Vec::new(),
            });
            self.0.len() - 1
        });
        &mut self.0[position]
    }

    pub fn into_text(self) -> Result<String> {
        let (mut registry, mut text) = (Registry::with_prefix("byway"), String::new());
        registry.register_collector(Box::new(self));
        encode(&mut text, &registry)?;
        Ok(text)
    }
}

impl Metric {
    /// Each label's values must come from a fixed list or from the configuration, never from traffic.
    pub fn set(&mut self, labels: &[(&'static str, &str)], value: impl Into<u64>) -> &mut Self {
        // Doubled first, or an escaped character could equal another name, and repeat its series.
        let escaped = |text: &str| plain(&text.replace('\\', "\\\\"));
        let labels = labels.iter().map(|(key, text)| (*key, escaped(text)));
        self.samples.push((labels.collect(), value.into()));
        self
    }
}

impl Collector for Sheet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for metric in &self.0 {
            let mut family =
                encoder.encode_descriptor(metric.name, metric.help, None, metric.kind)?;
            for (labels, value) in &metric.samples {
                if labels.is_empty() {
                    encode_sample(&mut family, metric.kind, *value)?;
                } else {
                    encode_sample(&mut family.encode_family(labels)?, metric.kind, *value)?;
                }
            }
        }
        Ok(())
    }
}

fn encode_sample(encoder: &mut MetricEncoder, kind: MetricType, value: u64) -> fmt::Result {
    match kind {
        MetricType::Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
        _ => encoder.encode_gauge(&value),
    }
}
