//! Window functions, and the windows that they name.

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::DataType;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{LogicalPlan, Operator, WindowFrame, WindowFunctionDefinition};
use datafusion::sql::sqlparser::ast::{
    self, Function, Ident, NamedWindowExpr, WindowFrameBound, WindowFrameUnits, WindowSpec, WindowType,
};

use super::Translator;
use super::names::Allowed;
use super::plans::{Order, Slot, sort_exprs};
use crate::parse::normalize;
use crate::semantics::aggregates::Request;
use crate::semantics::arithmetic::{negative, operate};
use crate::semantics::casts::cast;
use crate::semantics::compare::compare;
use crate::semantics::frames::{Bound, Framed, Work};
use crate::semantics::functions::no_function;
use crate::semantics::logic::is_not_null;
use crate::semantics::order;
use crate::semantics::types::{BIGINT, DOUBLE, INTERVAL, TIME, unify};
use crate::semantics::value::Value;

#[derive(Clone, PartialEq)]
pub(super) struct WindowCall {
    function: WindowFunctionDefinition,
    arguments: Vec<Value>,
    filter: Option<Value>,
    partition: Vec<Value>,
    order: Vec<(Value, SortOptions)>,
    frame: WindowFrame,
}

impl WindowCall {
    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        let keys = self.order.iter_mut().map(|(key, _)| key);
        self.arguments.iter_mut().chain(&mut self.filter).chain(&mut self.partition).chain(keys)
    }
}

/// What follows `OVER`.
struct Window {
    partition: Vec<Value>,
    order: Vec<(Value, SortOptions)>,
    bounds: [Bound; 2],
    /// For each bound that is an offset from the sort key, as in `RANGE 5 PRECEDING`, the key's value at that bound.
    edges: Vec<Value>,
}

impl Window {
    fn call(&self, function: impl Into<WindowFunctionDefinition>, arguments: Vec<Value>) -> WindowCall {
        WindowCall {
            function: function.into(),
            arguments,
            filter: None,
            partition: self.partition.iter().cloned().map(order::key).collect(),
            order: self.order.iter().map(|(key, options)| (order::sort_key(key.clone()), *options)).collect(),
            frame: WindowFrame::new(Some(true)),
        }
    }

    /// The frame in DataFusion's terms, if no row ever leaves it. DataFusion aggregates such frames correctly by itself.
    fn growing_frame(&self) -> Option<WindowFrame> {
        match self.bounds {
            [Bound::Unbounded, Bound::Unbounded] => Some(WindowFrame::new(None)),
            [Bound::Unbounded, Bound::Groups(0)] => Some(WindowFrame::new((!self.order.is_empty()).then_some(false))),
            [Bound::Unbounded, Bound::Rows(0)] => Some(WindowFrame::new(Some(true))),
            _ => None,
        }
    }

    fn framed(
        &self,
        work: Work,
        mut arguments: Vec<Value>,
        counts: Option<Value>,
        gives: &DataType,
    ) -> Result<WindowCall> {
        arguments.push(counts.unwrap_or(Value::literal(true)));
        let (mut keys, order): (Vec<_>, _) = self.order.iter().cloned().unzip();
        if !self.edges.is_empty() {
            keys =
                unify([keys.into_iter().map(on_a_line).collect::<Result<_>>()?, self.edges.clone()].concat(), "RANGE")?
                    .0;
        }
        arguments.extend(keys.into_iter().map(order::sort_key));
        let framed = Framed {
            work,
            bounds: self.bounds,
            order,
            is_partitioned: !self.partition.is_empty(),
            gives: gives.clone(),
        };
        Ok(self.call(WindowFunctionDefinition::WindowUDF(Arc::new(framed.into())), arguments))
    }
}

/// Casts a sort key to a type that neither wraps round nor overflows when a frame's offset is added.
fn on_a_line(key: Value) -> Result<Value> {
    match key.kind {
        TIME => cast(key, &INTERVAL),
        DataType::Float32 => cast(key, &DOUBLE),
        _ if key.kind.is_integer() => cast(key, &DataType::Decimal128(20, 0)),
        _ => Ok(key),
    }
}

