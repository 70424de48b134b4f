//! The statement that would create a table again, as `SHOW CREATE` gives it.

use std::borrow::Cow;

use asofdb_catalog::definitions::Definitions;
use asofdb_catalog::definitions::proposal_kind::{Insertion, ProposalKind};
use asofdb_catalog::model::column::{Column, UTC};
use asofdb_catalog::model::delta_features::{DELTA_FEATURES, Exposure};
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::formats::EXPOSE;
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::retention::Retention;
use asofdb_catalog::model::table::{BoundQuery, DEFAULT_SCHEMA, Table, TableKind};
use asofdb_catalog::model::valid_time::VALID_TIME_OPTION;
use datafusion::sql::sqlparser::keywords::ALL_KEYWORDS;

use super::references::{Form, find_references};
use crate::parse::inspect::has_column;
use crate::parse::tokens::reference_offsets;
use crate::parse::{APPROVAL_OPTION, PAST_OPTION, SCHEMA_OPTION, ZONE_OPTION, stored_query};

/// Where the shown statement is meant to run. The statement spells out each schema or time zone that differs from the one
/// there, or from the default.
#[derive(Clone, Copy)]
pub(crate) struct Audience<'a> {
    pub definitions: &'a Definitions,
    pub commit: CommitId,
    pub schema: &'a str,
    pub zone: &'a str,
}

pub(crate) fn quoted(name: &str) -> Cow<'_, str> {
    datafusion::common::utils::quote_identifier(name)
}

/// Quotes a name, also if it is a keyword, for places where the parser would read it as that keyword.
fn quoted_if_keyword(name: &str) -> Cow<'_, str> {
    match ALL_KEYWORDS.binary_search(&&name.to_uppercase()[..]) {
        Ok(_) => format!("\"{name}\"").into(),
        Err(_) => quoted(name),
    }
}

fn option(name: &str, value: &str) -> String {
    format!("{} = {}", quoted_text(name), quoted_text(value))
}

pub(crate) fn quoted_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn names(names: &[String]) -> String {
    names.iter().map(|name| quoted(name)).collect::<Vec<_>>().join(", ")
}

