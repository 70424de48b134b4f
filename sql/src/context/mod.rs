//! What all statements share: the store, the planners, and the jobs that are running.

pub(crate) mod access_log;
pub(crate) mod journal;
pub mod sources;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::{BoundQuery, TableName};
use asofdb_catalog::store::Store;
use asofdb_meter::Account;
use datafusion::catalog::TableProvider;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::LogicalPlan;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use self::access_log::AccessLog;
use self::sources::Sources;
use crate::distributed::peers::Workers;
use crate::distributed::rule::Distribute;
use crate::optimize::planner::Planner;
use crate::parse::Statement;
use crate::parse::evidence::EvidenceFunction;
use crate::session::Caller;
use crate::session::jobs::{Jobs, Unlisted};
use crate::session::metering::out_of_memory;
use crate::session::parameters::Parameters;
use crate::session::point::Point;
use crate::translate::postgres::Fact;
use crate::translate::scope::Scope;

const PLANNERS_MAX: usize = 64;
const QUICK_TO_PARSE_BYTES: usize = 4 << 10;
const UNCOUNTED_BYTES_MAX: usize = 16 << 10;

/// Counts some bytes as a principal's query memory until it is dropped.
pub struct Held {
    _reservation: Option<MemoryReservation>,
}

/// Plans the system tables and the evidence functions. The binder needs them, but they run queries through the binder
/// themselves, so it calls them through this trait.
pub(crate) trait ComputedTables: Send + Sync {
    /// A table of the schema `system`, `information_schema` or `pg_catalog`.
    fn system_table(
        &self,
        context: &Arc<Context>,
        name: &TableName,
        scope: &Scope,
        point: Point,
    ) -> Result<Arc<dyn TableProvider>>;

    /// What one kind of `pg_catalog`'s functions looks up.
    fn facts<'a>(&self, context: &'a Arc<Context>, kind: &'a str, scope: &'a Scope)
    -> BoxFuture<'a, Result<Vec<Fact>>>;

    /// Plans an evidence function. `arguments` is `None` while they are parameters that have no values yet. The cited reads
    /// are run again only if `is_run`. Also gives the tables whose rows it shows.
    fn evidence<'a>(
        &self,
        context: &'a Arc<Context>,
        function: EvidenceFunction,
        arguments: Option<Vec<i64>>,
        reader: (&'a Principal, Point),
        is_run: bool,
    ) -> BoxFuture<'a, Result<(LogicalPlan, Vec<TableId>)>>;

    /// The rows of `system.evidence` for some proposals. No read is run again unless `is_checked`.
    fn all_evidence(
        &self,
        context: Arc<Context>,
        reader: (Arc<Principal>, Point),
        ids: RangeInclusive<i64>,
        is_checked: bool,
    ) -> BoxStream<'static, Result<RecordBatch>>;

    /// What the dry run of a proposed change finds with the rows of a commit. It fails if the change is stale.
    fn dry_run<'a>(
        &self,
        context: &'a Arc<Context>,
        admin: &'a Principal,
        proposal_id: i64,
        at: CommitId,
    ) -> BoxFuture<'a, Result<String>>;
}

/// What it takes to plan and run a statement that the engine has let in.
pub(crate) struct Context {
    store: Arc<Store>,
    /// By time zone.
    planners: Mutex<HashMap<String, Arc<Planner>>>,
    workers: OnceLock<Workers>,
    pub jobs: Arc<Jobs>,
    pub sources: Sources,
    pub access_log: AccessLog,
    pub computed: &'static dyn ComputedTables,
}

