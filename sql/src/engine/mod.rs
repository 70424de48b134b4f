//! The one way in. Every statement, from any client, is authorised, pinned to a commit, planned and run here.

mod backup;
pub mod bounded;
pub mod import;
pub mod permit;
mod replica;
pub mod results;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use arrow::array::{RecordBatch, StringArray};
use arrow::datatypes::{Schema, SchemaRef};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{ADMIN, Principal};
use asofdb_catalog::model::token::TokenHash;
use asofdb_catalog::store::Store;
use asofdb_catalog::store::open::{StoreOptions, Usage};
use asofdb_catalog::store::replica::Follower;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::bind::{Binder, Purpose, Scope};
use crate::decision_trail::Trail;
use crate::decision_trail::receipt::Recorder;
use crate::derive::feeds::{check, stored_feeds, subscription_feed};
use crate::distributed::peers::Workers;
use crate::optimize::key_read::KeyRead;
use crate::optimize::planner::Planner;
use crate::parse::access::TokenRequest;
use crate::parse::{Body, Clause, Explain, Statement};
use crate::procedure::Procedure;
use crate::session::jobs::{Jobs, Running, Tally};
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::point::{Origin, Point};
use crate::session::{Caller, Setting};
use crate::system::catalog;
use crate::system::listing::Listing;
use crate::write::Transaction;
use crate::write::events::Events;
use crate::write::ingest::Ingest;
use crate::{decision_trail, erase};
use permit::{only_reads, permit, permit_body};
use results::{Pending, Query, Work};

const PLANNERS_MAX: usize = 64;
const QUICK_TO_PARSE_BYTES: usize = 4 << 10;
const UNCOUNTED_BYTES_MAX: usize = 16 << 10;

pub struct Held {
    _reservation: Option<MemoryReservation>,
}

/// Its large futures are boxed. Otherwise each caller has them compiled and checked again, which takes minutes.
pub struct Engine {
    store: Arc<Store>,
    /// By time zone.
    planners: Mutex<HashMap<String, Arc<Planner>>>,
    workers: OnceLock<Workers>,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) trail: Trail,
    pub(crate) registering: tokio::sync::Mutex<()>,
    pub(crate) finishing: tokio::sync::Mutex<()>,
    stop: CancellationToken,
    upkeep: TaskTracker,
    runtime: Handle,
    agent_runtime: Handle,
}

/// What a prepared statement announces.
pub struct Description {
    /// Empty if the statement gives no rows.
    pub columns: SchemaRef,
    pub parameters: Schema,
}

pub enum Outcome {
    Rows(Query),
    Done(Written),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    /// `None` if nothing changed.
    pub commit: Option<CommitId>,
    pub rows: i64,
    /// Rows that were dropped, as their event ids were known.
    pub repeats: i64,
}

