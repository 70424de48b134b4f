//! Azure's Blob Storage, with or without a hierarchical namespace.

use object_store::ClientOptions;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};

use super::patience::Connector;
use super::versions::Service;
use super::{Connection, Outcome, reach, retries, settings, variable};

pub(super) fn connect(container: &str, connector: &Connector) -> Outcome<Connection> {
    let (mut builder, mut options) =
        (MicrosoftAzureBuilder::new().with_container_name(container), ClientOptions::new());
    let managed_identity = variable("IDENTITY_ENDPOINT").map(|address| (AzureConfigKey::MsiEndpoint, address));
    for (key, value) in settings("AZURE_").chain(managed_identity) {
        match key {
            AzureConfigKey::Client(key) => options = options.with_config(key, value),
            AzureConfigKey::UseEmulator => return Err("give an emulator's address in AZURE_STORAGE_ENDPOINT".into()),
            key => builder = builder.with_config(key, value),
        }
    }
    let account = builder.get_config_value(&AzureConfigKey::AccountName).ok_or("set AZURE_STORAGE_ACCOUNT_NAME")?;
    let endpoint = builder.get_config_value(&AzureConfigKey::Endpoint);
    let endpoint = endpoint.unwrap_or_else(|| format!("https://{account}.blob.core.windows.net"));
    let endpoint = endpoint.trim_end_matches('/');
    let (address, options) = reach(&format!("{endpoint}/{container}"), options, "AZURE_STORAGE_ENDPOINT")?;
    let builder = builder.with_endpoint(endpoint.to_owned()).with_client_options(options.clone()).with_retry(retries());
    let store = builder.with_http_connector(connector.clone()).build()?;
    // Java's readers know no `az://`. Each of Azure's clouds has a domain of its own.
    let domain =
        address.host_str().and_then(|host| host.split_once(".blob.")).map_or("core.windows.net", |(_, rest)| rest);
    let url = format!("abfss://{container}@{account}.dfs.{domain}");
    let service = Service::Azure { credentials: store.credentials().clone(), account };
    Ok(Connection { store: Box::new(store), url, address, options, service })
}
