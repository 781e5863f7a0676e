//! The results, as Markdown.

use crate::load::Measure;

pub struct Row {
    name: &'static str,
    /// For each of [`Measure::ALL`], one rate per round. Empty where the path cannot be measured.
    pub samples: [Vec<f64>; 4],
}

impl Row {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            samples: Default::default(),
        }
    }
}

pub fn medians(rows: &[Row]) -> String {
    table("Path", rows.iter(), |row, column| {
        let [_, median, _] = quartiles(row.samples[column].clone())?;
        Some(match Measure::ALL[column] {
            Measure::Throughput => format!("{median:.1}"),
            _ => with_commas(median.round() as u64),
        })
    })
}

/// `subject` over each other path. Dividing within a round cancels the machine's slow drift.
pub fn ratios(rows: &[Row], subject: &str) -> String {
    let own = rows
        .iter()
        .find(|row| row.name == subject)
        .expect("the subject's row");
    let others = rows.iter().filter(|row| row.name != subject);
    table(
        &format!("{subject} against: median (quartiles)"),
        others,
        |row, column| ratio(&own.samples[column], &row.samples[column]),
    )
}

/// Of each round's pair: the median, and the quartiles.
pub fn ratio(own: &[f64], other: &[f64]) -> Option<String> {
    let pairs = own.iter().zip(other);
    let [low, median, high] = quartiles(pairs.map(|(own, other)| own / other).collect())?;
    Some(format!("{median:.2} ({low:.2}–{high:.2})"))
}

fn table<'a>(
    corner: &str,
    rows: impl Iterator<Item = &'a Row>,
    cell: impl Fn(&Row, usize) -> Option<String>,
) -> String {
    let headings = Measure::ALL.map(Measure::heading).join(" | ");
    let mut text = format!("| {corner} | {headings} |\n|---|--:|--:|--:|--:|\n");
    for row in rows {
        let cells: Vec<_> = (0..Measure::ALL.len())
            .map(|column| cell(row, column).unwrap_or_default())
            .collect();
        text += &format!("| {} | {} |\n", row.name, cells.join(" | "));
    }
    text
}

pub fn quartiles(mut samples: Vec<f64>) -> Option<[f64; 3]> {
    samples.sort_by(f64::total_cmp);
    let last = samples.len().checked_sub(1)?;
    Some([0.25, 0.5, 0.75].map(|fraction| {
        let place = fraction * last as f64;
        let (below, above) = (
            samples[place.floor() as usize],
            samples[place.ceil() as usize],
        );
        below + (above - below) * place.fract()
    }))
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
            samples: [rates.into(), vec![], vec![], vec![]],
        };
        [
            row("ours", [2_010.0, 4_020.0, 1_005.0]),
            row("theirs", [1_005.0, 1_005.0, 1_005.0]),
        ]
    }

    #[test]
    fn a_cell_is_the_median_of_the_rounds() {
        assert!(
            medians(&rows()).ends_with("| ours | 2,010 |  |  |  |\n| theirs | 1,005 |  |  |  |\n")
        );
    }

    #[test]
    fn a_ratio_is_taken_within_each_round() {
        assert!(
            ratios(&rows(), "ours").ends_with("--:|\n| theirs | 2.00 (1.50–3.00) |  |  |  |\n")
        );
    }
}
