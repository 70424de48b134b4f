//! The statements that work on the protocol's own messages: cursors, `COPY … TO STDOUT`, and resets.

use std::sync::Arc;

use arrow::array::RecordBatch;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_sql::engine::Engine;
use asofdb_sql::engine::open::TransactionStatus;
use asofdb_sql::parse::Statement;
use asofdb_sql::parse::postgres::{Command, CopyFormat, CopyKind};
use bytes::BufMut;

use super::connection::{Answer, Connection};
use super::copy_in::BINARY_SIGNATURE;
use super::extended::{Portal, no_cursor};
use super::rows::{Rows, put_binary_row};
use super::values::Cells;
use crate::copy_text::escape;

/// A command's query, and the values for it.
type Inner<'a> = (Option<&'a Arc<Statement>>, Option<&'a RecordBatch>);

impl Connection {
    /// `formats` are those of an extended query, whose rows are described apart.
    pub(super) async fn command(&mut self, command: &Command, inner: Inner<'_>, formats: Option<&[i16]>) -> Result<()> {
        self.end_implicit().await?;
        Engine::check_transaction(&self.session)?;
        let tag = match command {
            Command::CopyIn { schema, table, columns, format } => {
                format!("COPY {}", self.copy_in((schema.clone(), table.clone()), columns, format).await?)
            }
            Command::CopyOut { is_whole_table, format, .. } => {
                let mut rows = self.rows_of(inner).await?;
                rows.columns.retain(|column| !(*is_whole_table && SYSTEM_COLUMNS.contains(&&*column.name)));
                format!("COPY {}", self.copy_out(&mut rows, format).await?)
            }
            Command::Declare { name, is_binary, outlives_transaction, .. } => {
                let caller = self.caller()?;
                self.check_room(&caller, name, (self.portals.len(), self.portals.contains_key(name)))?;
                let is_alone = Engine::transaction_status(&self.session) == TransactionStatus::None;
                let cursor = Portal::cursor(self.rows_of(inner).await?, *is_binary, *outlives_transaction || is_alone);
                self.portals.insert(name.clone(), cursor);
                "DECLARE CURSOR".to_owned()
            }
            Command::Fetch { name, count, sends_rows } => {
                // A cursor that fails is gone, so that no later fetch takes that for the end of its rows.
                let mut cursor = self.portals.remove(name).ok_or_else(|| no_cursor(name))?;
                let rows = cursor.rows.as_mut().ok_or_else(|| no_cursor(name))?;
                if *sends_rows && formats.is_none() {
                    self.describe_rows(&rows.columns, &cursor.formats)?;
                }
                let limit = Some((count.unwrap_or(u64::MAX), count.is_none() && rows.is_subscription()));
                let count = match sends_rows {
                    true => self.send_rows(rows, formats.unwrap_or(&cursor.formats), limit).await?,
                    false => self.stream_rows(rows, &[], limit, None).await?,
                };
                self.portals.insert(name.clone(), cursor);
                format!("{} {count}", if *sends_rows { "FETCH" } else { "MOVE" })
            }
            Command::Close(name) => {
                name.iter().try_for_each(|name| self.portals.get(name).map(drop).ok_or_else(|| no_cursor(name)))?;
                self.portals.retain(|own, _| name.as_ref().is_some_and(|name| name != own));
                "CLOSE CURSOR".to_owned()
            }
            Command::Deallocate(name) => {
                self.statements.retain(|own, _| name.as_ref().is_some_and(|name| name != own));
                if name.is_some() { "DEALLOCATE" } else { "DEALLOCATE ALL" }.to_owned()
            }
            Command::DiscardAll if Engine::transaction_status(&self.session) != TransactionStatus::None => {
                return Err(Error::new(ErrorKind::Precondition, "DISCARD ALL cannot run inside a transaction."));
            }
            Command::DiscardAll => {
                (self.statements, self.portals) = Default::default();
                self.session.reset_settings();
                "DISCARD ALL".to_owned()
            }
            Command::CreateIndex => {
                self.wire.report("NOTICE", &Error::unsupported("asofdb needs no index, and has made none."));
                "CREATE INDEX".to_owned()
            }
            Command::Nothing(tag) => (*tag).to_owned(),
        };
        self.wire.complete(&tag);
        Ok(())
    }

    async fn rows_of(&mut self, (query, parameters): Inner<'_>) -> Result<Rows> {
        let no_rows = || Error::internal("A command has no query.");
        match self.run(query.ok_or_else(no_rows)?, parameters, false).await? {
            Answer::Rows(rows) => Ok(rows),
            Answer::Done(_) => Err(no_rows()),
        }
    }

    /// `tag` is that of `CopyInResponse` or of `CopyOutResponse`.
    pub(super) fn begin_copy(&mut self, tag: u8, format: &CopyFormat, width: usize) {
        let is_binary = format.kind == CopyKind::Binary;
        self.wire.send(tag, |out| {
            out.put_u8(is_binary.into());
            out.put_u16(width as u16);
            (0..width).for_each(|_| out.put_u16(is_binary.into()));
        });
    }

    async fn copy_out(&mut self, rows: &mut Rows, format: &CopyFormat) -> Result<u64> {
        self.begin_copy(b'H', format, rows.columns.len());
        let count = if format.kind == CopyKind::Binary {
            // Clients expect the header in the message of the first row.
            let header = parking_lot::Mutex::new([BINARY_SIGNATURE, &[0; 8]].concat());
            let put_row = |cells: &[Cells], row: usize, out: &mut Vec<u8>| {
                out.append(&mut header.lock());
                put_binary_row(cells, row, out);
            };
            let count = self.stream_rows(rows, &[1], None, Some((b'd', &put_row))).await?;
            self.wire.send(b'd', |out| out.extend(header.into_inner().into_iter().chain([0xff; 2])));
            count
        } else {
            if format.has_header {
                self.wire
                    .send(b'd', |out| put_line(rows.columns.iter().map(|own| Some(own.name.as_bytes())), format, out));
            }
            let put_row = |cells: &[Cells], row: usize, out: &mut Vec<u8>| {
                put_line(cells.iter().map(|own| own.get(row)), format, out)
            };
            self.stream_rows(rows, &[], None, Some((b'd', &put_row))).await?
        };
        self.wire.send_empty(b'c');
        Ok(count)
    }
}

fn put_line<'a>(fields: impl Iterator<Item = Option<&'a [u8]>>, format: &CopyFormat, out: &mut Vec<u8>) {
    let CopyFormat { delimiter, quote, null, .. } = format;
    let needs_quotes = |field: &[u8]| {
        [null.as_bytes(), b"\\."].contains(&field)
            || field.iter().any(|byte| [*delimiter, *quote, b'\r', b'\n'].contains(byte))
    };
    for (place, field) in fields.enumerate() {
        out.extend((place > 0).then_some(delimiter));
        match field {
            None => out.extend(null.bytes()),
            Some(field) if format.kind == CopyKind::Text => escape(field, *delimiter, out),
            Some(field) if needs_quotes(field) => {
                out.push(*quote);
                for byte in field {
                    out.extend(
                        [quote, &format.escape].contains(&byte).then_some(format.escape).into_iter().chain([*byte]),
                    );
                }
                out.push(*quote);
            }
            Some(field) => out.extend(field),
        }
    }
    out.push(b'\n');
}
