//! One connection to PostgreSQL: logging in, simple queries, and the messages of a copy.
//!
//! General clients cannot ask for replication. `pgwire-replication` can, but has no `COPY`, buffers by count and not by size, and
//! links a second library for cryptography.

use std::fmt::Display;
use std::time::Duration;

use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::limits::Limits;
use asofdb_sql::context::sources::Access;
use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use super::address::{Address, Encryption};

const CONNECT_TIME_MAX: Duration = Duration::from_secs(15);
const READ_BYTES: usize = 128 << 10;
const HEADER_BYTES: usize = 5;
/// Bytes come as two digits each.
pub(super) const MESSAGE_BYTES_MAX: usize = 2 * Limits::ROW_BYTES_MAX;
const KEPT_OF_CUT_BYTES: usize = 64;
/// They fix how values are written, and what names mean. With row security off, a policy gives an error and not fewer rows.
const SETTINGS: [(&str, &str); 13] = [
    ("application_name", "asofdb"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "3"),
    ("search_path", "pg_catalog"),
    ("row_security", "off"),
    ("jit", "off"),
    ("default_transaction_read_only", "off"),
    ("default_transaction_isolation", "read committed"),
    ("wal_sender_timeout", "30s"),
];
const NO_TIMEOUTS: &str = "SELECT current_setting('server_version_num'), count(set_config(name, '0', false)) FROM pg_settings
    WHERE name IN ('statement_timeout', 'lock_timeout', 'idle_in_transaction_session_timeout', 'idle_session_timeout', 'transaction_timeout')";

type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(super) fn broken(cause: impl Display) -> Error {
    Error::new(ErrorKind::Unavailable, format!("The connection to the source broke: {cause}."))
}

pub(super) fn garbled() -> Error {
    broken("it sent what is not PostgreSQL's protocol")
}

pub(super) struct Message {
    pub tag: u8,
    pub body: Bytes,
    /// It was too large, and this is only its start.
    pub is_cut: bool,
}

impl Message {
    /// One that ends only its statement is of the kind `Precondition`.
    pub(super) fn error(&self) -> Error {
        let field = |code: u8| {
            let found = self.body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[code]));
            String::from_utf8_lossy(found.unwrap_or_default())
        };
        let is_refusal =
            field(b'V') == "ERROR" || ["28", "3D", "42"].iter().any(|class| field(b'C').starts_with(class));
        let kind = if is_refusal { ErrorKind::Precondition } else { ErrorKind::Unavailable };
        Error::new(kind, format!("PostgreSQL says: {}. {}", field(b'M').trim_end_matches('.'), field(b'D')).trim_end())
    }
}

pub(super) struct Reader {
    socket: ReadHalf<Socket>,
    buffer: BytesMut,
    /// What is left of a message that was cut.
    to_skip: usize,
    /// A longer silence counts as a lost connection.
    pub patience: Duration,
}

impl Reader {
    /// Whether a part of the next message has come.
    pub(super) fn has_more(&self) -> bool {
        !self.buffer.is_empty()
    }

    /// Nothing is lost if the future is dropped.
    pub(super) async fn next(&mut self) -> Result<Message> {
        loop {
            let skipped = self.to_skip.min(self.buffer.len());
            self.buffer.advance(skipped);
            self.to_skip -= skipped;
            let mut wanted = HEADER_BYTES;
            if let [tag, a, b, c, d, ..] = self.buffer[..] {
                let length = (u32::from_be_bytes([a, b, c, d]) as usize).checked_sub(4).ok_or_else(garbled)?;
                let kept = if length > MESSAGE_BYTES_MAX { KEPT_OF_CUT_BYTES } else { length };
                wanted += kept;
                if self.buffer.len() >= wanted {
                    self.buffer.advance(HEADER_BYTES);
                    self.to_skip = length - kept;
                    return Ok(Message { tag, body: self.buffer.split_to(kept).freeze(), is_cut: kept < length });
                }
            }
            // Messages share the buffer that they came in, so it is used up before another is taken.
            if self.buffer.capacity() < wanted {
                self.buffer.reserve((wanted - self.buffer.len()).max(READ_BYTES));
            }
            let read = timeout(self.patience, self.socket.read_buf(&mut self.buffer)).await;
            if read.map_err(|_| broken(format!("it was silent for {:?}", self.patience)))?.map_err(broken)? == 0 {
                return Err(broken("it was closed"));
            }
        }
    }
}

pub(super) struct Writer(WriteHalf<Socket>);

impl Writer {
    pub(super) async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut bytes = BytesMut::new();
        write(&mut bytes).map_err(|_| Error::invalid("A name or a password for PostgreSQL has a NUL in it."))?;
        self.0.write_all(&bytes).await.map_err(broken)?;
        self.0.flush().await.map_err(broken)
    }
}

pub(super) struct Connection {
    pub reader: Reader,
    pub writer: Writer,
    /// Such as 150004.
    pub version: u32,
    /// A statement has been sent, and its end not read yet.
    is_busy: bool,
}

