//! Removes the versions that a bucket keeps of removed and replaced objects. `object_store` has no call for them.

use std::io;
use std::sync::atomic::Ordering;

use futures::{TryStreamExt, stream};
use http::header::AUTHORIZATION;
use http::{Method, StatusCode};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider};
use object_store::client::{HttpClient, HttpConnector, HttpRequest, HttpRequestBody};
use object_store::gcp::GcpCredentialProvider;
use serde::Deserialize;
use url::Url;

use super::patience::Connector;

const REMOVALS_AT_ONCE: usize = 8;

#[derive(Clone, Debug)]
pub(super) enum Service {
    S3 { credentials: AwsCredentialProvider, region: String },
    Azure { credentials: AzureCredentialProvider, account: String },
    Google { credentials: GcpCredentialProvider },
}

/// A service's words for its versions.
struct Dialect {
    listing: &'static [(&'static str, &'static str)],
    /// The parameters that ask for the page after a key, and after a version of it.
    markers: &'static [&'static str],
    version: &'static str,
    rights: &'static str,
}

impl Service {
    fn dialect(&self) -> Dialect {
        match self {
            Self::S3 { .. } => Dialect {
                listing: &[("versions", "")],
                markers: &["key-marker", "version-id-marker"],
                version: "versionId",
                rights: "s3:ListBucketVersions and s3:DeleteObjectVersion",
            },
            Self::Azure { .. } => Dialect {
                listing: &[("restype", "container"), ("comp", "list"), ("include", "versions")],
                markers: &["marker"],
                version: "versionid",
                rights: "deleteBlobVersion, as the role Storage Blob Data Owner does",
            },
            Self::Google { .. } => Dialect {
                listing: &[("versions", "true")],
                markers: &["marker", "generation-marker"],
                version: "generation",
                rights: "storage.objects.list and storage.objects.delete",
            },
        }
    }

    async fn authorize(&self, request: &mut HttpRequest) -> io::Result<()> {
        match self {
            Self::S3 { credentials, region } => {
                AwsAuthorizer::new(&*credentials.get_credential().await?, "s3", region).authorize(request, None)
            }
            Self::Azure { credentials, account } => {
                AzureAuthorizer::new(&*credentials.get_credential().await?, account).authorize(request)
            }
            Self::Google { credentials } => {
                let bearer = format!("Bearer {}", credentials.get_credential().await?.bearer);
                request.headers_mut().insert(AUTHORIZATION, bearer.parse().map_err(io::Error::other)?);
            }
        }
        Ok(())
    }
}

/// The way to the versions under one folder of a bucket.
#[derive(Clone, Debug)]
pub(crate) struct Versions {
    client: HttpClient,
    connector: Connector,
    service: Service,
    bucket: Url,
    /// Empty, or with a slash at its end.
    prefix: String,
}

/// Of any of the services.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Page {
    #[serde(alias = "Blob")]
    version: Vec<Version>,
    blobs: Option<Box<Page>>,
    is_truncated: Option<bool>,
    #[serde(alias = "NextMarker")]
    next_key_marker: String,
    #[serde(alias = "NextGenerationMarker")]
    next_version_id_marker: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Version {
    #[serde(alias = "Name")]
    key: String,
    #[serde(alias = "Generation")]
    version_id: Option<String>,
    #[serde(alias = "IsCurrentVersion")]
    is_latest: Option<bool>,
}

impl Versions {
    pub(super) fn new(
        service: Service,
        (bucket, folder): (Url, &str),
        connector: Connector,
        options: &ClientOptions,
    ) -> object_store::Result<Self> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        Ok(Self { client: connector.connect(options)?, connector, service, bucket, prefix })
    }

    async fn send(&self, method: Method, key: &str, query: &[(&str, &str)]) -> io::Result<(StatusCode, String)> {
        let mut url = self.bucket.clone();
        url.path_segments_mut().iter_mut().for_each(|path| _ = path.pop_if_empty().extend(key.split_terminator('/')));
        url.query_pairs_mut().extend_pairs(query);
        let request = http::Request::builder().method(method).uri(url.as_str()).body(HttpRequestBody::empty());
        let mut request = request.map_err(io::Error::other)?;
        self.service.authorize(&mut request).await?;
        let (head, body) = self.client.execute(request).await.map_err(io::Error::other)?.into_parts();
        Ok((head.status, String::from_utf8_lossy(&body.bytes().await.map_err(io::Error::other)?).into_owned()))
    }

    /// The markers of removed objects stay. They hold nothing.
    pub(crate) async fn remove_old(self) -> io::Result<()> {
        let Dialect { listing, markers, version, rights } = self.service.dialect();
        let refused = |status: StatusCode| {
            io::Error::other(format!(
                "the bucket keeps old versions, and answers {status} when they are listed or removed. Allow {rights}."
            ))
        };
        let (mut old, mut after) = (Vec::new(), Vec::<String>::new());
        loop {
            let mut query = [listing, &[("prefix", &self.prefix)]].concat();
            query.extend(markers.iter().copied().zip(after.iter().map(String::as_str)));
            let page: Page = match self.send(Method::GET, "", &query).await? {
                (StatusCode::OK, xml) => quick_xml::de::from_str(&xml).map_err(io::Error::other)?,
                // An erasure has just written to the bucket, and the answers would have named their versions.
                (status, _) if !status.is_server_error() || status == StatusCode::NOT_IMPLEMENTED => {
                    // Google's name one whether or not it keeps the old ones.
                    let has_versions = self.connector.has_versions.load(Ordering::Relaxed)
                        || matches!(self.service, Service::Google { .. })
                        || !after.is_empty();
                    return if has_versions { Err(refused(status)) } else { Ok(()) };
                }
                (status, _) => return Err(io::Error::other(format!("listing its versions gave {status}"))),
            };
            // Azure marks only the current version, and refuses to remove that by its id.
            let blobs =
                page.blobs.into_iter().flat_map(|blobs| blobs.version).filter(|own| own.is_latest != Some(true));
            let replaced = page.version.into_iter().filter(|own| own.is_latest == Some(false)).chain(blobs);
            old.extend(replaced.filter_map(|own| Some(Ok((own.key, own.version_id?)))));
            if page.is_truncated == Some(false) || page.next_key_marker.is_empty() {
                break;
            }
            after = vec![page.next_key_marker, page.next_version_id_marker];
        }
        let remove =
            async |(key, id): (String, String)| match self.send(Method::DELETE, &key, &[(version, &id)]).await? {
                (status, _) if status.is_success() || status == StatusCode::NOT_FOUND => Ok(()),
                (status, _) => Err(refused(status)),
            };
        stream::iter(old).try_for_each_concurrent(REMOVALS_AT_ONCE, remove).await
    }
}