impl Audience<'_> {
    pub(crate) fn statement(self, table: &Table) -> Result<String> {
        let name = match table.name.schema == DEFAULT_SCHEMA && self.schema != DEFAULT_SCHEMA {
            true => format!("{DEFAULT_SCHEMA}.{}", table.name),
            false => table.name.to_string(),
        };
        Ok(match &table.kind {
            TableKind::Register { freshness, rules } => {
                let mut options = vec![option("freshness", &freshness.text)];
                options.extend(rules.contract.iter().map(|binding| option("contract", &binding.name)));
                if let Some(id) = &rules.event_id {
                    let names: Vec<&str> =
                        id.places(table).into_iter().map(|place| table.columns[place].name.as_str()).collect();
                    options.push(option("event-id", &names.join(", ")));
                    options.extend(id.keeps_first.then(|| option("event-id.on-conflict", "keep-first")));
                }
                options.extend(table.expose_option().map(|list| option(EXPOSE, &list)));
                let allowed = rules.delta.as_ref().map(Exposure::allowed).filter(|allowed| !allowed.is_empty());
                options.extend(allowed.map(|allowed| option(DELTA_FEATURES, &allowed)));
                options.extend(table.valid_time().map(|time| option(VALID_TIME_OPTION, &time.name)));
                options.extend(rules.retain.iter().map(|retention| option(Retention::OPTION, &retention.0)));
                let kinds = rules.requires_approval.join(", ");
                options.extend((!kinds.is_empty()).then(|| option(APPROVAL_OPTION, &kinds)));
                let column = |column: &Column| {
                    let name = if column.name == "constraint" {
                        quoted_if_keyword(&column.name)
                    } else {
                        quoted(&column.name)
                    };
                    format!("  {name} {}{}", column.kind, if column.nullable { "" } else { " NOT NULL" })
                };
                let columns = match rules.contract {
                    Some(_) => String::new(),
                    None => {
                        format!(" (\n{}\n)", table.user_columns().iter().map(column).collect::<Vec<_>>().join(",\n"))
                    }
                };
                format!("CREATE REGISTER TABLE {name}{columns} WITH ({})", options.join(", "))
            }
            TableKind::State { freshness, key, options, query, .. } => {
                let own = options.iter().map(|(name, value)| option(name, value));
                let options: Vec<_> =
                    own.chain([option("freshness", &freshness.text)]).chain(self.meanings(query)).collect();
                let (key, text) = (names(key), self.text(query, true)?);
                let is_stated = table.materialized().is_none_or(|own| own.is_key_stated);
                let (noun, key) = (
                    table.noun().to_uppercase(),
                    if is_stated { format!(" PRIMARY KEY ({key})") } else { String::new() },
                );
                format!("CREATE {noun} {name}{key}\nWITH ({}) AS\n{text}", options.join(", "))
            }
            TableKind::View { column_names, query, is_past_open, .. } => {
                let mut options = self.meanings(query);
                options.extend(is_past_open.then(|| option(PAST_OPTION, "open")));
                let listed =
                    |start: &str, list: String| if list.is_empty() { list } else { format!("{start}({list})") };
                let (columns, options) = (listed(" ", names(column_names)), listed(" WITH ", options.join(", ")));
                format!("CREATE VIEW {name}{columns}{options} AS\n{}", self.text(query, false)?)
            }
        })
    }

    fn meanings(self, query: &BoundQuery) -> Vec<String> {
        let settings = [
            (SCHEMA_OPTION, &query.default_schema, self.schema, DEFAULT_SCHEMA),
            (ZONE_OPTION, &query.time_zone, self.zone, UTC),
        ];
        let said = settings.into_iter().filter(|(_, own, here, default)| own != here || own != default);
        said.map(|(name, own, ..)| option(name, own)).collect()
    }

    /// The statement that would create a kind of proposal again.
    pub(crate) fn kind(self, name: &str, kind: &ProposalKind) -> Result<String> {
        let mut text = format!("CREATE PROPOSAL KIND {}", quoted(name));
        text.extend(column_list(&kind.columns).map(|columns| format!(" ({columns})")));
        // A query may end in a comment, so its bracket is closed on the next line.
        let bracketed =
            |query: String| if query.contains("--") { format!("({query}\n)") } else { format!("({query})") };
        if let Some(query) = &kind.holds_while {
            text += &format!("\n  HOLDS WHILE {}", bracketed(self.text(query, false)?));
        }
        for (clause, query) in [("APPROVALS", &kind.approvals), ("VALID FOR", &kind.valid_for)] {
            if let Some(query) = query {
                text += &format!("\n  {clause} {}", self.text(query, false)?.trim_start_matches("SELECT "));
            }
        }
        if let Some(Insertion { register, fields, query }) = &kind.carry_out
            && let Some((_, table)) = self.definitions.version(*register, self.commit)
        {
            let columns: Vec<_> = fields.iter().filter_map(|id| Some(table.column_by_id(*id)?.name.clone())).collect();
            let insert = format!("INSERT INTO {} ({}) {}", table.name, names(&columns), self.text(query, false)?);
            text += &format!("\n  CARRY OUT {}", bracketed(insert));
        }
        Ok(text)
    }

    /// The text of a stored query, with today's names. A table whose columns have changed since is wrapped in a subquery
    /// that restores those it had.
    pub(crate) fn text(self, query: &BoundQuery, keeps_types: bool) -> Result<String> {
        let (mut text, mut tables) = (query.sql.clone(), query.tables.clone());
        let mut references = find_references(stored_query(&query.sql)?.as_mut())?.0;
        references.sort_by_key(|reference| std::cmp::Reverse(reference.place));
        for reference in references {
            let name = reference.name.in_schema(&query.default_schema);
            let Some(place) = tables.iter().rposition(|(other, _)| *other == name) else { continue };
            let id = tables.remove(place).1;
            let [Some((_, then)), Some((_, now))] =
                [query.bound_at, self.commit].map(|at| self.definitions.version(id, at))
            else {
                continue;
            };
            let [start, name_end, end] = reference_offsets(&query.sql, reference.place)?;
            // Without its schema, the new name could mean one of the query's own `WITH`.
            let new_name = format!("{}.{}", quoted(&now.name.schema), quoted_if_keyword(&now.name.table));
            let read = match &reference.form {
                _ if then.name == now.name => query.sql[start..end].to_owned(),
                // At a point of its own, it had the name that it had then.
                Form::AsOf(clause) if !has_column(&clause.expr) => continue,
                Form::Changes(bounds) => {
                    let bounds: String = bounds.iter().map(|bound| format!(", {bound}")).collect();
                    format!("changes({}{bounds})", quoted_text(&new_name))
                }
                _ => new_name + &query.sql[name_end..end],
            };
            let gained = self.definitions.gained_columns(id, query.bound_at, self.commit);
            let read = match undone_changes((then, now), &gained, keeps_types).filter(|_| reference.follows_the_query())
            {
                Some(changes) => format!("(SELECT *{changes} FROM {read})"),
                None if then.name == now.name => continue,
                None => read,
            };
            let alias = (!reference.has_alias).then(|| format!(" AS {}", quoted_if_keyword(reference.written.table())));
            text.replace_range(start..end, &(read + &alias.unwrap_or_default()));
        }
        Ok(text)
    }
}

pub(crate) fn column_list(columns: &[Column]) -> Option<String> {
    let each =
        |own: &Column| format!("{} {}{}", quoted(&own.name), own.kind, if own.nullable { "" } else { " NOT NULL" });
    (!columns.is_empty()).then(|| columns.iter().map(each).collect::<Vec<_>>().join(", "))
}

/// What follows `*` to give the columns of `then` from `now`. `None` if they are the same.
fn undone_changes((then, now): (&Table, &Table), gained_by_view: &[&String], keeps_types: bool) -> Option<String> {
    let mut added: Vec<String> = gained_by_view.iter().map(|name| quoted_if_keyword(name).into_owned()).collect();
    let (mut widened, mut renamed) = (Vec::new(), Vec::new());
    for column in &now.columns {
        // A state table's columns are numbered anew when it is replaced.
        let is_same = |old: &&Column| {
            if now.is_register() { now.successor_of(old.id) == column.id } else { old.name == column.name }
        };
        let name = quoted_if_keyword(&column.name);
        let Some(old) = then.columns.iter().find(is_same) else {
            added.push(name.into_owned());
            continue;
        };
        widened.extend(
            (keeps_types && old.kind != column.kind && (old.id == column.id || !now.is_register()))
                .then(|| format!("CAST({name} AS {}) AS {name}", old.kind)),
        );
        renamed.extend((old.name != column.name).then(|| format!("{name} AS {}", quoted_if_keyword(&old.name))));
    }
    let parts = [("EXCLUDE", added), ("REPLACE", widened), ("RENAME", renamed)]
        .into_iter()
        .filter(|(_, list)| !list.is_empty());
    Some(parts.map(|(word, list)| format!(" {word} ({})", list.join(", "))).collect::<String>())
        .filter(|all| !all.is_empty())
}
