//! Catalog listings, in the exact schemas of the Flight SQL specification.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use arrow_flight::sql::{Command, CommandGetPrimaryKeys, CommandGetTables};
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::table::CATALOG;
use asofdb_sql::session::Caller;
use asofdb_sql::system::listing::Listing;

use super::{Service, sql_info, unsupported, wire};

const TABLE: &str = "TABLE";
const VIEW: &str = "VIEW";

impl Service {
    pub(super) async fn metadata(&self, caller: &Caller, command: Command) -> Result<RecordBatch> {
        let listed = match command {
            Command::CommandGetCatalogs(request) => {
                let mut catalogs = request.into_builder();
                catalogs.append(CATALOG);
                catalogs.build()
            }
            Command::CommandGetDbSchemas(request) => {
                let mut schemas = request.into_builder();
                self.engine.list(caller).schemas.iter().for_each(|schema| schemas.append(CATALOG, schema));
                schemas.build()
            }
            Command::CommandGetTableTypes(request) => {
                let mut types = request.into_builder();
                [TABLE, VIEW].into_iter().for_each(|kind| types.append(kind));
                types.build()
            }
            Command::CommandGetTables(request) => return self.tables(caller, request).await,
            Command::CommandGetPrimaryKeys(request) => return primary_key(&self.engine.list(caller), &request),
            Command::CommandGetExportedKeys(_)
            | Command::CommandGetImportedKeys(_)
            | Command::CommandGetCrossReference(_) => Ok(no_foreign_keys()),
            Command::CommandGetSqlInfo(request) => {
                sql_info::server_info(request, &caller.principal, self.engine.store().limits().of(&caller.principal))
            }
            Command::CommandGetXdbcTypeInfo(request) => sql_info::type_info(request),
            other => return Err(unsupported(other.type_url())),
        };
        listed.map_err(|cause| asofdb_catalog::model::error::Error::invalid(cause.to_string()))
    }

    async fn tables(&self, caller: &Caller, mut request: CommandGetTables) -> Result<RecordBatch> {
        for kind in request.table_types.iter_mut().filter(|kind| *kind == "BASE TABLE") {
            TABLE.clone_into(kind);
        }
        let (listing, with_columns) = (self.engine.list(caller), request.include_schema);
        // Tools pass a name where a pattern is due, and would also get `a1b` for `a_b`.
        let names = || listing.tables.iter().chain(&listing.write_only).map(|table| &table.name);
        let is_table = |name: &String| names().any(|own| own.table == *name);
        for (pattern, is_name) in [
            (&mut request.table_name_filter_pattern, &is_table as &dyn Fn(&String) -> bool),
            (&mut request.db_schema_filter_pattern, &|name| listing.schemas.contains(name)),
        ] {
            if let Some(name) = pattern.as_mut().filter(|name| !name.contains('%') && is_name(name)) {
                *name = name.replace('\\', "\\\\").replace('_', "\\_");
            }
        }
        let named = request.table_name_filter_pattern.as_deref().and_then(exact_name);
        let mut tables = request.into_builder();
        let invalid =
            |cause: arrow_flight::error::FlightError| asofdb_catalog::model::error::Error::invalid(cause.to_string());
        let write_only = listing.write_only.iter().filter(|table| Some(&table.name.table) == named.as_ref());
        for table in listing.tables.iter().chain(write_only) {
            // The builder filters too, but only after every view has been planned.
            let is_wanted = with_columns && named.as_ref().is_none_or(|name| *name == table.name.table);
            let columns = if is_wanted { listing.columns(table).await? } else { Vec::new() };
            let fields = columns.iter().map(|column| wire::client_field(&column.field, column.comment.as_deref()));
            let (schema, kind) = (Schema::new(fields.collect::<Fields>()), if table.is_view() { VIEW } else { TABLE });
            tables.append(CATALOG, &table.name.schema, &table.name.table, kind, &schema).map_err(invalid)?;
        }
        tables.build().map_err(invalid)
    }
}

/// The one name that a `LIKE` pattern matches, if it has no wildcard.
fn exact_name(pattern: &str) -> Option<String> {
    let (mut characters, mut name) = (pattern.chars(), String::new());
    while let Some(character) = characters.next() {
        name.push(match character {
            '%' | '_' => return None,
            '\\' => characters.next()?,
            plain => plain,
        });
    }
    Some(name)
}

fn primary_key(listing: &Listing, request: &CommandGetPrimaryKeys) -> Result<RecordBatch> {
    let tables = listing.tables.iter().filter(|table| {
        table.name.table == request.table
            && request.db_schema.as_ref().is_none_or(|schema| *schema == table.name.schema)
            && request.catalog.as_ref().is_none_or(|catalog| catalog == CATALOG)
    });
    let rows: Vec<_> =
        tables.flat_map(|table| (1..).zip(table.key()).map(move |(place, column)| (table, column, place))).collect();
    let texts = |texts: Vec<Option<&str>>| Arc::new(StringArray::from(texts)) as ArrayRef;
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("catalog_name", texts(vec![Some(CATALOG); rows.len()]), true),
        ("db_schema_name", texts(rows.iter().map(|(table, ..)| Some(table.name.schema.as_str())).collect()), true),
        ("table_name", texts(vec![Some(&request.table); rows.len()]), false),
        ("column_name", texts(rows.iter().map(|(_, column, _)| Some(column.as_str())).collect()), false),
        ("key_name", texts(vec![None; rows.len()]), true),
        ("key_sequence", Arc::new(rows.iter().map(|(.., place)| *place).collect::<Int32Array>()), false),
    ])?)
}

fn no_foreign_keys() -> RecordBatch {
    let side = |side: &str| {
        [("catalog_name", true), ("db_schema_name", true), ("table_name", false), ("column_name", false)]
            .map(|(name, nullable)| Field::new(format!("{side}_{name}"), DataType::Utf8, nullable))
    };
    let rest = [
        Field::new("key_sequence", DataType::Int32, false),
        Field::new("fk_key_name", DataType::Utf8, true),
        Field::new("pk_key_name", DataType::Utf8, true),
        Field::new("update_rule", DataType::UInt8, false),
        Field::new("delete_rule", DataType::UInt8, false),
    ];
    RecordBatch::new_empty(Arc::new(Schema::new([&side("pk")[..], &side("fk"), &rest].concat())))
}
