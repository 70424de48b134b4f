//! What a query's words mean apart from its tables, and what its plan is for.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use asofdb_catalog::model::clock::Timestamp;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Principal;
use asofdb_catalog::model::table::CATALOG;
use asofdb_catalog::model::table::TableName;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, TimezoneInfo};

use crate::optimize::planner::Planner;
use crate::parse::inspect::{has_column, has_subquery};
use crate::session::parameters::{ParameterTypes, Parameters};
use crate::session::point::Point;
use crate::session::postgres::{DATABASE, PostgresSettings};
use crate::translate::Translator;

/// What a query is planned for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    Read,
    /// The rows go into a register.
    Write,
    /// The plan is not run, but taken apart into feeds.
    Feed,
    /// The plan is not run, but compiled into the steps of a materialized view.
    Materialize,
    /// The plan is not run, but becomes one feed, whose rows go to a client.
    Subscribe,
}

impl Purpose {
    /// Whether the query takes rows as they arrive.
    pub(crate) fn follows(self) -> bool {
        self.is_one_pass() || self == Self::Materialize
    }

    /// Whether it takes each row by itself, and keeps none.
    pub(crate) fn is_one_pass(self) -> bool {
        matches!(self, Self::Feed | Self::Subscribe)
    }

    pub(crate) fn cannot_have(self, what: &str) -> Error {
        Error::invalid(match self {
            Self::Subscribe => format!(
                "SUBSCRIBE cannot have {what}. It reads one table's changes, with projections, filters and lookup joins. For more, define a state table and subscribe to that."
            ),
            Self::Materialize => format!("A materialized view cannot have {what}."),
            _ => format!(
                "A state table's query cannot have {what}. Each feed reads one register or one table's changes, with projections, filters and lookup joins, and UNION ALL joins the feeds."
            ),
        })
    }

    pub(crate) fn cannot_read(self, name: &TableName, how: &str) -> Error {
        let (what, from) = match self {
            Self::Materialize => return Error::invalid(format!("A materialized view cannot read {name} {how}.")),
            Self::Subscribe => ("SUBSCRIBE", "changes('table', commit)"),
            _ => ("A feed", "a register or changes('table')"),
        };
        Error::invalid(format!(
            "{what} cannot read {name} {how}. It selects from {from}, and joins a state table as of each row's own commit: JOIN t VERSION AS OF row._commit."
        ))
    }
}

/// What the words of one query mean.
#[derive(Clone)]
pub(crate) struct Scope {
    pub planner: Arc<Planner>,
    pub schema: String,
    pub point: Point,
    /// The connection's `valid_as_of`.
    pub valid_time: Option<Timestamp>,
    /// Who gets the rows.
    pub caller: Arc<Principal>,
    /// Whose rights its tables are read with.
    pub reader: Arc<Principal>,
    /// `None` while a statement is prepared.
    pub parameters: Option<Parameters>,
    /// The types that the client has given its parameters, while the statement is prepared.
    pub declared: Arc<[Option<DataType>]>,
    /// Only a connection by PostgreSQL's protocol has them.
    pub postgres: Option<Arc<PostgresSettings>>,
    pub last_read_id: Option<i64>,
    /// In a query of a kind of proposal, the one row that `payload` stands for.
    pub payload: Option<RecordBatch>,
    /// For a stored query: the commit that it was planned at, and the tables that it was bound to.
    pub stored: Option<(CommitId, Vec<(TableName, TableId)>)>,
    /// It is a stored query that no admin has written, and so opens nothing that its reader's own words would not.
    pub is_personal: bool,
}

impl Scope {
    pub(crate) fn database(&self) -> &str {
        self.postgres.as_ref().and_then(|own| own.get(DATABASE)).unwrap_or(CATALOG)
    }

    pub(crate) fn with_reader(&self, reader: Arc<Principal>) -> Self {
        Self { reader, ..self.clone() }
    }

    pub(crate) fn bound_at(&self) -> Option<CommitId> {
        self.stored.as_ref().map(|(at, _)| *at)
    }

    /// The commit whose tags the query means.
    pub(crate) fn tags_at(&self) -> CommitId {
        self.bound_at().unwrap_or(CommitId::LATEST)
    }

    /// Plans expressions that read no table.
    pub(crate) fn exprs(&self, exprs: impl IntoIterator<Item = ast::Expr>) -> Result<Vec<Expr>> {
        self.exprs_over(&DFSchema::empty(), exprs)
    }

    pub(crate) fn exprs_over(
        &self,
        schema: &DFSchema,
        exprs: impl IntoIterator<Item = ast::Expr>,
    ) -> Result<Vec<Expr>> {
        let mut translator = Translator::standalone(self, schema);
        exprs.into_iter().map(|expr| Ok(translator.output(&expr)?.expr)).collect()
    }

    pub(crate) fn data_type(&self, kind: &ast::DataType) -> Result<DataType> {
        Translator::standalone(self, &DFSchema::empty()).data_type(kind)
    }

    /// Evaluates an expression from `exprs`, once for each row of parameters.
    pub(crate) fn evaluate(&self, expr: Expr) -> Result<arrow::array::ArrayRef> {
        let parameters = self.parameters.clone().map_or_else(|| Parameters::bind(0, None), Ok)?;
        self.planner.evaluate(expr, &parameters.0)
    }

    /// The value of a constant expression, or `None` if it needs a parameter that is not bound yet. If the expression is
    /// just that parameter, `types` notes that its type is `expected`.
    pub(crate) fn constant(
        &self,
        expr: &ast::Expr,
        expected: &DataType,
        types: &mut ParameterTypes,
    ) -> Result<Option<ScalarValue>> {
        if has_subquery(expr) || has_column(expr) {
            return Err(Error::invalid(format!("{expr} is not a constant: it names a column or has a subquery.")));
        }
        // A TIMESTAMPTZ literal is kept as text, so that a local time that a clock change repeats or skips can be refused.
        let expr = match expr {
            ast::Expr::TypedString(typed)
                if matches!(
                    typed.data_type,
                    ast::DataType::Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone)
                ) && expected.is_temporal() =>
            {
                ast::Expr::Value(typed.value.clone())
            }
            other => other.clone(),
        };
        let expr = self.exprs([expr])?.remove(0);
        match &self.parameters {
            Some(parameters) => parameters.only_row().map(drop)?,
            None if expr.exists(|expr| Ok(matches!(expr, Expr::Placeholder(_))))? => {
                types.note(&expr, Some(expected));
                return Ok(None);
            }
            None => {}
        }
        Ok(Some(ScalarValue::try_from_array(&self.evaluate(expr)?, 0)?))
    }

    pub(crate) fn zoned_time(&self) -> DataType {
        self.planner.functions.zoned.clone()
    }
}
