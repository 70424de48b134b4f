//! The select list: its columns, their names, and what `*` stands for.

use arrow::datatypes::DataType;
use asofdb_catalog::model::column::SYSTEM_COLUMNS;
use asofdb_catalog::model::error::{Error, Result};
use datafusion::sql::sqlparser::ast::{
    self, ExcludeSelectItem, RenameSelectItem, SelectItem, SelectItemQualifiedWildcardKind, WildcardAdditionalOptions,
};

use super::calls::{function_name, plain_arguments};
use super::names::{Reach, Visible, no_such_column, table_reference};
use super::select::Clauses;
use super::{Translator, unsupported};
use crate::parse::inspect::name_of;
use crate::parse::normalize;
use crate::semantics::patterns;
use crate::semantics::value::Value;

impl Translator<'_> {
    pub(super) fn items(&mut self, clauses: &Clauses) -> Result<Vec<Visible>> {
        let (mut columns, mut named) = (Vec::new(), Vec::<(Option<String>, String)>::new());
        for item in clauses.items {
            match item {
                SelectItem::ExprWithAlias { expr, alias } => {
                    columns.push(Visible::new(&normalize(alias), self.output(expr)?))
                }
                SelectItem::UnnamedExpr(expr) if let Some(fields) = self.unnested_struct(expr)? => {
                    columns.extend(fields)
                }
                SelectItem::UnnamedExpr(expr) => {
                    let (table, name) = name_of(expr);
                    let earlier: Vec<_> =
                        named.iter().filter(|(_, other)| *other == name).map(|(table, _)| table).collect();
                    let is_repeat = earlier.iter().any(|other| other.is_none() || table.is_none() || **other == table);
                    let own = if is_repeat { format!("{name}_{}", earlier.len()) } else { name.clone() };
                    columns.push(Visible::new(&own, self.output(expr)?));
                    named.push((table, name));
                }
                SelectItem::Wildcard(options) => columns.extend(self.star(None, options, clauses)?),
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(table), options) => {
                    columns.extend(self.star(Some(table), options, clauses)?);
                }
                other => return Err(unsupported(other)),
            }
        }
        Ok(columns)
    }

    /// `unnest` of a struct gives a column for each field.
    fn unnested_struct(&mut self, expr: &ast::Expr) -> Result<Option<Vec<Visible>>> {
        let ast::Expr::Function(call) = expr else { return Ok(None) };
        let Some([argument]) = plain_arguments(call)
            .filter(|_| function_name(&call.name) == "unnest")
            .as_deref()
            .and_then(|all| <[_; 1]>::try_from(all).ok())
        else {
            return Ok(None);
        };
        if matches!(argument, ast::Expr::Function(inner) if function_name(&inner.name) == "generate_series") {
            return Ok(None);
        }
        let value = self.expr(argument)?;
        let DataType::Struct(fields) = &value.kind else { return Ok(None) };
        fields
            .iter()
            .map(|field| Ok(Visible::new(field.name(), self.field(value.clone(), field.name())?)))
            .collect::<Result<_>>()
            .map(Some)
    }

    fn star(
        &mut self,
        table: Option<&ast::ObjectName>,
        options: &WildcardAdditionalOptions,
        clauses: &Clauses,
    ) -> Result<Vec<Visible>> {
        let parts: Option<Vec<String>> =
            table.map(|table| table.0.iter().filter_map(|part| part.as_ident().map(normalize)).collect());
        let qualifier = parts.as_deref().and_then(table_reference);
        let is_meant = |column: &&Visible| match &qualifier {
            Some(table) => column.is_of(table) && column.reach != Reach::ByName,
            None => column.reach == Reach::Anyhow && parts.is_none(),
        };
        let mut columns: Vec<Visible> = self
            .level()?
            .columns
            .iter()
            .filter(is_meant)
            .map(|column| Visible { reach: Reach::Anyhow, ..column.clone() })
            .collect();
        if columns.is_empty() {
            return Err(Error::invalid(
                table.map_or("* needs a table in FROM.".to_owned(), |table| format!("FROM has no table {table}.")),
            ));
        }
        let excluded = match &options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => &[],
        };
        let excepted = options
            .opt_except
            .iter()
            .flat_map(|except| [&except.first_element].into_iter().chain(&except.additional_elements));
        let renamed = match &options.opt_rename {
            Some(RenameSelectItem::Single(one)) => std::slice::from_ref(one),
            Some(RenameSelectItem::Multiple(all)) => all,
            None => &[],
        };
        let place_of = |columns: &[Visible], name: &ast::Ident| {
            let name = normalize(name);
            columns.iter().position(|column| column.name == name).ok_or_else(|| no_such_column(&[name], columns))
        };
        for name in excluded.iter().filter_map(|name| name.0.last()?.as_ident()).chain(excepted) {
            place_of(&columns, name)?;
            columns.retain(|column| column.name != normalize(name));
        }
        for item in options.opt_replace.iter().flat_map(|replace| &replace.items) {
            let place = place_of(&columns, &item.column_name)?;
            columns[place].value = self.expr(&item.expr)?;
        }
        // All columns are found before any is renamed, so that two can swap names.
        let places = renamed.iter().map(|item| place_of(&columns, &item.ident)).collect::<Result<Vec<_>>>()?;
        places.into_iter().zip(renamed).for_each(|(place, item)| columns[place].name = normalize(&item.alias));
        if let Some(like) = &options.opt_ilike {
            let is_like =
                |name: &str| patterns::like(Value::literal(name), Value::literal(&like.pattern[..]), None, true);
            columns.retain(|column| is_like(&column.name).is_ok_and(|is_like| is_like == Value::literal(true)));
        }
        columns.retain(|column| !(clauses.drops_system_columns && SYSTEM_COLUMNS.contains(&&column.name[..])));
        Ok(columns)
    }
}
