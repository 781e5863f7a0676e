//! The results, as Markdown.

use crate::load::Measure;
use crate::turns::Row;

pub fn medians(measures: &[Measure], rows: &[Row]) -> String {
    let line = |row: &Row| {
        let cells = measures
            .iter()
            .zip(&row.samples)
            .map(|(measure, rates)| match measure {
                _ if rates.is_empty() => String::new(),
                Measure::Throughput => format!("{:.2}", median(rates)),
                _ => with_commas(median(rates).round() as u64),
            });
        line(row.name, cells)
    };
    head("Path", measures) + &rows.iter().map(line).collect::<String>()
}

/// A line for `own` over `other`.
pub fn ratios(label: &str, own: &Row, other: &Row) -> String {
    let columns = own.samples.iter().zip(&other.samples);
    line(label, columns.map(|(own, other)| ratio(own, other)))
}

/// Dividing within a turn cancels the machine's slow drift.
pub fn ratio(own: &[f64], other: &[f64]) -> String {
    spread(&quotients(own, other))
}

pub fn quotients(own: &[f64], other: &[f64]) -> Vec<f64> {
    own.iter()
        .zip(other)
        .map(|(own, other)| own / other)
        .collect()
}

/// For two nodes that each had byway for half of the run: the mean cancels what else sets them apart.
pub fn crossed(first: &[f64], second: &[f64]) -> String {
    let means: Vec<f64> = first
        .iter()
        .zip(second)
        .map(|(a, b)| (a * b).sqrt())
        .collect();
    spread(&means)
}

fn spread(ratios: &[f64]) -> String {
    if ratios.is_empty() {
        return String::new();
    }
    let [low, middle, high] = median_with_interval(ratios);
    let digits = if middle < 2.0 { 3 } else { 2 };
    format!("{middle:.digits$} ({low:.digits$}–{high:.digits$})")
}

pub fn head(corner: &str, measures: &[Measure]) -> String {
    let headings: Vec<&str> = measures.iter().map(|it| it.heading()).collect();
    head_of(corner, &headings)
}

pub fn head_of(corner: &str, headings: &[&str]) -> String {
    let rule = "--:|".repeat(headings.len());
    format!("| {corner} | {} |\n|---|{rule}\n", headings.join(" | "))
}

pub fn line(label: &str, cells: impl IntoIterator<Item = String>) -> String {
    format!("| {label} | {} |\n", Vec::from_iter(cells).join(" | "))
}

pub fn median(samples: &[f64]) -> f64 {
    median_with_interval(samples)[1]
}

/// The median, between the two samples that enclose the true one 95 times in 100.
fn median_with_interval(samples: &[f64]) -> [f64; 3] {
    let mut samples = samples.to_vec();
    samples.sort_by(f64::total_cmp);
    let (count, last) = (samples.len() as f64, samples.len() - 1);
    let low = ((count - 1.0 - 1.96 * count.sqrt()) / 2.0) as usize;
    let median = (samples[last / 2] + samples[last.div_ceil(2)]) / 2.0;
    [samples[low], median, samples[last - low]]
}

pub fn with_commas(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", with_commas(thousands), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows() -> [Row; 2] {
        let row = |name, rates: [f64; 3]| Row {
            name,
            samples: vec![rates.into(), vec![]],
        };
        [
            row("ours", [2_010.0, 8_040.0, 1_005.0]),
            row("theirs", [1_005.0, 2_010.0, 1_005.0]),
        ]
    }

    #[test]
    fn a_cell_is_the_median_of_the_turns() {
        let table = medians(&[Measure::RoundTrips, Measure::Datagrams], &rows());
        assert!(table.ends_with("| ours | 2,010 |  |\n| theirs | 1,005 |  |\n"));
    }

    #[test]
    fn a_ratio_is_taken_within_each_turn() {
        let [ours, theirs] = rows();
        assert_eq!(
            ratios("it", &ours, &theirs),
            "| it | 2.00 (1.00–4.00) |  |\n"
        );
    }

    #[test]
    fn the_interval_of_100_samples_is_from_the_40th_to_the_61st() {
        let samples: Vec<f64> = (1..=100).rev().map(f64::from).collect();
        assert_eq!(median_with_interval(&samples), [40.0, 50.5, 61.0]);
    }
}
