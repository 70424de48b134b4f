//! A column's values, read in each of several ways: with either decimal mark, or in each order of a date.

use super::guess::Guess;
use super::shown;

/// A value to show in a message.
#[derive(Clone)]
pub(super) struct Example {
    pub line: u64,
    pub text: String,
}

impl Example {
    pub(super) fn new(line: u64, text: &str) -> Self {
        Self { line, text: text.to_owned() }
    }

    pub(super) fn in_column(&self, name: &str) -> String {
        format!("line {}: column {name} has '{}'", self.line, shown(&self.text))
    }
}

#[derive(Clone)]
pub(super) struct Readings<const N: usize> {
    /// Of the values that some way reads.
    pub count: usize,
    failures: [usize; N],
    pub first_failures: [Option<Example>; N],
    /// For two ways, the first value that both read, and differently.
    disputes: [[Option<Example>; N]; N],
    pub guesses: [Guess; N],
}

impl<const N: usize> Default for Readings<N> {
    fn default() -> Self {
        use std::array::from_fn;
        Self {
            count: 0,
            failures: [0; N],
            first_failures: from_fn(|_| None),
            disputes: from_fn(|_| from_fn(|_| None)),
            guesses: from_fn(|_| Guess::Nothing),
        }
    }
}

impl<const N: usize> Readings<N> {
    /// `read` has, for each way, the value as SQL writes it.
    pub(super) fn note(&mut self, line: u64, text: &str, read: [Option<(&str, Guess)>; N]) {
        self.count += 1;
        for (way, own) in read.iter().enumerate() {
            let Some((value, guess)) = own else {
                self.failures[way] += 1;
                self.first_failures[way].get_or_insert_with(|| Example::new(line, text));
                continue;
            };
            self.guesses[way] = std::mem::take(&mut self.guesses[way]).and(guess.clone());
            for other in (0..way).filter(|other| read[*other].as_ref().is_some_and(|(theirs, _)| theirs != value)) {
                self.disputes[way][other].get_or_insert_with(|| Example::new(line, text));
            }
        }
    }

    pub(super) fn reads_all(&self, way: usize) -> bool {
        self.failures[way] == 0
    }

    /// Of the ways that fail least, one that `is_favoured`, or else any. If those disagree, it gives a disputed value.
    pub(super) fn choose(&self, is_favoured: impl Fn(usize) -> bool) -> Result<usize, &Example> {
        let fewest = self.failures.iter().min();
        let mut ways: Vec<usize> = (0..N).filter(|way| Some(&self.failures[*way]) == fewest).collect();
        if ways.iter().any(|way| is_favoured(*way)) {
            ways.retain(|way| is_favoured(*way));
        }
        let dispute = ways.iter().find_map(|way| ways.iter().find_map(|other| self.disputes[*way][*other].as_ref()));
        dispute.map_or(Ok(ways.first().copied().unwrap_or(0)), Err)
    }
}
