//! Flight SQL. Each call is authenticated here, and then goes to the engine.

pub(crate) mod connection;
mod connection_id;
mod metadata;
mod session_options;
mod sql_info;
pub(crate) mod statements;
mod transactions;
pub(crate) mod wire;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::sql::{Any, Command};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo, HandshakeRequest, HandshakeResponse,
    PollInfo, PutResult, SchemaResult, Ticket,
};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::rights::Identity;
use asofdb_catalog::model::token::TokenHash;
use asofdb_sql::engine::Engine;
use asofdb_sql::session::Session;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Extensions, Request, Response, Status, Streaming};

use crate::net::handles::Handles;
use crate::net::listen::Port;
use crate::net::oidc::Oidc;
use crate::net::sockets::SocketCounts;
use crate::tools::{TOOL_ACTION, call_encoded};
use connection::{Handshake, login_of, sockets};
use statements::{Pending, Prepared};
use tower::ServiceExt;

/// A status travels in a header, and clients drop a response whose headers pass 8 KiB.
const MESSAGE_BYTES_MAX: usize = 2000;
const WINDOW_BYTES: u32 = 8 << 20;
const FRAME_BYTES: u32 = 1 << 20;
pub(crate) const BACKUP_ACTION: &str = "Backup";
const ACTIONS: [&str; 9] = [
    "BeginTransaction",
    "EndTransaction",
    "CreatePreparedStatement",
    "ClosePreparedStatement",
    "SetSessionOptions",
    "GetSessionOptions",
    "CloseSession",
    TOOL_ACTION,
    BACKUP_ACTION,
];

const SWEEP_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Service {
    engine: Arc<Engine>,
    oidc: Option<Arc<Oidc>>,
    handshakes: Handles<TokenHash, Handshake>,
    sessions: Handles<(Identity, uuid::Uuid), Arc<Session>>,
    prepared: Handles<(Identity, Bytes), Arc<Prepared>>,
    tickets: Handles<(Identity, Bytes), Pending>,
    pub sockets: Arc<SocketCounts>,
    stop: CancellationToken,
}

impl Service {
    pub(crate) fn new(engine: Arc<Engine>, oidc: Option<Arc<Oidc>>, stop: CancellationToken) -> Self {
        let limits = engine.store().limits().clone();
        Self {
            engine,
            oidc,
            stop,
            handshakes: Handles::new(limits.handle_idle),
            sessions: Handles::new(limits.handle_idle),
            prepared: Handles::new(limits.handle_idle),
            tickets: Handles::new(limits.ticket_age),
            sockets: Arc::new(SocketCounts::new(&limits)),
        }
    }

    pub(crate) fn open_counts(&self) -> [(&'static str, usize); 4] {
        let sockets = self.engine.store().limits().server_connections - self.sockets.places.available_permits();
        [
            ("connection", sockets),
            ("handshake", self.handshakes.len()),
            ("prepared_statement", self.prepared.len()),
            ("ticket", self.tickets.len()),
        ]
    }

    async fn sweep(&self) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            self.handshakes.sweep();
            self.sessions.sweep();
            self.prepared.sweep();
            self.tickets.sweep();
        }
    }
}

pub(crate) async fn serve(service: Arc<Service>, port: Port) {
    let (message_bytes_max, gate) = (service.engine.store().limits().message_bytes, service.clone());
    // Every call passes here, before any of its messages is read.
    let authenticate = move |mut request: Request<()>| {
        let refused = request.extensions_mut().remove::<Error>();
        let login = refused.map_or_else(|| gate.log_in(request.metadata(), request.extensions()), Err);
        let login =
            login.inspect_err(|error| gate.engine.note_login(connection::WAY, None, Err(error))).map_err(status)?;
        request.extensions_mut().insert(login);
        Ok(request)
    };
    let calls = FlightServiceServer::from_arc(service.clone()).max_decoding_message_size(message_bytes_max);
    let (calls, own) = (InterceptedService::new(calls, authenticate), service.clone());
    // An interceptor cannot wait for the identity provider.
    let admit = tower::service_fn(move |mut request: axum::http::Request<tonic::body::Body>| {
        let (calls, service) = (calls.clone(), own.clone());
        async move {
            if let Err(error) = service.admit(request.headers()).await {
                request.extensions_mut().insert(error);
            }
            calls.oneshot(request).await
        }
    });
    let served = tonic::transport::Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES * 2)
        .max_frame_size(FRAME_BYTES)
        .serve_with_incoming_shutdown(admit, sockets(port), service.stop.cancelled());
    tokio::select! {
        outcome = served => outcome.unwrap_or_else(|error| tracing::error!("Flight SQL stopped: {error}")),
        () = service.sweep() => {}
    }
}

