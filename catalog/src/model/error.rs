//! One error type, sorted by what the caller should do next.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use parquet::errors::ParquetError;

use super::ids::CommitId;
use super::table::Table;

/// What nearly every function of the server gives.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as it decides what the caller does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The request is wrong, and will be wrong again.
    Invalid,
    NotFound,
    AlreadyExists,
    /// Something else must change first, such as a dependant or a connection setting.
    Precondition,
    /// A state table's stored query can no longer be planned, so it takes no more events.
    Stalled,
    /// Another commit got there first. Retrying is safe.
    Conflict,
    Unsupported,
    /// A limit was reached.
    Exhausted,
    Unauthenticated,
    /// The principal is known, and lacks the right.
    Denied,
    Cancelled,
    TimedOut,
    /// Storage failed or the server is stopping. Nothing was committed.
    Unavailable,
    /// The commit may or may not have happened.
    OutcomeUnknown,
    /// A bug, or damaged data.
    Internal,
}

/// A message for the user, and its kind.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    is_damage: bool,
    is_for_lack_of_rights: bool,
    /// More to say, which may quote values from the tables that this one is derived from.
    cause: Option<Arc<(Arc<Table>, String, String)>>,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            is_damage: false,
            is_for_lack_of_rights: kind == ErrorKind::Denied,
            cause: None,
        }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Internal, message)
    }

    pub fn denied(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Denied, message)
    }

    pub fn exhausted(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Exhausted, message)
    }

    pub fn unauthenticated(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unauthenticated, message)
    }

    pub fn panicked() -> Self {
        Self::internal("The request hit a bug in the server, which its log shows. Other requests are unaffected.")
    }

    pub fn stopping() -> Self {
        Self::new(ErrorKind::Unavailable, "The server is shutting down.")
    }

    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::new(ErrorKind::Unavailable, format!("Cannot use {}: {cause}", path.display()))
    }

    pub(crate) fn retired(table: impl Display, horizon: CommitId) -> Self {
        Self::invalid(format!(
            "The history of {table} before commit {horizon} was retired. It can be read from that commit on."
        ))
    }

    /// Whether the same request would fail again, with storage and memory in order.
    pub fn is_about_the_request(&self) -> bool {
        use ErrorKind::{AlreadyExists, Invalid, NotFound, Precondition, Unsupported};
        matches!(self.kind, Invalid | NotFound | AlreadyExists | Precondition | Unsupported)
    }

    /// For those who may read all that `table` is made of, `detailed` takes the place of `vague` in the message.
    pub(crate) fn with_cause_for_readers_of(self, table: Arc<Table>, vague: &str, detailed: String) -> Self {
        Self { cause: Some(Arc::new((table, vague.to_owned(), detailed))), ..self }
    }

    /// Puts its cause into the message, if `reads_sources` says so of the table that has it.
    pub fn with_cause(mut self, reads_sources: impl FnOnce(&Table) -> bool) -> Self {
        if let Some((_, vague, detailed)) = self.cause.take().as_deref().filter(|cause| reads_sources(&cause.0)) {
            self.message = self.message.replacen(vague, detailed, 1);
        }
        self
    }

    pub(crate) fn into_damage(self) -> Self {
        Self { is_damage: true, ..self }
    }

    /// Whether stored data is missing or changed, so that waiting will not help.
    pub fn is_damage(&self) -> bool {
        self.is_damage
    }

    /// For an error that must not tell its reader that a right was lacking.
    pub fn into_refusal(self) -> Self {
        Self { is_for_lack_of_rights: true, ..self }
    }

    pub fn is_refusal(&self) -> bool {
        self.is_for_lack_of_rights
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts what was being done in front of the cause.
    pub fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    fn from_arrow(error: &ArrowError) -> Self {
        match error {
            ArrowError::ExternalError(inner) => Self::from_foreign(inner.as_ref()),
            ArrowError::IoError(..) => Self::new(ErrorKind::Unavailable, error.to_string()),
            ArrowError::ParquetError(_) => Self::internal(error.to_string()),
            ArrowError::MemoryError(_) => Self::new(ErrorKind::Exhausted, error.to_string()),
            ArrowError::OffsetOverflowError(_) => Self::exhausted("A batch of rows would hold more than 2 GiB."),
            _ => Self::invalid(in_sql_words(&error.to_string())),
        }
    }

    fn from_datafusion(error: &DataFusionError) -> Self {
        use DataFusionError as Cause;
        match error {
            Cause::Context(_, inner) | Cause::Diagnostic(_, inner) => Self::from_datafusion(inner),
            Cause::Shared(inner) => Self::from_datafusion(inner),
            Cause::Collection(all) if !all.is_empty() => Self::from_datafusion(&all[0]),
            Cause::External(inner) => Self::from_foreign(inner.as_ref()),
            Cause::ArrowError(inner, _) => Self::from_arrow(inner),
            Cause::ParquetError(inner)
                if let ParquetError::External(inner) = &**inner
                    && inner.is::<Self>() =>
            {
                Self::from_foreign(inner.as_ref())
            }
            Cause::SQL(inner, _) => Self::invalid(inner.to_string()),
            Cause::Plan(_) | Cause::SchemaError(..) | Cause::Execution(_) | Cause::Configuration(_) => {
                Self::invalid(in_sql_words(&error.message()))
            }
            Cause::NotImplemented(_) => Self::unsupported(in_sql_words(&error.message())),
            Cause::ResourcesExhausted(cause) => Self::new(
                ErrorKind::Exhausted,
                format!("The query needs more memory than its limit, or --memory, allows. {cause}"),
            ),
            Cause::IoError(_) | Cause::ObjectStore(_) => Self::new(ErrorKind::Unavailable, error.message()),
            // Its own message asks for a report to DataFusion.
            Cause::Internal(cause) => Self::internal(in_sql_words(cause)),
            _ => Self::internal(error.message()),
        }
    }

    fn from_foreign(error: &(dyn std::error::Error + 'static)) -> Self {
        if let Some(ours) = error.downcast_ref::<Self>() {
            ours.clone()
        } else if let Some(inner) = error.downcast_ref() {
            Self::from_datafusion(inner)
        } else {
            // Functions wrap the errors of their libraries, such as a bad regular expression.
            Self::invalid(error.to_string())
        }
    }
}

/// For work that goes on without a stalled table.
pub fn unless_stalled<T>(outcome: Result<T>) -> Result<()> {
    outcome.map(drop).or_else(|error| if error.kind == ErrorKind::Stalled { Ok(()) } else { Err(error) })
}

/// Arrow and DataFusion name types as Rust does.
pub(crate) fn in_sql_words(message: &str) -> String {
    const NAMES: [(&str, &str); 21] = [
        ("BinaryView", "JSON"),
        ("LargeBinary", "UUID"),
        ("Utf8View", "VARCHAR"),
        ("LargeUtf8", "VARCHAR"),
        ("Utf8", "VARCHAR"),
        ("UInt64", "BIGINT"),
        ("Int64", "BIGINT"),
        ("Int32", "INTEGER"),
        ("Int16", "SMALLINT"),
        ("Int8", "TINYINT"),
        ("Float64", "DOUBLE"),
        ("Float32", "REAL"),
        ("Decimal128", "DECIMAL"),
        ("Date32", "DATE"),
        ("Time64(µs)", "TIME"),
        ("Timestamp(µs)", "TIMESTAMP"),
        ("Timestamp(µs, ", "TIMESTAMPTZ("),
        ("Timestamp(ns)", "TIMESTAMP"),
        ("Interval(MonthDayNano)", "INTERVAL"),
        ("List(", "LIST("),
        (", field: 'element'", ""),
    ];
    NAMES.iter().fold(message.to_owned(), |message, (theirs, ours)| message.replace(theirs, ours))
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        Self::from_datafusion(&error)
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(Box::new(error))
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::from_arrow(&error)
    }
}

impl From<datafusion::sql::sqlparser::parser::ParserError> for Error {
    fn from(error: datafusion::sql::sqlparser::parser::ParserError) -> Self {
        let text = error.to_string();
        Self::invalid(format!("Syntax error: {}", text.trim_start_matches("sql parser error: ")))
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::new(ErrorKind::Unavailable, format!("The catalog database failed: {error}"))
    }
}

impl From<iceberg::Error> for Error {
    fn from(error: iceberg::Error) -> Self {
        Self::internal(format!("Iceberg metadata: {error}"))
    }
}

impl From<paimon::Error> for Error {
    fn from(error: paimon::Error) -> Self {
        Self::internal(format!("Paimon metadata: {error}"))
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::internal(format!("Stored metadata is damaged: {error}"))
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_panic() { Self::panicked() } else { Self::stopping() }
    }
}
