//! `system.ontology`: what each table and column means, and where it comes from.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, ListBuilder, StringBuilder, new_null_array};
use asofdb_catalog::definitions::Commented;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::table::Table;
use futures::StreamExt;

use super::Kind::{Flag, Number, Text, Texts};
use super::listing::ColumnEntry;
use super::{Columns, Kind, Reading, Spec, numbers, one_page, texts};
use crate::semantics::types::type_name;

pub(super) static TABLE: Spec = Spec {
    name: "ontology",
    columns: &[
        ("table_schema", Text),
        ("table_name", Text),
        ("kind", Text),
        ("column_name", Text),
        ("position", Number),
        ("data_type", Text),
        ("meaning", Text),
        ("is_key", Flag),
        ("primary_key", Texts),
        ("derived_from", Texts),
        ("registers", Texts),
        ("freshness", Text),
        ("definition", Text),
    ],
    pages: |reading| {
        one_page(ontology(reading.clone())).chain(one_page(async move { Ok(proposal_kinds(&reading)) })).boxed()
    },
};

/// A table's own row has position 0 and no column.
type Row<'a> = (&'a Table, i64, Option<ColumnEntry>);

fn lists(rows: &[Row], list: impl Fn(&Table) -> Vec<String>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    for (table, _, column) in rows {
        lists.append_option(column.is_none().then(|| list(table).into_iter().map(Some)));
    }
    Arc::new(lists.finish())
}

async fn ontology(reading: Reading) -> Result<Columns> {
    let (listing, at, mut rows) = (reading.listing(), reading.point.commit, Vec::<Row>::new());
    for entry in &listing.tables {
        let Some(table) = &entry.table else { continue };
        rows.push((table, 0, None));
        let columns = listing.columns(entry).await?;
        rows.extend((1..).zip(columns).map(|(place, column)| (&**table, place, Some(column))));
    }
    let definitions = &listing.definitions;
    let shown = |ids: Vec<TableId>, is_wanted: fn(&Table) -> bool| {
        let tables = ids.into_iter().filter_map(|id| Some(definitions.version(id, at)?.1));
        let tables = tables.filter(|table| is_wanted(table) && definitions.describes(&reading.reader, table));
        let mut names: Vec<String> = tables.map(|table| table.name.to_string()).collect();
        names.sort();
        names.dedup();
        names
    };
    let is_key = |(table, _, column): &Row| Some(table.key().contains(column.as_ref()?.field.name()));
    Ok(vec![
        texts(&rows, |(table, ..)| Some(&table.name.schema)),
        texts(&rows, |(table, ..)| Some(&table.name.table)),
        texts(&rows, |(table, ..)| Some(table.kind_name())),
        texts(&rows, |(.., column)| Some(column.as_ref()?.field.name())),
        numbers(&rows, |(_, place, _)| Some(*place)),
        texts(&rows, |(.., column)| Some(type_name(column.as_ref()?.field.data_type()))),
        texts(&rows, |(table, _, column)| match column {
            Some(column) => column.comment.clone(),
            None => listing.comment(Commented::Table(table.id)),
        }),
        Arc::new(rows.iter().map(is_key).collect::<BooleanArray>()),
        lists(&rows, |table| table.key().to_vec()),
        lists(&rows, |table| shown(table.sources().collect(), |_| true)),
        lists(&rows, |table| {
            shown(
                definitions.lineage(table.id, at).into_iter().filter(|id| *id != table.id).collect(),
                Table::is_register,
            )
        }),
        texts(&rows, |(table, _, column)| Some(&table.freshness().filter(|_| column.is_none())?.text)),
        texts(&rows, |(table, _, column)| {
            Some(&table.query().filter(|_| column.is_none() && listing.shows_definition(table))?.sql)
        }),
    ])
}

/// A kind of proposal is listed like a table with no schema, whose columns are those of its payload.
fn proposal_kinds(reading: &Reading) -> Columns {
    let (definitions, mut rows) = (reading.context.store().head().definitions, Vec::new());
    for (name, kind) in reading.proposal_kinds(&definitions) {
        rows.push((name, 0, None));
        rows.extend((1..).zip(&kind.columns).map(|(place, column)| (name, place, Some(column))));
    }
    let meaning = |name: &str| definitions.comment(&Commented::Proposal(name.to_owned()), reading.point.commit);
    let values = |(name, kind): &(&str, Kind)| match *name {
        "table_name" => texts(&rows, |(name, ..)| Some(name)),
        "kind" => texts(&rows, |_| Some("proposal_kind")),
        "column_name" => texts(&rows, |(.., column)| column.map(|column| &column.name)),
        "position" => numbers(&rows, |(_, place, _)| Some(*place)),
        "data_type" => texts(&rows, |(.., column)| column.map(|column| column.kind.to_string())),
        "meaning" => texts(&rows, |(name, _, column)| meaning(name).filter(|_| column.is_none())),
        _ => new_null_array(&kind.arrow(), rows.len()),
    };
    TABLE.columns.iter().map(values).collect()
}
