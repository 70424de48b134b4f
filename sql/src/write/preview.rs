//! What a transaction would change, for the person who must approve it.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use asofdb_catalog::avro::schema::AvroSchema;
use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::contract::ContractChange;
use asofdb_catalog::definitions::{Commented, DefinitionChange, Definitions};
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, Table};
use asofdb_catalog::state::history::History;
use similar::TextDiff;

use super::Transaction;
use crate::bind::show_create::Audience;
use crate::bind::{Binder, Footprint};
use crate::parse::access::Target;
use crate::parse::{Contents, RECORD_OPTION, StateDefinition, ViewDefinition, Write};
use crate::session::point::Point;

fn pretty(schema: &AvroSchema) -> String {
    serde_json::from_str::<serde_json::Value>(&schema.text)
        .map_or_else(|_| schema.text.clone(), |json| format!("{json:#}"))
}

fn rows(count: usize) -> String {
    format!("{count} row{}", if count == 1 { "" } else { "s" })
}

/// Lists the columns of a register with a contract as SQL comments, since its `CREATE` statement does not name them.
fn contract_columns(table: &Table) -> String {
    let columns = table.user_columns().iter().filter(|_| table.contract().is_some());
    columns.map(|column| format!("\n-- {} {}", column.name, column.kind)).collect()
}

/// The text of whatever a change defines, before the change and after it.
pub(super) fn texts(change: &DefinitionChange, before: &Definitions, after: &Definitions) -> Option<[String; 2]> {
    let at = CommitId::LATEST;
    let text = |all: &Definitions| match change {
        DefinitionChange::Create(table) | DefinitionChange::Replace(table) => {
            let (table, audience) = (
                all.live(table.id).ok()?,
                Audience { definitions: all, commit: at, schema: DEFAULT_SCHEMA, zone: UTC },
            );
            audience.statement(table).ok().map(|statement| statement + &contract_columns(table))
        }
        DefinitionChange::ProposalKind { name, .. } => {
            let audience = Audience { definitions: all, commit: at, schema: DEFAULT_SCHEMA, zone: UTC };
            audience.kind(name, all.proposal_kind(name, at)?).ok()
        }
        DefinitionChange::RecordReads { table, .. } => {
            let name = &after.live(*table).ok()?.name;
            all.has_record_reads(*table).then(|| format!("ALTER TABLE {name} SET ('{RECORD_OPTION}' = 'all')"))
        }
        DefinitionChange::CreateSchema(name) => all.has_schema(name).then(|| format!("CREATE SCHEMA {name}")),
        DefinitionChange::Source { name, .. } => {
            all.source(name).ok().map(|(_, own)| super::source::statement(all, name, own))
        }
        DefinitionChange::Contract { name, .. } => all.contract(name).ok().map(|contract| {
            let schema = contract.versions.last().map(|version| pretty(&version.schema)).unwrap_or_default();
            format!("Contract {name}, version {}, {}\n{schema}", contract.versions.len(), contract.compatibility(at))
        }),
        DefinitionChange::Comment { on, .. } => {
            let name = |id| after.version(id, at).map(|(_, table)| table.name.to_string()).unwrap_or_default();
            let what = match on {
                Commented::Schema(name) | Commented::Proposal(name) => name.clone(),
                Commented::Table(id) => name(*id),
                Commented::Column(id, column) => format!("{}.{column}", name(*id)),
            };
            all.comment(on, at).map(|text| format!("Comment on {what}: {text}"))
        }
        _ => None,
    };
    Some([before, after].map(|all| text(all).map(|text| text + "\n").unwrap_or_default()))
        .filter(|[old, new]| old != new)
}

