//! The schemas of a registry with Confluent's interface.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use asofdb_catalog::avro::schema::AvroSchema;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

use super::options::Options;

const PATIENCE: Duration = Duration::from_secs(15);
/// Any other answer may come from a wrong URL, and says nothing of a record.
const NO_SUCH_SCHEMA: u64 = 40403;

pub(super) struct Registry {
    client: reqwest::Client,
    url: Url,
    login: Option<(String, Option<String>)>,
    pub known: Arc<HashMap<i32, Arc<AvroSchema>>>,
}

fn unreachable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("Cannot ask the registry: {cause}."))
}

fn failed(error: reqwest::Error) -> Error {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    unreachable(causes.last().map_or_else(|| error.to_string(), ToString::to_string))
}

impl Registry {
    pub(super) fn of(options: &Options) -> Result<Option<Self>> {
        let Some((mut url, variable)) = options.registry.clone() else { return Ok(None) };
        let password = variable.map(|name| {
            std::env::var(&name)
                .map_err(|_| Error::invalid(format!("The server has no password in its environment as {name}.")))
        });
        let (user, password) =
            (percent_decode_str(url.username()).decode_utf8_lossy().into_owned(), password.transpose()?);
        let _ = url.set_username("");
        let client = reqwest::Client::builder().use_rustls_tls().timeout(PATIENCE).build().map_err(failed)?;
        Ok(Some(Self { client, url, login: (!user.is_empty()).then_some((user, password)), known: Arc::default() }))
    }

    /// `None` if there is no such schema.
    async fn ask(&self, id: i32) -> Result<Option<Value>> {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .iter_mut()
            .for_each(|path| _ = path.pop_if_empty().extend(["schemas", "ids", &id.to_string()]));
        let request = self
            .login
            .iter()
            .fold(self.client.get(url), |request, (user, password)| request.basic_auth(user, password.as_ref()));
        let answer = request.send().await.map_err(failed)?;
        let (status, body) = (answer.status(), answer.bytes().await.map_err(failed)?);
        match serde_json::from_slice::<Value>(&body) {
            Ok(body) if body["error_code"] == NO_SUCH_SCHEMA => Ok(None),
            Ok(body) if status.is_success() && body["schema"].is_string() => Ok(Some(body)),
            _ => Err(unreachable(format!("it answers {status}, with no schema"))),
        }
    }

    pub(super) async fn check(&self) -> Result<()> {
        self.ask(1).await.map(drop)
    }

    /// Makes a schema known. The inner error is the record's that names it.
    pub(super) async fn learn(&mut self, id: i32) -> Result<Result<()>> {
        if self.known.contains_key(&id) {
            return Ok(Ok(()));
        }
        let schema = match self.ask(id).await? {
            None => Err(Error::invalid(format!("The registry has no schema with the id {id}."))),
            Some(body) if body["schemaType"].as_str().is_some_and(|kind| kind != "AVRO") => {
                Err(Error::invalid(format!("The schema with the id {id} is not Avro's.")))
            }
            Some(body) => AvroSchema::parse(body["schema"].as_str().unwrap_or_default()),
        };
        Ok(schema.map(|schema| drop(Arc::make_mut(&mut self.known).insert(id, Arc::new(schema)))))
    }
}
