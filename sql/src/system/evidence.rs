//! `system.evidence`: what `evidence()` gives, for every proposal.

use futures::{StreamExt, TryStreamExt};

use super::Kind::{Flag, Number, Text, Texts, Time};
use super::{Kind, Reading, Spec};

/// `evidence()` has all but the first.
pub(crate) const COLUMNS: &[(&str, Kind)] = &[
    ("proposal_id", Number),
    ("position", Number),
    ("read_id", Number),
    ("sql", Text),
    ("parameters", Text),
    ("at_commit", Number),
    ("read_at", Time),
    ("row_count", Number),
    ("is_cut", Flag),
    ("reproduced", Flag),
    ("changed_since", Flag),
    ("erased", Flag),
    ("erased_rows", Number),
    ("changed_at_decision", Flag),
    ("key", Texts),
];

/// The columns for which a read is planned or run again.
pub(super) const CHECKS: [&str; 3] = ["reproduced", "changed_since", "key"];

pub(super) static TABLE: Spec = Spec {
    name: "evidence",
    columns: COLUMNS,
    pages: |Reading { context, reader, point, wanted, skips_checks }| {
        let batches = context.computed.all_evidence(context.clone(), (reader, point), wanted, !skips_checks);
        batches.map_ok(|batch| batch.columns().to_vec()).boxed()
    },
};
