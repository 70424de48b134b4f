//! Events as Avro or as JSON Lines, in one commit.

use std::io::BufRead;
use std::sync::Arc;

use asofdb_catalog::avro::framing::{AvroReader, Resolution, Resolver, SchemaKey};
use asofdb_catalog::json::{JsonReader, JsonRow, json_texts};
use asofdb_catalog::model::conform::BadValue;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{Table, TableName};
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::Transaction;
use super::ingest::match_columns;
use super::insert::Sink;
use crate::parse::table_name;

const CHUNK_ROWS_MAX: usize = 8192;
const CHUNK_BYTES: usize = 2 << 20;
/// How often the lines may switch registers. To keep the order of events, each switch starts a separate append.
const STRETCHES_MAX: usize = 50_000;

/// Events that came as JSON or Avro, for one commit.
pub struct Events {
    /// The register's name, written as in SQL. Without it, each line of JSON names its own register.
    pub table: Option<String>,
    pub is_avro: bool,
    pub input: Box<dyn BufRead + Send>,
}

/// Rows of JSON that have the same keys, with their line numbers.
#[derive(Default)]
struct Alike {
    keys: Vec<String>,
    lines: Vec<u64>,
    rows: Vec<Vec<Value>>,
}

pub(super) fn column_names(table: &Table) -> Vec<&str> {
    table.user_columns().iter().map(|column| column.name.as_str()).collect()
}

fn read_chunk(reader: &mut JsonReader) -> Result<Vec<(u64, JsonRow)>> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while rows.len() < CHUNK_ROWS_MAX
        && bytes < CHUNK_BYTES
        && let Some(row) = reader.next_row()?
    {
        bytes += reader.row_bytes();
        rows.push(row);
    }
    Ok(rows)
}

fn unwrap(line: u64, JsonRow(mut entries): JsonRow) -> Result<(String, JsonRow)> {
    entries.sort_by(|a, b| b.0.cmp(&a.0));
    match <[_; 2]>::try_from(entries) {
        Ok([(first, Value::String(table)), (second, Value::Object(row))]) if first == "table" && second == "row" => {
            Ok((table, JsonRow(row.into_iter().collect())))
        }
        _ => Err(Error::invalid(format!(
            r#"Line {line} must be like {{"table": "payments", "row": {{…}}}}, as the address names no table."#
        ))),
    }
}

impl Alike {
    async fn push_to(&mut self, sink: &mut Sink) -> Result<()> {
        let (Self { keys, lines, rows }, table) = (std::mem::take(self), sink.table.clone());
        let Some(first) = lines.first() else { return Ok(()) };
        let keys: Vec<&str> = keys.iter().map(String::as_str).collect();
        let matches = match_columns(&table.name, &column_names(&table), &keys)
            .map_err(|error| error.context(format!("Line {first}")))?;
        let (place, mut columns) = (|row: usize| format!("Line {}", lines[row]), Vec::new());
        for (key, column) in
            matches.iter().enumerate().filter_map(|(key, target)| Some((key, &table.columns[(*target)?])))
        {
            let texts = json_texts(&rows.iter().map(|row| &row[key]).collect::<Vec<_>>(), &column.kind);
            columns
                .push(texts.map_err(|(row, problem)| sink.refusal(&BadValue::new(Some(row), column, problem), place))?);
        }
        sink.targets = matches.into_iter().flatten().collect();
        sink.push_placed(&columns, rows.len(), place).await
    }
}

