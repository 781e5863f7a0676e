//! Drawing the graph as SVG.

use std::time::Duration;

use byway_api::text::{plain, size};
use maud::{Markup, html};

use super::graph::{Grade, Graph, Item};
use crate::views::flows::Load;

const TITLES: [&str; 3] = ["Pods", "Routes", "Exits"];
const LEFT: [usize; 3] = [1, 400, 819];
const WIDTH: [usize; 3] = [300, 320, 280];
const TOP: usize = 28;
const HEIGHT: usize = 68;
const PITCH: usize = 80;
const PADDING: usize = 14;
/// Generous, since the font is the reader's.
const LETTER: usize = 8;

pub fn draw(graph: &Graph, span: Option<Duration>) -> Markup {
    let rows = graph.columns.iter().map(Vec::len).max().unwrap_or(0).max(1);
    // Short columns are centred.
    let top = |column: usize, row: usize| {
        TOP + row * PITCH + (rows - graph.columns[column].len()) * PITCH / 2
    };
    html! {
        svg viewBox={ "0 0 1100 " (TOP + rows * PITCH - 10) } role="img" aria-label="Pods, routes and exits" {
            @for (column, edges) in graph.edges.iter().enumerate() {
                @for (&(from, to), load) in edges {
                    @let (x1, y1) = (LEFT[column] + WIDTH[column], top(column, from) + HEIGHT / 2);
                    @let (x2, y2) = (LEFT[column + 1], top(column + 1, to) + HEIGHT / 2);
                    @let middle = x1.midpoint(x2);
                    @let is_refused = column == 0 && load.open == 0 && graph.refused.contains(&(from, to));
                    path .edge.idle[load.open == 0].bad[is_refused || graph.columns[column + 1][to].grade == Grade::Bad]
                        stroke-width=(thickness(load, span))
                        d=(format!("M{x1} {y1}C{middle} {y1} {middle} {y2} {x2} {y2}")) {}
                }
            }
            @for (column, items) in graph.columns.iter().enumerate() {
                text .heading x=(LEFT[column]) y="14" { (TITLES[column]) }
                @for (row, item) in items.iter().enumerate() {
                    (draw_item(item, LEFT[column], top(column, row), WIDTH[column], span))
                }
            }
        }
    }
}

fn draw_item(item: &Item, x: usize, y: usize, width: usize, span: Option<Duration>) -> Markup {
    let letters = (width - 2 * PADDING) / LETTER;
    html! {
        g .item.bad[item.grade == Grade::Bad].doubtful[item.grade == Grade::Degraded].busy[item.load.open > 0]
            transform=(format!("translate({x} {y})")) {
            title { (plain(&item.title)) "\n" (plain(&item.detail)) }
            rect width=(width) height=(HEIGHT) rx="8" {}
            text .name x=(PADDING) y="21" { (clipped(&item.title, letters)) }
            text .detail x=(PADDING) y="39" { (clipped(&item.detail, letters + 4)) }
            text .detail x=(PADDING) y="57" {
                (item.load.open) @if item.load.open == 1 { " flow" } @else { " flows" }
            }
            @if let Some(span) = span.filter(|_| item.load.open > 0) {
                text .rate x=(width - PADDING) y="57" text-anchor="end" {
                    "↑ " (size(per_second(item.load.bytes_out, span))) "/s  ↓ "
                    (size(per_second(item.load.bytes_in, span))) "/s"
                }
            }
        }
    }
}

fn per_second(bytes: u64, span: Duration) -> u64 {
    (bytes as f64 / span.as_secs_f64()) as u64
}

/// One more for each power of ten.
fn thickness(load: &Load, span: Option<Duration>) -> u32 {
    let rate = span.map_or(0, |span| per_second(load.bytes_out + load.bytes_in, span));
    rate.checked_ilog10().unwrap_or(0).clamp(2, 10) - u32::from(load.open == 0)
}

fn clipped(text: &str, letters: usize) -> String {
    let text = plain(text);
    if text.chars().count() <= letters {
        return text;
    }
    text.chars().take(letters - 1).chain(['…']).collect()
}
