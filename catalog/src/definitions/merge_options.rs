//! The merge options of a state table, under Apache Paimon's names, and all that `CREATE` refuses.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Field, Fields};
use arrow::row::{RowConverter, SortField};

use super::paimon_options::PaimonOptions;
use super::reserved_columns::{HIDDEN_COLUMNS, HIDDEN_PREFIX, check_column_name};
use crate::model::column::{Column, ColumnType, SYSTEM_COLUMNS};
use crate::model::error::{Error, Result};
use crate::model::formats::{EXPOSE, Format};
use crate::model::table::refuse_reserved;

/// A query's column of this name holds row kinds. It comes last, and is not part of the table.
pub const KIND_COLUMN: &str = "_kind";
pub const ROW_KIND_OPTION: &str = "rowkind.field";
/// What `FOR SYSTEM_TIME ALL` adds.
pub const VERSION_COLUMNS: [&str; 2] = ["_system_from", "_system_to"];
/// The option that accepts a source whose early events were retired.
pub const FROM_HORIZON: &str = "from-horizon";
/// The same widening as SQL's `sum`.
const SUM_EXTRA_DIGITS: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    Deduplicate,
    FirstRow,
    PartialUpdate,
    Aggregation,
}

/// How a record's value and the stored one give a column's new value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Function {
    Last,
    LastNonNull,
    First,
    FirstNonNull,
    Sum,
    Product,
    Min,
    Max,
    ListAgg { delimiter: String },
    Collect { is_distinct: bool },
    MergeMap,
}

/// How one column of a state table takes a new value.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub function: Function,
    /// The sequence that orders the column.
    pub sequence: Option<usize>,
    /// The column is part of that sequence, and so holds the highest value met.
    pub is_sequence: bool,
    pub ignores_retraction: bool,
}

/// What a `-U` or a `-D` does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum OnRetraction {
    Ignore,
    RemoveRow,
    RetractColumns,
    Refuse,
}

/// How a state table merges its records, as checked from its `WITH` options.
#[derive(Debug)]
pub struct MergeOptions {
    /// One for each column.
    pub(crate) rules: Vec<Rule>,
    /// The indexes of the key columns.
    pub(crate) key: Vec<usize>,
    /// The columns of `sequence.field`, or of each sequence group.
    pub(crate) sequences: Vec<Vec<usize>>,
    pub(crate) has_groups: bool,
    /// Which of the query's columns holds the row kind.
    pub(crate) kind_column: Option<usize>,
    pub(crate) on_update_before: OnRetraction,
    pub(crate) on_delete: OnRetraction,
    /// Reads do not fail for an event that it skipped.
    pub(crate) accepts_skips: bool,
    pub(crate) paimon: PaimonOptions,
}

/// Whether a state table cannot have a column of this name.
pub fn is_reserved_column(name: &str) -> bool {
    let lower = name.to_lowercase();
    let mut names = [&SYSTEM_COLUMNS[..], &HIDDEN_COLUMNS, &VERSION_COLUMNS, &[KIND_COLUMN]].into_iter().flatten();
    names.any(|own| *own == lower) || lower.starts_with(HIDDEN_PREFIX) || check_column_name(name).is_err()
}

impl MergeOptions {
    /// The columns of a state table whose query gives `fields`. Refuses what cannot be merged.
    pub fn columns(fields: &Fields, key: &[String], options: &BTreeMap<String, String>) -> Result<Vec<Column>> {
        refuse_reserved(fields, &[&SYSTEM_COLUMNS[..], &HIDDEN_COLUMNS, &VERSION_COLUMNS].concat())?;
        fields.iter().try_for_each(|field| check_column_name(field.name()))?;
        if let Some(field) = fields.iter().find(|field| field.name().to_lowercase().starts_with(HIDDEN_PREFIX)) {
            refuse_reserved(fields, &[field.name()])?;
        }
        let field = |field: &Arc<Field>| field.as_ref().clone().with_nullable(!key.contains(field.name()));
        let mut columns = Column::from_fields(&fields.iter().map(field).collect())?;
        if let Some(name) =
            options.get(ROW_KIND_OPTION).filter(|name| *name != KIND_COLUMN || fields.find(name).is_some())
        {
            let kind = &columns[index_of(&columns, name).map_err(|error| error.context("'rowkind.field'"))?].kind;
            if *kind != ColumnType::Varchar {
                return Err(Error::invalid(format!("'rowkind.field' names {name}, which is {kind} and not VARCHAR.")));
            }
        }
        columns.retain(|column| column.name != KIND_COLUMN);
        let parsed = Self::parse(&columns, key, options)?;
        for (column, rule) in columns.iter_mut().zip(parsed.rules) {
            if matches!(rule.function, Function::Sum | Function::Product) {
                column.kind = widened(&column.kind);
            }
        }
        Ok(columns)
    }

