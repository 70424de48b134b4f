//! Creating and altering a register.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use asofdb_catalog::definitions::{Commented, DefinitionChange};
use asofdb_catalog::model::column::{Column, SYSTEM_COLUMNS};
use asofdb_catalog::model::delta_features::DELTA_FEATURES;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::evolve::Rename;
use asofdb_catalog::model::formats::{EXPOSE, Format};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::retention::Retention;
use asofdb_catalog::model::table::{Binding, EventId, Freshness, Table, TableKind, TableName};
use asofdb_catalog::model::token::new_token;
use asofdb_catalog::model::valid_time::VALID_TIME_OPTION;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{self, ColumnDef, ColumnOption};

use super::Transaction;
use super::ingest::register_fields;
use super::insert::no_such_column;
use crate::parse::RECORD_OPTION;
use crate::parse::alter::Alteration;
use crate::parse::{APPROVAL_OPTION, Contents, Name, Options, normalize};

const EVENT_ID: &str = "event-id";
const ON_CONFLICT: &str = "event-id.on-conflict";
const CONTRACT: &str = "contract";
const NONE: &str = "none";

/// The column that an option names.
fn named_column<'t>(table: &'t Table, option: &str, name: &str) -> Result<&'t Column> {
    let (columns, bare) = (table.user_columns(), name.trim_matches('"'));
    let alike = columns.iter().find(|column| column.name.to_lowercase() == bare.to_lowercase());
    alike.ok_or_else(|| no_such_column(table, name).context(format!("'{option}'")))
}

pub(super) fn check_is_time(column: &Column) -> Result<()> {
    let Column { name, kind, .. } = column;
    let refusal =
        || Error::invalid(format!("'{VALID_TIME_OPTION}' takes a date or a timestamp, and {name} is {kind}."));
    column.can_be_valid_time().then_some(()).ok_or_else(refusal)
}

fn event_id(table: &Table, names: &str) -> Result<EventId> {
    let mut fields = Vec::new();
    for name in names.split(',').map(str::trim) {
        let column = named_column(table, EVENT_ID, name)?;
        if !column.kind.can_be_key() || fields.contains(&column.id) {
            return Err(Error::invalid(format!(
                "'{EVENT_ID}' takes each column once, and none that is nested, JSON or a float. {name} is {}.",
                column.kind
            )));
        }
        fields.push(column.id);
    }
    Ok(EventId { fields, keeps_first: false, secret: new_token()?, added_defaults: [].into() })
}

/// Applies the options of a register that can be changed at any time.
pub(super) fn set_options(table: &mut Table, options: &Options) -> Result<()> {
    let time = options
        .get(VALID_TIME_OPTION)
        .filter(|name| *name != NONE)
        .map(|name| named_column(table, VALID_TIME_OPTION, name));
    let time = time.map(|column| column.and_then(|column| check_is_time(column).map(|()| column.id))).transpose()?;
    let TableKind::Register { freshness, rules } = &mut table.kind else { return Ok(()) };
    if let Some(formats) = options.get(EXPOSE).map(|list| Format::of_register(list)).transpose()? {
        rules.delta = formats.contains(&Format::Delta).then(|| rules.delta.take().unwrap_or_default());
        rules.has_hudi = formats.contains(&Format::Hudi);
    }
    for (name, value) in options {
        match (name.as_str(), &mut rules.event_id) {
            (EXPOSE, _) => {}
            (DELTA_FEATURES, _) => match &mut rules.delta {
                Some(exposure) => exposure.allow(value)?,
                None => return Err(Error::invalid(format!("'{DELTA_FEATURES}' needs '{EXPOSE}' = 'delta'."))),
            },
            (APPROVAL_OPTION, _) => {
                let kinds = value.split(',').map(str::trim).filter(|kind| !["", NONE].contains(kind));
                rules.requires_approval = kinds.map(str::to_owned).collect();
            }
            (VALID_TIME_OPTION, _) => rules.valid_time = time,
            (Retention::OPTION, _) => rules.retain = (value != NONE).then(|| Retention::parse(value)).transpose()?,
            ("freshness", _) => *freshness = Freshness::parse(value)?,
            (ON_CONFLICT, Some(id)) if ["refuse", "keep-first"].contains(&value.as_str()) => {
                id.keeps_first = value == "keep-first"
            }
            (ON_CONFLICT, _) => {
                return Err(Error::invalid(format!(
                    "'{ON_CONFLICT}' is 'refuse' or 'keep-first', and needs '{EVENT_ID}'."
                )));
            }
            (EVENT_ID | CONTRACT, _) => {
                return Err(Error::invalid(format!(
                    "'{name}' holds for all of a register's history, so it is set only at CREATE. Create a register with it, and insert this one's rows."
                )));
            }
            _ => {
                return Err(Error::invalid(format!(
                    "'{name}' is not an option of a register. There are 'freshness', '{VALID_TIME_OPTION}', 'retain', '{CONTRACT}', '{EVENT_ID}', '{ON_CONFLICT}', '{APPROVAL_OPTION}', '{RECORD_OPTION}', '{EXPOSE}' and '{DELTA_FEATURES}'."
                )));
            }
        }
    }
    Ok(())
}

