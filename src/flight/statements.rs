//! Statements, prepared statements, tickets and ingest.
//!
//! A write takes effect in `GetFlightInfo` or `DoPut`, exactly once, because clients often never
//! fetch its ticket. A query is pinned in `GetFlightInfo` and runs in `DoGet`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::{Schema, SchemaRef};
use arrow_flight::sql::{
    ActionCreatePreparedStatementResult, Command, CommandStatementIngest, DoPutPreparedStatementResult,
    DoPutUpdateResult, ProstMessageExt, TableExistsOption, TableNotExistOption,
};
use arrow_flight::{FlightData, FlightEndpoint, FlightInfo, Ticket};
use asofdb_catalog::model::batch::batch_bytes;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::check_catalog;
use asofdb_sql::context::Held;
use asofdb_sql::engine::Outcome;
use asofdb_sql::engine::results::Query;
use asofdb_sql::parse::Statement;
use asofdb_sql::session::Caller;
use asofdb_sql::write::Written;
use asofdb_sql::write::ingest::{IfExists, Ingest, Origin};
use asofdb_sql::write::snapshot::Tally;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use prost::Message;
use serde::{Deserialize, Serialize};
use tonic::Streaming;

use super::transactions::check_is_open;
use super::{Service, command, unsupported, wire};

/// The ticket of a statement that gives no rows. The server keeps nothing for it.
const NO_ROWS: &[u8] = b"no rows";

pub(super) struct Prepared {
    statement: Arc<Statement>,
    bound: Mutex<Option<(RecordBatch, Held)>>,
}

/// A result that has not been fetched, and the schema that was announced for it.
pub(super) struct Pending {
    query: Query,
    schema: SchemaRef,
    /// As the statement left it, which may have rotated its own token.
    principal: Arc<Principal>,
}

/// The `app_metadata` of a write's `FlightInfo`, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub commit: Option<i64>,
    pub rows: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duplicates: Option<i64>,
}

/// The option of a bulk ingest that has its `Origin`, as JSON.
pub(crate) const ORIGIN_OPTION: &str = "asofdb.load";

/// Flight SQL's `DoPutUpdateResult`, with more fields, which other clients pass over.
#[derive(Message)]
pub(crate) struct Ingested {
    #[prost(int64, tag = "1")]
    pub record_count: i64,
    #[prost(int64, optional, tag = "1000")]
    pub commit: Option<i64>,
    /// These three are of a snapshot.
    #[prost(uint64, tag = "1001")]
    pub added: u64,
    #[prost(uint64, tag = "1002")]
    pub changed: u64,
    #[prost(uint64, tag = "1003")]
    pub removed: u64,
}

fn check_update(caller: &Caller, statement: &Statement) -> Result<()> {
    match statement.rotates_token() && caller.principal.is_admin() {
        true => Err(Error::invalid("An update gives no rows, so the new token would be lost. Send this as a query.")),
        false => Ok(()),
    }
}

pub(super) fn new_handle() -> Bytes {
    uuid::Uuid::new_v4().simple().to_string().into()
}

fn info(schema: &Schema, ticket: Bytes) -> Result<FlightInfo> {
    Ok(FlightInfo::new().try_with_schema(schema)?.with_endpoint(FlightEndpoint::new().with_ticket(Ticket::new(ticket))))
}

impl Service {
    fn allowance(&self, caller: &Caller) -> &Allowance {
        self.engine.store().limits().of(&caller.principal)
    }
    fn prepared(&self, caller: &Caller, handle: Bytes) -> Result<Arc<Prepared>> {
        let prepared = self.prepared.get(&(caller.principal.identity.clone(), handle));
        prepared.ok_or_else(|| Error::not_found("The prepared statement was closed or has expired. Prepare it again."))
    }

    pub(super) async fn prepare_or_close(&self, caller: &Caller, command: Command) -> Result<Option<Vec<u8>>> {
        match command {
            Command::ActionCreatePreparedStatementRequest(request) => {
                check_is_open(caller, request.transaction_id.as_ref())?;
                let statement = self.engine.parse(caller, &request.query).await?;
                let description = self.engine.describe(caller, &statement, &[]).await?;
                let result = ActionCreatePreparedStatementResult {
                    prepared_statement_handle: new_handle(),
                    dataset_schema: wire::schema_bytes(&wire::result_schema(&description.columns))?,
                    parameter_schema: wire::schema_bytes(&wire::parameter_schema(&description.parameters))?,
                };
                let key = (caller.principal.identity.clone(), result.prepared_statement_handle.clone());
                self.prepared.insert(
                    key,
                    &caller.principal.identity,
                    self.allowance(caller).handles,
                    Arc::new(Prepared { statement, bound: Mutex::new(None) }),
                );
                Ok(Some(result.as_any().encode_to_vec()))
            }
            Command::ActionClosePreparedStatementRequest(request) => {
                self.prepared.remove(&(caller.principal.identity.clone(), request.prepared_statement_handle));
                Ok(None)
            }
            other => Err(unsupported(other.type_url())),
        }
    }

