//! The one way in. Every statement, from any client, is authorised, pinned to a commit, planned and run here.

mod backup;
pub mod bounded;
pub mod describe;
pub mod import;
mod ingest;
mod kept_plan;
pub mod open;
mod permit;
mod replica;
pub mod results;
mod retry;
pub mod sign_on;
mod sources;
mod start;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::Schema;
use asofdb_catalog::model::batch::batch_bytes;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::{ADMIN, Principal};
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::store::Store;
use asofdb_catalog::store::open::{StoreOptions, Usage};
use asofdb_catalog::store::replica::Follower;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast;
use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::bind::{Binder, Footprint};
use crate::context::{ComputedTables, Context, Held};
use crate::decision_trail::evidence::evidence_plan;
use crate::decision_trail::receipt::Recorder;
use crate::derive::feeds::subscription_feed;
use crate::distributed::peers::Workers;
use crate::optimize::key_read::KeyRead;
use crate::parse::access::TokenRequest;
use crate::parse::evidence::EvidenceFunction;
use crate::parse::kind::StatementKind;
use crate::parse::{Body, Statement};
use crate::procedure::change::dry_run_again;
use crate::procedure::script::Script;
use crate::procedure::{Procedure, Procedures};
use crate::session::Caller;
use crate::session::jobs::{Running, Tally};
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::point::{Origin, Point};
use crate::session::postgres::DEFAULT_READ_ONLY;
use crate::system::listing::Listing;
use crate::system::{self, catalog};
use crate::translate::postgres::Fact;
use crate::translate::scope::{Purpose, Scope};
use crate::write::open::Gathered;
use crate::write::{Transaction, Written};
use crate::{decision_trail, erase};
use open::Open;
use permit::{kind_of, only_reads, permit_body};
use results::{Pending, Query, Work};

/// A database that takes statements. Every way in holds one.
///
/// Its large futures are boxed. Otherwise each caller has them compiled and checked again, which takes minutes.
pub struct Engine {
    context: Arc<Context>,
    procedures: Procedures,
    stop: CancellationToken,
    upkeep: TaskTracker,
    sign_ons: sign_on::SignOns,
}

struct Computed;

impl ComputedTables for Computed {
    fn system_table(
        &self,
        context: &Arc<Context>,
        name: &TableName,
        scope: &Scope,
        point: Point,
    ) -> Result<Arc<dyn TableProvider>> {
        system::table(context, name, scope, point)
    }

    fn facts<'a>(
        &self,
        context: &'a Arc<Context>,
        kind: &'a str,
        scope: &'a Scope,
    ) -> BoxFuture<'a, Result<Vec<Fact>>> {
        Box::pin(system::postgres::facts::of_kind(context, kind, scope))
    }

    fn evidence<'a>(
        &self,
        context: &'a Arc<Context>,
        function: EvidenceFunction,
        arguments: Option<Vec<i64>>,
        reader: (&'a Principal, Point),
        is_run: bool,
    ) -> BoxFuture<'a, Result<(LogicalPlan, Vec<TableId>)>> {
        Box::pin(evidence_plan(context, function, arguments, reader, is_run))
    }

    fn all_evidence(
        &self,
        context: Arc<Context>,
        reader: (Arc<Principal>, Point),
        ids: RangeInclusive<i64>,
        is_checked: bool,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        decision_trail::cited::all_evidence(context, reader, ids, is_checked)
    }

    fn dry_run<'a>(
        &self,
        context: &'a Arc<Context>,
        admin: &'a Principal,
        proposal_id: i64,
        at: CommitId,
    ) -> BoxFuture<'a, Result<String>> {
        Box::pin(dry_run_again(context, admin, proposal_id, at))
    }
}

/// What running a statement gives.
pub enum Outcome {
    Rows(Query),
    Done(Written),
}

