//! What the follower of a source asks of the engine.

use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::source::Settings;
use asofdb_catalog::model::column::UTC;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::TableId;
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName};
use futures::future::BoxFuture;

use super::Engine;
use crate::context::sources::{Lag, Sources};
use crate::decision_trail::tables::record;
use crate::session::Caller;
use crate::session::jobs::Unlisted;
use crate::session::parameters::Parameters;
use crate::write::Transaction;
use crate::write::followed::Layout;
use crate::write::records::{Record, Rejected, Taking};

type Refusals = Vec<(TableName, Error)>;

impl Engine {
    pub fn sources(&self) -> &Sources {
        &self.context.sources
    }

    pub fn lag_of(&self, source: &str, settings: &Settings) -> Lag {
        self.context.lag_of(source, settings)
    }

    fn begin_for_source<'a>(&'a self, Unlisted(job): &'a Unlisted) -> Result<Transaction<'a>> {
        let (caller, parameters) =
            (Caller::with(job.principal.clone(), DEFAULT_SCHEMA, UTC), Parameters::bind(0, None)?);
        Ok(Transaction::begin(&self.context, &caller, Some(parameters), job)?.into_one_of_a_source())
    }

    /// The changes that give tables of a source their registers. Also gives those that cannot have one, and why.
    pub fn lay_out(&self, source: &str, layouts: &[Layout]) -> Result<(Vec<Change>, Refusals)> {
        let job = Unlisted::new(self.store(), &self.store().logins().admin()?);
        let mut transaction = self.begin_for_source(&job)?;
        let refused =
            layouts.iter().filter_map(|own| Some((own.name.clone(), transaction.lay_out(source, own).err()?)));
        let refused = refused.collect();
        Ok((transaction.into_changes(), refused))
    }

    /// The changes that add records to a topic's register, and others to `system.rejected`.
    pub fn take_records<'a>(
        &'a self,
        (records, how): (&'a [&'a Record], &'a Taking),
        rejected: impl FnOnce() -> Vec<Rejected> + Send + 'a,
    ) -> BoxFuture<'a, Result<Vec<Change>>> {
        Box::pin(async move {
            let job = Unlisted::new(self.store(), &self.store().logins().admin()?);
            let mut transaction = self.begin_for_source(&job)?;
            if !records.is_empty() {
                transaction.records(records, how).await?;
            }
            if let rejected @ [_, ..] = &rejected()[..] {
                record(&self.context, &mut transaction, TableId::REJECTED, rejected).await?;
            }
            Ok(transaction.into_changes())
        })
    }

    /// The changes that bring a followed table's state table in line with its register, if any are needed.
    pub fn derive_followed<'a>(&'a self, source: &'a str, table: &'a TableName) -> BoxFuture<'a, Result<Vec<Change>>> {
        Box::pin(async move {
            let job = Unlisted::new(self.store(), &self.store().logins().admin()?);
            let mut transaction = self.begin_for_source(&job)?;
            transaction.derive_followed(source, table).await?;
            Ok(transaction.into_changes())
        })
    }
}
