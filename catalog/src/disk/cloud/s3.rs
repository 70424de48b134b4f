//! S3, and the services that speak its protocol.

use object_store::ClientOptions;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};

use super::patience::Connector;
use super::versions::Service;
use super::{Connection, Outcome, reach, retries, settings, variable};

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

pub(super) fn connect(bucket: &str, connector: &Connector) -> Outcome<Connection> {
    check_has_credentials()?;
    let (mut builder, mut options) = (AmazonS3Builder::new().with_bucket_name(bucket), ClientOptions::new());
    for (key, value) in settings("AWS_") {
        match key {
            AmazonS3ConfigKey::Client(key) => options = options.with_config(key, value),
            key => builder = builder.with_config(key, value),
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
    let (address, options) = reach(&address, options, "AWS_ENDPOINT_URL and AWS_REGION")?;
    let builder = builder.with_region(&region).with_client_options(options.clone()).with_retry(retries());
    let store = builder.with_http_connector(connector.clone()).build()?;
    let service = Service::S3 { credentials: store.credentials().clone(), region };
    Ok(Connection { store: Box::new(store), url: format!("s3://{bucket}"), address, options, service })
}
