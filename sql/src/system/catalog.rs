//! `information_schema`, `DESCRIBE` and `SHOW CREATE`, under the names that BI tools look for.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use arrow::datatypes::DataType;
use asofdb_catalog::definitions::Commented;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{CATALOG, TableName, is_reserved};

use super::Kind::{Flag, Number, Text};
use super::listing::{ColumnEntry, Listing, TableEntry};
use super::{Columns, Kind, Reading, Spec, numbers, one_page, schema_of, spec, texts};
use crate::bind::show_create::Audience;
use crate::semantics::types::type_name;
use crate::session::Caller;
use crate::session::point::no_such_table;

const CATALOG_NAME: (&str, Kind) = ("table_catalog", Text);
const SCHEMA_NAME: (&str, Kind) = ("table_schema", Text);
const TABLE_NAME: (&str, Kind) = ("table_name", Text);

pub(super) static TABLES: [Spec; 6] = [
    Spec {
        name: "columns",
        columns: &[
            CATALOG_NAME,
            SCHEMA_NAME,
            TABLE_NAME,
            ("column_name", Text),
            ("ordinal_position", Number),
            ("column_default", Text),
            ("is_nullable", Text),
            ("data_type", Text),
            ("character_maximum_length", Number),
            ("numeric_precision", Number),
            ("numeric_scale", Number),
            ("datetime_precision", Number),
            ("comment", Text),
        ],
        pages: |reading| one_page(columns(reading)),
    },
    Spec {
        name: "key_column_usage",
        columns: &[
            CATALOG_NAME,
            SCHEMA_NAME,
            TABLE_NAME,
            ("constraint_catalog", Text),
            ("constraint_schema", Text),
            ("constraint_name", Text),
            ("column_name", Text),
            ("ordinal_position", Number),
        ],
        pages: |reading| one_page(async move { Ok(key_columns(&reading.listing())) }),
    },
    Spec {
        name: "schemata",
        columns: &[("catalog_name", Text), ("schema_name", Text), ("comment", Text)],
        pages: |reading| one_page(async move { Ok(schemata(&reading.listing())) }),
    },
    Spec {
        name: "table_constraints",
        columns: &[
            CATALOG_NAME,
            SCHEMA_NAME,
            TABLE_NAME,
            ("constraint_catalog", Text),
            ("constraint_schema", Text),
            ("constraint_name", Text),
            ("constraint_type", Text),
        ],
        pages: |reading| one_page(async move { Ok(constraints(&reading.listing())) }),
    },
    Spec {
        name: "tables",
        columns: &[CATALOG_NAME, SCHEMA_NAME, TABLE_NAME, ("table_type", Text), ("kind", Text), ("comment", Text)],
        pages: |reading| one_page(async move { Ok(tables(&reading.listing())) }),
    },
    Spec {
        name: "views",
        columns: &[CATALOG_NAME, SCHEMA_NAME, TABLE_NAME, ("view_definition", Text)],
        pages: |reading| one_page(async move { Ok(views(&reading.listing())) }),
    },
];

impl Reading {
    pub(super) fn listing(&self) -> Listing {
        Listing::new(&self.context, &self.reader, self.point)
    }
}

/// The catalog, schema and table of each row, and then `rest`.
fn named<T>(rows: &[T], name: impl Fn(&T) -> &TableName, rest: impl IntoIterator<Item = ArrayRef>) -> Columns {
    let names = [
        texts(rows, |_| Some(CATALOG)),
        texts(rows, |row| Some(&name(row).schema)),
        texts(rows, |row| Some(&name(row).table)),
    ];
    names.into_iter().chain(rest).collect()
}

fn schemata(listing: &Listing) -> Columns {
    let rows: Vec<&String> = listing.schemas.iter().collect();
    vec![
        texts(&rows, |_| Some(CATALOG)),
        texts(&rows, Some),
        texts(&rows, |name| listing.comment(Commented::Schema((*name).clone()))),
    ]
}

fn tables(listing: &Listing) -> Columns {
    let rows = &listing.tables;
    let rest = [
        texts(rows, |row| Some(if row.is_view() { "VIEW" } else { "BASE TABLE" })),
        texts(rows, |row| Some(row.users_table().map_or("system", |table| table.kind_name()))),
        texts(rows, |row| listing.comment(Commented::Table(row.table.as_ref()?.id))),
    ];
    named(rows, |row| &row.name, rest)
}

fn views(listing: &Listing) -> Columns {
    let rows: Vec<_> =
        listing.tables.iter().filter_map(TableEntry::users_table).filter(|table| table.is_view()).collect();
    named(
        &rows,
        |view| &view.name,
        [texts(&rows, |view| view.query().filter(|_| listing.shows_definition(view)).map(|query| &query.sql))],
    )
}

fn constraint_names<T>(rows: &[T], name: impl Fn(&T) -> &TableName) -> [ArrayRef; 3] {
    [
        texts(rows, |_| Some(CATALOG)),
        texts(rows, |row| Some(&name(row).schema)),
        texts(rows, |row| Some(format!("{}_pkey", name(row).table))),
    ]
}

