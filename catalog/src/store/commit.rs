//! Reading the log, and what a commit needs before it gets there: room in the tail, and the event ids of large writes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::Ordering;

use tokio::task::spawn_blocking;

use super::Store;
use super::conflicts::Exclusion;
use crate::commit::requests::Answer;
use crate::commit::{Change, Commit};
use crate::log::chain::proof::CommitProof;
use crate::log::{CommitEntry, Record, RecordLog, SkippedEvent};
use crate::model::clock::{CLOCK_SLACK_MICROS, Timestamp};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::register::event_ids::IdSet;
use crate::register::rewrite::Locks;
use crate::register::rows::Rows;

/// A commit that has its place in the order. It goes on if this is dropped.
pub struct Submitted(Answer);

impl Submitted {
    /// Returns once it is durable and visible.
    pub async fn wait(self) -> Result<CommitId> {
        self.0.wait().await
    }
}

/// Makes commits, and tells of those that were made.
#[derive(Clone, Copy)]
pub struct Commits<'a> {
    pub(super) store: &'a Store,
}

impl Commits<'_> {
    /// Fails while the log cannot take a commit, or a replica cannot follow it.
    pub async fn check_health(self) -> Result<()> {
        self.store.log.settle().await
    }

    /// The last commit at or before `time`, or commit 0. The answer never changes, so `time`
    /// must not be after `now`: commits would have to be stamped later still.
    pub async fn commit_at(self, time: Timestamp) -> Result<CommitId> {
        if time > self.store.live.head.borrow().time {
            self.store.log.close_time(time).await?;
        }
        let commit = self.commits_at(&[time.0]).await?.pop().unwrap_or_default();
        // Taking the head waits for the writer to finish showing that commit.
        Ok(commit.min(self.store.head().commit))
    }

    /// For each time, the last commit so far at or before it, or commit 0.
    pub async fn commits_at(self, times: &[i64]) -> Result<Vec<CommitId>> {
        let (commits, clock) = (self.store.live.timeline.commits_at(times).await?, self.store.clock.now());
        let ahead = Timestamp(clock.0 + CLOCK_SLACK_MICROS);
        if self.store.live.head.borrow().time > ahead {
            // A commit that is stamped ahead of the clock was made at some time since the last that is not.
            let last = self.store.live.timeline.commits_at(&[ahead.0]).await?.pop().unwrap_or_default();
            let known = if last.0 > 0 { self.time_of(last).await? } else { Timestamp(i64::MIN) };
            if let Some(time) =
                times.iter().map(|time| Timestamp(*time)).find(|time| known < *time && *time <= clock && time.0 != 0)
            {
                let message = format!(
                    "Commit {} is stamped {}, which is ahead of the clock, so it may have come before {time}. Read by commit number, as in VERSION AS OF {last}.",
                    last.next(),
                    self.time_of(last.next()).await?
                );
                return Err(Error::new(ErrorKind::Precondition, message));
            }
        }
        Ok(commits)
    }

    pub async fn time_of(self, commit: CommitId) -> Result<Timestamp> {
        self.store.live.timeline.time_of(commit).await
    }

    pub async fn entries(self, first: CommitId, last: CommitId) -> Result<Vec<CommitEntry>> {
        self.store.database.commits(first, last).await
    }

    /// Proof of the rows that each of these commits gave to its table, in the order of commits.
    pub async fn proofs(self, shown: &[(TableId, CommitId)]) -> Result<Vec<CommitProof>> {
        let (mut commits, mut proofs) = (BTreeSet::new(), Vec::new());
        for (table, commit) in shown {
            commits.extend(self.store.database.covering(*table, *commit).await?.into_iter().chain([*commit]));
        }
        for commit in commits {
            proofs.push(self.store.database.proof(commit, |table, own| shown.contains(&(table, own))).await?);
        }
        Ok(proofs)
    }

    /// Up to `count` skipped events that follow `after`, of the histories as far as they have got.
    pub async fn skipped(self, after: Option<&SkippedEvent>, count: i64) -> Result<Vec<SkippedEvent>> {
        self.store.database.skipped(after, count).await
    }

    pub async fn skipped_counts(self) -> Result<HashMap<HistoryId, i64>> {
        self.store.database.skipped_counts().await
    }

    /// Ids that no read has had, even before a crash.
    pub async fn reserve_read_ids(self, count: i64) -> Result<Range<i64>> {
        let start = self.store.read_ids_end.fetch_add(count, Ordering::Relaxed);
        self.store.log.record(Record::ReadIds(start + count)).await.map(|()| start..start + count)
    }

    /// Returns once the commit is durable and visible. If the caller stops waiting, it may still happen.
    pub async fn commit(self, commit: Commit) -> Result<CommitId> {
        self.commit_with(commit, Exclusion::default()).await
    }

    /// For a commit that was prepared while other writers were kept out.
    pub async fn commit_with(self, commit: Commit, exclusion: Exclusion) -> Result<CommitId> {
        let (actor, kind) = (commit.actor.clone(), commit.kind);
        let is_of_rights =
            commit.changes.iter().any(|change| matches!(change, Change::Define(own) if own.is_of_rights()));
        let id = self.submit_with(commit, exclusion).await?.wait().await?;
        if let Some(actor) = actor.filter(|_| is_of_rights) {
            tracing::info!("{} changed rights in commit {id} ({kind})", actor.name());
        }
        Ok(id)
    }

    pub async fn submit(self, commit: Commit) -> Result<Submitted> {
        self.submit_with(commit, Exclusion::default()).await
    }

    async fn submit_with(self, mut commit: Commit, exclusion: Exclusion) -> Result<Submitted> {
        let mut locks = Locks::new();
        for change in &mut commit.changes {
            if let Change::Rewrite(rewrite) = change {
                locks.append(&mut rewrite.locks);
            }
        }
        let wanted = self.registers_to_lock(&commit);
        let held = exclusion.covering(wanted.keys());
        // Making room would wait for the locks of a rewrite, and would hold up the writers that are kept out.
        if locks.is_empty() && held.is_none() {
            self.store.make_room_in_tail().await?;
        }
        // This does most of the merging that the second check needs, while other writers can still go on.
        self.check_keys(&commit.reads).await?;
        locks.extend(match held {
            Some(held) => held,
            None => self.lock(wanted).await,
        });
        let checked = self.check_keys(&commit.reads).await?;
        commit.reads.extend(checked);
        let mut with_ids = BTreeMap::<TableId, Vec<&mut Rows>>::new();
        for change in &mut commit.changes {
            if let Change::Append(rows) = change
                && rows.table.event_id().is_some()
            {
                with_ids.entry(rows.table.id).or_default().push(rows);
            }
        }
        for (table, mut appends) in with_ids {
            if appends.iter().any(|rows| rows.staged_ids().is_some()) {
                Box::pin(self.drop_late_repeats(table, &mut appends)).await?;
            }
        }
        self.store.log.submit(commit, locks).await.map(Submitted)
    }

    /// Staged rows cannot be changed within the log, so those that another write has overtaken are written again here.
    async fn drop_late_repeats(self, table: TableId, appends: &mut [&mut Rows]) -> Result<()> {
        let (head, mut earlier) = (self.store.head().commit, IdSet::default());
        for rows in appends {
            if let Some(own) = rows.staged_ids().cloned() {
                let (register, checked) = (self.store.live.register(table).ok(), rows.checked);
                let search = move || {
                    (
                        earlier.overlaps(&own, CommitId(0)),
                        register.map_or(Ok(false), |register| register.has_ids_since(&own, checked)),
                        earlier,
                    )
                };
                let (in_commit, in_register, same) = spawn_blocking(search).await?;
                earlier = same;
                if in_commit? || in_register? {
                    **rows = self
                        .store
                        .tables()
                        .appender(rows.table.clone(), rows.first_seq)
                        .again(rows, earlier.clone())
                        .await?;
                }
                rows.checked = head;
            }
            rows.add_ids_to(&mut earlier);
        }
        Ok(())
    }
}