    async fn run_prepared(&self, caller: &Caller, prepared: &Prepared) -> Result<Outcome> {
        let bound = prepared.bound.lock().as_ref().map(|(values, _)| values.clone());
        self.engine.execute(caller, &prepared.statement, bound.as_ref()).await
    }

    pub(super) async fn flight_info(&self, caller: &Caller, command: Command) -> Result<FlightInfo> {
        let outcome = match command {
            Command::CommandStatementQuery(request) => {
                check_is_open(caller, request.transaction_id.as_ref())?;
                self.engine.execute(caller, &self.engine.parse(caller, &request.query).await?, None).await?
            }
            Command::CommandPreparedStatementQuery(request) => {
                self.run_prepared(caller, &*self.prepared(caller, request.prepared_statement_handle)?).await?
            }
            other => {
                let listing = self.metadata(caller, other).await?;
                return self.issue_ticket(caller, listing.schema(), listing.into());
            }
        };
        match outcome {
            Outcome::Rows(query) => {
                let schema = wire::result_schema(&query.schema());
                let Some(read_id) = query.read_id() else { return self.issue_ticket(caller, schema, query) };
                let schema =
                    Arc::unwrap_or_clone(schema).with_metadata([("read_id".to_owned(), read_id.to_string())].into());
                let progress = serde_json::to_vec(&wire::Progress { through_commit: None, read_id: Some(read_id) })?;
                Ok(self.issue_ticket(caller, Arc::new(schema), query)?.with_app_metadata(progress))
            }
            Outcome::Done(Written { commit, rows, repeats }) => {
                let receipt = serde_json::to_vec(&Receipt {
                    commit: commit.map(|commit| commit.0),
                    rows,
                    duplicates: (repeats > 0).then_some(repeats),
                })?;
                Ok(info(&Schema::empty(), NO_ROWS.into())?.with_total_records(rows).with_app_metadata(receipt))
            }
        }
    }

    fn issue_ticket(&self, caller: &Caller, schema: SchemaRef, query: Query) -> Result<FlightInfo> {
        let definitions = self.engine.store().head().definitions;
        let principal = definitions.access().current(&caller.principal.identity).unwrap_or(&caller.principal).clone();
        let pending = Pending { query, schema, principal };
        let ticket = new_handle();
        let info = info(&pending.schema, ticket.clone())?;
        self.tickets.insert(
            (caller.principal.identity.clone(), ticket),
            &caller.principal.identity,
            self.allowance(caller).handles,
            pending,
        );
        Ok(info)
    }

    pub(super) async fn schema(&self, caller: &Caller, command: Command) -> Result<SchemaRef> {
        let description = match command {
            Command::CommandStatementQuery(request) => {
                self.engine.describe(caller, &self.engine.parse(caller, &request.query).await?, &[]).await?
            }
            Command::CommandPreparedStatementQuery(request) => {
                self.engine
                    .describe(caller, &self.prepared(caller, request.prepared_statement_handle)?.statement, &[])
                    .await?
            }
            other => return Ok(self.metadata(caller, other).await?.schema()),
        };
        Ok(wire::result_schema(&description.columns))
    }

