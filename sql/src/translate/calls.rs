//! Calls of functions: scalar ones, those that give rows, and aggregates.

use arrow::compute::SortOptions;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::DATAFUSION_VERSION;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{
    self, DuplicateTreatment, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause, FunctionArguments, Ident,
    NullTreatment, OrderByExpr, OrderByOptions, TimezoneInfo,
};

use super::names::Allowed;
use super::outer_columns::free_columns;
use super::{Translator, unsupported};
use crate::parse::normalize;
use crate::semantics::aggregates::Request;
use crate::semantics::casts::cast;
use crate::semantics::functions::{Functions, INTERVAL_PARTS, no_function};
use crate::semantics::types::{DATE, TEXT, TIME, TIMESTAMP};
use crate::semantics::value::Value;
use crate::semantics::{json, patterns, postgres};
use crate::session::postgres::SERVER_VERSION;

/// A call's arguments, or `None` if any of them is named or is a `*`.
pub(super) fn plain_arguments(call: &Function) -> Option<Vec<&ast::Expr>> {
    let FunctionArguments::List(list) = &call.args else { return None };
    unnamed(&list.args)
}

pub(super) fn unnamed(arguments: &[FunctionArg]) -> Option<Vec<&ast::Expr>> {
    let each = arguments.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Some(expr),
        _ => None,
    });
    each.collect()
}

pub(super) fn function_name(name: &ast::ObjectName) -> String {
    let parts: Vec<String> = name.0.iter().filter_map(|part| part.as_ident().map(normalize)).collect();
    match &parts[..] {
        [schema, name] if schema == "pg_catalog" => name.clone(),
        _ => parts.join("."),
    }
}

/// NULL is the greatest value.
pub(super) fn sort_options(options: &OrderByOptions) -> SortOptions {
    let descending = options.asc == Some(false);
    SortOptions { descending, nulls_first: options.nulls_first.unwrap_or(descending) }
}

