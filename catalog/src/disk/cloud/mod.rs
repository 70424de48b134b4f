//! Connects to S3, Azure's Blob Storage or Google Cloud Storage, as the environment says.

mod azure;
mod google;
mod patience;
mod s3;
pub(super) mod versions;

use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, RetryConfig};
use url::Url;

use crate::model::error::{Error, Result};
use patience::Connector;
use versions::{Service, Versions};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Few, since whoever needs the call to succeed tries again later.
const RETRIES: usize = 4;

/// One bucket, or a container as Azure calls it.
struct Connection {
    store: Box<dyn ObjectStore>,
    /// As outside readers write it.
    url: String,
    address: Url,
    options: ClientOptions,
    service: Service,
}

/// Containers and service files often set a variable to nothing in place of leaving it out.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The variables that begin with `prefix`, as the keys of a builder.
fn settings<Key: std::str::FromStr>(prefix: &str) -> impl Iterator<Item = (Key, String)> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let own = names.filter(move |name| name.starts_with(prefix));
    own.filter_map(|name| name.to_ascii_lowercase().parse().ok().zip(variable(&name)))
}

fn retries() -> RetryConfig {
    RetryConfig { max_retries: RETRIES, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() }
}

/// A bucket's address, and options that allow it. `source` names the variables that it came from.
fn reach(address: &str, options: ClientOptions, source: &str) -> Outcome<(Url, ClientOptions)> {
    let is_usable = |url: &Url| ["http", "https"].contains(&url.scheme()) && address.parse::<http::Uri>().is_ok();
    let url = Url::parse(address).ok().filter(is_usable);
    let url = url.ok_or_else(|| format!("its endpoint must be a URL, such as https://HOST:PORT. Check {source}"))?;
    Ok((url.clone(), if url.scheme() == "http" { options.with_allow_http(true) } else { options }))
}

/// `place` is a bucket's name, and perhaps a folder in it. Also gives the URL of that for outside readers.
pub(super) fn connect(scheme: &str, place: &str) -> Result<(Arc<dyn ObjectStore>, Versions, String)> {
    let connect = match scheme {
        "s3" => s3::connect,
        "az" | "abfss" => azure::connect,
        "gs" => google::connect,
        _ => {
            let kinds = "s3://BUCKET/FOLDER, az://CONTAINER/FOLDER, gs://BUCKET/FOLDER or a folder";
            return Err(Error::invalid(format!("--warehouse takes {kinds}, not '{scheme}://{place}'.")));
        }
    };
    let wrong = |cause: &dyn std::fmt::Display| Error::invalid(format!("Cannot use {scheme}://{place}: {cause}."));
    let (name, folder) = place.split_once('/').unwrap_or((place, ""));
    let signs = if scheme == "abfss" { "/-_.@" } else { "/-_." };
    // Readers would take other signs for parts of a URL.
    if name.is_empty() || !place.chars().all(|sign| sign.is_ascii_alphanumeric() || signs.contains(sign)) {
        return Err(wrong(&format!("write {scheme}://BUCKET/FOLDER, with letters, digits, '-', '_' and '.'")));
    }
    let connector = Connector::default();
    let Connection { store, url, address, options, service } =
        connect(name.split('@').next().unwrap_or(name), &connector).map_err(|cause| wrong(&cause))?;
    if scheme == "abfss" && url != format!("{scheme}://{name}") {
        return Err(wrong(&format!("the environment names the account of {url}")));
    }
    let store = Arc::new(PrefixStore::new(store, Path::parse(folder).map_err(|cause| wrong(&cause))?));
    let versions = Versions::new(service, (address, folder), connector, &options).map_err(|cause| wrong(&cause))?;
    Ok((store, versions, format!("{url}{}", &place[name.len()..])))
}
