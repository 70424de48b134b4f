//! Runs a write again when another commit has changed what it read.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::store::conflicts::Exclusion;
use futures::FutureExt;

use super::{Engine, Outcome};
use crate::parse::kind::StatementKind;
use crate::parse::{Body, Statement};
use crate::session::Caller;
use crate::session::jobs::Running;
use crate::session::parameters::Parameters;

/// A statement gets this many tries however long each takes, and more while it has not run for `PATIENCE`.
const TRIES: RangeInclusive<usize> = 3..=100;
const PATIENCE: Duration = Duration::from_secs(10);

/// Those that have had no effect when they fail, and whose input is all in the statement.
fn can_be_retried(statement: &Statement, kind: StatementKind) -> bool {
    use StatementKind::{Approve, CarryOut, Propose, Reject, RevokeApproval, Withdraw};
    matches!(statement.body, Body::Write { .. })
        || matches!(kind, Approve | CarryOut | Propose | Reject | RevokeApproval | Withdraw)
}

impl Engine {
    pub(super) async fn run_until_serial(
        self: &Arc<Self>,
        caller: &Caller,
        statement: &Statement,
        parameters: Parameters,
        running: &mut Running,
    ) -> Result<Outcome> {
        let (job, mut tries) = (running.job.clone(), 0);
        loop {
            let began = Instant::now();
            let conflict = match self.run(caller, statement, parameters.clone(), running, None).await {
                Err(error) if error.kind() == ErrorKind::Conflict && can_be_retried(statement, job.kind) => error,
                outcome => return outcome,
            };
            tries += 1;
            if tries >= *TRIES.end() || (tries >= *TRIES.start() && job.started.elapsed() > PATIENCE) {
                let advice = "To copy from a table that keeps changing, read it VERSION AS OF current_commit().";
                return Err(Error::new(
                    ErrorKind::Conflict,
                    format!("{conflict} It was tried {tries} times. {advice}"),
                ));
            }
            job.take_exclusion();
            running.give_up_turn();
            if !caller.principal.is_admin() {
                running.take_turn(self.store()).await?;
            }
            // A slow statement would hold other writers up in vain.
            if began.elapsed() < Exclusion::TIME_MAX {
                let contended = std::mem::take(&mut job.contention.lock().0);
                let exclusion = job.guard(self.store().commits().exclude_others(contended).map(Ok)).await?;
                job.contention.lock().1 = exclusion;
            }
        }
    }
}
