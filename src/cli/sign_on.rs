//! The flags that name an identity provider, and a shell's sign-on by device code (RFC 8628).

use std::time::Duration;

use clap::Args;
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::Result;
use super::output::printable;
use crate::net::oidc::provider::Provider;

const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";
/// The first pause between polls if the provider names none, and what each `slow_down` adds.
const PAUSE_SECONDS: u32 = 5;

#[derive(Args, Clone)]
pub(super) struct ProviderFlags {
    /// The OpenID Connect provider for single sign-on
    #[arg(long, env = "ASOFDB_OIDC_ISSUER", value_name = "URL", requires = "oidc_client_id")]
    oidc_issuer: Option<String>,
    /// What the provider calls asofdb. If it gave a secret too, put that in ASOFDB_OIDC_CLIENT_SECRET
    #[arg(long, env = "ASOFDB_OIDC_CLIENT_ID", value_name = "ID", requires = "oidc_issuer")]
    oidc_client_id: Option<String>,
}

#[derive(Deserialize)]
struct Device {
    device_code: String,
    user_code: String,
    #[serde(alias = "verification_url")]
    verification_uri: String,
    expires_in: u32,
    interval: Option<u32>,
}

impl ProviderFlags {
    pub(super) fn provider(&self) -> Result<Option<Provider>> {
        let secret = std::env::var("ASOFDB_OIDC_CLIENT_SECRET").ok().filter(|secret| !secret.is_empty());
        let named = self.oidc_issuer.clone().zip(self.oidc_client_id.clone()).filter(|(issuer, _)| !issuer.is_empty());
        Ok(named.map(|(issuer, client_id)| Provider::new(issuer, client_id, secret)).transpose()?)
    }
}

/// Has the user sign on in a browser, anywhere, and gives what to send as the token. Nothing is stored.
pub(super) async fn by_device_code(provider: &Provider) -> Result<String> {
    let endpoints = provider.endpoints().await?;
    let url = endpoints
        .device_authorization_endpoint
        .as_ref()
        .ok_or("The identity provider has no sign-on by device code.")?;
    let device: Device = provider
        .post(url, &[("scope", &endpoints.scope())])
        .await
        .map_err(|error| format!("{error} Does it allow this client the device code grant?"))?;
    eprintln!(
        "To sign on, open {} and enter the code {}",
        printable(&device.verification_uri),
        printable(&device.user_code)
    );
    let (deadline, mut pause) = (
        Instant::now() + Duration::from_secs(device.expires_in.into()),
        device.interval.unwrap_or(PAUSE_SECONDS).max(1),
    );
    while Instant::now() < deadline {
        sleep(Duration::from_secs(pause.into())).await;
        let tokens = provider.tokens(&[("grant_type", DEVICE_GRANT), ("device_code", &device.device_code)]).await?;
        match tokens.error.as_deref() {
            Some("authorization_pending") => {}
            Some("slow_down") => pause = pause.saturating_add(PAUSE_SECONDS),
            _ => return Ok(tokens.into_credential()?),
        }
    }
    Err("The code has expired. Run the command again.".into())
}
