//! What the source's catalog says of its tables, and which of them can be published without harm.

use std::collections::HashMap;

use asofdb_catalog::definitions::source::{Pattern, Settings};
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::table::TableName;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::connection::{Connection, broken};
use super::slot::publication;

/// From this version on, stored generated columns can be published.
pub(super) const SENDS_GENERATED: u32 = 180_000;

#[derive(Deserialize)]
pub(super) struct Survey {
    pub tables: Vec<Found>,
    pub members: Vec<Member>,
    types: HashMap<String, Type>,
    #[serde(skip)]
    version: u32,
}

/// A table in one of our publications.
#[derive(Deserialize)]
pub(super) struct Member {
    pub publication: String,
    pub oid: u32,
    /// Quoted.
    pub name: String,
    /// It changes if the table may have been left out for a while.
    pub mark: String,
    /// Nobody has limited it to some rows or columns.
    pub is_whole: bool,
}

/// A domain, an array, an enum, a range or a composite.
#[derive(Deserialize)]
struct Type {
    base: Option<u32>,
    modifier: i32,
    element: Option<u32>,
    labels: Vec<String>,
    /// The types of its fields or bounds.
    inner: Vec<u32>,
}

#[derive(Deserialize)]
pub(super) struct Found {
    pub oid: u32,
    pub name: TableName,
    /// Dropped ones count too.
    pub column_count: usize,
    pub is_partitioned: bool,
    identity: char,
    owner: String,
    is_owned: bool,
    is_readable: bool,
    has_policies: bool,
    is_our_catalog: bool,
    pub row_count: u64,
    /// The table itself, or its partitions.
    pub parts: Vec<Part>,
    key: Option<Key>,
    columns: Vec<FoundColumn>,
}

#[derive(Deserialize)]
pub(super) struct Part {
    pub oid: u32,
    pub file: u32,
    pub attached_by: String,
    identity: char,
    is_logged: bool,
    /// The columns that were added with a default, which its old rows then took.
    pub defaulted: Vec<String>,
}

#[derive(Deserialize)]
struct Key {
    columns: Vec<i16>,
    is_immediate: bool,
}

#[derive(Deserialize)]
pub(super) struct FoundColumn {
    pub number: i16,
    pub name: String,
    pub type_oid: u32,
    pub modifier: i32,
    /// The transaction that last altered it.
    pub version: String,
    generated: String,
}

pub(super) fn quoted(name: &TableName) -> String {
    format!("{}.{}", escape_identifier(&name.schema), escape_identifier(&name.table))
}

impl Survey {
    /// Of the tables that the settings want, or else of one.
    pub(super) async fn of(connection: &mut Connection, settings: &Settings, only: Option<&TableName>) -> Result<Self> {
        let condition = |Pattern { schema, table }: &Pattern| {
            let table = table.as_ref().map(|name| format!(" AND relname = {}", escape_literal(name)));
            format!(" OR nspname = {}{}", escape_literal(schema), table.unwrap_or_default())
        };
        let chosen = settings.choices.iter().filter(|(_, is_wanted)| *is_wanted).map(|(pattern, _)| condition(pattern));
        let wanted = match only.cloned() {
            Some(TableName { schema, table }) => format!("false{}", condition(&Pattern { schema, table: Some(table) })),
            None => format!("{}{}", settings.wants_all, chosen.collect::<String>()),
        };
        let publications =
            [false, true].map(|is_register_only| format!("'{}'", publication(settings, is_register_only)));
        let sql = include_str!("survey.sql").replace("{publications}", &publications.join(", "));
        let text = connection.value(&sql.replace("{wanted}", &wanted)).await?;
        let mut survey: Self = serde_json::from_str(&text).map_err(broken)?;
        survey.tables.retain(|found| settings.wants(&found.name));
        Ok(Self { version: connection.version, ..survey })
    }