/// The one place where errors get their gRPC codes.
fn status(error: Error) -> Status {
    let code = match error.kind() {
        ErrorKind::Invalid => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::Precondition | ErrorKind::Stalled => Code::FailedPrecondition,
        ErrorKind::Conflict => Code::Aborted,
        ErrorKind::Unsupported => Code::Unimplemented,
        ErrorKind::Exhausted => Code::ResourceExhausted,
        ErrorKind::Unauthenticated => Code::Unauthenticated,
        ErrorKind::Denied => Code::PermissionDenied,
        ErrorKind::Cancelled => Code::Cancelled,
        ErrorKind::TimedOut => Code::DeadlineExceeded,
        ErrorKind::Unavailable => Code::Unavailable,
        ErrorKind::OutcomeUnknown => Code::Unknown,
        ErrorKind::Internal => Code::Internal,
    };
    let mut message = error.to_string();
    if message.len() > MESSAGE_BYTES_MAX {
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES_MAX));
        message.push('…');
    }
    Status::new(code, message)
}

fn panicked<T>(_: Box<dyn std::any::Any + Send>) -> Result<T> {
    Err(Error::panicked())
}

/// A panic in a dependency fails its own call, with a status, and no other.
async fn answer<T>(work: impl Future<Output = Result<T>>) -> Result<Response<T>, Status> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(panicked).map(Response::new).map_err(status)
}

/// Like `answer`, with headers that tell the client its connection.
async fn answer_on<T>(
    extensions: &Extensions,
    is_read: fn(&T) -> bool,
    work: impl Future<Output = Result<T>>,
) -> Result<Response<T>, Status> {
    let (mut response, login) = (answer(work).await?, login_of(extensions).map_err(status)?);
    let is_read = login.principal.is_agent() && is_read(response.get_ref());
    login.name_connection(response.metadata_mut(), is_read);
    Ok(response)
}

type Replies<T> = BoxStream<'static, Result<T, Status>>;

fn replies<T: Send + 'static>(items: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Replies<T> {
    stream::iter(items.into_iter().map(Ok)).boxed()
}

fn decode<T: Message + Default>(bytes: Bytes) -> Result<T> {
    T::decode(bytes).map_err(|cause| Error::invalid(format!("The request is not Flight SQL: {cause}")))
}

fn command(message: Bytes) -> Result<Command> {
    Ok(Command::try_from(decode::<Any>(message)?)?)
}

fn unsupported(what: &str) -> Error {
    Error::unsupported(format!("asofdb does not support {}.", what.rsplit('.').next().unwrap_or(what)))
}

#[tonic::async_trait]
impl FlightService for Service {
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListFlightsStream = Replies<FlightInfo>;
    type DoGetStream = Replies<FlightData>;
    type DoPutStream = Replies<PutResult>;
    type DoExchangeStream = Replies<FlightData>;
    type DoActionStream = Replies<arrow_flight::Result>;
    type ListActionsStream = Replies<ActionType>;

