//! Finds the tables that a query names.

use std::ops::ControlFlow;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::ids::CommitId;
use asofdb_catalog::model::table::{SYSTEM_SCHEMA, Table};
use datafusion::common::TableReference;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, Query, TableFactor, Value, ValueWithSpan, VisitMut, VisitorMut, With,
};
use datafusion::sql::sqlparser::tokenizer::Location;

use crate::parse::evidence::EvidenceFunction;
use crate::parse::inspect::place_of;
use crate::parse::{Clause, Name, ValidClause, all_versions, normalize, table_name};

pub(crate) struct Reference {
    pub name: Name,
    pub place: Location,
    /// What the query's columns are qualified with.
    pub written: TableReference,
    pub has_alias: bool,
    pub form: Form,
    pub valid: Option<ValidClause>,
}

impl Reference {
    /// Whether it is read at the query's own point, and so with the columns that its table has there.
    pub(crate) fn follows_the_query(&self) -> bool {
        !matches!(self.form, Form::AsOf(_)) && self.valid.as_ref().is_none_or(|own| own.lookup_time().is_none())
    }
}

pub(crate) enum Form {
    Plain,
    AsOf(Clause),
    All,
    /// Its versions in business time.
    Valid,
    /// With the arguments after the table's name.
    Changes(Vec<Expr>),
    Evidence(EvidenceFunction, Vec<Expr>),
    StoredEvents(Vec<Expr>),
}

const CHANGES: &str = "changes";
const STORED_EVENTS: &str = "stored_events";
pub(super) const STORED_EVENTS_PARAMETERS: [&str; 3] = ["table_id", "revision", "commit"];

/// The call that gives a register's events through a commit, in one of its definitions.
pub(crate) fn stored_events(register: &Table, through: CommitId) -> String {
    format!("{STORED_EVENTS}({}, {}, {through})", register.id.0, register.revision())
}

/// Gives the query's references, and a count of all that it selects from, subqueries and CTEs included. The query is
/// borrowed mutably for the visit, and is left as it was.
pub(crate) fn find_references(query: &mut Query) -> Result<(Vec<Reference>, usize)> {
    let mut collector = Collector::default();
    match query.visit(&mut collector) {
        ControlFlow::Continue(()) => {
            let count = collector.count.max(collector.largest_cte).max(collector.references.len());
            Ok((collector.references, count))
        }
        ControlFlow::Break(error) => Err(error),
    }
}

#[derive(Default)]
struct Collector {
    references: Vec<Reference>,
    count: usize,
    largest_cte: usize,
    /// The common table expressions in scope, each with its own count. Every use of one is planned afresh.
    ctes: Vec<(String, usize)>,
    /// For each query that is being visited, its `WITH`, and how many CTEs were in scope outside it.
    open: Vec<(Option<With>, usize)>,
}

impl VisitorMut for Collector {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        // The CTEs are taken out and visited one by one, because each may use only those before it.
        let (mut with, outer) = (query.with.take(), self.ctes.len());
        let is_recursive = with.as_ref().is_some_and(|with| with.recursive);
        for cte in with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            let name = normalize(&cte.alias.name);
            self.ctes.extend(is_recursive.then(|| (name.clone(), 0)));
            let before = std::mem::take(&mut self.count);
            VisitMut::visit(&mut cte.query, self)?;
            self.ctes.push((name, self.count));
            self.largest_cte = self.largest_cte.max(self.count);
            self.count = before;
        }
        self.open.push((with, outer));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if let Some((with, outer)) = self.open.pop() {
            query.with = with;
            self.ctes.truncate(outer);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Error> {
        self.count = self.count.saturating_add(1);
        self.take(factor).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}

impl Collector {
    fn take(&mut self, factor: &mut TableFactor) -> Result<()> {
        let TableFactor::Table { name, alias, version, args, sample, with_hints, partitions, .. } = factor else {
            return Ok(());
        };
        let evidence = args.as_ref().and_then(|_| EvidenceFunction::named(&name.to_string()));
        let is_call_of = |function| args.is_some() && name.to_string().eq_ignore_ascii_case(function);
        if args.is_some() && evidence.is_none() && !is_call_of(CHANGES) && !is_call_of(STORED_EVENTS) {
            return Ok(());
        }
        let valid = ValidClause::among(with_hints);
        if sample.is_some() || (!with_hints.is_empty() && valid.is_none()) || !partitions.is_empty() {
            return Err(Error::unsupported(format!("Samples, hints and partitions, as on {name}, are not supported.")));
        }
        let (parsed, form) = match (args.clone(), version.clone()) {
            (Some(arguments), _) if let Some(function) = evidence => {
                let (name, exprs) = system_call(function.name(), function.parameters(), arguments.args)?;
                (name, Form::Evidence(function, exprs))
            }
            (Some(arguments), _) if is_call_of(STORED_EVENTS) => {
                let (name, exprs) = system_call(STORED_EVENTS, &STORED_EVENTS_PARAMETERS, arguments.args)?;
                (name, Form::StoredEvents(exprs))
            }
            (Some(arguments), _) => changes_arguments(arguments.args)?,
            (None, None) => (Name::new(name)?, Form::Plain),
            (None, Some(version)) if version == all_versions() => (Name::new(name)?, Form::All),
            (None, Some(version)) => (Name::new(name)?, Form::AsOf(Clause::from_version(version)?)),
        };
        if let Some((_, count)) = self.ctes.iter().rfind(|(name, _)| parsed.schema.is_none() && *name == parsed.table) {
            self.count = self.count.saturating_add(*count);
            return match form {
                Form::Plain if valid.is_none() => Ok(()),
                _ => Err(Error::invalid(format!(
                    "{} is a CTE, which has no history. Put the time-travel clause on its tables, or AS OF in front of the statement.",
                    parsed.table
                ))),
            };
        }
        self.references.push(Reference {
            name: parsed,
            place: place_of(name),
            has_alias: alias.is_some(),
            written: object_name_to_table_reference(name.clone(), true)?,
            form,
            valid,
        });
        Ok(())
    }
}

fn system_call(function: &str, parameters: &[&str], arguments: Vec<FunctionArg>) -> Result<(Name, Vec<Expr>)> {
    let exprs = arguments.into_iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    match exprs.collect::<Option<Vec<_>>>().filter(|exprs| exprs.len() == parameters.len()) {
        Some(exprs) => Ok((Name { schema: Some(SYSTEM_SCHEMA.to_owned()), table: function.to_owned() }, exprs)),
        None => Err(Error::invalid(format!("Write {function}({}).", parameters.join(", ")))),
    }
}

fn changes_arguments(arguments: Vec<FunctionArg>) -> Result<(Name, Form)> {
    let wrong = || {
        Error::invalid(
            "Write changes('table', after, last), with the table's name in single quotes. The two commits may be left out.",
        )
    };
    let exprs = arguments.into_iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Ok(expr),
        _ => Err(wrong()),
    });
    let exprs = exprs.collect::<Result<Vec<_>>>()?;
    match exprs.split_first() {
        Some((Expr::Value(ValueWithSpan { value: Value::SingleQuotedString(name), .. }), bounds))
            if bounds.len() <= 2 =>
        {
            let (schema, table) = table_name(name)?;
            Ok((Name { schema, table }, Form::Changes(bounds.to_vec())))
        }
        _ => Err(wrong()),
    }
}
