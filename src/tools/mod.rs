//! The tools. Each is SQL, run with the caller's rights and recorded like any other.
//!
//! They run in the server, which must be the one that cuts a result, to know what was sent.

pub(crate) mod schemas;

use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName};
use asofdb_sql::engine::Engine;
use asofdb_sql::engine::bounded::Bounds;
use asofdb_sql::parse::table_name;
use asofdb_sql::semantics::types::type_name;
use asofdb_sql::session::Caller;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::schemas::{DescribeTable, ListTables, OneProposal, Propose, ProposeChange, Query, ReadChanges};
use crate::grid::{Asker, Grid, quoted_text};
use crate::json::{Numbers, json_of};

const USUAL_ROWS: usize = 100;
const WIDEST: Bounds = Bounds { rows: 1_000, bytes: 64 << 10 };
const WAIT_MAX: Duration = Duration::from_secs(50);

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
        "propose_change" => {
            let ProposeChange { statement, reason } = read(call)?;
            one_object(aside, "CALL system.propose_change(?, ?)", &[json!(statement), json!(reason)]).await
        }
        "withdraw" => {
            one_object(aside, "CALL system.withdraw(?)", &[json!(read::<OneProposal>(call)?.proposal_id)]).await
        }
        "check_proposal" => check_proposal(aside, read(call)?).await,
        other => {
            let names: Vec<_> = schemas::list(true).into_iter().map(|tool| tool.name).collect();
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

/// How many rows the earlier pages have given.
fn offset(cursor: Option<String>) -> Result<usize> {
    let wrong = |_| Error::invalid("That is not a cursor. Give the next_cursor of your last call, or none.");
    cursor.map_or(Ok(0), |text| text.parse::<u32>().map(|count| count as usize).map_err(wrong))
}

fn with_next_cursor(mut result: Value, offset: usize, page: &Grid) -> Value {
    if page.is_cut {
        // A row that no page can hold is passed over.
        result["next_cursor"] = json!((offset + page.rows.len().max(1)).to_string());
    }
    result
}

async fn list_tables(asker: Asker<'_>, ListTables { search, cursor }: ListTables) -> Result<Value> {
    let sql = "SELECT table_schema AS schema, table_name AS name, kind, meaning FROM system.ontology
               WHERE position = 0 AND kind <> 'proposal_kind' AND (table_schema <> 'system' OR table_name = 'inbox')
                 AND strpos(lower(concat_ws(' ', table_name, meaning)), lower(?)) > 0
               ORDER BY table_schema = 'system', 1, 2 OFFSET ?";
    let kinds = "SELECT name, comment AS meaning, columns AS payload, holds_while, approvals, valid_for, carry_out
                 FROM system.proposal_kinds WHERE can_propose AND strpos(lower(concat_ws(' ', name, comment)), lower(?)) > 0 AND ? = 0";
    let offset = offset(cursor)?;
    let given = [json!(search.unwrap_or_default()), json!(offset)];
    let (page, kinds) = (asker.run(sql, &given, WIDEST).await?, asker.run(kinds, &given, WIDEST).await?);
    let mut tables = objects(&page)?;
    for (table, row) in tables.iter_mut().zip(page.iter()) {
        let name = TableName { schema: row.text("schema").to_owned(), table: row.text("name").to_owned() };
        table.insert("in_sql".to_owned(), name.to_string().into());
    }
    let result =
        json!({"tables": tables, "proposal_kinds": objects(&kinds)?, "truncated": page.is_cut || kinds.is_cut});
    Ok(with_next_cursor(result, offset, &page))
}

/// The row of `system.ontology` that a name means. A model may write it as SQL does, or just as it was listed.
async fn named(asker: Asker<'_>, name: &str) -> Result<Option<Map<String, Value>>> {
    let (schema, table) = table_name(name).unwrap_or_default();
    let sql = "SELECT * EXCEPT (rank) FROM (
                 SELECT table_schema AS schema, table_name AS name, kind, meaning, nullif(array_to_string(primary_key, ', '), '') AS key,
                        nullif(array_to_string(derived_from, ', '), '') AS derived_from, definition,
                        CASE WHEN table_schema = 'public' AND table_name = $1 THEN 1 WHEN table_schema || '.' || table_name = $1 THEN 2
                             WHEN table_schema = $2 AND table_name = $3 THEN 3 WHEN table_name = $1 THEN 4 END AS rank
                 FROM system.ontology WHERE position = 0)
               WHERE rank IS NOT NULL QUALIFY rank = min(rank) OVER () ORDER BY 1";
    let given = [json!(name), json!(schema.as_deref().unwrap_or(DEFAULT_SCHEMA)), json!(table)];
    let found = asker.run(sql, &given, Bounds { bytes: usize::MAX, ..WIDEST }).await?;
    let schemas: Vec<&str> = found.iter().filter_map(|row| row.get("schema")).collect();
    if schemas.len() > 1 {
        return Err(Error::invalid(format!("{name} is in the schemas {}. Give its in_sql.", schemas.join(", "))));
    }
    Ok(objects(&found)?.into_iter().next())
}

