//! Flight SQL's calls for transactions. A transaction belongs to its connection, as one that `BEGIN` opens does.
//!
//! Its id only shows that the client believes it open. A prepared statement outlives the one that it was prepared in.

use arrow_flight::sql::{ActionBeginTransactionResult, Command, EndTransaction, ProstMessageExt};
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_sql::engine::Engine;
use asofdb_sql::engine::open::TransactionStatus;
use asofdb_sql::session::Caller;
use bytes::Bytes;
use prost::Message;

use super::statements::new_handle;
use super::{Service, unsupported};

impl Service {
    pub(super) async fn begin_or_end(&self, caller: &Caller, command: Command) -> Result<Option<Vec<u8>>> {
        match command {
            Command::ActionBeginTransactionRequest(_) => {
                self.engine.begin_transaction(caller).await?;
                Ok(Some(ActionBeginTransactionResult { transaction_id: new_handle() }.as_any().encode_to_vec()))
            }
            Command::ActionEndTransactionRequest(request) => {
                let outcome = match request.action() {
                    EndTransaction::Commit => self.engine.commit_transaction(caller).await.map(drop),
                    EndTransaction::Rollback => {
                        Engine::roll_back(caller.session());
                        Ok(())
                    }
                    EndTransaction::Unspecified => {
                        return Err(Error::invalid("Say whether to commit or to roll back."));
                    }
                };
                // After a commit that fails, ADBC begins no new one, and still runs what it had prepared.
                if outcome.is_err() {
                    self.engine.begin_transaction(caller).await?;
                    Engine::fail_transaction(caller.session());
                }
                outcome.map(|()| None)
            }
            other => Err(unsupported(other.type_url())),
        }
    }
}

/// A write must not commit by itself while its client means it for a transaction.
pub(super) fn check_is_open(caller: &Caller, id: Option<&Bytes>) -> Result<()> {
    match (id.filter(|id| !id.is_empty()), Engine::transaction_status(caller.session())) {
        (Some(_), TransactionStatus::None) => Err(Error::new(
            ErrorKind::Precondition,
            "The statement names a transaction, and none is open on this connection. Roll back, or connect again.",
        )),
        _ => Ok(()),
    }
}