impl Context {
    pub(crate) fn new(store: Arc<Store>, agent_runtime: Handle, computed: &'static dyn ComputedTables) -> Result<Self> {
        let jobs = Arc::new(Jobs::new(agent_runtime));
        Ok(Self {
            access_log: AccessLog::new(store.clone())?,
            store,
            planners: Mutex::default(),
            workers: OnceLock::new(),
            jobs,
            sources: Sources::default(),
            computed,
        })
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub(crate) fn set_workers(&self, workers: Workers) {
        let _ = self.workers.set(workers);
        self.planners.lock().clear();
    }

    pub(crate) fn planner(&self, zone: &str) -> Result<Arc<Planner>> {
        let mut planners = self.planners.lock();
        if let Some(planner) = planners.get(zone) {
            return Ok(planner.clone());
        }
        if planners.len() >= PLANNERS_MAX {
            planners.clear();
        }
        let distribute = self.workers.get().map(|workers| Distribute::new(workers, &self.store, zone)).transpose()?;
        let planner = Arc::new(Planner::new(&self.store, zone, distribute.map(|rule| Arc::new(rule) as _))?);
        planners.insert(zone.to_owned(), planner.clone());
        Ok(planner)
    }

    pub(crate) async fn parse(&self, caller: &Caller, sql: &str) -> Result<Arc<Statement>> {
        let (mut statement, bytes) = self.read_text(caller, sql, Statement::parse).await?;
        if bytes > 0 {
            statement.memory = Some(Box::new(self.hold(&caller.principal, bytes).map_err(|_| out_of_memory())?));
        }
        Ok(Arc::new(statement))
    }

    /// Also gives the memory that the result takes, if the text is large. Its tokens are hundreds of times its size.
    pub(crate) async fn read_text<T: Send + 'static>(
        &self,
        caller: &Caller,
        sql: &str,
        read: fn(&str, &Allowance) -> Result<T>,
    ) -> Result<(T, usize)> {
        let allowance = self.store.limits().of(&caller.principal);
        if sql.len() <= QUICK_TO_PARSE_BYTES {
            return Ok((read(sql, allowance)?, 0));
        }
        let (sql, allowance, account) = (sql.to_owned(), allowance.clone(), Account::new(allowance.query_memory, None));
        let parse = async move {
            Ok((account.attempt(|| read(&sql, &allowance)).ok_or_else(out_of_memory)??, account.bytes()))
        };
        match caller.principal.is_agent() {
            true => AbortOnDropHandle::new(self.jobs.agent_runtime.spawn(parse)).await?,
            false => parse.await,
        }
    }

    /// Counts what the server holds for a principal between requests as memory of its queries.
    pub(crate) fn hold(&self, principal: &Principal, bytes: usize) -> Result<Held> {
        if bytes <= UNCOUNTED_BYTES_MAX {
            return Ok(Held { _reservation: None });
        }
        let reservation =
            MemoryConsumer::new("Values that wait for a request").register(&self.store.query_memory(principal));
        reservation.try_grow(bytes)?;
        Ok(Held { _reservation: Some(reservation) })
    }

    /// For a statement as its caller sent it. `parameters` is `None` while it is prepared.
    pub(crate) fn scope(&self, caller: &Caller, parameters: Option<Parameters>) -> Result<Scope> {
        Ok(Scope {
            planner: self.planner(caller.zone())?,
            schema: caller.schema().to_owned(),
            point: caller.point(&self.store),
            valid_time: caller.valid_time(),
            caller: caller.principal.clone(),
            reader: caller.principal.clone(),
            parameters,
            declared: Arc::default(),
            postgres: caller.postgres_settings().cloned(),
            last_read_id: caller.uncited().last_read_id,
            payload: None,
            stored: None,
            is_personal: false,
        })
    }

    /// Like `scope`, but at `point` and with no parameters.
    pub(crate) fn scope_at(&self, caller: &Caller, point: Point) -> Result<Scope> {
        Ok(Scope { point, ..self.scope(caller, Some(Parameters::bind(0, None)?))? })
    }

    /// For the query of a view or a state table.
    pub(crate) fn stored_scope(&self, query: &BoundQuery, reader: Arc<Principal>, point: Point) -> Result<Scope> {
        let caller = Caller::with(reader, &query.default_schema, &query.time_zone);
        Ok(Scope {
            stored: Some((query.bound_at, query.tables.clone())),
            is_personal: query.is_personal,
            ..self.scope_at(&caller, point)?
        })
    }

    /// Runs a plan as a part of some statement, within the limits of `principal`. `each` says whether to go on.
    pub(crate) async fn run(
        &self,
        principal: &Arc<Principal>,
        planner: &Planner,
        plan: &LogicalPlan,
        mut each: impl FnMut(RecordBatch) -> Result<bool>,
    ) -> Result<()> {
        let Unlisted(job) = &Unlisted::new(&self.store, principal);
        let work = async {
            let mut batches = planner.run(&planner.state.optimize(plan)?, job).await?;
            while let Some(batch) = batches.try_next().await?
                && each(batch)?
            {
                job.check()?;
            }
            Ok(())
        };
        job.guard(work).await
    }
}
