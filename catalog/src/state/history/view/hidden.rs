//! What a view's history holds besides its rows: the indexes of its steps, and the commits at which its query fails.
//!
//! They move on with its rows and share their checkpoint, so a crash, a backup and a replica see them all at one commit.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::Flow;
use super::base::Base;
use super::index::Runs;
pub(crate) use super::index::Storage;
use super::round::{Round, Stretch};
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position};
use crate::state::history::{History, Layout};
use crate::state::runs::compact::{replace, worth_joining};
use crate::state::runs::file::FileEntry;
use crate::state::runs::{Run, Span};

/// Only the newest failures keep their causes, as each is in every checkpoint.
const CAUSES_MAX: usize = 1_000;

/// From a commit on, the query fails with a cause, or no longer does.
pub(crate) type Failure = (CommitId, Option<String>);

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, bound(deserialize = "R: Deserialize<'de>"))]
pub(crate) struct Hidden<R = Arc<Run>> {
    /// That of the flow which made the indexes. It is empty before the first round.
    signature: String,
    indexes: Vec<Vec<R>>,
    pub(super) bases: Vec<Base<R>>,
    pub failures: Arc<Vec<Failure>>,
}

pub(crate) type StoredHidden = Hidden<(Span, FileEntry)>;

/// Runs of one index, and the one that takes their place.
pub(crate) type Joined = (usize, Runs, Option<Run>);

impl<R> Default for Hidden<R> {
    fn default() -> Self {
        Self { signature: String::new(), indexes: Vec::new(), bases: Vec::new(), failures: Arc::default() }
    }
}

impl<R> Hidden<R> {
    pub(crate) fn runs(&self) -> impl Iterator<Item = &R> {
        self.indexes.iter().flatten().chain(self.bases.iter().flat_map(|base| &base.run))
    }

    pub(crate) fn runs_mut(&mut self) -> impl Iterator<Item = &mut R> {
        self.indexes.iter_mut().flatten().chain(self.bases.iter_mut().flat_map(|base| &mut base.run))
    }

    /// Leaves out the runs for which `convert` gives nothing, and the failures after `through`.
    pub(crate) fn map<S>(&self, through: CommitId, convert: impl Fn(&R) -> Option<S>) -> Hidden<S> {
        Hidden {
            signature: if through.0 > 0 { self.signature.clone() } else { String::new() },
            indexes: self.indexes.iter().map(|runs| runs.iter().filter_map(&convert).collect()).collect(),
            bases: self.bases.iter().map(|base| base.with(base.run.as_ref().and_then(&convert))).collect(),
            failures: Arc::new(self.failures.iter().filter(|(commit, _)| *commit <= through).cloned().collect()),
        }
    }
}

impl Hidden {
    pub(crate) fn take(&mut self, joined: Vec<Joined>) {
        joined.into_iter().for_each(|(index, old, new)| replace(&mut self.indexes[index], &old, new));
    }

    fn chosen(&self, choose: impl Fn(&Runs) -> Runs) -> Vec<(usize, Runs)> {
        self.indexes.iter().map(choose).enumerate().filter(|(_, runs)| !runs.is_empty()).collect()
    }

    pub(crate) fn in_memory(&self) -> Vec<(usize, Runs)> {
        self.chosen(|runs| runs.iter().filter(|run| run.file().is_none()).cloned().collect())
    }

    pub(crate) fn all(&self) -> Vec<(usize, Runs)> {
        self.chosen(Clone::clone)
    }

    /// Among each index's files, or among its runs in memory.
    pub(crate) fn worth_joining(&self, in_files: bool) -> Vec<(usize, Runs)> {
        self.chosen(|runs| {
            let alike: Runs = runs.iter().filter(|run| run.file().is_some() == in_files).cloned().collect();
            worth_joining(&alike).map(|stretch| alike[stretch].to_vec()).unwrap_or_default()
        })
    }

    pub(crate) fn forget_indexes(&mut self) {
        self.indexes.iter_mut().for_each(Vec::clear);
    }

    pub(crate) fn has_base_at(&self, commit: CommitId) -> bool {
        self.bases.iter().any(|base| base.commit == commit)
    }

    /// From `commit` on, it is as `other`, which was derived up to there.
    pub(crate) fn go_on_as(&mut self, other: &Self, commit: CommitId) {
        (self.signature, self.indexes) = (other.signature.clone(), other.indexes.clone());
        let [before, after] =
            [&self.failures, &other.failures].map(|all| all.last().and_then(|(_, cause)| cause.clone()));
        if before != after {
            Arc::make_mut(&mut self.failures).push((commit, after));
        }
    }

    /// Forgets what only earlier points needed.
    pub(crate) fn cut_off(&mut self, base: CommitId) {
        let failures = Arc::make_mut(&mut self.failures);
        failures.drain(..failures.partition_point(|(commit, _)| *commit <= base).saturating_sub(1));
        self.bases.retain(|own| own.commit >= base);
    }
}

