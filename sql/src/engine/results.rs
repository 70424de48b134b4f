//! Results that are fixed to their commits, whenever they are fetched.

use asofdb_catalog::model::batch::slices;
use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use asofdb_catalog::model::batch::batch_bytes;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Limits;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::scan::subscription::Delivery;
use asofdb_catalog::state::history::feed::Feed;
use datafusion::logical_expr::LogicalPlan;
use futures::FutureExt;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use super::Engine;
use super::open::Usage;
use crate::bind::Points;
use crate::context::Held;
use crate::decision_trail::receipt::Recorder;
use crate::optimize::key_read::KeyRead;
use crate::optimize::planner::Planner;
use crate::parse::kind::StatementKind;
use crate::session::jobs::{Cursor, Running, send_all};

const PIECE_BYTES: usize = 4 << 20;

/// A result that is planned, and is worked out when it is fetched.
pub struct Query(Source);

enum Source {
    Ready(RecordBatch),
    Pending(Box<Pending>),
}

pub(crate) struct Pending {
    pub engine: Arc<Engine>,
    /// The sender, with the rights that it had when the query was planned.
    pub principal: Arc<Principal>,
    pub sql: Arc<str>,
    /// The commit that it reads, or after which a subscription begins.
    pub commit: CommitId,
    pub tables: BTreeSet<TableId>,
    pub points: Points,
    pub work: Work,
    /// Makes the receipt, if an agent reads a table.
    pub recorder: Option<Recorder>,
    /// Of its transaction, which is not idle while its client waits for rows.
    pub(super) usage: Option<Arc<Usage>>,
}

/// What must run to give a pending result its rows.
pub(crate) enum Work {
    Plan {
        plan: Box<LogicalPlan>,
        planner: Arc<Planner>,
        /// Whether it waits for a turn to run. An admin must be able to read `system.queries` even when all turns are taken.
        needs_turn: bool,
        /// Whether it reads, through a view, a table that its sender must not know of.
        has_hidden_tables: bool,
        held: Held,
    },
    Key(KeyRead, Held),
    Subscription {
        schema: SchemaRef,
        feed: Feed,
        after: CommitId,
        last: CommitId,
    },
}

/// Says whether rows that were worked out earlier may still be sent.
pub struct Clearance(Arc<Engine>, Arc<Principal>, Arc<Cursor>);

impl Clearance {
    /// Fails after an erasure in what they were read from, or once their reader has lost a right.
    pub fn check(&self) -> Result<()> {
        let Self(engine, principal, cursor) = self;
        engine.store().logins().check_unrestricted(principal)?;
        engine.store().head().definitions.access().check_policies(principal, &cursor.tables)?;
        cursor.ending.get().cloned().map_or(Ok(()), Err)
    }
}

/// Some rows of a result.
pub struct Part {
    pub rows: RecordBatch,
    /// In a subscription, the commit up to which all rows have now been given.
    pub through_commit: Option<CommitId>,
    /// The receipt that covers these rows.
    pub read_id: Option<i64>,
}

pub(crate) type Parts = BoxStream<'static, Result<Part>>;

impl From<RecordBatch> for Part {
    fn from(rows: RecordBatch) -> Self {
        Self { rows, through_commit: None, read_id: None }
    }
}

impl From<RecordBatch> for Query {
    fn from(batch: RecordBatch) -> Self {
        Self(Source::Ready(batch))
    }
}

impl From<Pending> for Query {
    fn from(pending: Pending) -> Self {
        Self(Source::Pending(Box::new(pending)))
    }
}

impl Query {
    pub fn schema(&self) -> SchemaRef {
        match &self.0 {
            Source::Ready(batch) => batch.schema(),
            Source::Pending(pending) => match &pending.work {
                Work::Plan { plan, .. } => plan.schema().inner().clone(),
                Work::Key(KeyRead { schema, .. }, _) | Work::Subscription { schema, .. } => schema.clone(),
            },
        }
    }

    pub(super) fn within(mut self, usage: Arc<Usage>) -> Self {
        if let Source::Pending(pending) = &mut self.0 {
            pending.usage = Some(usage);
        }
        self
    }

    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.0, Source::Ready(_))
    }

    pub fn is_subscription(&self) -> bool {
        matches!(&self.0, Source::Pending(pending) if matches!(pending.work, Work::Subscription { .. }))
    }

    /// The id of the result's receipt. `None` for a subscription, where each delivery has a receipt of its own.
    pub fn read_id(&self) -> Option<i64> {
        let Source::Pending(pending) = &self.0 else { return None };
        pending.recorder.as_ref().filter(|_| !self.is_subscription()).map(Recorder::read_id)
    }

    pub(crate) fn commit(&self) -> Option<CommitId> {
        if let Source::Pending(pending) = &self.0 { Some(pending.commit) } else { None }
    }

    pub(crate) fn points(&self) -> Points {
        if let Source::Pending(pending) = &self.0 { pending.points.clone() } else { Points::default() }
    }

    /// For a way in that keeps rows between its client's requests. It is taken before `run`.
    pub fn clearance(&self) -> Option<Clearance> {
        let Source::Pending(pending) = &self.0 else { return None };
        let Pending { engine, principal, tables, .. } = &**pending;
        Some(Clearance(engine.clone(), principal.clone(), engine.context.jobs.cursor(tables.clone())))
    }

    /// Dropping the stream stops the work.
    pub fn run(self) -> Result<Parts> {
        let after = self.commit().filter(|_| self.is_subscription());
        Ok(match (self.start()?, after) {
            ((parts, None), _) => parts,
            ((parts, Some(recorder)), None) => record_result(parts, recorder),
            ((parts, Some(recorder)), Some(after)) => record_deliveries(parts, recorder, after),
        })
    }

    pub(crate) fn start(self) -> Result<(Parts, Option<Recorder>)> {
        let kind = if self.is_subscription() { StatementKind::Subscribe } else { StatementKind::Query };
        let Pending { engine, principal, sql, tables, work, recorder, usage, .. } = match self.0 {
            Source::Ready(batch) => return Ok((stream::iter([Ok(batch.into())]).boxed(), None)),
            Source::Pending(pending) => *pending,
        };
        let running = engine.context.jobs.start(engine.store(), &principal, kind, sql)?;
        *running.job.tables.lock() = tables;
        let own = engine.clone();
        let parts = running.stream(engine.store(), move |running, sender| {
            async move { work.send(&own, running, sender).await }.boxed()
        });
        let Some(usage) = usage else { return Ok((parts, recorder)) };
        let watched = stream::unfold((parts, usage), async |(mut parts, usage)| {
            let _busy = usage.busy();
            Some((parts.next().await?, (parts, usage)))
        });
        Ok((watched.boxed(), recorder))
    }
}

