//! A declared kind of proposal at work: checking a payload, and running the kind's queries for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::proposal_kind::{CHANGE, ProposalKind};
use asofdb_catalog::json::{JsonRow, json_texts};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::conform::conform;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::{Condition, Principal, Privilege, Securable};
use asofdb_catalog::model::table::BoundQuery;
use datafusion::common::ScalarValue;

use super::propose::Draft;
use super::rerun::{Planned, or_else};
use super::tables::Proposal;
use crate::bind::Binder;
use crate::context::Context;
use crate::parse::stored_query;
use crate::session::Caller;
use crate::session::parameters::whole_number;
use crate::session::point::{Point, instant};
use crate::translate::scope::{Purpose, Scope};
use crate::write::Transaction;
use crate::write::proposal_kind::payload_row;

/// A kind as it was when one proposal was made, with that proposal's payload.
pub(super) struct Declared<'a> {
    context: &'a Arc<Context>,
    name: String,
    kind: Arc<ProposalKind>,
    payload: RecordBatch,
}

fn typed_payload(name: &str, kind: &ProposalKind, (text, zone): (Option<&str>, &str)) -> Result<RecordBatch> {
    let wrong = |problem: String| {
        let columns: Vec<String> =
            kind.columns.iter().map(|column| format!("{} {}", column.name, column.kind)).collect();
        Error::invalid(format!(
            "The payload does not fit the kind {name}: {problem}. It is a JSON object of {}.",
            columns.join(", ")
        ))
    };
    // A kind with no columns says nothing of its payload.
    let JsonRow(entries) = JsonRow::parse(text.filter(|_| !kind.columns.is_empty()).unwrap_or("{}"))
        .map_err(|cause| wrong(cause.to_string()))?;
    if let Some((key, _)) = entries.iter().find(|(key, _)| !kind.columns.iter().any(|column| column.name == *key)) {
        return Err(wrong(format!("there is no column {key:.80}")));
    }
    let typed = |column: &Column| {
        let value =
            entries.iter().find(|(key, _)| *key == column.name).map_or(&serde_json::Value::Null, |(_, value)| value);
        if (value.is_array() || value.is_object()) && !column.kind.is_nested() && column.kind != ColumnType::Json {
            return Err(wrong(format!("column {} takes one value, not a list or an object", column.name)));
        }
        let texts = json_texts(&[value], &column.kind)
            .map_err(|(_, problem)| wrong(format!("column {} {problem}", column.name)))?;
        conform(&texts, column, zone).map_err(|bad| wrong(bad.to_string()))
    };
    payload_row(&kind.columns, kind.columns.iter().map(typed).collect::<Result<Vec<_>>>()?.into_iter())
}

/// Once any kind is declared, one that nobody was granted to decide is taken for a mistake.
fn check_is_known(definitions: &Definitions, proposer: &Principal, name: &str, at: CommitId) -> Result<()> {
    let grants = definitions.access().all_holdings().flat_map(|(_, own)| own.grants.keys());
    let decided = grants.filter_map(|grant| match grant {
        (Privilege::Approve, Securable::Proposal(kind)) if kind != CHANGE => Some(kind.as_str()),
        _ => None,
    });
    let mut known: BTreeSet<&str> = decided.collect();
    if name == CHANGE || known.contains(name) || definitions.proposal_kinds(at).next().is_none() {
        return Ok(());
    }
    known.extend(definitions.proposal_kinds(at).map(|(name, _)| name));
    known.retain(|name| definitions.proposal_kind(name, at).is_none() || proposer.may(Privilege::Propose, name));
    let list = if known.is_empty() { "none".to_owned() } else { Vec::from_iter(known).join(", ") };
    Err(Error::invalid(format!(
        "There is no proposal kind '{name}', so nobody would decide this. {} can propose: {list}.",
        proposer.name()
    )))
}

impl<'a> Declared<'a> {
    /// `payload` comes with the proposer's time zone.
    fn new(context: &'a Arc<Context>, name: &str, payload: (Option<&str>, &str), at: CommitId) -> Result<Option<Self>> {
        let Some(kind) = context.store().head().definitions.proposal_kind(name, at).cloned() else { return Ok(None) };
        Ok(Some(Self { context, payload: typed_payload(name, &kind, payload)?, name: name.to_owned(), kind }))
    }

    /// `None` if the kind was not declared then.
    pub(super) fn of(context: &'a Arc<Context>, proposal: &Proposal) -> Result<Option<Self>> {
        Self::new(context, &proposal.kind, (proposal.payload.as_deref(), &proposal.time_zone), proposal.proposed_commit)
    }

    /// Checks that the proposer may make this proposal.
    pub(super) fn for_proposing(
        context: &'a Arc<Context>,
        caller: &Caller,
        draft: &Draft,
        at: CommitId,
    ) -> Result<Option<Self>> {
        let (definitions, name, proposer) = (context.store().head().definitions, &draft.kind, &caller.principal);
        match definitions.proposal_kind(name, at) {
            None => check_is_known(&definitions, proposer, name, at).map(|()| None),
            Some(_) if proposer.may(Privilege::Propose, name) => {
                Self::new(context, name, (draft.payload.as_deref(), caller.zone()), at)
            }
            Some(_) => {
                Err(Error::denied(format!("{} has no PROPOSE on proposals of the kind '{name}'.", proposer.name())))
            }
        }
    }

    pub(super) fn has_condition(&self) -> bool {
        self.kind.holds_while.is_some()
    }

