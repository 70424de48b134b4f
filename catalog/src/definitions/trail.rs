//! The tables of the decision trail. Every database has them from commit 0, as ordinary registers and state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};

use super::merge_options::MergeOptions;
use super::{Commented, DefinitionChange, Definitions};
use crate::model::column::{ColumnType, UTC};
use crate::model::error::Result;
use crate::model::ids::{CommitId, HistoryId, TableId};
use crate::model::rights::{ADMIN, Identity};
use crate::model::table::{BoundQuery, Freshness, SYSTEM_SCHEMA, Table, TableKind, TableName};

/// Users' tables count up from 1.
impl TableId {
    pub const READS: Self = Self(-1);
    pub const KEPT_READS: Self = Self(-2);
    pub const PROPOSALS: Self = Self(-3);
    pub const DECISIONS: Self = Self(-4);
    pub const CLOSURES: Self = Self(-5);
    pub const CARRY_OUTS: Self = Self(-6);
    pub const INBOX: Self = Self(-7);
    pub const DECISION_LOG: Self = Self(-8);
    pub const REJECTED: Self = Self(-9);
    pub const ACCESS_LOG: Self = Self(-10);

    pub fn is_trail(self) -> bool {
        self.0 < 0
    }
}

// In each list of columns, those after the bar are new in format version 2.
const READ: &str = "read_id actor sql parameters at_commit read_at row_count digest is_cut actor_id table_ids \
                    | default_schema time_zone after_commit";
const PROPOSAL: &str = "proposal_id proposer kind subject payload reason rule risk read_ids holds_while expires_at \
                        supersedes proposer_id default_schema time_zone diff dry_run | approvals_needed \
                        agent_owner agent_version token_issuer";
const DECISION: &str = "proposal_id decision decided_by note accept_changed kind proposer_id | judged_commit seen_commit status approvers \
     decided_identity proposed_hash unchanged_read_ids";
const INBOX: &str = "proposal_id proposer kind subject payload reason rule risk read_ids holds_while expires_at \
                     supersedes proposer_id default_schema time_zone diff dry_run status proposed_commit proposed_at \
                     closed_by closed_commit closed_at note accept_changed carried_out_by carried_out_commit \
                     carried_out_at | approvals_needed approvers judged_commit seen_commit status_commit is_erased \
                     agent_owner agent_version token_issuer decided_identity";
/// The inbox's columns that each change of status sets anew, so that reopening a proposal can clear them.
const OF_STATUS: &str = "status, closed_by, closed_commit, closed_at, note, accept_changed, approvers, judged_commit, seen_commit, decided_identity";
/// Version 1 used the inbox's own id. Its history had other columns, and the migration drops it.
const INBOX_HISTORY: HistoryId = HistoryId(-107);

/// Each event repeats its proposal's `kind` and `proposer_id`, which decide who may see it.
const REGISTERS: [(TableId, &str, &str, &str); 6] = [
    (TableId::READS, "reads", READ, "A receipt for each read by an agent."),
    (
        TableId::KEPT_READS,
        "kept_reads",
        "read_id receipt arrow_ipc",
        "The rows of cited reads. Read them with evidence_rows.",
    ),
    (TableId::PROPOSALS, "proposals", PROPOSAL, "Each proposal, as it was made."),
    (TableId::DECISIONS, "decisions", DECISION, "Each approval and rejection, and each approval that was taken back."),
    (
        TableId::CLOSURES,
        "closures",
        "proposal_id status closed_by kind proposer_id | is_erased",
        "Each proposal that was withdrawn, superseded or erased, or that expired.",
    ),
    (
        TableId::CARRY_OUTS,
        "carry_outs",
        "proposal_id carried_out_by kind proposer_id",
        "Each proposal that was carried out.",
    ),
];

const REJECTED: &str = "source cause topic _partition _offset _source_time _key value headers";

const ACCESS_LOG: &str = "occurred_at event principal verified_identity kind sql message count changed_commit";

const INBOX_FEEDS: &str = "
    SELECT *, 'open' AS status, _commit AS status_commit, _commit AS proposed_commit, _recorded_at AS proposed_at
    FROM proposals
    UNION ALL BY NAME
    SELECT proposal_id, coalesce(status, decision) AS status, _commit AS status_commit,
           note, accept_changed, approvers, judged_commit, seen_commit, decided_identity,
           CASE WHEN status IS DISTINCT FROM 'open' THEN decided_by END AS closed_by,
           CASE WHEN status IS DISTINCT FROM 'open' THEN _commit END AS closed_commit,
           CASE WHEN status IS DISTINCT FROM 'open' THEN _recorded_at END AS closed_at
    FROM decisions
    UNION ALL BY NAME
    SELECT proposal_id, status, CASE WHEN status IS NOT NULL THEN _commit END AS status_commit, is_erased,
           closed_by, _commit AS closed_commit, _recorded_at AS closed_at
    FROM closures
    UNION ALL BY NAME
    SELECT proposal_id, carried_out_by, _commit AS carried_out_commit, _recorded_at AS carried_out_at FROM carry_outs";

const DECISION_LOG: &str = "
    SELECT proposal_id, proposer, kind, subject, payload, reason, rule, risk, read_ids, holds_while, status,
           proposed_commit, proposed_at,
           CASE WHEN status IN ('approved', 'rejected') THEN status END AS decision,
           CASE WHEN status IN ('approved', 'rejected') THEN closed_by END AS decided_by,
           note, accept_changed,
           CASE WHEN status IN ('approved', 'rejected') THEN closed_commit END AS decided_commit,
           CASE WHEN status IN ('approved', 'rejected') THEN closed_at END AS decided_at,
           carried_out_by, carried_out_commit, carried_out_at, proposer_id,
           approvals_needed, approvers, judged_commit, seen_commit, is_erased, agent_owner, agent_version, decided_identity
    FROM inbox";

