//! The commits at which a history may be wrong, and the reads that must fail for that: it skipped an event that no admin
//! has accepted, a view's query fails, or a source's table changed unseen.
//!
//! Feeds go on regardless, so that state stays a function of the registers, whatever was accepted when.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::ArrayRef;
use serde::{Deserialize, Serialize};

use super::History;
use super::table::StateTable;
use super::view::hidden::Failure;
use crate::definitions::source::Unseen;
use crate::log::SkippedEvent;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::model::table::Table;
use crate::state::runs::shape::key_hash;

/// Beyond this many keys, a skipped event counts for every key.
const KEYS_MAX: usize = 1_000;

/// The skipped events of one key, or of unknown keys. A checkpoint keeps these.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Skips {
    key: Option<u64>,
    first: Position,
    /// The first of them, in words.
    event: String,
    last: CommitId,
    /// The revert from which on they are no longer missing, unless they are noted again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    until: Option<CommitId>,
}

/// The skips of a history that goes on from the commit `revert` as one that has those of `after`.
pub(super) fn skips_across(before: &[Skips], revert: CommitId, after: &[Skips]) -> Vec<Skips> {
    let ended = before.iter().map(|skips| Skips { until: skips.until.or(Some(revert)), ..skips.clone() });
    ended.chain(after.iter().map(|skips| Skips { first: Position::new(revert.0, 0), ..skips.clone() })).collect()
}

/// The commits at which a table may be wrong for want of an event.
#[derive(Clone)]
pub(crate) struct Gap {
    pub commits: RangeInclusive<CommitId>,
    key: Option<u64>,
    /// The table that skipped it, which may be one further up.
    table: Arc<Table>,
    event: String,
    /// That table has another definition by now.
    is_replaced: bool,
    is_reverted: bool,
    cause: Cause,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Skip,
    /// It is a view whose query fails there, and `event` says why.
    Failure,
    /// Its source changed unseen, and `event` says how. That is learnt late, so nothing that is stored may depend on it.
    Unseen,
}

impl Gap {
    pub(crate) fn error(&self) -> Error {
        let (name, event) = (&self.table.name, &self.event);
        if self.is_unseen() {
            return Unseen { commits: self.commits.clone(), why: event.clone(), missing: None }.error(name);
        }
        if self.is_failure() {
            let (first, last) = (self.commits.start(), self.commits.end());
            let when = if first == last { format!("at commit {first}") } else { format!("from commit {first}") };
            let message = format!("The query of the materialized view {name} fails {when}.");
            let detailed = format!("{message} {event}").trim_end().to_owned();
            return Error::new(ErrorKind::Stalled, &message).with_cause_for_readers_of(
                self.table.clone(),
                &message,
                detailed,
            );
        }
        // A policy may hide the event, and so also its commit.
        let (event, detailed) = ("an event", format!("could not process {event}"));
        let accept = format!(
            "go on without the event by CALL system.accept_skipped('{}')",
            name.to_string().replace('\'', "''")
        );
        let message = match self.is_replaced {
            true => format!(
                "An earlier definition of {name} could not process {event}, and this answer rests on its rows of that time. An admin can {accept}."
            ),
            false if self.is_reverted => format!(
                "{name} could not process {event}, and this answer rests on its rows from before a revert. An admin can {accept}."
            ),
            false => format!(
                "{name} could not process {event}, so this answer may be wrong. system.skipped says why. An admin can replace its definition, revert that commit, or {accept}."
            ),
        };
        let vague = format!("could not process {event}");
        Error::new(ErrorKind::Stalled, message).with_cause_for_readers_of(self.table.clone(), &vague, detailed)
    }

    fn is_failure(&self) -> bool {
        self.cause == Cause::Failure
    }

    pub(crate) fn is_unseen(&self) -> bool {
        self.cause == Cause::Unseen
    }

    /// Changes pass over all but a skip once it is mended.
    pub(crate) fn is_mended_by(&self, commit: CommitId) -> bool {
        self.cause != Cause::Skip && *self.commits.end() < commit
    }

    fn within(self, first: CommitId, last: CommitId) -> Option<Self> {
        let commits = first.max(*self.commits.start())..=last.min(*self.commits.end());
        (!commits.is_empty()).then_some(Self { commits, ..self })
    }

    fn meets(&self, commits: &RangeInclusive<CommitId>) -> bool {
        self.commits.start().max(commits.start()) <= self.commits.end().min(commits.end())
    }
}

