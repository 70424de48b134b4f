//! Aggregates, as calls of DataFusion's and of ours. They mean the same over a group and over a window's frame.
//!
//! Upstream: apache/datafusion#24507 (arguments of rows that `FILTER` rejects) and #23085 (intervals).

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field};
use asofdb_catalog::model::error::{Error, Result};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{AggregateUDF, Expr, Operator, SortExpr};

use super::arithmetic::{exact, mean, operate};
use super::casts::cast;
use super::functions::{Functions, coerced, no_function};
use super::kernel::{Risk, risk};
use super::logic::{and, case, is_not_null, null_if};
use super::sorted::{Finish, Sorted};
use super::types::{BIGINT, DOUBLE, INTERVAL, TEXT, usual};
use super::value::Value;
use super::{json, order};

/// Those of ours that DataFusion has under no name.
const OWN: [&str; 8] = ["any_value", "arg_max", "arg_min", "every", "max_by", "min_by", "mode", "percentile_disc"];

/// An aggregate as a query writes it.
#[derive(Clone, Default)]
pub(crate) struct Request {
    pub arguments: Vec<Value>,
    pub is_distinct: bool,
    pub filter: Option<Value>,
    pub order: Vec<(Value, SortOptions)>,
    /// `order` is that of `WITHIN GROUP`, which also gives the values.
    pub is_within_group: bool,
    pub ignores_nulls: bool,
}

/// One pass over the rows. An aggregate such as `avg` takes two.
pub(crate) struct Pass {
    pub function: Arc<AggregateUDF>,
    pub request: Request,
    pub gives: DataType,
}

impl Pass {
    /// Makes the aggregate sort its own rows. A window needs that, as DataFusion hands an aggregate no order there.
    pub(crate) fn sorting_itself(self) -> Self {
        let Self { function, mut request, gives } = self;
        if request.order.is_empty() {
            return Self { function, request, gives };
        }
        let (keys, order): (Vec<_>, _) = std::mem::take(&mut request.order).into_iter().unzip();
        request.arguments.extend(keys);
        let sorted = Sorted { finish: Finish::Aggregate(function), order, is_distinct: false, gives: gives.clone() };
        Self { function: Arc::new(sorted.into()), request, gives }
    }

    pub(crate) fn expr(self) -> Expr {
        let Request { arguments, is_distinct, filter, order: written, .. } = self.request;
        // DataFusion fails on a key that is there twice.
        let is_first = |place: &usize| written[..*place].iter().all(|(earlier, _)| *earlier != written[*place].0);
        let order = (0..written.len()).filter(is_first).map(|place| written[place].clone());
        let sort =
            |(key, options): (Value, SortOptions)| SortExpr::new(key.expr, !options.descending, options.nulls_first);
        Expr::AggregateFunction(AggregateFunction::new_udf(
            self.function,
            arguments.into_iter().map(|argument| argument.expr).collect(),
            is_distinct,
            filter.map(|filter| Box::new(filter.expr)),
            order.map(sort).collect(),
            None,
        ))
    }
}

impl Request {
    pub(crate) fn of(arguments: impl IntoIterator<Item = Value>) -> Self {
        Self { arguments: arguments.into_iter().collect(), ..Self::default() }
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.arguments.iter_mut().chain(&mut self.filter).chain(self.order.iter_mut().map(|(key, _)| key))
    }

    fn with(&self, arguments: impl IntoIterator<Item = Value>) -> Self {
        Self { arguments: arguments.into_iter().collect(), order: Vec::new(), is_within_group: false, ..self.clone() }
    }

    fn where_known(mut self, value: &Value) -> Self {
        let is_known = is_not_null(value.clone());
        self.filter = Some(self.filter.map_or(is_known.clone(), |filter| and(filter, is_known)));
        self
    }
}

/// Gives the result of a pass, as a column of the groups or of the windows.
pub(crate) type Run<'a> = &'a mut dyn FnMut(Pass) -> Result<Value>;

impl Functions {
    fn aggregate_named(&self, name: &str) -> Option<&Arc<AggregateUDF>> {
        self.aggregates.get(if name == "variance" { "var" } else { name })
    }

    pub(crate) fn is_aggregate(&self, name: &str) -> bool {
        OWN.contains(&name)
            || matches!(json::short_name(name), Some("agg" | "object_agg"))
            || self.aggregate_named(name).is_some()
    }

    /// Whether its result shows the order of the rows.
    pub(crate) fn takes_order(name: &str) -> bool {
        ["array_agg", "string_agg", "first_value", "last_value", "nth_value"].contains(&name)
            || json::short_name(name).is_some()
    }