    pub(crate) fn parse(columns: &[Column], key: &[String], options: &BTreeMap<String, String>) -> Result<Self> {
        let mut reader = Reader { columns, unread: options.clone() };
        if reader.unread.remove(FROM_HORIZON).is_some_and(|value| !["true", "false"].contains(&value.as_str())) {
            return Err(Error::invalid(format!("'{FROM_HORIZON}' is 'true' or 'false'.")));
        }
        reader.unread.remove(EXPOSE).map(|list| Format::of_state(&list)).transpose()?;
        let key = key_indexes(columns, key)?;
        let engine = reader.engine()?;
        let function = match engine {
            Engine::Deduplicate => Function::Last,
            Engine::FirstRow => Function::First,
            Engine::PartialUpdate | Engine::Aggregation => Function::LastNonNull,
        };
        let rule = Rule { function, sequence: None, is_sequence: false, ignores_retraction: false };
        let kind_column = match reader.unread.remove(ROW_KIND_OPTION) {
            Some(name) if name == KIND_COLUMN => Some(columns.len()),
            name => name.map(|name| index_of(columns, &name)).transpose()?,
        };
        let mut parsed = Self {
            rules: vec![rule; columns.len()],
            key,
            sequences: Vec::new(),
            has_groups: false,
            kind_column,
            on_update_before: OnRetraction::Refuse,
            on_delete: OnRetraction::Refuse,
            accepts_skips: match reader.unread.remove("on-error").as_deref() {
                None | Some("fail") => false,
                Some("skip") => true,
                Some(_) => return Err(Error::invalid("'on-error' is 'fail' or 'skip'.")),
            },
            paimon: PaimonOptions::take(&mut reader.unread)?,
        };
        parsed.read_groups(&mut reader, engine)?;
        parsed.read_sequence(&mut reader, engine)?;
        parsed.read_functions(&mut reader, engine)?;
        parsed.read_retractions(&mut reader, engine)?;
        reader.finish().map(|()| parsed)
    }

    /// Whether a key's last record alone makes its row.
    pub(crate) fn keeps_only_last(&self) -> bool {
        let removes =
            self.kind_column.is_none() || [self.on_update_before, self.on_delete] == [OnRetraction::RemoveRow; 2];
        removes && self.sequences.is_empty() && self.rules.iter().all(|rule| rule.function == Function::Last)
    }

    /// Whether a removed row has a sequence to remember, and so must be kept for good.
    pub(crate) fn remembers_removed(&self) -> bool {
        !self.sequences.is_empty()
    }

    fn read_groups(&mut self, reader: &mut Reader, engine: Engine) -> Result<()> {
        let groups = reader.unread.extract_if(.., |option, _| field_option(option, "sequence-group").is_some());
        for (option, ordered) in groups.collect::<Vec<_>>() {
            if engine != Engine::PartialUpdate {
                return Err(Error::invalid(format!("'{option}' needs 'merge-engine' = 'partial-update'.")));
            }
            let sequence = reader.list(&option, field_option(&option, "sequence-group").unwrap_or_default())?;
            for column in reader.list(&option, &ordered)? {
                self.order_by_next_sequence(reader.columns, column, false)?;
                self.rules[column].function = Function::Last;
            }
            self.add_sequence(reader.columns, sequence)?;
            self.has_groups = true;
        }
        // A retraction speaks only for the groups whose sequence it carries.
        self.rules.iter_mut().for_each(|rule| rule.ignores_retraction = self.has_groups && rule.sequence.is_none());
        Ok(())
    }

    fn read_sequence(&mut self, reader: &mut Reader, engine: Engine) -> Result<()> {
        let Some(names) = reader.unread.remove("sequence.field") else { return Ok(()) };
        if engine == Engine::FirstRow || self.has_groups {
            return Err(Error::invalid("'sequence.field' goes with neither 'first-row' nor sequence groups."));
        }
        self.add_sequence(reader.columns, reader.list("sequence.field", &names)?)?;
        self.rules.iter_mut().for_each(|rule| rule.sequence = Some(0));
        Ok(())
    }

    fn add_sequence(&mut self, columns: &[Column], sequence: Vec<usize>) -> Result<()> {
        for column in &sequence {
            if columns[*column].kind.is_nested() || columns[*column].kind == ColumnType::Json {
                return Err(Error::invalid(format!(
                    "{} is nested, so it cannot be a sequence.",
                    columns[*column].name
                )));
            }
            self.order_by_next_sequence(columns, *column, true)?;
            self.rules[*column].function = Function::Last;
        }
        self.sequences.push(sequence);
        Ok(())
    }