impl Transaction<'_> {
    fn named_register(&self, name: &str) -> Result<Arc<Table>> {
        let as_it_is = TableName { schema: self.scope.schema.clone(), table: name.to_owned() };
        self.register(&table_name(name).map_or(as_it_is, |(schema, table)| TableName {
            schema: schema.unwrap_or_else(|| self.scope.schema.clone()),
            table,
        }))
    }

    pub(crate) async fn events(&mut self, Events { table, is_avro, input }: Events) -> Result<()> {
        match (table.map(|name| self.named_register(&name)).transpose()?, is_avro) {
            (Some(table), true) => self.avro_events(table, input).await,
            (None, true) => {
                Err(Error::invalid("Avro goes into one register. Name it in the address, as in /v1/events/payments."))
            }
            (table, false) => self.json_events(table, JsonReader::new(input)).await,
        }
    }

    pub(super) fn avro_resolver(&self, table: &Table) -> Resolver {
        let (definitions, binding, sender) =
            (self.definitions.clone(), table.contract().cloned(), self.job.principal.clone());
        Box::new(move |key: &SchemaKey| -> Result<Resolution> {
            match (&binding, key) {
                (Some(binding), key) => definitions.contract(&binding.name)?.resolution(binding, key),
                (None, SchemaKey::Embedded(schema)) => schema.as_itself(),
                (None, key) => {
                    let shown =
                        definitions.contracts().filter(|contract| definitions.shows_contract(&sender, &contract.name));
                    let found = shown.flat_map(|contract| &contract.versions).filter(|version| match key {
                        SchemaKey::Id(id) => version.id == *id,
                        // A fingerprint leaves out logical types, so it names a schema only within a contract.
                        _ => false,
                    });
                    let unknown = || {
                        Error::invalid(
                            "The register has no contract, so it takes a container file, or messages with the id of some contract's version.",
                        )
                    };
                    found.last().ok_or_else(unknown)?.schema.as_itself()
                }
            }
        })
    }

    async fn avro_events(&mut self, table: Arc<Table>, input: Box<dyn BufRead + Send>) -> Result<()> {
        let resolver = self.avro_resolver(&table);
        let (mut reader, mut sink) =
            (spawn_blocking(|| AvroReader::open(input, resolver)).await??, self.sink(table.clone(), Vec::new())?);
        loop {
            let batch;
            (batch, reader) = spawn_blocking(move || (reader.next_batch(), reader)).await?;
            let Some(batch) = batch? else { return self.append(sink).await };
            let names: Vec<&str> = batch.schema_ref().fields().iter().map(|field| field.name().as_str()).collect();
            let matches = match_columns(&table.name, &column_names(&table), &names)?;
            let columns: Vec<_> = batch
                .columns()
                .iter()
                .zip(&matches)
                .filter_map(|(values, target)| target.map(|_| values.clone()))
                .collect();
            sink.targets = matches.into_iter().flatten().collect();
            sink.push(&columns, batch.num_rows()).await?;
        }
    }

    async fn json_events(&mut self, table: Option<Arc<Table>>, mut reader: JsonReader) -> Result<()> {
        let mut open =
            table.clone().map(|table| self.sink(table, Vec::new()).map(|sink| (String::new(), sink))).transpose()?;
        loop {
            let (chunk, mut alike);
            ((chunk, reader), alike) =
                (spawn_blocking(move || (read_chunk(&mut reader), reader)).await?, Alike::default());
            let chunk = chunk?;
            let is_last = chunk.is_empty();
            for (line, row) in chunk {
                let (name, JsonRow(entries)) = if table.is_some() { (String::new(), row) } else { unwrap(line, row)? };
                let is_same_table = open.as_ref().is_some_and(|(own, _)| *own == name);
                if let Some((_, sink)) =
                    open.as_mut().filter(|_| !is_same_table || !entries.iter().map(|(key, _)| key).eq(&alike.keys))
                {
                    alike.push_to(sink).await?;
                }
                if !is_same_table {
                    if let Some((_, sink)) = open.take() {
                        self.append(sink).await?;
                    }
                    if self.repeats.len() >= STRETCHES_MAX {
                        return Err(Error::invalid(format!(
                            "The lines may change table {STRETCHES_MAX} times. Send them in several requests."
                        )));
                    }
                    let register = self.named_register(&name).map_err(|error| error.context(format!("Line {line}")))?;
                    open = Some((name, self.sink(register, Vec::new())?));
                }
                let (keys, values) = entries.into_iter().unzip();
                alike.keys = keys;
                alike.lines.push(line);
                alike.rows.push(values);
            }
            match open.take_if(|_| is_last) {
                Some((_, sink)) => return self.append(sink).await,
                None if is_last => return Ok(()),
                None => {}
            }
            if let Some((_, sink)) = &mut open {
                alike.push_to(sink).await?;
            }
        }
    }
}
