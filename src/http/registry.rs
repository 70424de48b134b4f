//! `/registry`: the contracts, in the protocol of Confluent's Schema Registry. A subject is a contract.

use std::sync::Arc;

use asofdb_catalog::avro::schema::AvroSchema;
use asofdb_catalog::definitions::contract::{Compatibility, Contract, ContractVersion};
use asofdb_catalog::model::error::{Error, ErrorKind};
use asofdb_catalog::model::ids::CommitId;
use asofdb_sql::engine::bounded::Bounds;
use asofdb_sql::session::Caller;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde_json::{Value, json};

use crate::grid::{Asker, Grid};
use crate::net::app::{App, refusal};

const ONE_ROW: Bounds = Bounds { rows: 1, bytes: usize::MAX };

struct Answer(Value);

/// An error, with the protocol's code, whose first three digits are the HTTP status.
struct Fault(u16, String);

type Reply<T = Answer> = Result<T, Fault>;

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, "application/vnd.schemaregistry.v1+json")], self.0.to_string()).into_response()
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(if self.0 > 999 { self.0 / 100 } else { self.0 })
            .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Answer(json!({"error_code": self.0, "message": self.1}))).into_response()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(
            if error.kind() == ErrorKind::Invalid { 42201 } else { refusal(&error, ()).status().as_u16() },
            error.to_string(),
        )
    }
}

pub(super) fn routes() -> Router<App> {
    Router::new()
        .route("/", get(async |_: Visitor| Answer(json!({}))))
        .route(
            "/subjects",
            get(async |visitor: Visitor| {
                Answer(visitor.contracts().iter().map(|contract| contract.name.clone()).collect())
            }),
        )
        .route("/subjects/{subject}", post(look_up))
        .route("/subjects/{subject}/versions", get(numbers).post(register))
        .route("/subjects/{subject}/versions/{version}", get(version))
        .route("/subjects/{subject}/versions/{version}/schema", get(version_text))
        .route("/schemas/types", get(async |_: Visitor| Answer(json!(["AVRO"]))))
        .route("/schemas/ids/{id}", get(by_id))
        .route("/schemas/ids/{id}/{part}", get(part_by_id))
        .route("/compatibility/subjects/{subject}/versions", post(check_all))
        .route("/compatibility/subjects/{subject}/versions/{version}", post(check_one))
        .route("/config", get(async |_: Visitor| level(Compatibility::default())))
        .route("/config/{subject}", get(mode).put(set_mode))
        .fallback(async |_: Visitor| Fault(404, "The registry has no such resource.".to_owned()))
        .method_not_allowed_fallback(async |_: Visitor| {
            Fault(405, "Contracts are kept for good, and each has its own compatibility mode.".to_owned())
        })
}

struct Visitor {
    app: App,
    caller: Caller,
}

impl FromRequestParts<App> for Visitor {
    type Rejection = Fault;

    async fn from_request_parts(request: &mut Parts, app: &App) -> Reply<Self> {
        Ok(Self { app: app.clone(), caller: Caller::new(app.principal(&request.headers)?, Arc::default()) })
    }
}

impl Visitor {
    /// A replay sees none, as they may be of later commits.
    fn all_contracts(&self) -> Vec<Arc<Contract>> {
        let (definitions, principal) = (self.app.engine.store().head().definitions, &self.caller.principal);
        definitions
            .contracts()
            .filter(|contract| principal.horizon.is_none() && definitions.shows_contract(principal, &contract.name))
            .cloned()
            .collect()
    }

    fn contracts(&self) -> Vec<Arc<Contract>> {
        self.all_contracts().into_iter().filter(|contract| !contract.versions.is_empty()).collect()
    }

    fn contract(&self, subject: &str) -> Reply<Arc<Contract>> {
        self.contracts().into_iter().find(|contract| contract.name == subject).ok_or_else(|| no_subject(subject))
    }

    fn with_id(&self, id: &str) -> Reply<Vec<(String, ContractVersion)>> {
        let own = |contract: &Arc<Contract>| {
            Some((
                contract.name.clone(),
                contract.versions.iter().find(|version| version.id.to_string() == id)?.clone(),
            ))
        };
        Some(self.contracts().iter().filter_map(own).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
            .ok_or_else(no_schema)
    }

    async fn call(&self, sql: &str, parameters: &[Value]) -> Result<Grid, Error> {
        Asker { engine: &self.app.engine, caller: &self.caller }.run(sql, parameters, ONE_ROW).await
    }
}

fn no_subject(subject: &str) -> Fault {
    Fault(40401, format!("Subject '{subject}' not found."))
}

fn no_schema() -> Fault {
    Fault(40403, "Schema not found.".to_owned())
}

fn request(body: &[u8]) -> Reply<Value> {
    serde_json::from_slice(body).map_err(|cause| Fault(400, format!("The request is not JSON: {cause}.")))
}

fn schema_in(request: &Value) -> Reply<AvroSchema> {
    if request["schemaType"].as_str().is_some_and(|kind| kind != "AVRO")
        || request["references"].as_array().is_some_and(|all| !all.is_empty())
    {
        return Err(Fault(42201, "A contract is an Avro schema with no references.".to_owned()));
    }
    Ok(AvroSchema::parse(
        request["schema"].as_str().ok_or_else(|| Fault(42201, "The request has no schema.".to_owned()))?,
    )?)
}

fn numbered<'a>(contract: &'a Contract, version: &str) -> Reply<&'a ContractVersion> {
    let number = match version {
        "latest" | "-1" => contract.versions.len(),
        number => number
            .parse()
            .ok()
            .filter(|number| *number > 0)
            .ok_or_else(|| Fault(42202, "A version is 'latest' or a number from 1.".to_owned()))?,
    };
    contract.versions.get(number - 1).ok_or_else(|| Fault(40402, format!("Version {number} not found.")))
}

