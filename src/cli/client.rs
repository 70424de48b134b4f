//! The Flight SQL client of the command line, and how it finds a server.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::json::ArrayWriter;
use arrow::util::display::array_value_to_string;
use arrow_flight::decode::DecodedPayload;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::sql::CommandGetTables;
use arrow_flight::sql::client::FlightSqlServiceClient;
use arrow_flight::{Action, FlightData, FlightInfo, HandshakeRequest, IpcMessage};
use asofdb_catalog::disk::{ADMIN_TOKEN_FILE, is_in_use};
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::store::open::Usage;
use bytes::Bytes;
use clap::Args;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use prost::Message;
use serde::de::DeserializeOwned;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use super::sign_on::{ProviderFlags, by_device_code};
use super::{DataFolder, Result};
use crate::flight::statements::{Ingested, Receipt};
use crate::flight::wire::Progress;
use crate::net::tls::{self, certificates};
use crate::process::Failure;
use crate::server::{Addresses, Server, ServerOptions};

/// For a command that cannot open the folder itself.
pub(super) const URL_HELP: &str =
    "The server, as grpc://HOST:PORT or grpc+tls://HOST:PORT. Without it, the one that runs on --data";

#[derive(Args, Clone)]
pub(super) struct Target {
    /// The server, as grpc://HOST:PORT or grpc+tls://HOST:PORT. Without it, the one that runs on --data, or else that folder itself
    #[arg(long, env = "ASOFDB_URL")]
    url: Option<String>,
    /// The token. Without --url, the default is the admin's, from --data
    #[arg(long, env = "ASOFDB_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Trust this PEM certificate for --url, in place of those that the system trusts
    #[arg(long, env = "ASOFDB_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    #[command(flatten)]
    provider: ProviderFlags,
    #[command(flatten)]
    folder: DataFolder,
}

impl Target {
    pub(super) fn has_database(&self) -> bool {
        self.url.is_some() || self.folder.has_database()
    }

    /// For a command that would keep others from the folder, or whose program needs the server.
    pub(super) async fn connect_to_running(self) -> Result<Client> {
        if self.url.is_none() && !is_in_use(&self.folder.data) {
            return Err(format!(
                "No server runs on {}. Start one with asofdb serve, or give --url.",
                self.folder.data.display()
            )
            .into());
        }
        Ok(self.connect().await?.0)
    }
    /// Also gives the command's own server, if it had to start one. The caller must stop that afterwards.
    pub(super) async fn connect(self) -> Result<(Client, Option<Server>)> {
        self.connect_to(Usage::Serve).await
    }

    /// `usage` is that of the command's own server.
    pub(super) async fn connect_to(self, usage: Usage) -> Result<(Client, Option<Server>)> {
        let data = &self.folder.data;
        if let Some(url) = self.url {
            // The folder's token is not for whatever server the flag names.
            let lacking =
                "--url needs --token, or ASOFDB_TOKEN. For single sign-on, give --oidc-issuer and --oidc-client-id.";
            let token = match (self.token, self.provider.provider()?) {
                (Some(token), _) => token,
                (None, provider) => by_device_code(&provider.ok_or(lacking)?).await?,
            };
            return Ok((Client::connect(&url, Trust::Authority(self.tls_ca), &token).await?, None));
        }
        if let Some(addresses) = is_in_use(data).then(|| Addresses::read(data)).flatten() {
            let token = self.token.map_or_else(|| admin_token(data), Ok)?;
            return Ok((Client::local(&addresses, &token).await?, None));
        }
        let server = Server::start(ServerOptions { usage, ..self.folder.private_server()? }).await?;
        let token = self.token.map_or_else(|| server.own_token(), Ok)?;
        Ok((Client::local(&server.addresses, &token).await?, Some(server)))
    }
}

/// Stops the command's own server, if it has one, whatever the outcome of its work.
pub(super) async fn finish(outcome: Result<()>, client: Client, server: Option<Server>) -> Result<()> {
    drop(client);
    let stopped = match server {
        Some(server) => server.stop().await,
        None => Ok(()),
    };
    outcome.and(stopped.map_err(Into::into))
}

fn admin_token(data: &Path) -> Result<String> {
    let path = data.join(ADMIN_TOKEN_FILE);
    let token = std::fs::read_to_string(&path)
        .map_err(|cause| format!("Cannot read {}: {cause}. Give --token.", path.display()))?;
    Ok(token.trim().to_owned())
}

/// Each batch of a subscription comes with the commit up to which its rows are complete.
pub(super) type Parts = BoxStream<'static, Result<(RecordBatch, Option<i64>)>>;