    async fn handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Result<Response<Self::HandshakeStream>, Status> {
        let mut headers = MetadataMap::new();
        let token = login_of(request.extensions()).and_then(|login| self.open_session(&login.principal, &mut headers));
        let reply = HandshakeResponse { protocol_version: 0, payload: token.map_err(status)?.into() };
        Ok(Response::from_parts(headers, replies([reply]), Extensions::new()))
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Result<Response<FlightInfo>, Status> {
        let (headers, extensions, descriptor) = request.into_parts();
        answer_on(&extensions, |info: &FlightInfo| !info.app_metadata.is_empty(), async {
            let caller = self.caller(&headers, &extensions).await?;
            Ok(self.flight_info(&caller, command(descriptor.cmd.clone())?).await?.with_descriptor(descriptor))
        })
        .await
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Result<Response<SchemaResult>, Status> {
        let (headers, extensions, descriptor) = request.into_parts();
        answer_on(&extensions, |_| false, async {
            let schema = self.schema(&self.caller(&headers, &extensions).await?, command(descriptor.cmd)?).await?;
            Ok(SchemaResult { schema: wire::schema_bytes(&schema)? })
        })
        .await
    }

    async fn do_get(&self, request: Request<Ticket>) -> Result<Response<Self::DoGetStream>, Status> {
        let (_, extensions, ticket) = request.into_parts();
        answer(async {
            let messages = self.fetch(&login_of(&extensions)?.principal, ticket.ticket)?;
            let messages = AssertUnwindSafe(messages).catch_unwind().map(|message| message.unwrap_or_else(panicked));
            Ok(messages.map_err(status).boxed())
        })
        .await
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Result<Response<Self::DoPutStream>, Status> {
        let (headers, extensions, messages) = request.into_parts();
        answer_on(&extensions, |_| false, async {
            let app_metadata = self.put(&self.caller(&headers, &extensions).await?, messages).await?;
            Ok(replies([PutResult { app_metadata: app_metadata.into() }]))
        })
        .await
    }

    async fn do_action(&self, request: Request<Action>) -> Result<Response<Self::DoActionStream>, Status> {
        let (headers, extensions, Action { r#type: name, body }) = request.into_parts();
        answer_on(&extensions, |_| false, async {
            let mut caller = self.caller(&headers, &extensions).await?;
            let result = match name.as_str() {
                "CreatePreparedStatement" | "ClosePreparedStatement" => {
                    self.prepare_or_close(&caller, command(body)?).await?
                }
                "SetSessionOptions" => {
                    Some(session_options::set(&mut caller, self.engine.store(), decode(body)?).await?)
                }
                "GetSessionOptions" => Some(session_options::get(&caller)),
                TOOL_ACTION => Some(call_encoded(&self.engine, &caller, &body).await?),
                BACKUP_ACTION => {
                    let wrong = |cause| Error::invalid(format!("This is no request for a backup: {cause}"));
                    let messages = self.engine.backup(&caller, serde_json::from_slice(&body).map_err(wrong)?)?;
                    return Ok(messages.map_ok(arrow_flight::Result::new).map_err(status).boxed());
                }
                "CloseSession" => {
                    self.close_session(&extensions, &mut caller).await?;
                    Some(session_options::closed())
                }
                "BeginTransaction" | "EndTransaction" => self.begin_or_end(&caller, command(body)?).await?,
                other => return Err(unsupported(other)),
            };
            Ok(replies(result.map(arrow_flight::Result::new)))
        })
        .await
    }

    async fn list_actions(&self, _: Request<Empty>) -> Result<Response<Self::ListActionsStream>, Status> {
        Ok(Response::new(replies(
            ACTIONS.map(|name| ActionType { r#type: name.to_owned(), description: String::new() }),
        )))
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Result<Response<Self::ListFlightsStream>, Status> {
        Err(status(unsupported("ListFlights")))
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Result<Response<PollInfo>, Status> {
        Err(status(unsupported("PollFlightInfo")))
    }

    async fn do_exchange(&self, _: Request<Streaming<FlightData>>) -> Result<Response<Self::DoExchangeStream>, Status> {
        Err(status(unsupported("DoExchange")))
    }
}
