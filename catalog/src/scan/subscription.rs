//! Follows a feed as commits happen. Nothing is pushed: the subscriber's own pace drives the
//! reading, so a slow one falls behind and reads from history.
//!
//! A subscription is pulled by its client. There is no queue, so one whose client has stopped holds only some sorted
//! changes on disk, or its place in a register.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::definitions::Head;
use crate::model::batch::batch_bytes;
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::ids::{CommitId, Position};
use crate::model::limits::Limits;
use crate::model::table::Table;
use crate::register::events::Positioned;
use crate::state::history::feed::Feed;
use crate::state::history::source::{Reader, Reading};

/// Deliveries are about this small where commits allow it, since the way to a client that has stopped reading holds a few.
const PIECE_BYTES: usize = 512 << 10;

/// The rows of whole commits, or a part of one that is too large to hold.
pub struct Delivery {
    /// `None` in a heartbeat.
    pub rows: Option<RecordBatch>,
    /// Every row up to this commit has now been given. A part leaves it as it was.
    pub through: CommitId,
}

struct Subscription {
    feed: Arc<Feed>,
    heads: watch::Receiver<Head>,
    limits: Limits,
    /// The stream ends after this commit.
    last: CommitId,
    /// Every row up to here is delivered, or is in `ready`.
    through: CommitId,
    /// The reader of the commits under way, and the last of those commits.
    reading: Option<(Reader, CommitId)>,
    /// The rows so far of a commit that may have more.
    held: Vec<RecordBatch>,
    held_commit: CommitId,
    /// Rows that gave too much, or among which an expression failed, in smaller parts. The last come first.
    retried: Vec<Positioned>,
    /// Ends the stream once all commits before the bad one are delivered.
    failure: Option<Error>,
    ready: VecDeque<Delivery>,
    is_in_parts: bool,
    heartbeat_at: Instant,
    /// The head when the subscription began, until it is reached. Reaching it is announced without waiting for a heartbeat.
    backlog_end: Option<CommitId>,
    stop: CancellationToken,
}

impl Feed {
    pub(crate) fn subscribe(
        self,
        heads: watch::Receiver<Head>,
        limits: Limits,
        (after, last): (CommitId, CommitId),
    ) -> BoxStream<'static, Result<Delivery>> {
        let (stop, backlog_end) = (CancellationToken::new(), Some(heads.borrow().commit).filter(|head| *head > after));
        let subscription = Subscription {
            feed: Arc::new(self),
            heads,
            limits,
            last,
            through: after,
            reading: None,
            held: Vec::new(),
            held_commit: after,
            // Shows at once that the subscription stands.
            ready: VecDeque::from([Delivery { rows: None, through: after }]),
            is_in_parts: false,
            heartbeat_at: Instant::now(),
            backlog_end,
            stop: stop.clone(),
            retried: Vec::new(),
            failure: None,
        };
        // The guard is kept outside the subscription, since a blocking thread may hold that when the client leaves.
        let abandon = stop.drop_guard();
        stream::try_unfold(subscription, Subscription::next).inspect(move |_| _ = &abandon).boxed()
    }
}

impl Subscription {
    async fn next(mut self) -> Result<Option<(Delivery, Self)>> {
        loop {
            if let Some(delivery) = self.ready.pop_front() {
                self.heartbeat_at = Instant::now() + self.limits.heartbeat;
                return Ok(Some((delivery, self)));
            }
            if let Some(failure) = self.failure {
                return Err(failure);
            } else if self.reading.is_some() {
                self = spawn_blocking(asofdb_meter::carry(move || self.read().map(|()| self))).await??;
            } else if self.through >= self.last {
                return Ok(None);
            } else {
                self.wait().await?;
            }
            let has_caught_up = self.backlog_end.take_if(|end| *end <= self.through).is_some();
            let is_due = has_caught_up || Instant::now() >= self.heartbeat_at || self.through >= self.last;
            if is_due && self.ready.is_empty() && !self.is_in_parts {
                self.ready.push_back(Delivery { rows: None, through: self.through });
            }
        }
    }

