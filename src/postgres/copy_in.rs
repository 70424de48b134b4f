//! `COPY … FROM STDIN`: the client's rows as one ingest.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringBuilder};
use arrow::datatypes::{Field, Fields, Schema};
use asofdb_catalog::model::column::Column;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::limits::Limits;
use asofdb_sql::parse::postgres::{CopyFormat, CopyKind};
use asofdb_sql::semantics::postgres::PostgresType;
use asofdb_sql::write::ingest::{IfExists, Ingest};
use bytes::{Buf, BytesMut};
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::connection::Connection;
use super::values::{for_column, text_of};
use super::wire::malformed;
use crate::copy_text::unescaped;

pub(super) const BINARY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const BATCH_BYTES: usize = 1 << 20;

/// A row's fields, and the bytes that it took. `None` if its end has yet to come.
type Row<'a> = Option<(Vec<Option<Cow<'a, [u8]>>>, usize)>;

/// Turns the client's bytes, however they are cut, into batches.
struct Decoder<'a> {
    format: &'a CopyFormat,
    columns: &'a [Column],
    input: BytesMut,
    /// The input is not read again before it has this much, so that one long row costs no more than its length.
    wanted_bytes: usize,
    /// The rows so far, with any header.
    row_count: usize,
    has_begun: bool,
    has_ended: bool,
}

impl Connection {
    /// Gives the number of rows.
    pub(super) async fn copy_in(
        &mut self,
        name: (Option<String>, String),
        names: &[String],
        format: &CopyFormat,
    ) -> Result<i64> {
        let (engine, caller) = (self.engine.clone(), self.caller()?);
        let columns = engine.columns_to_write(&caller, name.clone(), names).await?;
        let mut decoder = Decoder::new(format, &columns);
        let (schema, (sender, receiver)) = (decoder.batch(&mut decoder.builders())?.schema(), mpsc::channel(1));
        self.begin_copy(b'G', format, columns.len());
        self.wire.flush().await?;
        let batches = ReceiverStream::new(receiver).boxed();
        let ingest = Ingest {
            schema: name.0,
            table: name.1,
            create_if_missing: false,
            if_exists: IfExists::Append,
            columns: schema,
            batches,
            origin: Default::default(),
        };
        let bytes_max = self.bytes_max(&caller);
        let feed = async move {
            // The end of the stream would commit, so every failure is sent as one.
            let outcome = self.feed(&mut decoder, &sender, bytes_max).await;
            if let Err(error) = outcome {
                let _ = sender.send(Err(error)).await;
            }
        };
        Ok(tokio::join!(engine.ingest(&caller, ingest), feed).0?.rows)
    }

    async fn feed(
        &mut self,
        decoder: &mut Decoder<'_>,
        sender: &mpsc::Sender<Result<RecordBatch>>,
        bytes_max: impl Fn(u8) -> usize,
    ) -> Result<()> {
        loop {
            let (tag, mut body) = tokio::select! {
                biased;
                () = sender.closed() => return Ok(()),
                reason = self.watch.interruption() => return Err(reason),
                message = self.wire.next(&bytes_max) => message?,
            };
            match tag {
                b'd' => decoder.input.extend_from_slice(&body.0),
                b'c' | b'H' | b'S' => {}
                b'f' => {
                    return Err(Error::new(
                        ErrorKind::Cancelled,
                        format!("The client gave the COPY up: {}", body.text()?),
                    ));
                }
                _ => return Err(malformed("it came in the middle of a COPY")),
            }
            while let Some(batch) = decoder.next(tag == b'c')? {
                let _ = sender.send(Ok(batch)).await;
            }
            if tag == b'c' {
                return Ok(());
            }
        }
    }
}

impl<'a> Decoder<'a> {
    fn new(format: &'a CopyFormat, columns: &'a [Column]) -> Self {
        let input = BytesMut::new();
        Self { format, columns, input, wanted_bytes: BATCH_BYTES, row_count: 0, has_begun: false, has_ended: false }
    }

    fn builders(&self) -> Vec<StringBuilder> {
        self.columns.iter().map(|_| StringBuilder::new()).collect()
    }

