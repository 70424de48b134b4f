//! The one place where errors get their SQLSTATE codes.

use asofdb_catalog::model::error::{Error, ErrorKind};

pub(super) const OTHER_COLUMNS: &str = "The statement now gives other columns than it announced. Prepare it again.";

/// Clients tell more cases apart than our kinds do. Each of these has a code of its own if its message has these words.
const REFINEMENTS: [(ErrorKind, &str, &str); 29] = [
    (ErrorKind::Invalid, "Syntax error", "42601"),
    (ErrorKind::Invalid, "breaks PostgreSQL's protocol", "08P01"),
    (ErrorKind::Invalid, "is not UTF-8", "22021"),
    (ErrorKind::Invalid, "There is no column", "42703"),
    (ErrorKind::Invalid, "has no column", "42703"),
    (ErrorKind::Invalid, "There is no function", "42883"),
    (ErrorKind::Invalid, "There is no setting", "42704"),
    (ErrorKind::Invalid, "No transaction is open", "25P01"),
    (ErrorKind::Invalid, "cannot be NULL", "23502"),
    (ErrorKind::Invalid, "by zero", "22012"),
    (ErrorKind::Invalid, "Arithmetic overflow", "22003"),
    (ErrorKind::Invalid, "must be in GROUP BY", "42803"),
    (ErrorKind::Invalid, "is ambiguous, as several", "42702"),
    (ErrorKind::Invalid, "gave more than one row", "21000"),
    (ErrorKind::Invalid, "Cannot cast", "22P02"),
    (ErrorKind::Invalid, "does not fit", "22P02"),
    (ErrorKind::Invalid, "of the COPY", "22P04"),
    (ErrorKind::NotFound, "There is no table", "42P01"),
    (ErrorKind::NotFound, "was dropped", "42P01"),
    (ErrorKind::NotFound, "There is no schema", "3F000"),
    (ErrorKind::NotFound, "There is no database", "3D000"),
    (ErrorKind::NotFound, "There is no cursor", "34000"),
    (ErrorKind::NotFound, "There is no prepared", "26000"),
    (ErrorKind::NotFound, "There is no savepoint", "3B001"),
    (ErrorKind::Precondition, "The transaction has failed", "25P02"),
    (ErrorKind::Precondition, "READ ONLY", "25006"),
    (ErrorKind::Precondition, "writes are refused", "25006"),
    (ErrorKind::Precondition, "transaction", "25001"),
    (ErrorKind::TimedOut, "transaction-idle", "25P03"),
];

pub(super) fn sqlstate(error: &Error) -> &'static str {
    let message = error.to_string();
    let refined = REFINEMENTS.iter().find(|(kind, words, _)| *kind == error.kind() && message.contains(words));
    match error.kind() {
        _ if let Some((.., code)) = refined => code,
        ErrorKind::Invalid => "22023",
        ErrorKind::NotFound => "42704",
        ErrorKind::AlreadyExists => "42P07",
        ErrorKind::Precondition | ErrorKind::Stalled => "55000",
        ErrorKind::Conflict => "40001",
        ErrorKind::Unsupported => "0A000",
        ErrorKind::Exhausted => "53400",
        ErrorKind::Unauthenticated => "28P01",
        ErrorKind::Denied => "42501",
        ErrorKind::Cancelled | ErrorKind::TimedOut => "57014",
        ErrorKind::Unavailable => "57P03",
        ErrorKind::OutcomeUnknown => "40003",
        ErrorKind::Internal => "XX000",
    }
}