impl Translator<'_> {
    pub(super) fn window_function(&mut self, name: &str, call: &Function, over: &WindowType) -> Result<Value> {
        self.level()?.check_allows(Allowed::Windows, name)?;
        self.check_may_have("a window function")?;
        let spec = match over {
            WindowType::NamedWindow(name) => self.named_window(name, usize::MAX)?,
            WindowType::WindowSpec(spec) => self.extended(spec, usize::MAX)?,
        };
        let clause = ("a window function", Allowed::Aggregates);
        let (request, window) = self.in_clause(clause, |this| Ok((this.request(name, call)?, this.window(&spec)?)))?;
        if self.functions.windows.contains_key(name) {
            let (call, gives) = self.positional(name, request, &window)?;
            return self.functions.usual(self.window_slot(call, &gives)?);
        }
        if !self.functions.is_aggregate(name) {
            return Err(Error::invalid(format!(
                "{name}() is neither a window function nor an aggregate, so it takes no OVER."
            )));
        }
        self.functions.aggregate(name, request, &mut |pass| {
            let pass = pass.sorting_itself();
            let Request { arguments, is_distinct, filter, .. } = pass.request;
            let call = match window.growing_frame().filter(|_| !is_distinct) {
                Some(frame) => WindowCall { filter, frame, ..window.call(pass.function, arguments) },
                None => window.framed(
                    Work::Aggregate { function: pass.function, is_distinct },
                    arguments,
                    filter,
                    &pass.gives,
                )?,
            };
            self.window_slot(call, &pass.gives)
        })
    }

    fn window_slot(&mut self, call: WindowCall, gives: &DataType) -> Result<Value> {
        if let Some((slot, _)) = self.level()?.windows.iter().find(|(_, known)| *known == call) {
            return Ok(slot.value());
        }
        let slot = self.plans.slot(call.function.name(), gives);
        self.level()?.windows.push((slot.clone(), call));
        Ok(slot.value())
    }

    /// Plans a window function that is no aggregate, such as `rank` or `lag`, and gives its type.
    fn positional(&self, name: &str, request: Request, window: &Window) -> Result<(WindowCall, DataType)> {
        if request.is_distinct || request.filter.is_some() || !request.order.is_empty() {
            return Err(Error::invalid(format!(
                "{name}() is no aggregate, and takes no DISTINCT, ORDER BY or FILTER."
            )));
        }
        let native = |arguments| window.call(self.functions.windows[name].clone(), arguments);
        let counts = |value: &Value| request.ignores_nulls.then(|| is_not_null(value.clone()));
        let whole = |value: Option<&Value>| cast(value.cloned().unwrap_or(Value::literal(1_i64)), &BIGINT);
        Ok(match (name, &request.arguments[..]) {
            ("row_number" | "rank" | "dense_rank", []) => (native(Vec::new()), DataType::UInt64),
            ("percent_rank" | "cume_dist", []) => (native(Vec::new()), DOUBLE),
            ("ntile", [count]) => match whole(Some(count))? {
                count if count.constant_integer().is_some_and(|count| count > 0) || self.scope.parameters.is_none() => {
                    (native(vec![count]), DataType::UInt64)
                }
                _ => return Err(Error::invalid("ntile() takes a constant that is greater than zero.")),
            },
            ("first_value" | "last_value", [value]) | ("nth_value", [value, _]) => {
                let (work, place) = (Work::Nth { from_end: name == "last_value" }, whole(request.arguments.get(1))?);
                (window.framed(work, vec![value.clone(), place], counts(value), &value.kind)?, value.kind.clone())
            }
            ("lag" | "lead", [value, rest @ ..]) if rest.len() <= 2 => {
                let default = rest.get(1).cloned().unwrap_or(Value::literal(ScalarValue::Null));
                let ((values, kind), rows) = (unify(vec![value.clone(), default], name)?, whole(rest.first())?);
                let is_fixed =
                    matches!(rows.constant_integer(), Some(0..1_000_000_000)) && values[1].constant().is_some();
                let arguments = |rows| vec![values[0].clone(), rows, values[1].clone()];
                if is_fixed && !request.ignores_nulls && !kind.is_null() {
                    return Ok((native(arguments(rows)), kind));
                }
                let ahead = if name == "lag" { negative(rows)? } else { rows };
                (window.framed(Work::Shift, arguments(ahead), counts(value), &kind)?, kind)
            }
            _ => return Err(no_function(name, &request.arguments)),
        })
    }

    /// Finds a named window among the first `before` definitions of the `WINDOW` clause.
    fn named_window(&mut self, name: &Ident, before: usize) -> Result<WindowSpec> {
        let mut defined = self
            .level()?
            .named_windows
            .iter()
            .take(before)
            .enumerate()
            .filter(|(_, own)| normalize(&own.0) == normalize(name));
        match (defined.next().map(|(place, own)| (place, own.1.clone())), defined.next().is_some()) {
            (None, _) => Err(Error::invalid(format!("There is no window {name}."))),
            (_, true) => Err(Error::invalid(format!("WINDOW names {name} twice."))),
            (Some((place, NamedWindowExpr::NamedWindow(other))), _) => self.named_window(&other, place),
            (Some((place, NamedWindowExpr::WindowSpec(spec))), _) => self.extended(&spec, place),
        }
    }

    /// Completes a window with what it inherits from the window that it names.
    fn extended(&mut self, spec: &WindowSpec, before: usize) -> Result<WindowSpec> {
        let Some(name) = &spec.window_name else { return Ok(spec.clone()) };
        let base = self.named_window(name, before)?;
        if !spec.partition_by.is_empty()
            || base.window_frame.is_some()
            || !(spec.order_by.is_empty() || base.order_by.is_empty())
        {
            return Err(Error::invalid(format!(
                "A window that extends {name} can only add the ORDER BY and the frame that {name} lacks."
            )));
        }
        Ok(WindowSpec {
            order_by: [&base.order_by[..], &spec.order_by].concat(),
            window_frame: spec.window_frame.clone(),
            ..base
        })
    }

    fn window(&mut self, spec: &WindowSpec) -> Result<Window> {
        let (partition, order) = (self.exprs(&spec.partition_by)?, self.sort_keys(&spec.order_by)?);
        let mut window = Window { partition, order, bounds: [Bound::Unbounded, Bound::Groups(0)], edges: Vec::new() };
        let Some(frame) = &spec.window_frame else { return Ok(window) };
        let ends = [&frame.start_bound, frame.end_bound.as_ref().unwrap_or(&WindowFrameBound::CurrentRow)];
        let stage = |bound: &WindowFrameBound| match bound {
            WindowFrameBound::Preceding(offset) => u8::from(offset.is_some()),
            WindowFrameBound::CurrentRow => 2,
            WindowFrameBound::Following(offset) => 3 + u8::from(offset.is_none()),
        };
        if stage(ends[0]) > stage(ends[1]).min(3) || stage(ends[1]) == 0 {
            return Err(Error::invalid(format!("A frame cannot run from {} to {}.", ends[0], ends[1])));
        }
        for (side, bound) in ends.into_iter().enumerate() {
            window.bounds[side] = match bound {
                WindowFrameBound::Preceding(None) | WindowFrameBound::Following(None) => Bound::Unbounded,
                WindowFrameBound::CurrentRow if frame.units == WindowFrameUnits::Rows => Bound::Rows(0),
                WindowFrameBound::CurrentRow => Bound::Groups(0),
                WindowFrameBound::Preceding(Some(offset)) => self.offset(offset, false, frame.units, &mut window)?,
                WindowFrameBound::Following(Some(offset)) => self.offset(offset, true, frame.units, &mut window)?,
            };
        }
        Ok(window)
    }

    fn offset(
        &mut self,
        offset: &ast::Expr,
        is_ahead: bool,
        units: WindowFrameUnits,
        window: &mut Window,
    ) -> Result<Bound> {
        let offset = match (self.expr(offset)?, &window.order[..]) {
            (offset, _) if units != WindowFrameUnits::Range => cast(offset, &BIGINT)?,
            (offset, [(key, _)]) if key.kind.is_temporal() && offset.kind.is_numeric() => {
                return Err(Error::invalid("RANGE over dates or times takes an INTERVAL as its offset."));
            }
            (offset, [(key, _)]) if key.kind.is_temporal() => cast(offset, &INTERVAL)?,
            (offset, [_]) => offset,
            _ => return Err(Error::invalid("RANGE with an offset needs exactly one expression in ORDER BY.")),
        };
        let is_valid = compare(offset.clone(), Operator::GtEq, Value::literal("0"))? == Value::literal(true);
        if !is_valid && (self.scope.parameters.is_some() || offset.constant().is_some()) {
            return Err(Error::invalid("A frame's offset must be a constant, and neither negative nor NULL."));
        }
        let count = offset.constant_integer().unwrap_or_default() * if is_ahead { 1 } else { -1 };
        Ok(match units {
            WindowFrameUnits::Rows => Bound::Rows(count),
            WindowFrameUnits::Groups => Bound::Groups(count),
            WindowFrameUnits::Range => {
                let (key, options) = window.order[0].clone();
                let operator = if is_ahead == options.descending { Operator::Minus } else { Operator::Plus };
                window.edges.push(operate(on_a_line(key)?, operator, offset)?);
                Bound::Value
            }
        })
    }

    /// Adds the columns of the window functions. `inherited` is the order that the rows have already.
    pub(super) fn windowed(
        &mut self,
        plan: LogicalPlan,
        mut calls: Vec<(Slot, WindowCall)>,
        inherited: &Order,
    ) -> Result<LogicalPlan> {
        for (_, call) in &mut calls {
            if call.order.is_empty() && ["row_number", "lag", "lead", "ntile"].contains(&call.function.name()) {
                call.order = inherited.iter().map(|(slot, options)| (slot.value(), *options)).collect();
            }
        }
        // DataFusion needs the constant arguments of these functions as literals, so they are not made into columns.
        let is_read_off = |call: &WindowCall| matches!(call.function.name(), "lag" | "lead" | "ntile");
        let values = calls.iter_mut().flat_map(|(_, call)| {
            let fixed = if is_read_off(call) {
                usize::from(call.function.name() != "ntile")..call.arguments.len()
            } else {
                0..0
            };
            call.values_mut().enumerate().filter(move |(place, _)| !fixed.contains(place)).map(|(_, value)| value)
        });
        let mut plan = self.plans.settle(plan, values)?;
        while let Some((_, WindowCall { partition, order, .. })) = calls.first().cloned() {
            let alike = calls.extract_if(.., |(_, call)| call.partition == partition && call.order == order);
            let slot_of = |value: &Value| {
                value.expr.try_as_col().map(|column| Slot { column: column.clone(), kind: value.kind.clone() })
            };
            let order =
                sort_exprs(&order.iter().filter_map(|(key, options)| Some((slot_of(key)?, *options))).collect());
            let exprs = alike.map(|(slot, call)| {
                let mut function =
                    WindowFunction::new(call.function, call.arguments.into_iter().map(|value| value.expr).collect());
                function.params.partition_by = call.partition.into_iter().map(|value| value.expr).collect();
                function.params.filter = call.filter.map(|filter| Box::new(filter.expr));
                (function.params.order_by, function.params.window_frame) = (order.clone(), call.frame);
                slot.holding(function.into())
            });
            plan = self.plans.window(plan, exprs.collect())?;
        }
        Ok(plan)
    }
}
