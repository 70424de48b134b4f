//! The procedures that change the past: erasure and retention. And the one that takes a commit back.

use arrow::array::{Array, ArrayRef};
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::table::TableName;
use datafusion::common::ScalarValue;
use futures::FutureExt;

use super::script::Script;
use super::{Arguments, Invocation, Procedure, one_row, text_list};
use crate::erase::{Reach, Request, TrailReach};
use crate::parse::kind::StatementKind;
use crate::parse::table_name;
use crate::session::parameters::Parameters;
use crate::session::point::no_such_table;
use crate::system::Kind::{Flag, Number, Text, Texts, Time};
use crate::write::Transaction;

pub(super) static PROCEDURES: [Procedure; 3] = [
    Procedure {
        kind: StatementKind::Revert,
        parameters: &[("commit", Number), ("reason", Text)],
        required: 2,
        returns: &[("commit", Number), ("row_count", Number)],
        run: |call| revert(call).boxed(),
    },
    Procedure {
        kind: StatementKind::Erase,
        parameters: &[
            ("register", Text),
            ("predicate", Text),
            ("reason", Text),
            ("columns", Texts),
            ("replace_with", Text),
            ("dry_run", Flag),
            ("state", Text),
            ("at_commit", Number),
        ],
        required: 0,
        returns: &[
            ("commit", Number),
            ("row_count", Number),
            ("files", Number),
            ("state_tables", Texts),
            ("reads", Number),
            ("bases", Texts),
            ("proposals", Number),
            ("also_in", Texts),
        ],
        run: |call| erase(call).boxed(),
    },
    Procedure {
        kind: StatementKind::RetireHistory,
        parameters: &[("register", Text), ("before", Time)],
        required: 2,
        returns: &[("commit", Number), ("horizon", Number), ("row_count", Number)],
        run: |call| retire(call).boxed(),
    },
];

/// From a list, or from one text with commas.
fn names(value: &ScalarValue) -> Option<Vec<String>> {
    let list = match value {
        ScalarValue::List(list) => list.value(0),
        ScalarValue::LargeList(list) => list.value(0),
        text => return Some(text.try_as_str()??.split(',').map(|name| name.trim().to_owned()).collect()),
    };
    let names =
        (0..list.len()).map(|index| Some(ScalarValue::try_from_array(&list, index).ok()?.try_as_str()??.to_owned()));
    // An empty list is refused, since with no columns an erasure takes whole rows.
    names.collect::<Option<Vec<_>>>().filter(|names| !names.is_empty())
}

impl Arguments {
    /// If this is a call that reverts a commit, gives how many rows that takes back.
    pub(crate) async fn stage_revert(&self, transaction: &mut Transaction<'_>) -> Result<Option<i64>> {
        if self.procedure.kind != StatementKind::Revert {
            return Ok(None);
        }
        let commit = CommitId(self.number("commit")?.unwrap_or_default());
        transaction.revert(commit, self.text("reason").unwrap_or_default()).await.map(Some)
    }

    pub(crate) fn erasure(&self) -> Result<Request> {
        // An unset parameter must not pick the meaning that destroys most.
        if let Some(name) = ["columns", "dry_run"].into_iter().find(|name| self.is_null(name)) {
            return Err(self.procedure.wrong(format!("takes no NULL for {name}. Leave it out")));
        }
        let needed = |name: &str| self.text(name).ok_or_else(|| self.procedure.wrong(format!("needs {name}")));
        Ok(Request {
            register: self.text("register"),
            state: self.text("state"),
            predicate: needed("predicate")?,
            reason: needed("reason")?,
            columns: self.read("columns", "a list of names, such as ['name', 'email']", names)?.unwrap_or_default(),
            replace_with: self.text("replace_with"),
            at_commit: self.number("at_commit")?.map(CommitId),
            is_dry_run: self.flag("dry_run")?,
        })
    }
}

async fn revert(Invocation { context, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let mut transaction = Transaction::begin(context, caller, None, job)?;
    let rows = job.guard(arguments.stage_revert(&mut transaction)).await?;
    one_row([transaction.commit(false).await?.commit.map(|commit| commit.0).into(), rows.into()])
}

async fn erase(Invocation { procedures, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    procedures.before_erasing().await?;
    let (request, mut script) =
        (arguments.erasure()?, Script::begin(procedures, caller, Some(Parameters::bind(0, None)?), job)?);
    let Reach { rows, files, state_tables, bases } = job.guard(script.erase(&request)).await?;
    let TrailReach { reads, proposals } = job.guard(script.reach_the_trail()).await?;
    let also_in = script.also_in();
    let commit = if request.is_dry_run { None } else { script.commit(false).await?.commit };
    let [rows, files, reads, proposals] = [rows, files, reads, proposals].map(|count| (count as i64).into());
    one_row([
        commit.map(|commit| commit.0).into(),
        rows,
        files,
        text_list(state_tables),
        reads,
        text_list(bases),
        proposals,
        text_list(also_in),
    ])
}

async fn retire(Invocation { context, caller, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    caller.check_can_write()?;
    let ((schema, table), store) = (table_name(&arguments.text("register").unwrap_or_default())?, context.store());
    let (name, definitions) =
        (TableName { schema: schema.unwrap_or_else(|| caller.schema().to_owned()), table }, store.head().definitions);
    let last = definitions.last_readable(&name).unwrap_or(CommitId::LATEST);
    let table =
        definitions.resolve(&name, last).ok_or_else(|| no_such_table(&definitions, &caller.principal, &name))?;
    if !table.is_register() {
        return Err(Error::invalid(format!(
            "{name} is a {}. Retire the history of the register that it is derived from.",
            table.noun()
        )));
    }
    if table.id.is_trail() && ![TableId::READS, TableId::ACCESS_LOG].contains(&table.id) {
        return Err(Error::invalid(
            "Proposals, decisions and evidence are kept for good. Of the trail, only system.reads and system.access_log can be retired.",
        ));
    }
    let before = arguments.time("before", caller.zone())?.unwrap_or_default();
    if before > store.now() {
        return Err(Error::invalid(format!("before is {before}, which is in the future.")));
    }
    let horizon = if store.tables().is_unused(table.id) {
        CommitId(0)
    } else {
        store.commits().commit_at(Timestamp(before.0.saturating_sub(1))).await?
    };
    let (commit, rows) = store.removal().retire(table, horizon, Some(caller.principal.clone())).await?;
    one_row([
        commit.map(|commit| commit.0).into(),
        store.head().definitions.horizon(table).0.into(),
        (rows as i64).into(),
    ])
}
