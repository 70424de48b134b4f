//! Makes and alters the register and the state table that follow one table of a source.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::definitions::merge_options::{FROM_HORIZON, KIND_COLUMN, ROW_KIND_OPTION, is_reserved_column};
use asofdb_catalog::definitions::source::{Followed, Move, OPERATION_COLUMN, SOURCE_TIME_COLUMN, SourceChange};
use asofdb_catalog::model::column::{Column, ColumnType};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::formats::EXPOSE;
use asofdb_catalog::model::ids::{CommitId, FieldId, TableId};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, Freshness, Table, TableName, quoted_name};
use asofdb_catalog::model::valid_time::VALID_TIME_OPTION;

use super::Transaction;
use super::register::set_options;
use super::source::events_schema;
use crate::parse::{Name, Options, StateDefinition};

/// The operations that take a row away. Their events hold only its key.
pub const REMOVALS: [&str; 2] = ["delete", "truncate"];

/// A table as its source has it now.
pub struct Layout {
    /// At the source.
    pub name: TableName,
    /// Each column, with the register's field that has held it so far.
    pub columns: Vec<(String, DataType, Option<FieldId>)>,
    pub key: Vec<usize>,
    pub is_register_only: bool,
    /// A transaction that is not yet committed has rows in the columns so far.
    pub has_rows_under_way: bool,
    pub notes: serde_json::Value,
}

/// The first of `name`, `name_1`, `name_2` and so on that is free.
fn free_name(name: &str, mut is_free: impl FnMut(&str) -> bool) -> String {
    let mut names = [name.to_owned()].into_iter().chain((1..).map(|number| format!("{name}_{number}")));
    names.find(|name| is_free(name)).unwrap_or_default()
}

/// The query of the state table that has these columns of a register of changes.
pub(super) fn state_query(register: &Table, columns: &[&str]) -> String {
    format!(
        "SELECT {}, CASE WHEN {OPERATION_COLUMN} IN ('{}') THEN '-D' ELSE '+I' END AS {KIND_COLUMN} FROM {}",
        columns.iter().map(|name| quoted_name(name)).collect::<Vec<_>>().join(", "),
        REMOVALS.join("', '"),
        register.name.qualified(),
    )
}

/// Whether a register of changes has this column beside those of its table.
pub fn is_own_column(name: &str) -> bool {
    [OPERATION_COLUMN, SOURCE_TIME_COLUMN].contains(&name)
}

/// The fields of a layout's columns, then those of `earlier` columns, and then a register's own. A name in `split` goes to none.
fn fields(layout: &Layout, earlier: &[&Column], split: &[&str]) -> Vec<Field> {
    let mut taken: HashSet<String> = split.iter().map(|name| name.to_lowercase()).collect();
    let mut field = |name: &str, kind: DataType| {
        let is_ours = is_reserved_column(name) || is_own_column(&name.to_lowercase());
        let name = if is_ours { format!("source{name}") } else { name.to_owned() };
        Field::new(free_name(&name, |name| taken.insert(name.to_lowercase())), kind, true)
    };
    let whole =
        layout.columns.iter().map(|(name, kind, _)| (!split.contains(&&**name)).then(|| field(name, kind.clone())));
    let whole: Vec<Option<Field>> = whole.collect();
    let earlier: Vec<Field> = earlier.iter().map(|column| field(&column.name, column.kind.declared())).collect();
    let each = whole.into_iter().zip(&layout.columns);
    let mut fields: Vec<Field> =
        each.map(|(own, (name, kind, _))| own.unwrap_or_else(|| field(name, kind.clone()))).chain(earlier).collect();
    fields.push(Field::new(OPERATION_COLUMN, DataType::Utf8, true));
    fields.push(Field::new(SOURCE_TIME_COLUMN, ColumnType::TimestampTz.arrow(), true));
    fields
}