impl Transaction<'_> {
    pub(super) async fn create_register(
        &mut self,
        name: TableName,
        mut options: Options,
        contents: &Contents,
    ) -> Result<()> {
        let (mut binding, mut plan) = (None, None);
        let fields = match (contents, options.remove(CONTRACT)) {
            (Contents::Columns(columns), None) => {
                columns.iter().map(|column| self.field(column)).collect::<Result<Fields>>()?
            }
            (Contents::Query(query), None) => {
                let all = self.plan_rows(query, &self.scope.clone()).await?;
                let users =
                    all.schema().columns().into_iter().filter(|column| !SYSTEM_COLUMNS.contains(&column.name.as_str()));
                let users = plan.insert(LogicalPlanBuilder::from(all).project(users.map(Expr::Column))?.build()?);
                register_fields(users.schema().fields())
            }
            (Contents::Contract, Some(name)) => {
                let contract = self.definitions.contract(&name)?;
                contract.fields(binding.insert(Binding {
                    name,
                    first: contract.versions.len(),
                    last: contract.versions.len(),
                }))?
            }
            _ => {
                return Err(Error::invalid(
                    "A contract gives a register its columns. Leave out the list of columns, or the query.",
                ));
            }
        };
        let mut table = Table::register(self.context.store().tables().new_id(), name, &fields, Freshness::default())?;
        let id = options.remove(EVENT_ID).map(|names| event_id(&table, &names)).transpose()?;
        if let Some(rules) = table.rules_mut() {
            (rules.event_id, rules.contract, rules.owner) = (id, binding, self.owner());
        }
        let recording = options.remove(RECORD_OPTION);
        set_options(&mut table, &options)?;
        table.settle_exposure(&[])?;
        let table = Arc::new(table);
        self.define(DefinitionChange::Create(table.clone())).and_then(|()| self.comment_from_contract(&table))?;
        recording.map_or(Ok(()), |value| self.record_reads(table.id, &value))?;
        if let Some(plan) = plan {
            let mut sink = self.sink(table, (0..fields.len()).collect())?;
            sink.push_plan(&plan, &self.scope, self.job).await?;
            self.append(sink).await?;
        }
        Ok(())
    }

    fn data_type(&self, column: &str, kind: &ast::DataType) -> Result<DataType> {
        self.scope.data_type(kind).map_err(|error| error.context(format!("Column {column}")))
    }

    pub(super) fn field(&self, column: &ColumnDef) -> Result<Field> {
        let (name, mut nullable) = (normalize(&column.name), true);
        for option in &column.options {
            match &option.option {
                ColumnOption::NotNull => nullable = false,
                ColumnOption::Null => {}
                other => {
                    return Err(Error::invalid(format!(
                        "Column {name} cannot be {other}: a register keeps every row as given, so NOT NULL is its only constraint. For one row a key, derive a state table from it."
                    )));
                }
            }
        }
        Ok(Field::new(&name, self.data_type(&name, &column.data_type)?, nullable))
    }

    pub(super) async fn alter(&mut self, name: &Name, if_exists: bool, alterations: &[Alteration]) -> Result<()> {
        let name = name.in_schema(&self.scope.schema);
        for alteration in alterations {
            match self.definitions.current(&name).filter(|table| !table.id.is_trail()).cloned() {
                // It is a matter of rights, and so holds for any kind of table.
                Some(table)
                    if let Alteration::Set(options) = alteration
                        && let Some(value) = options.get(RECORD_OPTION) =>
                {
                    let mut others = options.clone();
                    others.remove(RECORD_OPTION);
                    self.record_reads(table.id, value)?;
                    if !others.is_empty() {
                        let name = Name { schema: Some(name.schema.clone()), table: name.table.clone() };
                        Box::pin(self.alter(&name, false, &[Alteration::Set(others)])).await?;
                    }
                }
                Some(table) if table.is_register() => self.alter_register(&table, alteration).await?,
                Some(table)
                    if let Alteration::Set(options) = alteration
                        && let (Some(list), 1, false) = (options.get(EXPOSE), options.len(), table.is_view()) =>
                {
                    self.expose_state(&table, list)?;
                }
                Some(table) => {
                    return Err(Error::invalid(format!(
                        "{name} is a {}, which its query defines. Use CREATE OR REPLACE.",
                        table.noun()
                    )));
                }
                None if if_exists => {}
                None => return Err(self.missing(&name)),
            }
        }
        Ok(())
    }

    async fn alter_register(&mut self, table: &Arc<Table>, alteration: &Alteration) -> Result<()> {
        if let Some(binding) = table.contract().filter(|_| !matches!(alteration, Alteration::Set(_))) {
            return Err(Error::invalid(format!(
                "The contract {} gives {} its columns. Register a new version of that.",
                binding.name, table.name
            )));
        }
        let (mut fields, mut renames): (Vec<Field>, _) =
            (table.user_columns().iter().map(Column::declared_field).collect(), Vec::new());
        let place = |name: &String| {
            table
                .user_columns()
                .iter()
                .position(|column| column.name == *name)
                .ok_or_else(|| no_such_column(table, name))
        };
        match alteration {
            Alteration::Add { column, if_not_exists: true } if place(&normalize(&column.name)).is_ok() => return Ok(()),
            Alteration::Drop { column, if_exists: true } if place(column).is_err() => return Ok(()),
            Alteration::Add { column, .. } => match self.field(column)? {
                field if field.is_nullable() => fields.push(field),
                field => {
                    return Err(Error::invalid(format!(
                        "{} cannot be NOT NULL, as it is NULL in the rows that are stored.",
                        field.name()
                    )));
                }
            },
            Alteration::Drop { column, .. } => drop(fields.remove(place(column)?)),
            Alteration::Rename { column, to } => {
                fields[place(column)?].set_name(to);
                renames.push((vec![column.clone()], to.clone()));
            }
            Alteration::Retype { column, to, .. } => fields[place(column)?].set_data_type(self.data_type(column, to)?),
            Alteration::AllowNull { column } => fields[place(column)?].set_nullable(true),
            Alteration::Set(_) => {}
        }
        let fields = Fields::from(fields);
        let evolved = table.evolved(self.definitions.versions(table.id).map(|(_, earlier)| earlier), &fields, &renames);
        if let Alteration::Retype { column, using, .. } = alteration
            && (using.is_some() || evolved.is_err())
        {
            return self.convert_column(table, place(column)?, &fields, using.as_deref());
        }
        let mut altered = evolved?;
        if let Alteration::Set(options) = alteration {
            set_options(&mut altered, options)?;
            let kinds = altered.rules().filter(|_| options.contains_key(APPROVAL_OPTION));
            kinds
                .iter()
                .flat_map(|rules| &rules.requires_approval)
                .try_for_each(|kind| self.check_writes_to(kind, table))?;
            if altered.valid_time() != table.valid_time() {
                self.check_events_have_times(&Arc::new(altered.clone())).await?;
            }
        }
        self.replace_register(table, altered)
    }

    /// Changes a register's columns to those of its contract's new version.
    pub(super) fn follow_contract(&mut self, table: &Table, binding: Binding) -> Result<()> {
        let contract = self.definitions.contract(&binding.name)?;
        let (fields, renames): (_, Vec<Rename>) = (contract.fields(&binding)?, contract.renames(&binding)?);
        let mut evolved =
            table.evolved(self.definitions.versions(table.id).map(|(_, earlier)| earlier), &fields, &renames)?;
        evolved.rules_mut().into_iter().for_each(|rules| rules.contract = Some(binding.clone()));
        contract.note_defaults(&binding, table, &mut evolved)?;
        self.replace_register(table, evolved.clone()).and_then(|()| self.comment_from_contract(&evolved))
    }

    /// Replaces a register's definition. Comments are kept by column name, so they are moved or cleared with their columns.
    pub(super) fn replace_register(&mut self, old: &Table, mut new: Table) -> Result<()> {
        new.settle_exposure(
            &self.definitions.versions(old.id).map(|(_, earlier)| earlier.clone()).collect::<Vec<_>>(),
        )?;
        let (mut cleared, mut moved) = (Vec::new(), Vec::new());
        for column in old.user_columns() {
            let (on, name) = (
                Commented::Column(old.id, column.name.clone()),
                new.column_by_id(new.successor_of(column.id)).map(|same| same.name.clone()),
            );
            if let Some(text) =
                self.definitions.comment(&on, CommitId::LATEST).filter(|_| name.as_ref() != Some(&column.name))
            {
                moved.extend(name.map(|name| DefinitionChange::Comment {
                    on: Commented::Column(old.id, name),
                    text: Some(text.to_owned()),
                }));
                cleared.push(DefinitionChange::Comment { on, text: None });
            }
        }
        [DefinitionChange::Replace(Arc::new(new))]
            .into_iter()
            .chain(cleared)
            .chain(moved)
            .try_for_each(|change| self.define(change))
    }

    /// Uses each `doc` in the contract's schema as a comment, where the table or the column has none yet.
    fn comment_from_contract(&mut self, table: &Table) -> Result<()> {
        let Some(binding) = table.contract() else { return Ok(()) };
        for (column, text) in self.definitions.contract(&binding.name)?.meanings(binding)? {
            let on = column.map_or(Commented::Table(table.id), |name| Commented::Column(table.id, name));
            let comment = DefinitionChange::Comment { on: on.clone(), text: Some(text) };
            if self.definitions.comment(&on, CommitId::LATEST).is_none() && self.definitions.check(&comment).is_ok() {
                self.define(comment)?;
            }
        }
        Ok(())
    }
}
