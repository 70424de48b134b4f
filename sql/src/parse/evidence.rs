//! The table functions that show what a proposal rests on.

/// If the plan of one ends in this column, its rows are in that order, and the query cannot name it.
pub(crate) const PLACE_COLUMN: &str = "#place";

/// One of the table functions of the decision trail.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EvidenceFunction {
    Reads,
    RowsThen,
    RowsNow,
    RowsAtDecision,
    Check,
    CarriedOut,
}

impl EvidenceFunction {
    pub(crate) fn named(name: &str) -> Option<Self> {
        let all = [Self::Reads, Self::RowsThen, Self::RowsNow, Self::RowsAtDecision, Self::Check, Self::CarriedOut];
        all.into_iter().find(|function| function.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Reads => "evidence",
            Self::RowsThen => "evidence_rows",
            Self::RowsNow => "evidence_rows_now",
            Self::RowsAtDecision => "evidence_rows_at_decision",
            Self::Check => "check_proposal",
            Self::CarriedOut => "carried_out_rows",
        }
    }

    pub(crate) fn parameters(self) -> &'static [&'static str] {
        match self {
            Self::Reads | Self::Check | Self::CarriedOut => &["proposal_id"],
            Self::RowsThen | Self::RowsNow | Self::RowsAtDecision => &["proposal_id", "position"],
        }
    }
}