async fn describe_table(asker: Asker<'_>, DescribeTable { table, cursor }: DescribeTable) -> Result<Value> {
    let missing = || with_advice(Error::not_found(format!("There is no table {table} that you can read.")));
    let (mut about, offset) = (Value::from(named(asker, &table).await?.ok_or_else(missing)?), offset(cursor)?);
    let sql = "SELECT column_name AS name, data_type AS type, meaning FROM system.ontology
               WHERE coalesce(table_schema, '') = ? AND table_name = ? AND position > ? ORDER BY position";
    let given = [json!(about["schema"].as_str().unwrap_or_default()), about["name"].clone(), json!(offset)];
    let page = asker.run(sql, &given, WIDEST).await?;
    (about["columns"], about["truncated"]) = (json!(objects(&page)?), json!(page.is_cut));
    Ok(with_next_cursor(about, offset, &page))
}

fn as_text(value: Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

async fn query(asker: Asker<'_>, Query { sql, parameters, as_of, valid_as_of, max_rows }: Query) -> Result<Value> {
    let grid = asker
        .query(&sql, &parameters, [as_of.map(as_text).as_deref(), valid_as_of.as_deref()], bounds(max_rows))
        .await?;
    rows(
        &grid,
        "at_commit",
        "Filter, aggregate or select fewer columns to see all that matters. For the next page, give at_commit as as_of, with ORDER BY and OFFSET.",
    )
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
    let listing = asker.engine.list(asker.caller);
    let listed = listing.tables.iter().map(|entry| &entry.name);
    let mut listed =
        listed.filter(|name| [&name.table, &format!("{}.{}", name.schema, name.table)].contains(&&request.table));
    let table = match (listed.next(), listed.next()) {
        (Some(only), None) => only.qualified(),
        _ => request.table,
    };
    let subscription =
        asker.open(&format!("SUBSCRIBE SELECT * FROM changes({}, {after})", quoted_text(&table)), &[]).await?;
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
    one_object(asker, &sql, &parameters).await
}

/// The row that a procedure gives. It has taken effect, so its size must not hide that.
async fn one_object(asker: Asker<'_>, sql: &str, parameters: &[Value]) -> Result<Value> {
    Ok(objects(&asker.run(sql, parameters, Bounds { bytes: usize::MAX, ..WIDEST }).await?)?.pop().into())
}

async fn check_proposal(asker: Asker<'_>, OneProposal { proposal_id }: OneProposal) -> Result<Value> {
    let sql = "SELECT proposal_id, kind, subject, status, decided_by, decided_at, left(note, 10000) AS note, carried_out_commit, carried_out_at,
                      approvals_needed, approvers
               FROM system.decision_log WHERE proposal_id = ?";
    let found = objects(&asker.run(sql, &[json!(proposal_id)], WIDEST).await?)?.pop();
    found
        .map(Value::from)
        .ok_or_else(|| Error::not_found(format!("There is no proposal {proposal_id} that you can see.")))
}