fn described(subject: &str, version: &ContractVersion) -> Answer {
    Answer(json!({"subject": subject, "version": version.number, "id": version.id, "schema": version.schema.text}))
}

async fn numbers(visitor: Visitor, Path(subject): Path<String>) -> Reply {
    Ok(Answer(visitor.contract(&subject)?.versions.iter().map(|version| version.number).collect()))
}

async fn version(visitor: Visitor, Path((subject, version)): Path<(String, String)>) -> Reply {
    Ok(described(&subject, numbered(&*visitor.contract(&subject)?, &version)?))
}

async fn version_text(visitor: Visitor, Path((subject, version)): Path<(String, String)>) -> Reply {
    request(numbered(&*visitor.contract(&subject)?, &version)?.schema.text.as_bytes()).map(Answer)
}

async fn by_id(visitor: Visitor, Path(id): Path<String>) -> Reply {
    Ok(Answer(json!({"schema": visitor.with_id(&id)?[0].1.schema.text})))
}

async fn part_by_id(visitor: Visitor, Path((id, part)): Path<(String, String)>) -> Reply {
    let found = visitor.with_id(&id)?;
    Ok(Answer(match part.as_str() {
        "schema" => request(found[0].1.schema.text.as_bytes())?,
        "subjects" => found.into_iter().map(|(subject, _)| subject).collect(),
        "versions" => {
            found.iter().map(|(subject, version)| json!({"subject": subject, "version": version.number})).collect()
        }
        _ => return Err(no_schema()),
    }))
}

async fn look_up(visitor: Visitor, Path(subject): Path<String>, body: Bytes) -> Reply {
    Ok(described(
        &subject,
        visitor.contract(&subject)?.version_of(&schema_in(&request(&body)?)?).ok_or_else(no_schema)?,
    ))
}

/// Serializers register whatever they send. For a version that exists, that is only a lookup, and needs no admin.
async fn register(visitor: Visitor, Path(subject): Path<String>, body: Bytes) -> Reply {
    let request = request(&body)?;
    let (schema, id) = (schema_in(&request)?, request["id"].as_i64().filter(|id| *id > 0));
    let known = || {
        visitor
            .contract(&subject)
            .ok()?
            .version_of(&schema)
            .cloned()
            .filter(|version| id.is_none_or(|id| id == i64::from(version.id)))
    };
    if known().is_none() {
        visitor
            .call("CALL system.register_contract(?, ?, ?)", &[json!(subject), json!(schema.text), json!(id)])
            .await?;
    }
    Ok(described(&subject, &known().ok_or_else(no_schema)?))
}

fn verdict(problems: Vec<String>) -> Reply {
    Ok(Answer(json!({"is_compatible": problems.is_empty(), "messages": problems})))
}

/// As registering would, so that the contract's registers have their say too.
async fn check_all(visitor: Visitor, Path(subject): Path<String>, body: Bytes) -> Reply {
    let report = visitor
        .call("CALL system.check_contract(?, ?)", &[json!(subject), json!(schema_in(&request(&body)?)?.text)])
        .await?;
    verdict(report.iter().filter_map(|row| row.get("problem")).map(str::to_owned).collect())
}

async fn check_one(visitor: Visitor, Path((subject, version)): Path<(String, String)>, body: Bytes) -> Reply {
    let schema = schema_in(&request(&body)?)?;
    match visitor.contract(&subject) {
        Err(_) if version == "latest" => verdict(Vec::new()),
        contract => {
            let contract = contract?;
            let (mode, against) = (contract.compatibility(CommitId::LATEST), numbered(&contract, &version)?.number);
            // If the schemas are compatible, registering could still fail because a register cannot follow, so that is
            // checked too.
            if version == "latest" && contract.problems(&schema, mode, None).is_empty() {
                return check_all(visitor, Path(subject), body).await;
            }
            verdict(contract.problems(&schema, mode, Some(against)))
        }
    }
}

fn level(mode: Compatibility) -> Answer {
    Answer(json!({"compatibilityLevel": mode}))
}

async fn mode(visitor: Visitor, Path(subject): Path<String>) -> Reply {
    let contract = visitor.all_contracts().into_iter().find(|contract| contract.name == subject);
    Ok(level(contract.ok_or_else(|| no_subject(&subject))?.compatibility(CommitId::LATEST)))
}

async fn set_mode(visitor: Visitor, Path(subject): Path<String>, body: Bytes) -> Reply {
    let mode = Compatibility::named(request(&body)?["compatibility"].as_str().unwrap_or_default())
        .map_err(|error| Fault(42203, error.to_string()))?;
    visitor.call("CALL system.set_compatibility(?, ?)", &[json!(subject), json!(mode)]).await?;
    Ok(Answer(json!({"compatibility": mode})))
}
