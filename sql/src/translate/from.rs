//! `FROM`: tables, subqueries, table functions, and joins.

use std::sync::Arc;

use arrow::datatypes::DataType;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::scan::register::scanned_register;
use datafusion::catalog::TableFunctionArgs;
use datafusion::common::TableReference;
use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::utils::split_conjunction_owned;
use datafusion::logical_expr::{JoinType, LogicalPlan, LogicalPlanBuilder, Operator, SubqueryAlias};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, Join, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins,
};

use super::calls::{function_name, unnamed};
use super::names::{Level, Reach, Visible, find};
use super::outer_columns::has_subquery;
use super::plans::{ASCENDING, Slot, one_row};
use super::query::rename;
use super::{Relation, Translator, unsupported};
use crate::lookup::LookupSource;
use crate::lookup::rewrite::lookup_join;
use crate::optimize::simplify::as_condition;
use crate::parse::inspect::place_of;
use crate::parse::postgres::call_names;
use crate::parse::{ValidClause, normalize};
use crate::semantics::casts::cast;
use crate::semantics::compare::compare;
use crate::semantics::json;
use crate::semantics::logic::{all, coalesce};
use crate::semantics::types::{BIGINT, unify};
use crate::semantics::value::Value;

fn reads_register(plan: &LogicalPlan) -> bool {
    let is_register = |node: &LogicalPlan| {
        let LogicalPlan::TableScan(scan) = node else { return Ok(false) };
        Ok(source_as_provider(&scan.source).is_ok_and(|provider| scanned_register(provider.as_ref()).is_some()))
    };
    plan.exists(is_register).unwrap_or(false)
}

/// Whether a bound is a constant that is small enough for DataFusion's series, which steps past its end and could overflow.
fn is_countable(bound: &Value) -> bool {
    bound.constant_integer().is_some_and(|bound| bound.checked_mul(2).is_some())
}

/// The time of a table that is looked up at each row's own business time.
fn lookup_time(factor: &TableFactor) -> Option<ast::Expr> {
    let TableFactor::Table { with_hints, .. } = factor else { return None };
    ValidClause::among(with_hints)?.lookup_time().cloned()
}

fn aliased(mut relation: Relation, alias: Option<&TableAlias>) -> Result<Relation> {
    if let Some(alias) = alias {
        let table = TableReference::bare(normalize(&alias.name));
        relation.columns.retain(|column| column.reach != Reach::ByItsTable);
        relation.columns.iter_mut().for_each(|column| column.table = Some(table.clone()));
        rename(&mut relation, &alias.columns, &alias.name)?;
    }
    Ok(relation)
}

