//! What a form or a link says, and whether a form came from our own pages.

use std::collections::BTreeMap;
use std::str::FromStr;

use asofdb_catalog::model::error::{Error, Result};
use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::header::{HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};

const FORM_BYTES_MAX: usize = 1 << 20;

pub(super) struct Fields(BTreeMap<String, String>);

impl Fields {
    pub(super) async fn read(request: Request) -> Result<(Parts, Self)> {
        let (parts, body) = request.into_parts();
        let fields = if parts.method == Method::POST {
            check_origin(&parts.headers)?;
            let body = to_bytes(body, FORM_BYTES_MAX)
                .await
                .map_err(|_| Error::invalid(format!("A form may have {FORM_BYTES_MAX} bytes.")))?;
            // A browser puts a carriage return before each line break that was typed.
            serde_urlencoded::from_bytes(&body).map(|fields: BTreeMap<String, String>| {
                fields.into_iter().map(|(name, text)| (name, text.replace("\r\n", "\n"))).collect()
            })
        } else {
            serde_urlencoded::from_str(parts.uri.query().unwrap_or_default())
        };
        Ok((parts, Self(fields.map_err(|cause| Error::invalid(format!("The form is damaged: {cause}.")))?)))
    }

    /// Also an empty field.
    pub(super) fn exact(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// An empty field counts as missing.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.exact(name).filter(|text| !text.is_empty())
    }

    pub(super) fn text(&self, name: &str) -> &str {
        self.exact(name).unwrap_or_default()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub(super) fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.get(name)?.parse().ok()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    /// For passing them on to the next page.
    pub(super) fn named<'a>(&'a self, names: &[&'a str]) -> Vec<(&'a str, &'a str)> {
        names.iter().filter_map(|name| Some((*name, self.get(name)?))).collect()
    }
}

/// Browsers say where a form came from. This also guards signing in, which has no secret yet.
fn check_origin(headers: &HeaderMap) -> Result<()> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = match (text("sec-fetch-site"), text(ORIGIN.as_str())) {
        (Some(site), _) => ["same-origin", "none"].contains(&site),
        (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == text(HOST.as_str())),
        (None, None) => true,
    };
    if is_own { Ok(()) } else { Err(Error::denied("The form was sent from another site.")) }
}