    fn order_by_next_sequence(&mut self, columns: &[Column], column: usize, is_sequence: bool) -> Result<()> {
        let (name, rule) = (&columns[column].name, &mut self.rules[column]);
        if self.key.contains(&column) {
            return Err(Error::invalid(format!(
                "{name} is part of the key, so it cannot be in a sequence or its group."
            )));
        }
        if rule.sequence.replace(self.sequences.len()).is_some() {
            return Err(Error::invalid(format!("{name} is named twice among the sequences and their groups.")));
        }
        rule.is_sequence = is_sequence;
        Ok(())
    }

    fn read_functions(&mut self, reader: &mut Reader, engine: Engine) -> Result<()> {
        let default = reader.unread.remove("fields.default-aggregate-function");
        for (index, column) in reader.columns.iter().enumerate() {
            let (name, rule) = (&column.name, &mut self.rules[index]);
            let own = reader.unread.remove(&format!("fields.{name}.aggregate-function"));
            let role =
                if self.key.contains(&index) { Some("the key") } else { rule.is_sequence.then_some("a sequence") };
            let function = match (own, role) {
                (Some(_), Some(role)) => {
                    return Err(Error::invalid(format!("{name} is part of {role}, so it cannot be aggregated.")));
                }
                (own, None) => own.or(default.clone()),
                (None, Some(_)) => None,
            };
            if let Some(function) = function {
                let is_grouped = self.has_groups && rule.sequence.is_some();
                rule.function = reader.function(&function.to_lowercase(), column)?;
                let is_plain_update = engine == Engine::PartialUpdate && rule.function == Function::LastNonNull;
                if engine != Engine::Aggregation && !is_grouped && !is_plain_update {
                    return Err(Error::invalid(format!(
                        "The aggregate of {name} needs 'merge-engine' = 'aggregation', or a sequence group under 'partial-update'."
                    )));
                }
            }
            if role.is_none() && (engine == Engine::Aggregation || self.has_groups) {
                rule.ignores_retraction |= reader.flag(&format!("fields.{name}.ignore-retract"))?;
            }
        }
        Ok(())
    }

    fn read_retractions(&mut self, reader: &mut Reader, engine: Engine) -> Result<()> {
        use OnRetraction::{Ignore, Refuse, RemoveRow, RetractColumns};
        let removes = match engine {
            Engine::PartialUpdate => reader.flag("partial-update.remove-record-on-delete")?,
            Engine::Aggregation => reader.flag("aggregation.remove-record-on-delete")?,
            _ => false,
        };
        let ignores = reader.flag("ignore-delete")?;
        if removes && (ignores || self.has_groups) {
            return Err(Error::invalid(
                "'remove-record-on-delete' goes with neither 'ignore-delete' nor sequence groups.",
            ));
        }
        (self.on_update_before, self.on_delete) = match engine {
            _ if ignores => (Ignore, Ignore),
            Engine::Deduplicate => (RemoveRow, RemoveRow),
            Engine::PartialUpdate if removes => (Ignore, RemoveRow),
            Engine::Aggregation if removes => (RetractColumns, RemoveRow),
            Engine::Aggregation => (RetractColumns, RetractColumns),
            Engine::PartialUpdate if self.has_groups => (RetractColumns, RetractColumns),
            Engine::PartialUpdate | Engine::FirstRow => (Refuse, Refuse),
        };
        Ok(())
    }
}

/// Takes each option as it is used, so that any left over is known to do nothing.
struct Reader<'a> {
    columns: &'a [Column],
    unread: BTreeMap<String, String>,
}

/// The `C` of `fields.C.suffix`.
fn field_option<'a>(option: &'a str, suffix: &str) -> Option<&'a str> {
    option.strip_prefix("fields.")?.strip_suffix(suffix)?.strip_suffix('.')
}

