//! One version of the definition of a register, a state table or a view.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use arrow::datatypes::{Field, Fields};
use serde::{Deserialize, Serialize};

use super::column::{COMMIT, Column, ColumnType, RECORDED_AT, SEQ, SYSTEM_COLUMNS};
use super::delta_features::Exposure;
use super::error::{Error, Result};
use super::ids::{CommitId, FieldId, HistoryId, TableId};
use super::retention::Retention;
use super::rights::Identity;

pub const CATALOG: &str = "asofdb";
pub const DEFAULT_SCHEMA: &str = "public";
pub const SYSTEM_SCHEMA: &str = "system";
pub const INFORMATION_SCHEMA: &str = "information_schema";
/// Each Iceberg and Paimon snapshot names the commit that it reflects under this key.
pub(crate) const COMMIT_PROPERTY: &str = "asofdb.commit";

/// Format 1 let users have a schema of this name, so it is not reserved as the other two are.
pub const POSTGRES_SCHEMA: &str = "pg_catalog";

/// Whether a schema belongs to the server.
pub fn is_reserved(schema: &str) -> bool {
    [SYSTEM_SCHEMA, INFORMATION_SCHEMA].contains(&schema)
}

pub fn check_catalog(name: &str) -> Result<()> {
    if name != CATALOG {
        return Err(Error::not_found(format!("There is no catalog {name}. The only one is {CATALOG}.")));
    }
    Ok(())
}

/// A schema and a table's name in it, both folded already.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    /// With its schema, and quoted whatever it is.
    pub fn qualified(&self) -> String {
        format!("{}.{}", quoted_name(&self.schema), quoted_name(&self.table))
    }
}

pub fn quoted_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// As a user would type it: quoted where needed, and with no schema if that is the default.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use datafusion::common::utils::quote_identifier;
        let table: Cow<str> = quote_identifier(&self.table);
        match self.schema.as_str() {
            DEFAULT_SCHEMA => f.write_str(&table),
            schema => write!(f, "{}.{table}", quote_identifier(schema)),
        }
    }
}

/// One definition of a register, a state table or a view.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    pub id: TableId,
    pub name: TableName,
    /// A register's end with the system columns. A view has none: it is planned for each query.
    pub columns: Vec<Column>,
    pub kind: TableKind,
}

/// What a table is, with all that only this kind has.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum TableKind {
    Register {
        freshness: Freshness,
        rules: Rules,
    },
    State {
        history: HistoryId,
        freshness: Freshness,
        key: Vec<String>,
        /// The merge options, under Paimon's names.
        options: BTreeMap<String, String>,
        query: BoundQuery,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        materialized: Option<Materialized>,
    },
    View {
        /// Names that replace those of the query's first columns.
        column_names: Vec<String>,
        query: BoundQuery,
        /// Its readers may read its past, even if that shows rows which it hides today.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_past_open: bool,
        /// The columns that the definition before it lacked. Queries that were stored by then do not get them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        added: Vec<String>,
    },
}

/// What marks a state table whose rows are those of its query.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Materialized {
    /// Otherwise its key follows from the query.
    pub is_key_stated: bool,
    /// Whether it has totals of retired events. Any other view can be derived again from what its tables keep.
    pub keeps_base: bool,
}

/// What a register's definition says besides its columns: its revision, event id, contract and other formats.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    /// Counts the register's definitions, from 0. Stored rows name the one that they were written under.
    pub revision: u32,
    pub event_id: Option<EventId>,
    pub contract: Option<Binding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delta: Option<Exposure>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_hudi: bool,
    /// The kinds of proposal whose approvals alone may write to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires_approval: Vec<String>,
    /// The column that says when each event was true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub valid_time: Option<FieldId>,
    /// The age at which its events are retired.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retain: Option<Retention>,
    /// Each field whose values were converted to another type, and the field that has them since.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub converted: Vec<(FieldId, FieldId)>,
    /// The name of its folder, once the register has another name than it began with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
    /// The person who created it, unless that was an admin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Identity>,
}

/// The columns by which a register tells a retry from a new event.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EventId {
    pub fields: Vec<FieldId>,
    /// A repeat with other values is dropped too, not refused.
    pub keeps_first: bool,
    /// Keys the hashes, so that nobody can choose ids that crowd the index.
    pub secret: String,
    /// The defaults with which a contract has added fields, encoded. They count as NULL does, so that an older event still is a repeat.
    pub added_defaults: BTreeMap<FieldId, Vec<u8>>,
}

impl EventId {
    pub fn places(&self, table: &Table) -> Vec<usize> {
        self.fields.iter().filter_map(|id| table.columns.iter().position(|column| column.id == *id)).collect()
    }
}

/// The contract that a register follows, and the first and last version that it has followed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    pub name: String,
    pub first: usize,
    pub last: usize,
}