    pub(crate) fn aggregate(&self, written: &str, mut request: Request, run: Run) -> Result<Value> {
        let name = self.aggregate_named(written).map_or(written, |function| function.name());
        if request.is_within_group {
            let [(value, _)] = &request.order[..] else {
                return Err(Error::invalid("WITHIN GROUP takes one expression to order by."));
            };
            request.arguments.insert(0, value.clone());
        } else if matches!(name, "mode" | "median" | "percentile_cont" | "percentile_disc") {
            let ascending = SortOptions { descending: false, nulls_first: false };
            let options = request.order.first().map_or(ascending, |(_, options)| *options);
            request.order = request.arguments.first().map(|value| (value.clone(), options)).into_iter().collect();
        }
        if let Some(value) = request.arguments.first().filter(|_| request.ignores_nulls).cloned() {
            request = request.where_known(&value);
        }
        let wrong = || no_function(written, &request.arguments);
        let is_ordered_set = name.contains("percentile") || name == "mode";
        match (name, &request.arguments[..]) {
            _ if request.is_within_group && !is_ordered_set => {
                Err(Error::invalid(format!("{written} takes no WITHIN GROUP. Put ORDER BY within its brackets.")))
            }
            ("count", []) => self.pass("count", request.with([Value::literal(1_i64)]), run),
            // For each distinct list or struct, DataFusion would count the memory of its whole batch.
            ("count", values) if request.is_distinct => {
                self.pass("count", request.with(values.iter().cloned().map(order::sort_key)), run)
            }
            ("count", values) => self.pass("count", request.with(values.to_vec()), run),
            ("sum" | "avg", [value]) if !value.kind.is_numeric() && value.kind != INTERVAL && !value.is_untyped() => {
                Err(wrong())
            }
            ("sum", [value]) if value.kind == INTERVAL => self.sum_of_intervals(&request, value, run),
            ("sum", [value]) => {
                let value = if request.is_distinct { order::key(value.clone()) } else { value.clone() };
                let kind = match &value.kind {
                    kind if kind.is_floating() => DOUBLE,
                    kind if kind.is_decimal() => kind.clone(),
                    _ => BIGINT,
                };
                self.pass("sum", request.with([cast(value, &kind)?]), run)
            }
            ("avg", [value]) => {
                // The sum is taken as a decimal, since it may not fit a BIGINT even though the mean does.
                let summed = if value.kind == BIGINT { exact(value.clone())? } else { value.clone() };
                let sum = self.aggregate("sum", request.with([summed]), run)?;
                mean(sum, self.aggregate("count", request.with([value.clone()]), run)?)
            }
            ("min" | "max", [value]) => {
                let request = Request { is_distinct: false, ..request.with([order::ordinal(value.clone())?]) };
                order::from_ordinal(self.pass(name, request, run)?, &value.kind)
            }
            // DataFusion's own loses its digits on large values.
            ("corr", [a, b]) if !request.is_distinct => {
                let both = request.with([a.clone(), b.clone()]).where_known(a).where_known(b);
                let mut spread = |value: &Value| self.pass("stddev_pop", both.with([value.clone()]), run);
                let spreads = null_if(operate(spread(a)?, Operator::Multiply, spread(b)?)?, Value::literal(0.0))?;
                operate(self.pass("covar_pop", both, run)?, Operator::Divide, spreads)
            }
            ("bit_and" | "bit_or" | "bit_xor", [value]) if value.is_untyped() => {
                self.pass(name, request.with([cast(value.clone(), &BIGINT)?]), run)
            }
            (_, [value]) if json::short_name(name) == Some("agg") => json::to_json(self.aggregate(
                "array_agg",
                Request { arguments: vec![value.clone()], ..request.clone() },
                run,
            )?),
            (_, pair @ [_, _]) if json::short_name(name) == Some("object_agg") => {
                let arguments = vec![json::array_of(pair)?];
                Ok(json::object_of(self.aggregate("json_agg", Request { arguments, ..request.clone() }, run)?))
            }
            ("every", [value]) => self.pass("bool_and", request.with([value.clone()]), run),
            ("any_value", [value]) => self.pass("first_value", request.with([value.clone()]).where_known(value), run),
            ("max_by" | "arg_max" | "min_by" | "arg_min", [value, by]) => {
                let order = vec![(
                    order::sort_key(by.clone()),
                    SortOptions { descending: name.contains("max"), nulls_first: false },
                )];
                self.pass("first_value", Request { order, ..request.with([value.clone()]).where_known(by) }, run)
            }
            ("string_agg", [value, separator]) => {
                let arguments = vec![cast(value.clone(), &TEXT)?, cast(separator.clone(), &TEXT)?];
                sorted(Finish::Joined, Request { arguments, ..request.clone() }.where_known(value), TEXT, run)
            }
            ("mode", [value]) => sorted(Finish::Mode, request.clone().where_known(value), value.kind.clone(), run),
            ("median", [value]) if value.kind.is_decimal() => self.pass(name, request.with([value.clone()]), run),
            ("median", [value]) if value.kind.is_numeric() => {
                let arguments = vec![value.clone(), Value::literal(0.5)];
                self.aggregate("percentile_cont", Request { arguments, ..request.clone() }, run)
            }
            ("percentile_cont" | "percentile_disc", [value, fraction]) => {
                let is_continuous = name == "percentile_cont";
                if (is_continuous && !value.kind.is_numeric()) || !(fraction.kind.is_numeric() || fraction.is_untyped())
                {
                    return Err(wrong());
                }
                if fraction.expr.any_column_refs() {
                    return Err(Error::unsupported(format!("The fraction of {written} cannot name a column.")));
                }
                let gives = if is_continuous { DOUBLE } else { value.kind.clone() };
                let arguments = vec![cast(value.clone(), &gives)?, cast(fraction.clone(), &DOUBLE)?];
                let request = Request { arguments, ..request.clone() }.where_known(value);
                sorted(Finish::Percentile { is_continuous }, request, gives, run)
            }
            ("array_agg", [value]) if request.is_distinct || !request.order.is_empty() => {
                let (function, _, gives) = self.resolved(name, vec![value.clone()])?;
                sorted(Finish::Aggregate(function), request.clone(), gives, run)
            }
            // DataFusion passes over DISTINCT in these.
            (_, [_, _])
                if request.is_distinct && ["corr", "covar", "regr"].iter().any(|start| name.starts_with(start)) =>
            {
                let (function, arguments, gives) = self.resolved(name, request.arguments.clone())?;
                self.usual(sorted(Finish::Aggregate(function), request.with(arguments), gives, run)?)
            }
            _ if OWN.contains(&name) || matches!(name, "median" | "percentile_cont" | "string_agg") => Err(wrong()),
            _ => {
                let order = request.order.iter().filter(|_| Self::takes_order(name) || request.is_within_group);
                let order = order.map(|(key, options)| (order::sort_key(key.clone()), *options)).collect();
                self.pass(name, Request { order, ..request.clone() }, run)
            }
        }
    }