fn note_errors(failures: &mut Arc<Vec<Failure>>, mut errors: Vec<(CommitId, i64, String)>) {
    errors.sort_by(|one, other| (one.0, &one.2).cmp(&(other.0, &other.2)));
    for errors in errors.chunk_by(|one, other| one.0 == other.0) {
        let net = errors
            .chunk_by(|one, other| one.2 == other.2)
            .map(|same| (same.iter().map(|own| own.1).sum::<i64>(), &same[0].2));
        if let Some((weight, cause)) = net.filter(|(weight, _)| *weight != 0).max() {
            let failures = Arc::make_mut(failures);
            failures.push((errors[0].0, (weight > 0).then(|| cause.clone())));
            failures.iter_mut().rev().nth(CAUSES_MAX).and_then(|(_, cause)| cause.as_mut()).map(String::clear);
        }
    }
}

impl History {
    pub(super) fn storage(&self) -> Result<&Storage> {
        self.storage.as_ref().ok_or_else(|| Error::internal("A state table has steps."))
    }

    /// Makes one run of each choice, in a file or in memory.
    pub(crate) fn join_hidden(
        &self,
        chosen: Vec<(usize, Runs)>,
        in_files: bool,
        stop: &CancellationToken,
    ) -> Result<Vec<Joined>> {
        let join = |(index, runs): (usize, Runs)| {
            let joined = self.storage()?.join(&runs, if in_files { 0 } else { usize::MAX }, stop)?;
            Ok((index, runs, joined))
        };
        chosen.into_iter().map(join).collect()
    }

    /// Starts over if other steps made its indexes. The caller holds `feeding`.
    pub(crate) fn drop_other_indexes(&self, flow: &Flow, stop: &CancellationToken) -> Result<()> {
        let before = self.layout();
        if ![&flow.signature[..], ""].contains(&&before.hidden.signature[..]) {
            let _compacting = self.compacting.lock();
            self.start_over(before.removed, HashSet::new(), false, stop)?;
        }
        Ok(())
    }

    /// Takes in all commits up to `through`, as one change of the layout. The caller holds `feeding`.
    pub(crate) fn advance_view(
        self: &Arc<Self>,
        flow: &Arc<Flow>,
        through: CommitId,
        stop: &CancellationToken,
    ) -> Result<()> {
        let before = self.layout();
        let (mut round, is_first) = (Round::new(self, flow, stop), before.hidden.signature.is_empty());
        let after =
            if is_first { self.begin_at_base(&mut round, flow, &before, stop)? } else { before.merged.through.commit };
        let through = through.max(after);
        if through.0 == 0 {
            return Ok(());
        }
        let floor = self.removals().horizon.min(through).max(after).max(CommitId::FIRST);
        let stretch = Stretch { after, through, floor, is_first };
        let mut added = round.run(stretch, (self.storage()?, &before.hidden.indexes), flow.steps.len() - 1)?;
        let mut failures = before.hidden.failures.clone();
        note_errors(&mut failures, std::mem::take(&mut round.errors));
        let mut failing = self.failing_commits(&failures);
        failing.retain(|commits| *commits.end() >= after);
        if let Some(own) = added.last_mut().filter(|_| !failing.is_empty()) {
            let held = before.hidden.indexes.last().cloned().unwrap_or_default();
            *own = round.hold_back(&failing, stretch, (self.storage()?, &held))?;
        }
        let (mut run, progress) = self.versions_of_round(
            flow,
            (round.take(flow.steps.len() - 1), round.commits),
            (&before, Position::end_of(through)),
            stop,
        )?;
        drop(before);

        // A checkpoint names all files, so with one in a file, all that is before it must be.
        let is_stored = added.iter().flatten().map(AsRef::as_ref).chain(&run).any(|run| run.file().is_some());
        if is_stored {
            self.flush()?;
            for run in added.iter_mut().flatten().filter(|run| run.file().is_none()) {
                *run = self.storage()?.join(std::slice::from_ref(run), 0, stop)?.map_or(run.clone(), Arc::new);
            }
            if let Some(small) = run.take_if(|run| run.file().is_none()) {
                run = self.join_to_files(&[Arc::new(small)], false, stop)?.0;
            }
        }
        self.update(|layout: &mut Layout| {
            let hidden = &mut layout.hidden;
            hidden.signature.clone_from(&flow.signature);
            hidden.indexes.resize(added.len(), Runs::new());
            hidden.indexes.iter_mut().zip(added).for_each(|(runs, added)| runs.extend(added));
            hidden.failures = failures;
            layout.open.extend(run.map(Arc::new));
            layout.merged = progress;
            layout.stored = if is_stored { progress } else { layout.stored };
        });
        if is_stored { self.checkpoint() } else { Ok(()) }
    }
}
