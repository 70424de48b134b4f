//! A value through time, as SVG. It holds until it changes, so the line is steps.

use chrono::{DateTime, TimeDelta, Utc};
use maud::{Markup, html};

use crate::web::zone::Zone;

/// Without a value, the line has a gap.
pub(super) type Point = (DateTime<Utc>, Option<f64>);

const TOP: f64 = 14.0;
const BOTTOM: f64 = 190.0;

/// Round numbers from at most `low` to at least `high`, and how many decimals they need.
fn ticks(low: f64, high: f64) -> (Vec<f64>, usize) {
    let rough = if high > low { (high - low) / 4.0 } else { high.abs().max(1.0) };
    let power = 10_f64.powf(rough.log10().floor());
    let step = [1.0, 2.0, 5.0].into_iter().map(|size| size * power).find(|step| *step >= rough).unwrap_or(10.0 * power);
    let first = (low / step).floor();
    let count = ((high / step).ceil() - first).clamp(1.0, 8.0) as u8;
    (
        (0..=count).map(|place| (first + f64::from(place)) * step).collect(),
        (-step.log10().floor()).clamp(0.0, 12.0) as usize,
    )
}

/// How to write the times along the axis, so that they differ from each other.
fn time_pattern(span: TimeDelta) -> &'static str {
    match span.num_seconds() {
        ..4 => "%H:%M:%S%.3f",
        4..240 => "%m-%d %H:%M:%S",
        240..345_600 => "%Y-%m-%d %H:%M",
        _ => "%Y-%m-%d",
    }
}

/// The last value holds until `end`. Widths are in percent, so that the plot fits any screen and its text keeps its size.
pub(super) fn steps(zone: &Zone, name: &str, points: &[Point], end: Option<DateTime<Utc>>) -> Markup {
    let values = || points.iter().filter_map(|(_, value)| *value);
    let (Some(low), Some(high), [(start, _), .., (last, _)] | [(start @ last, _)]) =
        (values().reduce(f64::min), values().reduce(f64::max), points)
    else {
        return html! { p.muted { "It has never had a value." } };
    };
    let (ticks, decimals) = ticks(low, high);
    let (floor, ceiling) = (ticks[0], ticks[ticks.len() - 1]);
    let y = |value: f64| format!("{:.1}", BOTTOM - (value - floor) / (ceiling - floor) * (BOTTOM - TOP));
    let end = end.unwrap_or(*last).max(*last);
    let span = (end - *start).max(TimeDelta::microseconds(1));
    let x = |time: DateTime<Utc>| format!("{:.4}%", (time - *start).as_seconds_f64() * 100.0 / span.as_seconds_f64());
    let anchors = ["start", "middle", "middle", "middle", "end"];
    html! {
        div.plot {
            svg width="100%" height="220" role="img" aria-label={ (name) " through time, between " (low) " and " (high) } {
                @for tick in &ticks {
                    line.rule x1="0" x2="100%" y1=(y(*tick)) y2=(y(*tick)) {}
                    text x="-8" y=(y(*tick)) dy="4" text-anchor="end" { (format!("{:.decimals$}", tick + 0.0)) }
                }
                @for (quarter, anchor) in (0..).zip(anchors).take(if end > *start { anchors.len() } else { 1 }) {
                    @let (time, is_inner) = (*start + span * quarter / 4, anchor == "middle");
                    line.rule.inner[is_inner] x1=(x(time)) x2=(x(time)) y1=(BOTTOM) y2=(BOTTOM + 6.0) {}
                    text.when.inner[is_inner] x=(x(time)) y="214" text-anchor=(anchor) { (zone.local(time).format(time_pattern(span))) }
                }
                @for (place, (time, value)) in points.iter().enumerate() {
                    @if let Some(value) = value {
                        @let next = points.get(place + 1);
                        @let until = x(next.map_or(end, |(time, _)| *time));
                        line.value.held x1=(x(*time)) x2=(until) y1=(y(*value)) y2=(y(*value)) {}
                        @if let Some((_, Some(later))) = next { line.value x1=(until) x2=(until) y1=(y(*value)) y2=(y(*later)) {} }
                        circle cx=(x(*time)) cy=(y(*value)) r="3.5" { title { (value) " from " (zone.local(*time).format("%Y-%m-%d %H:%M:%S")) } }
                    }
                }
            }
        }
    }
}