    pub(super) fn fetch(&self, principal: &Principal, ticket: Bytes) -> Result<BoxStream<'static, Result<FlightData>>> {
        if ticket == NO_ROWS {
            return Ok(wire::encode(Arc::new(Schema::empty()), stream::empty().boxed()));
        }
        let Some(Pending { query, schema, principal }) = self.tickets.remove(&(principal.identity.clone(), ticket))
        else {
            return Err(Error::not_found("The ticket was used or has expired. Run the query again."));
        };
        self.engine.store().logins().check_unrestricted(&principal)?;
        if !query.is_subscription() {
            return Ok(wire::encode(schema, query.run()?));
        }
        // A subscription is stopped with an error when the server stops, so that the client does not take it for complete.
        let stop = self.stop.clone();
        let parts = query.run()?.take_until(stop.clone().cancelled_owned());
        let end = stream::once(async move { stop.is_cancelled().then(|| Err(Error::stopping())) });
        Ok(wire::encode(schema, parts.chain(end.filter_map(std::future::ready)).boxed()))
    }

    /// Gives the `app_metadata` of the reply.
    pub(super) async fn put(&self, caller: &Caller, messages: Streaming<FlightData>) -> Result<Vec<u8>> {
        let upload = wire::Upload::open(messages).await?;
        let outcome = match command(upload.command.clone())? {
            Command::CommandStatementUpdate(request) => {
                check_is_open(caller, request.transaction_id.as_ref())?;
                let statement = self.engine.parse(caller, &request.query).await?;
                check_update(caller, &statement)?;
                self.engine.execute(caller, &statement, None).await?
            }
            Command::CommandStatementIngest(request) => {
                return Ok(self.ingest(caller, request, upload).await?.encode_to_vec());
            }
            Command::CommandPreparedStatementQuery(request) => {
                let prepared = self.prepared(caller, request.prepared_statement_handle.clone())?;
                let values = self.parameters(caller, upload).await?;
                let held = self.engine.hold(&caller.principal, values.as_ref().map_or(0, batch_bytes))?;
                *prepared.bound.lock() = values.map(|values| (values, held));
                let prepared_statement_handle = Some(request.prepared_statement_handle);
                return Ok(DoPutPreparedStatementResult { prepared_statement_handle }.encode_to_vec());
            }
            Command::CommandPreparedStatementUpdate(request) => {
                let prepared = self.prepared(caller, request.prepared_statement_handle)?;
                check_update(caller, &prepared.statement)?;
                match self.parameters(caller, upload).await? {
                    Some(values) => self.engine.execute(caller, &prepared.statement, Some(&values)).await?,
                    None => self.run_prepared(caller, &prepared).await?,
                }
            }
            other => return Err(unsupported(other.type_url())),
        };
        let record_count = match outcome {
            Outcome::Done(written) => written.rows,
            Outcome::Rows(query) if query.is_subscription() => {
                return Err(Error::invalid("SUBSCRIBE gives rows. Send it as a query, not as an update."));
            }
            // Run to the end, so that an error in it is not taken for success.
            Outcome::Rows(query) => {
                query.run()?.try_fold(0, async |count, part| Ok(count + part.rows.num_rows() as i64)).await?
            }
        };
        Ok(DoPutUpdateResult { record_count }.encode_to_vec())
    }

    async fn parameters(&self, caller: &Caller, upload: wire::Upload) -> Result<Option<RecordBatch>> {
        let Some((schema, mut batches)) = upload.batches().await? else {
            return Ok(None);
        };
        let (bytes_max, mut bytes, mut all) = (self.allowance(caller).parameter_bytes, 0, Vec::new());
        while let Some(batch) = batches.try_next().await? {
            bytes += batch_bytes(&batch);
            if bytes > bytes_max {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    format!("Parameters may have {bytes_max} bytes. Send more by bulk ingest."),
                ));
            }
            all.push(batch);
        }
        Ok(Some(concat_batches(&schema, &all)?))
    }

    async fn ingest(&self, caller: &Caller, request: CommandStatementIngest, upload: wire::Upload) -> Result<Ingested> {
        check_is_open(caller, request.transaction_id.as_ref())?;
        if request.temporary {
            return Err(unsupported("temporary tables"));
        }
        if let Some(catalog) = request.catalog.filter(|catalog| !catalog.is_empty()) {
            check_catalog(&catalog)?;
        }
        let (columns, batches) = upload.batches().await?.ok_or_else(|| Error::invalid("The ingest has no schema."))?;
        let options = request.table_definition_options.unwrap_or_default();
        let origin = request.options.get(ORIGIN_OPTION).map(|json| serde_json::from_str::<Origin>(json)).transpose();
        let origin =
            origin.map_err(|cause| Error::invalid(format!("The option {ORIGIN_OPTION} is wrong: {cause}.")))?;
        let origin = origin.unwrap_or_default();
        let tally = origin.snapshot.as_ref().map(|own| own.tally.clone()).unwrap_or_default();
        let ingest = Ingest {
            schema: request.schema.filter(|schema| !schema.is_empty()),
            table: request.table,
            create_if_missing: options.if_not_exist() == TableNotExistOption::Create,
            if_exists: match options.if_exists() {
                TableExistsOption::Unspecified | TableExistsOption::Append => IfExists::Append,
                TableExistsOption::Fail => IfExists::Fail,
                TableExistsOption::Replace => IfExists::Replace,
            },
            columns,
            batches,
            origin,
        };
        let written = self.engine.ingest(caller, ingest).await?;
        let Tally { added, changed, removed } = *tally.lock();
        Ok(Ingested { record_count: written.rows, commit: written.commit.map(|own| own.0), added, changed, removed })
    }
}
