//! A backup as a job, so that it is listed, and ends when its rights do or when anything is erased.

use std::sync::Arc;

use asofdb_catalog::backup::BackupRequest;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use futures::FutureExt;
use futures::stream::BoxStream;

use super::Engine;
use super::permit::permit;
use crate::parse::kind::StatementKind;
use crate::session::Caller;
use crate::session::jobs::send_all;

impl Engine {
    pub fn backup(
        self: &Arc<Self>,
        caller: &Caller,
        request: BackupRequest,
    ) -> Result<BoxStream<'static, Result<Vec<u8>>>> {
        permit(&caller.principal, StatementKind::Backup)
            .inspect_err(|error| self.note_refusal(&caller.principal, StatementKind::Backup.name(), error))?;
        self.store().sharing().check_is_writer()?;
        let (store, sql) = (self.store().clone(), "-- backup".into());
        let running = self.context.jobs.start(&store, &caller.principal, StatementKind::Backup, sql)?;
        // Checked after the job is listed: an earlier erasure is seen here, and a later one finds the job and ends it.
        if store.removal().erased_through() < store.head().definitions.last_erasure() {
            return Err(Error::new(
                ErrorKind::Conflict,
                "An erasure is under way, and some files still hold its values. Try again once system.erasures shows it done.",
            ));
        }
        Ok(running.stream(self.store(), move |_, sender| {
            async move { send_all(store.backups().send(request).await?, sender, || Ok(())).await }.boxed()
        }))
    }
}
