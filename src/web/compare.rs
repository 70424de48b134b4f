//! The rows that an agent was sent, beside those that its read gives now.

use std::collections::{HashMap, VecDeque};

use asofdb_catalog::model::error::Result;
use maud::{Markup, html};

use super::parts;
use crate::grid::{Cells, Grid};

const SHOWN_ROWS_MAX: usize = 100;

/// A row then and now. One that is gone, or new, lacks a side.
type Pair<'a> = [Option<&'a Cells>; 2];

/// Equal rows pair up first, then those that begin alike, as the first column is mostly the key.
fn pairs<'a>(then: &'a [Cells], now: &'a [Cells]) -> Vec<Pair<'a>> {
    let mut pairs: Vec<Pair> = then.iter().map(|cells| [Some(cells), None]).collect();
    let mut unpaired: Vec<&Cells> = now.iter().collect();
    // A lone row, such as a total, has no key to go by.
    let widths = [usize::MAX, usize::from(then.len() > 1 || now.len() > 1)];
    for width in widths {
        let start = |cells: &'a Cells| &cells[..width.min(cells.len())];
        let mut free = HashMap::<_, VecDeque<usize>>::new();
        for (place, cells) in then.iter().enumerate().filter(|(place, _)| pairs[*place][1].is_none()) {
            free.entry(start(cells)).or_default().push_back(place);
        }
        unpaired.retain(|cells| {
            let place = free.get_mut(start(cells)).and_then(VecDeque::pop_front);
            place.inspect(|place| pairs[*place][1] = Some(cells)).is_none()
        });
    }
    pairs.extend(unpaired.into_iter().map(|cells| [None, Some(cells)]));
    if pairs.len() > SHOWN_ROWS_MAX {
        pairs.sort_by_key(|[then, now]| then == now);
    }
    pairs
}

/// `side` is 0 for then and 1 for now.
fn side(label: &str, grid: &Grid, pairs: &[Pair], side: usize) -> Markup {
    let body = html! {
        @for pair in pairs.iter().take(SHOWN_ROWS_MAX) {
            tr {
                @if let Some(cells) = pair[side] {
                    @for (place, (cell, column)) in cells.iter().zip(&grid.columns).enumerate() {
                        @let value = parts::value(cell.as_deref());
                        td class=[parts::alignment(column.data_type())] {
                            @match (pair[1 - side].and_then(|other| other.get(place)) == Some(cell), side) {
                                (true, _) => (value),
                                (false, 0) => del { (value) },
                                (false, _) => ins { (value) },
                            }
                        }
                    }
                } @else {
                    td.null colspan=(grid.columns.len()) { @if side == 0 { "Not there then" } @else { "No longer there" } }
                }
            }
        }
        @if pairs.is_empty() { tr { td.null colspan=(grid.columns.len()) { "No rows" } } }
    };
    html! {
        div {
            h3 { (label) }
            (parts::table(label, &grid.columns, body))
            @if pairs.len() > SHOWN_ROWS_MAX || grid.is_cut {
                p.meta { "Showing " (pairs.len().min(SHOWN_ROWS_MAX)) " of " @if grid.is_cut { "more than " } (parts::count(grid.rows.len(), "row")) ", those that differ first." }
            }
        }
    }
}

/// `now` is `None` if nothing has changed.
pub(super) fn then_and_now(commit: &str, then: Result<Grid>, now: Option<Result<Grid>>) -> Markup {
    let label = format!("Then, at commit {commit}");
    match (&then, &now) {
        (Err(error), _) => parts::problem(error),
        (Ok(then), Some(Ok(now))) => {
            let pairs = pairs(&then.rows, &now.rows);
            html! { div.split.even { (side(&label, then, &pairs, 0)) (side("Now", now, &pairs, 1)) } }
        }
        (Ok(then), now) => html! {
            (side(&if now.is_none() { format!("{label}, and now") } else { label }, then, &pairs(&then.rows, &then.rows), 0))
            @if let Some(Err(error)) = now { p.notice { "Today's rows cannot be shown. " (error) } }
        },
    }
}
