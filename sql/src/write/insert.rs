//! `INSERT`, and the path by which all rows reach a register.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::{concat, take};
use asofdb_catalog::commit::Change;
use asofdb_catalog::definitions::intake::Intake;
use asofdb_catalog::model::column::{Column, SYSTEM_COLUMNS};
use asofdb_catalog::model::conform::{BadValue, conform};
use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::Table;
use asofdb_catalog::register::append::Appender;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{self, Query};
use futures::TryStreamExt;

use super::Transaction;
use crate::parse::inspect::plain_values;
use crate::parse::{Contents, Name, Write};
use crate::session::jobs::Job;
use crate::session::parameters::Parameters;
use crate::translate::scope::{Purpose, Scope};

/// Takes rows for some of a register's columns.
pub(super) struct Sink {
    pub table: Arc<Table>,
    intake: Intake,
    /// The register's column for each incoming one.
    pub targets: Vec<usize>,
    appender: Appender,
    pub rows: usize,
    /// How many of them came from earlier statements.
    earlier_rows: usize,
}

impl Sink {
    pub(super) async fn push(&mut self, incoming: &[ArrayRef], rows: usize) -> Result<()> {
        let before = self.rows - self.earlier_rows;
        self.push_placed(incoming, rows, |row| format!("Row {}", before + row + 1)).await
    }

    /// `place` names a row in an error.
    pub(super) async fn push_placed(
        &mut self,
        incoming: &[ArrayRef],
        rows: usize,
        place: impl Fn(usize) -> String,
    ) -> Result<()> {
        let given = |index| incoming.get(self.targets.iter().position(|target| *target == index)?).cloned();
        let completed = self.intake.complete(given, rows).map_err(|bad| self.refusal(&bad, place))?;
        self.rows += rows;
        self.appender.push(completed).await
    }

    pub(super) fn refusal(&self, bad: &BadValue, place: impl Fn(usize) -> String) -> Error {
        Error::invalid(format!(
            "{} cannot go into {}: {bad}.",
            bad.row.map_or("The rows".to_owned(), place),
            self.table.name
        ))
    }

    fn conform(&self, values: &ArrayRef, column: &Column, row_of: impl Fn(usize) -> usize) -> Result<ArrayRef> {
        conform(values, column, &self.intake.zone)
            .map_err(|bad| self.refusal(&bad, |row| format!("Row {}", row_of(row) + 1)))
    }

    pub(super) fn check_width(&self, width: usize) -> Result<()> {
        if width == self.targets.len() {
            return Ok(());
        }
        let names: Vec<&str> = self.targets.iter().map(|index| self.table.columns[*index].name.as_str()).collect();
        Err(Error::invalid(format!(
            "The insert gives {width} values for the {} columns of {} ({}).",
            names.len(),
            self.table.name,
            names.join(", ")
        )))
    }

    /// Evaluates each cell for all rows of parameters at once. Each is converted by itself, since
    /// a common type for a column's cells could lose what the column's own type keeps.
    async fn push_values(&mut self, rows: &[&[ast::Expr]], scope: &Scope) -> Result<()> {
        rows.iter().try_for_each(|row| self.check_width(row.len()))?;
        let runs = scope.parameters.as_ref().map_or(1, |parameters| parameters.0.num_rows());
        let count = rows.len() * runs;
        // The values come grouped by row of `VALUES`. The register must get them grouped by row of parameters.
        let order =
            UInt32Array::from_iter_values((0..count).map(|out| (out % rows.len() * runs + out / rows.len()) as u32));
        let mut columns = Vec::new();
        for (place, target) in self.targets.iter().enumerate() {
            let mut cells = Vec::new();
            for (row, expr) in
                scope.exprs(rows.iter().map(|row| null_for_default(&row[place])))?.into_iter().enumerate()
            {
                cells.push(
                    self.conform(&scope.evaluate(expr)?, &self.table.columns[*target], |run| run * rows.len() + row)?,
                );
            }
            let column = concat(&cells.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?;
            columns.push(if runs > 1 && rows.len() > 1 { take(&column, &order, None)? } else { column });
        }
        self.push(&columns, count).await
    }

    pub(super) async fn push_plan(&mut self, plan: &LogicalPlan, scope: &Scope, job: &Arc<Job>) -> Result<()> {
        self.check_width(plan.schema().fields().len())?;
        let mut batches = scope.planner.run_in_order(&scope.planner.state.optimize(plan)?, job).await?;
        while let Some(batch) = batches.try_next().await? {
            self.push(batch.columns(), batch.num_rows()).await?;
        }
        Ok(())
    }
}

fn null_for_default(cell: &ast::Expr) -> ast::Expr {
    match cell {
        ast::Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("default") => {
            ast::Expr::value(ast::Value::Null)
        }
        other => other.clone(),
    }
}

pub(super) fn targets(table: &Table, names: &[String]) -> Result<Vec<usize>> {
    if names.is_empty() {
        return Ok((0..table.user_columns().len()).collect());
    }
    let mut targets = Vec::new();
    for name in names {
        match table.user_columns().iter().position(|column| column.name == *name) {
            Some(index) if targets.contains(&index) => {
                return Err(Error::invalid(format!("The insert names {name} twice.")));
            }
            Some(index) => targets.push(index),
            None if SYSTEM_COLUMNS.contains(&name.as_str()) => {
                return Err(Error::invalid(format!("{name} is set by the server. Leave it out of the insert.")));
            }
            None => return Err(no_such_column(table, name)),
        }
    }
    Ok(targets)
}

pub(super) fn no_such_column(table: &Table, name: &str) -> Error {
    let names: Vec<&str> = table.user_columns().iter().map(|column| column.name.as_str()).collect();
    Error::invalid(format!("{} has no column {name}. It has {}.", table.name, names.join(", ")))
}

impl Transaction<'_> {
    pub(super) fn sink(&self, table: Arc<Table>, targets: Vec<usize>) -> Result<Sink> {
        let intake = Intake::new(&self.definitions, table.clone(), &self.scope.planner.zone)?;
        Ok(Sink {
            appender: self.context.store().tables().appender(table.clone(), self.row_count),
            table,
            intake,
            targets,
            rows: 0,
            earlier_rows: 0,
        })
    }

