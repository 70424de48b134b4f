//! Google Cloud Storage.

use object_store::ClientOptions;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};

use super::patience::Connector;
use super::versions::Service;
use super::{Connection, Outcome, reach, retries, settings, variable};

pub(super) fn connect(bucket: &str, connector: &Connector) -> Outcome<Connection> {
    let (mut builder, mut options) = (GoogleCloudStorageBuilder::new(), ClientOptions::new());
    for (key, value) in settings("GOOGLE_") {
        match key {
            GoogleConfigKey::Client(key) => options = options.with_config(key, value),
            key => builder = builder.with_config(key, value),
        }
    }
    let endpoint = variable("GOOGLE_BASE_URL").unwrap_or("https://storage.googleapis.com".to_owned());
    let endpoint = endpoint.trim_end_matches('/');
    let (address, options) = reach(&format!("{endpoint}/{bucket}"), options, "GOOGLE_BASE_URL")?;
    let builder = builder.with_bucket_name(bucket).with_config(GoogleConfigKey::BaseUrl, endpoint);
    let builder = builder.with_client_options(options.clone()).with_retry(retries());
    let store = builder.with_http_connector(connector.clone()).build()?;
    let service = Service::Google { credentials: store.credentials().clone() };
    Ok(Connection { store: Box::new(store), url: format!("gs://{bucket}"), address, options, service })
}