/// A query's text, with what it meant when it was defined.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BoundQuery {
    pub sql: String,
    pub default_schema: String,
    pub time_zone: String,
    pub tables: Vec<(TableName, TableId)>,
    /// The columns of registers that it uses, which cannot be dropped.
    pub fields: BTreeSet<(TableId, FieldId)>,
    /// The commit whose columns and tags it was planned with.
    pub bound_at: CommitId,
    /// Whose rights a view reads with.
    pub creator: Identity,
    /// It was planned with definitions of its own commit, which had no number yet. That commit takes the place of `bound_at`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_bound_late: bool,
    /// For all earlier events too, its feeds read each state table by the definition that this had at `bound_at`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_latest: bool,
    /// Its creator was no admin, so it must never give more than that person may read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_personal: bool,
}

impl Table {
    pub fn register(id: TableId, name: TableName, fields: &Fields, freshness: Freshness) -> Result<Self> {
        if fields.is_empty() {
            return Err(Error::invalid(format!("{name} needs at least one column.")));
        }
        refuse_reserved(fields, &SYSTEM_COLUMNS)?;
        let system = [(COMMIT, ColumnType::BigInt), (SEQ, ColumnType::BigInt), (RECORDED_AT, ColumnType::TimestampTz)]
            .map(|(name, kind)| Field::new(name, kind.arrow(), false).into());
        let columns = Column::from_fields(&fields.iter().cloned().chain(system).collect())?;
        Ok(Self { id, name, columns, kind: TableKind::Register { freshness, rules: Rules::default() } })
    }

    /// The columns that are not the server's.
    pub fn user_columns(&self) -> &[Column] {
        let system = if self.is_register() { SYSTEM_COLUMNS.len() } else { usize::from(self.has_hidden_key()) };
        &self.columns[..self.columns.len().saturating_sub(system)]
    }

    pub fn materialized(&self) -> Option<&Materialized> {
        if let TableKind::State { materialized, .. } = &self.kind { materialized.as_ref() } else { None }
    }

    pub fn has_hidden_key(&self) -> bool {
        self.materialized().is_some() && self.columns.last().is_some_and(Column::is_hidden_key)
    }

    /// Whether a part of its key can be NULL, as that of a view's group can.
    pub fn has_nullable_key(&self) -> bool {
        self.key_columns().any(|column| column.nullable)
    }

    pub fn is_register(&self) -> bool {
        matches!(self.kind, TableKind::Register { .. })
    }

    pub fn rules(&self) -> Option<&Rules> {
        if let TableKind::Register { rules, .. } = &self.kind { Some(rules) } else { None }
    }

    pub fn rules_mut(&mut self) -> Option<&mut Rules> {
        if let TableKind::Register { rules, .. } = &mut self.kind { Some(rules) } else { None }
    }

    pub fn revision(&self) -> u32 {
        self.rules().map_or(0, |rules| rules.revision)
    }

    pub fn event_id(&self) -> Option<&EventId> {
        self.rules()?.event_id.as_ref()
    }

    pub fn valid_time(&self) -> Option<&Column> {
        self.column_by_id(self.rules()?.valid_time?)
    }

    /// A register's next definition, or the same one of another table, under a new name.
    pub fn renamed(&self, name: String) -> Self {
        let mut table = Self { name: TableName { table: name, ..self.name.clone() }, ..self.clone() };
        if let Some(rules) = table.rules_mut() {
            (rules.revision, rules.folder) = (rules.revision + 1, Some(self.folder_name()));
        }
        table
    }

    pub fn contract(&self) -> Option<&Binding> {
        self.rules()?.contract.as_ref()
    }

    pub fn exposure(&self) -> Option<&Exposure> {
        self.rules()?.delta.as_ref()
    }

    pub fn is_view(&self) -> bool {
        matches!(self.kind, TableKind::View { .. })
    }

