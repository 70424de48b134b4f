//! Messages as they cross the socket.

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::errors::{OTHER_COLUMNS, sqlstate};
use crate::net::listen::Socket;

/// Of a message that holds no SQL and no values.
pub(super) const SMALL_BYTES_MAX: usize = 10_000;
const READ_BYTES: usize = 16 << 10;
/// More than this is sent without waiting for the end of the reply.
const OUTPUT_BYTES: usize = 64 << 10;
const HEADER_BYTES: usize = 5;

/// A socket with its buffers.
pub(super) struct Wire {
    pub socket: Socket,
    input: BytesMut,
    output: Vec<u8>,
    /// The socket has failed, or the next message cannot be found.
    pub is_broken: bool,
}

/// What a message holds after its length.
pub(super) struct Body(pub Bytes);

pub(super) fn malformed(what: &str) -> Error {
    Error::invalid(format!("The message breaks PostgreSQL's protocol: {what}."))
}

fn closed() -> Error {
    Error::new(ErrorKind::Cancelled, "The client has closed the connection.")
}

pub(super) fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| Error::invalid("The text is not UTF-8. Set the client's encoding to UTF8."))
}

impl Body {
    pub(super) fn take(&mut self, count: usize) -> Result<Bytes> {
        (count <= self.0.len()).then(|| self.0.split_to(count)).ok_or_else(|| malformed("it ends too soon"))
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.take(N).map(|mut own| own.copy_to_slice(&mut bytes)).and(Ok(bytes))
    }

    pub(super) fn i16(&mut self) -> Result<i16> {
        self.array().map(i16::from_be_bytes)
    }

    pub(super) fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub(super) fn i64(&mut self) -> Result<i64> {
        self.array().map(i64::from_be_bytes)
    }

    pub(super) fn text(&mut self) -> Result<String> {
        let end = self.0.iter().position(|byte| *byte == 0).ok_or_else(|| malformed("a text has no end"))?;
        Ok(utf8(&self.0.split_to(end + 1)[..end])?.to_owned())
    }

    /// A length, and as many bytes. `None` is NULL.
    pub(super) fn value(&mut self) -> Result<Option<Bytes>> {
        match self.i32()? {
            -1 => Ok(None),
            length => self.take(length as u32 as usize).map(Some),
        }
    }

    /// A count, and as many items.
    pub(super) fn list<T>(&mut self, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.i16()? as u16).map(|_| item(self)).collect()
    }
}

pub(super) fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend(text.bytes().filter(|byte| *byte != 0).chain([0]));
}

/// Writes what `fill` gives, after its length plus `extra`.
pub(super) fn put_sized(out: &mut Vec<u8>, extra: usize, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.put_i32(0);
    fill(out);
    let length = (out.len() - start - 4 + extra) as i32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

impl Wire {
    pub(super) fn new(socket: Socket) -> Self {
        Self { socket, input: BytesMut::new(), output: Vec::new(), is_broken: false }
    }

    fn broken(&mut self, error: Error) -> Error {
        self.is_broken = true;
        error
    }

    /// It can be dropped at any time.
    async fn read_more(&mut self) -> Result<()> {
        self.input.reserve(READ_BYTES);
        match self.socket.read_buf(&mut self.input).await {
            Ok(1..) => Ok(()),
            _ => Err(self.broken(closed())),
        }
    }

    /// Ends if the client leaves. A client that sends much ahead is not read until its turn.
    pub(super) async fn until_closed(&mut self) -> Error {
        while self.input.len() < OUTPUT_BYTES {
            if let Err(error) = self.read_more().await {
                return error;
            }
        }
        std::future::pending().await
    }

    /// The tag of the next message, which stays where it is.
    pub(super) async fn peek(&mut self) -> Result<u8> {
        while self.input.len() < HEADER_BYTES {
            self.read_more().await?;
        }
        Ok(self.input[0])
    }

    /// A message's tag and body. `bytes_max` gives the limit for each tag. It can be dropped at any time.
    pub(super) async fn next(&mut self, bytes_max: impl Fn(u8) -> usize) -> Result<(u8, Body)> {
        let tag = self.peek().await?;
        let Some(length) = ((&self.input[1..]).get_u32() as usize).checked_sub(4) else {
            return Err(self.broken(malformed("its length is too small")));
        };
        if length > bytes_max(tag) {
            return Err(self.broken(Error::exhausted(format!("Such a message may have {} bytes.", bytes_max(tag)))));
        }
        while self.input.len() < HEADER_BYTES + length {
            self.read_more().await?;
        }
        self.input.advance(HEADER_BYTES);
        let body = Body(self.input.split_to(length).freeze());
        if length > OUTPUT_BYTES {
            // The rest would keep the large buffer alive.
            self.input = BytesMut::from(&self.input[..]);
        }
        Ok((tag, body))
    }

    pub(super) fn send(&mut self, tag: u8, fill: impl FnOnce(&mut Vec<u8>)) {
        self.output.push(tag);
        put_sized(&mut self.output, 4, fill);
    }

    pub(super) fn send_empty(&mut self, tag: u8) {
        self.send(tag, |_| {});
    }

    pub(super) fn complete(&mut self, tag: &str) {
        self.send(b'C', |out| put_text(out, tag));
    }

    /// `severity` is `WARNING`, `ERROR` or `FATAL`.
    pub(super) fn report(&mut self, severity: &str, error: &Error) {
        self.send(if matches!(severity, "WARNING" | "NOTICE") { b'N' } else { b'E' }, |out| {
            let message = error.to_string();
            for (field, text) in [(b'S', severity), (b'V', severity), (b'C', sqlstate(error)), (b'M', &message)] {
                out.push(field);
                put_text(out, text);
            }
            // By this routine's name, drivers know to prepare the statement again.
            if message == OTHER_COLUMNS {
                out.push(b'R');
                put_text(out, "RevalidateCachedQuery");
            }
            out.push(0);
        });
    }

    pub(super) fn is_full(&self) -> bool {
        self.output.len() >= OUTPUT_BYTES
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        let sent = async {
            self.socket.write_all(&self.output).await?;
            self.socket.flush().await
        };
        let outcome = sent.await;
        self.output.clear();
        self.output.shrink_to(2 * OUTPUT_BYTES);
        outcome.map_err(|_| self.broken(closed()))
    }
}