/// Records a result as it is sent. It reads one batch ahead, so that the receipt is finished before the last batch leaves,
/// and a client that has all the rows can cite them at once.
fn record_result(parts: Parts, mut recorder: Recorder) -> Parts {
    recorder.begin();
    let parts = parts.try_filter(|part| std::future::ready(part.rows.num_rows() > 0)).boxed();
    let recorded = stream::try_unfold(Some((parts, recorder, None)), async |state| {
        let Some((mut parts, mut recorder, ahead)) = state else { return Ok(None) };
        let part = if ahead.is_some() { ahead } else { parts.try_next().await? };
        let Some(mut part) = part else { return recorder.finish(false).map(|()| None) };
        let ahead = parts.try_next().await?;
        recorder.add(&part.rows)?;
        part.read_id = Some(recorder.read_id());
        match ahead {
            Some(_) => recorder.note_so_far().map(|()| Some((part, Some((parts, recorder, ahead))))),
            None => recorder.finish(false).map(|()| Some((part, None))),
        }
    });
    recorded.boxed()
}

fn record_deliveries(parts: Parts, recorder: Recorder, after: CommitId) -> Parts {
    let recorded = stream::try_unfold((parts, recorder, after), async |(mut parts, mut recorder, before)| {
        let Some(mut part) = parts.try_next().await.inspect_err(|_| recorder.begin())? else { return Ok(None) };
        let through = part.through_commit.unwrap_or(before);
        recorder.add(&part.rows)?;
        if through > before {
            part.read_id = recorder.deliver(through, false).await?;
        } else if part.rows.num_rows() > 0 {
            recorder.reach(through.next());
            recorder.note_so_far()?;
            part.read_id = Some(recorder.read_id());
        }
        Ok(Some((part, (parts, recorder, through))))
    });
    recorded.boxed()
}

impl Work {
    async fn send(self, engine: &Engine, running: &mut Running, sender: &mpsc::Sender<Option<Part>>) -> Result<()> {
        let (job, is_subscription) = (running.job.clone(), matches!(self, Self::Subscription { .. }));
        let parts: Parts = match self {
            Self::Plan { plan, planner, needs_turn, has_hidden_tables, held: _held } => {
                if needs_turn {
                    running.take_turn(engine.store()).await?;
                }
                let shown = move |error: Error| match error.kind() {
                    ErrorKind::Stalled if has_hidden_tables => Error::new(
                        ErrorKind::Stalled,
                        "A table that this query rests on could not process an event, so this answer may be wrong. An admin who runs the query sees which.",
                    ),
                    _ => error,
                };
                planner
                    .run(&plan, &running.job)
                    .await
                    .map_err(shown)?
                    .map_ok(Part::from)
                    .err_into()
                    .map_err(shown)
                    .boxed()
            }
            Self::Key(read, _held) => {
                running.take_turn(engine.store()).await?;
                stream::iter([Ok(read.run().await?.into())]).boxed()
            }
            Self::Subscription { schema, feed, after, last } => {
                let none = RecordBatch::new_empty(schema);
                let part = move |Delivery { rows, through }| Part {
                    rows: rows.unwrap_or_else(|| none.clone()),
                    through_commit: Some(through),
                    read_id: None,
                };
                engine.store().tables().subscribe(feed, after, last).map_ok(part).boxed()
            }
        };
        // A query's run time bounds its wait. A subscription can wait for ever, so what it holds meanwhile is counted.
        let hold = || is_subscription.then(|| engine.store().hold_for_subscriber(job.account.bytes())).transpose();
        send_all(parts.map(move |part| cut(part?)).try_flatten().boxed(), sender, hold).await
    }
}

/// Cuts a query's rows into pieces that are cheap to record and to send. Its rows may share one long text, which is copied for each then.
fn cut(part: Part) -> Result<Parts> {
    let rows = &part.rows;
    if batch_bytes(rows) <= PIECE_BYTES || part.through_commit.is_some() {
        return Ok(stream::iter([Ok(part)]).boxed());
    }
    let pieces = slices(rows, PIECE_BYTES).map(move |rows| {
        if batch_bytes(&rows) > Limits::ROW_BYTES_MAX * 2 {
            return Err(Error::exhausted(format!(
                "A row of a result may have {} MiB.",
                (Limits::ROW_BYTES_MAX * 2) >> 20
            )));
        }
        Ok(rows.into())
    });
    Ok(stream::iter(pieces).boxed())
}
