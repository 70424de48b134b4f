//! What the functions of `pg_catalog` look up.

use std::sync::Arc;

use asofdb_catalog::model::error::{Error, Result};
use asofdb_catalog::model::table::{CATALOG, POSTGRES_SCHEMA};

use super::relations::{Relation, identifier, relations, roles, schema_oid, schemas, spellings};
use super::rows::{FUNCTIONS, comments, settings};
use crate::context::Context;
use crate::semantics::postgres::PLAIN_TYPES;
use crate::system::listing::Listing;
use crate::translate::postgres::Fact;
use crate::translate::scope::Scope;

/// A thing's number, and the ways to write its name. The first is how it is shown.
type Named = (i64, Vec<String>);

fn fact(key: impl ToString, value: impl ToString) -> Fact {
    (key.to_string(), value.to_string())
}

pub(crate) async fn of_kind(context: &Arc<Context>, kind: &str, scope: &Scope) -> Result<Vec<Fact>> {
    if kind == "setting" {
        return Ok(settings(scope).into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect());
    }
    let listing = Listing::new(context, &scope.reader, scope.point);
    let all = relations(&listing);
    let is_visible = |own: &Relation| [POSTGRES_SCHEMA, &scope.schema].contains(&own.name.schema.as_str());
    let keyed = || all.iter().filter(|own| !own.key().is_empty());
    let named: Vec<Named> = match kind.trim_end_matches(" name") {
        "regclass" => {
            let tables = all.iter().map(|own| (own.oid, names(own, &own.name.table, is_visible(own))));
            tables.chain(keyed().map(|own| (own.index_oid(), names(own, &own.key_name(), is_visible(own))))).collect()
        }
        "regnamespace" => schemas(&listing)
            .map(|name| (schema_oid(name), [&spellings(name)[..], &[name.to_owned()]].concat()))
            .collect(),
        "regproc" => {
            FUNCTIONS.map(|(oid, name)| (oid, vec![name.to_owned(), format!("{POSTGRES_SCHEMA}.{name}")])).into()
        }
        "regrole" => roles(&listing).map(|(oid, name, _)| (oid, vec![name.to_owned()])).collect(),
        "regtype" => Vec::from_iter(PLAIN_TYPES.iter().flat_map(|own| {
            let names = [own.spelling.to_owned(), own.name.to_owned(), format!("{POSTGRES_SCHEMA}.{}", own.name)];
            [(own.oid.into(), names.to_vec()), (own.array_oid.into(), names.map(|name| name + "[]").into())]
        })),
        "column comment" => {
            let mut facts = Vec::new();
            for relation in &all {
                let each = (1..).zip(relation.columns().await?);
                facts.extend(
                    each.filter_map(|(number, own)| Some((format!("{}.{number}", relation.oid), own.comment?))),
                );
            }
            return Ok(facts);
        }
        "comment" => {
            let each = comments(&listing, &all).into_iter();
            return Ok(each.map(|row| fact(&row["objoid"], row["description"].as_str().unwrap_or_default())).collect());
        }
        "definition" => {
            let queries = all.iter().filter_map(|own| Some(fact(own.oid, own.query()?)));
            return Ok(queries.chain(keyed().flat_map(key_definitions)).collect());
        }
        "is visible" => {
            let indexes = keyed().map(|own| fact(own.index_oid(), is_visible(own)));
            return Ok(all.iter().map(|own| fact(own.oid, is_visible(own))).chain(indexes).collect());
        }
        "privileges" => return Ok(all.iter().map(|own| fact(own.oid, own.privileges())).collect()),
        _ => return Err(Error::internal(format!("The catalog has no {kind}."))),
    };
    Ok(Vec::from_iter(named.into_iter().flat_map(|(oid, names)| match kind.ends_with(" name") {
        true => names.into_iter().take(1).map(|name| fact(oid, name)).collect::<Vec<_>>(),
        false => names.into_iter().chain([oid.to_string()]).map(|name| fact(name, oid)).collect(),
    })))
}

fn names(relation: &Relation, name: &str, is_visible: bool) -> Vec<String> {
    let alone = spellings(name);
    let whole =
        spellings(&relation.name.schema).map(|schema| alone.each_ref().map(|name| format!("{schema}.{name}"))).concat();
    let in_catalog = whole.iter().map(|name| format!("{CATALOG}.{name}")).collect();
    [if is_visible { alone.into() } else { Vec::new() }, whole, in_catalog].concat()
}

fn key_definitions(relation: &Relation) -> Vec<Fact> {
    let columns = (1..)
        .zip(relation.key())
        .map(|(place, (_, name))| (format!("{}.{place}", relation.index_oid()), identifier(name)));
    let whole = [
        fact(relation.index_oid(), relation.index_definition()),
        fact(relation.constraint_oid(), format!("PRIMARY KEY ({})", relation.key_list())),
    ];
    columns.chain(whole).collect()
}
