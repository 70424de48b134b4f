//! What a statement takes and gives, found without running it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use asofdb_catalog::model::error::Result;
use futures::future::BoxFuture;

use super::open::Open;
use super::{Engine, show, token_rows};
use crate::bind::Binder;
use crate::derive::feeds::check;
use crate::parse::{Body, Statement};
use crate::procedure::Procedure;
use crate::procedure::script::Script;
use crate::session::Caller;
use crate::session::jobs::Running;
use crate::system::{self, catalog};
use crate::translate::scope::{Purpose, Scope};
use crate::write::Transaction;
use crate::write::open::Gathered;

/// What a prepared statement announces.
pub struct Description {
    /// Empty if the statement gives no rows.
    pub columns: SchemaRef,
    /// In the types that suit Flight SQL's drivers.
    pub parameters: Schema,
    /// As their uses show them.
    pub parameter_kinds: Vec<DataType>,
}

impl Engine {
    pub(super) async fn look_at_open(&self, caller: &Caller, look: impl FnOnce(&Gathered)) {
        if let Some(open) = Open::of(&caller.session)
            && let Some(gathered) = &open.state.lock().await.gathered
        {
            look(gathered);
        }
    }

    /// Says what a statement takes and gives. It has no effects. `declared` has the types that the client has chosen itself.
    pub fn describe<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        statement: &'a Arc<Statement>,
        declared: &[Option<DataType>],
    ) -> BoxFuture<'a, Result<Description>> {
        let declared: Arc<[_]> = declared.into();
        Box::pin(async move {
            let work = async |engine: Arc<Self>, caller: Caller, statement: Arc<Statement>, mut running: Running| {
                let description =
                    running.job.guard(engine.description(&caller, &statement, declared, &running)).await?;
                running.has_succeeded = None;
                Ok(description)
            };
            self.as_job(caller, statement, work).await
        })
    }

    async fn description(
        self: &Arc<Self>,
        caller: &Caller,
        statement: &Statement,
        declared: Arc<[Option<DataType>]>,
        running: &Running,
    ) -> Result<Description> {
        let (count, scope) = (statement.parameter_count, Scope { declared, ..self.context.scope(caller, None)? });
        let mut binder = Binder::new(&self.context, caller.principal.clone());
        let none = Arc::new(Schema::empty());
        let columns = match &statement.body {
            Body::Query { query, points, explain } => {
                // A table that the transaction has made would otherwise be missing, and the error would not say why.
                self.look_at_open(caller, |gathered| gathered.watch(&mut binder)).await;
                let plan = binder.statement(scope.clone(), query, points, *explain).await?;
                plan.schema().inner().clone()
            }
            Body::Subscribe(query) => {
                let plan = binder.query(query.as_ref().clone(), &scope, Purpose::Subscribe).await?;
                check(&plan, Purpose::Subscribe)?;
                plan.schema().inner().clone()
            }
            Body::Write { steps, .. } if count > 0 || !caller.principal.is_admin() => {
                let mut script = Script::begin(&self.procedures, caller, None, &running.job)?;
                self.look_at_open(caller, |gathered| script.transaction.look_from(gathered)).await;
                binder.parameter_types = script.prepare(steps).await?;
                none
            }
            Body::Call(call) => Procedure::arguments(call, &scope, &mut binder.parameter_types)?.schema(),
            Body::IssueToken(_) => token_rows(None)?.schema(),
            Body::Source(source) => {
                system::sources::tables_of(&self.context, &caller.principal, &source.name)?.schema()
            }
            Body::ExplainState(definition) => {
                Transaction::begin(&self.context, caller, None, &running.job)?.explain_state(definition).await?.schema()
            }
            Body::Show(name) => show(caller, name)?.schema(),
            Body::Describe(name) => {
                catalog::describe(&self.list(caller), &name.in_schema(caller.schema())).await?.schema()
            }
            Body::ShowCreate(name) => {
                catalog::show_create(&self.list(caller), caller, &name.in_schema(caller.schema()))?.schema()
            }
            Body::Write { .. } | Body::Set { .. } | Body::Transaction(_) => none,
        };
        let types = binder.parameter_types;
        Ok(Description { columns, parameters: types.schema(count), parameter_kinds: types.kinds(count) })
    }
}
