//! Connects to S3, as the environment says.

mod patience;
pub(crate) mod versions;

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::HttpConnector;
use object_store::{ClientOptions, RetryConfig};
use url::Url;

use patience::Connector;
use versions::Versions;

/// Few, since whoever needs the call to succeed tries again later.
const RETRIES: usize = 4;

/// Containers and service files often set a variable to nothing in place of leaving it out.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn check_has_credentials() -> Result<(), String> {
    // The crate does not heed this variable, and would ask the instance's metadata service.
    let sources = ["ACCESS_KEY_ID", "CONTAINER_CREDENTIALS_RELATIVE_URI"].map(|name| [name; 2]);
    let pairs = [
        ["WEB_IDENTITY_TOKEN_FILE", "ROLE_ARN"],
        ["CONTAINER_CREDENTIALS_FULL_URI", "CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    ];
    let is_given = |names: &[&str; 2]| names.iter().all(|name| variable(&format!("AWS_{name}")).is_some());
    match variable("AWS_EC2_METADATA_DISABLED") {
        Some(value) if value.eq_ignore_ascii_case("true") && !sources.iter().chain(&pairs).any(is_given) => {
            Err("there are no credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".to_owned())
        }
        _ => Ok(()),
    }
}

pub(super) fn connect(bucket: &str, folder: &str) -> Result<(AmazonS3, Versions), Box<dyn std::error::Error>> {
    check_has_credentials()?;
    let (mut builder, mut options) = (AmazonS3Builder::new().with_bucket_name(bucket), ClientOptions::new());
    for name in
        std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(|name| name.starts_with("AWS_"))
    {
        match (name.to_ascii_lowercase().parse(), variable(&name)) {
            (Ok(AmazonS3ConfigKey::Client(key)), Some(value)) => options = options.with_config(key, value),
            (Ok(key), Some(value)) => builder = builder.with_config(key, value),
            _ => {}
        }
    }
    let region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION")).unwrap_or("us-east-1".to_owned());
    let is_hosted =
        builder.get_config_value(&AmazonS3ConfigKey::VirtualHostedStyleRequest).is_some_and(|value| value == "true");
    let address =
        match (["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().find_map(variable), is_hosted) {
            (Some(endpoint), true) => endpoint,
            (Some(endpoint), false) => format!("{}/{bucket}", endpoint.trim_end_matches('/')),
            (None, true) => format!("https://{bucket}.s3.{region}.amazonaws.com"),
            (None, false) => format!("https://s3.{region}.amazonaws.com/{bucket}"),
        };
    let url = Url::parse(&address)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()) && address.parse::<http::Uri>().is_ok());
    let url =
        url.ok_or("its endpoint must be a URL, such as https://HOST:PORT. Check AWS_ENDPOINT_URL and AWS_REGION")?;
    let (options, connector) =
        (if url.scheme() == "http" { options.with_allow_http(true) } else { options }, Connector::default());
    let retry = RetryConfig { max_retries: RETRIES, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() };
    let builder = builder.with_region(&region).with_client_options(options.clone()).with_retry(retry);
    let store = builder.with_http_connector(connector.clone()).build()?;
    let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    let (client, credentials) = (connector.connect(&options)?, store.credentials().clone());
    Ok((store, Versions { client, connector, credentials, region, bucket: url, prefix }))
}
