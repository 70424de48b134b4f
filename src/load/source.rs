//! A file's columns and rows, whatever its format.

use arrow::array::ArrayRef;
use asofdb_catalog::json::Misfit;
use asofdb_catalog::model::column::{Column, SYSTEM_COLUMNS};
use asofdb_catalog::model::conform::BadValue;
use asofdb_catalog::model::table::TableName;

use super::avro::AvroFile;
use super::input::Input;
use super::parquet::ParquetFile;
use super::text::TextFile;
use super::{Format, Reading, Result, argument, losses, shown, workbook};

/// The starts of files that cannot be read, and what to do with them.
const OTHERS: [(&[u8], &str); 5] = [
    (b"\xd0\xcf\x11\xe0", "it is an .xls workbook, or has a password. Save it as .xlsx with no password, or as CSV."),
    (b"\x28\xb5\x2f\xfd", "it is compressed with zstd. Decompress it into a pipe, and give - as the file."),
    (b"\xfd7zXZ", "it is compressed with xz. Decompress it into a pipe, and give - as the file."),
    (b"BZh9", "it is compressed with bzip2. Decompress it into a pipe, and give - as the file."),
    (b"\x1f\x8b", "it is compressed twice. Decompress it once."),
];

#[derive(Clone)]
pub(super) enum Contents {
    Text(Box<TextFile>),
    Parquet(ParquetFile),
    Avro(AvroFile),
}

/// An input whose format and columns are known.
#[derive(Clone)]
pub(crate) struct Source {
    pub input: Input,
    pub(super) contents: Contents,
    reading: Reading,
}

/// The rows of a source, a batch at a time.
pub(crate) struct Rows {
    /// For each of the register's columns that the file has, values that `conform` can take.
    pub columns: Vec<Option<ArrayRef>>,
    pub count: usize,
    pub(super) places: Places,
    /// By column name and row, the file's text where it was spelled anew.
    pub(super) spelled: Vec<(String, Vec<(usize, String)>)>,
    /// About how far into the file they end.
    pub bytes_read: u64,
}

pub(super) enum Places {
    Lines(Vec<u64>),
    RowsAfter(usize),
}

impl Places {
    fn of(&self, row: usize) -> String {
        match self {
            Self::Lines(lines) => format!("line {}", lines.get(row).or(lines.last()).unwrap_or(&1)),
            Self::RowsAfter(before) => format!("row {}", before + row + 1),
        }
    }

    pub(super) fn refusal(&self, column: &Column, (row, problem): Misfit) -> String {
        format!("{}: {}.", self.of(row), BadValue::new(None, column, problem))
    }
}

impl Rows {
    pub(crate) fn place(&self, row: usize) -> String {
        self.places.of(row)
    }

    pub(crate) fn refusal(&self, bad: &BadValue) -> String {
        let mut spelled = self.spelled.iter().filter(|(column, _)| column == bad.column()).flat_map(|(_, texts)| texts);
        let text =
            spelled.find(|(row, _)| Some(*row) == bad.row).map(|(_, text)| format!(" The file has '{}'.", shown(text)));
        format!("{}{bad}.{}", bad.row.map(|row| self.place(row) + ": ").unwrap_or_default(), text.unwrap_or_default())
    }
}

/// The column that a header names: in any case, or else whatever it has between its words, if that is only one.
pub(super) fn column_for(columns: &[&str], header: &str) -> Option<usize> {
    let letters = |name: &str| {
        name.to_lowercase()
            .replace(|character: char| character.is_whitespace() || "_-.\u{feff}".contains(character), "")
    };
    let (lower, wanted) = (header.trim().to_lowercase(), letters(header));
    let mut alike = (0..columns.len()).filter(|place| !wanted.is_empty() && letters(columns[*place]) == wanted);
    columns
        .iter()
        .position(|name| name.to_lowercase() == lower)
        .or_else(|| alike.next().filter(|_| alike.next().is_none()))
}

impl Source {
    /// `existing` are the register's columns, or none if it is to be created.
    pub(crate) fn open(mut input: Input, reading: &Reading, existing: &[Column]) -> Result<Self> {
        let mut contents = || -> Result<Contents> {
            let (start, extension) = (input.start(8)?, input.extension());
            if let Some((_, advice)) =
                OTHERS.iter().find(|(magic, _)| start.starts_with(magic) && reading.file_format.is_none())
            {
                return Err((*advice).into());
            }
            let format = reading.file_format.or(match extension.as_str() {
                _ if start.starts_with(b"Obj\x01") => Some(Format::Avro),
                _ if start.starts_with(b"PAR1")
                    && start.iter().any(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace()) =>
                {
                    Some(Format::Parquet)
                }
                _ if start.starts_with(workbook::PART_START) => Some(Format::Xlsx),
                "parquet" => Some(Format::Parquet),
                "avro" => Some(Format::Avro),
                "json" | "jsonl" | "ndjson" => Some(Format::Json),
                _ => None,
            });
            Ok(match format {
                Some(Format::Parquet) => Contents::Parquet(ParquetFile::open(&input)?),
                Some(Format::Avro) => Contents::Avro(AvroFile::open(&input)?),
                Some(Format::Xlsx) => {
                    let sheet;
                    (input, sheet) = workbook::unpack(&input, reading)?;
                    Contents::Text(TextFile::open(&input, reading, existing, (format, Some(sheet)))?.into())
                }
                format => Contents::Text(TextFile::open(&input, reading, existing, (format, None))?.into()),
            })
        };
        let contents = contents().map_err(|error| format!("{}: {error}", input.label))?;
        let source = Self { contents, input, reading: reading.clone() };
        let names = source.names();
        if names.iter().any(|name| reading.is_skipped(name)) && names.iter().all(|name| source.drops(name)) {
            return Err(format!("{}: --skip-columns leaves none of its columns.", source.input.label).into());
        }
        Ok(source)
    }

