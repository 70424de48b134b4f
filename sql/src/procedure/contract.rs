//! The procedures for contracts.

use std::sync::Arc;

use arrow::array::ArrayRef;
use asofdb_catalog::avro::schema::AvroSchema;
use asofdb_catalog::definitions::contract::Compatibility;
use asofdb_catalog::model::error::{Error, Result};
use futures::FutureExt;

use super::{Arguments, Invocation, Procedure, one_row};
use crate::context::Context;
use crate::parse::kind::StatementKind;
use crate::session::Caller;
use crate::system::Kind;
use crate::system::Kind::{Flag, Number, Text};
use crate::write::Transaction;

const VERSION: &[(&str, Kind)] = &[("name", Text), ("avro", Text), ("id", Number), ("compatibility", Text)];

pub(super) static PROCEDURES: [Procedure; 3] = [
    Procedure {
        kind: StatementKind::RegisterContract,
        parameters: VERSION,
        required: 2,
        returns: &[("version", Number)],
        run: |call| register(call).boxed(),
    },
    Procedure {
        kind: StatementKind::CheckContract,
        parameters: VERSION,
        required: 2,
        returns: &[("compatible", Flag), ("version", Number), ("problem", Text)],
        run: |call| async move { check(call) }.boxed(),
    },
    Procedure {
        kind: StatementKind::SetCompatibility,
        parameters: &[("name", Text), ("compatibility", Text)],
        required: 2,
        returns: &[("name", Text), ("compatibility", Text)],
        run: |call| set_compatibility(call).boxed(),
    },
];

struct Draft {
    name: String,
    schema: Arc<AvroSchema>,
    id: Option<i32>,
    mode: Option<Compatibility>,
}

impl Draft {
    fn of(arguments: &Arguments) -> Result<Self> {
        let id = |id| {
            i32::try_from(id)
                .ok()
                .filter(|id| *id > 0)
                .ok_or_else(|| Error::invalid(format!("An id is from 1 to {}.", i32::MAX)))
        };
        Ok(Self {
            name: arguments.text("name").unwrap_or_default(),
            schema: Arc::new(AvroSchema::parse(&arguments.text("avro").unwrap_or_default())?),
            id: arguments.number("id")?.map(id).transpose()?,
            mode: arguments.text("compatibility").as_deref().map(Compatibility::named).transpose()?,
        })
    }

    fn add_to(self, transaction: &mut Transaction) -> Result<i64> {
        self.mode.map_or(Ok(()), |mode| transaction.set_compatibility(&self.name, mode))?;
        transaction.add_version(&self.name, self.schema, self.id).map(|(number, _)| number as i64)
    }
}

async fn register(
    Invocation { procedures, context, caller, job, arguments, .. }: Invocation<'_>,
) -> Result<Vec<ArrayRef>> {
    // Producers that start together all register the same schema.
    let _one_at_a_time = procedures.registering.lock().await;
    let mut transaction = Transaction::begin(context, caller, None, job)?;
    let version = Draft::of(arguments)?.add_to(&mut transaction)?;
    transaction.commit(false).await.and_then(|_| one_row([version.into()]))
}

impl Arguments {
    /// For a proposed change. Says whether this is a call that registers a version.
    pub(crate) fn stage_contract(
        &self,
        context: &Context,
        caller: &Caller,
        transaction: &mut Transaction,
    ) -> Result<bool> {
        if self.procedure.kind != StatementKind::RegisterContract {
            return Ok(false);
        }
        let draft = Draft::of(self)?;
        if context.store().head().definitions.contract(&draft.name).is_ok() {
            check_is_shown(context, caller, &draft.name)?;
        }
        draft.add_to(transaction).map(|_| true)
    }
}

fn check_is_shown(context: &Context, caller: &Caller, name: &str) -> Result<()> {
    match context.store().head().definitions.shows_contract(&caller.principal, name) {
        true => Ok(()),
        false => {
            Err(Error::denied(format!("There is no contract {name} that {} has a right to.", caller.principal.name())))
        }
    }
}

fn check(Invocation { context, caller, job, arguments, .. }: Invocation) -> Result<Vec<ArrayRef>> {
    let draft = Draft::of(arguments)?;
    check_is_shown(context, caller, &draft.name)?;
    let mut trial = Transaction::begin(context, caller, None, job)?.into_trial_at(context.store().head().commit);
    let outcome = draft.add_to(&mut trial);
    let problem = outcome.as_ref().err().map(ToString::to_string);
    one_row([outcome.is_ok().into(), outcome.ok().into(), problem.as_deref().into()])
}

async fn set_compatibility(
    Invocation { context, caller, job, arguments, .. }: Invocation<'_>,
) -> Result<Vec<ArrayRef>> {
    let (name, mode) = (
        arguments.text("name").unwrap_or_default(),
        Compatibility::named(&arguments.text("compatibility").unwrap_or_default())?,
    );
    let mut transaction = Transaction::begin(context, caller, None, job)?;
    transaction.set_compatibility(&name, mode)?;
    transaction.commit(false).await.and_then(|_| one_row([name.into(), mode.to_string().into()]))
}
