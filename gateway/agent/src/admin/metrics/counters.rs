//! Routes' counters as Prometheus needs them: never lower than before, and not too many.

use std::{array, collections::BTreeMap};

use byway_api::views::Volume;

use crate::views::flows::RouteStats;

/// Routes beyond these share one series. Each has seven.
const MAX_ROUTES: usize = 1000;
/// No route's id is this, since each has a slash.
const OTHER_ROUTES: &str = "other";

/// Flows, refusals, then packets and bytes out, then packets and bytes in.
pub type Counts = [u64; 6];

#[derive(Default)]
pub struct Counters {
    series: BTreeMap<String, Series>,
    others: Option<Counts>,
}

#[derive(Default)]
struct Series {
    /// The kernel's own counters, which fall only if the route was removed and made again.
    exact: Counts,
    /// With the open flows, whose sum dips if one ends while they are read.
    highest: Counts,
    /// `None`: it counts among the others.
    total: Option<Counts>,
}

pub struct Line<'a> {
    pub route: &'a str,
    pub counts: Counts,
    pub open: u64,
}

impl Counters {
    pub fn update<'a>(&mut self, routes: &BTreeMap<&'a str, &RouteStats>) -> Vec<Line<'a>> {
        self.series.retain(|id, _| routes.contains_key(&**id));
        let mut own_series = self.series.values().flat_map(|it| it.total).count();
        let (mut lines, mut others_open) = (Vec::new(), 0);
        for (&route, stats) in routes {
            let series = self.series.entry(route.to_owned()).or_default();
            if series.total.is_none() && own_series < MAX_ROUTES {
                series.total = Some(series.highest);
                own_series += 1;
            }
            let growth = series.growth(stats);
            let total = match &mut series.total {
                Some(total) => total,
                None => self.others.get_or_insert_default(),
            };
            *total = array::from_fn(|at| total[at] + growth[at]);
            match series.total {
                Some(counts) => lines.push(Line {
                    route,
                    counts,
                    open: stats.open,
                }),
                None => others_open += stats.open,
            }
        }
        lines.extend(self.others.map(|counts| Line {
            route: OTHER_ROUTES,
            counts,
            open: others_open,
        }));
        lines
    }
}

impl Series {
    fn growth(&mut self, stats: &RouteStats) -> Counts {
        let (kernel, mut settled) = (stats.counters, Volume::default());
        settled.add(kernel.out, kernel.back);
        let [exact, now] = [settled, stats.volume].map(|it| {
            let (out, back) = ((it.packets_out, it.bytes_out), (it.packets_in, it.bytes_in));
            [kernel.flows, kernel.refused, out.0, out.1, back.0, back.1]
        });
        if exact.iter().zip(&self.exact).any(|(now, then)| now < then) {
            self.highest = Counts::default();
        }
        let growth = array::from_fn(|at| now[at].saturating_sub(self.highest[at]));
        self.highest = array::from_fn(|at| self.highest[at].max(now[at]));
        self.exact = exact;
        growth
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stats(flows: u64, bytes_out: u64) -> RouteStats {
        let mut stats = RouteStats::default();
        (stats.counters.flows, stats.volume.bytes_out) = (flows, bytes_out);
        stats
    }

    #[test]
    fn a_dip_is_hidden_and_a_route_that_is_made_again_counts_on() {
        let mut counters = Counters::default();
        let seen = [(2, 500), (2, 100), (2, 600), (1, 50), (1, 70)].map(|(flows, bytes)| {
            let counts = counters.update(&[("a/b", &stats(flows, bytes))].into())[0].counts;
            (counts[0], counts[3])
        });
        assert_eq!(seen, [(2, 500), (2, 500), (2, 600), (3, 650), (3, 670)]);
    }

    #[test]
    fn routes_beyond_the_limit_share_a_series_that_never_falls() {
        let ids: Vec<String> = (0..MAX_ROUTES + 5).map(|n| format!("a/{n:05}")).collect();
        let (mut counters, one) = (Counters::default(), stats(1, 10));
        let mut scrape = |ids: &[String]| {
            let lines = counters.update(&ids.iter().map(|id| (&**id, &one)).collect());
            let last = lines.last().unwrap();
            assert_eq!(last.route, OTHER_ROUTES);
            (lines.len(), last.counts[3])
        };
        assert_eq!(scrape(&ids), (MAX_ROUTES + 1, 50));
        assert_eq!(scrape(&ids[..MAX_ROUTES + 1]), (MAX_ROUTES + 1, 50));
        assert_eq!(scrape(&ids[10..]), (MAX_ROUTES - 4, 50));
    }
}
