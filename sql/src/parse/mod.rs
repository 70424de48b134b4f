//! The dialect. sqlparser reads queries, expressions and types; the statements around them are
//! read here, so that only those listed in `Body` and `Write` can ever run.
//!
//! DataFusion's own entry point would also run `COPY` and `CREATE EXTERNAL TABLE`, which reach the file system.

pub(crate) mod access;
pub(crate) mod alter;
mod definition;
mod dialect;
pub(crate) mod evidence;
pub(crate) mod format_1;
pub(crate) mod inspect;
pub mod kind;
pub mod postgres;
pub(crate) mod proposal_kind;
pub mod script;
pub(crate) mod source;
mod spellings;
mod statement;
pub(crate) mod tokens;
pub(crate) mod transaction;

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::limits::Allowance;
use asofdb_catalog::model::rights::{PrincipalKind, Privilege};
use asofdb_catalog::model::table::{DEFAULT_SCHEMA, TableName, check_catalog};
use datafusion::sql::sqlparser::ast::{ColumnDef, Expr, Ident, ObjectName, Query, TableVersion, visit_expressions};
use datafusion::sql::sqlparser::tokenizer::Token;

use self::kind::StatementKind;
use self::proposal_kind::KindDefinition;
use self::source::SourceStatement;
use self::transaction::Control;
use access::{PolicyDefinition, Settings, Target, TokenRequest};
use alter::Alteration;

/// A parsed statement. No name in it has been looked up.
#[derive(Debug)]
pub struct Statement {
    pub(crate) body: Body,
    /// The highest parameter number.
    pub(crate) parameter_count: usize,
    /// As others may see it.
    pub(crate) sql: Arc<str>,
    /// Counts a large statement as its sender's memory, until it is dropped.
    pub(crate) memory: Option<Box<dyn Any + Send + Sync>>,
    /// The engine's own record of it.
    pub(crate) kept_plan: parking_lot::Mutex<Option<Arc<dyn Any + Send + Sync>>>,
}

/// What a statement asks for.
#[derive(Debug)]
pub(crate) enum Body {
    Query {
        query: Box<Query>,
        points: Points,
        explain: Option<Explain>,
    },
    Subscribe(Box<Query>),
    /// One commit.
    Write {
        steps: Vec<Step>,
        is_script: bool,
        is_serializable: bool,
    },
    Call(Call),
    Transaction(Control),
    Set {
        name: String,
        /// None means the default.
        values: Vec<Expr>,
        /// It holds until the transaction ends.
        is_local: bool,
    },
    Show(String),
    Describe(Name),
    ShowCreate(Name),
    ExplainState(StateDefinition),
    IssueToken(TokenRequest),
    Source(SourceStatement),
}

/// The words after `EXPLAIN`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Explain {
    pub analyze: bool,
    pub verbose: bool,
}

/// A procedure's name and its arguments, each perhaps named.
#[derive(Debug)]
pub(crate) struct Call {
    pub name: Name,
    pub arguments: Vec<(Option<String>, Expr)>,
}

/// A time-travel clause.
#[derive(Clone, Debug)]
pub(crate) struct Clause {
    /// It gives a commit or a tag, not a time.
    pub is_version: bool,
    pub expr: Box<Expr>,
}

/// The clauses in front of a query.
#[derive(Clone, Debug, Default)]
pub(crate) struct Points {
    pub system: Option<Clause>,
    /// The business time.
    pub valid: Option<Box<Expr>>,
}

/// `FOR VALID_TIME` on a table.
#[derive(Clone, Debug)]
pub(crate) enum ValidClause {
    AsOf(Box<Expr>),
    All,
}

impl ValidClause {
    /// sqlparser has no place for it, so it stands as a table's hint, in a form that no text gives.
    fn into_hint(self) -> Expr {
        let time = if let Self::AsOf(time) = self { time } else { Box::new(Expr::Tuple(Vec::new())) };
        Expr::Named { expr: time, name: Ident::new("VALID_TIME") }
    }

    pub(crate) fn among(hints: &[Expr]) -> Option<Self> {
        let [Expr::Named { expr, .. }] = hints else { return None };
        Some(if **expr == Expr::Tuple(Vec::new()) { Self::All } else { Self::AsOf(expr.clone()) })
    }