pub(super) enum Answer {
    Rows(SchemaRef, BoxStream<'static, Result<RecordBatch>>),
    Subscription(SchemaRef, Parts),
    Done(Receipt),
}

/// Which certificate a server may show.
pub(super) enum Trust {
    /// One that is signed by the certificate in this file, or else by one that the system trusts.
    Authority(Option<PathBuf>),
    /// The one with this fingerprint.
    Only(String),
}

pub(super) fn endpoint(url: &str, trust: &Trust) -> Result<Endpoint> {
    let wrong = || format!("'{url}' is not a server's address. Write grpc://HOST:PORT or grpc+tls://HOST:PORT.");
    let (is_tls, address) = match url.split_once("://").ok_or_else(wrong)? {
        ("grpc" | "grpc+tcp" | "http", address) => (false, address),
        ("grpc+tls" | "https", address) => (true, address),
        _ => return Err(wrong().into()),
    };
    let endpoint =
        Endpoint::from_shared(format!("{}://{address}", if is_tls { "https" } else { "http" })).map_err(|_| wrong())?;
    Ok(match trust {
        Trust::Authority(Some(_)) if !is_tls => {
            return Err("--tls-ca needs a --url that begins with grpc+tls://.".into());
        }
        _ if !is_tls => endpoint,
        Trust::Only(fingerprint) => endpoint
            .tls_config_with_verifier(ClientTlsConfig::new(), Arc::new(tls::Trust::Fingerprint(fingerprint.clone())))?,
        Trust::Authority(None) => endpoint.tls_config(ClientTlsConfig::new().with_native_roots())?,
        Trust::Authority(Some(path)) => {
            certificates("--tls-ca", path)?;
            endpoint.tls_config(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(std::fs::read(path)?)))?
        }
    })
}

async fn open_channel(url: &str, trust: &Trust) -> Result<Channel> {
    endpoint(url, trust)?.connect().await.map_err(|error| {
        let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let cause = causes.last().unwrap_or(&error).to_string();
        let hint = if cause.contains("corrupt message") { " If it does not use TLS, write grpc://." } else { "" };
        format!("Cannot reach {url}: {cause}.{hint}").into()
    })
}

#[derive(Clone)]
pub(super) struct Client {
    flight: FlightSqlServiceClient<Channel>,
    pub url: String,
}

/// The server's own words, without the wrapping.
fn failure(error: FlightError) -> Failure {
    match error {
        FlightError::Tonic(status) if std::error::Error::source(&*status).is_some() => format!(
            "The connection to the server was lost: {}. A write that was under way may or may not have been committed.",
            status.message()
        )
        .into(),
        FlightError::Tonic(status) => status.message().into(),
        other => other.into(),
    }
}

impl Client {
    /// The admin's client of this process's own server.
    pub(super) async fn of(server: &Server) -> Result<Self> {
        Self::local(&server.addresses, &server.own_token()?).await
    }

    pub(super) async fn local(addresses: &Addresses, token: &str) -> Result<Self> {
        Self::connect(&addresses.url, addresses.fingerprint.clone().map_or(Trust::Authority(None), Trust::Only), token)
            .await
    }

    async fn connect(url: &str, trust: Trust, token: &str) -> Result<Self> {
        let channel = match (open_channel(url, &trust).await, trust) {
            // rustls refuses a self-signed certificate that is also an authority, which is what OpenSSL makes.
            (Err(error), Trust::Authority(Some(path))) if error.to_string().contains("CaUsedAsEndEntity") => {
                open_channel(url, &Trust::Only(certificates("--tls-ca", &path)?.1)).await?
            }
            (outcome, _) => outcome?,
        };
        let mut flight = FlightServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        // With a handshake, a restart of the server is an error instead of a silent loss of settings.
        let mut request = Request::new(stream::iter([HandshakeRequest::default()]));
        let bearer =
            format!("Bearer {token}").parse().map_err(|_| "A token has only ASCII letters, digits and signs.")?;
        request.metadata_mut().insert("authorization", bearer);
        let refused = |status: Status| match std::error::Error::source(&status) {
            Some(_) => format!("{url} does not answer as Flight SQL. If it uses TLS, write grpc+tls://."),
            None => status.message().to_owned(),
        };
        let reply = flight.handshake(request).await.map_err(refused)?.into_inner().message().await.map_err(refused)?;
        let mut client = FlightSqlServiceClient::new_from_inner(flight);
        client.set_token(String::from_utf8(reply.ok_or("The server gave no answer.")?.payload.into())?);
        Ok(Self { flight: client, url: url.to_owned() })
    }

