//! `/iceberg`: the registers and the state that is exposed to Iceberg, as a read-only Iceberg REST catalog. A schema is a namespace.

use std::sync::Arc;

use asofdb_catalog::definitions::{Commented, Definitions};
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, ErrorKind};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::rights::{Principal, Privilege};
use asofdb_catalog::model::table::{Table, TableName};
use axum::Router;
use axum::extract::FromRequestParts;
use axum::http::header::{CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::net::app::{App, refusal};

/// A client asks for nothing but these.
const ENDPOINTS: [&str; 7] = [
    "GET /v1/{prefix}/namespaces",
    "GET /v1/{prefix}/namespaces/{namespace}",
    "HEAD /v1/{prefix}/namespaces/{namespace}",
    "GET /v1/{prefix}/namespaces/{namespace}/tables",
    "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "HEAD /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "POST /v1/{prefix}/namespaces/{namespace}/tables/{table}/metrics",
];

/// An error, with the name that the protocol gives its kind.
struct Fault(&'static str, Error);

type Reply = Result<Response, Fault>;

fn as_json(value: Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let Self(kind, error) = self;
        let code = refusal(&error, ()).status().as_u16();
        refusal(&error, as_json(json!({"error": {"message": error.to_string(), "type": kind, "code": code}})))
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Unauthenticated => "NotAuthorizedException",
            ErrorKind::Denied => "ForbiddenException",
            ErrorKind::Invalid => "BadRequestException",
            ErrorKind::NotFound => "NotFoundException",
            ErrorKind::Unavailable => "ServiceUnavailableException",
            ErrorKind::Stalled => "TableStalledException",
            _ => "InternalServerError",
        };
        Self(kind, error)
    }
}

#[derive(Deserialize)]
struct Parameters {
    parent: Option<String>,
    snapshots: Option<String>,
}

struct Visitor {
    app: App,
    principal: Arc<Principal>,
    definitions: Arc<Definitions>,
    parameters: Parameters,
}

impl FromRequestParts<App> for Visitor {
    type Rejection = Fault;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, Fault> {
        let principal = app.principal(&parts.headers)?;
        if principal.is_agent() {
            let message = format!(
                "{} is an agent, and what it read from the files could not be recorded. Use Flight SQL or MCP.",
                principal.name()
            );
            let error = Error::denied(message);
            app.engine.note_refusal(&principal, "rest_catalog", &error);
            return Err(error.into());
        }
        let parameters = serde_urlencoded::from_str(parts.uri.query().unwrap_or_default());
        let parameters = parameters.map_err(|cause| Error::invalid(format!("The query string is wrong: {cause}.")))?;
        Ok(Self { definitions: app.engine.store().head().definitions, app: app.clone(), principal, parameters })
    }
}

/// The ways to read the names in the path: a schema, and perhaps a table. Iceberg's Java client has written a space as `+`,
/// and others leave a `+` as it is.
struct Names([TableName; 2]);

impl FromRequestParts<App> for Names {
    type Rejection = Fault;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self, Fault> {
        let reading = |plus: &str| {
            let mut names = parts.uri.path().split('/').skip_while(|part| *part != "namespaces").skip(1).step_by(2);
            let mut next = || {
                let name = percent_decode_str(&names.next().unwrap_or_default().replace('+', plus))
                    .decode_utf8()
                    .map(String::from);
                name.map_err(|_| Error::invalid("A name in the path is not UTF-8."))
            };
            Ok::<_, Error>(TableName { schema: next()?, table: next()? })
        };
        Ok(Self([reading("+")?, reading(" ")?]))
    }
}

pub(super) fn routes() -> Router<App> {
    let config = async |_: Visitor| as_json(json!({"defaults": {}, "overrides": {}, "endpoints": ENDPOINTS}));
    let done = |_| StatusCode::NO_CONTENT;
    let namespace_exists =
        async move |visitor: Visitor, names: Names| visitor.namespace(names.schemas()).map(drop).map(done);
    let table_exists = async move |visitor: Visitor, names: Names| visitor.table(&names).map(drop).map(done);
    Router::new()
        .route("/v1/config", get(config))
        .route("/v1/namespaces", get(namespaces))
        .route("/v1/namespaces/{namespace}", get(namespace).head(namespace_exists))
        .route("/v1/namespaces/{namespace}/tables", get(tables))
        .route("/v1/namespaces/{namespace}/tables/{table}", get(table).head(table_exists))
        // Some readers report each scan. The report is dropped.
        .route("/v1/namespaces/{namespace}/tables/{table}/metrics", post(table_exists))
        .fallback(other)
        .method_not_allowed_fallback(other)
}

impl Names {
    fn schemas(&self) -> [&str; 2] {
        self.0.each_ref().map(|name| name.schema.as_str())
    }
}

impl Visitor {
    /// Its files have all its rows, and reading them leaves no receipt. A register of the trail has none until its first event.
    fn shows(&self, table: &Table) -> bool {
        table.is_iceberg()
            && self.definitions.allows(&self.principal, Privilege::Select, table)
            && (self.principal.is_admin() || !self.definitions.records_reads([&table.id]))
            && !self.app.engine.store().tables().is_unused(table.id)
    }