fn of_version_1(names: &str) -> &str {
    names.split_once('|').map_or(names, |(first, _)| first)
}

/// A column's name gives its type.
fn fields(names: &str) -> Fields {
    let kind = |name: &str| match name {
        "is_cut" | "is_erased" | "accept_changed" => DataType::Boolean,
        "arrow_ipc" => DataType::Binary,
        "row_count" | "count" | "supersedes" | "approvals_needed" | "_partition" | "_offset" => DataType::Int64,
        "approvers" => DataType::new_list(DataType::Utf8, true),
        _ if name.ends_with("_id") || name.ends_with("_commit") => DataType::Int64,
        _ if name.ends_with("_ids") => DataType::new_list(DataType::Int64, true),
        _ if name.ends_with("_at") || name.ends_with("_time") => ColumnType::TimestampTz.arrow(),
        _ => DataType::Utf8,
    };
    names.split_whitespace().filter(|name| *name != "|").map(|name| Field::new(name, kind(name), true)).collect()
}

fn name(table: &str) -> TableName {
    TableName { schema: SYSTEM_SCHEMA.to_owned(), table: table.to_owned() }
}

fn query(sql: String, tables: Vec<(TableName, TableId)>) -> BoundQuery {
    BoundQuery {
        sql,
        default_schema: SYSTEM_SCHEMA.to_owned(),
        time_zone: UTC.to_owned(),
        tables,
        fields: BTreeSet::new(),
        bound_at: CommitId(0),
        creator: Identity { name: ADMIN.to_owned(), since: CommitId(0) },
        is_bound_late: false,
        takes_latest: false,
        is_personal: false,
    }
}

fn inbox() -> Result<Table> {
    let columns = fields(INBOX);
    let names: Vec<&str> = columns.iter().map(|field| field.name().as_str()).collect();
    let sql = format!("SELECT {} FROM ({INBOX_FEEDS}\n)", names.join(", "));
    let sources = REGISTERS[2..].iter().map(|(id, table, ..)| (name(table), *id)).collect();
    let options = [("merge-engine", "partial-update"), ("fields.status_commit.sequence-group", OF_STATUS)];
    let options = BTreeMap::from(options.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let key = vec!["proposal_id".to_owned()];
    Ok(Table {
        id: TableId::INBOX,
        name: name("inbox"),
        columns: MergeOptions::columns(&columns, &key, &options)?,
        kind: TableKind::State {
            history: INBOX_HISTORY,
            freshness: Freshness::default(),
            key,
            options,
            query: query(sql, sources),
            materialized: None,
        },
    })
}

pub(super) fn definitions() -> Result<Vec<DefinitionChange>> {
    let (mut tables, mut widened) = (Vec::new(), Vec::new());
    for (id, table, columns, meaning) in REGISTERS {
        let first = Arc::new(Table::register(id, name(table), &fields(of_version_1(columns)), Freshness::default())?);
        if columns.contains('|') {
            widened.push(DefinitionChange::Replace(first.evolved([&first].into_iter(), &fields(columns), &[])?.into()));
        }
        tables.push((Arc::unwrap_or_clone(first), meaning));
    }
    tables.push((inbox()?, "How each proposal stands."));
    let query = query(DECISION_LOG.to_owned(), vec![(name("inbox"), TableId::INBOX)]);
    let kind = TableKind::View { column_names: Vec::new(), query, is_past_open: false, added: Vec::new() };
    let log = Table { id: TableId::DECISION_LOG, name: name("decision_log"), columns: Vec::new(), kind };
    tables.push((log, "Each proposal with its decision, and the commit that carried it out."));
    let rejected = Table::register(TableId::REJECTED, name("rejected"), &fields(REJECTED), Freshness::default())?;
    tables.push((rejected, "Each record of a source that could not be read, whole."));
    let log = Table::register(TableId::ACCESS_LOG, name("access_log"), &fields(ACCESS_LOG), Freshness::default())?;
    tables.push((log, "Logins, refusals and changes of rights."));
    let changes = tables.into_iter().flat_map(|(table, meaning)| {
        let comment = DefinitionChange::Comment { on: Commented::Table(table.id), text: Some(meaning.to_owned()) };
        [DefinitionChange::Create(Arc::new(table)), comment]
    });
    Ok(changes.chain(widened).collect())
}

/// Each definition that a register of the trail has had, oldest first. No database is needed to know them.
pub fn trail_register(id: TableId) -> Result<Vec<Arc<Table>>> {
    let versions = definitions()?.into_iter().filter_map(|change| match change {
        DefinitionChange::Create(table) | DefinitionChange::Replace(table) => Some(table),
        _ => None,
    });
    Ok(versions.filter(|table| table.id == id).collect())
}

impl Definitions {
    /// The definition whose columns a query has that was stored at `bound_at`. One from before the upgrade does not see the
    /// columns that the trail gained in it.
    pub fn as_planned(&self, id: TableId, bound_at: CommitId) -> Option<Arc<Table>> {
        let (_, table) = self.version(id, bound_at)?;
        if !id.is_trail() || bound_at.0 == 0 || bound_at >= self.present_format_since {
            return Some(table.clone());
        }
        let mut first = Table::clone(self.versions(id).next()?.1);
        if id == TableId::INBOX {
            first.columns.truncate(fields(of_version_1(INBOX)).len());
        }
        Some(Arc::new(first))
    }
}