    /// The time, if it is each row's own.
    pub(crate) fn lookup_time(&self) -> Option<&Expr> {
        let Self::AsOf(time) = self else { return None };
        (inspect::has_column(time) && !inspect::has_subquery(time)).then_some(time)
    }
}

impl Clause {
    fn into_version(self) -> TableVersion {
        match self.is_version {
            true => TableVersion::VersionAsOf(*self.expr),
            false => TableVersion::ForSystemTimeAsOf(*self.expr),
        }
    }

    pub(crate) fn from_version(version: TableVersion) -> Result<Self> {
        match version {
            TableVersion::VersionAsOf(expr) => Ok(Self { is_version: true, expr: Box::new(expr) }),
            TableVersion::ForSystemTimeAsOf(expr) => Ok(Self { is_version: false, expr: Box::new(expr) }),
            other => Err(Error::unsupported(format!("{other} is not a time-travel clause."))),
        }
    }
}

/// Stands for `FOR SYSTEM_TIME ALL`, which sqlparser cannot hold.
pub(crate) fn all_versions() -> TableVersion {
    TableVersion::Function(Expr::Identifier(Ident::new("ALL")))
}

/// What `WITH (…)` gives.
pub(crate) type Options = BTreeMap<String, String>;

/// The options of a view or a state table that stand in for the connection's settings.
pub(crate) const SCHEMA_OPTION: &str = "schema";
pub(crate) const ZONE_OPTION: &str = "time-zone";
pub(crate) const PAST_OPTION: &str = "past";
pub(crate) const RECORD_OPTION: &str = "record-reads";
pub(crate) const APPROVAL_OPTION: &str = "requires-approval";

/// One statement of a script, or a write that stands alone.
#[derive(Debug)]
pub(crate) enum Step {
    Write(Box<Write>),
    CarryOut(Call),
    Erase(Call),
}

impl Step {
    pub(crate) fn kind(&self) -> StatementKind {
        match self {
            Self::Write(write) => write.kind(),
            Self::CarryOut(_) => StatementKind::CarryOut,
            Self::Erase(_) => StatementKind::Erase,
        }
    }
}

impl From<Write> for Step {
    fn from(write: Write) -> Self {
        Self::Write(Box::new(write))
    }
}

/// A state table, or a materialized view.
#[derive(Clone, Debug)]
pub(crate) struct StateDefinition {
    pub name: Name,
    pub if_not_exists: bool,
    pub or_replace: bool,
    pub is_materialized: bool,
    /// A materialized view may state none.
    pub key: Vec<String>,
    pub options: Options,
    pub sql: String,
    pub cascades: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct ViewDefinition {
    pub name: Name,
    pub if_not_exists: bool,
    pub or_replace: bool,
    pub columns: Vec<String>,
    pub options: Options,
    pub sql: String,
    pub cascades: bool,
}

/// A statement that a transaction runs by itself.
#[derive(Debug)]
pub(crate) enum Write {
    Insert {
        table: Name,
        columns: Vec<String>,
        query: Box<Query>,
    },
    CreateRegister {
        name: Name,
        if_not_exists: bool,
        options: Options,
        contents: Contents,
    },
    Alter {
        name: Name,
        if_exists: bool,
        alterations: Vec<Alteration>,
        cascades: bool,
    },
    /// Of any kind of table.
    Rename {
        name: Name,
        if_exists: bool,
        kinds: &'static [&'static str],
        to: String,
    },
    CreateState(StateDefinition),
    CreateView(ViewDefinition),
    AlterView {
        name: Name,
        if_exists: bool,
        options: Options,
    },
    CreateProposalKind(KindDefinition),
    DropProposalKind {
        name: String,
        if_exists: bool,
    },
    /// `kinds` are those that the statement's words allow.
    Drop {
        names: Vec<Name>,
        if_exists: bool,
        kinds: &'static [&'static str],
        cascades: bool,
    },
    CreateSchema {
        name: String,
        if_not_exists: bool,
    },
    DropSchema {
        name: String,
        if_exists: bool,
        cascades: bool,
    },
    Comment {
        target: Target,
        text: Option<String>,
    },
    /// One that the identity provider vouches for, and so gets no token.
    CreatePrincipal(TokenRequest),
    AlterPrincipal {
        kind: PrincipalKind,
        name: String,
        settings: Settings,
    },
    CreateRole {
        name: String,
        if_not_exists: bool,
    },
    DropRole {
        name: String,
        if_exists: bool,
    },
    /// `GRANT` or `REVOKE` of roles.
    Membership {
        is_grant: bool,
        roles: Vec<String>,
        members: Vec<String>,
    },
    CreatePolicy(PolicyDefinition),
    DropPolicy {
        name: String,
        table: Name,
        if_exists: bool,
    },
    DropPrincipal {
        kind: PrincipalKind,
        name: String,
        if_exists: bool,
    },
    /// `GRANT` or `REVOKE`. No privileges means all that apply.
    Rights {
        is_grant: bool,
        privileges: Vec<Privilege>,
        targets: Vec<Target>,
        /// The text after `WHERE`.
        limit: Option<String>,
        principals: Vec<String>,
    },
    /// `UPDATE` and the like. The refusal depends on what the table is.
    Mutate {
        verb: &'static str,
        table: Name,
    },
}

