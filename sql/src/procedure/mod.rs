//! `CALL system.…`. Each procedure returns rows that say what it did.

pub mod change;
mod contract;
mod definitions;
mod dump_queries;
mod removal;
pub(crate) mod script;
mod trail;
mod upkeep;

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::SchemaRef;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::SYSTEM_SCHEMA;
use datafusion::common::ScalarValue;
use futures::future::BoxFuture;

use crate::context::Context;
use crate::decision_trail::Trail;
use crate::erase::Eraser;
use crate::parse::kind::StatementKind;
use crate::parse::{Call, Name};
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::parameters::{ParameterTypes, whole_number};
use crate::session::point::instant;
use crate::system::{Kind, schema_of};
use crate::translate::scope::Scope;

/// What procedures and scripts work on.
pub(crate) struct Procedures {
    pub trail: Arc<Trail>,
    pub eraser: Arc<Eraser>,
    /// Held while a version of a contract is registered, so that a retry finds the one before it.
    registering: tokio::sync::Mutex<()>,
}

impl Procedures {
    pub(crate) fn new(context: Arc<Context>) -> Result<Self> {
        let trail = Arc::new(Trail::new(context)?);
        Ok(Self { eraser: Arc::new(Eraser::new(trail.clone())), trail, registering: tokio::sync::Mutex::default() })
    }

    /// Comes before an erasure takes its point, since only the receipts and refusals up to that count as searched.
    pub(crate) async fn before_erasing(&self) -> Result<()> {
        if self.trail.context.access_log.has_statements() {
            crate::decision_trail::access_log::write(&self.trail).await?;
        }
        self.trail.reads.write().await
    }
}

/// One procedure of the schema `system`. Its kind gives it its name.
pub(crate) struct Procedure {
    pub kind: StatementKind,
    parameters: &'static [(&'static str, Kind)],
    /// How many of the first parameters must be given.
    required: usize,
    returns: &'static [(&'static str, Kind)],
    run: for<'a> fn(Invocation<'a>) -> BoxFuture<'a, Result<Vec<ArrayRef>>>,
}

/// A procedure with a value for each parameter, in order. NULL counts as not given.
pub(crate) struct Arguments {
    procedure: &'static Procedure,
    values: Vec<Option<ScalarValue>>,
    /// The places of those that were named, even if as NULL.
    given: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Invocation<'a> {
    procedures: &'a Procedures,
    context: &'a Arc<Context>,
    caller: &'a Caller,
    job: &'a Arc<Job>,
    arguments: &'a Arguments,
}

fn one_row<const N: usize>(values: [ScalarValue; N]) -> Result<Vec<ArrayRef>> {
    Ok(values.iter().map(ScalarValue::to_array).collect::<Result<_, _>>()?)
}

fn text_list(texts: impl IntoIterator<Item = String>) -> ScalarValue {
    ScalarValue::List(ScalarValue::new_list_nullable(
        &texts.into_iter().map(Into::into).collect::<Vec<_>>(),
        &Kind::Text.arrow(),
    ))
}

