//! A transaction that may also carry out proposals and erase.

use std::sync::Arc;

use asofdb_catalog::commit::Change;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};

use super::{Arguments, Procedure, Procedures};
use crate::decision_trail::decide::CarryOut;
use crate::erase::{self, Erasing, Reach, Request};
use crate::parse::{Call, Step};
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::write::{Transaction, Written};

/// The steps of one commit.
pub(crate) struct Script<'a> {
    procedures: &'a Procedures,
    job: &'a Arc<Job>,
    transaction: Transaction<'a>,
    carry_out: CarryOut,
    erasing: Erasing,
}

impl<'a> Script<'a> {
    pub(crate) fn begin(
        procedures: &'a Procedures,
        caller: &Caller,
        parameters: Option<Parameters>,
        job: &'a Arc<Job>,
    ) -> Result<Self> {
        let transaction = Transaction::begin(&procedures.trail.context, caller, parameters, job)?;
        Ok(Self { procedures, job, transaction, carry_out: CarryOut::default(), erasing: Erasing::default() })
    }

    fn arguments(&mut self, call: &Call) -> Result<Arguments> {
        Procedure::arguments(call, &self.transaction.scope().clone(), self.transaction.parameter_types())
    }

    pub(crate) async fn run(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::Write(write) => self.transaction.run(write).await,
            Step::CarryOut(call) => {
                let id = self.arguments(call)?.proposal_id()?;
                self.carry_out(id).await
            }
            Step::Erase(call) => match self.arguments(call)?.erasure()? {
                request if request.is_dry_run => {
                    Err(Error::invalid("A script gives no rows, so it has no dry run. Send that call by itself."))
                }
                request => self.erase(&request).await.map(drop),
            },
        }
    }

    /// Finds the types of the steps' parameters, without running them.
    pub(crate) async fn prepare(mut self, steps: &[Step]) -> Result<ParameterTypes> {
        for step in steps {
            let noted = match step {
                Step::Write(write) => self.transaction.note_parameters(write).await,
                Step::CarryOut(call) | Step::Erase(call) => self.arguments(call).map(drop),
            };
            // An admin's step may fail here only because an earlier step has not defined its table yet. Others cannot define
            // any.
            if !self.job.principal.is_admin() {
                noted?;
            }
        }
        Ok(std::mem::take(self.transaction.parameter_types()))
    }

    pub(super) async fn erase(&mut self, request: &Request) -> Result<Reach> {
        self.erasing.add(&self.procedures.trail, self.transaction.scope(), self.job, request).await
    }

    pub(super) async fn carry_out(&mut self, proposal_id: i64) -> Result<()> {
        let (context, first_seq) = (&self.procedures.trail.context, self.transaction.next_seq());
        let row = self.carry_out.add(context, &self.job.principal, proposal_id, first_seq).await?;
        self.transaction.push(Change::Append(row));
        Ok(())
    }

    /// After an erasure, it returns once no file holds the erased values.
    pub(crate) async fn commit(self, is_serializable: bool) -> Result<Written> {
        let Self { procedures, job, mut transaction, carry_out, erasing } = self;
        let is_erasure = !erasing.is_empty();
        if is_erasure {
            erasing
                .into_changes(&procedures.trail.context)
                .await?
                .into_iter()
                .for_each(|change| transaction.push(change));
        }
        let (lock, carried) =
            job.guard(carry_out.confirm(&procedures.trail, &job.principal, is_serializable)).await?.unzip();
        let written = transaction.commit_if_unchanged(is_serializable, carried.into_iter().collect()).await?;
        drop(lock);
        if let Some(commit) = written.commit.filter(|_| is_erasure) {
            erase::finish(&procedures.eraser).await.map_err(|error| {
                let message = format!(
                    "Commit {commit} made the erasure, but some files still hold the values: {error} The server keeps trying, and system.erasures shows when it is done."
                );
                Error::new(ErrorKind::OutcomeUnknown, message)
            })?;
        }
        Ok(written)
    }
}