impl Reader<'_> {
    fn engine(&mut self) -> Result<Engine> {
        match self.unread.remove("merge-engine").map(|engine| engine.to_lowercase()).as_deref() {
            None | Some("deduplicate") => Ok(Engine::Deduplicate),
            Some("first-row") => Ok(Engine::FirstRow),
            Some("partial-update") => Ok(Engine::PartialUpdate),
            Some("aggregation") => Ok(Engine::Aggregation),
            Some(other) => Err(Error::invalid(format!(
                "'merge-engine' = '{other}' is not known. Use 'deduplicate', 'first-row', 'partial-update' or 'aggregation'."
            ))),
        }
    }

    fn flag(&mut self, option: &str) -> Result<bool> {
        let parse = |value: String| {
            value
                .to_lowercase()
                .parse()
                .map_err(|_| Error::invalid(format!("'{option}' is 'true' or 'false', not '{value}'.")))
        };
        self.unread.remove(option).map_or(Ok(false), parse)
    }

    fn list(&self, option: &str, names: &str) -> Result<Vec<usize>> {
        let index =
            |name: &str| index_of(self.columns, name.trim()).map_err(|error| error.context(format!("'{option}'")));
        names.split(',').map(index).collect()
    }

    fn function(&mut self, function: &str, column: &Column) -> Result<Function> {
        let (name, kind) = (&column.name, &column.kind);
        let is_number = kind.arrow().is_numeric();
        let is_comparable = |part: &Column| RowConverter::supports_fields(&[SortField::new(part.kind.arrow())]);
        let (parsed, fits) = match function {
            "last_value" => (Function::Last, true),
            "last_non_null_value" => (Function::LastNonNull, true),
            "first_value" => (Function::First, true),
            "first_non_null_value" => (Function::FirstNonNull, true),
            "sum" => (Function::Sum, is_number),
            "product" => (Function::Product, is_number),
            "min" => (Function::Min, !kind.is_nested() && *kind != ColumnType::Json),
            "max" => (Function::Max, !kind.is_nested() && *kind != ColumnType::Json),
            "bool_and" => (Function::Min, *kind == ColumnType::Boolean),
            "bool_or" => (Function::Max, *kind == ColumnType::Boolean),
            "listagg" => {
                let delimiter =
                    self.unread.remove(&format!("fields.{name}.list-agg-delimiter")).unwrap_or(",".to_owned());
                (Function::ListAgg { delimiter }, *kind == ColumnType::Varchar)
            }
            "collect" => {
                let is_distinct = self.flag(&format!("fields.{name}.distinct"))?;
                (Function::Collect { is_distinct }, matches!(kind, ColumnType::List(element) if is_comparable(element)))
            }
            "merge_map" => (Function::MergeMap, matches!(kind, ColumnType::Map { key, .. } if is_comparable(key))),
            _ => {
                return Err(Error::invalid(format!(
                    "The aggregate function '{function}' is not known. There are sum, product, min, max, bool_and, bool_or, last_value, last_non_null_value, first_value, first_non_null_value, listagg, collect and merge_map."
                )));
            }
        };
        if fits {
            Ok(parsed)
        } else {
            Err(Error::invalid(format!("{name} is {kind}, which '{function}' does not take.")))
        }
    }

    fn finish(self) -> Result<()> {
        let Some(option) = self.unread.keys().next() else { return Ok(()) };
        let suffixes = ["aggregate-function", "ignore-retract", "list-agg-delimiter", "distinct"];
        let column = suffixes.iter().find_map(|suffix| field_option(option, suffix));
        if let Some(name) = column {
            index_of(self.columns, name).map_err(|error| error.context(format!("'{option}'")))?;
        }
        Err(Error::invalid(match column.is_some() || option.ends_with(".remove-record-on-delete") {
            true => format!("'{option}' does not apply under this merge engine and aggregate function."),
            false => format!("'{option}' is not an option of a state table."),
        }))
    }
}

fn index_of(columns: &[Column], name: &str) -> Result<usize> {
    columns.iter().position(|column| column.name == name).ok_or_else(|| {
        let names: Vec<&str> = columns.iter().map(|column| column.name.as_str()).collect();
        Error::invalid(format!("The query gives no column {name}. It gives {}.", names.join(", ")))
    })
}

fn key_indexes(columns: &[Column], key: &[String]) -> Result<Vec<usize>> {
    let mut indexes = Vec::new();
    for name in key {
        let index = index_of(columns, name).map_err(|error| error.context("PRIMARY KEY"))?;
        let kind = &columns[index].kind;
        if !kind.can_be_key() {
            return Err(Error::invalid(format!(
                "{name} is {kind}, which cannot be part of a key. Cast it to an exact type."
            )));
        }
        if indexes.contains(&index) {
            return Err(Error::invalid(format!("The key names {name} twice.")));
        }
        indexes.push(index);
    }
    Ok(indexes)
}

fn widened(number: &ColumnType) -> ColumnType {
    match *number {
        ColumnType::Decimal { precision, scale } => {
            ColumnType::Decimal { precision: (precision + SUM_EXTRA_DIGITS).min(38), scale }
        }
        ColumnType::Real | ColumnType::Double => ColumnType::Double,
        _ => ColumnType::BigInt,
    }
}