/// Fails if a gap bears on a read of `keys`, or else of all rows, at any of `commits`.
pub(crate) fn check_gaps(
    gaps: Vec<Gap>,
    commits: RangeInclusive<CommitId>,
    table: &Table,
    keys: Option<&[ArrayRef]>,
) -> Result<()> {
    let gaps = gaps.into_iter().filter(|gap| !gap.is_mended_by(*commits.end()));
    let gaps: Vec<Gap> = gaps
        .filter(|gap| gap.meets(&commits))
        .filter_map(|gap| if gap.is_unseen() { Some(gap) } else { gap.within(*commits.start(), *commits.end()) })
        .collect();
    let hashes: Option<HashSet<u64>> = keys
        .filter(|_| !gaps.is_empty())
        .map(|keys| (0..keys.first().map_or(0, |values| values.len())).map(|row| key_hash(table, keys, row)).collect());
    let is_met = |gap: &&Gap| gap.key.zip(hashes.as_ref()).is_none_or(|(key, hashes)| hashes.contains(&key));
    gaps.iter().filter(is_met).min_by_key(|gap| *gap.commits.start()).map_or(Ok(()), |gap| Err(gap.error()))
}

impl History {
    pub(super) fn accepted_skips(&self) -> CommitId {
        if self.shape.options.accepts_skips { CommitId::LATEST } else { self.removals.read().accepted_skips }
    }

    pub(super) fn describe(&self, event: &SkippedEvent) -> String {
        let source = self.feeds.iter().map(|feed| &feed.source.table).find(|table| table.id == event.source);
        let source = source.map(|table| table.name.to_string()).unwrap_or_default();
        match event.event_seq() {
            Some(seq) => format!("the event of {source} with _commit {} and _seq {seq}", event.commit),
            None => format!("a change of {source} in commit {}", event.commit),
        }
    }

    /// A restart merges the newest events again, so an event may come twice.
    pub(super) fn add_skips(&self, events: &[SkippedEvent]) {
        let accepted = self.accepted_skips();
        self.update(|layout| {
            let all = Arc::make_mut(&mut layout.skips);
            all.retain(|skips| skips.last > accepted);
            for event in events.iter().filter(|event| event.commit > accepted) {
                let key = event.key.filter(|_| all.len() < KEYS_MAX);
                let first = Position { commit: event.commit, seq: event.seq };
                match all.iter_mut().find(|skips| skips.key == key && skips.until.is_none()) {
                    Some(skips) if first < skips.first => (skips.first, skips.event) = (first, self.describe(event)),
                    Some(skips) => skips.last = skips.last.max(event.commit),
                    None => {
                        all.push(Skips { key, first, event: self.describe(event), last: event.commit, until: None })
                    }
                }
            }
        });
    }

    fn own_gaps(&self) -> Vec<Gap> {
        let (layout, accepted) = (self.layout(), self.accepted_skips());
        let gap = |skips: &Skips| {
            let (first, event) = match skips.first.commit > accepted {
                true => (skips.first.commit, skips.event.clone()),
                false => (accepted.next(), format!("an event after commit {accepted}")),
            };
            Gap {
                commits: first..=skips.until.map_or(CommitId::LATEST, CommitId::previous),
                key: skips.key,
                table: self.table().clone(),
                event,
                is_replaced: false,
                is_reverted: skips.until.is_some(),
                cause: Cause::Skip,
            }
        };
        layout.skips.iter().filter(|skips| skips.last > accepted).map(gap).collect()
    }

    fn failure_gaps(&self, failures: &[Failure]) -> Vec<Gap> {
        let ends = failures.iter().skip(1).map(|(commit, _)| commit.previous()).chain([CommitId::LATEST]);
        let gaps = failures.iter().zip(ends).filter_map(|((first, cause), last)| {
            let (table, event) = (self.table().clone(), cause.clone()?);
            Some(Gap {
                commits: *first..=last,
                key: None,
                table,
                event,
                is_replaced: false,
                is_reverted: false,
                cause: Cause::Failure,
            })
        });
        gaps.collect()
    }

    fn unseen_gaps(&self) -> Vec<Gap> {
        let gap = |Unseen { commits, why, .. }: &Unseen| {
            let (commits, table, event) = (commits.clone(), self.table().clone(), why.clone());
            Gap { commits, key: None, table, event, is_replaced: false, is_reverted: false, cause: Cause::Unseen }
        };
        self.removals().unseen.iter().map(gap).collect()
    }

    fn gaps_of_sources(&self) -> Vec<Gap> {
        let mut gaps = Vec::new();
        for feed in &self.feeds {
            let fed = feed.source.state().into_iter().flat_map(|state| state.gaps());
            // A row keeps what it looked up, even once the other table has a new definition. One that met a failure has failed.
            let of_view = self.flow.iter().flat_map(|flow| flow.lookups());
            let looked_up = feed.lookups().chain(of_view).flat_map(|(state, _)| state.gaps());
            let looked_up =
                looked_up.filter(|gap| gap.cause == Cause::Skip && *gap.commits.start() <= feed.source.last_commit());
            let lasting = looked_up.map(|gap| Gap { commits: *gap.commits.start()..=CommitId::LATEST, ..gap });
            gaps.extend(fed.chain(lasting).map(|gap| Gap { key: None, ..gap }));
        }
        gaps
    }

    /// Its own, and those of the state tables that it reads, as far as it has merged.
    pub(crate) fn gaps(&self) -> Vec<Gap> {
        let failures = self.failure_gaps(&self.layout().hidden.failures);
        [self.own_gaps(), failures, self.unseen_gaps(), self.gaps_of_sources()].concat()
    }