impl Procedure {
    pub(crate) fn named(name: &Name) -> Result<&'static Self> {
        let all = || {
            upkeep::PROCEDURES
                .iter()
                .chain(&removal::PROCEDURES)
                .chain(&contract::PROCEDURES)
                .chain(&trail::PROCEDURES)
                .chain(&definitions::PROCEDURES)
                .chain([&dump_queries::PROCEDURE])
        };
        let found = all().find(|procedure| procedure.kind.name() == name.table);
        found.filter(|_| name.schema.as_deref() == Some(SYSTEM_SCHEMA)).ok_or_else(|| {
            let all: Vec<String> = all().map(|procedure| format!("system.{}", procedure.kind.name())).collect();
            Error::not_found(format!(
                "There is no procedure {}. There are {}.",
                name.in_schema("public"),
                all.join(", ")
            ))
        })
    }

    fn wrong(&self, problem: String) -> Error {
        let names: Vec<&str> = self.parameters.iter().map(|(name, _)| *name).collect();
        Error::invalid(format!("system.{}({}) {problem}.", self.kind.name(), names.join(", ")))
    }

    pub(crate) fn arguments(call: &Call, scope: &Scope, types: &mut ParameterTypes) -> Result<Arguments> {
        let procedure = Self::named(&call.name)?;
        let (parameters, mut seen) = (procedure.parameters, Vec::new());
        let mut values = vec![None; parameters.len()];
        for (place, (name, expr)) in call.arguments.iter().enumerate() {
            let index = match name {
                Some(name) => parameters
                    .iter()
                    .position(|(other, _)| other == name)
                    .ok_or_else(|| procedure.wrong(format!("has no argument {name}")))?,
                None if place < parameters.len() => place,
                None => return Err(procedure.wrong(format!("was given {} arguments", call.arguments.len()))),
            };
            let (name, kind) = parameters[index];
            if seen.contains(&index) {
                return Err(procedure.wrong(format!("was given {name} twice")));
            }
            seen.push(index);
            values[index] = scope.constant(expr, &kind.arrow(), types)?.filter(|value| !value.is_null());
            if kind == Kind::Text && values[index].as_ref().is_some_and(|value| value.try_as_str().is_none()) {
                return Err(procedure.wrong(format!("takes {name} as text in single quotes")));
            }
        }
        match values[..procedure.required].iter().position(Option::is_none) {
            Some(index) if scope.parameters.is_some() => Err(procedure.wrong(format!("needs {}", parameters[index].0))),
            _ => Ok(Arguments { procedure, values, given: seen }),
        }
    }
}

impl Arguments {
    pub(crate) fn schema(&self) -> SchemaRef {
        schema_of(self.procedure.returns)
    }

    pub(crate) async fn call(&self, procedures: &Procedures, caller: &Caller, job: &Arc<Job>) -> Result<RecordBatch> {
        let columns = (self.procedure.run)(Invocation {
            procedures,
            context: &procedures.trail.context,
            caller,
            job,
            arguments: self,
        })
        .await?;
        Ok(RecordBatch::try_new(self.schema(), columns)?)
    }

    /// The procedure, and what it is called on.
    pub(crate) fn subject(&self) -> String {
        format!("{} {}", self.procedure.kind, self.text("name").or(self.text("commit")).unwrap_or_default())
            .trim()
            .to_owned()
    }

    fn is_null(&self, name: &str) -> bool {
        self.value(name).is_none() && self.given.iter().any(|place| self.procedure.parameters[*place].0 == name)
    }

    fn value(&self, name: &str) -> Option<&ScalarValue> {
        self.values[self.procedure.parameters.iter().position(|(other, _)| *other == name)?].as_ref()
    }

    fn read<T>(&self, name: &str, form: &str, read: impl FnOnce(&ScalarValue) -> Option<T>) -> Result<Option<T>> {
        let wrong = || self.procedure.wrong(format!("takes {name} as {form}"));
        self.value(name).map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    fn text(&self, name: &str) -> Option<String> {
        self.value(name).map(ToString::to_string)
    }

    fn number(&self, name: &str) -> Result<Option<i64>> {
        self.read(name, "a whole number", whole_number)
    }

    fn numbers(&self, name: &str) -> Result<Option<Vec<i64>>> {
        self.read(name, "a list of whole numbers, such as [7, 8]", |value| {
            let list = match value {
                ScalarValue::List(list) => list.value(0),
                ScalarValue::LargeList(list) => list.value(0),
                _ => return None,
            };
            (0..list.len()).map(|index| whole_number(&ScalarValue::try_from_array(&list, index).ok()?)).collect()
        })
    }

    fn flag(&self, name: &str) -> Result<bool> {
        let read = |value: &ScalarValue| if let ScalarValue::Boolean(flag) = value { *flag } else { None };
        Ok(self.read(name, "true or false", read)?.unwrap_or(false))
    }

    fn time(&self, name: &str, zone: &str) -> Result<Option<Timestamp>> {
        self.value(name).map(|value| instant(value, zone).map_err(|error| error.context(name))).transpose()
    }

    pub(crate) fn proposal_id(&self) -> Result<i64> {
        self.number("proposal_id").map(Option::unwrap_or_default)
    }
}