impl Engine {
    /// The statements of agents run on `agent_runtime`, so that they cannot take everyone's threads.
    pub fn open(options: StoreOptions, agent_runtime: Handle) -> BoxFuture<'static, Result<Arc<Self>>> {
        Box::pin(async move {
            let (store, runtime) = (Store::open(options).await?, Handle::current());
            let engine = Arc::new(Self {
                store,
                planners: Mutex::default(),
                workers: OnceLock::new(),
                jobs: Arc::default(),
                trail: Trail::default(),
                registering: tokio::sync::Mutex::new(()),
                finishing: tokio::sync::Mutex::new(()),
                stop: CancellationToken::new(),
                upkeep: TaskTracker::new(),
                runtime,
                agent_runtime,
            });
            if let Some(follower) = Follower::of(&engine.store).await? {
                replica::take_news(&engine, &follower).await?;
                engine.upkeep.spawn(replica::follow(engine.clone(), follower, engine.stop.clone()));
                return Ok(engine);
            }
            let (head, mut states) = (engine.store.head(), Vec::new());
            let versions = head.definitions.every_table().flat_map(|table| head.definitions.versions(table.id));
            for (since, table) in versions.filter(|(_, table)| table.history().is_some()).collect::<Vec<_>>() {
                states.push((since, table.clone(), stored_feeds(&engine, table, &head).await?));
            }
            engine.store.start(states).await?;
            if engine.store.usage() != Usage::Inspect {
                engine.upkeep.spawn(erase::resume(engine.clone(), engine.stop.clone()));
                engine.upkeep.spawn(decision_trail::keep_up(engine.clone(), engine.stop.clone()));
            }
            Ok(engine)
        })
    }

    /// From now on, large queries go to those of `workers` that answer.
    pub async fn spread_over(&self, workers: Workers) {
        workers.check().await;
        self.upkeep.spawn(self.stop.clone().run_until_cancelled_owned(workers.clone().keep_checking()));
        let _ = self.workers.set(workers);
        self.planners.lock().clear();
    }

    /// Writes the last receipts, publishes every table, and frees the folder.
    pub fn shut_down(self: &Arc<Self>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if matches!(self.store.usage(), Usage::Inspect | Usage::Replica) {
                return self.abandon().await;
            }
            self.stop_upkeep().await;
            self.trail.reads.write(self).await.and(self.store.shut_down().await)
        })
    }

    /// Frees the folder, and publishes nothing.
    pub async fn abandon(&self) -> Result<()> {
        self.stop_upkeep().await;
        self.store.close().await
    }

    async fn stop_upkeep(&self) {
        self.stop.cancel();
        self.upkeep.close();
        self.upkeep.wait().await;
    }

    /// `None` if the token is nobody's.
    pub fn authenticate(&self, token: TokenHash) -> Option<Result<Arc<Principal>>> {
        self.store.authenticate(token).or_else(|| self.trail.replays.authenticate(self, token).map(Ok))
    }

    pub fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub(crate) fn runtime_for(&self, principal: &Principal) -> &Handle {
        if principal.is_agent() { &self.agent_runtime } else { &self.runtime }
    }

    pub(crate) fn planner(&self, zone: &str) -> Result<Arc<Planner>> {
        let mut planners = self.planners.lock();
        if let Some(planner) = planners.get(zone) {
            return Ok(planner.clone());
        }
        if planners.len() >= PLANNERS_MAX {
            planners.clear();
        }
        let planner = Arc::new(Planner::new(&self.store, zone, self.workers.get())?);
        planners.insert(zone.to_owned(), planner.clone());
        Ok(planner)
    }

    pub async fn parse(&self, caller: &Caller, sql: &str) -> Result<Arc<Statement>> {
        let allowance = self.store.limits().of(&caller.principal);
        if !caller.principal.is_agent() || sql.len() <= QUICK_TO_PARSE_BYTES {
            return Statement::parse(sql, allowance).map(Arc::new);
        }
        let (sql, allowance) = (sql.to_owned(), allowance.clone());
        AbortOnDropHandle::new(
            self.agent_runtime.spawn(async move { Statement::parse(&sql, &allowance).map(Arc::new) }),
        )
        .await?
    }

    /// Counts what the server holds for a principal between requests as memory of its queries.
    pub fn hold(&self, principal: &Principal, bytes: usize) -> Result<Held> {
        if bytes <= UNCOUNTED_BYTES_MAX {
            return Ok(Held { _reservation: None });
        }
        let reservation =
            MemoryConsumer::new("Values that wait for a request").register(&self.store.query_memory(principal));
        reservation.try_grow(bytes)?;
        Ok(Held { _reservation: Some(reservation) })
    }

    /// Lists a job for the statement, and runs `work` on the threads of its sender. Dropping the future stops it.
    async fn as_job<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        caller: &Caller,
        statement: &Arc<Statement>,
        work: impl FnOnce(Arc<Self>, Caller, Arc<Statement>, Running) -> F,
    ) -> Result<T> {
        let kind = permit_body(&caller.principal, &statement.body)?;
        if !only_reads(kind) {
            self.store.check_is_writer()?;
        }
        self.store.catch_up().await?;
        let mut running = self.jobs.start(&self.store, &caller.principal, kind, statement.sql.clone())?;
        if !caller.principal.is_admin() {
            running.take_turn(&self.store).await?;
        }
        let work = work(self.clone(), caller.clone(), statement.clone(), running);
        match caller.principal.is_agent() {
            true => AbortOnDropHandle::new(self.agent_runtime.spawn(work)).await.map_err(|_| Error::panicked())?,
            false => work.await,
        }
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
            let parameters = Parameters::bind(statement.parameter_count, parameters);
            let work = async |engine: Arc<Self>, caller: Caller, statement: Arc<Statement>, mut running: Running| {
                let outcome = engine.run(&caller, &statement, parameters?, &mut running).await?;
                running.has_succeeded =
                    (!matches!(&outcome, Outcome::Rows(query) if !query.is_ready())).then_some(true);
                Ok(outcome)
            };
            self.as_job(caller, statement, work).await
        })
    }

    async fn run(
        self: &Arc<Self>,
        caller: &Caller,
        statement: &Statement,
        parameters: Parameters,
        running: &mut Running,
    ) -> Result<Outcome> {
        let (job, mut binder) = (running.job.clone(), Binder::new(self, caller.principal.clone()));
        let mut scope = Scope::new(self, caller, Some(parameters))?;
        let pending = |work, recorder, commit, tables| {
            let (engine, principal, sql) = (self.clone(), caller.principal.clone(), statement.sql.clone());
            Ok(Outcome::Rows(Pending { engine, principal, sql, commit, tables, work, recorder }.into()))
        };
        let rows = match &statement.body {
            Body::Query { query, point, explain } => {
                let plan = job.guard(self.plan(&mut binder, scope.clone(), query, point.as_ref(), *explain)).await?;
                let key_read = KeyRead::of(&plan);
                let plan = Box::new(if key_read.is_some() { plan } else { scope.planner.state.optimize(&plan)? });
                let needs_turn = !(binder.reads_system && caller.principal.is_admin());
                let recorder = Recorder::new(
                    (self, caller),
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
                    None => Work::Plan { plan, planner: scope.planner, needs_turn, held },
                };
                return pending(work, recorder, commit, binder.footprint.tables);
            }
            Body::Subscribe(query) => {
                let plan = binder.query(query.as_ref().clone(), &scope, Purpose::Subscribe).await?;
                let (fields, feed, range) = subscription_feed(plan, &scope.planner)?;
                // A connection that is set to the past sees nothing later.
                let visible = if scope.point.origin == Origin::Present { CommitId::LATEST } else { scope.point.commit };
                let (schema, last) = (Arc::new(Schema::new(fields)), range.last.unwrap_or(visible).min(visible));
                let recorder = Recorder::new(
                    (self, caller),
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
                    binder.footprint.tables,
                );
            }
            Body::Write { steps, is_serializable, .. } => {
                let mut transaction = Transaction::begin(self, caller, scope.parameters, &job)?;
                for step in steps {
                    job.guard(transaction.run(step)).await?;
                }
                // From here it is not ended, as its outcome would be unknown. The log checks the rights again.
                running.give_up_turn();
                return transaction.commit(*is_serializable).await.map(Outcome::Done);
            }
            Body::IssueToken(request) => {
                self.issue_token(caller, Transaction::begin(self, caller, scope.parameters, &job)?, request).await?
            }
            Body::Call(call) => {
                Procedure::arguments(call, &scope, &mut ParameterTypes::default())?.call(self, caller, &job).await?
            }
            Body::Set { name, value } => {
                scope.point = Point::present(&self.store, &caller.principal);
                let constant =
                    |value: &ast::Expr| scope.constant(value, &scope.zoned_time(), &mut ParameterTypes::default());
                let (setting, value) = (Setting::named(name)?, value.as_deref().map(constant).transpose()?.flatten());
                return caller
                    .clone()
                    .set(&self.store, setting, value)
                    .await
                    .map(|()| Outcome::Done(Written::default()));
            }
            Body::Show(name) => show(caller, name)?,
            Body::Describe(name) => {
                catalog::describe(self, &self.list(caller), &name.in_schema(caller.schema())).await?
            }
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
                self.store.update_admin_token_file(token);
            }
        }
        token_rows(token)
    }

    /// Says what a statement takes and gives. It has no effects.
    pub fn describe<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        statement: &'a Arc<Statement>,
    ) -> BoxFuture<'a, Result<Description>> {
        Box::pin(async move {
            let work = async |engine: Arc<Self>, caller: Caller, statement: Arc<Statement>, mut running: Running| {
                let description = running.job.guard(engine.description(&caller, &statement, &running)).await?;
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
        running: &Running,
    ) -> Result<Description> {
        let (count, scope) = (statement.parameter_count, Scope::new(self, caller, None)?);
        let mut binder = Binder::new(self, caller.principal.clone());
        let none = Arc::new(Schema::empty());
        let columns = match &statement.body {
            Body::Query { query, point, explain } => {
                let plan = self.plan(&mut binder, scope.clone(), query, point.as_ref(), *explain).await?;
                plan.schema().inner().clone()
            }
            Body::Subscribe(query) => {
                let plan = binder.query(query.as_ref().clone(), &scope, Purpose::Subscribe).await?;
                check(&plan, Purpose::Subscribe)?;
                plan.schema().inner().clone()
            }
            Body::Write { steps, .. } if count > 0 || !caller.principal.is_admin() => {
                binder.parameter_types = Transaction::begin(self, caller, None, &running.job)?.prepare(steps).await?;
                none
            }
            Body::Call(call) => Procedure::arguments(call, &scope, &mut binder.parameter_types)?.schema(),
            Body::IssueToken(_) => token_rows(None)?.schema(),
            Body::Show(name) => show(caller, name)?.schema(),
            Body::Describe(name) => {
                catalog::describe(self, &self.list(caller), &name.in_schema(caller.schema())).await?.schema()
            }
            Body::ShowCreate(name) => {
                catalog::show_create(&self.list(caller), caller, &name.in_schema(caller.schema()))?.schema()
            }
            Body::Write { .. } | Body::Set { .. } => none,
        };
        Ok(Description { columns, parameters: binder.parameter_types.schema(count) })
    }

    pub(crate) async fn plan(
        &self,
        binder: &mut Binder<'_>,
        mut scope: Scope,
        query: &ast::Query,
        point: Option<&Clause>,
        explain: Option<Explain>,
    ) -> Result<LogicalPlan> {
        if let Some(clause) = point {
            scope.point = binder.point(clause, &scope).await?;
            binder.footprint.commit = Some(scope.point.commit);
        }
        let plan = binder.query(query.clone(), &scope, Purpose::Read).await?;
        // After binding, since a table's own error names a more useful range.
        scope.point.check_started(&self.store).await?;
        match explain {
            Some(_) if scope.reader.horizon.is_some() => {
                Err(Error::denied("EXPLAIN would tell a replay of later commits."))
            }
            Some(_) if binder.hidden_reads > 0 => {
                Err(Error::denied(format!("EXPLAIN would show what is hidden from {}.", scope.reader.name())))
            }
            Some(Explain { analyze, verbose }) => {
                binder.footprint.is_live = false;
                binder.footprint.is_private |= !binder.footprint.tables.is_empty();
                Ok(LogicalPlanBuilder::from(plan).explain(verbose, analyze)?.build()?)
            }
            None => Ok(plan),
        }
    }

    pub async fn ingest(self: &Arc<Self>, caller: &Caller, ingest: Ingest) -> Result<Written> {
        self.take_rows(caller, &ingest.table.clone(), Either::Left(ingest)).await
    }

    pub async fn append_events(self: &Arc<Self>, caller: &Caller, events: Events) -> Result<Written> {
        self.take_rows(caller, &events.table.clone().unwrap_or("several registers".to_owned()), Either::Right(events))
            .await
    }

    /// For one who should be refused before it has sent all its rows.
    pub fn check_may_ingest(principal: &Principal) -> Result<()> {
        permit(principal, "ingest")
    }

    fn take_rows<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        table: &'a str,
        rows: Either<Ingest, Events>,
    ) -> BoxFuture<'a, Result<Written>> {
        Box::pin(async move {
            Self::check_may_ingest(&caller.principal).and(self.store.check_is_writer())?;
            let mut running =
                self.jobs.start(&self.store, &caller.principal, "ingest", format!("-- ingest into {table}").into())?;
            running.take_turn(&self.store).await?;
            let job = running.job.clone();
            let mut transaction = Transaction::begin(self, caller, None, &job)?;
            match rows {
                Either::Left(ingest) => job.guard(transaction.ingest(ingest)).await?,
                Either::Right(events) => job.guard(transaction.events(events)).await?,
            }
            running.give_up_turn();
            transaction.commit(false).await.inspect(|_| running.has_succeeded = Some(true))
        })
    }

    pub fn list(&self, caller: &Caller) -> Listing {
        Listing::new(self, &caller.principal, caller.point(&self.store))
    }

    /// Those that wait their turn count too.
    pub fn running_count(&self) -> usize {
        self.jobs.list().len()
    }

    /// By kind of statement, and by whether they succeeded.
    pub fn tallies(&self) -> BTreeMap<(&'static str, bool), Tally> {
        self.jobs.tallies.lock().clone()
    }
}

/// Constants are worked out while a query is planned, and may be far larger than its text.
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
    let setting = Setting::named(name)?;
    one_text(setting.name(), caller.show(setting))
}
