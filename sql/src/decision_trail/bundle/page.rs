//! A bundle's page. It needs no server and no script, and has every row.

use arrow::array::RecordBatch;
use arrow::util::display::FormatOptions;
use asofdb_catalog::model::display;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::case::{Case, Kept, Row};

const STYLE: &str = "body{max-width:60rem;margin:2rem auto;padding:0 1rem;font:15px/1.5 system-ui,sans-serif;overflow-wrap:anywhere}\
table{border-collapse:collapse;margin:.5rem 0}th,td{padding:.2rem .6rem;border:1px solid #bbb;text-align:left;vertical-align:top;white-space:pre-wrap}\
th{background:#f2f2f2;overflow-wrap:normal}pre{padding:.6rem;background:#f2f2f2;white-space:pre-wrap}i{color:#666}h2{margin-top:2rem}";

const OF_PROPOSAL: [(&str, &str); 15] = [
    ("kind", "Kind"),
    ("proposer", "Proposed by"),
    ("agent_version", "Its version"),
    ("agent_owner", "Its owner"),
    ("token_issuer", "Its token was made by"),
    ("reason", "Reason"),
    ("rule", "Rule"),
    ("risk", "Risk"),
    ("payload", "Payload"),
    ("holds_while", "Holds while"),
    ("expires_at", "Expires"),
    ("approvals_needed", "Approvals needed"),
    ("supersedes", "Supersedes"),
    ("diff", "Change"),
    ("dry_run", "Dry run"),
];

const OF_DECISION: [(&str, &str); 7] = [
    ("decision", "Decision"),
    ("decided_by", "By"),
    ("decided_identity", "Verified as"),
    ("note", "Note"),
    ("accept_changed", "Changed evidence was accepted"),
    ("judged_commit", "Judged at commit"),
    ("status", "Status from then on"),
];

/// `None` is NULL.
fn texts(batch: &RecordBatch) -> Result<Vec<Vec<Option<String>>>> {
    let (options, mut rows) = (FormatOptions::new().with_null("NULL"), vec![Vec::new(); batch.num_rows()]);
    let quoting = options.clone().with_quoted_strings(true);
    for values in batch.columns() {
        let (nulls, own) = (values.logical_nulls(), if values.data_type().is_nested() { &quoting } else { &options });
        let formatter = display::formatter(values, own)?;
        for (place, row) in rows.iter_mut().enumerate() {
            row.push(nulls.as_ref().is_none_or(|own| own.is_valid(place)).then(|| formatter.value(place).to_string()));
        }
    }
    Ok(rows)
}

fn facts(row: &Row, names: &[(&str, &str)]) -> Result<Markup> {
    let values = texts(&row.values)?.concat();
    let value = |name: &str| values.get(row.values.schema_ref().index_of(name).ok()?)?.as_ref();
    Ok(html! {
        table {
            tr { th { "When" } td { (row.commit.time) ", commit " (row.commit.commit) } }
            @for (name, label) in names { @if let Some(value) = value(name) { tr { th { (label) } td { bdi { (value) } } } } }
        }
    })
}

fn rows(title: &str, Kept { receipt, rows }: &Kept) -> Result<Markup> {
    Ok(html! {
        h4 { (title) ", as of commit " (receipt.at_commit) }
        @if receipt.is_erased() { p { "These rows were erased." } }
        @else if receipt.has_gap { p { "An erasure has reached this read, and took " (receipt.erased_rows) " of its rows." } }
        @if receipt.is_cut { p { "The read had more rows than these." } }
        @match rows {
            Some((schema, batches)) => table {
                thead { tr { @for field in schema.fields() { th { bdi { (field.name()) } } } } }
                @for batch in batches { @for row in texts(batch)? {
                    tr { @for value in row { td { @match value { Some(text) => bdi { (text) }, None => i { "NULL" } } } } }
                } }
            },
            None => @if !receipt.is_erased() { p { "There were too many rows to keep." } },
        }
    })
}

pub(super) fn page(case: &Case) -> Result<Markup> {
    let title = format!("Proposal {}: {}", case.proposal_id, case.proposal.text("subject").unwrap_or_default());
    Ok(html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { bdi { (title) } }
                (facts(&case.proposal, &OF_PROPOSAL)?)
                h2 { "Decisions" }
                @for decision in &case.decisions {
                    (facts(decision, &OF_DECISION)?)
                    @if decision.commit.chunks.iter().any(|chunk| chunk.table == TableId::CARRY_OUTS) { p { "The same commit carried it out." } }
                }
                h2 { "Evidence" }
                @if case.reads.is_empty() { p { "The proposal cites nothing." } }
                @for (position, read) in (1..).zip(&case.reads) {
                    h3 { "Read " (position) ", at " (read.sent.receipt.read_at) }
                    @if !read.sent.receipt.is_erased() { pre { (read.sent.receipt.sql) } }
                    @if let Some(values) = &read.sent.receipt.parameters { p { "With " code { (values) } } }
                    (rows("What the proposer was sent", &read.sent)?)
                    @match &read.changed {
                        Some(changed) => (rows("What it gave at the decision", changed)?),
                        None if read.is_unchanged => p { "It gave the same rows at the decision." },
                        None => p { "What it gave at the decision was not recorded." },
                    }
                }
                h2 { "Proof" }
                p {
                    code { "asofdb verify --bundle" } " checks that all of the above follows from these hashes. "
                    "Compare them with those in the database's " code { "system.commits" } ". The file says nothing of later commits."
                }
                table {
                    thead { tr { th { "Commit" } th { "Kind" } th { "Hash" } } }
                    @for (commit, hash) in &case.commits { tr { td { (commit.commit) } td { (commit.kind) } td { code { (hash) } } } }
                }
            }
        }
    })
}
