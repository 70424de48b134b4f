//! Removes the versions that a bucket keeps of removed and replaced objects. `object_store` has no call for them.

use std::io;
use std::sync::atomic::Ordering;

use futures::{TryStreamExt, stream};
use http::{Method, StatusCode};
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{HttpClient, HttpRequestBody};
use serde::Deserialize;
use url::Url;

use super::patience::Connector;

const REMOVALS_AT_ONCE: usize = 8;

/// The way to the versions under one folder of a bucket.
#[derive(Clone, Debug)]
pub(crate) struct Versions {
    pub(super) client: HttpClient,
    pub(super) connector: Connector,
    pub(super) credentials: AwsCredentialProvider,
    pub(super) region: String,
    pub(super) bucket: Url,
    /// Empty, or with a slash at its end.
    pub(super) prefix: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    #[serde(default)]
    version: Vec<Version>,
    #[serde(default)]
    is_truncated: bool,
    next_key_marker: Option<String>,
    next_version_id_marker: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Version {
    key: String,
    version_id: String,
    is_latest: bool,
}

impl Versions {
    async fn send(&self, method: Method, key: &str, query: &[(&str, &str)]) -> io::Result<(StatusCode, String)> {
        let mut url = self.bucket.clone();
        url.path_segments_mut().iter_mut().for_each(|path| _ = path.pop_if_empty().extend(key.split_terminator('/')));
        url.query_pairs_mut().extend_pairs(query);
        let request = http::Request::builder().method(method).uri(url.as_str()).body(HttpRequestBody::empty());
        let (mut request, credential) = (request.map_err(io::Error::other)?, self.credentials.get_credential().await?);
        AwsAuthorizer::new(&credential, "s3", &self.region).authorize(&mut request, None);
        let (head, body) = self.client.execute(request).await.map_err(io::Error::other)?.into_parts();
        Ok((head.status, String::from_utf8_lossy(&body.bytes().await.map_err(io::Error::other)?).into_owned()))
    }

    /// The markers of removed objects stay. They hold nothing.
    pub(crate) async fn remove_old(self) -> io::Result<()> {
        let refused = |status: StatusCode| {
            io::Error::other(format!(
                "the bucket keeps old versions, and answers {status} when they are listed or removed. Allow s3:ListBucketVersions and s3:DeleteObjectVersion."
            ))
        };
        let (mut old, mut after) = (Vec::new(), None::<(String, String)>);
        loop {
            let mut query = vec![("versions", ""), ("prefix", &self.prefix)];
            query.extend(after.iter().flat_map(|(key, id)| [("key-marker", &key[..]), ("version-id-marker", &id[..])]));
            let page: Page = match self.send(Method::GET, "", &query).await? {
                (StatusCode::OK, xml) => quick_xml::de::from_str(&xml).map_err(io::Error::other)?,
                // An erasure has just written to the bucket, and the answers would have named their versions.
                (status, _) if !status.is_server_error() || status == StatusCode::NOT_IMPLEMENTED => {
                    return if self.connector.has_versions.load(Ordering::Relaxed) {
                        Err(refused(status))
                    } else {
                        Ok(())
                    };
                }
                (status, _) => return Err(io::Error::other(format!("listing its versions gave {status}"))),
            };
            old.extend(page.version.into_iter().filter(|version| !version.is_latest).map(Ok));
            after = page.next_key_marker.map(|key| (key, page.next_version_id_marker.unwrap_or_default()));
            if !page.is_truncated || after.is_none() {
                break;
            }
        }
        let remove = async |Version { key, version_id, .. }| match self
            .send(Method::DELETE, &key, &[("versionId", &version_id)])
            .await?
        {
            (status, _) if status.is_success() || status == StatusCode::NOT_FOUND => Ok(()),
            (status, _) => Err(refused(status)),
        };
        stream::iter(old).try_for_each_concurrent(REMOVALS_AT_ONCE, remove).await
    }
}
