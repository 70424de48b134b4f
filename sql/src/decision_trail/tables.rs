//! The server's own reads and writes of the trail's tables.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Fields, Schema};
use arrow::json::{ArrayWriter, ReaderBuilder};
use asofdb_catalog::commit::{Change, Commit, ReadSet};
use asofdb_catalog::definitions::removals::Erasure;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Identity, Principal, Privilege};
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
use crate::write::Transaction;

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
    #[serde(default)]
    pub accept_changed: bool,
    /// It is one if the kind does not say.
    pub approvals_needed: Option<usize>,
    /// Those whose approvals stand.
    #[serde(default)]
    pub approvers: Vec<String>,
    #[serde(default)]
    is_erased: bool,
    pub agent_owner: Option<String>,
    pub token_issuer: Option<String>,
}

/// The columns that each later event of a proposal has.
#[derive(Serialize)]
pub(crate) struct Event<'a, T> {
    pub proposal_id: i64,
    pub kind: &'a str,
    pub proposer_id: CommitId,
    #[serde(flatten)]
    pub rest: T,
}

impl Proposal {
    pub(crate) async fn find(context: &Arc<Context>, id: i64, at: CommitId) -> Result<Option<Self>> {
        Ok(select(context, &format!("SELECT * FROM system.inbox WHERE proposal_id = {id}"), at).await?.pop())
    }

    /// Finds a proposal. One that `principal` cannot see in the inbox gives the same error as one that does not exist.
    pub(super) async fn seen_by(context: &Arc<Context>, principal: &Principal, id: i64, at: CommitId) -> Result<Self> {
        let found = Self::find(context, id, at).await?;
        found.filter(|own| own.is_seen_by(context, principal)).ok_or_else(|| Self::missing(principal, id))
    }

    pub(super) fn is_seen_by(&self, context: &Context, principal: &Principal) -> bool {
        let definitions = context.store().head().definitions;
        let sees_all =
            definitions.live(TableId::INBOX).is_ok_and(|inbox| definitions.allows(principal, Privilege::Select, inbox));
        sees_all || self.is_by(principal) || principal.proposal_kinds().any(|kind| kind == self.kind)
    }

    pub(super) fn missing(principal: &Principal, id: i64) -> Error {
        match principal.is_auditor() {
            true => Error::not_found(format!("There is no proposal {id}. system.inbox lists them.")),
            false => Error::denied(format!("There is no proposal {id} that {} has a right to.", principal.name())),
        }
    }

    pub(super) fn is_by(&self, principal: &Principal) -> bool {
        self.proposer_id == principal.identity.since
    }

    pub(super) fn grants(&self, principal: &Principal, privilege: Privilege) -> bool {
        principal.may(privilege, &self.kind)
    }

    pub(super) fn proposer(&self) -> Identity {
        Identity { name: self.proposer.clone(), since: self.proposer_id }
    }

    /// Format version 1 did not note which proposals an erasure changed, only the commits among which they lie.
    pub(crate) fn is_erased(&self, context: &Context) -> bool {
        let (definitions, own) = (context.store().head().definitions, self.proposed_commit);
        let may_hold_it = |erasure: &Erasure| {
            erasure.table == TableId::PROPOSALS
                && (erasure.first == own || (erasure.row_count > 1 && (erasure.first..=erasure.through).contains(&own)))
        };
        let mut earlier = definitions.erasures().iter().filter(|(commit, _)| *commit < definitions.last_upgrade());
        self.is_erased || earlier.any(|(_, erasure)| may_hold_it(erasure))
    }

    /// It is not open once it has lapsed, even before the commit that records that.
    pub(crate) fn check_open(&self, context: &Context) -> Result<()> {
        let (now, definitions) = (context.store().now(), context.store().head().definitions);
        let what = match (self.status.as_str(), &self.closed_by) {
            ("open" | "erased", _) if self.is_erased(context) => "was erased".to_owned(),
            ("open" | "withdrawn", None) if definitions.access().current(&self.proposer()).is_none() => {
                format!("is closed, since {} was dropped", self.proposer)
            }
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

/// Runs `sql` as the admin. So it must be the server's own text, with nothing of a user's in it but numbers and quoted names.
pub(crate) async fn each_batch(
    context: &Arc<Context>,
    sql: &str,
    at: CommitId,
    mut each: impl FnMut(RecordBatch) -> Result<()>,
) -> Result<()> {
    let admin = context.store().logins().admin()?;
    let point = Point { commit: at, time: context.store().now(), origin: Origin::Version };
    let scope = context.scope_at(&Caller::new(admin.clone(), Arc::default()), point)?;
    let mut binder = Binder::new(context, admin.clone());
    binder.takes_what_is_there = true;
    let plan = binder.query(*stored_query(sql)?, &scope, Purpose::Read).await?;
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

pub(crate) async fn select<T: DeserializeOwned>(context: &Arc<Context>, sql: &str, at: CommitId) -> Result<Vec<T>> {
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
    let mut decoder = ReaderBuilder::new(Arc::new(schema)).with_batch_size(rows.len().max(1)).build_decoder()?;
    decoder.serialize(rows)?;
    let mut appender = context.store().tables().appender(table, first_seq);
    if let Some(batch) = decoder.flush()? {
        appender.push(batch.columns().to_vec().into()).await?;
    }
    appender.finish().await
}

/// For a commit that must fail if any of these proposals has moved on since `at`.
pub(crate) fn unchanged(context: &Context, ids: impl IntoIterator<Item = i64>, at: CommitId) -> Result<ReadSet> {
    let ids: ArrayRef = Arc::new(Int64Array::from_iter_values(ids));
    Ok(ReadSet { at, keys: vec![(register(context, TableId::INBOX)?, vec![ids])], ..ReadSet::default() })
}

/// Adds rows of the trail to a commit that also does other things.
pub(crate) async fn record<T: Serialize>(
    context: &Context,
    transaction: &mut Transaction<'_>,
    table: TableId,
    values: &[T],
) -> Result<()> {
    rows(context, table, transaction.next_seq(), values).await.map(|rows| transaction.push(Change::Append(rows)))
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

    pub(super) async fn commit(
        self,
        actor: Option<&Arc<Principal>>,
        kind: &'static str,
        reads: Vec<ReadSet>,
    ) -> Result<CommitId> {
        self.context
            .store()
            .commits()
            .commit(Commit { actor: actor.cloned(), kind, changes: self.changes, reads, at: None })
            .await
    }
}