async fn open(address: &Address) -> Result<Socket> {
    let Address { host, port, encryption, .. } = address;
    let unreachable = |cause| Error::new(ErrorKind::Unavailable, format!("Cannot reach {host}:{port}: {cause}."));
    let mut socket = TcpStream::connect((host.as_str(), *port)).await.map_err(unreachable)?;
    socket.set_nodelay(true).map_err(broken)?;
    if *encryption == Encryption::Disable {
        return Ok(Either::Left(socket));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(broken)?;
    let refusal = |message: String| Error::new(ErrorKind::Precondition, message);
    match socket.read_u8().await.map_err(broken)? {
        b'S' => {
            let name = host.clone().try_into().map_err(|_| Error::invalid(format!("{host} is no host's name.")))?;
            let secured = address.connector()?.connect(name, socket).await.map_err(|cause| {
                refusal(format!(
                    "Cannot use TLS with {host}: {cause}. Add ?sslrootcert=FILE to the URL for its authority, or ?sslmode=require to check no certificate."
                ))
            });
            Ok(Either::Right(Box::new(secured?)))
        }
        b'N' if *encryption == Encryption::Prefer => Ok(Either::Left(socket)),
        b'N' => Err(refusal(format!(
            "{host} has no TLS. Switch that on, or add ?sslmode=disable to the URL for plain text."
        ))),
        _ => Err(garbled()),
    }
}

impl Connection {
    /// One for replication runs SQL too.
    pub(super) async fn open(source: Access<'_>, is_for_replication: bool, patience: Duration) -> Result<Self> {
        let address = Address::parse(&source.settings.url)?;
        let connect = async {
            let (socket, writer) = tokio::io::split(open(&address).await?);
            let reader = Reader { socket, buffer: BytesMut::new(), to_skip: 0, patience };
            let mut connection = Self { reader, writer: Writer(writer), version: 0, is_busy: false };
            let own = [("user", address.user.as_str()), ("database", &address.database)];
            let all = own.into_iter().chain(SETTINGS).chain(is_for_replication.then_some(("replication", "database")));
            connection.writer.send(|bytes| frontend::startup_message(all, bytes)).await?;
            connection.log_in(&address.user, source.password).await?;
            connection.version = connection.value(NO_TIMEOUTS).await?.parse().map_err(|_| garbled())?;
            Ok(connection)
        };
        let silent = format!("Cannot reach {}:{}: it does not answer.", address.host, address.port);
        timeout(CONNECT_TIME_MAX, connect).await.map_err(|_| Error::new(ErrorKind::Unavailable, silent))?
    }

    async fn log_in(&mut self, user: &str, password: Option<&str>) -> Result<()> {
        let password = || {
            let advice = "Give it in the URL, as 'password', or by 'password-env'. An approver gives password => '…'.";
            password
                .map(str::as_bytes)
                .ok_or_else(|| Error::invalid(format!("PostgreSQL asks for a password. {advice}")))
        };
        // It is there until the server has proved that it knows the password too.
        let mut exchange = None;
        loop {
            let mut message = self.reader.next().await?;
            let request = match message.tag {
                b'E' => return Err(message.error()),
                b'Z' => return Ok(()),
                b'R' => message.body.try_get_i32().map_err(|_| garbled())?,
                _ => continue,
            };
            match (request, &mut exchange) {
                (0, None) => {}
                (3, None) => {
                    let password = password()?;
                    self.writer.send(|bytes| frontend::password_message(password, bytes)).await?;
                }
                (5, None) => {
                    let salt = message.body[..].try_into().map_err(|_| garbled())?;
                    let hash = md5_hash(user.as_bytes(), password()?, salt);
                    self.writer.send(|bytes| frontend::password_message(hash.as_bytes(), bytes)).await?;
                }
                (10, None) => {
                    let scram = exchange.insert(ScramSha256::new(password()?, ChannelBinding::unsupported()));
                    self.writer
                        .send(|bytes| frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), bytes))
                        .await?;
                }
                (11, Some(scram)) => {
                    scram.update(&message.body).map_err(broken)?;
                    self.writer.send(|bytes| frontend::sasl_response(scram.message(), bytes)).await?;
                }
                (12, Some(scram)) => {
                    scram.finish(&message.body).map_err(broken)?;
                    exchange = None;
                }
                _ => {
                    return Err(Error::unsupported(
                        "PostgreSQL asks for a login by neither a password nor a certificate.",
                    ));
                }
            }
        }
    }

    /// It first reads past the rest of the last statement's rows.
    pub(super) async fn send(&mut self, sql: &str) -> Result<()> {
        while self.is_busy {
            self.next_row().await?;
        }
        self.is_busy = true;
        self.writer.send(|bytes| frontend::query(sql, bytes)).await
    }

    /// The next row of a query or a copy, or `None` at its end. After a statement's error, it is ready for the next.
    pub(super) async fn next_row(&mut self) -> Result<Option<Message>> {
        let mut failure = None;
        loop {
            let message = self.reader.next().await.map_err(|lost| failure.clone().unwrap_or(lost))?;
            match message.tag {
                b'D' | b'd' => return Ok(Some(message)),
                b'E' => failure = Some(message.error()),
                b'Z' => {
                    self.is_busy = false;
                    return failure.map_or(Ok(None), Err);
                }
                _ => {}
            }
        }
    }

    /// NULL is empty text.
    pub(super) async fn rows(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.send(sql).await?;
        let mut rows = Vec::new();
        while let Some(Message { mut body, .. }) = self.next_row().await? {
            let count = body.try_get_u16().map_err(|_| garbled())?;
            let values = (0..count).map(|_| {
                let length = body.try_get_i32().ok()?.max(0) as usize;
                String::from_utf8((length <= body.len()).then(|| body.split_to(length))?.into()).ok()
            });
            rows.push(values.collect::<Option<_>>().ok_or_else(garbled)?);
        }
        Ok(rows)
    }

    pub(super) async fn row<const N: usize>(&mut self, sql: &str) -> Result<[String; N]> {
        let mut row = self.rows(sql).await?.pop().ok_or_else(garbled)?;
        row.truncate(N);
        row.try_into().map_err(|_| garbled())
    }

    pub(super) async fn value(&mut self, sql: &str) -> Result<String> {
        self.row(sql).await.map(|[value]| value)
    }

    pub(super) async fn run(&mut self, sql: &str) -> Result<()> {
        self.rows(sql).await.map(drop)
    }
}
