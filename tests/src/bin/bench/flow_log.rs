//! What the flow log costs new connections, and whether it keeps up with them.

use std::fs;
use std::time::Duration;

use byway_tests::lab::wait_until;

use crate::load::Measure;
use crate::paths::{Path, kubernetes_node, one_route};
use crate::table;
use crate::turns::{self, Pace};

const SUSTAINED: Duration = Duration::from_secs(5);

/// Not pinned, so the log has a core to run on, as it has on a node.
pub fn measure(pace: Pace) -> String {
    let [(on, file), (off, _)] = [true, false].map(|is_on| {
        let lab = kubernetes_node();
        let (pod, file) = (lab.pod(), lab.dir().join("flows.jsonl"));
        let path = Path::new("flow log", &lab, &pod, &lab.node);
        let flag = format!("--flow-log={}", file.display());
        let byway = lab.agent_with(&one_route(), &[&*flag][..usize::from(is_on)]);
        byway.wait_for_pod(&pod);
        (path.keeping((byway, pod, lab)), file)
    });
    let span = SUSTAINED.min(pace.span * u32::from(pace.rounds) * 2);
    let rate = Measure::Connections.rate(&on, turns::fresh_port(), span);
    let (mut lines, mut lost) = (0, 0);
    wait_until("the log has caught up", || {
        let text = fs::read_to_string(&file).expect("the log");
        let records = text
            .lines()
            .filter_map(|it| it.parse::<serde_json::Value>().ok());
        let losses = Vec::from_iter(records.filter_map(|it| it["count"].as_u64()));
        (lines, lost) = (
            text.lines().count() - losses.len(),
            losses.iter().sum::<u64>(),
        );
        (lines as u64 + lost) as f64 >= rate * span.as_secs_f64() * 0.999
    });
    let measures = &[Measure::Connections];
    let rows = turns::take(&[&on, &off], measures, pace);
    format!(
        "{}{}\nAt {rate:.0} connections a second for {span:?}: {lines} lines, and {lost} events lost.\n",
        table::head("With the flow log, against", measures),
        table::ratios("no log", &rows[0], &rows[1])
    )
}
