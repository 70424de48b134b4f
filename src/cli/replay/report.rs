//! Compares a replay's proposals, by kind and subject, with what people decided.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{Write, stdout};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use arrow::json::ReaderBuilder;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::cli::Result;
use crate::cli::output::{count, write_table};

const AGREES: &str = "agrees";
const REPEATS_REJECTION: &str = "repeats_rejection";
const NEW: &str = "new";
const MISSED: &str = "missed";
const AVOIDS_REJECTION: &str = "avoids_rejection";
const OUTCOMES: [&str; 5] = [AGREES, REPEATS_REJECTION, NEW, MISSED, AVOIDS_REJECTION];

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Table,
    Json,
}

#[derive(Deserialize)]
pub(super) struct Proposed {
    kind: String,
    subject: String,
    reason: Option<String>,
}

/// A row of the inbox.
#[derive(Deserialize)]
pub(super) struct Real {
    proposal_id: i64,
    proposer: String,
    kind: String,
    subject: String,
    status: String,
    proposed_commit: i64,
}

impl Real {
    fn is_decided(&self) -> bool {
        ["approved", "rejected"].contains(&self.status.as_str())
    }
}

#[derive(Serialize)]
struct Case {
    outcome: &'static str,
    kind: String,
    subject: String,
    /// At which the replay proposed it, or else at which it was really proposed.
    commit: i64,
    proposal_id: Option<i64>,
    status: Option<String>,
    reason: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Report {
    commits: usize,
    summary: BTreeMap<&'static str, usize>,
    cases: Vec<Case>,
}

impl Report {
    /// `real` is in order. Those from `end` on answer later events, and so cannot be missed.
    pub(super) fn new(agent: &str, commits: usize, proposed: Vec<(i64, Proposed)>, real: &[Real], end: i64) -> Self {
        let mut alike = HashMap::<_, Vec<&Real>>::new();
        real.iter().for_each(|real| alike.entry((real.kind.clone(), real.subject.clone())).or_default().push(real));
        let (mut cases, mut matched) = (Vec::new(), HashSet::new());
        for (commit, Proposed { kind, subject, reason }) in proposed {
            let candidates = alike.get(&(kind.clone(), subject.clone())).into_iter().flatten();
            // A subject can be rejected once and approved later, so each takes the next that is still free.
            let closest = candidates.min_by_key(|real| {
                (
                    !real.is_decided(),
                    matched.contains(&real.proposal_id),
                    real.proposed_commit < commit,
                    real.proposed_commit.abs_diff(commit),
                )
            });
            matched.extend(closest.map(|real| real.proposal_id));
            let status = closest.map(|real| real.status.clone());
            let outcome = match status.as_deref() {
                Some("approved") => AGREES,
                Some("rejected") => REPEATS_REJECTION,
                _ => NEW,
            };
            cases.push(Case {
                outcome,
                kind,
                subject,
                commit,
                proposal_id: closest.map(|real| real.proposal_id),
                status,
                reason,
            });
        }

        // Only proposals of the kinds that this agent makes can count as missed.
        let in_range = || real.iter().filter(|real| real.proposed_commit < end);
        let own_kinds = in_range().filter(|real| real.proposer == agent).map(|real| real.kind.clone());
        let kinds: HashSet<String> = cases.iter().map(|case| case.kind.clone()).chain(own_kinds).collect();
        let left_out = in_range().filter(|real| {
            real.is_decided()
                && !matched.contains(&real.proposal_id)
                && (kinds.is_empty() || kinds.contains(&real.kind))
        });
        cases.extend(left_out.map(|real| Case {
            outcome: if real.status == "approved" { MISSED } else { AVOIDS_REJECTION },
            kind: real.kind.clone(),
            subject: real.subject.clone(),
            commit: real.proposed_commit,
            proposal_id: Some(real.proposal_id),
            status: Some(real.status.clone()),
            reason: None,
        }));
        cases.sort_by_key(|case| case.commit);
        let summary =
            OUTCOMES.map(|outcome| (outcome, cases.iter().filter(|case| case.outcome == outcome).count())).into();
        Self { commits, summary, cases }
    }

    pub(super) fn print(&self, format: Format) -> Result<()> {
        if let Format::Json = format {
            return Ok(writeln!(stdout(), "{}", serde_json::to_string_pretty(self)?)?);
        }
        let columns = ["outcome", "kind", "subject", "commit", "proposal_id", "status"];
        let schema = Arc::new(Schema::new(columns.map(|name| Field::new(name, DataType::Utf8, true)).to_vec()));
        let mut decoder = ReaderBuilder::new(schema.clone()).with_coerce_primitive(true).build_decoder()?;
        decoder.serialize(&self.cases)?;
        write_table(&schema, decoder.flush()?.as_slice())?;
        let totals = OUTCOMES.map(|outcome| format!("{} {outcome}", self.summary.get(outcome).unwrap_or(&0)));
        Ok(writeln!(stdout(), "{}: {}", count(self.commits, "commit"), totals.join(", "))?)
    }
}
