//! An inner join on equal keys. Each change meets the rows that the other side has at its commit.

use super::Operator;
use super::events::{Event, Output, consolidate};
use super::index::Index;
use crate::model::error::Result;

pub(super) struct Join;

fn give_pair(key: &[u8], event: &Event, (row, weight): (&[u8], i64), output: &mut Output) -> Result<()> {
    let [left, right] = if event.input == 0 { [event.row, row] } else { [row, event.row] };
    output.give(&[key, left, right], event.commit, event.weight * weight)
}

/// Pairs the events with each other. Going by commit keeps two rows apart that were never there together.
fn sweep(key: &[u8], events: &[Event], output: &mut Output) -> Result<()> {
    // Each event, with the place of the first that has its row.
    let mut timed: Vec<(usize, &Event)> = Vec::with_capacity(events.len());
    for (place, event) in events.iter().enumerate() {
        let same = timed.last().filter(|(_, last)| last.input == event.input && last.row == event.row);
        timed.push((same.map_or(place, |(first, _)| *first), event));
    }
    timed.sort_by_key(|(_, event)| (event.commit, event.weight > 0));
    let (mut weights, mut is_listed, mut listed) = (vec![0; events.len()], vec![false; events.len()], [vec![], vec![]]);
    for (own, event) in timed {
        let others: &mut Vec<usize> = &mut listed[1 - event.input];
        others.retain(|other| {
            is_listed[*other] = weights[*other] != 0;
            is_listed[*other]
        });
        others.iter().try_for_each(|other| give_pair(key, event, (events[*other].row, weights[*other]), output))?;
        weights[own] += event.weight;
        if !std::mem::replace(&mut is_listed[own], true) {
            listed[event.input].push(own);
        }
    }
    Ok(())
}

impl Operator for Join {
    fn describe(&self) -> [String; 2] {
        ["join", "the rows of both sides"].map(str::to_owned)
    }

    fn index_count(&self) -> usize {
        2
    }

    fn apply(&self, key: &[u8], events: &mut Vec<Event>, indexes: &mut [Index], output: &mut Output) -> Result<()> {
        consolidate(events);
        let (left, right) = events.split_at(events.partition_point(|event| event.input == 0));
        for (side, other) in [(left, 1), (right, 0)].into_iter().filter(|(side, _)| !side.is_empty()) {
            indexes[other].each_row(key, |row, weight| {
                side.iter().try_for_each(|event| give_pair(key, event, (row, weight), output)).map(|()| true)
            })?;
        }
        if !left.is_empty() && !right.is_empty() {
            sweep(key, events, output)?;
        }
        events.iter().try_for_each(|event| indexes[event.input].add(key, event.row, event.weight))
    }
}