    /// The plain type behind domains and one array, with its modifier. Also gives the labels of the enums in it.
    pub(super) fn resolve(&self, mut oid: u32, mut modifier: i32) -> ((u32, i32, bool), Vec<String>) {
        let mut is_array = false;
        while let Some(known) = self.types.get(&oid.to_string()) {
            match (known.base, known.element) {
                (Some(base), _) => (oid, modifier) = (base, modifier.max(known.modifier)),
                (_, Some(element)) if !is_array => (oid, is_array) = (element, true),
                _ => return ((oid, modifier, is_array), self.labels_in(oid)),
            }
        }
        ((oid, modifier, is_array), Vec::new())
    }

    fn labels_in(&self, oid: u32) -> Vec<String> {
        let Some(known) = self.types.get(&oid.to_string()) else { return Vec::new() };
        let inner = known.inner.iter().chain(&known.base).chain(&known.element);
        known.labels.iter().cloned().chain(inner.flat_map(|own| self.labels_in(*own))).collect()
    }

    pub(super) fn is_sent(&self, column: &FoundColumn) -> bool {
        column.generated.is_empty() || (column.generated == "s" && self.version >= SENDS_GENERATED)
    }

    pub(super) fn sent_columns<'a>(&self, found: &'a Found) -> Vec<&'a FoundColumn> {
        found.columns.iter().filter(|column| self.is_sent(column)).collect()
    }

    /// The places of its key among the columns that are sent, if it has one that replication can go by.
    pub(super) fn key_of(&self, found: &Found) -> Option<Vec<usize>> {
        let (key, columns) = (found.key.as_ref().filter(|key| key.is_immediate)?, self.sent_columns(found));
        key.columns.iter().map(|number| columns.iter().position(|column| column.number == *number)).collect()
    }

    pub(super) fn note_on(&self, found: &Found) -> Option<String> {
        let unsent: Vec<&str> = found.columns.iter().filter(|own| !self.is_sent(own)).map(|own| &*own.name).collect();
        (!unsent.is_empty())
            .then(|| format!("It lacks {}: PostgreSQL does not send such generated columns.", unsent.join(", ")))
    }

    /// Why a table cannot be followed, and what to change. Publishing one with no usable key would make its own updates fail.
    pub(super) fn objection_to(&self, found: &Found, settings: &Settings) -> Option<String> {
        let identities = || found.parts.iter().map(|part| part.identity).chain([found.identity]);
        let has_unsent = found.columns.iter().any(|column| !self.is_sent(column));
        let why = if found.is_our_catalog {
            "It is part of an asofdb catalog."
        } else if found.parts.iter().any(|part| !part.is_logged) {
            "It is unlogged, or has an unlogged or foreign partition, so its changes are not sent."
        } else if !found.is_readable {
            "The user cannot read it. GRANT SELECT on it, and USAGE on its schema."
        } else if !found.is_owned {
            return Some(format!(
                "Only its owner can publish it. GRANT {} to the user.",
                escape_identifier(&found.owner)
            ));
        } else if found.has_policies {
            "Row security hides rows from the user. Give the user BYPASSRLS."
        } else if self.sent_columns(found).is_empty() {
            "It has no columns that are sent."
        } else if settings.is_register_only(&found.name) {
            return None;
        } else if found.key.is_none() {
            "It has no primary key. Add one, or name it in 'register-only' if it only grows."
        } else if self.key_of(found).is_none() {
            "Its key is deferrable or generated. Give it another unique index, as its REPLICA IDENTITY USING INDEX."
        } else if identities().any(|identity| identity == 'n' || (identity == 'i' && found.is_partitioned)) {
            "Its changes would not name their rows. Give it, and each partition, REPLICA IDENTITY DEFAULT."
        } else if has_unsent && self.version >= SENDS_GENERATED && identities().any(|identity| identity == 'f') {
            "Its full identity has a virtual column, which cannot be published. Give it REPLICA IDENTITY DEFAULT."
        } else {
            return None;
        };
        Some(why.to_owned())
    }
}