    /// Starts on the commits that have come, or else waits for one until a heartbeat is due.
    async fn wait(&mut self) -> Result<()> {
        let head = self.heads.borrow_and_update().clone();
        let tables = [&self.feed.source.table].into_iter().chain(self.feed.lookups().map(|(_, table)| table));
        let end = tables.filter_map(|table| end_of(table, &head)).min_by_key(|(commit, _)| *commit);
        let through = match end {
            Some((commit, error)) if commit.previous() <= self.through => return Err(error),
            Some((commit, _)) => commit.previous().min(self.last),
            None => head.commit.min(self.last),
        };
        if through <= self.through {
            let changed = timeout_at(self.heartbeat_at, self.heads.changed()).await;
            return changed.unwrap_or(Ok(())).map_err(|_| Error::stopping());
        }
        if self.feed.source.last_commit() <= self.through {
            self.through = through;
            return Ok(());
        }
        self.feed.reach(through).await?;
        let states = self.feed.source.state().into_iter().chain(self.feed.lookups().map(|(state, _)| state));
        // What a source changed unseen comes with its next copy.
        let gaps = states.flat_map(|state| state.gaps()).filter(|gap| !gap.is_unseen());
        let gaps = gaps.filter(|gap| *gap.commits.end() > self.through && !gap.is_mended_by(through));
        let through = match gaps.min_by_key(|gap| *gap.commits.start()) {
            Some(gap) if gap.commits.start().previous() <= self.through => return Err(gap.error()),
            Some(gap) => gap.commits.start().previous().min(through),
            None => through,
        };
        let reading = Reading::new(&self.feed.columns, Position::end_of(self.through), through, &self.stop);
        self.reading = Some((self.feed.source.read_for_user(reading)?, through));
        Ok(())
    }

    /// Reads until something is ready, or a heartbeat is due. It blocks.
    fn read(&mut self) -> Result<()> {
        while self.ready.is_empty()
            && !self.stop.is_cancelled()
            && let Some((reader, last)) = &mut self.reading
        {
            let last = *last;
            let Some(rows) = self.retried.pop().map_or_else(reader, |rows| Ok(Some(rows)))? else {
                self.reading = None;
                return self.deliver(last);
            };
            let newest = rows.position(rows.len() - 1).commit;
            let given = self.feed.run(rows.clone());
            let is_large =
                |given: &Option<Positioned>| given.as_ref().is_some_and(|own| batch_bytes(&own.batch) > PIECE_BYTES);
            let rows = match given {
                Ok(given) if is_large(&given) && rows.len() > 1 => {
                    let parts = given.map_or(0, |own| batch_bytes(&own.batch)).div_ceil(PIECE_BYTES / 2);
                    let (step, mut rest) = (rows.len().div_ceil(parts), rows);
                    while rest.len() > step {
                        let last;
                        [rest, last] = rest.split(rest.len() - step);
                        self.retried.push(last);
                    }
                    self.retried.push(rest);
                    continue;
                }
                Ok(rows) => rows,
                Err(_) if rows.position(0).commit < newest => {
                    self.retried.extend(rows.split(rows.len() / 2).into_iter().rev());
                    continue;
                }
                Err(error) => {
                    self.failure = Some(error.context(format!("Commit {newest}")));
                    return if newest > self.held_commit { self.deliver(newest.previous()) } else { Ok(()) };
                }
            };
            let parts = rows.map(|rows| rows.split(rows.commits.values().partition_point(|commit| *commit < newest.0)));
            let [whole, open] =
                parts.map_or([None, None], |parts| parts.map(|part| (part.len() > 0).then_some(part.batch)));
            if newest > self.held_commit {
                self.held.extend(whole);
                self.deliver(newest.previous())?;
            }
            self.held.extend(open);
            self.held_commit = newest;
            let bytes_max = if self.is_in_parts { PIECE_BYTES } else { self.limits.delivery_bytes_max };
            if self.held.iter().map(batch_bytes).sum::<usize>() > bytes_max {
                self.deliver(self.through)?;
            }
            if Instant::now() >= self.heartbeat_at {
                break;
            }
        }
        Ok(())
    }

    fn deliver(&mut self, through: CommitId) -> Result<()> {
        let held = std::mem::take(&mut self.held);
        let rows = held.first().map(|first| concat_batches(first.schema_ref(), &held)).transpose()?;
        let is_part = through == self.through;
        if rows.is_some() && is_part && !self.is_in_parts {
            // The progress so far is announced first, or the part would seem to complete a commit.
            self.ready.push_back(Delivery { rows: None, through });
        }
        // The end of a commit that came in parts is announced even if no row is left of it.
        if rows.is_some() || (self.is_in_parts && !is_part) {
            self.is_in_parts = is_part;
            self.ready.push_back(Delivery { rows, through });
        }
        self.through = through;
        Ok(())
    }
}

/// The first commit at which a table can no longer be read as the subscription planned, and why.
fn end_of(table: &Table, head: &Head) -> Option<(CommitId, Error)> {
    let later = head
        .definitions
        .versions(table.id)
        .skip_while(|(_, other)| other.history() != table.history() || other.revision() < table.revision());
    let changed = later.into_iter().find(|(_, other)| !other.extends(table)).map(|(since, _)| since);
    let (commit, what) = match (changed, head.definitions.dropped(table.id)) {
        (Some(commit), _) if table.is_register() => (commit, "lost a column or changed the type of one"),
        (Some(commit), _) => (commit, "lost columns or changed its key"),
        (None, dropped) => (dropped?, "was dropped"),
    };
    let message = format!("{} {what} in commit {commit}, which ends the subscription.", table.name);
    Some((commit, Error::new(ErrorKind::Precondition, message)))
}