impl Translator<'_> {
    pub(super) fn from(&mut self, tables: &[TableWithJoins]) -> Result<Relation> {
        let Some((first, others)) = tables.split_first() else {
            return Ok(Relation { plan: one_row()?, columns: Vec::new(), order: Vec::new() });
        };
        others.iter().try_fold(self.joins(first, &[])?, |left, next| {
            let right = self.joins(next, &left.columns)?;
            self.joined(left, right, JoinType::Inner, &JoinConstraint::None)
        })
    }

    /// `beside` are the columns to the left, which only a lateral table sees.
    fn joins(&mut self, from: &TableWithJoins, beside: &[Visible]) -> Result<Relation> {
        let first = self.table(&from.relation, beside)?;
        if let Some(source) = LookupSource::of(&first.plan) {
            return Err(source.misplaced());
        }
        from.joins.iter().try_fold(first, |left, join| self.join(left, join, beside))
    }

    pub(super) fn join(&mut self, left: Relation, join: &Join, beside: &[Visible]) -> Result<Relation> {
        use JoinOperator as Sql;
        let (kind, constraint) = match &join.join_operator {
            Sql::Join(on) | Sql::Inner(on) | Sql::CrossJoin(on) => (JoinType::Inner, on),
            Sql::Left(on) | Sql::LeftOuter(on) => (JoinType::Left, on),
            Sql::Right(on) | Sql::RightOuter(on) => (JoinType::Right, on),
            Sql::FullOuter(on) => (JoinType::Full, on),
            Sql::Semi(on) | Sql::LeftSemi(on) => (JoinType::LeftSemi, on),
            Sql::Anti(on) | Sql::LeftAnti(on) => (JoinType::LeftAnti, on),
            Sql::RightSemi(on) => (JoinType::RightSemi, on),
            Sql::RightAnti(on) => (JoinType::RightAnti, on),
            Sql::AsOf { match_condition, constraint } => {
                let right = self.table(&join.relation, beside)?;
                return self.as_of_join(left, right, match_condition, constraint);
            }
            _ => return Err(unsupported(join.to_string().trim_start())),
        };
        if let TableFactor::Table { name, alias, .. } = &join.relation
            && let Some(time) = lookup_time(&join.relation)
        {
            let right = aliased(self.source(name, alias.as_ref())?, alias.as_ref())?;
            return self.valid_lookup(left, right, (kind, constraint), &time);
        }
        let sees_left = matches!(kind, JoinType::Inner | JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti);
        let right = self.table(&join.relation, &[beside, if sees_left { &left.columns } else { &[] }].concat())?;
        self.joined(left, right, kind, constraint)
    }

    /// A join's condition, and the columns that `USING` merges.
    pub(super) fn join_condition(
        &mut self,
        [left, right]: [&mut Relation; 2],
        kind: JoinType,
        constraint: &JoinConstraint,
    ) -> Result<(Value, Vec<Visible>)> {
        let mut tables = right.columns.iter().filter_map(|column| column.table.as_ref());
        if let Some(twice) = tables.find(|table| left.columns.iter().any(|column| column.table.as_ref() == Some(table)))
        {
            return Err(Error::invalid(format!("FROM names {twice} twice. Give one an alias.")));
        }
        Ok(match constraint {
            JoinConstraint::None => (Value::literal(true), Vec::new()),
            JoinConstraint::On(condition) => {
                let level = Level::new([&left.columns[..], &right.columns].concat(), "ON");
                (self.within(level, |this| this.condition(condition, "ON"))?.0, Vec::new())
            }
            JoinConstraint::Using(names) => using(left, right, kind, names.iter().map(function_name).collect())?,
            JoinConstraint::Natural => {
                let names = |side: &Relation| -> Vec<String> {
                    side.columns
                        .iter()
                        .filter(|column| column.reach == Reach::Anyhow)
                        .map(|column| column.name.clone())
                        .collect()
                };
                let (mut common, others) = (names(left), names(right));
                common.retain(|name| others.contains(name) && !SYSTEM_COLUMNS.contains(&&name[..]));
                using(left, right, kind, common)?
            }
        })
    }

    fn joined(
        &mut self,
        mut left: Relation,
        mut right: Relation,
        kind: JoinType,
        constraint: &JoinConstraint,
    ) -> Result<Relation> {
        let (condition, mut merged) = self.join_condition([&mut left, &mut right], kind, constraint)?;
        let plan = match (LookupSource::of(&right.plan), kind) {
            (Some(source), _) => {
                let (level, clause) = (Level::new(left.columns.clone(), "a point"), source.clause().clone());
                let (point, _) =
                    self.within(level, |this| this.expr(&clause.expr)).map_err(|error| source.wrong_point(error))?;
                if has_subquery(&condition.expr) || has_subquery(&point.expr) {
                    return Err(Error::unsupported("A lookup join cannot have a subquery. Put it in WHERE."));
                }
                let conditions = split_conjunction_owned(as_condition(condition.expr));
                lookup_join([left.plan, right.plan], kind, conditions, point, source)?
            }
            (None, JoinType::Right | JoinType::RightSemi | JoinType::RightAnti) => {
                self.plans.join(right.plan, left.plan, kind.swap(), condition)?
            }
            (None, _) => self.plans.join(left.plan, right.plan, kind, condition)?,
        };
        let plan = self.plans.settle(plan, merged.iter_mut().map(|column| &mut column.value))?;
        let (columns, mut order) = match kind {
            JoinType::LeftSemi | JoinType::LeftAnti => (left.columns, left.order),
            JoinType::RightSemi | JoinType::RightAnti => (right.columns, right.order),
            _ => ([left.columns, right.columns].concat(), [left.order, right.order].concat()),
        };
        order.retain(|_| self.keeps_register_order);
        Ok(Relation { plan, columns: [merged, columns].concat(), order })
    }

    fn table(&mut self, factor: &TableFactor, beside: &[Visible]) -> Result<Relation> {
        match factor {
            _ if let Some(time) = lookup_time(factor) => Err(Error::invalid(format!(
                "The time {time} names a column, which makes it a lookup. That needs the state table on the right of a JOIN or LEFT JOIN … ON its key."
            ))),
            TableFactor::Table { name, alias, .. } if self.sources.contains_key(&place_of(name)) => {
                aliased(self.source(name, alias.as_ref())?, alias.as_ref())
            }
            TableFactor::Table { name, alias, args: None, .. } => {
                let name = function_name(name);
                let cte = self.ctes.iter_mut().rfind(|cte| cte.name == name).ok_or_else(|| {
                    Error::invalid(format!(
                        "{name} can read itself only after a UNION, with no ORDER BY, LIMIT or WITH around that."
                    ))
                })?;
                cte.is_used = true;
                let relation = cte.relation.clone();
                let mut relation = self.closed(relation)?;
                relation.columns.iter_mut().for_each(|column| column.table = Some(TableReference::bare(&name[..])));
                aliased(relation, alias.as_ref())
            }
            TableFactor::Table {
                name,
                alias,
                args: Some(ast::TableFunctionArgs { args, .. }),
                with_ordinality,
                ..
            }
            | TableFactor::Function { name, alias, args, with_ordinality, .. } => {
                let arguments = plain(args, name)?;
                self.table_function(&function_name(name), arguments, alias.as_ref(), *with_ordinality, beside)
            }
            TableFactor::UNNEST { alias, array_exprs, with_offset: false, with_ordinality, .. } => {
                self.table_function("unnest", array_exprs.iter().collect(), alias.as_ref(), *with_ordinality, beside)
            }
            TableFactor::Derived { lateral, subquery, alias, sample: None } => {
                let level = Level::new(if *lateral { beside.to_vec() } else { Vec::new() }, "FROM");
                let (relation, _) = self.within(level, |this| this.query(subquery, false))?;
                let mut relation = self.closed(relation)?;
                relation.columns.iter_mut().for_each(|column| column.table = None);
                // A tool wraps a query that it has described, and uses the names that it was told.
                if self.scope.postgres.is_some() && alias.as_ref().is_none_or(|alias| alias.columns.is_empty()) {
                    for (place, name) in call_names(subquery, relation.columns.len()) {
                        let second = Visible { name, reach: Reach::ByName, ..relation.columns[place].clone() };
                        if relation
                            .columns
                            .iter()
                            .all(|column| column.name != second.name || column.reach == Reach::ByName)
                        {
                            relation.columns.push(second);
                        }
                    }
                }
                aliased(relation, alias.as_ref())
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                aliased(self.joins(table_with_joins, beside)?, alias.as_ref())
            }
            TableFactor::Pivot { .. } => Err(Error::unsupported(
                "PIVOT is not supported. Write an aggregate with FILTER (WHERE …) for each column.",
            )),
            TableFactor::Unpivot { .. } => {
                Err(Error::unsupported("UNPIVOT is not supported. Use UNION ALL, or LATERAL (VALUES …)."))
            }
            other => Err(unsupported(other)),
        }
    }

    /// Gives a plan a qualifier that nothing else in this query has: `name`, if that is still free.
    fn qualified(&mut self, plan: LogicalPlan, name: &str) -> Result<LogicalPlan> {
        let is_free = self.qualifiers.insert(name.to_owned());
        let qualifier = TableReference::bare(if is_free { name.to_owned() } else { self.plans.fresh(name).name });
        Ok(match &plan {
            LogicalPlan::TableScan(scan) if scan.table_name == qualifier => plan,
            _ => LogicalPlan::SubqueryAlias(SubqueryAlias::try_new(Arc::new(plan), qualifier)?),
        })
    }

    fn source(&mut self, name: &ObjectName, alias: Option<&TableAlias>) -> Result<Relation> {
        let (written, source) = &self.sources[&place_of(name)];
        let (written, options, plan) = (written.clone(), source.order.clone(), source.plan.clone());
        let names: Vec<String> = plan.schema().fields().iter().map(|field| field.name().clone()).collect();
        let plan =
            self.qualified(plan, &alias.map_or_else(|| written.table().to_owned(), |alias| normalize(&alias.name)))?;
        let mut slots = Slot::all(plan.schema());
        let mut order: Vec<_> = slots.split_off(slots.len() - options.len()).into_iter().zip(options).collect();
        if self.keeps_register_order && order.is_empty() && reads_register(&plan) {
            let [commit, seq, _] = SYSTEM_COLUMNS.map(|name| slots.iter().find(|slot| slot.column.name == name));
            order.extend(
                commit
                    .zip(seq)
                    .into_iter()
                    .flat_map(|(commit, seq)| [(commit.clone(), ASCENDING), (seq.clone(), ASCENDING)]),
            );
        }
        let visible = |(slot, name): (&Slot, String)| Visible {
            table: Some(written.clone()),
            ..Visible::new(&name, slot.value())
        };
        Ok(Relation { columns: slots.iter().zip(names).map(visible).collect(), plan, order })
    }

    fn table_function(
        &mut self,
        name: &str,
        arguments: Vec<&ast::Expr>,
        alias: Option<&TableAlias>,
        is_numbered: bool,
        beside: &[Visible],
    ) -> Result<Relation> {
        let own = |this: &mut Self| this.within(Level::new(Vec::new(), "FROM"), |this| this.exprs(arguments));
        let ((arguments, _), _) = self.within(Level::new(beside.to_vec(), "FROM"), own)?;
        let is_series = matches!(name, "generate_series" | "range");
        let (plan, slots) = match is_series && !is_numbered && arguments.iter().all(is_countable) {
            true => self.counting(name, arguments)?,
            false => {
                let mut lists = match name {
                    "unnest" if !arguments.is_empty() => arguments,
                    "range" => vec![self.call(name, arguments)?],
                    _ if let Some(lists) = json::entries_of(name, &arguments) => lists?,
                    _ if let Some(list) = self.list_of_rows(name, &arguments)? => vec![list],
                    // Any other function gives one row.
                    _ => {
                        let unknown = |_| Error::invalid(format!("There is no table function {name}."));
                        let value = self.call(name, arguments).map_err(unknown)?;
                        vec![self.call("make_array", [value])?]
                    }
                };
                if is_numbered {
                    let lengths = lists
                        .iter()
                        .map(|list| self.call("array_length", [list.clone()]))
                        .collect::<Result<Vec<_>>>()?;
                    lists.push(self.call("generate_series", [Value::literal(1_i64), self.call("greatest", lengths)?])?);
                }
                let slots = lists.iter().map(|list| self.plans.element(list)).collect::<Result<Vec<_>>>()?;
                (self.plans.unnest(one_row()?, slots.iter().cloned().zip(lists).collect())?, slots)
            }
        };
        let table = Some(TableReference::bare(name));
        let own_names = match name {
            _ if is_series => &["value"],
            "pg_get_keywords" => &["word"],
            _ => json::column_names(name),
        };
        let column = |(place, slot): (usize, &Slot)| Visible {
            table: table.clone(),
            ..Visible::new(own_names.get(place).unwrap_or(&name), slot.value())
        };
        let mut columns: Vec<Visible> = slots.iter().enumerate().map(column).collect();
        if let Some(last) = columns.last_mut().filter(|_| is_numbered) {
            last.name = "ordinality".to_owned();
        }
        // As in PostgreSQL, a function's one column goes by the name of its table too.
        if slots.len() == 1 + usize::from(is_numbered) && alias.is_none_or(|alias| alias.columns.is_empty()) {
            let second = alias.map_or(name.to_owned(), |alias| normalize(&alias.name));
            match !own_names.is_empty() {
                true => columns.push(Visible { name: second, reach: Reach::ByName, ..columns[0].clone() }),
                false => columns[0].name = second,
            }
        }
        aliased(Relation { plan, columns, order: Vec::new() }, alias)
    }

    /// A series of whole numbers, which is made as it is read.
    fn counting(&mut self, name: &str, bounds: Vec<Value>) -> Result<(LogicalPlan, Vec<Slot>)> {
        let state = &self.scope.planner.state;
        let function =
            state.table_functions().get(name).ok_or_else(|| Error::internal(format!("{name} is missing.")))?;
        let bounds = bounds.into_iter().map(|bound| Ok(cast(bound, &BIGINT)?.expr)).collect::<Result<Vec<_>>>()?;
        let provider = function.create_table_provider_with_args(TableFunctionArgs::new(&bounds, state))?;
        let table = TableReference::bare(self.plans.fresh(name).name);
        let plan = LogicalPlanBuilder::scan(table, provider_as_source(provider), None)?.build()?;
        let slots = Slot::all(plan.schema());
        Ok((plan, slots))
    }
}