    pub(super) fn carries_out(&self) -> bool {
        self.kind.carry_out.is_some()
    }

    fn scope(&self, query: &BoundQuery, at: Point) -> Result<Scope> {
        let definitions = self.context.store().head().definitions;
        // Its last rows would pass for today's.
        if self.kind.tables().any(|table| definitions.dropped(table).is_some_and(|dropped| dropped <= at.commit)) {
            return Err(Error::invalid("A table that it uses was dropped."));
        }
        let gone = || {
            let message = format!(
                "The kind {} runs with the rights of its creator, who was dropped. An admin can take it over by CREATE OR REPLACE.",
                self.name
            );
            Error::new(ErrorKind::Precondition, message)
        };
        let owner = definitions.owner_of_kind(&self.name).ok_or_else(gone)?.clone();
        Ok(Scope { payload: Some(self.payload.clone()), ..self.context.stored_scope(query, owner, at)? })
    }

    async fn plan(&self, query: &BoundQuery, at: Point) -> Result<Planned> {
        self.plan_in(query, self.scope(query, at)?).await
    }

    async fn plan_in(&self, query: &BoundQuery, scope: Scope) -> Result<Planned> {
        let mut binder = Binder::new(self.context, scope.reader.clone());
        (binder.is_nested, binder.subject) = (true, Some(scope.caller.clone()));
        let plan = binder.query(*stored_query(&query.sql)?, &scope, Purpose::Read).await?;
        Ok(Planned::new(plan, scope.planner, scope.reader, &binder.footprint))
    }

    /// The cause of a failure may quote what only the kind's creator can read.
    fn failure(&self, clause: &str, cause: Error, is_shown: bool) -> Error {
        let what = format!("The {clause} of the kind {} fails for this proposal", self.name);
        match or_else(Err(cause.clone()), ()) {
            Ok(()) if is_shown => Error::new(ErrorKind::Precondition, format!("{what}: {cause}")),
            Ok(()) => Error::new(ErrorKind::Precondition, format!("{what}. An admin who tries it sees the cause.")),
            Err(error) => error,
        }
    }

    async fn value(&self, clause: &str, query: &BoundQuery, at: Point) -> Result<ScalarValue> {
        let rows = async { self.plan(query, at).await?.collect(self.context).await };
        let rows = rows.await.map_err(|cause| self.failure(clause, cause, query.tables.is_empty()))?;
        let first = rows.iter().flatten().find(|batch| batch.num_rows() > 0);
        Ok(first.map(|batch| ScalarValue::try_from_array(batch.column(0), 0)).transpose()?.unwrap_or(ScalarValue::Null))
    }

    pub(super) async fn approvals_needed(&self, at: Point) -> Result<usize> {
        let Some(query) = &self.kind.approvals else { return Ok(1) };
        let count =
            whole_number(&self.value("APPROVALS", query, at).await?).and_then(|count| usize::try_from(count).ok());
        let wrong =
            || format!("The APPROVALS of the kind {} gives no number of 1 or more for this payload.", self.name);
        count.filter(|count| *count > 0).ok_or_else(|| Error::invalid(wrong()))
    }

    pub(super) async fn end_of_validity(&self, at: Point) -> Result<Option<Timestamp>> {
        let Some(query) = &self.kind.valid_for else { return Ok(None) };
        let query = BoundQuery { sql: format!("SELECT now() + ({}\n)", query.sql), ..query.clone() };
        let end = Some(self.value("VALID FOR", &query, at).await?).filter(|end| !end.is_null());
        let wrong = || format!("The VALID FOR of the kind {} gives no time to come for this payload.", self.name);
        let end = end.map(|end| instant(&end, &query.time_zone)).transpose()?;
        end.filter(|end| *end > at.time).map(Some).ok_or_else(|| Error::invalid(wrong()))
    }

    /// Whether `HOLDS WHILE` gives at least one row, and only true. Also gives the tables that it reads.
    pub(super) async fn holds(&self, at: Point) -> Result<(bool, BTreeSet<TableId>)> {
        let Some(query) = &self.kind.holds_while else { return Ok((true, BTreeSet::new())) };
        or_else(async { self.plan(query, at).await?.evaluate(self.context).await }.await, (false, BTreeSet::new()))
    }

    /// Whether one of an approver's limits is true of the payload. One that fails is not.
    pub(super) async fn is_within(&self, limits: &[Arc<Condition>], approver: &Principal, at: Point) -> Result<bool> {
        let definitions = self.context.store().head().definitions;
        for Condition { query, .. } in limits.iter().map(Arc::as_ref) {
            let Some(granter) = definitions.access().current(&query.creator) else { continue };
            let scope = self.context.stored_scope(query, granter.clone(), at)?;
            let scope = Scope { payload: Some(self.payload.clone()), caller: Arc::new(approver.clone()), ..scope };
            let holds = async { Ok(self.plan_in(query, scope).await?.evaluate(self.context).await?.0) };
            if or_else(holds.await, false)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Adds the rows of `CARRY OUT` to the commit of the last approval.
    pub(super) async fn carry_out(&self, transaction: &mut Transaction<'_>, approver: &Principal) -> Result<()> {
        let Some(insertion) = &self.kind.carry_out else { return Ok(()) };
        let point = transaction.scope().point;
        let insert =
            async { transaction.insert_approved(&self.name, insertion, self.scope(&insertion.query, point)?).await };
        insert.await.map_err(|cause| self.failure("CARRY OUT", cause, approver.is_admin()))
    }
}
