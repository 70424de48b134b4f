//! A transaction that may also carry out proposals and erase.

use std::collections::BTreeSet;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::ids::CommitId;

use super::{Arguments, Procedure, Procedures};
use crate::decision_trail::carry_out::carry_out;
use crate::decision_trail::closing::close_lapsed;
use crate::erase::{self, Erasing, Reach, Request, TrailReach};
use crate::parse::{Call, Step};
use crate::session::Caller;
use crate::session::jobs::Job;
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::write::{Transaction, Written};

/// The steps of one commit.
pub(crate) struct Script<'a> {
    procedures: &'a Procedures,
    job: &'a Arc<Job>,
    pub transaction: Transaction<'a>,
    /// The proposals that it carries out.
    pub carried_out: Vec<i64>,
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
        Ok(Self { procedures, job, transaction, carried_out: Vec::new(), erasing: Erasing::default() })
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
                request => Box::pin(self.erase(&request)).await.map(drop),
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
            // A step may fail here only because an earlier step has not defined its table yet.
            if !self.job.principal.may_create_anywhere() {
                noted?;
            }
        }
        Ok(std::mem::take(self.transaction.parameter_types()))
    }

    pub(super) async fn erase(&mut self, request: &Request) -> Result<Reach> {
        self.erasing.add(&self.procedures.trail, self.transaction.scope(), self.job, request).await
    }

    /// Finds what the erasures so far take from the trail.
    pub(super) async fn reach_the_trail(&mut self) -> Result<TrailReach> {
        self.erasing.reach_the_trail(&self.procedures.trail).await
    }

    pub(super) fn also_in(&self) -> BTreeSet<String> {
        let definitions = self.procedures.trail.context.store().head().definitions;
        let tables = self.erasing.also_in.iter().filter_map(|id| definitions.version(*id, CommitId::LATEST));
        tables.map(|(_, table)| table.name.to_string()).collect()
    }

    pub(crate) async fn carry_out(&mut self, id: i64) -> Result<()> {
        if self.carried_out.contains(&id) {
            return Err(Error::invalid(format!("This script carries out proposal {id} twice.")));
        }
        self.carried_out.push(id);
        self.transaction.finish_rows().await?;
        Box::pin(carry_out(&self.procedures.trail, self.job, &mut self.transaction, id)).await
    }

    /// After an erasure, it returns once no file holds the erased values.
    pub(crate) async fn commit(mut self, is_serializable: bool) -> Result<Written> {
        self.job.guard(Box::pin(self.reach_the_trail())).await?;
        let Self { procedures, mut transaction, erasing, .. } = self;
        let is_erasure = !erasing.is_empty();
        if is_erasure {
            Box::pin(erasing.add_to(&procedures.trail.context, &mut transaction)).await?;
        }
        let written = transaction.commit(is_serializable).await?;
        if is_erasure
            || written.commit == Some(procedures.trail.context.store().head().definitions.last_dropped_principal())
        {
            // The commit stands whatever happens here, and the trail's upkeep tries again.
            Box::pin(close_lapsed(&procedures.trail)).await.unwrap_or_else(|error| tracing::error!("{error}"));
        }
        if let Some(commit) = written.commit.filter(|_| is_erasure) {
            Box::pin(erase::finish(&procedures.eraser)).await.map_err(|error| {
                let message = format!(
                    "Commit {commit} made the erasure, but some files still hold the values: {error} The server keeps trying, and system.erasures shows when it is done."
                );
                Error::new(ErrorKind::OutcomeUnknown, message)
            })?;
        }
        Ok(written)
    }
}