    pub(super) async fn run(&mut self, sql: &str) -> Result<Answer> {
        let info = self.flight.execute(sql.to_owned(), None).await.map_err(failure)?;
        if let Ok(receipt) = serde_json::from_slice(&info.app_metadata) {
            return Ok(Answer::Done(receipt));
        }
        let schema = info.clone().try_decode_schema()?.into();
        let mut parts = self.fetch(info).await?;
        let first = parts.try_next().await?;
        let is_subscription = matches!(first, Some((_, Some(_))));
        let parts = stream::iter(first.map(Ok)).chain(parts);
        Ok(match is_subscription {
            true => Answer::Subscription(schema, parts.boxed()),
            false => Answer::Rows(schema, parts.map_ok(|(rows, _)| rows).boxed()),
        })
    }

    pub(super) async fn batches(&mut self, sql: &str) -> Result<Vec<RecordBatch>> {
        match self.run(sql).await? {
            Answer::Rows(_, batches) => batches.try_collect().await,
            Answer::Subscription(..) | Answer::Done(_) => Ok(Vec::new()),
        }
    }

    /// Takes each field from the column of the same name.
    pub(super) async fn rows<T: DeserializeOwned>(&mut self, sql: &str) -> Result<Vec<T>> {
        let mut writer = ArrayWriter::new(Vec::new());
        self.batches(sql).await?.iter().try_for_each(|batch| writer.write(batch))?;
        writer.finish()?;
        Ok(serde_json::from_slice(&writer.into_inner())?)
    }

    pub(super) async fn action(&mut self, name: &str, body: Vec<u8>) -> Result<Bytes> {
        Ok(self.action_results(name, body).await?.try_next().await?.ok_or("The server gave no answer.")?)
    }

    pub(super) async fn action_results(
        &mut self,
        name: &str,
        body: Vec<u8>,
    ) -> Result<BoxStream<'static, Result<Bytes>>> {
        let results = self.flight.do_action(Action::new(name, body)).await.map_err(failure)?;
        Ok(results.map_ok(|result| result.body).map_err(|status| failure(status.into())).boxed())
    }

    pub(super) async fn first_value(&mut self, sql: &str) -> Result<String> {
        let batch = self.batches(sql).await?.into_iter().next();
        Ok(array_value_to_string(batch.ok_or("The server gave no row.")?.column(0), 0)?)
    }

    async fn fetch(&mut self, info: FlightInfo) -> Result<Parts> {
        let ticket =
            info.endpoint.into_iter().find_map(|endpoint| endpoint.ticket).ok_or("The server gave no ticket.")?;
        let messages = self.flight.do_get(ticket).await.map_err(failure)?.into_inner().map_err(failure);
        let parts = messages.try_filter_map(async |message| {
            let progress = serde_json::from_slice::<Progress>(&message.inner.app_metadata).ok();
            let DecodedPayload::RecordBatch(rows) = message.payload else { return Ok(None) };
            Ok(Some((rows, progress.and_then(|progress| progress.through_commit))))
        });
        Ok(parts.boxed())
    }

    /// A table's columns, if it exists.
    pub(super) async fn columns(&mut self, name: &TableName) -> Result<Option<Schema>> {
        let literally = |text: &str| Some(text.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_"));
        let request = CommandGetTables {
            db_schema_filter_pattern: literally(&name.schema),
            table_name_filter_pattern: literally(&name.table),
            include_schema: true,
            ..CommandGetTables::default()
        };
        let info = self.flight.get_tables(request).await.map_err(failure)?;
        let tables: Vec<RecordBatch> = self.fetch(info).await?.map_ok(|(rows, _)| rows).try_collect().await?;
        let schema = tables
            .iter()
            .find_map(|batch| batch.column_by_name("table_schema")?.as_binary_opt::<i32>()?.iter().next()?);
        Ok(schema.map(|bytes| Schema::try_from(IpcMessage(bytes.to_vec().into()))).transpose()?)
    }

    /// Sends an upload whose first message holds the command of an ingest.
    pub(super) async fn put(&mut self, messages: impl Stream<Item = FlightData> + Send + 'static) -> Result<Ingested> {
        let mut replies = self.flight.do_put(messages).await.map_err(failure)?;
        let reply =
            replies.message().await.map_err(|status| failure(status.into()))?.ok_or("The server gave no answer.")?;
        Ok(Ingested::decode(reply.app_metadata)?)
    }
}
