//! Real tailscaled on both ends. A tailnet is slow to start, so each test is a long story.

mod chart;
mod host;
mod node;
mod scene;
mod values;