    /// Whether a column is passed over, as the server's own always are.
    pub(super) fn drops(&self, name: &str) -> bool {
        SYSTEM_COLUMNS.contains(&name.to_lowercase().as_str()) || self.reading.is_skipped(name)
    }

    pub(super) fn names(&self) -> Vec<&str> {
        match &self.contents {
            Contents::Text(file) => file.names.iter().map(String::as_str).collect(),
            Contents::Parquet(ParquetFile { fields, .. }) | Contents::Avro(AvroFile { fields, .. }) => {
                fields.iter().map(|field| field.name().as_str()).collect()
            }
        }
    }

    /// Its format, and then anything unusual about it.
    pub(crate) fn description(&self) -> Vec<String> {
        match &self.contents {
            Contents::Text(file) => [file.format_name().to_owned()].into_iter().chain(file.peculiarities()).collect(),
            Contents::Parquet(_) => vec!["Parquet".to_owned()],
            Contents::Avro(_) => vec!["Avro".to_owned()],
        }
    }

    /// A sentence for standard error, if anything about it is unusual.
    pub(crate) fn remark(&self) -> Option<String> {
        let description = self.description();
        let (format, peculiarities) = description.split_first().filter(|(_, rest)| !rest.is_empty())?;
        Some(format!("{} was read as {format}: {}.", self.input.label, peculiarities.join(", ")))
    }

    pub(crate) fn find_column(columns: &[Column], name: &str) -> Option<usize> {
        column_for(&columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>(), name)
    }

    /// The place among `columns` for each of the file's, unless it is dropped.
    pub(crate) fn targets(&self, table: &TableName, columns: &[Column]) -> Result<Vec<Option<usize>>> {
        let (known, mut targets): (Vec<&str>, _) =
            (columns.iter().map(|column| column.name.as_str()).collect(), Vec::new());
        for name in self.names() {
            let problem = match column_for(&known, name).filter(|_| !self.drops(name)) {
                Some(place) if targets.contains(&Some(place)) => format!("it has two columns named {}", known[place]),
                None if !self.drops(name) => {
                    let way_out = format!("To leave it out, give --skip-columns {}", argument(name));
                    format!("{table} has no column {}. It has {}. {way_out}", shown(name), known.join(", "))
                }
                target => {
                    targets.push(target);
                    continue;
                }
            };
            return Err(format!("{}: {problem}.", self.input.label).into());
        }
        Ok(targets)
    }

    /// `finish` turns each batch into what the caller needs. Its errors get the file's name too.
    pub(crate) fn rows<T, F: FnMut(Rows) -> Result<T> + Send>(
        &self,
        table: &TableName,
        columns: &[Column],
        mut finish: F,
    ) -> Result<impl Iterator<Item = Result<T>> + Send + use<T, F>> {
        let (targets, label) = (self.targets(table, columns)?, self.input.label.clone());
        let named = move |error| format!("{label}: {error}").into();
        let wanted = targets.iter().map(|target| Some(columns[(*target)?].clone())).collect();
        let mut next: Box<dyn FnMut() -> Result<Option<Rows>> + Send> = match &self.contents {
            Contents::Text(file) => Box::new(file.rows(wanted).map_err(&named)?),
            Contents::Parquet(file) => Box::new(file.rows(wanted, &self.reading).map_err(&named)?),
            Contents::Avro(file) => Box::new(file.rows(&self.reading).map_err(&named)?),
        };
        let (columns, reading) = (columns.to_vec(), self.reading.clone());
        let mut reorder = move |rows: Rows| {
            let own = |place| rows.columns[targets.iter().position(|target| *target == Some(place))?].as_ref();
            let checked = columns.iter().enumerate().map(|(place, column)| {
                let checked = own(place).map(|values| losses::check(values, column, &reading)).transpose();
                checked.map_err(|(row, problem)| rows.refusal(&BadValue::new(Some(row), column, problem)))
            });
            finish(Rows { columns: checked.collect::<Result<_, _>>()?, ..rows })
        };
        Ok(std::iter::from_fn(move || next().transpose()).map(move |rows| rows.and_then(&mut reorder).map_err(&named)))
    }
}
