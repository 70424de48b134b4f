//! Makes the database's definitions like those of some files, whatever their order. It drops nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use asofdb_catalog::commit::{Change, ReadSet};
use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::merge_options::{KIND_COLUMN, ROW_KIND_OPTION};
use asofdb_catalog::model::column::ColumnType;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::retention::Retention;
use asofdb_catalog::model::table::{BoundQuery, Freshness, Table, TableName};
use datafusion::sql::sqlparser::ast::ColumnDef;

use super::Transaction;
use super::preview::texts;
use crate::parse::alter::Alteration;
use crate::parse::inspect::has_wildcard;
use crate::parse::proposal_kind::KindDefinition;
use crate::parse::{
    Contents, Name, Options, PAST_OPTION, SCHEMA_OPTION, StateDefinition, ViewDefinition, Write, ZONE_OPTION,
    own_definition, stored_query,
};

/// A definition with a query.
#[derive(Clone)]
pub(super) enum Wanted {
    State(StateDefinition),
    View(ViewDefinition),
}

/// The definitions of a transaction, and the count of its changes, at one moment.
pub(crate) struct Mark(Arc<Definitions>, usize);

impl Transaction<'_> {
    pub(crate) fn mark(&self) -> Mark {
        Mark(self.definitions.clone(), self.changes.len())
    }

    /// Takes back the changes since a mark, if they leave every text as it was.
    pub(crate) fn undo_if_unchanged(&mut self, Mark(before, count): Mark) {
        let is_idle =
            |change: &Change| matches!(change, Change::Define(own) if texts(own, &before, &self.definitions).is_none());
        if self.changes[count..].iter().all(is_idle) {
            self.changes.truncate(count);
            self.definitions = before;
        }
    }

    /// Each write comes with the start of its text, for errors. Gives what the database has, and keeps, that they lack.
    pub(crate) async fn apply(&mut self, writes: &[(&str, &Write)]) -> Result<Vec<String>> {
        let (mut named, mut kept) = (BTreeSet::new(), Vec::new());
        for (start, write) in writes {
            let (name, wanted) = match write {
                Write::CreateSchema { name, .. } if self.definitions.has_schema(name) => continue,
                Write::CreateSchema { .. } => {
                    self.run(write).await?;
                    continue;
                }
                Write::CreateProposalKind(_) | Write::Comment { .. } => continue,
                Write::CreateRegister { name, contents: Contents::Columns(_) | Contents::Contract, .. } => (name, None),
                Write::CreateState(own) => (&own.name, Some(Wanted::State(own.clone()))),
                Write::CreateView(own) => (&own.name, Some(Wanted::View(own.clone()))),
                _ => return Err(Error::invalid(format!("{start}: apply takes only definitions."))),
            };
            let name = name.in_schema(&self.scope.schema);
            if !named.insert(name.clone()) {
                return Err(Error::invalid(format!("{name} is defined twice.")));
            }
            self.wanted.extend(wanted.map(|wanted| (name, wanted)));
        }
        let existing = self.definitions.tables(CommitId::LATEST).filter(|table| !table.id.is_trail());
        let (listed, lacking): (Vec<_>, Vec<_>) = existing.partition(|table| named.contains(&table.name));
        let lacking = lacking.into_iter().filter(|table| self.definitions.source_of(table.id).is_none());
        kept.extend(lacking.map(|table| format!("the {} {}", table.noun(), table.name)));
        let definitions = listed.iter().map(|table| table.id).collect();
        self.require(ReadSet { at: self.scope.point.commit, definitions, ..ReadSet::default() });

        for (start, write) in writes {
            kept.extend(self.make_register_as(write).await.map_err(|error| error.context(start))?);
        }
        while let Some(name) = self.wanted.keys().next().cloned() {
            self.bring_up_to_date(name).await?;
        }
        // An option or a comment may name a kind of proposal.
        let mut kinds_first = writes.to_vec();
        kinds_first.sort_by_key(|(_, write)| !matches!(write, Write::CreateProposalKind(_)));
        for (start, write) in kinds_first {
            kept.extend(self.settle(write).await.map_err(|error| error.context(start))?);
        }
        self.finish_definitions().await.map(|()| kept)
    }

    /// For kinds of proposal, comments and the options of registers. Gives the options that a register has besides.
    async fn settle(&mut self, write: &Write) -> Result<Vec<String>> {
        let (before, mut kept) = (self.mark(), Vec::new());
        match write {
            Write::CreateProposalKind(own) => {
                self.create_proposal_kind(&KindDefinition { or_replace: true, if_not_exists: false, ..own.clone() })
                    .await?;
                // Its queries may rest on definitions that this commit changes.
                if self
                    .definitions
                    .proposal_kind(&own.name, CommitId::LATEST)
                    .is_some_and(|kind| kind.queries().any(|query| query.bound_at == self.own_commit()))
                {
                    return Ok(kept);
                }
            }
            Write::Comment { .. } => self.run(write).await?,
            Write::CreateRegister { name, options, .. } => {
                let (table, mut options) = (self.register_named(name)?, options.clone());
                if let Write::CreateRegister { options: present, .. } =
                    own_definition(&self.audience().statement(&table)?)?
                {
                    // Left on, it would go on dropping events that the files say are kept.
                    options.entry(Retention::OPTION.to_owned()).or_insert_with(|| "none".to_owned());
                    let others = present
                        .iter()
                        .filter(|(name, value)| !options.contains_key(*name) && **value != Freshness::default().text);
                    kept.extend(others.map(|(name, _)| format!("the option '{name}' of {}", table.name)));
                    let words = |text: &str| text.to_lowercase().replace([' ', '"'], "");
                    options.retain(|name, value| present.get(name).is_none_or(|own| words(own) != words(value)));
                }
                self.alter(name, false, &[Alteration::Set(options)]).await?;
            }
            _ => {}
        }
        self.undo_if_unchanged(before);
        Ok(kept)
    }

    fn register_named(&self, name: &Name) -> Result<Arc<Table>> {
        let name = name.in_schema(&self.scope.schema);
        match self.definitions.current(&name) {
            Some(table) if table.is_register() => Ok(table.clone()),
            Some(table) => Err(of_other_kind(table)),
            None => Err(self.missing(&name)),
        }
    }

    /// Creates a register, or gives it the columns. Gives those that it has besides.
    async fn make_register_as(&mut self, write: &Write) -> Result<Vec<String>> {
        let Write::CreateRegister { name, contents, .. } = write else { return Ok(Vec::new()) };
        if self.definitions.current(&name.in_schema(&self.scope.schema)).is_none() {
            return self.run(write).await.map(|()| Vec::new());
        }
        let (table, Contents::Columns(columns)) = (self.register_named(name)?, contents) else { return Ok(Vec::new()) };
        let (mut others, mut alterations) = (table.user_columns().to_vec(), Vec::new());
        for column @ ColumnDef { data_type, .. } in columns {
            let field = self.field(column)?;
            let Some(own) = others.extract_if(.., |own| own.name == *field.name()).next() else {
                alterations.push(Alteration::Add { column: Box::new(column.clone()), if_not_exists: false });
                continue;
            };
            if ColumnType::nearest(field.data_type()).is_none_or(|kind| kind.to_string() != own.kind.to_string()) {
                alterations.push(Alteration::Retype { column: own.name.clone(), to: data_type.clone(), using: None });
            }
            match (own.nullable, field.is_nullable()) {
                (false, true) => alterations.push(Alteration::AllowNull { column: own.name }),
                (true, false) => return Err(Error::invalid(format!("{} cannot become NOT NULL.", own.name))),
                _ => {}
            }
        }
        self.cascade_if(true, &table.name);
        self.alter(name, false, &alterations).await?;
        Ok(others.iter().map(|column| format!("the column {} of {}", column.name, table.name)).collect())
    }

    /// Creates or replaces a table with a query, unless it is so already.
    pub(super) async fn make_as(&mut self, name: &TableName, wanted: Wanted) -> Result<()> {
        if let Some(table) = self.definitions.current(name) {
            let is_same = match (own_definition(&self.audience().statement(table)?)?, &wanted, table.query()) {
                (Write::CreateState(own), Wanted::State(new), Some(query)) => {
                    // `CREATE STATE TABLE` makes a materialized view of a query that needs one.
                    (own.is_materialized || !new.is_materialized)
                        && own.key == new.key
                        && self.means_the_same(query, (&own.sql, own.options), (&new.sql, new.options.clone()))?
                }
                (Write::CreateView(own), Wanted::View(new), Some(query)) => {
                    own.columns == new.columns
                        && self.means_the_same(query, (&own.sql, own.options), (&new.sql, new.options.clone()))?
                }
                _ => return Err(of_other_kind(table)),
            };
            if is_same {
                self.postponed.unchanged.insert(name.clone(), wanted);
                return Ok(());
            }
        }
        self.replace_cascading(name.clone(), wanted).await.map_err(|error| error.context(name))
    }

    /// Whether a file's query has a `*`, and its tables have other columns than when the same text was stored.
    pub(super) fn takes_in_more(&self, stored: &BoundQuery, given: &Wanted) -> Result<bool> {
        let (Wanted::State(StateDefinition { sql, .. }) | Wanted::View(ViewDefinition { sql, .. })) = given;
        let (given, audience) = (stored_query(sql)?, self.audience());
        let shown = |keeps_types| Ok::<_, Error>(stored_query(&audience.text(stored, keeps_types)?)?.to_string());
        Ok(has_wildcard(&given) && ![shown(true)?, shown(false)?].contains(&given.to_string()))
    }

    /// Each side is a query's text and its options. Spaces, comments and options at their defaults make no difference.
    fn means_the_same(&self, stored: &BoundQuery, mut old: (&str, Options), mut new: (&str, Options)) -> Result<bool> {
        let freshness = Freshness::default().text;
        let defaults = [
            ("freshness", freshness.as_str()),
            (SCHEMA_OPTION, &self.scope.schema),
            (ZONE_OPTION, &self.scope.planner.zone),
            (PAST_OPTION, "closed"),
        ];
        for options in [&mut old.1, &mut new.1] {
            options.retain(|name, value| !defaults.contains(&(name, value)));
        }
        // A table that is fed by changes gets this by itself.
        let is_implied = !new.1.contains_key(ROW_KIND_OPTION) && stored.sql.to_lowercase().contains("changes");
        old.1.retain(|name, value| !(is_implied && name == ROW_KIND_OPTION && value == KIND_COLUMN));
        let has_its_names =
            stored.tables.iter().all(|(name, id)| self.definitions.live(*id).is_ok_and(|own| own.name == *name));
        let [shown, written, wanted] =
            [old.0, &stored.sql, new.0].map(|sql| stored_query(sql).map(|query| query.to_string()));
        let wanted = wanted?;
        Ok(old.1 == new.1 && (shown? == wanted || (has_its_names && written? == wanted)))
    }
}

fn of_other_kind(table: &Table) -> Error {
    Error::invalid(format!("{} is a {} here, and apply drops nothing. Drop it first.", table.name, table.noun()))
}
