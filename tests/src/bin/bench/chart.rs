//! The paths' rates as a picture.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::load::Measure;
use crate::table::{median, quotients};
use crate::turns::Row;

const COLOURS: [RGBColor; 5] = [
    RGBColor(0x09, 0x69, 0xda),
    RGBColor(0x9c, 0xc7, 0xf5),
    RGBColor(0x57, 0x60, 0x6a),
    RGBColor(0x9a, 0xa4, 0xaf),
    RGBColor(0xd0, 0xd7, 0xde),
];
const BAR: f64 = 0.18;

/// Each of the other rows as a share of the first.
pub fn draw(file: &Path, measures: &[Measure], rows: &[Row]) -> Result<()> {
    let page = SVGBackend::new(file, (1000, 400)).into_drawing_area();
    page.fill(&WHITE)?;
    let font = |size| ("sans-serif", size);
    let mut chart = ChartBuilder::on(&page)
        .caption(
            format!("Rate as a share of {} (higher is better)", rows[0].name),
            font(22),
        )
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(44)
        .build_cartesian_2d(-0.5..measures.len() as f64 - 0.5, 0.0..1.5)?;
    let heading = |x: &f64| measures[x.round() as usize].heading().to_owned();
    chart
        .configure_mesh()
        .disable_x_mesh()
        .y_max_light_lines(0)
        .x_labels(measures.len())
        .x_label_formatter(&heading)
        .label_style(font(15))
        .draw()?;
    for (place, (row, colour)) in rows[1..].iter().zip(COLOURS).enumerate() {
        let columns = row.samples.iter().zip(&rows[0].samples).enumerate();
        let bars: Vec<(f64, f64)> = columns
            .filter(|(_, (rates, _))| !rates.is_empty())
            .map(|(column, (rates, limit))| {
                let left = column as f64 + (place as f64 - 2.5) * BAR;
                (left, median(&quotients(rates, limit)))
            })
            .collect();
        let bar = |&(x, share): &(f64, f64)| {
            Rectangle::new([(x, 0.0), (x + BAR * 0.92, share)], colour.filled())
        };
        chart
            .draw_series(bars.iter().map(bar))?
            .label(row.name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled()));
        let figure = |&(x, share): &(f64, f64)| {
            EmptyElement::at((x, share)) + Text::new(format!("{share:.2}"), (1, -14), font(14))
        };
        chart.draw_series(bars.iter().map(figure))?;
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperMiddle)
        .background_style(WHITE)
        .label_font(font(15))
        .draw()?;
    Ok(page.present()?)
}
