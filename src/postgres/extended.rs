//! The extended query: a statement is parsed, bound to values as a portal, described and executed.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use asofdb_catalog::model::batch::batch_bytes;
use asofdb_catalog::model::error::{Error, ErrorKind, Result};
use asofdb_catalog::model::text_types::{JSON, for_client};
use asofdb_sql::context::Held;
use asofdb_sql::engine::Engine;
use asofdb_sql::parse::Statement;
use asofdb_sql::parse::postgres::Command;
use asofdb_sql::parse::script::split_statements;
use asofdb_sql::semantics::postgres::{PostgresType, oid};
use asofdb_sql::session::Caller;
use bytes::BufMut;
use parking_lot::Mutex;

use super::connection::{Answer, Connection};
use super::rows::{Column, Rows, columns_of, is_binary, zone_of};
use super::values::{Sent, parameter};
use super::wire::{Body, malformed};

/// The type that a client gives a parameter to leave the choice to the server. So does 0.
const UNKNOWN: u32 = 705;

/// What a text turns out to be.
pub(super) enum Subject {
    Empty,
    Statement(Arc<Statement>),
    /// With the query in it.
    Command(Command, Option<Arc<Statement>>),
}

pub(super) struct Prepared {
    subject: Subject,
    /// One for each parameter.
    declared: Vec<Option<PostgresType>>,
    /// Those of the parameters, as their uses show them.
    kinds: Mutex<Option<Vec<DataType>>>,
    /// What the client was last told of the rows. It may rely on that without asking again.
    announced: Mutex<Option<Vec<Column>>>,
}

pub(super) struct Portal {
    /// A cursor has none.
    bound: Option<(Arc<Prepared>, Option<RecordBatch>, Held)>,
    pub formats: Vec<i16>,
    pub rows: Option<Rows>,
    pub outlives_transaction: bool,
}

impl Portal {
    pub(super) fn cursor(rows: Rows, is_binary: bool, outlives_transaction: bool) -> Self {
        Self { bound: None, formats: vec![is_binary.into()], rows: Some(rows), outlives_transaction }
    }
}

impl Prepared {
    /// Whether only its use shows how to read some parameter. JSON may be meant for a struct or a map.
    fn needs_kinds(&self) -> bool {
        self.declared.iter().any(|own| own.is_none_or(|own| own.oid() == oid::JSONB))
    }

    fn statement(&self) -> Option<&Arc<Statement>> {
        match &self.subject {
            Subject::Statement(statement) | Subject::Command(_, Some(statement)) => Some(statement),
            _ => None,
        }
    }
}

pub(super) fn no_cursor(name: &str) -> Error {
    Error::not_found(format!("There is no cursor or portal \"{name}\"."))
}

impl Connection {
    pub(super) async fn subject(&mut self, caller: &Caller, sql: &str) -> Result<Subject> {
        let Some(command) = self.engine.read_text(caller, sql, Command::parse).await? else {
            return match self.engine.parse(caller, sql).await {
                Err(error) if error.kind() == ErrorKind::Invalid && self.is_blank(caller, sql).await? => {
                    Ok(Subject::Empty)
                }
                statement => statement.map(Subject::Statement),
            };
        };
        let (Command::CopyOut { query, .. } | Command::Declare { query, .. }) = &command else {
            return Ok(Subject::Command(command, None));
        };
        match self.engine.parse(caller, query).await? {
            query if query.only_reads() => Ok(Subject::Command(command, Some(query))),
            _ => Err(Error::invalid("A cursor or a COPY takes a query, or SUBSCRIBE.")),
        }
    }

    async fn is_blank(&mut self, caller: &Caller, sql: &str) -> Result<bool> {
        self.engine.read_text(caller, sql, |sql, _| Ok(split_statements(sql).is_empty())).await
    }

    /// Fails if one more statement or portal would be too many, or if its name is taken.
    pub(super) fn check_room(&self, caller: &Caller, name: &str, (count, is_taken): (usize, bool)) -> Result<()> {
        let count_max = self.engine.store().limits().of(&caller.principal).handles;
        match name {
            "" => Ok(()),
            _ if is_taken => Err(Error::new(ErrorKind::AlreadyExists, format!("The name \"{name}\" is in use."))),
            _ if count >= count_max => Err(Error::exhausted(format!(
                "A connection may have {count_max} prepared statements, and as many cursors. Close some."
            ))),
            _ => Ok(()),
        }
    }