impl Transaction<'_> {
    /// Gives a source's table a register with these columns. A table that was not followed until now awaits a copy.
    pub(crate) fn lay_out(&mut self, source: &str, layout: &Layout) -> Result<()> {
        let (now, known) = (self.scope.point.commit, self.definitions.source_table(source, &layout.name));
        let known = known.filter(|own| own.is_register_only == layout.is_register_only).cloned();
        let known = known.and_then(|own| Some((self.definitions.live(own.register).ok()?.clone(), own)));
        let register = match &known {
            Some((register, own)) => self.alter_followed(source, register, own.state, layout)?,
            None => self.create_followed(source, layout)?,
        };
        let fields: Vec<FieldId> = register.columns[..layout.columns.len()].iter().map(|column| column.id).collect();
        let key_of = |fields: &[FieldId], key: &[usize]| match key {
            [] => fields.to_vec(),
            _ => key.iter().map(|place| fields[*place]).collect(),
        };
        let known = known.map(|(_, own)| own);
        let keyed_since = match &known {
            Some(own) if key_of(&own.fields, &own.key) == key_of(&fields, &layout.key) => own.keyed_since,
            Some(_) if !layout.is_register_only || self.has_rows(register.id, layout) => now,
            _ => CommitId(0),
        };
        let followed = Followed {
            register: register.id,
            state: known.as_ref().and_then(|own| own.state).filter(|id| self.definitions.live(*id).is_ok()),
            fields,
            key: layout.key.clone(),
            is_register_only: layout.is_register_only,
            keyed_since,
            notes: layout.notes.clone(),
            is_released: false,
        };
        self.change_source(source, SourceChange::Follow(layout.name.clone(), Arc::new(followed)))?;
        if known.is_none_or(|own| own.is_released) {
            let (register, why) = (register.id, "was waiting for its copy".to_owned());
            self.change_source(source, SourceChange::Unseen { register, after: now, why, missing: None })?;
        }
        Ok(())
    }

    fn has_rows(&self, register: TableId, layout: &Layout) -> bool {
        layout.has_rows_under_way || self.context.store().tables().has_events(register)
    }

    fn create_followed(&mut self, source: &str, layout: &Layout) -> Result<Table> {
        let (TableName { schema, table }, schemas) = (&layout.name, [source.to_owned(), events_schema(source)]);
        let is_free = |table: &str| {
            let name = |schema: &String| TableName { schema: schema.clone(), table: table.to_owned() };
            schemas.iter().all(|schema| self.definitions.current(&name(schema)).is_none())
        };
        let table =
            free_name(&if schema == DEFAULT_SCHEMA { table.clone() } else { format!("{schema}_{table}") }, is_free);
        let (id, name) = (self.context.store().tables().new_id(), TableName { schema: events_schema(source), table });
        let mut register = Table::register(id, name, &fields(layout, &[], &[]).into(), Freshness::default())?;
        set_options(&mut register, &[(VALID_TIME_OPTION.to_owned(), SOURCE_TIME_COLUMN.to_owned())].into())?;
        self.define(DefinitionChange::Create(Arc::new(register.clone()))).map(|()| register)
    }

    /// A column that the source has dropped, or given a type that its own cannot take, stays for the events that it has.
    fn alter_followed(&mut self, source: &str, old: &Table, state: Option<TableId>, layout: &Layout) -> Result<Table> {
        let kept = |(_, kind, id): &(String, DataType, Option<FieldId>)| {
            let (column, kind) = (old.column_by_id((*id)?)?, ColumnType::nearest(kind)?);
            (column.kind.declared() == kind.declared() || column.kind.widens_to(&kind)).then_some(column)
        };
        let kept: Vec<Option<&Column>> = layout.columns.iter().map(kept).collect();
        let mut earlier: Vec<&Column> = old.user_columns().iter().filter(|own| !is_own_column(&own.name)).collect();
        earlier.retain(|column| !kept.contains(&Some(column)));
        for ((name, _, id), _) in layout.columns.iter().zip(&kept).filter(|(_, kept)| kept.is_none()) {
            let reads_it = |table: &Table| {
                Some(table.id) != state
                    && table.query().zip(*id).is_some_and(|(own, id)| own.fields.contains(&(old.id, id)))
            };
            if let Some(reader) = self.definitions.tables(CommitId::LATEST).find(|table| reads_it(table)) {
                let message = format!(
                    "{name} of {} needs another type, and {} would not see its new values. Drop that first.",
                    old.name, reader.name
                );
                return Err(Error::new(ErrorKind::Precondition, message));
            }
        }
        // With no copy to give old rows the new type, a query by the plain name would miss some values.
        let splits = layout.is_register_only && self.has_rows(old.id, layout);
        let was_split = |id| self.definitions.moves(old.id).iter().any(|own| own.is_split && own.to == id);
        let split = layout.columns.iter().zip(&kept).filter_map(|((name, _, id), kept)| {
            (was_split((*id)?) || (splits && kept.is_none())).then_some(name.as_str())
        });
        let split: Vec<&str> = split.collect();
        let fields = fields(layout, &earlier, &split);
        let before = kept.iter().copied().chain(earlier.iter().copied().map(Some));
        let renames = before.zip(&fields).filter_map(|(old, new)| Some((vec![old?.name.clone()], new.name().clone())));
        let versions = self.definitions.versions(old.id).map(|(_, version)| version);
        let new = old.evolved(versions, &Fields::from(fields.clone()), &renames.collect::<Vec<_>>())?;
        if new.columns != old.columns {
            self.replace_register(old, new.clone())?;
        }
        for ((name, _, id), column) in layout.columns.iter().zip(&new.columns) {
            // A dropped column whose name is taken again gets a number, and an erasure by that name must still reach it.
            let namesake = earlier.iter().find(|own| own.name == column.name && Some(own.id) != *id).map(|own| own.id);
            for from in id.filter(|id| *id != column.id).into_iter().chain(namesake) {
                let moved = Move { from, to: column.id, is_split: split.contains(&name.as_str()) };
                self.change_source(source, SourceChange::Moved(old.id, moved))?;
            }
        }
        Ok(new)
    }

    /// Creates or replaces the state table, unless it has the register's present columns already.
    pub(crate) async fn derive_followed(&mut self, source: &str, name: &TableName) -> Result<()> {
        let Some(followed) = self.definitions.source_table(source, name).filter(|own| !own.is_register_only).cloned()
        else {
            return Ok(());
        };
        let register = self.definitions.live(followed.register)?.clone();
        let columns: Vec<&Column> = followed.fields.iter().filter_map(|id| register.column_by_id(*id)).collect();
        let mut sql = state_query(&register, &columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>());
        if followed.keyed_since.0 > 0 {
            sql += &format!(" WHERE _commit > {}", followed.keyed_since);
        }
        let old = followed.state.and_then(|id| self.definitions.live(id).ok());
        let is_current = |state: &&Arc<Table>| {
            let mut kinds = state.columns.iter().zip(&columns);
            state.query().is_some_and(|query| {
                query.sql == sql && columns.iter().all(|column| query.fields.contains(&(register.id, column.id)))
            }) && kinds.all(|(own, wanted)| own.kind.declared() == wanted.kind.declared())
        };
        if old.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let options = self.options_of_followed(&register, old);
        let state = TableName { schema: source.to_owned(), table: register.name.table.clone() };
        let definition = StateDefinition {
            name: Name { schema: Some(state.schema.clone()), table: state.table.clone() },
            if_not_exists: false,
            or_replace: old.is_some(),
            is_materialized: false,
            key: followed.key.iter().filter_map(|place| Some(columns.get(*place)?.name.clone())).collect(),
            options,
            sql,
            cascades: false,
        };
        self.create_state(state.clone(), &definition).await?;
        let made = self.definitions.current(&state).map(|table| table.id);
        let made = made.ok_or_else(|| Error::internal("A state table was not made."))?;
        let followed = Followed { state: Some(made), ..Followed::clone(&followed) };
        self.change_source(source, SourceChange::Follow(name.clone(), Arc::new(followed)))
    }

    /// Those of the state table that a register of changes feeds. `old` is the definition that it replaces.
    pub(super) fn options_of_followed(&self, register: &Table, old: Option<&Arc<Table>>) -> Options {
        let mut options = Options::from([(ROW_KIND_OPTION.to_owned(), KIND_COLUMN.to_owned())]);
        if self.definitions.horizon(register).0 > 0 {
            options.insert(FROM_HORIZON.to_owned(), "true".to_owned());
        }
        options.extend(old.and_then(|old| old.expose_option()).map(|list| (EXPOSE.to_owned(), list)));
        options
    }

    /// Refuses a user's change of a table that a source keeps. Its register's options, and its state's formats, stay the user's.
    pub(super) fn check_leaves_followed(&self, change: &DefinitionChange) -> Result<()> {
        match change {
            DefinitionChange::Replace(new)
                if self.definitions.live(new.id).is_ok_and(|old| {
                    old.columns == new.columns && old.name == new.name && old.history() == new.history()
                }) =>
            {
                Ok(())
            }
            DefinitionChange::Replace(table) => self.definitions.check_not_followed(table.id),
            DefinitionChange::Drop(id) => self.definitions.check_not_followed(*id).and_then(|()| {
                let Some((source, _)) = self.definitions.sources_feeding(*id).next() else { return Ok(()) };
                Err(Error::new(
                    ErrorKind::Precondition,
                    format!("The source {source} feeds it. DROP SOURCE {source} first."),
                ))
            }),
            _ => Ok(()),
        }
    }
}