    /// `register`, `state`, `materialized_view` or `view`.
    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            TableKind::Register { .. } => "register",
            TableKind::State { materialized: Some(_), .. } => "materialized_view",
            TableKind::State { .. } => "state",
            TableKind::View { .. } => "view",
        }
    }

    /// The kind, as it is called in a sentence.
    pub fn noun(&self) -> &'static str {
        match self.kind {
            TableKind::State { materialized: Some(_), .. } => "materialized view",
            TableKind::State { .. } => "state table",
            _ => self.kind_name(),
        }
    }

    pub fn freshness(&self) -> Option<&Freshness> {
        match &self.kind {
            TableKind::Register { freshness, .. } | TableKind::State { freshness, .. } => Some(freshness),
            TableKind::View { .. } => None,
        }
    }

    /// The names of the key columns. Only a state table has any.
    pub fn key(&self) -> &[String] {
        match &self.kind {
            TableKind::State { key, .. } => key,
            _ => &[],
        }
    }

    pub(crate) fn key_columns(&self) -> impl Iterator<Item = &Column> {
        self.key().iter().filter_map(|name| Some(&self.columns[self.column_index(name)?]))
    }

    pub fn column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// Whether the keys have the same names and types.
    pub fn has_key_of(&self, other: &Self) -> bool {
        self.key_columns().map(Column::field).eq(other.key_columns().map(Column::field))
    }

    /// Whether it can be searched for the keys of another definition, whose integers may be wider.
    pub fn takes_keys_of(&self, other: &Self) -> bool {
        let fits = |(own, other): (&Column, &Column)| {
            own.field() == other.field() || (&own.kind, &other.kind) == (&ColumnType::Int, &ColumnType::BigInt)
        };
        self.key() == other.key() && self.key_columns().zip(other.key_columns()).all(fits)
    }

    /// Whether all that was written for an earlier definition still works on this one.
    pub fn extends(&self, earlier: &Self) -> bool {
        let is_kept = |old: &Column| match self.is_register() {
            true => self.column_by_id(old.id).is_some_and(|column| column.kind == old.kind || column.kind.is_nested()),
            false => self.columns.iter().any(|column| column.field() == old.field()),
        };
        self.has_key_of(earlier) && earlier.columns.iter().all(is_kept)
    }

    /// Whether two definitions of a view give the same rows, whoever made them.
    pub fn is_same_view(&self, other: &Self) -> bool {
        fn meaning(table: &Table) -> Option<impl PartialEq> {
            let TableKind::View { column_names, query, .. } = &table.kind else { return None };
            Some((column_names, &query.sql, &query.tables, &query.time_zone))
        }
        meaning(self) == meaning(other)
    }

    /// Whether a later definition of a state table only adds columns, so that NULL is their true value here.
    pub fn has_only_columns_of(&self, later: &Self) -> bool {
        self.columns.iter().all(|column| later.column_index(&column.name).is_some())
    }

    /// Only a state table has one.
    pub fn history(&self) -> Option<HistoryId> {
        if let TableKind::State { history, .. } = self.kind { Some(history) } else { None }
    }

    pub fn query(&self) -> Option<&BoundQuery> {
        match &self.kind {
            TableKind::State { query, .. } | TableKind::View { query, .. } => Some(query),
            TableKind::Register { .. } => None,
        }
    }

    /// The person who defined it, unless that was an admin.
    pub fn owner(&self) -> Option<&Identity> {
        match self.query() {
            Some(query) => query.is_personal.then_some(&query.creator),
            None => self.rules()?.owner.as_ref(),
        }
    }

    pub(crate) fn query_mut(&mut self) -> Option<&mut BoundQuery> {
        match &mut self.kind {
            TableKind::State { query, .. } | TableKind::View { query, .. } => Some(query),
            TableKind::Register { .. } => None,
        }
    }

    /// The tables that the definition names.
    pub fn sources(&self) -> impl Iterator<Item = TableId> + '_ {
        self.query().into_iter().flat_map(|query| &query.tables).map(|(_, id)| *id)
    }

    /// A folder name that a person can recognise, and that is safe whatever the table is called.
    pub(crate) fn folder_name(&self) -> String {
        if let Some(first) = self.rules().and_then(|rules| rules.folder.clone()) {
            return first;
        }
        let safe = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let slug: String = self.name.table.chars().take(48).map(safe).collect();
        if self.id.is_trail() { format!("{SYSTEM_SCHEMA}-{slug}") } else { format!("{}-{slug}", self.id.0) }
    }
}

pub(crate) fn refuse_reserved(fields: &Fields, reserved: &[&str]) -> Result<()> {
    let is_reserved = |name: &str| reserved.iter().any(|word| word.eq_ignore_ascii_case(name));
    match fields.iter().find(|field| is_reserved(field.name())) {
        Some(field) => Err(Error::invalid(format!(
            "The column name {} belongs to the server. Give the column another name.",
            field.name()
        ))),
        None => Ok(()),
    }
}

/// How far a table's open-format files may lag behind its commits.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Freshness {
    pub text: String,
    micros: u64,
}

impl Default for Freshness {
    fn default() -> Self {
        Self { text: "1 minute".to_owned(), micros: 60_000_000 }
    }
}

impl Freshness {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self { text: text.to_owned(), micros: parse_duration("freshness", text)?.as_micros() as u64 })
    }

    pub fn duration(&self) -> Duration {
        Duration::from_micros(self.micros)
    }

    /// When to start work on a change, leaving some of the budget to finish in.
    pub(crate) fn start_after(&self) -> Duration {
        Duration::from_micros(self.micros / 4 * 3)
    }
}

pub fn parse_duration(option: &str, text: &str) -> Result<Duration> {
    let bad = || {
        Error::invalid(format!("'{option}' = '{text}' is not a length of time. Write it like '5 seconds' or '1 day'."))
    };
    let interval = arrow::compute::kernels::cast_utils::parse_interval_month_day_nano(text).map_err(|_| bad())?;
    let days = i128::from(interval.months) * 30 + i128::from(interval.days);
    let micros = days * 86_400_000_000 + i128::from(interval.nanoseconds / 1000);
    // Arrow would read a number with no unit as months.
    let has_unit = text.trim_end().ends_with(|c: char| c.is_ascii_alphabetic());
    match u64::try_from(micros) {
        Ok(micros) if micros > 0 && has_unit => Ok(Duration::from_micros(micros)),
        _ => Err(bad()),
    }
}