    fn batch(&self, texts: &mut [StringBuilder]) -> Result<RecordBatch> {
        let each = self.columns.iter().zip(texts).map(|(column, texts)| {
            for_column(&texts.finish(), &column.kind)
                .map_err(|error| error.context(format!("The column {}", column.name)))
        });
        let values = each.collect::<Result<Vec<ArrayRef>>>()?;
        let fields = self
            .columns
            .iter()
            .zip(&values)
            .map(|(column, own)| Field::new(&column.name, own.data_type().clone(), true));
        Ok(RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Fields>())), values)?)
    }

    fn wrong(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(format!("Row {} of the COPY {problem}", self.row_count + 1))
    }

    /// Passes over what comes before the rows.
    fn begin(&mut self) -> Result<()> {
        let length = match (self.format.kind, self.input.strip_prefix(BINARY_SIGNATURE)) {
            (CopyKind::Binary, Some([0, 0, 0, 0, 0, 0, 0, 0, ..])) => BINARY_SIGNATURE.len() + 8,
            (CopyKind::Binary, _) => return Err(self.wrong("does not follow the header of the binary format.")),
            _ => usize::from(self.input.starts_with(BYTE_ORDER_MARK)) * BYTE_ORDER_MARK.len(),
        };
        self.input.advance(length);
        self.has_begun = true;
        Ok(())
    }

    /// `None` until more has come. `is_last` says that no more will.
    fn next(&mut self, is_last: bool) -> Result<Option<RecordBatch>> {
        if self.input.len() < self.wanted_bytes && !is_last {
            return Ok(None);
        }
        if !self.has_begun {
            self.begin()?;
        }
        let (mut texts, mut used) = (self.builders(), 0);
        let kinds: Vec<PostgresType> =
            self.columns.iter().map(|column| PostgresType::of(&column.kind.declared())).collect();
        while used < BATCH_BYTES.min(self.input.len()) {
            let rest = &self.input[used..];
            let row =
                if self.format.kind == CopyKind::Binary { binary_row(rest) } else { line(rest, self.format, is_last) };
            let Some((fields, length)) = row else {
                match rest.len() {
                    _ if is_last => return Err(self.wrong("is cut short, or has a quote that is not closed.")),
                    ..=Limits::ROW_BYTES_MAX => break,
                    _ => return Err(self.wrong(format!("has more than {} MiB.", Limits::ROW_BYTES_MAX >> 20))),
                }
            };
            if self.has_ended {
                return Err(self.wrong("comes after the mark of its end."));
            }
            self.has_ended = fields.is_empty();
            let is_row = !(self.has_ended || self.format.has_header && self.row_count == 0);
            if is_row && fields.len() != kinds.len() {
                return Err(self.wrong(format!("has {} values, and {} are due.", fields.len(), kinds.len())));
            }
            for ((field, kind), texts) in fields.iter().zip(&kinds).zip(&mut texts).filter(|_| is_row) {
                let text = field.as_deref().map(|bytes| text_of(bytes, *kind, self.format.kind == CopyKind::Binary));
                texts.append_option(text.transpose().map_err(|error| self.wrong(format!("cannot be read: {error}")))?);
            }
            (used, self.row_count) = (used + length, self.row_count + 1);
        }
        self.input.advance(used);
        self.wanted_bytes = if used == 0 { 2 * self.input.len() } else { BATCH_BYTES };
        (used > 0).then(|| self.batch(&mut texts)).transpose()
    }
}

/// The mark of the end has no fields.
fn binary_row(input: &[u8]) -> Row<'_> {
    let (mut rest, mut fields) = (input, Vec::new());
    for _ in 0..rest.try_get_i16().ok()? {
        let length = usize::try_from(rest.try_get_i32().ok()?).ok();
        let (field, after) = rest.split_at_checked(length.unwrap_or(0))?;
        fields.push(length.map(|_| field.into()));
        rest = after;
    }
    Some((fields, input.len() - rest.len()))
}

/// A row of the text format or of CSV. The mark of the end has no fields.
fn line<'a>(input: &'a [u8], format: &CopyFormat, is_last: bool) -> Row<'a> {
    let (is_csv, mut is_quoted) = (format.kind == CopyKind::Csv, false);
    let (mut fields, mut start, mut place) = (Vec::new(), 0, 0);
    let field = |written: &'a [u8]| {
        (written != format.null.as_bytes()).then(|| if is_csv { unquoted(written, format) } else { unescaped(written) })
    };
    let length = loop {
        match input[place.min(input.len())..] {
            [] | [b'\r'] if !is_last => return None,
            [] if is_quoted => return None,
            [] => break 0,
            [b'\\', _, ..] if !is_csv => place += 1,
            [escape, next, ..] if is_quoted && escape == format.escape && [format.quote, escape].contains(&next) => {
                place += 1
            }
            [byte, ..] if is_csv && byte == format.quote => is_quoted = !is_quoted,
            _ if is_quoted => {}
            [b'\r', b'\n', ..] => break 2,
            [b'\r' | b'\n', ..] => break 1,
            [byte, ..] if byte == format.delimiter => {
                fields.push(field(&input[std::mem::replace(&mut start, place + 1)..place]))
            }
            _ => {}
        }
        place += 1;
    };
    fields.extend((input[..place] != *b"\\.").then(|| field(&input[start..place])));
    Some((fields, place + length))
}

fn unquoted<'a>(written: &'a [u8], format: &CopyFormat) -> Cow<'a, [u8]> {
    if !written.contains(&format.quote) {
        return written.into();
    }
    let (mut text, mut bytes, mut is_quoted) = (Vec::new(), written.iter().copied().peekable(), false);
    while let Some(byte) = bytes.next() {
        match bytes.next_if(|next| is_quoted && byte == format.escape && [format.quote, byte].contains(next)) {
            Some(escaped) => text.push(escaped),
            None if byte == format.quote => is_quoted = !is_quoted,
            None => text.push(byte),
        }
    }
    text.into()
}
