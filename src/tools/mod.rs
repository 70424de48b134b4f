//! The tools. Each is SQL, run with the caller's rights and recorded like any other.
//!
//! They run in the server, which must be the one that cuts a result, to know what was sent.

use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::DEFAULT_SCHEMA;
use asofdb_sql::engine::Engine;
use asofdb_sql::engine::bounded::Bounds;
use asofdb_sql::parse::table_name;
use asofdb_sql::semantics::types::type_name;
use asofdb_sql::session::Caller;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::grid::{Asker, Grid, quoted_text};
use crate::json::{Numbers, json_of};

const USUAL_ROWS: usize = 100;
const WIDEST: Bounds = Bounds { rows: 1_000, bytes: 64 << 10 };
const WAIT_MAX: Duration = Duration::from_secs(50);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListTables {
    /// Only those whose name or meaning has this text.
    search: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DescribeTable {
    /// As in SQL, such as balance or sales.orders.
    table: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Query {
    /// One SELECT, in SQL much like PostgreSQL's.
    sql: String,
    /// A value for each ? in the SQL: text, a number, true, false or null.
    #[serde(default)]
    parameters: Vec<Value>,
    /// Read every table as it was then: a time such as 2026-10-21 09:14Z, a commit number or a tag.
    #[schemars(with = "Option<String>")]
    as_of: Option<Value>,
    /// 100 unless given, and at most 1,000.
    max_rows: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadChanges {
    /// A register or a state table.
    table: String,
    /// The cursor that your last call gave, to go on from there.
    cursor: Option<String>,
    /// Where to begin without a cursor. 0 is the start, and none is now.
    after_commit: Option<i64>,
    /// How long to wait if there are none yet. At most 50.
    wait_seconds: Option<f64>,
    /// 100 unless given, and at most 1,000.
    max_rows: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Propose {
    /// What sort of action it is, such as release_order. It decides who is asked. list_tables gives the declared kinds.
    kind: String,
    /// What it is about, such as "order 1042".
    subject: String,
    /// Why, in words for the person who decides.
    reason: Option<String>,
    /// What carrying it out needs. For a declared kind, a JSON object of that kind's columns.
    payload: Option<Value>,
    /// The rule that you applied.
    rule: Option<String>,
    /// low, medium or high.
    risk: Option<String>,
    /// The read_id of each read that it rests on. Without it, all reads since your last proposal are cited.
    evidence: Option<Vec<i64>>,
    /// A query that gives true for as long as the proposal is right. It is checked beside the evidence.
    holds_while: Option<String>,
    /// A time after which it can no longer be decided.
    expires_at: Option<String>,
    /// An open proposal of yours that this one replaces.
    supersedes: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CheckProposal {
    proposal_id: i64,
}

fn tool<T: JsonSchema + 'static>(name: &'static str, description: &'static str) -> Tool {
    let hints = ToolAnnotations::new().read_only(name != "propose").destructive(false).open_world(false);
    Tool::new(name, description, JsonObject::new()).with_input_schema::<T>().with_annotations(hints)
}

/// The Flight action that takes a `ToolCall` and gives the tool's result, both as JSON.
pub(crate) const TOOL_ACTION: &str = "CallTool";

/// A tool's name and its arguments, from MCP or from a Flight action.
#[derive(Serialize, Deserialize)]
pub(crate) struct ToolCall {
    pub(crate) name: String,
    pub(crate) arguments: Value,
}

pub(crate) async fn call_encoded(engine: &Arc<Engine>, caller: &Caller, body: &[u8]) -> Result<Vec<u8>> {
    let sent = serde_json::from_slice(body)
        .map_err(|cause| Error::invalid(format!("The action is not a tool call: {cause}")))?;
    Ok(serde_json::to_vec(&call(Asker { engine, caller }, sent).await?)?)
}

pub(crate) fn list() -> Vec<Tool> {
    vec![
        tool::<ListTables>(
            "list_tables",
            "List the tables and views that you can read, and the kinds of proposal that you can make, with what each means. Prefer a view that defines a term to your own definition of it.",
        ),
        tool::<DescribeTable>(
            "describe_table",
            "Give a table's columns with their types and meanings, its key, and what it is derived from.",
        ),
        tool::<Query>(
            "query",
            "Run a SELECT, now or as of an earlier point. The result has a read_id for citing it, and says if it was cut.",
        ),
        tool::<ReadChanges>(
            "read_changes",
            "Give a table's changes after a commit, in order, and wait a while if there are none. _kind is +I for a new row, -U and +U for before and after an update, and -D for a removed one.",
        ),
        tool::<Propose>(
            "propose",
            "Ask a person to approve an action. Read what it rests on first: those rows become its evidence.",
        ),
        tool::<CheckProposal>(
            "check_proposal",
            "Say whether a proposal of yours is open, approved, rejected, withdrawn, superseded, expired or erased, and whether it was carried out.",
        ),
    ]
}

fn read<T: DeserializeOwned>(call: ToolCall) -> Result<T> {
    serde_path_to_error::deserialize(call.arguments)
        .map_err(|cause| Error::invalid(format!("The arguments of {} are wrong: {cause}.", call.name)))
}

pub(crate) async fn call(asker: Asker<'_>, call: ToolCall) -> Result<Value> {
    // A model is at the other end, whoever's token it holds.
    let asker = Asker { caller: &asker.caller.recorded(), ..asker };
    // Finding one's way is recorded too, but is no evidence unless it is named.
    let aside = Asker { caller: &asker.caller.aside(), ..asker };
    match call.name.as_str() {
        "list_tables" => list_tables(aside, read(call)?).await,
        "describe_table" => describe_table(aside, read(call)?).await,
        "query" => query(asker, read(call)?).await.map_err(with_advice),
        "read_changes" => read_changes(asker, read(call)?).await.map_err(with_advice),
        "propose" => propose(asker, read(call)?).await,
        "check_proposal" => check_proposal(aside, read(call)?).await,
        other => {
            let names: Vec<_> = list().into_iter().map(|tool| tool.name).collect();
            Err(Error::not_found(format!("There is no tool {other}. There are {}.", names.join(", "))))
        }
    }
}

fn with_advice(error: Error) -> Error {
    let advice = match error.kind() {
        ErrorKind::NotFound | ErrorKind::Denied => "The tool list_tables shows what you can read.",
        ErrorKind::Invalid | ErrorKind::Unsupported => {
            "The tool describe_table gives a table's columns and types. Text goes in 'single quotes', and names in \"double quotes\". To have something changed, call propose."
        }
        ErrorKind::Exhausted | ErrorKind::TimedOut => "Filter on a key, or aggregate, so that the query does less.",
        _ => return error,
    };
    Error::new(error.kind(), format!("{error}\n{advice}"))
}

fn values(grid: &Grid) -> Result<Vec<Vec<Value>>> {
    let rows = grid.batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
    rows.map(|(batch, row)| batch.columns().iter().map(|column| json_of(column, row, Numbers::Unroundable)).collect())
        .collect()
}

/// Without their NULLs.
fn objects(grid: &Grid) -> Result<Vec<Map<String, Value>>> {
    let names = || grid.columns.iter().map(|column| column.name().clone());
    let object = |row: Vec<Value>| names().zip(row).filter(|(_, value)| !value.is_null()).collect();
    Ok(values(grid)?.into_iter().map(object).collect())
}

fn rows(grid: &Grid, commit_name: &str, if_cut: &str) -> Result<Value> {
    let columns: Vec<_> = grid
        .columns
        .iter()
        .map(|column| json!({"name": column.name(), "type": type_name(column.data_type())}))
        .collect();
    let mut result = json!({"columns": columns, "rows": values(grid)?, "truncated": grid.is_cut, "read_id": grid.read_id, commit_name: grid.commit});
    if grid.is_cut {
        result["note"] = json!(format!(
            "The result was cut after {} rows, at max_rows or at {} bytes. {if_cut}",
            grid.rows.len(),
            WIDEST.bytes
        ));
    }
    Ok(result)
}

fn bounds(max_rows: Option<usize>) -> Bounds {
    Bounds { rows: max_rows.unwrap_or(USUAL_ROWS).clamp(1, WIDEST.rows), ..WIDEST }
}

async fn list_tables(asker: Asker<'_>, ListTables { search }: ListTables) -> Result<Value> {
    let sql = "SELECT table_schema AS schema, table_name AS name, kind, meaning FROM system.ontology
               WHERE position = 0 AND kind <> 'proposal_kind' AND (table_schema <> 'system' OR table_name = 'inbox')
                 AND strpos(lower(concat_ws(' ', table_name, meaning)), lower(?)) > 0
               ORDER BY table_schema = 'system', 1, 2";
    let kinds = "SELECT name, comment AS meaning, columns AS payload, holds_while, approvals, valid_for, carry_out
                 FROM system.proposal_kinds WHERE can_propose AND strpos(lower(concat_ws(' ', name, comment)), lower(?)) > 0";
    let search = [json!(search.unwrap_or_default())];
    let (tables, kinds) = (asker.run(sql, &search, WIDEST).await?, asker.run(kinds, &search, WIDEST).await?);
    Ok(
        json!({"tables": objects(&tables)?, "proposal_kinds": objects(&kinds)?, "truncated": tables.is_cut || kinds.is_cut}),
    )
}

async fn describe_table(asker: Asker<'_>, DescribeTable { table }: DescribeTable) -> Result<Value> {
    let (schema, name) = table_name(&table)?;
    let names = [json!(schema.as_deref().unwrap_or(DEFAULT_SCHEMA)), json!(name)];
    let from = "FROM system.ontology WHERE table_schema = ? AND table_name = ?";
    let about = format!(
        "SELECT table_schema AS schema, table_name AS name, kind, meaning, nullif(array_to_string(primary_key, ', '), '') AS key,
                nullif(array_to_string(derived_from, ', '), '') AS derived_from, definition {from} AND position = 0"
    );
    let about = objects(&asker.run(&about, &names, WIDEST).await?)?.pop();
    let mut about =
        about.ok_or_else(|| with_advice(Error::not_found(format!("There is no table {table} that you can read."))))?;
    let columns =
        format!("SELECT column_name AS name, data_type AS type, meaning {from} AND position > 0 ORDER BY position");
    let columns = asker.run(&columns, &names, WIDEST).await?;
    about.extend([("columns".to_owned(), json!(objects(&columns)?)), ("truncated".to_owned(), json!(columns.is_cut))]);
    Ok(about.into())
}

fn as_text(value: Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

async fn query(asker: Asker<'_>, Query { sql, parameters, as_of, max_rows }: Query) -> Result<Value> {
    let grid = asker.query(&sql, &parameters, as_of.map(as_text).as_deref(), bounds(max_rows)).await?;
    rows(&grid, "at_commit", "Filter, aggregate or select fewer columns to see all that matters.")
}

/// Where `read_changes` goes on: after a commit, and after some rows of the next.
struct Cursor {
    after: i64,
    skipped: usize,
    /// The last erasure when those rows were counted.
    erasure: i64,
}

impl Cursor {
    fn read(text: &str) -> Option<Self> {
        let [after, skipped, erasure] = text.split('.').collect::<Vec<_>>()[..] else { return None };
        Some(Self { after: after.parse().ok()?, skipped: skipped.parse().ok()?, erasure: erasure.parse().ok()? })
    }

    fn text(&self) -> String {
        format!("{}.{}.{}", self.after, self.skipped, self.erasure)
    }
}

async fn read_changes(asker: Asker<'_>, request: ReadChanges) -> Result<Value> {
    let wrong =
        || Error::invalid("That is not a cursor. Give the one from your last call of read_changes, or after_commit.");
    let cursor = request.cursor.map(|text| Cursor::read(&text).ok_or_else(wrong)).transpose()?;
    let erasure = asker.engine.store().head().definitions.last_erasure().0;
    // An erasure may have taken rows that were counted, so the commit is then given again from its start.
    let skipped = cursor.as_ref().filter(|cursor| cursor.erasure == erasure).map_or(0, |cursor| cursor.skipped);
    let after = cursor.map(|cursor| cursor.after).or(request.after_commit);
    let after = after.map_or("current_commit()".to_owned(), |commit| commit.to_string());
    let wait = Duration::try_from_secs_f64(request.wait_seconds.unwrap_or(0.0)).unwrap_or_default().min(WAIT_MAX);
    let present = asker.caller.latest_commit(asker.engine.store());
    let subscription =
        asker.open(&format!("SUBSCRIBE SELECT * FROM changes({}, {after})", quoted_text(&request.table)), &[]).await?;
    let (gathered, skipped) = subscription.gather_changes(bounds(request.max_rows), skipped, (present, wait)).await?;
    let (cursor, grid) =
        (Cursor { after: gathered.commit.unwrap_or_default().0, skipped, erasure }, Grid::new(gathered)?);
    if grid.is_cut && grid.rows.is_empty() {
        return Err(Error::new(
            ErrorKind::Precondition,
            format!(
                "The next change has more than {} bytes. Query changes('table', {}) for fewer of its columns, and then go on with the cursor {}.",
                WIDEST.bytes,
                cursor.after,
                Cursor { skipped: skipped + 1, ..cursor }.text()
            ),
        ));
    }
    let mut result = rows(&grid, "through_commit", "Call again with the cursor for the rest.")?;
    result["cursor"] = cursor.text().into();
    Ok(result)
}

async fn propose(asker: Asker<'_>, draft: Propose) -> Result<Value> {
    let evidence = draft.evidence.map_or("NULL".to_owned(), |ids| format!("{ids:?}"));
    let sql = format!(
        "CALL system.propose(kind => ?, subject => ?, reason => ?, payload => ?, rule => ?, risk => ?, holds_while => ?,
                             expires_at => ?, supersedes => ?, evidence => {evidence})"
    );
    let texts = [
        Some(draft.kind),
        Some(draft.subject),
        draft.reason,
        draft.payload.map(as_text),
        draft.rule,
        draft.risk,
        draft.holds_while,
        draft.expires_at,
    ];
    let parameters: Vec<Value> = texts.into_iter().map(Value::from).chain([draft.supersedes.into()]).collect();
    Ok(objects(&asker.run(&sql, &parameters, WIDEST).await?)?.pop().into())
}

async fn check_proposal(asker: Asker<'_>, CheckProposal { proposal_id }: CheckProposal) -> Result<Value> {
    let sql = "SELECT proposal_id, kind, subject, status, decided_by, decided_at, left(note, 10000) AS note, carried_out_commit, carried_out_at,
                      approvals_needed, approvers
               FROM system.decision_log WHERE proposal_id = ?";
    let found = objects(&asker.run(sql, &[json!(proposal_id)], WIDEST).await?)?.pop();
    found
        .map(Value::from)
        .ok_or_else(|| Error::not_found(format!("There is no proposal {proposal_id} that you can see.")))
}