fn plain<'a>(arguments: &'a [FunctionArg], name: &ObjectName) -> Result<Vec<&'a ast::Expr>> {
    unnamed(arguments).ok_or_else(|| Error::invalid(format!("{name} takes its arguments by position.")))
}

/// Translates `USING` into its condition and its merged columns. Each column is the left side's, the right side's in a right
/// join, or whichever is not NULL in a full join.
fn using(
    left: &mut Relation,
    right: &mut Relation,
    kind: JoinType,
    names: Vec<String>,
) -> Result<(Value, Vec<Visible>)> {
    let (mut conditions, mut merged) = (Vec::new(), Vec::new());
    for name in names {
        let take = |relation: &mut Relation, side: &str| {
            let twice =
                |_| Error::invalid(format!("USING names {name}, and the join's {side} side has it twice. Use ON."));
            let missing =
                || Error::invalid(format!("USING names {name}, and the join's {side} side has no such column."));
            let value = find(&relation.columns, None, &name).map_err(twice)?.ok_or_else(missing)?.value.clone();
            relation
                .columns
                .iter_mut()
                .filter(|column| column.name == name)
                .for_each(|column| column.reach = Reach::ByItsTable);
            Ok::<_, Error>(value)
        };
        let sides = vec![take(left, "left")?, take(right, "right")?];
        conditions.push(compare(sides[0].clone(), Operator::Eq, sides[1].clone())?);
        let (mut sides, _): (_, DataType) = unify(sides, "USING")?;
        let value = match kind {
            JoinType::Full => coalesce(sides)?,
            JoinType::Right | JoinType::RightSemi | JoinType::RightAnti => sides.remove(1),
            _ => sides.remove(0),
        };
        merged.push(Visible::new(&name, value));
    }
    Ok((all(conditions), merged))
}
