//! Ties a catalog to a warehouse that lies apart from it. Given the wrong warehouse, a server would delete the files
//! there, since its catalog does not name them.
//!
//! The two have the same random id. A plain data folder needs none.

use std::path::Path;

use super::open::{CatalogUrl, Database};
use super::sql::{Connection, values};
use crate::disk::{Folder, ID_FILE};
use crate::model::error::{Error, ErrorKind, Result};
use crate::model::limits::Limits;

/// Begins the id of a warehouse that no catalog has yet.
pub(crate) const RESTORING: &str = "restoring ";

/// What lies apart from the data folder.
#[derive(Clone, Default)]
pub struct Placement {
    pub catalog: Option<CatalogUrl>,
    /// The URL of cloud storage, or a folder.
    pub warehouse: Option<String>,
}

impl Placement {
    /// Takes the lock of a data folder that is placed so.
    pub(crate) fn open_folder(&self, path: &Path, limits: &Limits, is_read_only: bool) -> Result<Folder> {
        let warehouse = self.warehouse.as_deref().map(|place| (place, limits.cache_bytes as u64));
        Folder::open(path, self.catalog.as_ref().map(ToString::to_string), warehouse, is_read_only)
    }
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Precondition, message)
}

/// Gives the catalog a new random id. The warehouse's URL stays NULL until the warehouse has the id too.
pub(super) async fn begin_placing(connection: &mut Connection) -> Result<()> {
    connection.run_all("CREATE TABLE placement (id TEXT NOT NULL, warehouse TEXT)").await?;
    if connection.is_postgres() {
        super::migrations::identify_rows(connection).await?;
    }
    connection.run("INSERT INTO placement VALUES ($1, NULL)", values![uuid::Uuid::new_v4().to_string()]).await
}

impl Database {
    pub(super) async fn placement(&self) -> Result<Option<(String, Option<String>)>> {
        let sql = match self.readers {
            super::sql::Readers::Sqlite(_) => "SELECT count(*) FROM sqlite_master WHERE name = 'placement'",
            _ => "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'placement'",
        };
        match self.readers.value::<i64>(sql, values![]).await? {
            0 => Ok(None),
            _ => self.readers.row("SELECT id, warehouse FROM placement", values![]).await.map(Some),
        }
    }

    pub(crate) async fn is_placed(&self) -> Result<bool> {
        Ok(self.placement().await?.is_some_and(|(_, warehouse)| warehouse.is_some()))
    }

    /// Fails unless the warehouse is this catalog's. With `may_write`, it claims a new warehouse, and notes a new URL.
    pub(crate) async fn check_placement(&self, folder: &Folder, may_write: bool) -> Result<()> {
        let (url, root) = (folder.url(""), folder.root().display());
        let (id, known) = match self.placement().await? {
            None if folder.is_plain() => return Ok(()),
            Some((_, known)) if folder.is_plain() => {
                return Err(refusal(format!(
                    "The files of {root} are in {}. Give --warehouse.",
                    known.unwrap_or_default()
                )));
            }
            None if self.readers.value::<i64>("SELECT last_commit FROM head", values![]).await? > 0 => {
                return Err(refusal(format!("{root} has its own warehouse. To move it, see asofdb restore.")));
            }
            None if may_write => {
                folder.check_is_new()?;
                let mut connection = self.connect_writer().await?;
                connection.run_all("BEGIN").await?;
                begin_placing(&mut connection).await?;
                connection.run_all("COMMIT").await?;
                connection.close().await?;
                self.placement().await?.unwrap_or_default()
            }
            found => found.unwrap_or_default(),
        };
        let is_known = known.as_ref() == Some(&url);
        match folder.read_if_any(ID_FILE) {
            Ok(Some(found)) if found == id.as_bytes() => {}
            Ok(found)
                if may_write
                    && known.is_none()
                    && found.as_ref().is_none_or(|found| found.starts_with(RESTORING.as_bytes())) =>
            {
                folder.put(ID_FILE, id.as_bytes(), crate::disk::STAGING, found.is_none())?;
            }
            Ok(_) => {
                let own = known.map(|known| format!(", whose files are in {known}")).unwrap_or_default();
                return Err(refusal(format!("{url} is not the warehouse of this catalog{own}. Check --warehouse.")));
            }
            // A known warehouse that cannot be read is only logged, since small commits do not need it.
            Err(error) if is_known => tracing::error!("{error}"),
            Err(error) => return Err(error),
        }
        if may_write && !is_known {
            let mut connection = self.connect_writer().await?;
            connection.run("UPDATE placement SET warehouse = $1", values![url]).await?;
            connection.close().await?;
        }
        Ok(())
    }
}