    /// Adds the sink's rows to the transaction. If all of them were repeated events, it adds no change, and so needs no
    /// commit.
    pub(super) async fn append(&mut self, sink: Sink) -> Result<()> {
        let rows = sink.appender.finish().await?;
        self.row_count += rows.count();
        self.dropped_early += sink.rows as i64 - rows.count();
        self.repeats.push(rows.repeats.clone());
        if rows.count() > 0 || sink.rows == 0 {
            self.changes.push(Change::Append(rows));
        }
        self.binder.written.insert(sink.table.name.clone());
        Ok(())
    }

    pub(super) async fn insert(&mut self, table: &Name, columns: &[String], query: &Query) -> Result<()> {
        let table = self.register(&table.in_schema(&self.scope.schema))?;
        let (targets, zone) = (targets(&table, columns)?, &self.scope.planner.zone);
        let is_alike =
            |sink: &mut Sink| Arc::ptr_eq(&sink.table, &table) && sink.targets == targets && sink.intake.zone == *zone;
        let mut sink = match self.unfinished.take_if(is_alike) {
            Some(sink) => Sink { earlier_rows: sink.rows, ..sink },
            None => self.finish_rows().await.and_then(|()| self.sink(table, targets))?,
        };
        self.pour(&mut sink, query, &self.scope.clone()).await?;
        self.binder.written.insert(sink.table.name.clone());
        self.unfinished = Some(sink);
        if self.stays_open { Ok(()) } else { self.finish_rows().await }
    }

    /// Appends the rows that the last inserts have left in their sink.
    pub(crate) async fn finish_rows(&mut self) -> Result<()> {
        match self.unfinished.take() {
            Some(sink) => self.append(sink).await,
            None => Ok(()),
        }
    }

    pub(super) async fn fill(&mut self, mut sink: Sink, query: &Query, scope: &Scope) -> Result<()> {
        self.pour(&mut sink, query, scope).await?;
        self.append(sink).await
    }

    async fn pour(&mut self, sink: &mut Sink, query: &Query, scope: &Scope) -> Result<()> {
        if let Some(rows) = plain_values(query) {
            sink.push_values(&rows, scope).await?;
        } else {
            for parameters in scope.parameters.iter().flat_map(Parameters::rows).collect::<Vec<_>>() {
                let scope = Scope { parameters: Some(parameters), ..scope.clone() };
                sink.push_plan(&self.plan_rows(query, &scope).await?, &scope, self.job).await?;
                self.binder.written.insert(sink.table.name.clone());
            }
        }
        Ok(())
    }

    /// The name and type of each column that `names` are, or else of all that a write can give.
    pub(crate) fn columns_to_write(&self, table: &Name, names: &[String]) -> Result<Vec<Column>> {
        let table = self.register(&table.in_schema(&self.scope.schema))?;
        Ok(targets(&table, names)?.into_iter().map(|place| table.columns[place].clone()).collect())
    }

    pub(crate) async fn note_parameters(&mut self, step: &Write) -> Result<()> {
        let (query, kinds) = match step {
            Write::Insert { table, columns, query } => {
                let table = self.register(&table.in_schema(&self.scope.schema))?;
                (query, targets(&table, columns)?.into_iter().map(|index| table.columns[index].kind.arrow()).collect())
            }
            Write::CreateRegister { contents: Contents::Query(query), .. } => (query, Vec::new()),
            Write::Mutate { .. } => return self.run(step).await,
            _ => return Ok(()),
        };
        let rows = match plain_values(query) {
            Some(rows) => {
                rows.iter().map(|row| self.scope.exprs(row.iter().map(null_for_default))).collect::<Result<_>>()?
            }
            None => match self.binder.query(query.as_ref().clone(), &self.scope, Purpose::Write).await? {
                LogicalPlan::Projection(projection) => vec![projection.expr],
                _ => Vec::new(),
            },
        };
        for (place, cell) in rows.into_iter().flat_map(|row| row.into_iter().enumerate()) {
            self.binder.parameter_types.note(&cell.unalias(), kinds.get(place));
        }
        Ok(())
    }
}
