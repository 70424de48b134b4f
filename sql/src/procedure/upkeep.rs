//! The procedures for tags, files, sources, skipped events and running queries.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::ArrayRef;
use asofdb_catalog::definitions::DefinitionChange;
use asofdb_catalog::disk::unused::Tidied;
use asofdb_catalog::model::error::{Error, ErrorKind, Result, unless_stalled};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::Privilege;
use asofdb_catalog::model::table::{Table, TableName};
use asofdb_catalog::register::publish::Published;
use asofdb_catalog::store::verify::Verdict;
use futures::FutureExt;

use super::{Arguments, Invocation, Procedure, one_row, text_list};
use crate::context::Context;
use crate::parse::kind::StatementKind;
use crate::parse::table_name;
use crate::session::Caller;
use crate::session::point::{Point, no_such_table};
use crate::system::Kind;
use crate::system::Kind::{Number, Text, Texts, Time};
use crate::system::sources::shows_source;
use crate::write::Transaction;
use crate::write::preview::not_proposable;

const FILES_WRITTEN: &[(&str, Kind)] =
    &[("commit", Number), ("tables", Number), ("files", Number), ("row_count", Number)];
const TAG: &[(&str, Kind)] = &[("name", Text), ("commit", Number)];

pub(super) static PROCEDURES: [Procedure; 10] = [
    Procedure {
        kind: StatementKind::AwaitSource,
        parameters: &[("name", Text)],
        required: 1,
        returns: &[("commit", Number)],
        run: |call| await_source(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Rebuild,
        parameters: &[("name", Text)],
        required: 0,
        returns: &[("state_tables", Texts)],
        run: |call| rebuild(call).boxed(),
    },
    Procedure {
        kind: StatementKind::AcceptSkipped,
        parameters: &[("name", Text)],
        required: 1,
        returns: &[("commit", Number)],
        run: |call| accept_skipped(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Cancel,
        parameters: &[("query_id", Number)],
        required: 1,
        returns: &[("query_id", Number), ("actor", Text)],
        run: |call| async move { cancel(call) }.boxed(),
    },
    Procedure {
        kind: StatementKind::Compact,
        parameters: &[("name", Text)],
        required: 0,
        returns: FILES_WRITTEN,
        run: |call| write_files(call, true).boxed(),
    },
    Procedure {
        kind: StatementKind::CreateTag,
        parameters: &[("name", Text), ("at_commit", Number)],
        required: 1,
        returns: TAG,
        run: |call| create_tag(call).boxed(),
    },
    Procedure {
        kind: StatementKind::DeleteTag,
        parameters: &[("name", Text)],
        required: 1,
        returns: TAG,
        run: |call| delete_tag(call).boxed(),
    },
    Procedure {
        kind: StatementKind::ExpireSnapshots,
        parameters: &[("name", Text), ("older_than", Time)],
        required: 0,
        returns: &[("snapshots", Number), ("files", Number)],
        run: |call| expire(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Verify,
        parameters: &[("at_commit", Number), ("hash", Text)],
        required: 0,
        returns: &[
            ("commit", Number),
            ("hash", Text),
            ("files", Number),
            ("row_count", Number),
            ("problems", Texts),
            ("unchecked", Texts),
        ],
        run: |call| verify(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Publish,
        parameters: &[("name", Text)],
        required: 0,
        returns: FILES_WRITTEN,
        run: |call| write_files(call, false).boxed(),
    },
];

async fn await_source(Invocation { context, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (name, reader) = (arguments.text("name").unwrap_or_default(), &caller.principal);
    let definitions = context.store().head().definitions;
    if reader.horizon.is_some() || definitions.source(&name).is_err() || !shows_source(&definitions, reader, &name) {
        return Err(Error::not_found(format!("There is no source {name}. system.sources lists them.")));
    }
    context.store().sharing().check_is_writer()?;
    let hide = |error: Error| match reader.is_admin() {
        true => error,
        false => Error::new(error.kind(), format!("The source {name} is not current. An admin can see why.")),
    };
    job.guard(async { context.until_current(&name).await.map_err(hide) }).await?;
    one_row([context.store().head().commit.0.into()])
}

async fn accept_skipped(Invocation { context, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let mut transaction = Transaction::begin(context, caller, None, job)?;
    let through = transaction.scope().point.commit;
    let (schema, table) = table_name(&arguments.text("name").unwrap_or_default())?;
    let name = TableName { schema: schema.unwrap_or_else(|| caller.schema().to_owned()), table };
    // The past of a table is read under the name that it had then, also once it is dropped.
    let definitions = context.store().head().definitions;
    let is_gone = |id| definitions.dropped(id).is_some() || definitions.current(&name).is_none();
    let bore_name = |id| is_gone(id) && definitions.versions(id).any(|(_, own)| own.name == name);
    let states = definitions.every_table().filter(|table| table.history().is_some());
    let mut tables: Vec<_> = states.filter(|table| bore_name(table.id)).cloned().collect();
    if tables.is_empty() || definitions.current(&name).is_some_and(|own| own.history().is_some()) {
        tables.extend(tables_named(context, caller, arguments.text("name"))?);
    }
    for table in tables {
        if table.is_register() {
            return Err(Error::invalid(format!(
                "{} is a register. Name the state table that skipped its event.",
                table.name
            )));
        }
        let state = context.store().tables().state_table(table.id)?;
        unless_stalled(job.guard(state.reach(through)).await)?;
        if state.has_skips_to_accept() {
            transaction.define(DefinitionChange::AcceptSkipped { table: table.id, through })?;
        }
    }
    one_row([transaction.commit(false).await?.commit.map(|commit| commit.0).into()])
}

async fn rebuild(Invocation { context, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    caller.check_can_write()?;
    let named = arguments.text("name").map(|name| tables_named(context, caller, Some(name))).transpose()?;
    let table = named.iter().flatten().next();
    if let Some(register) = table.filter(|table| table.is_register()) {
        return Err(Error::invalid(format!(
            "{} is a register, which nothing can derive again. Name a state table.",
            register.name
        )));
    }
    let rebuilt = job.guard(context.store().rebuild(table.map(Arc::as_ref))).await?;
    one_row([text_list(rebuilt.iter().map(|table| table.name.to_string()).collect::<BTreeSet<_>>())])
}

fn cancel(Invocation { context, caller, arguments, .. }: Invocation) -> Result<Vec<ArrayRef>> {
    let id = arguments.number("query_id")?.unwrap_or_default();
    let other = context.jobs.list().into_iter().find(|other| other.id == id);
    let other = other
        .ok_or_else(|| Error::not_found(format!("No query {id} is running. system.queries lists those that are.")))?;
    other.end(Error::new(ErrorKind::Cancelled, format!("{} cancelled the statement.", caller.principal.name())));
    one_row([id.into(), other.principal.name().into()])
}

async fn create_tag(call: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (store, name) = (call.context.store(), call.arguments.text("name").unwrap_or_default());
    let at = call.arguments.value("at_commit").cloned().unwrap_or(store.head().commit.0.into());
    let commit = Point::at_version(store, &call.caller.principal, &at, CommitId::LATEST).await?.commit;
    change_tags(call, DefinitionChange::CreateTag { name: name.clone(), commit }).await?;
    one_row([name.into(), commit.0.into()])
}

async fn delete_tag(call: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let name = call.arguments.text("name").unwrap_or_default();
    let commit = call.context.store().head().definitions.existing_tag(&name, CommitId::LATEST)?.commit;
    change_tags(call, DefinitionChange::DeleteTag(name.clone())).await?;
    one_row([name.into(), commit.0.into()])
}

async fn change_tags(call: Invocation<'_>, change: DefinitionChange) -> Result<()> {
    let mut transaction = Transaction::begin(call.context, call.caller, None, call.job)?;
    transaction.define(change)?;
    let commit = transaction.commit(false).await?.commit.unwrap_or_default();
    call.job.guard(publish(call, None, false)).await.map(drop).map_err(|error| {
        let message = format!(
            "Commit {commit} changed the tag for queries, but the files of some tables do not show that yet. {error} The server keeps trying, and CALL system.publish() succeeds once they do."
        );
        Error::new(ErrorKind::OutcomeUnknown, message)
    })
}

async fn write_files(call: Invocation<'_>, compacts: bool) -> Result<Vec<ArrayRef>> {
    call.caller.check_can_write()?;
    let commit = call.context.store().head().commit;
    let Published { tables, files, rows } =
        call.job.guard(publish(call, call.arguments.text("name"), compacts)).await?;
    one_row([commit.0, tables as i64, files as i64, rows as i64].map(Into::into))
}

async fn publish(
    Invocation { context, caller, .. }: Invocation<'_>,
    name: Option<String>,
    compacts: bool,
) -> Result<Published> {
    let (is_named, tables) = (name.is_some(), tables_named(context, caller, name)?);
    let (store, mut total) = (context.store(), Ok(Published::default()));
    // One table's failure does not keep the others waiting.
    for table in &tables {
        let published =
            if compacts { store.upkeep().compact(table).await } else { store.publishing().publish(table).await };
        if is_named || !published.as_ref().is_err_and(|error| error.kind() == ErrorKind::Stalled) {
            total = total.and_then(|total| Ok(total + published?));
        }
    }
    total
}

/// With no name, all that have files.
fn tables_named(context: &Context, caller: &Caller, name: Option<String>) -> Result<Vec<Arc<Table>>> {
    let definitions = context.store().head().definitions;
    let Some((schema, table)) = name.as_deref().map(table_name).transpose()? else {
        return Ok(definitions.tables(CommitId::LATEST).filter(|table| !table.is_view()).cloned().collect());
    };
    let name = TableName { schema: schema.unwrap_or_else(|| caller.schema().to_owned()), table };
    match definitions
        .current(&name)
        .filter(|table| definitions.allows_some(&caller.principal, Privilege::Select, table))
    {
        Some(view) if view.is_view() => {
            Err(Error::invalid(format!("{name} is a view, and has no rows or files of its own.")))
        }
        Some(table) => Ok(vec![table.clone()]),
        None => Err(no_such_table(&definitions, &caller.principal, &name)),
    }
}

async fn expire(Invocation { context, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    caller.check_can_write()?;
    let (store, older_than, mut counts) = (context.store(), arguments.time("older_than", caller.zone())?, [0, 0]);
    for table in tables_named(context, caller, arguments.text("name"))? {
        let Tidied { snapshots, files, .. } = job.guard(store.upkeep().expire(&table, older_than)).await?;
        counts = [counts[0] + snapshots as i64, counts[1] + files as i64];
    }
    job.guard(store.upkeep().tidy_catalog()).await.and_then(|()| one_row(counts.map(Into::into)))
}

async fn verify(Invocation { context, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let expected = match (arguments.number("at_commit")?, arguments.text("hash").map(blake3::Hash::from_hex)) {
        (None, None) => None,
        (Some(commit), Some(Ok(hash))) => Some((CommitId(commit), hash)),
        _ => {
            return Err(arguments
                .procedure
                .wrong("takes a commit together with its hash of 64 hexadecimal digits".to_owned()));
        }
    };
    let Verdict { commit, hash, files, rows, problems, unchecked } =
        job.guard(context.store().verifier().verify(expected)).await?;
    one_row([
        commit.0.into(),
        hash.into(),
        (files as i64).into(),
        (rows as i64).into(),
        text_list(problems),
        text_list(unchecked),
    ])
}

impl Arguments {
    /// What a proposed call would do.
    pub(crate) fn foresee(&self, context: &Context, caller: &Caller) -> Result<String> {
        let work = match self.procedure.kind {
            StatementKind::Compact => "join the small files of",
            StatementKind::ExpireSnapshots => "expire the old snapshots of",
            StatementKind::Publish => "publish",
            other => return Err(not_proposable(other)),
        };
        self.time("older_than", caller.zone())?;
        let named = self.text("name").map(|name| tables_named(context, caller, Some(name))).transpose()?;
        let tables =
            named.into_iter().flatten().next().map_or("every table".to_owned(), |table| table.name.to_string());
        Ok(format!("It would {work} {tables}. No answer would change."))
    }
}
