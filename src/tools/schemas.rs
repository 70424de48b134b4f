//! What each tool is for, what it takes and what it gives, as a model is told.

use std::sync::Arc;

use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListTables {
    /// Only those whose name or meaning has this text.
    pub search: Option<String>,
    /// The next_cursor of your last call, for the tables that follow.
    pub cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct DescribeTable {
    /// A name that list_tables gave, or one as in SQL, such as sales.orders.
    pub table: String,
    /// The next_cursor of your last call, for the columns that follow.
    pub cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Query {
    /// One SELECT, in SQL much like PostgreSQL's.
    pub sql: String,
    /// A value for each ? in the SQL: text, a number, true, false or null.
    #[serde(default)]
    pub parameters: Vec<Value>,
    /// Read every table as it was then: a time such as 2026-10-21 09:14Z, a commit number or a tag.
    #[schemars(with = "Option<String>")]
    pub as_of: Option<Value>,
    /// Read what was true at this business time, such as 2026-06-30, in the tables that have a 'valid-time'.
    pub valid_as_of: Option<String>,
    /// 100 unless given, and at most 1,000.
    pub max_rows: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadChanges {
    /// A register, a state table or a materialized view.
    pub table: String,
    /// The cursor that your last call gave, to go on from there.
    pub cursor: Option<String>,
    /// Where to begin without a cursor. 0 is the start, and none is now.
    pub after_commit: Option<i64>,
    /// How long to wait if there are none yet. At most 50.
    pub wait_seconds: Option<f64>,
    /// 100 unless given, and at most 1,000.
    pub max_rows: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Propose {
    /// What sort of action it is, such as release_order. It decides who is asked. list_tables gives the declared kinds.
    pub kind: String,
    /// What it is about, such as "order 1042".
    pub subject: String,
    /// Why, in words for the person who decides.
    pub reason: Option<String>,
    /// What carrying it out needs. For a declared kind, a JSON object of that kind's columns.
    pub payload: Option<Value>,
    /// The rule that you applied.
    pub rule: Option<String>,
    /// low, medium or high.
    pub risk: Option<String>,
    /// The read_id of each read that it rests on. Without it, all reads since your last proposal are cited.
    pub evidence: Option<Vec<i64>>,
    /// A query that gives true for as long as the proposal is right. It is checked beside the evidence.
    pub holds_while: Option<String>,
    /// A time after which it can no longer be decided.
    pub expires_at: Option<String>,
    /// An open proposal of yours that this one replaces.
    pub supersedes: Option<i64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OneProposal {
    pub proposal_id: i64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ProposeChange {
    /// One statement that defines something, such as CREATE VIEW or ALTER TABLE, or several as BEGIN; …; COMMIT.
    pub statement: String,
    /// Why, in words for the admin who decides.
    pub reason: String,
}

/// An object that always has the fields of `required`, and may have those of `optional`.
fn object(required: Value, optional: Value) -> Value {
    let fields = |all: Value| all.as_object().cloned().unwrap_or_default().into_iter();
    let names: Vec<String> = fields(required.clone()).map(|(name, _)| name).collect();
    let typed = |(name, own): (String, Value)| (name, if own.is_object() { own } else { json!({"type": own}) });
    let properties: JsonObject = fields(required).chain(fields(optional)).map(typed).collect();
    json!({"type": "object", "properties": properties, "required": names, "additionalProperties": false})
}

fn list_of(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

/// A result with rows, and its fields besides those.
fn rows(mut own: Value) -> Value {
    own["columns"] = list_of(object(json!({"name": "string", "type": "string"}), json!({})));
    own["rows"] = list_of(json!({"type": "array"}));
    (own["truncated"], own["read_id"]) = (json!("boolean"), json!(["integer", "null"]));
    object(own, json!({"note": "string"}))
}

fn tool<T: JsonSchema + 'static>(name: &'static str, description: &'static str, gives: Value) -> Tool {
    let only_reads = !["propose", "propose_change", "withdraw"].contains(&name);
    let hints = ToolAnnotations::new().read_only(only_reads).destructive(false).open_world(false);
    let (tool, gives) =
        (Tool::new(name, description, JsonObject::new()), gives.as_object().cloned().unwrap_or_default());
    tool.with_input_schema::<T>().with_raw_output_schema(gives.into()).with_annotations(hints)
}

/// `remembers_reads` says whether a proposal can cite the client's reads without naming them.
pub(crate) fn list(remembers_reads: bool) -> Vec<Tool> {
    let table = object(
        json!({"schema": "string", "name": "string", "kind": "string", "in_sql": "string"}),
        json!({"meaning": "string"}),
    );
    let kind = object(
        json!({"name": "string"}),
        json!({"meaning": "string", "payload": {}, "holds_while": "string", "approvals": {}, "valid_for": {}, "carry_out": "string"}),
    );
    let column = object(json!({"name": "string", "type": "string"}), json!({"meaning": "string"}));
    let mut propose = tool::<Propose>(
        "propose",
        "Ask a person to approve an action. Read what it rests on first: those rows become its evidence.",
        object(json!({"proposal_id": "integer"}), json!({})),
    );
    if !remembers_reads {
        let takes = Arc::make_mut(&mut propose.input_schema);
        takes.insert("required".to_owned(), json!(["kind", "subject", "evidence"]));
        takes.entry("properties").or_insert(Value::Null)["evidence"] = json!({"type": "array", "items": {"type": "integer"}, "description": "The read_id of each read that it rests on."});
    }
    vec![
        tool::<ListTables>(
            "list_tables",
            "List the tables and views that you can read, and the kinds of proposal that you can make, with what each means. Prefer a view that defines a term to your own definition of it.",
            object(
                json!({"tables": list_of(table), "proposal_kinds": list_of(kind), "truncated": "boolean"}),
                json!({"next_cursor": "string"}),
            ),
        ),
        tool::<DescribeTable>(
            "describe_table",
            "Give a table's columns with their types and meanings, its key, and what it is derived from.",
            object(
                json!({"name": "string", "kind": "string", "columns": list_of(column), "truncated": "boolean"}),
                json!({"schema": "string", "meaning": "string", "key": "string", "derived_from": "string",
                       "definition": "string", "next_cursor": "string"}),
            ),
        ),
        tool::<Query>(
            "query",
            "Run a SELECT, now or as of an earlier point. The result has a read_id for citing it, and says if it was cut.",
            rows(json!({"at_commit": ["integer", "null"]})),
        ),
        tool::<ReadChanges>(
            "read_changes",
            "Give a table's changes after a commit, in order, and wait a while if there are none. _kind is +I for a new row, -U and +U for before and after an update, and -D for a removed one.",
            rows(json!({"through_commit": ["integer", "null"], "cursor": "string"})),
        ),
        propose,
        tool::<ProposeChange>(
            "propose_change",
            "Ask an admin to approve a change of definitions, such as a new view. It gives what would differ, and what a dry run found.",
            object(json!({"proposal_id": "integer"}), json!({"diff": "string", "dry_run": "string"})),
        ),
        tool::<OneProposal>(
            "check_proposal",
            "Say whether a proposal of yours is open, approved, rejected, withdrawn, superseded, expired or erased, and whether it was carried out.",
            object(
                json!({"proposal_id": "integer", "kind": "string", "status": "string"}),
                json!({"subject": "string", "decided_by": "string", "decided_at": "string", "note": "string",
                       "carried_out_commit": "integer", "carried_out_at": "string", "approvals_needed": "integer", "approvers": {}}),
            ),
        ),
        tool::<OneProposal>(
            "withdraw",
            "Take back an open proposal of yours, as when it is no longer right.",
            object(json!({"proposal_id": "integer", "status": "string"}), json!({"commit": "integer"})),
        ),
    ]
}