impl Transaction<'_> {
    /// Makes it one that only shows what a proposed change would do to the rows of a commit, and is never committed.
    pub(crate) fn into_trial_at(self, commit: CommitId) -> Self {
        Self { trial_at: Some(commit), ..self }
    }

    /// The point whose rows a new definition is built from.
    pub(super) fn point_of_rows(&self) -> Point {
        Point { commit: self.trial_at.unwrap_or(self.scope.point.commit), ..self.scope.point }
    }

    pub(super) fn defined(&self) -> impl Iterator<Item = &DefinitionChange> {
        self.changes.iter().filter_map(|change| match change {
            Change::Define(change) | Change::DefineState(change, _) => Some(change),
            Change::Append(_) | Change::Rewrite(_) | Change::Advance(_) | Change::Series(..) => None,
        })
    }

    /// Runs a step of a proposed change, and gives its subject. It refuses a step that nobody may propose, or that would
    /// show the proposer something that it cannot read.
    pub(crate) async fn run_proposed(&mut self, step: &Write, is_last: bool) -> Result<String> {
        let (subject, principal) = (self.subject_of(step)?, self.job.principal.clone());
        let outcome = async {
            self.run(step).await?;
            if is_last { self.finish_definitions().await } else { Ok(()) }
        };
        outcome.await.map_err(|error| self.without_hidden_users(error))?;
        let Footprint { is_private, named, .. } = &self.binder.footprint;
        if !principal.is_admin() && (*is_private || named.iter().any(|(_, id)| id.is_trail())) {
            return Err(Error::denied(
                "A system table shows the approver more than the proposer, so no proposed definition can read one.",
            ));
        }
        Ok(subject)
    }

    fn subject_of(&self, step: &Write) -> Result<String> {
        let (stored, principal, kind) =
            (self.context.store().head().definitions, &self.job.principal, step.kind().to_string());
        let (name, is_new) = match step {
            Write::CreateRegister { contents: Contents::Query(_), .. } => {
                return Err(Error::invalid(
                    "A proposed change writes no rows, so its register cannot be created AS a query.",
                ));
            }
            Write::CreateRegister { options, .. }
                if let Some(name) = options.get("contract")
                    && !(stored.contract(name).is_ok() && stored.shows_contract(principal, name)) =>
            {
                return Err(Error::not_found(format!(
                    "There is no contract {name} that {} has a right to.",
                    principal.name()
                )));
            }
            Write::Comment { target: Target::Schema(name), .. }
                if stored.has_schema(name) && !stored.shows_schema(principal, name) =>
            {
                return Err(Error::not_found(format!("There is no schema {name}. CREATE SCHEMA makes one.")));
            }
            Write::CreateSchema { name, .. } | Write::Comment { target: Target::Schema(name), .. } => {
                return Ok(format!("{kind} {name}"));
            }
            Write::CreateRegister { name, .. }
            | Write::CreateState(StateDefinition { name, .. })
            | Write::CreateView(ViewDefinition { name, .. }) => (name, true),
            Write::Alter { name, .. }
            | Write::Rename { name, .. }
            | Write::Comment { target: Target::Table(name) | Target::Column(name, _), .. } => (name, false),
            other => return Err(not_proposable(other.kind())),
        };
        let name = name.in_schema(&self.scope.schema);
        match stored.current(&name) {
            Some(table) if is_new => {
                self.check_is_seen(table).map(|()| format!("{} {name}", kind.replace("create", "replace")))
            }
            Some(table) if let Err(error) = self.check_is_seen(table) => {
                Err(if stored.shows(principal, table) && !table.id.is_trail() { error } else { self.missing(&name) })
            }
            None if !is_new && self.definitions.current(&name).is_none() => Err(self.missing(&name)),
            _ => Ok(format!("{kind} {name}")),
        }
    }

    pub(super) fn check_is_seen(&self, table: &Table) -> Result<()> {
        match self.job.principal.is_admin()
            || (self.definitions.is_granted(&self.job.principal, Privilege::Select, table)
                && self.definitions.is_backed(&self.job.principal, table)
                && self.job.principal.policies_on(table.id).is_none())
        {
            true => Ok(()),
            false => Err(Error::denied(format!(
                "{} can propose a change only to tables that it can read, with no policy hiding rows.",
                self.job.principal.name()
            ))),
        }
    }

    /// The tables that the transaction defines or comments on, with all that they are derived from.
    pub(crate) fn definitions_used(&self) -> BTreeSet<TableId> {
        let each = self.defined().flat_map(|change| match change {
            DefinitionChange::Create(table) | DefinitionChange::Replace(table) => {
                self.definitions.lineage(table.id, CommitId::LATEST).into_iter().collect()
            }
            DefinitionChange::Comment { on: Commented::Table(id) | Commented::Column(id, _), .. } => vec![*id],
            DefinitionChange::Revert(revert) => revert.tables.clone(),
            _ => Vec::new(),
        });
        each.collect()
    }

    /// Each line of each definition, after `-` if it goes, `+` if it comes, or a space.
    pub(crate) fn diff(&self) -> Result<String> {
        let (before, mut seen, mut diff) = (self.context.store().head().definitions, Vec::new(), String::new());
        for change in self.defined() {
            if let DefinitionChange::Replace(table) = change
                && let Ok(old) = before.live(table.id)
            {
                // The diff shows the old definition, which names its sources, so the proposer must be allowed to see them.
                old.sources().chain([old.id]).try_for_each(|id| self.check_is_seen(before.live(id)?))?;
            }
            if let Some(pair) = texts(change, &before, &self.definitions).filter(|pair| !seen.contains(pair)) {
                diff.extend(
                    TextDiff::from_lines(&pair[0], &pair[1])
                        .iter_all_changes()
                        .map(|line| format!("{}{}", line.tag(), line.value())),
                );
                seen.push(pair);
            }
        }
        Ok(diff.trim_end().to_owned())
    }

    /// What the transaction would do, as a sentence for each table or contract.
    pub(crate) async fn findings(&self) -> Result<Vec<String>> {
        let (before, mut found) = (self.context.store().head().definitions, Vec::new());
        for change in &self.changes {
            found.push(match change {
                Change::DefineState(_, history) if self.postponed.unbuilt.contains(&history.table().id) => {
                    format!("{} would be derived again, after the commit.", history.table().name)
                }
                Change::Define(DefinitionChange::Replace(table))
                    if let Some(old) = before.live(table.id).ok().filter(|old| old.name != table.name) =>
                {
                    format!("{} would be named {}. What uses it goes on doing so.", old.name, table.name)
                }
                Change::Define(DefinitionChange::Create(view) | DefinitionChange::Replace(view))
                    if view.query().is_some_and(|query| query.is_bound_late) =>
                {
                    format!("{} would read the new definitions.", view.name)
                }
                Change::Define(DefinitionChange::Replace(table)) if self.postponed.unbuilt.contains(&table.id) => {
                    format!(
                        "Each stored row of {} would be converted. A value that does not fit fails the change.",
                        table.name
                    )
                }
                Change::Define(DefinitionChange::Revert(revert)) => self.of_revert(revert.commit).await?,
                Change::DefineState(_, history) => self.of_state(history, &before).await?,
                Change::Define(DefinitionChange::Create(view) | DefinitionChange::Replace(view)) if view.is_view() => {
                    let now = match before.live(view.id) {
                        Ok(old) => format!(", and gives {} now", self.count_view(old).await?),
                        Err(_) => String::new(),
                    };
                    format!("{} would give {}{now}.", view.name, self.count_view(view).await?)
                }
                Change::Define(DefinitionChange::Create(table)) => format!("{} would begin empty.", table.name),
                Change::Define(DefinitionChange::Replace(table)) => {
                    format!("{} and all that uses it can take this. No stored row would be rewritten.", table.name)
                }
                Change::Define(DefinitionChange::Contract {
                    name,
                    change: ContractChange::AddVersion { number, .. },
                }) => {
                    format!(
                        "Version {number} of {name} is compatible under {}.",
                        self.definitions.contract(name)?.compatibility(CommitId::LATEST)
                    )
                }
                Change::Define(DefinitionChange::Source { name, .. }) => {
                    format!(
                        "Approving would connect to the source {name}, and take its rows. Nothing has connected yet."
                    )
                }
                _ => continue,
            });
        }
        found.dedup();
        Ok(found)
    }

    async fn of_revert(&self, commit: CommitId) -> Result<String> {
        let each = self.context.store().rows_of_commit(commit).await?.into_iter().map(|(id, count)| {
            let (count, name) = (rows(count as usize), &self.definitions.live(id)?.name);
            Ok(format!("The {count} that commit {commit} gave {name} would no longer count, there and in all that is derived from it."))
        });
        Ok(each.collect::<Result<Vec<_>>>()?.join("\n"))
    }

    async fn of_state(&self, history: &Arc<History>, before: &Definitions) -> Result<String> {
        let (table, at) = (history.table(), self.point_of_rows().commit);
        let mut text = format!("{} would have {}", table.name, rows(history.row_count()));
        if before.live(table.id).is_ok()
            && let Some(old) = self.context.store().tables().histories(table.id)?.pop()
        {
            old.reach(at).await?;
            let [added, changed, removed] = history.count_differences(old, at).await?;
            text += &format!(": {added} added, {changed} changed and {removed} removed");
        }
        Ok(match history.skipped_in_trial() {
            0 => text + ". No event would be skipped.",
            count => {
                text + &format!(
                    ". It cannot process {count} of its events, so it can be approved only once its query leaves those out."
                )
            }
        })
    }

    async fn count_view(&self, view: &Table) -> Result<String> {
        let (principal, mut count) = (&self.job.principal, 0);
        let plan = Binder::new(self.context, principal.clone()).view(view, self.point_of_rows()).await?.into_rows()?;
        let add = |batch: arrow::array::RecordBatch| {
            count += batch.num_rows();
            Ok(true)
        };
        match self.context.run(principal, &self.scope.planner, &plan, add).await {
            // The cause is hidden from an agent: it may quote a value, and no receipt would record that the agent saw it.
            Err(error) if principal.is_agent() && error.is_about_the_request() => {
                Err(Error::invalid(format!("{} fails on some of today's rows. Run its query to see why.", view.name)))
            }
            outcome => outcome.map(|()| rows(count)),
        }
    }
}

pub(crate) fn not_proposable(what: impl Display) -> Error {
    Error::invalid(format!(
        "Nobody can propose to {what}. A proposed change creates or replaces a register, a state table, a view or a schema, creates a source, alters a register, renames, comments, or calls revert, register_contract, compact, expire_snapshots or publish."
    ))
}

/// What the sentences of `findings` say that a change would do to rows that exist. New events that it leaves alone alter their
/// totals, and not this.
pub(crate) fn effects(findings: &str) -> Vec<String> {
    let count = |words: &str| words.split(' ').next()?.parse::<i64>().ok();
    let effect = |line: &str| {
        if let Some((_, counts)) = line.rsplit_once(" would have ") {
            return Some(counts.trim_start_matches(|c: char| c.is_ascii_digit()).replacen(" rows", " row", 1));
        }
        let (new, old) = line.rsplit_once(" would give ")?.1.split_once(", and gives ")?;
        Some((count(new)? - count(old)?).to_string())
    };
    findings.lines().filter_map(effect).collect()
}
