//! Reads the files of `load` and `import`, as people and their programs save them. It all blocks.
//!
//! Text is read twice. The first time finds how each column spells its numbers and dates, so that no value is guessed at
//! by itself, and a file that stays ambiguous is refused before anything is sent.
//!
//! | Module | Job |
//! |---|---|
//! | `input`, `encoding` | Bytes: standard input, gzip and character sets |
//! | `source`, `parquet`, `avro`, `text` | A file's columns and rows, whatever its format |
//! | `csv`, `dialect`, `header`, `quoting`, `unnamed` | CSV's records, and how a file lays them out |
//! | `workbook`, `sheet`, `cells` | A workbook's sheet, its rows, and what each cell means |
//! | `lines` | The rows of CSV, JSON and sheets, before they have types |
//! | `numbers`, `dates` | One value's spelling |
//! | `survey`, `readings`, `spelling`, `respell` | A column's spelling: gathered, decided and applied |
//! | `new_columns`, `guess`, `strays` | The types of a new register |
//! | `losses`, `microseconds`, `leaves` | What a value would lose in its column, at any depth |

mod avro;
mod cells;
mod csv;
mod dates;
mod dialect;
mod encoding;
mod guess;
mod header;
pub(crate) mod input;
pub(crate) mod leaves;
mod lines;
mod losses;
mod microseconds;
pub(crate) mod new_columns;
mod numbers;
mod parquet;
mod quoting;
mod readings;
mod respell;
mod sheet;
pub(crate) mod source;
mod spelling;
mod strays;
mod survey;
mod text;
mod unnamed;
mod workbook;

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::timezone::Tz;
use asofdb_catalog::model::column::{Column, UTC};
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum};
use encoding_rs::Encoding;

use crate::process::Failure;
use source::Source;

type Result<T, E = Failure> = std::result::Result<T, E>;

const BATCH_ROWS_MAX: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;
const COLUMNS_MAX: usize = 10_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Csv,
    Json,
    Parquet,
    Avro,
    Xlsx,
}

/// The flags that settle what a file leaves open.
#[derive(Args, Clone)]
#[command(next_help_heading = "Reading files")]
pub(crate) struct Reading {
    /// The zone of times that have no offset, such as Europe/Oslo
    #[arg(long, env = "ASOFDB_TIME_ZONE", value_name = "ZONE", default_value = UTC, value_parser = zone)]
    pub time_zone: String,
    /// Whether one and a half is 1.5 or 1,5
    #[arg(long, env = "ASOFDB_DECIMAL", value_enum)]
    decimal: Option<numbers::Mark>,
    /// Whether 03/04/26 begins with the day, the month or the year
    #[arg(long, env = "ASOFDB_DATE_ORDER", value_enum)]
    date_order: Option<dates::Order>,
    /// The character set of text that is not UTF-8 and has no byte-order mark, such as windows-1252
    #[arg(long, env = "ASOFDB_ENCODING", value_name = "NAME", value_parser = encoding)]
    encoding: Option<&'static Encoding>,
    /// The separator of a CSV file: one character, or tab
    #[arg(long, env = "ASOFDB_DELIMITER", value_name = "CHARACTER", value_parser = delimiter)]
    delimiter: Option<u8>,
    /// Whether quotes enclose the fields of a CSV file
    #[arg(long, env = "ASOFDB_QUOTING", value_enum)]
    quoting: Option<csv::Quoting>,
    /// How many lines are above the header of a CSV file or a sheet
    #[arg(long, env = "ASOFDB_SKIP", value_name = "LINES")]
    skip: Option<u64>,
    /// The names of the columns of a CSV file or a sheet that has no header
    #[arg(long, env = "ASOFDB_COLUMNS", value_name = "NAME,…", value_delimiter = ',')]
    columns: Vec<String>,
    /// Columns of the files that are not loaded
    #[arg(long, env = "ASOFDB_SKIP_COLUMNS", value_name = "COLUMN,…", value_delimiter = ',')]
    skip_columns: Vec<String>,
    /// The sheet of a workbook that has several
    #[arg(long, env = "ASOFDB_SHEET", value_name = "NAME")]
    sheet: Option<String>,
    /// More text that means NULL
    #[arg(long = "null", env = "ASOFDB_NULL", value_name = "TEXT", allow_hyphen_values = true)]
    nulls: Vec<String>,
    /// Columns of a new register that hold text, though some or all of it looks like numbers or dates
    #[arg(long = "text", env = "ASOFDB_TEXT", value_name = "COLUMN,…", value_delimiter = ',')]
    texts: Vec<String>,
    /// Columns that hold numbers, though some look like codes, as 007 does
    #[arg(long = "number", env = "ASOFDB_NUMBER", value_name = "COLUMN,…", value_delimiter = ',')]
    numbers: Vec<String>,
    /// Round times that have more than six digits of a second
    #[arg(long, env = "ASOFDB_ROUND_TIMES", value_parser = BoolishValueParser::new())]
    round_times: bool,
    /// In CSV, take off a ' that keeps a spreadsheet from running a formula. With =false, text is raw
    #[arg(long, env = "ASOFDB_UNESCAPE_FORMULAS", value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    unescape_formulas: bool,
    /// The format, if a file's start and name do not show it
    #[arg(long, env = "ASOFDB_FILE_FORMAT", value_enum)]
    file_format: Option<Format>,
}

