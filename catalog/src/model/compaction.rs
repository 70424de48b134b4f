//! Chooses the neighbours to join, among files or runs that are in the order of their commits.

use std::ops::Range;

/// Joining fewer at a time would rewrite each row more often.
const JOINED_MIN: usize = 4;

/// The newest stretch in which none has more rows than the later ones together. Joining only those leaves a logarithmic
/// number of them, and rewrites a row a logarithmic number of times.
pub(crate) fn worth_joining<T>(all: &[T], rows_of: impl Fn(&T) -> usize) -> Option<Range<usize>> {
    (1..=all.len()).rev().find_map(|end| {
        let (mut start, mut rows) = (end - 1, rows_of(&all[end - 1]));
        // Half as much again, so that those of about one size count as equal.
        while start > 0 && rows_of(&all[start - 1]) <= rows + rows_of(&all[end - 1]) / 2 {
            start -= 1;
            rows += rows_of(&all[start]);
        }
        (end - start >= JOINED_MIN).then_some(start..end)
    })
}
