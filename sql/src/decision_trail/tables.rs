//! The server's own reads and writes of the trail's tables.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Fields, Schema};
use arrow::json::{ArrayWriter, ReaderBuilder};
use asofdb_catalog::commit::{Change, Commit, ReadSet};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Principal, Privilege, Securable};
use asofdb_catalog::model::table::Table;
use asofdb_catalog::register::rows::Rows;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bind::Binder;
use crate::context::Context;
use crate::parse::stored_query;
use crate::session::Caller;
use crate::session::point::{Origin, Point};
use crate::translate::scope::Purpose;

/// What the server needs of a row of `system.inbox`.
#[derive(Deserialize)]
pub(crate) struct Proposal {
    pub proposal_id: i64,
    pub proposer: String,
    pub proposer_id: CommitId,
    pub kind: String,
    pub payload: Option<String>,
    pub diff: Option<String>,
    pub dry_run: Option<String>,
    pub read_ids: Vec<i64>,
    pub holds_while: Option<String>,
    pub expires_at: Option<Timestamp>,
    pub default_schema: String,
    pub time_zone: String,
    pub status: String,
    pub proposed_commit: CommitId,
    pub closed_by: Option<String>,
    pub carried_out_commit: Option<CommitId>,
}

/// The columns that each later event of a proposal has.
#[derive(Serialize)]
pub(crate) struct Event<'a, T> {
    proposal_id: i64,
    kind: &'a str,
    proposer_id: CommitId,
    #[serde(flatten)]
    rest: T,
}

impl Proposal {
    pub(super) async fn find(context: &Arc<Context>, id: i64, at: CommitId) -> Result<Option<Self>> {
        Ok(select(context, &format!("SELECT * FROM system.inbox WHERE proposal_id = {id}"), at).await?.pop())
    }

    /// Finds a proposal. One that `principal` cannot see in the inbox gives the same error as one that does not exist.
    pub(super) async fn seen_by(context: &Arc<Context>, principal: &Principal, id: i64, at: CommitId) -> Result<Self> {
        let definitions = context.store().head().definitions;
        let sees_all = definitions.allows(principal, Privilege::Select, definitions.live(TableId::INBOX)?);
        let is_seen = |proposal: &Self| {
            sees_all || proposal.is_by(principal) || principal.proposal_kinds().any(|kind| kind == proposal.kind)
        };
        Self::find(context, id, at).await?.filter(is_seen).ok_or_else(|| Self::missing(principal, id))
    }

    pub(super) fn missing(principal: &Principal, id: i64) -> Error {
        match principal.is_admin() {
            true => Error::not_found(format!("There is no proposal {id}. system.inbox lists them.")),
            false => Error::denied(format!("There is no proposal {id} that {} has a right to.", principal.name())),
        }
    }

    pub(super) fn is_by(&self, principal: &Principal) -> bool {
        self.proposer_id == principal.identity.since
    }

    pub(super) fn grants(&self, principal: &Principal, privilege: Privilege) -> bool {
        principal.is_admin() || principal.granted(privilege, Securable::Proposal(self.kind.clone())).is_some()
    }

    pub(crate) fn check_open(&self, now: Timestamp) -> Result<()> {
        let what = match (self.status.as_str(), &self.closed_by) {
            ("open", _) if self.expires_at.is_none_or(|end| now < end) => return Ok(()),
            ("open" | "expired", _) => "has expired".to_owned(),
            (status, Some(name)) => format!("was {status} by {name} already"),
            (status, None) => format!("is {status}"),
        };
        Err(Error::new(ErrorKind::Precondition, format!("Proposal {} {what}.", self.proposal_id)))
    }

    pub(crate) fn event<T>(&self, rest: T) -> Event<'_, T> {
        Event { proposal_id: self.proposal_id, kind: &self.kind, proposer_id: self.proposer_id, rest }
    }
}