fn constraints(listing: &Listing) -> Columns {
    let rows: Vec<&TableEntry> = listing.tables.iter().filter(|table| !table.key().is_empty()).collect();
    named(
        &rows,
        |row| &row.name,
        constraint_names(&rows, |row| &row.name).into_iter().chain([texts(&rows, |_| Some("PRIMARY KEY"))]),
    )
}

fn key_columns(listing: &Listing) -> Columns {
    let rows: Vec<_> = listing
        .tables
        .iter()
        .flat_map(|table| (1..).zip(table.key()).map(move |(place, column)| (table, column, place)))
        .collect();
    let rest = [texts(&rows, |row| Some(row.1)), numbers(&rows, |row| Some(row.2))];
    named(&rows, |row| &row.0.name, constraint_names(&rows, |row| &row.0.name).into_iter().chain(rest))
}

fn yes_if_nullable(column: &ColumnEntry) -> Option<&'static str> {
    Some(if column.field.is_nullable() { "YES" } else { "NO" })
}

async fn columns(reading: Reading) -> Result<Columns> {
    let (listing, mut rows) = (reading.listing(), Vec::new());
    for table in &listing.tables {
        rows.extend((1..).zip(listing.columns(table).await?).map(|(place, column)| (table, place, column)));
    }
    let digits = |column: &ColumnEntry| match column.field.data_type() {
        DataType::Decimal128(precision, scale) => Some([i64::from(*precision), i64::from(*scale)]),
        _ => None,
    };
    let has_time =
        |column: &ColumnEntry| matches!(column.field.data_type(), DataType::Timestamp(..) | DataType::Time64(_));
    let rest = [
        texts(&rows, |row| Some(row.2.field.name())),
        numbers(&rows, |row| Some(row.1)),
        texts(&rows, |_| None::<&str>),
        texts(&rows, |row| yes_if_nullable(&row.2)),
        texts(&rows, |row| Some(type_name(row.2.field.data_type()))),
        numbers(&rows, |_| None),
        numbers(&rows, |row| Some(digits(&row.2)?[0])),
        numbers(&rows, |row| Some(digits(&row.2)?[1])),
        numbers(&rows, |row| has_time(&row.2).then_some(6)),
        texts(&rows, |row| row.2.comment.as_ref()),
    ];
    Ok(named(&rows, |row| &row.0.name, rest))
}

/// A table that the listing's principal can read or write.
fn find(listing: &Listing, name: &TableName) -> Result<TableEntry> {
    if is_reserved(&name.schema) && listing.definitions.current(name).is_none() {
        return spec(name).map(|_| TableEntry { name: name.clone(), table: None });
    }
    let (definitions, principal) = (&listing.definitions, &listing.principal);
    let allowed = |table: &&Arc<_>| {
        definitions.describes(principal, table) || definitions.allows(principal, Privilege::Insert, table)
    };
    match definitions.resolve(name, listing.point.commit).filter(allowed) {
        Some(table) => Ok(TableEntry { name: name.clone(), table: Some(table.clone()) }),
        None => Err(no_such_table(definitions, principal, name)),
    }
}

pub(crate) async fn describe(listing: &Listing, name: &TableName) -> Result<RecordBatch> {
    let table = find(listing, name)?;
    let rows = listing.try_columns(&table).await?;
    let schema = schema_of(&[
        ("column_name", Text),
        ("data_type", Text),
        ("is_nullable", Text),
        ("is_key", Flag),
        ("comment", Text),
    ]);
    let columns = vec![
        texts(&rows, |row| Some(row.field.name())),
        texts(&rows, |row| Some(type_name(row.field.data_type()))),
        texts(&rows, yes_if_nullable),
        Arc::new(rows.iter().map(|row| Some(table.key().contains(row.field.name()))).collect::<BooleanArray>()),
        texts(&rows, |row| row.comment.as_ref()),
    ];
    Ok(RecordBatch::try_new(schema, columns)?)
}

pub(crate) fn show_create(listing: &Listing, caller: &Caller, name: &TableName) -> Result<RecordBatch> {
    let table = find(listing, name)?
        .table
        .filter(|table| !table.id.is_trail())
        .ok_or_else(|| Error::invalid(format!("{name} is the server's own, and no statement created it.")))?;
    if !listing.shows_definition(&table) {
        return Err(Error::denied(format!(
            "The definition of {name} names tables that {} cannot read, or such columns.",
            listing.principal.name()
        )));
    }
    let (definitions, commit) = (&listing.definitions, listing.point.commit);
    let rows = [Audience { definitions, commit, schema: caller.schema(), zone: caller.zone() }.statement(&table)?];
    let columns = named(&[name], |name| name, [texts(&rows, Some)]);
    Ok(RecordBatch::try_new(schema_of(&[CATALOG_NAME, SCHEMA_NAME, TABLE_NAME, ("definition", Text)]), columns)?)
}