impl Reading {
    fn is_number(&self, column: &str) -> bool {
        is_among(&self.numbers, column) && !self.is_text(column)
    }

    fn is_text(&self, column: &str) -> bool {
        is_among(&self.texts, column)
    }

    pub(crate) fn is_skipped(&self, column: &str) -> bool {
        is_among(&self.skip_columns, column)
    }

    /// A misspelled name would leave its column to be guessed at, or loaded. `existing` are the register's columns.
    pub(crate) fn check_names(&self, sources: &[Source], existing: &[Column]) -> Result<()> {
        let columns: Vec<&str> = sources.iter().flat_map(Source::names).collect();
        let mut skipped = self.skip_columns.clone();
        skipped.retain(|name| Source::find_column(existing, name).is_none());
        let is_absent = |name: &&String| !columns.iter().any(|column| is_among(std::slice::from_ref(*name), column));
        for (flag, names) in [("--text", &self.texts), ("--number", &self.numbers), ("--skip-columns", &skipped)] {
            if let Some(name) = names.iter().find(is_absent) {
                return Err(format!(
                    "{flag} names {}, and no file has that column. They have {}.",
                    shown(name),
                    columns.join(", ")
                )
                .into());
            }
        }
        Ok(())
    }
}

/// The crates that read Parquet and workbooks panic on some damage.
fn carefully<T, E: std::fmt::Display>(work: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "it is damaged.")?;
    outcome.map_err(|cause| format!("it is cut short or damaged: {cause}").into())
}

fn is_among(names: &[String], column: &str) -> bool {
    names.iter().any(|name| source::column_for(&[name.as_str()], column).is_some())
}

fn zone(name: &str) -> Result<String, &'static str> {
    name.parse::<Tz>().map(|_| name.to_owned()).map_err(|_| "write it like Europe/Oslo or +02:00")
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("write it like utf-8, utf-16le, windows-1250 or shift_jis")
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"\\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("write one ASCII character, or tab"),
    }
}

/// A value, as a message shows it.
fn shown(text: &str) -> String {
    text.chars().take(80).collect::<String>().escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}

/// A name or a value, as it is typed after a flag in a shell.
fn argument(text: &str) -> String {
    let is_plain = text.chars().all(|character| character.is_alphanumeric() || "_-.".contains(character));
    if is_plain { shown(text) } else { format!("'{}'", shown(text).replace('\'', "'\\''")) }
}