/// Where a new register gets its columns from.
#[derive(Debug)]
pub(crate) enum Contents {
    Columns(Vec<ColumnDef>),
    Query(Box<Query>),
    /// The option `contract` gives them.
    Contract,
}

/// A table's name as written, less the catalog.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub schema: Option<String>,
    pub table: String,
}

impl Name {
    pub(crate) fn new(name: &ObjectName) -> Result<Self> {
        let parts: Option<Vec<String>> = name.0.iter().map(|part| part.as_ident().map(normalize)).collect();
        if let Some([catalog, _, _]) = parts.as_deref() {
            check_catalog(catalog)?;
        }
        match parts.as_deref() {
            Some([table]) => Ok(Self { schema: None, table: table.clone() }),

            Some([schema, table] | [_, schema, table]) => {
                Ok(Self { schema: Some(schema.clone()), table: table.clone() })
            }
            _ => Err(Error::invalid(format!("{name} is not a table's name."))),
        }
    }

    pub(crate) fn in_schema(&self, default: &str) -> TableName {
        TableName { schema: self.schema.as_deref().unwrap_or(default).to_owned(), table: self.table.clone() }
    }
}

/// Unquoted names are folded to lower case, as DataFusion folds them.
pub(crate) fn normalize(ident: &Ident) -> String {
    match ident.quote_style {
        Some(_) => ident.value.clone(),
        None => ident.value.to_ascii_lowercase(),
    }
}

impl Statement {
    pub(crate) fn parse(sql: &str, allowance: &Allowance) -> Result<Self> {
        let mut reader = tokens::Reader::new(sql, allowance)?;

        let body = reader.body()?;
        let sql = if body.may_hold_password() { source::without_texts(sql).into() } else { sql.into() };
        reader.finish().map(|parameter_count| Self { body, parameter_count, sql, memory: None, kept_plan: None.into() })
    }

    /// The registers that it creates, if the default schema is `public`.
    pub fn created_registers(&self) -> Vec<TableName> {
        let steps = if let Body::Write { steps, .. } = &self.body { &steps[..] } else { &[] };
        steps
            .iter()
            .filter_map(|step| {
                if let Step::Write(write) = step
                    && let Write::CreateRegister { name, .. } = &**write
                {
                    Some(name.in_schema(DEFAULT_SCHEMA))
                } else {
                    None
                }
            })
            .collect()
    }

    /// Its text, less the arguments that must not be kept.
    pub(crate) fn for_the_log(&self) -> String {
        use StatementKind::{Apply, EndReplay, Erase};
        let has_secrets = match &self.body {
            Body::Call(call) => [Apply, EndReplay, Erase].iter().any(|kind| kind.name() == call.name.table),
            Body::Write { steps, .. } => steps.iter().any(|step| step.kind() == Erase),
            _ => false,
        };
        if has_secrets { source::without_texts(&self.sql) } else { self.sql.to_string() }
    }