/// Runs `sql` as the admin. So it must be the server's own text, with nothing of a user's in it but numbers.
pub(crate) async fn each_batch(
    context: &Arc<Context>,
    sql: &str,
    at: CommitId,
    mut each: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let admin = context.store().logins().admin()?;
    let point = Point { commit: at, time: context.store().now(), origin: Origin::Version };
    let scope = context.scope_at(&Caller::new(admin.clone(), Arc::default()), point)?;
    let plan = Binder::new(context, admin.clone()).query(*stored_query(sql)?, &scope, Purpose::Read).await?;
    context.run(&admin, &scope.planner, &plan, |batch| each(batch).map(|()| true)).await
}

pub(super) async fn batches(context: &Arc<Context>, sql: &str, at: CommitId) -> Result<Vec<RecordBatch>> {
    let mut all = Vec::new();
    let keep = |batch| {
        all.push(batch);
        Ok(())
    };
    each_batch(context, sql, at, keep).await.map(|()| all)
}

pub(super) async fn select<T: DeserializeOwned>(context: &Arc<Context>, sql: &str, at: CommitId) -> Result<Vec<T>> {
    let mut writer = ArrayWriter::new(Vec::new());
    for batch in batches(context, sql, at).await? {
        let times_as_numbers = |column: &ArrayRef| match column.data_type() {
            DataType::Timestamp(..) => cast(column, &DataType::Int64),
            _ => Ok(column.clone()),
        };
        let columns = batch.columns().iter().map(times_as_numbers).collect::<Result<Vec<_>, _>>()?;
        writer.write(&RecordBatch::try_from_iter(
            batch.schema_ref().fields().iter().map(|field| field.name()).zip(columns),
        )?)?;
    }
    writer.finish()?;
    Ok(serde_json::from_slice(&writer.into_inner())?)
}

pub(crate) fn register(context: &Context, id: TableId) -> Result<Arc<Table>> {
    context.store().head().definitions.live(id).cloned()
}

/// Takes each column from the field of the same name. `first_seq` is how many rows the commit has already.
pub(crate) async fn rows<T: Serialize>(context: &Context, id: TableId, first_seq: i64, rows: &[T]) -> Result<Rows> {
    let table = register(context, id)?;
    let schema = Schema::new(table.user_columns().iter().map(Column::field).collect::<Fields>());
    let mut decoder = ReaderBuilder::new(Arc::new(schema)).build_decoder()?;
    decoder.serialize(rows)?;
    let mut appender = context.store().tables().appender(table, first_seq);
    if let Some(batch) = decoder.flush()? {
        appender.push(batch.columns().to_vec().into()).await?;
    }
    appender.finish().await
}

/// The tables that decide which proposals are open, as read at `at`. A commit with this set fails if they have changed.
pub(crate) fn proposals_at(at: CommitId) -> ReadSet {
    ReadSet { at, tables: [TableId::PROPOSALS, TableId::DECISIONS, TableId::CLOSURES].into(), ..ReadSet::default() }
}

/// One commit to the trail.
pub(super) struct Entry<'a> {
    context: &'a Context,
    changes: Vec<Change>,
    row_count: i64,
}

impl<'a> Entry<'a> {
    pub(super) fn new(context: &'a Context) -> Self {
        Self { context, changes: Vec::new(), row_count: 0 }
    }

    pub(super) fn push(&mut self, rows: Rows) {
        self.row_count += rows.count();
        self.changes.push(Change::Append(rows));
    }

    pub(super) async fn add<T: Serialize>(&mut self, table: TableId, values: &[T]) -> Result<()> {
        rows(self.context, table, self.row_count, values).await.map(|rows| self.push(rows))
    }

    /// With `checked_at`, the commit fails if any proposal has been made or closed since then. `Trail::desk` nearly always
    /// prevents that, but a commit can outlive the lock if its caller left or its outcome was unknown.
    pub(super) async fn commit(
        self,
        actor: Option<&Arc<Principal>>,
        kind: &'static str,
        checked_at: Option<CommitId>,
    ) -> Result<CommitId> {
        let reads = checked_at.map(proposals_at).into_iter().collect();
        self.context
            .store()
            .commits()
            .commit(Commit { actor: actor.cloned(), kind, changes: self.changes, reads, at: None })
            .await
    }
}