impl Translator<'_> {
    pub(super) fn sort_keys(&mut self, keys: &[OrderByExpr]) -> Result<Vec<(Value, SortOptions)>> {
        keys.iter().map(|key| Ok((self.expr(&key.expr)?, sort_options(&key.options)))).collect()
    }

    /// Takes a name that is no column for `current_schema`, which the parser does not know as a function without brackets.
    pub(super) fn bare_function(&self, name: &Ident, no_such_column: Error) -> Result<Value> {
        match name.quote_style.is_none() && normalize(name) == "current_schema" {
            true => self.of_statement("current_schema")?.ok_or(no_such_column),
            false => Err(no_such_column),
        }
    }

    /// The functions whose value comes from the statement, such as `now()`. Those of time give the time of the statement's
    /// point, so that a query of the past gives the same answer whenever it runs.
    fn of_statement(&self, name: &str) -> Result<Option<Value>> {
        let scope = self.scope;
        let now = |kind| {
            let now = ScalarValue::TimestampMicrosecond(Some(scope.point.time.0), Some(scope.planner.zone[..].into()));
            cast(Value::literal(now), kind)
        };
        let value = match name {
            "now" | "current_timestamp" | "transaction_timestamp" | "statement_timestamp" => {
                now(&self.functions.zoned)?
            }
            "localtimestamp" => now(&TIMESTAMP)?,
            "current_date" | "today" => now(&DATE)?,
            "current_time" | "localtime" => now(&TIME)?,
            "version" => {
                let own = format!("asofdb {}, on Apache DataFusion {DATAFUSION_VERSION}", env!("CARGO_PKG_VERSION"));
                cast(Value::literal(format!("PostgreSQL {SERVER_VERSION} ({own})")), &TEXT)?
            }
            "current_commit" => Value::literal(scope.point.commit.0),
            "last_read_id" => Value::literal(scope.last_read_id),
            "current_user" | "session_user" | "user" => cast(Value::literal(scope.caller.name()), &TEXT)?,
            "current_schema" => cast(Value::literal(&scope.schema[..]), &TEXT)?,
            "current_catalog" | "current_database" => cast(Value::literal(scope.database()), &TEXT)?,
            _ => return Ok(None),
        };
        match self.purpose.follows() {
            true => Err(self.purpose.cannot_have(&format!("{name}(), whose value changes from run to run"))),
            false => Ok(Some(value)),
        }
    }

    pub(super) fn function(&mut self, call: &Function) -> Result<Value> {
        let name = function_name(&call.name);
        let list = match (&call.args, &call.parameters) {
            (FunctionArguments::List(list), FunctionArguments::None) => list,
            (FunctionArguments::Subquery(query), _) if name == "array" => return self.array_subquery(query),
            // `user` is also an everyday name for a column.
            (FunctionArguments::None, _)
                if name == "user"
                    && let Ok(column) = self.column(&[Ident::new("user")]) =>
            {
                return Ok(column);
            }
            (FunctionArguments::None, _) => return self.of_statement(&name)?.ok_or_else(|| unsupported(call)),
            _ => return Err(unsupported(call)),
        };
        if let Some(window) = &call.over {
            return self.window_function(&name, call, window);
        }
        if name == "grouping" {
            self.level()?.check_allows(Allowed::Aggregates, &name)?;
            let (keys, slot) =
                (self.arguments(&name, &list.args)?, self.plans.slot(&name, &arrow::datatypes::DataType::Int32));
            self.level()?.groupings.push((slot.clone(), keys));
            return Ok(slot.value());
        }
        if self.functions.is_aggregate(&name) {
            return self.aggregate(&name, call);
        }
        if self.functions.windows.contains_key(&name) {
            return Err(Error::invalid(format!("{name}() is a window function, and needs OVER (…).")));
        }
        let is_plain = list.duplicate_treatment.is_none() && list.clauses.is_empty() && call.null_treatment.is_none();
        if !is_plain || call.filter.is_some() || !call.within_group.is_empty() {
            return Err(Error::invalid(format!(
                "{name}() is no aggregate, and takes no DISTINCT, ORDER BY or FILTER."
            )));
        }
        let mut arguments = self.arguments(&name, &list.args)?;
        match (&name[..], &arguments[..]) {
            (_, []) if let Some(value) = self.of_statement(&name)? => return Ok(value),
            ("current_timestamp" | "localtimestamp", [digits])
                if let (Some(digits @ 0..), Some(now)) = (digits.constant_integer(), self.of_statement(&name)?) =>
            {
                let zone = if name == "localtimestamp" { TimezoneInfo::None } else { TimezoneInfo::Tz };
                return self.cast(now, &ast::DataType::Timestamp(Some(digits as u64), zone), false);
            }
            ("age", [_]) => arguments.splice(..0, self.of_statement("current_date")?).for_each(drop),
            // In a definition, "rows" says so where it gives rows.
            ("generate_series", _) if self.is_in_definition => return self.call(&name, arguments),
            _ => {}
        }
        if let Some(value) = self.defined(&name, &arguments, false)? {
            return Ok(value);
        }
        match self.list_of_rows(&name, &arguments)? {
            Some(list) => {
                self.level()?.check_allows(Allowed::Windows, &name)?;
                let slot = self.plans.element(&list)?;
                let known =
                    self.level()?.unnests.iter().find(|(_, known)| *known == list).map(|(slot, _)| slot.clone());
                self.level()?.unnests.extend(known.is_none().then(|| (slot.clone(), list)));
                self.functions.usual(known.unwrap_or(slot).value())
            }
            None => self.call(&name, arguments),
        }
    }

    /// For a function that gives rows, the list of their values.
    pub(super) fn list_of_rows(&mut self, name: &str, arguments: &[Value]) -> Result<Option<Value>> {
        Ok(Some(match (name, arguments) {
            ("unnest", [list]) => list.clone(),
            ("generate_series", _) => self.call(name, arguments.to_vec())?,
            ("regexp_split_to_table", _) => self.call("regexp_split_to_array", arguments.to_vec())?,
            ("regexp_matches", [text, pattern] | [text, pattern, _]) => {
                let flags = arguments.get(2).cloned().unwrap_or(Value::literal(""));
                patterns::all_matches(text.clone(), pattern.clone(), flags)?
            }
            (_, [document]) if let Some(list) = json::rows_of(name, document) => list?,
            ("information_schema._pg_expandarray", [list]) if let Some(pairs) = postgres::numbered(list) => pairs,
            ("unnest" | "regexp_matches", _) => return Err(no_function(name, arguments)),
            _ => return self.defined(name, arguments, true),
        }))
    }

    /// Translates a call's arguments, and puts those that are given by name in their places.
    fn arguments(&mut self, function: &str, arguments: &[FunctionArg]) -> Result<Vec<Value>> {
        let mut values = Vec::new();
        for (place, argument) in arguments.iter().enumerate() {
            let (place, expr) = match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Wildcard) if function == "count" && arguments.len() == 1 => break,
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => (place, expr),
                FunctionArg::Named { name, arg: FunctionArgExpr::Expr(expr), .. } => {
                    (self.place_of(function, name)?, expr)
                }
                other => return Err(unsupported(format!("The argument {other} of {function}()"))),
            };
            let value = match expr {
                // As the argument of a list function, `generate_series` gives a list and not rows.
                ast::Expr::Function(call)
                    if function_name(&call.name) == "generate_series"
                        && ["unnest", "array_", "list_", "cardinality"]
                            .iter()
                            .any(|start| function.starts_with(start))
                        && let Some(bounds) = plain_arguments(call) =>
                {
                    let bounds = self.exprs(bounds)?;
                    self.call("generate_series", bounds)?
                }
                _ => self.expr(expr)?,
            };
            values.resize(values.len().max(place + 1), None);
            if values[place].replace(value).is_some() {
                return Err(Error::invalid(format!("{function}() is given an argument twice.")));
            }
        }
        let default = (function == "make_interval").then(|| Value::literal(0_i64));
        let missing = || Error::invalid(format!("{function}() is missing an argument."));
        values.into_iter().map(|value| value.or(default.clone()).ok_or_else(missing)).collect()
    }

    fn place_of(&self, function: &str, name: &Ident) -> Result<usize> {
        let name = normalize(name);
        let place = match function {
            "make_interval" => INTERVAL_PARTS.iter().position(|own| *own == name),
            _ => self.functions.parameter_names(function).iter().position(|own| *own == name),
        };
        place.ok_or_else(|| Error::invalid(format!("{function}() has no argument named {name}.")))
    }

    /// The arguments and clauses of an aggregate or a window function.
    pub(super) fn request(&mut self, name: &str, call: &Function) -> Result<Request> {
        let FunctionArguments::List(list) = &call.args else { return Err(unsupported(call)) };
        let mut request = Request {
            arguments: self.arguments(name, &list.args)?,
            is_distinct: list.duplicate_treatment == Some(DuplicateTreatment::Distinct),
            filter: call.filter.as_ref().map(|filter| self.condition(filter, "FILTER")).transpose()?,
            order: self.sort_keys(&call.within_group)?,
            is_within_group: !call.within_group.is_empty(),
            ignores_nulls: call.null_treatment == Some(NullTreatment::IgnoreNulls),
        };
        for clause in &list.clauses {
            match clause {
                FunctionArgumentClause::OrderBy(keys) if !request.is_within_group => {
                    request.order = self.sort_keys(keys)?
                }
                FunctionArgumentClause::IgnoreOrRespectNulls(nulls) => {
                    request.ignores_nulls = *nulls == NullTreatment::IgnoreNulls
                }
                other => return Err(unsupported(format!("{other} in {name}()"))),
            }
        }
        Ok(request)
    }

    /// Translates a call of an aggregate. As in PostgreSQL, it belongs to the innermost query whose columns it uses.
    fn aggregate(&mut self, name: &str, call: &Function) -> Result<Value> {
        let mut request = self.in_clause(("an aggregate", Allowed::Scalars), |this| this.request(name, call))?;
        let used: Vec<_> = request.values_mut().flat_map(|value| free_columns(&value.expr)).collect();
        let own = self.levels.len() - 1;
        let is_used = |value: &Value| value.expr.try_as_col().is_some_and(|column| used.contains(column));
        let depth = self
            .levels
            .iter()
            .rposition(|level| level.columns.iter().any(|column| is_used(&column.value)))
            .unwrap_or(own);
        let level = &mut self.levels[depth];
        level.check_allows(Allowed::Aggregates, name)?;
        if level.aggregates.iter().any(|(slot, _)| used.contains(&slot.column)) {
            return Err(Error::invalid(format!("{name}() cannot take another aggregate. Use a subquery.")));
        }
        for value in request.values_mut().filter(|_| depth < own) {
            let inner = std::mem::take(&mut value.expr).transform(|expr| match expr {
                Expr::OuterReferenceColumn(_, column)
                    if level.columns.iter().any(|own| own.value.expr.try_as_col() == Some(&column)) =>
                {
                    Ok(Transformed::yes(Expr::Column(column)))
                }
                other => Ok(Transformed::no(other)),
            });
            value.expr = inner?.data;
        }
        if request.order.is_empty() && !request.is_distinct && Functions::takes_order(name) {
            request.order = level.order.iter().map(|(slot, options)| (slot.value(), *options)).collect();
        }
        self.functions.aggregate(name, request, &mut |pass| {
            let slot = self.plans.note(&mut level.aggregates, pass);
            Ok(if depth < own { slot.outer() } else { slot.value() })
        })
    }
}