    pub fn rotates_token(&self) -> bool {
        matches!(&self.body, Body::IssueToken(request) if !request.is_new)
    }

    /// Whether it inserts values that it holds itself, and so reads nothing.
    pub fn inserts_values(&self) -> bool {
        matches!(&self.body, Body::Write { steps, is_script: false, .. }
            if matches!(&steps[..], [Step::Write(write)]
                if matches!(&**write, Write::Insert { query, .. } if inspect::plain_values(query).is_some())))
    }

    pub fn parameter_count(&self) -> usize {
        self.parameter_count
    }

    /// Whether it gives rows, comes to an end, and changes nothing.
    pub fn is_query(&self) -> bool {
        matches!(self.body, Body::Query { .. } | Body::Describe(_) | Body::ShowCreate(_) | Body::Show(_))
    }
}

/// Reads the stored query of a view or a state table.
pub(crate) fn stored_query(sql: &str) -> Result<Box<Query>> {
    let mut reader = tokens::Reader::new(sql, &Allowance::widest())?;
    let query = reader.query()?;
    reader.finish().map(|_| query)
}

/// Reads a definition that the server has written itself.
pub(crate) fn own_definition(sql: &str) -> Result<Write> {
    let mut reader = tokens::Reader::new(sql, &Allowance::widest())?;
    let write = reader.write()?;
    reader.finish().map(|_| write)
}

/// Reads an expression that the server has written itself.
pub(crate) fn own_expression(sql: &str) -> Result<Expr> {
    tokens::Reader::new(sql, &Allowance::widest())?.expression()
}

/// Reads a name such as `sales."Q3 orders"`, giving its schema, if it has one, and its table.
pub fn table_name(text: &str) -> Result<(Option<String>, String)> {
    let read = || {
        let mut reader = tokens::Reader::new(text, &Allowance::widest())?;
        let Name { schema, table } = reader.name()?;
        reader.finish().map(|_| (schema, table))
    };
    read().map_err(|error| error.context(format!("'{text}' is not a table's name")))
}

/// Fails unless `text` is exactly one expression, and so can be put between brackets. Gives its quoted texts.
pub(crate) fn condition_literals(text: &str) -> Result<Vec<String>> {
    let mut reader = tokens::Reader::new(text, &Allowance::widest())?;
    let (condition, mut literals) = (reader.parser.parse_expr()?, Vec::new());
    if reader.parser.peek_token_ref().token != Token::EOF {
        return reader.expected("the end of the condition");
    }
    let _ = visit_expressions(&condition, |expr| {
        literals.extend(if let Expr::Value(value) = expr { value.clone().into_string() } else { None });
        ControlFlow::<()>::Continue(())
    });
    Ok(literals)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(sql: &str) -> Result<Statement> {
        Statement::parse(sql, &Allowance::widest())
    }

    #[test]
    fn a_script_is_its_steps() {
        let sql = "BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO t VALUES (?, ?); CALL system.carry_out(?); DROP VIEW v; COMMIT";
        let Statement { body: Body::Write { steps, is_serializable: true, .. }, parameter_count: 3, .. } =
            parse(sql).unwrap()
        else {
            panic!("it is no serializable script with three parameters");
        };
        assert!(steps.iter().map(|step| step.kind().name()).eq(["insert", "carry_out", "drop"]));
    }

    #[test]
    fn a_clause_that_no_table_claims_is_refused() {
        assert!(parse("SELECT * FROM t VERSION AS OF 3 old").is_ok());
        assert!(parse("SELECT * FROM t old VERSION AS OF 3").unwrap_err().to_string().contains("cannot be honoured"));
    }

    #[test]
    fn only_listed_statements_are_read() {
        for sql in
            ["COPY t TO 'file'", "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 'file'", "SELECT 1; SELECT 2", ""]
        {
            assert!(parse(sql).is_err(), "{sql}");
        }
    }

    #[test]
    fn a_name_folds_unless_it_is_quoted() {
        assert_eq!(table_name(r#"Sales."Q3.Orders""#).unwrap(), (Some("sales".to_owned()), "Q3.Orders".to_owned()));
        assert!(table_name("t; DROP TABLE t").is_err());
    }
}
