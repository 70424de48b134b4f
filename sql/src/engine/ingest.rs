//! Rows that arrive as a stream, and not in a statement.

use std::sync::Arc;

use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::rights::Principal;
use futures::TryFutureExt;
use futures::future::BoxFuture;

use super::Engine;
use super::open::Open;
use super::permit::permit;
use crate::parse::Name;
use crate::parse::kind::StatementKind;
use crate::procedure::script::Script;
use crate::session::Caller;
use crate::session::jobs::Unlisted;
use crate::write::events::Events;
use crate::write::ingest::Ingest;
use crate::write::{Transaction, Written};

enum Work {
    Ingest(Ingest),
    Events(Events),
    /// The state table of a first dump, with its key.
    Derive(Name, Vec<String>),
}

impl Engine {
    /// The columns that `names` are, or else all that a write can give. It fails where an ingest would be refused.
    pub async fn columns_to_write(
        &self,
        caller: &Caller,
        (schema, table): (Option<String>, String),
        names: &[String],
    ) -> Result<Vec<Column>> {
        self.check_may_ingest(&caller.principal).and(self.check_takes_writes(caller))?;
        let Unlisted(job) = &Unlisted::new(self.store(), &caller.principal);
        let mut transaction = Transaction::begin(&self.context, caller, None, job)?;
        self.look_at_open(caller, |gathered| transaction.look_from(gathered)).await;
        let name = Name { schema, table };
        transaction
            .columns_to_write(&name, names)
            .inspect_err(|error| self.note_refused_rows(&caller.principal, &name.table, error))
    }

    pub async fn ingest(self: &Arc<Self>, caller: &Caller, ingest: Ingest) -> Result<Written> {
        let (schema, table) = (ingest.schema.clone(), ingest.table.clone());
        let key = ingest.origin.snapshot.as_ref().filter(|_| ingest.create_if_missing).map(|own| own.key.clone());
        let written = self.take_rows(caller, &table, Work::Ingest(ingest)).await?;
        // If this is cut short, the next dump does it.
        if let Some(key) = key {
            self.take_rows(caller, &table, Work::Derive(Name { schema, table: table.clone() }, key)).await?;
        }
        Ok(written)
    }

    pub async fn append_events(self: &Arc<Self>, caller: &Caller, events: Events) -> Result<Written> {
        self.take_rows(caller, &events.table.clone().unwrap_or("several registers".to_owned()), Work::Events(events))
            .await
    }

    /// Lets a way in refuse a client that may not ingest, before the client has sent all its rows.
    pub fn check_may_ingest(&self, principal: &Principal) -> Result<()> {
        permit(principal, StatementKind::Ingest)
            .inspect_err(|error| self.note_refusal(principal, StatementKind::Ingest.name(), error))
    }

    fn note_refused_rows(&self, principal: &Principal, table: &str, error: &Error) {
        self.context.access_log.note_refusal(
            principal,
            StatementKind::Ingest.name(),
            || format!("-- ingest into {table}"),
            error,
        );
    }

    fn take_rows<'a>(
        self: &'a Arc<Self>,
        caller: &'a Caller,
        table: &'a str,
        rows: Work,
    ) -> BoxFuture<'a, Result<Written>> {
        let work = async move {
            permit(&caller.principal, StatementKind::Ingest).and(self.check_takes_writes(caller))?;
            let mut running = self.context.jobs.start(
                self.store(),
                &caller.principal,
                StatementKind::Ingest,
                format!("-- ingest into {table}").into(),
            )?;
            running.take_turn(self.store()).await?;
            let job = running.job.clone();
            *caller.session.last_job.lock() = Arc::downgrade(&job);
            let take = async |transaction: &mut Transaction<'_>| {
                transaction.finish_rows().await?;
                match rows {
                    Work::Ingest(ingest) => transaction.ingest(ingest).await,
                    Work::Events(events) => transaction.events(events).await,
                    Work::Derive(name, key) => {
                        let name = name.in_schema(&transaction.scope().schema);
                        transaction.derive_dumped(&name, &key).await.map(drop)
                    }
                }
            };
            if let Some(open) = Open::of(&caller.session) {
                let work = async |script: &mut Script<'_>| take(&mut script.transaction).await;
                let ((), written) = self.gather((caller, &open, &job), None, work).await?;
                running.has_succeeded = Some(true);
                return Ok(written);
            }
            let mut transaction = Transaction::begin(&self.context, caller, None, &job)?;
            job.guard(take(&mut transaction)).await?;
            running.give_up_turn();
            transaction.commit(false).await.inspect(|_| running.has_succeeded = Some(true))
        };
        Box::pin(work.inspect_err(|error| self.note_refused_rows(&caller.principal, table, error)))
    }
}