    fn prepared(&self, name: &str) -> Result<Arc<Prepared>> {
        let missing = || Error::not_found(format!("There is no prepared statement \"{name}\"."));
        self.statements.get(name).cloned().ok_or_else(missing)
    }

    pub(super) async fn extended(&mut self, caller: Caller, tag: u8, mut body: Body) -> Result<()> {
        let is_of_statement = matches!(tag, b'D' | b'C') && body.array()? == *b"S";
        let name = body.text()?;
        match tag {
            b'P' => self.parse(&caller, name, body).await,
            b'B' => self.bind(&caller, name, body).await,
            b'C' => {
                if is_of_statement {
                    self.statements.remove(&name).map(drop)
                } else {
                    self.portals.remove(&name).map(drop)
                };
                self.wire.send_empty(b'3');
                Ok(())
            }
            b'D' if is_of_statement => self.describe_statement(&*self.prepared(&name)?).await,
            // A portal that fails is gone.
            _ => {
                let mut portal = self.portals.remove(&name).ok_or_else(|| no_cursor(&name))?;
                match tag {
                    b'D' => self.describe_portal(&mut portal).await?,
                    _ => self.execute(&mut portal, u64::try_from(body.i32()?).ok().filter(|count| *count > 0)).await?,
                }
                self.portals.entry(name).or_insert(portal);
                Ok(())
            }
        }
    }

    async fn parse(&mut self, caller: &Caller, name: String, mut body: Body) -> Result<()> {
        self.check_room(caller, &name, (self.statements.len(), self.statements.contains_key(&name)))?;
        let (subject, oids) = (self.subject(caller, &body.text()?).await?, body.list(Body::i32)?);
        let declared = oids.into_iter().map(|oid| match oid as u32 {
            0 | UNKNOWN => Ok(None),
            oid => PostgresType::numbered(oid).map(Some).ok_or_else(|| {
                Error::unsupported(format!(
                    "asofdb has no type {oid} for a parameter. pg_type lists those that it has."
                ))
            }),
        });
        let mut prepared = Prepared {
            subject,
            declared: declared.collect::<Result<_>>()?,
            kinds: None.into(),
            announced: None.into(),
        };
        let count = prepared.statement().map_or(0, |statement| statement.parameter_count());
        prepared.declared.resize(count.max(prepared.declared.len()), None);
        self.statements.insert(name, Arc::new(prepared));
        self.wire.send_empty(b'1');
        Ok(())
    }

    /// Plans the statement. Gives the types of its parameters, and its columns.
    async fn plan(&mut self, prepared: &Prepared) -> Result<(Vec<DataType>, Vec<Column>)> {
        let Some(statement) = prepared.statement() else { return Ok(Default::default()) };
        if !statement.gives_rows() && !prepared.needs_kinds() {
            return Ok(Default::default());
        }
        self.end_implicit_unless(statement.inserts_values()).await?;
        Engine::check_transaction(&self.session)?;
        let (engine, caller) = (self.engine.clone(), self.caller()?);
        let declared: Vec<_> = prepared.declared.iter().map(|own| own.map(PostgresType::kind)).collect();
        let own = statement.clone();
        let description = self.interruptible(async move { engine.describe(&caller, &own, &declared).await }).await?;
        *prepared.kinds.lock() = Some(description.parameter_kinds.clone());
        Ok((description.parameter_kinds, columns_of(&description.columns, statement)))
    }

    async fn bind(&mut self, caller: &Caller, name: String, mut body: Body) -> Result<()> {
        self.check_room(caller, &name, (self.portals.len(), self.portals.contains_key(&name)))?;
        let prepared = self.prepared(&body.text()?)?;
        let (sent_formats, values, formats) = (body.list(Body::i16)?, body.list(Body::value)?, body.list(Body::i16)?);
        if values.len() != prepared.declared.len() || ![0, 1, values.len()].contains(&sent_formats.len()) {
            let count = prepared.declared.len();
            return Err(malformed(&format!("the statement has {count} parameters, and {} were bound", values.len())));
        }
        let known = prepared.kinds.lock().clone();
        let kinds = match known {
            None if prepared.needs_kinds() => self.plan(&prepared).await?.0,
            known => known.unwrap_or_default(),
        };
        let (count, zone) = (prepared.statement().map_or(0, |own| own.parameter_count()), zone_of(caller));
        let each = values.iter().zip(&prepared.declared).take(count).enumerate().map(|(place, (value, declared))| {
            let sent =
                Sent { value: value.as_deref(), is_binary: is_binary(&sent_formats, place), declared: *declared };
            let values = parameter(sent, kinds.get(place).unwrap_or(&DataType::Utf8), &zone);
            let is_json = declared.is_some_and(|own| own.kind() == JSON);
            values
                .map(|values| match values.data_type() {
                    DataType::Utf8 if is_json => (for_client(&Field::new("", JSON, true)), values),
                    kind => (Field::new("", kind.clone(), true), values),
                })
                .map_err(|error| error.context(format!("The parameter ${}", place + 1)))
        });
        let (fields, columns) = each.collect::<Result<(Vec<_>, Vec<_>)>>()?;
        let parameters = (count > 0).then(|| RecordBatch::try_new(Schema::new(fields).into(), columns)).transpose()?;
        let held = self.engine.hold(&caller.principal, parameters.as_ref().map_or(0, batch_bytes))?;
        let bound = Some((prepared, parameters, held));
        self.portals.insert(name, Portal { bound, formats, rows: None, outlives_transaction: false });
        self.wire.send_empty(b'2');
        Ok(())
    }