    /// Where a view with these failures, or one that it reads, cannot be read. They are sorted by their starts.
    pub(super) fn failing_commits(&self, own: &[Failure]) -> Vec<RangeInclusive<CommitId>> {
        let mut gaps = [self.failure_gaps(own), self.gaps_of_sources()].concat();
        gaps.sort_by_key(|gap| *gap.commits.start());
        gaps.into_iter().filter(|gap| gap.is_failure()).map(|gap| gap.commits).collect()
    }

    /// Fails if its query, or that of a view which it reads, fails at a commit that it has reached.
    pub fn check_query_runs(&self, at: CommitId) -> Result<()> {
        check_gaps(self.gaps().into_iter().filter(|gap| gap.is_failure()).collect(), at..=at, self.table(), None)
    }

    /// Fails if a skipped event bears on the rows of `keys`, or else on any row. It must have reached the commit.
    pub(crate) fn check_complete(&self, at: CommitId, keys: Option<&[ArrayRef]>) -> Result<()> {
        check_gaps(self.gaps(), at..=at, self.table(), keys)
    }
}

impl StateTable {
    /// Those of each definition, for the commits at which it answers.
    pub(crate) fn gaps(&self) -> Vec<Gap> {
        let spans = self.spans().into_iter();
        let each = spans.flat_map(|(commits, history)| {
            let (id, has_ended) = (history.table().id, *commits.end() < CommitId::LATEST);
            let marked =
                move |gap: Gap| Gap { is_replaced: gap.is_replaced || (has_ended && gap.table.id == id), ..gap };
            history.gaps().into_iter().map(marked).filter_map(move |gap| gap.within(*commits.start(), *commits.end()))
        });
        each.collect()
    }

    /// The last commit, up to `at`, at which all rows can be read, if need be `once_accepted` that events were skipped. It
    /// must have tried to reach `at`.
    pub fn last_readable(&self, mut at: CommitId, once_accepted: bool) -> Result<CommitId> {
        let mut gaps = self.gaps();
        gaps.retain(|gap| !(once_accepted && gap.cause == Cause::Skip));
        while at > CommitId(0) {
            let history = self.history_at(at)?;
            let met = gaps.iter().filter(|gap| gap.commits.contains(&at));
            at = match met.map(|gap| *gap.commits.start()).min() {
                Some(first) => first.previous(),
                None if history.check_not_stalled(at).is_ok() => break,
                None if history.has_reached(history.reached()) => history.reached().min(at.previous()),
                None => CommitId(0),
            };
        }
        Ok(at)
    }

    /// Where it rests on a view whose query failed and was mended by `through`. They are in order, and do not touch.
    pub fn past_failures(&self, through: CommitId) -> Vec<RangeInclusive<CommitId>> {
        let (mut gaps, mut joined) = (self.gaps(), Vec::<RangeInclusive<CommitId>>::new());
        gaps.retain(|gap| gap.is_failure() && gap.is_mended_by(through));
        gaps.sort_by_key(|gap| *gap.commits.start());
        for Gap { commits, .. } in gaps {
            match joined.last_mut().filter(|last| *commits.start() <= last.end().next()) {
                Some(last) => *last = *last.start()..=*commits.end().max(last.end()),
                None => joined.push(commits),
            }
        }
        joined
    }

    /// Fails, as a bad value would, if it rests on a view whose query fails at any of `commits`.
    pub fn check_query_runs(&self, commits: &[CommitId]) -> Result<()> {
        let mut failures = self.gaps().into_iter().filter(|gap| gap.is_failure());
        let met = failures.find_map(|gap| {
            let commit = *commits.iter().find(|commit| gap.commits.contains(commit))?;
            gap.within(commit, commit)
        });
        met.map_or(Ok(()), |gap| Err(Error::invalid(gap.error().to_string())))
    }

    /// Whether it has itself skipped an event that is not accepted yet.
    pub fn has_skips_to_accept(&self) -> bool {
        self.generations().iter().any(|(_, history)| !history.own_gaps().is_empty())
    }

    /// Fails if a skipped event bears on the row of any of `keys` at its commit.
    pub fn check_complete(&self, table: &Table, keys: &[ArrayRef], commits: &[CommitId]) -> Result<()> {
        let mut by_key: HashMap<Option<u64>, Vec<Gap>> = HashMap::new();
        self.gaps().into_iter().for_each(|gap| by_key.entry(gap.key).or_default().push(gap));
        for (row, commit) in commits.iter().enumerate().take_while(|_| !by_key.is_empty()) {
            let mut gaps =
                [None, Some(key_hash(table, keys, row))].into_iter().filter_map(|key| by_key.get(&key)).flatten();
            if let Some(gap) = gaps.find(|gap| gap.commits.contains(commit)) {
                return Err(gap.error());
            }
        }
        Ok(())
    }
}
