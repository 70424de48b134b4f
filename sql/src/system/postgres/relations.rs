//! Tables, schemas and principals, with the numbers that PostgreSQL's catalog gives such things.

use asofdb_catalog::definitions::Commented;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::rights::{ADMIN, Privilege};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, INFORMATION_SCHEMA, POSTGRES_SCHEMA, TableName, quoted_name};

use super::{CatalogTable, TABLES};
use crate::system::listing::{ColumnEntry, Listing, TableEntry};

/// Tools take all below this for the system's own.
const FIRST_USER_OID: i64 = 16_384;
const FIRST_SYSTEM_OID: i64 = 13_000;
/// A table's number is followed by that of its key's index, and that of its key's constraint.
const OIDS_PER_TABLE: i64 = 3;

/// For what has only a name. It is above those of tables, and fits a signed 32 bits.
fn oid_of_name(sort: &str, name: &str) -> i64 {
    let [a, b, c, d, ..] = blake3::derive_key(sort, name.as_bytes());
    i64::from(u32::from_le_bytes([a, b, c, d]) >> 2 | 1 << 30)
}

pub(super) fn schema_oid(name: &str) -> i64 {
    match name {
        POSTGRES_SCHEMA => 11,
        DEFAULT_SCHEMA => 2200,
        INFORMATION_SCHEMA => FIRST_SYSTEM_OID - 1,
        _ => oid_of_name("schema", name),
    }
}

pub(super) fn schemas(listing: &Listing) -> impl Iterator<Item = &str> {
    let own = listing.schemas.iter().map(String::as_str).filter(|name| *name != POSTGRES_SCHEMA);
    own.chain([POSTGRES_SCHEMA, INFORMATION_SCHEMA])
}

/// Each with its number, and whether it is an admin. Others than admins see only themselves, and the owner of all tables.
pub(super) fn roles(listing: &Listing) -> impl Iterator<Item = (i64, &str, bool)> {
    let reader = &listing.principal;
    let all = listing.definitions.access().all();
    let seen = all.filter(|own| reader.is_admin() || [ADMIN, reader.name()].contains(&own.name()));
    seen.map(|own| (if own.name() == ADMIN { 10 } else { oid_of_name("role", own.name()) }, own.name(), own.is_admin()))
}

pub(super) struct Relation<'a> {
    pub oid: i64,
    pub name: TableName,
    listing: &'a Listing,
    of: Result<&'a TableEntry, &'static CatalogTable>,
}

pub(super) fn relations(listing: &Listing) -> Vec<Relation<'_>> {
    let own =
        (FIRST_SYSTEM_OID..).zip(listing.tables.iter().rev()).chain(listing.write_only.iter().map(|entry| (0, entry)));
    let mut all: Vec<Relation> = own
        .map(|(place, entry)| {
            let oid = match entry.table.as_ref().map(|table| table.id) {
                Some(id) if id.is_trail() => FIRST_USER_OID + id.0,
                Some(id) => FIRST_USER_OID + id.0 * OIDS_PER_TABLE,
                None => place,
            };
            Relation { oid, name: entry.name.clone(), listing, of: Ok(entry) }
        })
        .collect();
    all.extend(TABLES.iter().filter(|table| !table.name.contains('.')).map(|table| {
        let name = TableName { schema: POSTGRES_SCHEMA.to_owned(), table: table.name.to_owned() };
        Relation { oid: table.oid, name, listing, of: Err(table) }
    }));
    all
}

impl Relation<'_> {
    /// Its `relkind`. A state table that merges feeds is a table.
    pub(super) fn kind(&self) -> char {
        match self.of {
            Ok(entry) if entry.is_view() => 'v',
            Ok(entry) if entry.users_table().is_some_and(|table| table.materialized().is_some()) => 'm',
            _ => 'r',
        }
    }

    pub(super) async fn columns(&self) -> Result<Vec<ColumnEntry>> {
        match self.of {
            Ok(entry) => self.listing.columns(entry).await,
            Err(table) => Ok(table
                .schema
                .fields()
                .iter()
                .map(|own| ColumnEntry { field: own.as_ref().clone(), comment: None })
                .collect()),
        }
    }

    pub(super) fn has_policies(&self) -> bool {
        let table = self.of.ok().and_then(|entry| entry.table.as_ref());
        self.listing.definitions.access().policies().keys().any(|(id, _)| table.is_some_and(|own| own.id == *id))
    }

    /// A view would have to be planned for this, and so has 0.
    pub(super) fn column_count(&self) -> usize {
        let stored = |entry: &TableEntry| entry.table.as_ref().map_or(0, |table| table.columns.len());
        self.of.map_or_else(|table| table.schema.fields().len(), stored)
    }

    /// The number and the name of each column of its key.
    pub(super) fn key(&self) -> Vec<(usize, &str)> {
        let Ok(entry) = self.of else { return Vec::new() };
        let (hidden, columns) =
            (self.listing.hidden_columns(entry), entry.table.iter().flat_map(|own| own.columns.iter()));
        let shown: Vec<_> = columns.filter(|column| !hidden.contains(&column.name.as_str())).collect();
        let number = |name: &String| shown.iter().position(|column| column.name == *name).map(|place| place + 1);
        entry.key().iter().filter_map(|name| Some((number(name)?, name.as_str()))).collect()
    }

    pub(super) fn index_oid(&self) -> i64 {
        self.oid + 1
    }

    pub(super) fn constraint_oid(&self) -> i64 {
        self.oid + 2
    }

    pub(super) fn key_name(&self) -> String {
        format!("{}_pkey", self.name.table)
    }

    pub(super) fn key_list(&self) -> String {
        self.key().into_iter().map(|(_, name)| identifier(name)).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn index_definition(&self) -> String {
        let (name, schema, table) =
            (identifier(&self.key_name()), identifier(&self.name.schema), identifier(&self.name.table));
        format!("CREATE UNIQUE INDEX {name} ON {schema}.{table} USING btree ({})", self.key_list())
    }

    pub(super) fn query(&self) -> Option<&str> {
        let table = self.of.ok()?.users_table().filter(|table| self.listing.shows_definition(table))?;
        Some(&table.query()?.sql)
    }

    pub(super) fn comment(&self) -> Option<String> {
        self.listing.comment(Commented::Table(self.of.ok()?.table.as_ref()?.id))
    }

    /// As a regular expression.
    pub(super) fn privileges(&self) -> &'static str {
        let Some(table) = self.of.ok().and_then(TableEntry::users_table) else { return "select" };
        let may = |privilege| self.listing.definitions.allows_some(&self.listing.principal, privilege, table);
        match (may(Privilege::Select), table.is_register() && may(Privilege::Insert)) {
            (true, true) => "select|insert",
            (false, _) => "insert",
            (true, false) => "select",
        }
    }
}

/// In quotes, if it needs them.
pub(super) fn identifier(name: &str) -> String {
    datafusion::common::utils::quote_identifier(name).into_owned()
}

/// The ways to write a name.
pub(super) fn spellings(name: &str) -> [String; 2] {
    [identifier(name), quoted_name(name)]
}