    async fn describe_statement(&mut self, prepared: &Prepared) -> Result<()> {
        let (kinds, columns) = self.plan(prepared).await?;
        self.wire.send(b't', |out| {
            out.put_u16(prepared.declared.len() as u16);
            for (place, declared) in prepared.declared.iter().enumerate() {
                out.put_u32(
                    declared.unwrap_or_else(|| PostgresType::of(kinds.get(place).unwrap_or(&DataType::Utf8))).oid(),
                );
            }
        });
        self.announce(prepared, columns, &[])
    }

    fn announce(&mut self, prepared: &Prepared, columns: Vec<Column>, formats: &[i16]) -> Result<()> {
        match &prepared.subject {
            Subject::Statement(statement) if statement.gives_rows() => {
                self.describe_rows(&columns, formats)?;
                *prepared.announced.lock() = Some(columns);
            }
            Subject::Command(Command::Fetch { name, sends_rows: true, .. }, _) => {
                let rows =
                    self.portals.get(name).and_then(|cursor| cursor.rows.as_ref()).ok_or_else(|| no_cursor(name))?;
                self.describe_rows(&rows.columns.clone(), formats)?;
            }
            _ => self.wire.send_empty(b'n'),
        }
        Ok(())
    }

    async fn describe_portal(&mut self, portal: &mut Portal) -> Result<()> {
        let Some((prepared, parameters, _)) = &portal.bound else {
            return self.describe_rows(portal.rows.as_ref().map_or(&[], |rows| &rows.columns), &portal.formats);
        };
        let columns = match (&prepared.subject, &portal.rows) {
            (_, Some(rows)) => rows.columns.clone(),
            // Its plan is kept for the execution.
            (Subject::Statement(statement), None) if statement.only_reads() => {
                let Answer::Rows(rows) = self.run(statement, parameters.as_ref(), false).await? else { return Ok(()) };
                portal.rows.insert(rows).columns.clone()
            }
            (Subject::Statement(statement), None) if statement.gives_rows() => self.plan(prepared).await?.1,
            _ => Vec::new(),
        };
        self.announce(prepared, columns, &portal.formats)
    }

    async fn execute(&mut self, portal: &mut Portal, count_max: Option<u64>) -> Result<()> {
        let rows = match (&mut portal.rows, &portal.bound) {
            (Some(rows), _) => rows,
            (None, None) => return Err(Error::new(ErrorKind::Precondition, "The portal has been run already.")),
            (rows @ None, Some((prepared, parameters, _))) => {
                let answer = match &prepared.subject {
                    Subject::Empty => {
                        self.wire.send_empty(b'I');
                        return Ok(());
                    }
                    Subject::Command(command, query) => {
                        return self
                            .command(command, (query.as_ref(), parameters.as_ref()), Some(&portal.formats))
                            .await;
                    }
                    Subject::Statement(statement) => {
                        let is_followed = statement.inserts_values() && self.wire.peek().await? != b'S';
                        self.run(statement, parameters.as_ref(), is_followed).await?
                    }
                };
                match answer {
                    Answer::Rows(own) => {
                        let announced = prepared.announced.lock().clone();
                        rows.insert(own).keep_to(announced)?
                    }
                    Answer::Done(tag) => {
                        portal.bound = None;
                        self.wire.complete(&tag);
                        return Ok(());
                    }
                }
            }
        };
        let count = self.send_rows(rows, &portal.formats, count_max.map(|count| (count, true))).await?;
        match rows.is_over() {
            true => self.wire.complete(&rows.tag(count)),
            false => self.wire.send_empty(b's'),
        }
        Ok(())
    }
}
