//! What the store keeps for sources besides their definitions, and how a new copy differs from what is here.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::Store;
use crate::definitions::source::Settings;
use crate::disk::local::{remove_file, sync_parent};
use crate::log::progress::Progress;
use crate::model::batch::relabel;
use crate::model::error::{Error, Result};
use crate::model::ids::{CommitId, Position};
use crate::model::table::Table;
use crate::state::history::History;
use crate::state::history::source::Reading;
use crate::state::history::spill::sort;
use crate::state::runs::difference::{difference, with_unique_keys};
use crate::state::runs::sorted::{Batches, SortKey, generate, map};

/// The positions and passwords of sources.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub(super) store: &'a Store,
}

impl Sources<'_> {
    /// As far as it is durable.
    pub fn progress(self, source: &str) -> Progress {
        self.store.live.progress.read().get(source).cloned().unwrap_or_default()
    }

    /// Whether this is a backup, which must not consume what the source keeps for the database that it was taken from.
    pub fn is_held(self, settings: &Settings) -> bool {
        settings.resumed_at <= self.store.backed_up_at
    }

    fn password_file(self, settings: &Settings) -> PathBuf {
        self.store.folder().join(format!("source-{}.password", settings.id))
    }

    pub fn password(self, settings: &Settings) -> Result<Option<String>> {
        if let Some(variable) = &settings.password_variable {
            let unset = |_| Error::invalid(format!("The server has no password in its environment as {variable}."));
            return std::env::var(variable).map(Some).map_err(unset);
        }
        let path = self.password_file(settings);
        match std::fs::read_to_string(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|cause| Error::file(&path, cause)),
        }
    }

    /// Only the server's own user can read the file. `None` removes it.
    pub fn set_password(self, settings: &Settings, password: Option<&str>) -> Result<()> {
        let path = self.password_file(settings);
        let write = |password: &str| -> std::io::Result<()> {
            let mut draft = tempfile::NamedTempFile::new_in(self.store.folder())?;
            draft.write_all(password.as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(&path).map(drop).map_err(|cause| cause.error)
        };
        match password {
            Some(password) => write(password).map_err(|cause| Error::file(&path, cause))?,
            None => remove_file(&path)?,
        }
        sync_parent(&path)
    }

    /// How `copy` differs from a state table at a commit that it has reached. See `difference`. It blocks.
    pub fn difference_from_state(
        self,
        (history, at): (&History, CommitId),
        (copy, schema): (Batches, &SchemaRef),
    ) -> Result<Batches> {
        let key = SortKey::new(schema, history.shape.options.key.clone())?;
        let known = with_schema(history.rows_at(at)?, schema);
        Ok(difference(known, sort(copy, key.clone(), &self.store.state, &self.store.stop)?, key))
    }

    /// The same for a dump, which may have no key twice. With no `history`, all its rows are new. It blocks.
    pub fn difference_of_dump(
        self,
        (history, at): (Option<&History>, CommitId),
        (dump, schema): (Batches, &SchemaRef),
        key: Vec<usize>,
    ) -> Result<Batches> {
        let key = SortKey::new(schema, history.map_or(key, |own| own.shape.options.key.clone()))?;
        let known = match history {
            Some(history) => with_schema(history.check_complete(at, None).and_then(|()| history.rows_at(at))?, schema),
            None => Box::new(std::iter::empty()),
        };
        let dump = sort(dump, key.clone(), &self.store.state, &self.store.stop)?;
        Ok(difference(known, with_unique_keys(dump, key.clone()), key))
    }

    /// The same for some columns of a register, of which `key` are places. It blocks.
    pub fn difference_from_events(
        self,
        (register, columns, key): (&Arc<Table>, &[usize], &[usize]),
        (copy, schema): (Batches, &SchemaRef),
    ) -> Result<Batches> {
        let (store, key) = (self.store, SortKey::new(schema, key.to_vec())?);
        let reading = Reading::new(columns, Position::end_of(CommitId(0)), store.head().commit, &store.stop);
        let mut events = store.tables().events(register).read(reading)?;
        let known = with_schema(generate(move || Ok(events()?.map(|rows| rows.batch))), schema);
        let known = sort(known, key.clone(), &store.state, &store.stop)?;
        Ok(difference(known, sort(copy, key.clone(), &store.state, &store.stop)?, key))
    }
}

fn with_schema(batches: Batches, schema: &SchemaRef) -> Batches {
    let schema = schema.clone();
    map(batches, move |batch| {
        let columns = batch.columns().iter().zip(schema.fields());
        let columns = columns.map(|(values, field)| arrow::compute::cast(values, field.data_type()));
        Ok(relabel(&columns.collect::<Result<Vec<_>, _>>()?, &schema, batch.num_rows())?)
    })
}
