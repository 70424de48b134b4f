//! What an import defines before its first event: the user's script, and the registers that this leaves out.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::{Fields, Schema};
use asofdb_catalog::model::table::TableName;
use asofdb_catalog::model::text_types::for_client;
use asofdb_catalog::model::valid_time::VALID_TIME_OPTION;
use asofdb_sql::engine::bounded::Bounds;
use asofdb_sql::engine::{Engine, Outcome};
use asofdb_sql::parse::Statement;
use asofdb_sql::parse::script::split_script;
use asofdb_sql::session::Caller;
use asofdb_sql::write::ingest::{IfExists, Ingest};
use futures::{StreamExt, stream};
use tokio::task::block_in_place;

use super::Part;
use crate::cli::Result;
use crate::grid::{Grid, quoted_name, quoted_text};
use crate::load::Reading;
use crate::load::input::Input;
use crate::load::new_columns::new_columns;
use crate::load::source::Source;

pub(super) struct Definitions {
    statements: Vec<(Arc<Statement>, String)>,
    missing: BTreeMap<TableName, Fields>,
    time_columns: Vec<(TableName, String)>,
}

fn admin(engine: &Engine) -> Result<Caller> {
    Ok(Caller::new(engine.store().logins().admin()?, Arc::default()))
}

fn in_statement(number: usize) -> impl Fn(asofdb_catalog::model::error::Error) -> String {
    move |error| format!("--define, statement {number}: {error}")
}

impl Definitions {
    /// Also gives each file that had to be read for its register's columns.
    pub(super) async fn plan(
        engine: &Engine,
        script: &str,
        parts: &[Part],
        inputs: &[Input],
        reading: &Reading,
    ) -> Result<(Self, Vec<Option<Source>>)> {
        let ((texts, rest), mut statements) = (split_script(script.trim_start_matches('\u{feff}')), Vec::new());
        for (number, sql) in (1..).zip(texts.into_iter().chain(rest)) {
            let statement = engine.parse(&admin(engine)?, sql).await.map_err(in_statement(number))?;
            statements.push((statement, sql.lines().last().unwrap_or_default().trim_end_matches(';').to_owned()));
        }
        let defined: Vec<TableName> =
            statements.iter().flat_map(|(statement, _)| statement.created_registers()).collect();
        let open = |(part, input): (&Part, &Input)| {
            (!defined.contains(&part.table)).then(|| Source::open(input.clone(), reading, &[])).transpose()
        };
        let sources = block_in_place(|| parts.iter().zip(inputs).map(open).collect::<Result<Vec<_>>>())?;
        let mut by_table = BTreeMap::<&TableName, Vec<&Source>>::new();
        for (part, source) in parts.iter().zip(&sources) {
            source.iter().for_each(|source| by_table.entry(&part.table).or_default().push(source));
        }
        let missing = by_table
            .into_iter()
            .map(|(name, sources)| Ok((name.clone(), new_columns(&sources, reading)?)))
            .collect::<Result<_>>()?;
        let time_columns =
            parts.iter().filter_map(|part| Some((part.table.clone(), part.time_column.clone()?))).collect();
        Ok((Self { statements, missing, time_columns }, sources))
    }

    /// Gives a line for each token that the script makes.
    pub(super) async fn apply(&self, engine: &Arc<Engine>) -> Result<String> {
        let (session, mut missing, mut tokens) = (Arc::default(), self.missing.clone(), String::new());
        for (number, (statement, shown)) in (1..).zip(&self.statements) {
            // As early as their schemas allow, since the script may derive state from them.
            create_registers(engine, &mut missing).await?;
            let caller = Caller::new(engine.store().logins().admin()?, Arc::clone(&session));
            if let Outcome::Rows(query) =
                engine.execute(&caller, statement, None).await.map_err(in_statement(number))?
                && !query.is_subscription()
            {
                let rows = Grid::new(
                    query.gather(Bounds { rows: 1, bytes: usize::MAX }).await.map_err(in_statement(number))?,
                )?;
                tokens.extend(rows.iter().filter_map(|row| Some(format!("{shown}: {}\n", row.get("token")?))));
            }
        }
        for name in missing.keys() {
            run(engine, &format!("CREATE SCHEMA IF NOT EXISTS {}", quoted_name(&name.schema))).await?;
        }
        create_registers(engine, &mut missing).await?;
        self.set_valid_times(engine).await.map(|()| tokens)
    }

    /// A register keeps the business time that the script gave it, and gets none from text or from columns that differ by file.
    async fn set_valid_times(&self, engine: &Arc<Engine>) -> Result<()> {
        let (definitions, mut named) = (engine.store().head().definitions, BTreeMap::<_, BTreeSet<_>>::new());
        for (name, time) in &self.time_columns {
            let Some(table) = definitions.current(name).filter(|table| table.is_register()) else { continue };
            let column = Source::find_column(table.user_columns(), time).map(|place| &table.user_columns()[place]);
            let column = column.filter(|column| column.can_be_valid_time() && table.valid_time().is_none());
            named.entry(name).or_default().insert(column.map(|column| &column.name));
        }
        let alter = |(name, columns): (&TableName, BTreeSet<Option<&String>>)| {
            let column = quoted_text(columns.first().copied().flatten().filter(|_| columns.len() == 1)?);
            let (schema, table) = (quoted_name(&name.schema), quoted_name(&name.table));
            Some(format!("ALTER TABLE {schema}.{table} SET ('{VALID_TIME_OPTION}' = {column});"))
        };
        let script: String = named.into_iter().filter_map(alter).collect();
        if script.is_empty() { Ok(()) } else { run(engine, &format!("BEGIN; {script} COMMIT")).await }
    }
}

async fn run(engine: &Arc<Engine>, sql: &str) -> Result<()> {
    let caller = admin(engine)?;
    Ok(engine.execute(&caller, &engine.parse(&caller, sql).await?, None).await.map(drop)?)
}

async fn create_registers(engine: &Arc<Engine>, missing: &mut BTreeMap<TableName, Fields>) -> Result<()> {
    let definitions = engine.store().head().definitions;
    for (name, fields) in missing.extract_if(.., |name, _| definitions.has_schema(&name.schema)).collect::<Vec<_>>() {
        let (columns, batches) = (
            Arc::new(Schema::new(fields.iter().map(|field| for_client(field)).collect::<Fields>())),
            stream::empty().boxed(),
        );
        let ingest = Ingest {
            schema: Some(name.schema),
            table: name.table,
            create_if_missing: true,
            if_exists: IfExists::Append,
            columns,
            batches,
            origin: Default::default(),
        };
        engine.ingest(&admin(engine)?, ingest).await?;
    }
    Ok(())
}