impl Engine {
    /// The statements of agents run on `agent_runtime`, so that they cannot take everyone's threads.
    pub fn open(options: StoreOptions, agent_runtime: Handle) -> BoxFuture<'static, Result<Arc<Self>>> {
        Box::pin(async move {
            let context = Arc::new(Context::new(Store::open(options).await?, agent_runtime, &Computed)?);
            let procedures = Procedures::new(context.clone())?;
            let sign_ons = sign_on::SignOns::new(context.store().now());
            let engine = Arc::new(Self {
                context,
                procedures,
                stop: CancellationToken::new(),
                upkeep: TaskTracker::new(),
                sign_ons,
            });
            if let Some(follower) = Follower::of(engine.store()).await? {
                replica::take_news(&engine, &follower).await?;
                engine.upkeep.spawn(replica::follow(engine.clone(), follower, engine.stop.clone()));
                return Ok(engine);
            }
            start::open_state(&engine.context).await?;
            engine.store().start().await?;
            if engine.store().usage() != Usage::Inspect {
                engine.upkeep.spawn(erase::resume(engine.procedures.eraser.clone(), engine.stop.clone()));
                engine.upkeep.spawn(decision_trail::keep_up(engine.procedures.trail.clone(), engine.stop.clone()));
            }
            Ok(engine)
        })
    }

    /// From now on, large queries go to those of `workers` that answer.
    pub async fn distribute_over(&self, workers: Workers) {
        workers.check().await;
        self.upkeep.spawn(self.stop.clone().run_until_cancelled_owned(workers.clone().keep_checking()));
        self.context.set_workers(workers);
    }

    /// Writes the last receipts, publishes every table, and frees the folder.
    pub fn shut_down(self: &Arc<Self>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if matches!(self.store().usage(), Usage::Inspect | Usage::Replica) {
                return self.abandon().await;
            }
            self.stop_upkeep().await;
            let written = self.procedures.trail.reads.write().await;
            // Only counts would be lost, which is no reason to fail.
            let _ = self.context.access_log.save_without(&[]);
            written.and(self.store().shut_down().await)
        })
    }

    /// Frees the folder, and publishes nothing.
    pub async fn abandon(&self) -> Result<()> {
        self.stop_upkeep().await;
        self.store().close().await
    }

    async fn stop_upkeep(&self) {
        self.stop.cancel();
        self.upkeep.close();
        self.upkeep.wait().await;
    }

    pub fn store(&self) -> &Arc<Store> {
        self.context.store()
    }

    pub async fn parse(&self, caller: &Caller, sql: &str) -> Result<Arc<Statement>> {
        let statement = self.context.parse(caller, sql).await;
        // By PostgreSQL's protocol an empty statement is no error, and every error fails the transaction anyway.
        if let (Err(_), Some(open), None) = (&statement, Open::of(&caller.session), caller.postgres_settings()) {
            open.fail_if_it_has_written().await;
        }
        statement
    }

    /// Reads SQL in some other way, within the same limits.
    pub async fn read_text<T: Send + 'static>(
        &self,
        caller: &Caller,
        sql: &str,
        read: fn(&str, &Allowance) -> Result<T>,
    ) -> Result<T> {
        Ok(self.context.read_text(caller, sql, read).await?.0)
    }

    /// Counts what the server holds for a principal between requests as memory of its queries.
    pub fn hold(&self, principal: &Principal, bytes: usize) -> Result<Held> {
        self.context.hold(principal, bytes)
    }

    fn check_takes_writes(&self, caller: &Caller) -> Result<()> {
        let is_read_only = caller.postgres_settings().is_some_and(|own| own.get(DEFAULT_READ_ONLY) == Some("on"));
        if is_read_only && Open::of(&caller.session).is_none() {
            let message = format!("This connection is READ ONLY, by its {DEFAULT_READ_ONLY}.");
            return Err(Error::new(ErrorKind::Precondition, message));
        }
        self.store().sharing().check_is_writer()
    }

    /// Lists a job for the statement, and runs `work` on the threads of its sender. Dropping the future stops it.
    async fn as_job<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        caller: &Caller,
        statement: &Arc<Statement>,
        work: impl FnOnce(Arc<Self>, Caller, Arc<Statement>, Running) -> F,
    ) -> Result<T> {
        let kind = kind_of(&statement.body)?;
        let note = |error: &Error| {
            self.context.access_log.note_refusal(&caller.principal, kind.name(), || statement.for_the_log(), error)
        };
        permit_body(&caller.principal, &statement.body, kind).inspect_err(note)?;
        if !only_reads(kind) {
            self.check_takes_writes(caller)?;
        }
        self.store().sharing().catch_up().await?;
        let mut running = self.context.jobs.start(self.store(), &caller.principal, kind, statement.sql.clone())?;
        *caller.session.last_job.lock() = Arc::downgrade(&running.job);
        if !caller.principal.is_admin() {
            running.take_turn(self.store()).await?;
        }
        let work = work(self.clone(), caller.clone(), statement.clone(), running);
        let outcome = match caller.principal.is_agent() {
            true => AbortOnDropHandle::new(self.context.jobs.agent_runtime.spawn(work))
                .await
                .map_err(|_| Error::panicked())?,
            false => work.await,
        };
        outcome.inspect_err(note)
    }

    /// Runs a statement. A write or a setting has taken effect when this returns, and a query is
    /// pinned. `parameters` has a row for each run; all runs of a write are one commit.
    pub fn execute<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        statement: &'a Arc<Statement>,
        parameters: Option<&'a RecordBatch>,
    ) -> BoxFuture<'a, Result<Outcome>> {
        Box::pin(async move {
            if let Body::Transaction(control) = &statement.body {
                return Box::pin(self.control(caller, control)).await.map(Outcome::Done);
            }
            let parameters = Parameters::bind(statement.parameter_count, parameters);
            let work = async |engine: Arc<Self>, caller: Caller, statement: Arc<Statement>, mut running: Running| {
                let outcome = match Open::of(&caller.session) {
                    Some(open) => {
                        engine.run_within((&caller, &open), &statement, parameters?, &mut running).boxed().await?
                    }
                    None => engine.run_until_serial(&caller, &statement, parameters?, &mut running).await?,
                };
                running.has_succeeded =
                    (!matches!(&outcome, Outcome::Rows(query) if !query.is_ready())).then_some(true);
                Ok(outcome)
            };
            self.as_job(caller, statement, work).await
        })
    }

    /// `gathered` is the transaction that a query is part of, if that is pinned. Large futures are boxed, since every
    /// statement would otherwise pay for copying the largest.
    async fn run(
        self: &Arc<Self>,
        caller: &Caller,
        statement: &Statement,
        parameters: Parameters,
        running: &mut Running,
        gathered: Option<&mut Gathered>,
    ) -> Result<Outcome> {
        let (job, mut binder) = (running.job.clone(), Binder::new(&self.context, caller.principal.clone()));
        let mut scope = self.context.scope(caller, Some(parameters))?;
        let pending = |work, recorder, commit, Footprint { tables, points, .. }| {
            let (engine, principal, sql) = (self.clone(), caller.principal.clone(), statement.sql.clone());
            Ok(Outcome::Rows(
                Pending { engine, principal, sql, commit, tables, points, work, recorder, usage: None }.into(),
            ))
        };
        let rows = match &statement.body {
            Body::Query { query, points, explain } => {
                if gathered.is_none()
                    && let Some(kept) = self.kept_read(caller, statement, &scope)
                    && let Some(parameters) = &scope.parameters
                {
                    let (commit, mut footprint) = (scope.point.commit, binder.footprint);
                    footprint.tables.clone_from(&kept.tables);
                    footprint.points.commits.insert(commit);
                    let read = kept.read.bound(parameters.only_row()?, commit)?;
                    let held = self.hold(&caller.principal, batch_bytes(&parameters.0))?;
                    return pending(Work::Key(read, held), None, commit, footprint);
                }
                gathered.iter().for_each(|gathered| gathered.watch(&mut binder));
                let mut plan = job.guard(Box::pin(binder.statement(scope.clone(), query, points, *explain))).await?;
                // The access log is written seldom, but is whole for one who reads it.
                if binder.footprint.tables.contains(&TableId::ACCESS_LOG)
                    && scope.point.origin == Origin::Present
                    && caller.pin.is_none()
                    && decision_trail::access_log::write(&self.procedures.trail).await?
                {
                    (scope.point, binder) =
                        (caller.point(self.store()), Binder::new(&self.context, caller.principal.clone()));
                    plan = job.guard(Box::pin(binder.statement(scope.clone(), query, points, *explain))).await?;
                }
                // Only a plan notes the keys that it reads.
                let key_read = KeyRead::of(&plan, &scope.planner).filter(|_| gathered.is_none());
                gathered.into_iter().for_each(|gathered| gathered.note_reads(&binder));
                if key_read.is_some() {
                    job.guard(self.keep_plan(caller, statement, &scope).map(Ok)).await?;
                }
                let plan = Box::new(if key_read.is_some() {
                    plan
                } else {
                    job.guard(async { Ok(scope.planner.state.optimize(&plan)?) }).await?
                });
                let needs_turn = !(binder.reads_system && caller.principal.is_admin());
                let recorder = Recorder::new(
                    (&self.procedures.trail.reads, caller),
                    &statement.sql,
                    (&scope, &binder.footprint),
                    plan.schema().as_arrow(),
                    None,
                )
                .await?;
                let commit = binder.footprint.commit.unwrap_or(scope.point.commit);
                let held = job.check().and_then(|()| self.hold(&caller.principal, literal_bytes(&plan)?))?;
                let work = match key_read {
                    Some(read) => Work::Key(read, held),
                    None => Work::Plan {
                        plan,
                        planner: scope.planner,
                        needs_turn,
                        has_hidden_tables: binder.hidden_reads > 0,
                        held,
                    },
                };
                return pending(work, recorder, commit, binder.footprint);
            }
            Body::Subscribe(_) if scope.valid_time.is_some() => {
                return Err(Error::invalid("SUBSCRIBE follows commits, and has no business time. RESET valid_as_of."));
            }
            Body::Subscribe(query) => {
                let planned = async {
                    subscription_feed(
                        binder.query(query.as_ref().clone(), &scope, Purpose::Subscribe).await?,
                        &scope.planner,
                    )
                };
                let (fields, feed, range) = job.guard(Box::pin(planned)).await?;
                // A connection that is set to a past point must not be sent the commits after that point.
                let visible = if scope.point.origin == Origin::Present { CommitId::LATEST } else { scope.point.commit };
                let (schema, last) = (Arc::new(Schema::new(fields)), range.last.unwrap_or(visible).min(visible));
                let recorder = Recorder::new(
                    (&self.procedures.trail.reads, caller),
                    &statement.sql,
                    (&scope, &binder.footprint),
                    &schema,
                    Some(range.after),
                )
                .await?;
                return pending(
                    Work::Subscription { schema, feed, after: range.after, last },
                    recorder,
                    range.after,
                    binder.footprint,
                );
            }
            Body::Write { steps, is_serializable, .. } => {
                if steps.iter().any(|step| step.kind() == StatementKind::Erase) {
                    self.procedures.before_erasing().await?;
                }
                let mut script = Script::begin(&self.procedures, caller, scope.parameters, &job)?;
                for step in steps {
                    job.guard(Box::pin(script.run(step))).await?;
                }
                // The commit runs outside `job.guard`, as stopping it midway would leave its outcome unknown. The writer
                // task checks the rights again.
                running.give_up_turn();
                return Box::pin(script.commit(*is_serializable)).await.map(Outcome::Done);
            }
            Body::IssueToken(request) => {
                let transaction = Transaction::begin(&self.context, caller, scope.parameters, &job)?;
                Box::pin(self.issue_token(caller, transaction, request)).await?
            }
            Body::Source(source) => {
                let mut transaction = Transaction::begin(&self.context, caller, scope.parameters, &job)?;
                job.guard(Box::pin(transaction.run_source(source, None))).await?;
                Box::pin(transaction.commit(false)).await?;
                job.guard(self.context.until_surveyed(&source.name).map(Ok)).await?;
                system::sources::tables_of(&self.context, &caller.principal, &source.name)?
            }
            Body::Call(call) => job
                .guard(async { Procedure::arguments(call, &scope, &mut ParameterTypes::default()) })
                .await?
                .call(&self.procedures, caller, &job)
                .await
                .map_err(|error| job.with_cause(error))?,
            Body::Set { name, values, is_local } => {
                scope.point = Point::present(self.store(), &caller.principal);
                let constant =
                    |value: &ast::Expr| scope.constant(value, &scope.zoned_time(), &mut ParameterTypes::default());
                let values =
                    job.guard(async { values.iter().filter_map(|value| constant(value).transpose()).collect() });
                Box::pin(caller.clone().set_named(self.store(), name, values.await?, *is_local)).await?;
                return Ok(Outcome::Done(Written::default()));
            }
            Body::Transaction(control) => return Box::pin(self.control(caller, control)).await.map(Outcome::Done),
            Body::ExplainState(definition) => {
                let mut transaction = Transaction::begin(&self.context, caller, scope.parameters, &job)?;
                job.guard(Box::pin(transaction.explain_state(definition))).await?
            }
            Body::Show(name) => show(caller, name)?,
            Body::Describe(name) => catalog::describe(&self.list(caller), &name.in_schema(caller.schema())).await?,
            Body::ShowCreate(name) => {
                catalog::show_create(&self.list(caller), caller, &name.in_schema(caller.schema()))?
            }
        };
        Ok(Outcome::Rows(rows.into()))
    }

    async fn issue_token(
        &self,
        caller: &Caller,
        mut transaction: Transaction<'_>,
        request: &TokenRequest,
    ) -> Result<RecordBatch> {
        let token = transaction.issue_token(request)?;
        transaction.commit(false).await?;
        if let Some(token) = token.as_ref().filter(|_| !request.is_new) {
            if request.name == caller.principal.name() {
                caller.keep_logged_in(TokenHash::of(token));
            }
            if request.name == ADMIN {
                self.store().logins().update_admin_token_file(token);
            }
        }
        token_rows(token)
    }

    pub fn list(&self, caller: &Caller) -> Listing {
        Listing::new(&self.context, &caller.principal, caller.point(self.store()))
    }

    /// The number of jobs, including those that still wait for their turn to run.
    pub fn running_count(&self) -> usize {
        self.context.jobs.list().len()
    }

    /// Totals of the finished statements, by their kind and by whether they succeeded.
    pub fn tallies(&self) -> BTreeMap<(&'static str, bool), Tally> {
        self.context.jobs.tallies.lock().clone()
    }
}

/// The size of a plan's constants. They are worked out during planning, and may be far larger than the query's text.
fn literal_bytes(plan: &LogicalPlan) -> Result<usize> {
    let mut bytes = 0;
    plan.apply(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|expr| {
                bytes += expr.as_literal().map_or(0, |value| value.size());
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    Ok(bytes)
}

fn one_text(column: &str, value: Option<String>) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable([(column, Arc::new(StringArray::from(vec![value])) as _, true)])?)
}

fn token_rows(token: Option<String>) -> Result<RecordBatch> {
    one_text("token", token)
}

fn show(caller: &Caller, name: &str) -> Result<RecordBatch> {
    caller.show_named(name).and_then(|(name, value)| one_text(name, value))
}