    fn namespace(&self, readings: [&str; 2]) -> Result<String, Fault> {
        let found = readings.into_iter().find(|schema| self.definitions.shows_schema(&self.principal, schema));
        let missing = || Error::not_found(format!("There is no namespace {}.", readings[0]));
        found.map(str::to_owned).ok_or_else(|| Fault("NoSuchNamespaceException", missing()))
    }

    /// A missing table and one that may not be read give the same error.
    fn table(&self, Names(readings): &Names) -> Result<&Arc<Table>, Fault> {
        let found = readings.iter().find_map(|name| self.definitions.current(name).filter(|table| self.shows(table)));
        let (name, reader) = (&readings[0], self.principal.name());
        let missing = || Error::not_found(format!("There is no Iceberg table {name} that {reader} may read."));
        found.ok_or_else(|| Fault("NoSuchTableException", missing()))
    }

    /// The columns of earlier definitions that SQL hides from it too.
    fn hidden_columns(&self, table: &Table) -> Vec<&Column> {
        let each = self.definitions.versions(table.id).flat_map(|(_, earlier)| {
            let gone = self.definitions.gone_before_grant(&self.principal, earlier);
            earlier.columns.iter().filter(move |column| gone.contains(&column.name.as_str()))
        });
        each.collect()
    }
}

async fn namespaces(visitor: Visitor) -> Reply {
    let parent = visitor.parameters.parent.as_deref().filter(|parent| !parent.is_empty());
    parent.map(|parent| visitor.namespace([parent; 2])).transpose()?;
    let schemas = visitor.definitions.schemas(CommitId::LATEST).into_iter();
    let shown =
        schemas.filter(|schema| parent.is_none() && visitor.definitions.shows_schema(&visitor.principal, schema));
    Ok(as_json(json!({"namespaces": shown.map(|schema| [schema]).collect::<Vec<_>>()})))
}

async fn namespace(visitor: Visitor, names: Names) -> Reply {
    let schema = visitor.namespace(names.schemas())?;
    let comment = visitor.definitions.comment(&Commented::Schema(schema.clone()), CommitId::LATEST);
    Ok(as_json(
        json!({"namespace": [schema], "properties": comment.map_or(json!({}), |text| json!({"comment": text}))}),
    ))
}

async fn tables(visitor: Visitor, names: Names) -> Reply {
    let schema = visitor.namespace(names.schemas())?;
    let shown = visitor
        .definitions
        .tables(CommitId::LATEST)
        .filter(|table| table.name.schema == schema && visitor.shows(table));
    Ok(as_json(
        json!({"identifiers": shown.map(|table| json!({"namespace": [schema], "name": table.name.table})).collect::<Value>()}),
    ))
}

/// State's files have field ids of their own, so it goes by name. One that Iceberg keeps for itself has `_` appended.
fn is_field_of(field: &Value, column: &Column, table: &Table) -> bool {
    let name = field["name"].as_str().unwrap_or_default();
    match table.is_register() {
        true => field["id"] == column.id.0,
        false => name == column.name || (name.starts_with('_') && name.trim_end_matches('_') == column.name),
    }
}

async fn table(visitor: Visitor, names: Names, headers: HeaderMap) -> Reply {
    let is_refs_only = match visitor.parameters.snapshots.as_deref() {
        None | Some("all") => false,
        Some("refs") => true,
        Some(other) => return Err(Error::invalid(format!("snapshots is all or refs, and not {other}.")).into()),
    };
    let table = visitor.table(&names)?;
    let (location, text) = visitor.app.engine.store().tables().iceberg_metadata(table).await?;
    let hidden = visitor.hidden_columns(table);
    let tag = blake3::hash(format!("{location} {is_refs_only} {}", hidden.len()).as_bytes());
    let tag = format!("\"{:.32}\"", tag.to_hex().as_str());
    if headers.get(IF_NONE_MATCH).is_some_and(|known| *known == tag) {
        return Ok((StatusCode::NOT_MODIFIED, [(ETAG, tag)]).into_response());
    }
    let mut metadata: Value = serde_json::from_slice(&text).map_err(Error::from)?;
    let schemas = metadata["schemas"].as_array_mut().into_iter().flatten();
    for fields in schemas.filter_map(|schema| schema["fields"].as_array_mut()) {
        fields.retain(|field| !hidden.iter().any(|column| is_field_of(field, column, table)));
    }
    let named: Vec<Value> =
        metadata["refs"].as_object().into_iter().flatten().map(|(_, named)| named["snapshot-id"].clone()).collect();
    if let Some(snapshots) = metadata.get_mut("snapshots").and_then(Value::as_array_mut).filter(|_| is_refs_only) {
        snapshots.retain(|snapshot| named.contains(&snapshot["snapshot-id"]));
    }
    Ok(([(ETAG, tag)], as_json(json!({"metadata-location": location, "metadata": metadata, "config": {}})))
        .into_response())
}

async fn other(_: Visitor, method: Method) -> Fault {
    Fault::from(match method.is_safe() {
        true => Error::not_found("The catalog has no such resource."),
        false => Error::denied("The catalog is read-only. Rows and definitions go in through Flight SQL."),
    })
}
