//! The rows of each table of `pg_catalog`. A row names only the columns that have no default.

use arrow::datatypes::DataType;
use asofdb_catalog::definitions::Commented;
use asofdb_catalog::model::error::Result;
use asofdb_catalog::model::table::{CATALOG, POSTGRES_SCHEMA};
use serde_json::{Value, json};

use super::relations::{Relation, relations, roles, schema_oid, schemas};
use crate::semantics::postgres::{PLAIN_TYPES, PostgresType};
use crate::session::postgres::PostgresSettings;
use crate::system::listing::{ColumnEntry, Listing};
use crate::translate::scope::Scope;

const HEAP: i64 = 2;
const BTREE: i64 = 403;
const PG_CLASS: i64 = 1259;
const PG_NAMESPACE: i64 = 2615;
/// Drivers know an array's type by the first two, and leave out a type that names none.
pub(super) const FUNCTIONS: [(i64, &str); 4] =
    [(750, "array_in"), (2400, "array_recv"), (46, "value_in"), (2414, "value_recv")];

pub(super) fn settings(scope: &Scope) -> Vec<(String, String)> {
    let defaults = PostgresSettings::default();
    let own = [("TimeZone", &*scope.planner.zone), ("search_path", &scope.schema)];
    let all = scope.postgres.as_deref().unwrap_or(&defaults).all().chain(own);
    all.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

pub(super) async fn of(table: &str, listing: &Listing, scope: &Scope) -> Result<Vec<Value>> {
    let all = relations(listing);
    let keyed = || all.iter().filter(|own| !own.key().is_empty());
    let of_kind = |kind| all.iter().filter(move |own| own.kind() == kind);
    let numbers = |own: &Relation| own.key().into_iter().map(|(number, _)| number).collect::<Vec<_>>();
    Ok(match table {
        "pg_am" => vec![json!({"oid": HEAP, "amname": "heap", "amtype": "t"}), json!({"oid": BTREE, "amname": "btree", "amtype": "i"})],
        "pg_attribute" | "pg_description" | "information_schema.columns" => {
            let mut rows = if table == "pg_description" { comments(listing, &all) } else { Vec::new() };
            for relation in &all {
                rows.extend(of_columns(table, relation, &relation.columns().await?));
            }
            rows
        }
        "pg_class" => all.iter().map(class).chain(keyed().map(index_class)).collect(),
        "pg_constraint" => Vec::from_iter(keyed().map(|own| {
            json!({"oid": own.constraint_oid(), "conname": own.key_name(), "connamespace": schema_oid(&own.name.schema),
                   "conrelid": own.oid, "conindid": own.index_oid(), "conkey": numbers(own)})
        })),
        "pg_database" => vec![json!({"oid": 16_383, "datname": scope.database()})],
        "pg_index" => Vec::from_iter(keyed().map(|own| {
            let (count, zeros) = (own.key().len(), vec![0; own.key().len()]);
            json!({"indexrelid": own.index_oid(), "indrelid": own.oid, "indnatts": count, "indnkeyatts": count,
                   "indkey": numbers(own), "indcollation": zeros, "indclass": zeros, "indoption": zeros})
        })),
        "pg_indexes" => Vec::from_iter(keyed().map(|own| {
            json!({"schemaname": own.name.schema, "tablename": own.name.table, "indexname": own.key_name(),
                   "indexdef": own.index_definition()})
        })),
        "pg_matviews" => Vec::from_iter(of_kind('m').map(|own| {
            json!({"schemaname": own.name.schema, "matviewname": own.name.table, "hasindexes": !own.key().is_empty(),
                   "definition": own.query()})
        })),
        "pg_namespace" => schemas(listing).map(|name| json!({"oid": schema_oid(name), "nspname": name})).collect(),
        "pg_proc" => FUNCTIONS.map(|(oid, name)| json!({"oid": oid, "proname": name})).into(),
        "pg_roles" => Vec::from_iter(roles(listing).map(|(oid, name, is_admin)| json!({"oid": oid, "rolname": name, "rolsuper": is_admin}))),
        "pg_settings" => Vec::from_iter(settings(scope).into_iter().map(|(name, value)| json!({"name": name, "setting": value, "reset_val": value}))),
        "pg_stat_user_tables" => Vec::from_iter(of_kind('r').filter(|own| own.name.schema != POSTGRES_SCHEMA).map(|own| {
            json!({"relid": own.oid, "schemaname": own.name.schema, "relname": own.name.table})
        })),
        "pg_tables" => Vec::from_iter(of_kind('r').map(|own| {
            json!({"schemaname": own.name.schema, "tablename": own.name.table, "hasindexes": !own.key().is_empty()})
        })),
        "pg_tablespace" => vec![json!({"oid": 1663, "spcname": "pg_default"})],
        "pg_type" => Vec::from_iter(PLAIN_TYPES.iter().flat_map(|own| {
            [
                json!({"oid": own.oid, "typname": own.name, "typlen": own.length, "typcategory": own.category,
                       "typarray": own.array_oid, "typinput": FUNCTIONS[2].0, "typreceive": FUNCTIONS[3].0}),
                json!({"oid": own.array_oid, "typname": format!("_{}", own.name), "typlen": -1, "typcategory": "A",
                       "typelem": own.oid, "typinput": FUNCTIONS[0].0, "typreceive": FUNCTIONS[1].0}),
            ]
        })),
        "pg_user" => Vec::from_iter(roles(listing).map(|(oid, name, is_admin)| json!({"usesysid": oid, "usename": name, "usesuper": is_admin}))),
        "pg_views" => Vec::from_iter(of_kind('v').map(|own| {
            json!({"schemaname": own.name.schema, "viewname": own.name.table, "definition": own.query()})
        })),
        "information_schema.character_sets" => {
            vec![json!({"character_set_name": "UTF8", "character_repertoire": "UCS", "form_of_use": "UTF8"})]
        }
        "information_schema.constraint_column_usage" => Vec::from_iter(keyed().flat_map(|own| {
            own.key().into_iter().map(move |(_, column)| {
                json!({"table_catalog": CATALOG, "table_schema": own.name.schema, "table_name": own.name.table,
                       "column_name": column, "constraint_catalog": CATALOG, "constraint_schema": own.name.schema,
                       "constraint_name": own.key_name()})
            })
        })),
        _ => Vec::new(),
    })
}

fn class(own: &Relation) -> Value {
    json!({"oid": own.oid, "relname": own.name.table, "relnamespace": schema_oid(&own.name.schema), "relkind": own.kind(),
           "relam": if own.kind() == 'v' { 0 } else { HEAP }, "relhasindex": !own.key().is_empty(), "relnatts": own.column_count(),
           "relrowsecurity": own.has_policies()})
}

fn index_class(own: &Relation) -> Value {
    json!({"oid": own.index_oid(), "relname": own.key_name(), "relnamespace": schema_oid(&own.name.schema), "relkind": "i",
           "relam": BTREE, "relnatts": own.key().len()})
}

/// Those on schemas and tables.
pub(super) fn comments(listing: &Listing, all: &[Relation]) -> Vec<Value> {
    let on_schemas = schemas(listing)
        .map(|name| (schema_oid(name), PG_NAMESPACE, listing.comment(Commented::Schema(name.to_owned()))));
    let each = on_schemas.chain(all.iter().map(|own| (own.oid, PG_CLASS, own.comment())));
    each.filter_map(|(oid, class, text)| Some(json!({"objoid": oid, "classoid": class, "description": text?})))
        .collect()
}

fn of_columns(table: &str, relation: &Relation, columns: &[ColumnEntry]) -> Vec<Value> {
    let numbered = (1_usize..).zip(columns);
    match table {
        "pg_attribute" => {
            let of_index = (1..).zip(relation.key()).filter_map(|(own, (number, _))| Some((own, columns.get(number - 1)?)));
            let of_index = of_index.map(|(number, column)| attribute(relation.index_oid(), number, column));
            numbered.map(|(number, column)| attribute(relation.oid, number, column)).chain(of_index).collect()
        }
        "pg_description" => Vec::from_iter(numbered.filter_map(|(number, column)| {
            Some(json!({"objoid": relation.oid, "classoid": PG_CLASS, "objsubid": number, "description": column.comment.as_ref()?}))
        })),
        _ if relation.name.schema == POSTGRES_SCHEMA => Vec::new(),
        _ => numbered.map(|(number, column)| standard_column(relation, number, column)).collect(),
    }
}

fn attribute(of: i64, number: usize, ColumnEntry { field, .. }: &ColumnEntry) -> Value {
    let kind = PostgresType::of(field.data_type());
    json!({"attrelid": of, "attname": field.name(), "atttypid": kind.oid(), "attlen": kind.length(), "attnum": number,
           "atttypmod": kind.modifier, "attndims": i32::from(kind.is_array), "attnotnull": !field.is_nullable()})
}

fn standard_column(relation: &Relation, number: usize, ColumnEntry { field, comment }: &ColumnEntry) -> Value {
    let (kind, arrow) = (PostgresType::of(field.data_type()), field.data_type());
    let (precision, radix, scale) = match arrow {
        DataType::Decimal128(precision, scale) => (Some(usize::from(*precision)), Some(10), Some(*scale)),
        DataType::Float32 => (Some(24), Some(2), None),
        DataType::Float64 => (Some(53), Some(2), None),
        _ if arrow.is_integer() => (arrow.primitive_width().map(|bytes| bytes * 8), Some(2), Some(0)),
        _ => (None, None, None),
    };
    json!({"table_schema": relation.name.schema, "table_name": relation.name.table, "column_name": field.name(),
           "ordinal_position": number, "is_nullable": if field.is_nullable() { "YES" } else { "NO" },
           "data_type": if kind.is_array { "ARRAY" } else { kind.plain.spelling },
           "udt_name": format!("{}{}", if kind.is_array { "_" } else { "" }, kind.plain.name),
           "numeric_precision": precision, "numeric_precision_radix": radix, "numeric_scale": scale,
           "datetime_precision": arrow.is_temporal().then_some(if *arrow == DataType::Date32 { 0 } else { 6 }), "comment": comment})
}
