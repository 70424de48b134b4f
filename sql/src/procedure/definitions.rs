//! The procedures that carry definitions from one database to another.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use asofdb_catalog::definitions::{Commented, Definitions};
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, Table, is_reserved};
use futures::FutureExt;

use super::{Invocation, Procedure, one_row, text_list};
use crate::bind::show_create::{Audience, quoted, quoted_text};
use crate::parse::kind::StatementKind;
use crate::parse::script::split_statements;
use crate::parse::{Body, Step};
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::system::Kind::{Flag, Number, Text, Texts};
use crate::write::Transaction;

const SHOWN_CHARS_MAX: usize = 60;

pub(super) static PROCEDURES: [Procedure; 2] = [
    Procedure {
        kind: StatementKind::DumpSchema,
        parameters: &[],
        required: 0,
        returns: &[("statement", Text)],
        run: |call| async move { dump(call) }.boxed(),
    },
    Procedure {
        kind: StatementKind::Apply,
        parameters: &[("sql", Text), ("plan", Flag)],
        required: 1,
        returns: &[("commit", Number), ("diff", Text), ("dry_run", Texts), ("kept", Texts)],
        run: |call| apply(call).boxed(),
    },
];

fn comments(definitions: &Definitions, at: CommitId) -> Vec<String> {
    let target = |on: &Commented| {
        let table = |id| {
            definitions
                .version(id, at)
                .map(|(_, own)| own)
                .filter(|own| definitions.resolve(&own.name, at).is_some_and(|now| now.id == id))
        };
        Some(match on {
            Commented::Schema(name) => format!("SCHEMA {}", quoted(name)),
            Commented::Proposal(name) => format!("PROPOSAL KIND {}", quoted(name)),
            Commented::Table(id) | Commented::Column(id, _) if id.is_trail() => return None,
            Commented::Table(id) => format!("TABLE {}", table(*id)?.name),
            Commented::Column(id, name) => {
                let table = table(*id).filter(|own| own.is_view() || own.column_index(name).is_some())?;
                format!("COLUMN {}.{}", table.name, quoted(name))
            }
        })
    };
    let own = definitions.comments(at).filter(|(on, _)| !matches!(on, Commented::Schema(name) if is_reserved(name)));
    let all = own.filter_map(|(on, text)| Some(format!("COMMENT ON {} IS {}", target(on)?, quoted_text(text))));
    all.collect::<BTreeSet<_>>().into_iter().collect()
}

/// The order goes by names and not by ids, so that equal databases give equal texts.
fn dump(Invocation { context, caller, .. }: Invocation) -> Result<Vec<ArrayRef>> {
    let (definitions, at) = (context.store().head().definitions, caller.point(context.store()).commit);
    let audience = Audience { definitions: &definitions, commit: at, schema: DEFAULT_SCHEMA, zone: UTC };
    let is_users = |table: &&Arc<Table>| !table.id.is_trail() && definitions.source_of(table.id).is_none();
    let mut tables: Vec<_> = definitions.tables(at).filter(is_users).collect();
    tables.sort_by_cached_key(|table| definitions.lineage(table.id, at).len());

    let schemas = definitions.schemas(at).into_iter().filter(|name| *name != DEFAULT_SCHEMA && !is_reserved(name));
    let mut statements: Vec<String> = schemas.map(|name| format!("CREATE SCHEMA {}", quoted(name))).collect();
    statements.extend(definitions.contracts().filter_map(|contract| {
        let version = contract.versions.iter().rfind(|version| version.commit <= at)?;
        let [name, schema, mode] = [&contract.name, &version.schema.text, &contract.compatibility(at).to_string()]
            .map(|text| quoted_text(text));
        Some(format!("CALL system.register_contract({name}, {schema}, compatibility => {mode})"))
    }));
    for table in tables {
        statements.push(audience.statement(table)?);
    }
    for (name, kind) in definitions.proposal_kinds(at) {
        statements.push(audience.kind(name, kind)?);
    }
    statements.extend(comments(&definitions, at));
    Ok(vec![Arc::new(StringArray::from(statements))])
}

async fn apply(Invocation { context, caller, job, arguments, .. }: Invocation<'_>) -> Result<Vec<ArrayRef>> {
    let (text, is_plan) = (arguments.text("sql").unwrap_or_default(), arguments.flag("plan")?);
    let mut transaction = Transaction::begin(context, caller, Some(Parameters::bind(0, None)?), job)?;
    if is_plan {
        transaction = transaction.into_trial_at(context.store().head().commit);
    }
    let stage = async {
        let mut statements = Vec::new();
        for sql in split_statements(&text) {
            let first = sql.lines().find(|line| !line.trim().is_empty() && !line.trim_start().starts_with("--"));
            let start: String = first.unwrap_or_default().chars().take(SHOWN_CHARS_MAX).collect();
            let statement = context.parse(caller, sql).await.map_err(|error| error.context(&start))?;
            statements.push((start, statement));
        }
        let mut writes = Vec::new();
        for (start, statement) in &statements {
            match &statement.body {
                Body::Write { steps, .. } if let [Step::Write(write)] = &steps[..] => {
                    writes.push((start.as_str(), &**write))
                }
                Body::Call(call) if Procedure::named(&call.name)?.kind == StatementKind::RegisterContract => {
                    let call = Procedure::arguments(call, transaction.scope(), &mut ParameterTypes::default())?;
                    let before = transaction.mark();
                    call.stage_contract(context, caller, &mut transaction).map_err(|error| error.context(start))?;
                    transaction.undo_if_unchanged(before);
                }
                Body::Transaction(_) => {}
                _ => return Err(Error::invalid(format!("{start}: apply takes only definitions."))),
            }
        }
        let kept = Box::pin(transaction.apply(&writes)).await?;
        Ok((transaction.diff()?, if is_plan { transaction.findings().await? } else { Vec::new() }, kept))
    };
    let (diff, findings, kept) = job.guard(stage).await?;
    let commit = if is_plan { None } else { transaction.commit(true).await?.commit };
    one_row([commit.map(|commit| commit.0).into(), diff.into(), text_list(findings), text_list(kept)])
}