    fn resolved(&self, name: &str, arguments: Vec<Value>) -> Result<(Arc<AggregateUDF>, Vec<Value>, DataType)> {
        let function = self.aggregate_named(name).ok_or_else(|| no_function(name, &arguments))?;
        let taken = coerced(function.as_ref(), &arguments).ok_or_else(|| no_function(name, &arguments))??;
        let fields: Vec<_> = taken.iter().map(|value| Arc::new(Field::new("", value.kind.clone(), true))).collect();
        let gives = function.return_field(&fields).map_err(|_| no_function(name, &arguments))?;
        Ok((function.clone(), taken, gives.data_type().clone()))
    }

    fn pass(&self, name: &str, request: Request, run: Run) -> Result<Value> {
        let (function, arguments, gives) = self.resolved(name, request.arguments)?;
        let kind = usual(&gives);
        cast(run(Pass { function, request: guarded(Request { arguments, ..request })?, gives })?, &kind)
    }

    /// Part by part, since Arrow has no sum of intervals.
    fn sum_of_intervals(&self, request: &Request, span: &Value, run: Run) -> Result<Value> {
        if request.is_distinct {
            return Err(Error::unsupported(
                "Intervals cannot be added up with DISTINCT. Select the distinct ones first.",
            ));
        }
        let mut total = None;
        for unit in ["year", "month", "day", "hour", "minute", "microsecond"] {
            let part = super::date_parts::extract(unit, span.clone())?;
            let sum = super::intervals::of_unit(self.aggregate("sum", request.with([part]), run)?, unit)?;
            total = Some(total.map_or(Ok(sum.clone()), |total| operate(total, Operator::Plus, sum))?);
        }
        total.map_or_else(|| Value::null(&INTERVAL), Ok)
    }
}

/// DataFusion works out the arguments for rows that `FILTER` drops too, where they might fail.
fn guarded(mut request: Request) -> Result<Request> {
    if let Some(filter) = &request.filter {
        for value in request.arguments.iter_mut().filter(|value| risk(&value.expr) == Risk::Values) {
            *value = case(vec![(filter.clone(), value.clone())], None)?;
        }
    }
    Ok(request)
}

fn sorted(finish: Finish, request: Request, gives: DataType, run: Run) -> Result<Value> {
    let ascending = SortOptions { descending: false, nulls_first: false };
    let tie_breakers = request.arguments.iter().filter(|_| request.is_distinct).map(|value| (value.clone(), ascending));
    let (keys, order): (Vec<_>, Vec<_>) = request.order.iter().cloned().chain(tie_breakers).unzip();
    let is_of_arguments = |key: &Value| {
        request.arguments.iter().any(|value| cast(key.clone(), &value.kind).is_ok_and(|key| key == *value))
    };
    if request.is_distinct && !keys.iter().all(is_of_arguments) {
        return Err(Error::invalid("An aggregate with DISTINCT can be ordered only by its arguments."));
    }
    let function = Arc::new(Sorted { finish, order, is_distinct: request.is_distinct, gives: gives.clone() }.into());
    let arguments = request.arguments.into_iter().chain(keys.into_iter().map(order::sort_key));
    run(Pass { function, request: guarded(Request { filter: request.filter, ..Request::of(arguments) })?, gives })
}
