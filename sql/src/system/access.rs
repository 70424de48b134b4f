//! The system tables that tell who may do what, and what is running. An auditor sees all rights, and others their own.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use asofdb_catalog::model::access::{Access, PUBLIC};
use asofdb_catalog::model::rights::{Condition, Policy, Principal, Securable};

use super::Kind::{Flag, Fraction, Number, Text, Time};
use super::{Columns, Reading, Spec, flags, fractions, numbers, one_page, texts, times};
use crate::bind::show_create::Audience;
use crate::session::point::Origin;

/// Of a statement's text in `system.queries`.
const SHOWN_BYTES_MAX: usize = 4096;

pub(super) static TABLES: [Spec; 7] = [
    Spec {
        name: "grants",
        columns: &[
            ("principal", Text),
            ("privilege", Text),
            ("object_kind", Text),
            ("object", Text),
            ("granted_commit", Number),
            ("condition", Text),
            ("through_role", Text),
        ],
        pages: |reading| one_page(async move { Ok(grants(&reading)) }),
    },
    Spec {
        name: "roles",
        columns: &[("name", Text), ("created_commit", Number)],
        pages: |reading| one_page(async move { Ok(roles(&reading)) }),
    },
    Spec {
        name: "role_members",
        columns: &[("role", Text), ("member", Text), ("is_from_group", Flag), ("granted_commit", Number)],
        pages: |reading| one_page(async move { Ok(role_members(&reading)) }),
    },
    Spec {
        name: "policies",
        columns: &[("name", Text), ("table_name", Text), ("applies_to", Text), ("condition", Text), ("creator", Text)],
        pages: |reading| one_page(async move { Ok(policies(&reading)) }),
    },
    Spec {
        name: "limits",
        columns: &[("name", Text), ("value", Fraction), ("unit", Text)],
        pages: |reading| {
            let rows = reading.context.store().limits().list();
            one_page(async move {
                Ok(vec![
                    texts(&rows, |row| Some(&row.0)),
                    fractions(&rows, |row| Some(row.1)),
                    texts(&rows, |row| Some(row.2)),
                ])
            })
        },
    },
    Spec {
        name: "principals",
        columns: &[
            ("name", Text),
            ("kind", Text),
            ("is_admin", Flag),
            ("valid_until", Time),
            ("created_commit", Number),
            ("identified_by", Text),
            ("owner", Text),
            ("version", Text),
        ],
        pages: |reading| one_page(async move { Ok(principals(&reading)) }),
    },
    Spec {
        name: "queries",
        columns: &[
            ("query_id", Number),
            ("actor", Text),
            ("kind", Text),
            ("state", Text),
            ("sql", Text),
            ("started_at", Time),
            ("elapsed_seconds", Fraction),
            ("memory_bytes", Number),
            ("progress", Fraction),
        ],
        pages: |reading| one_page(async move { Ok(queries(&reading)) }),
    },
];

impl Reading {
    /// The rights as they were at the point, for an audit. They are still checked against the present alone.
    fn access(&self) -> Access {
        self.context.store().head().definitions.access_at(self.point.commit)
    }

    /// Whether it may know what a principal or a role holds: its own rights, and its roles'.
    fn sees(&self, access: &Access, name: &str) -> bool {
        let own = access.current(&self.reader.identity);
        self.reader.is_auditor() || own.is_some_and(|own| own.name() == name || own.rights.roles.contains(name))
    }
}

fn principals(reading: &Reading) -> Columns {
    let access = reading.access();
    let rows: Vec<_> = access.all().filter(|own| reading.sees(&access, own.name())).collect();
    vec![
        texts(&rows, |row| Some(row.name())),
        texts(&rows, |row| Some(row.kind.to_string())),
        flags(&rows, |row| row.is_admin()),
        times(&rows, |row| row.valid_until),
        numbers(&rows, |row| Some(row.identity.since.0)),
        texts(&rows, |row| row.identified_by.as_ref()),
        texts(&rows, |row| row.owner.as_ref()),
        texts(&rows, |row| row.version.as_ref()),
    ]
}

fn roles(reading: &Reading) -> Columns {
    let access = reading.access();
    let rows: Vec<_> = access.roles().iter().filter(|(name, _)| reading.sees(&access, name)).collect();
    vec![texts(&rows, |(name, _)| Some(name)), numbers(&rows, |(_, commit)| Some(commit.0))]
}

fn role_members(reading: &Reading) -> Columns {
    let (access, mut rows) = (reading.access(), Vec::new());
    for (member, own) in access.all_holdings().filter(|(name, _)| reading.sees(&access, name)) {
        for (roles, is_from_group) in [(&own.roles, false), (&own.groups, true)] {
            rows.extend(roles.iter().map(|(role, commit)| (role, member, is_from_group, commit.0)));
        }
    }
    vec![
        texts(&rows, |row| Some(row.0)),
        texts(&rows, |row| Some(row.1)),
        flags(&rows, |row| row.2),
        numbers(&rows, |row| Some(row.3)),
    ]
}

/// A condition may name tables that its subjects cannot read.
fn policies(reading: &Reading) -> Columns {
    let (access, definitions) = (reading.access(), reading.context.store().head().definitions);
    let rows: Vec<_> = access.policies().iter().filter(|_| reading.reader.is_auditor()).collect();
    // After a rename, only the whole query can say what the condition's names stand for.
    let condition = |Condition { text, query }: &Condition| {
        let (commit, schema, zone) = (reading.point.commit, &query.default_schema, &query.time_zone);
        let now = Audience { definitions: &definitions, commit, schema, zone }.text(query, false).ok();
        let is_renamed = |(_, id): &(_, _)| {
            let [then, now] = [query.bound_at, commit].map(|at| definitions.version(*id, at).map(|(_, own)| own));
            then.zip(now).is_some_and(|(then, now)| {
                then.name != now.name
                    || then.columns.iter().any(|old| {
                        then.is_register() && now.column_by_id(old.id).is_some_and(|new| new.name != old.name)
                    })
            })
        };
        now.filter(|_| query.tables.iter().any(is_renamed)).unwrap_or_else(|| text.clone())
    };
    let applies_to = |policy: &Policy| {
        let living = policy.to.iter().filter(|to| access.identity(&to.name).is_ok_and(|own| own == **to));
        let names: Vec<&str> = living.map(|to| to.name.as_str()).collect();
        if policy.to.is_empty() { PUBLIC.to_owned() } else { names.join(", ") }
    };
    vec![
        texts(&rows, |((_, name), _)| Some(name)),
        texts(&rows, |((table, _), _)| Some(definitions.version(*table, reading.point.commit)?.1.name.to_string())),
        texts(&rows, |(_, policy)| Some(applies_to(policy))),
        texts(&rows, |(_, policy)| Some(condition(&policy.condition))),
        texts(&rows, |(_, policy)| Some(&policy.condition.query.creator.name)),
    ]
}

/// A role has its own rows, and each principal has those that its roles really give it.
fn grants(reading: &Reading) -> Columns {
    let (access, definitions, mut rows) = (reading.access(), reading.context.store().head().definitions, Vec::new());
    for (name, own) in access.all_holdings().filter(|(name, _)| reading.sees(&access, name)) {
        rows.extend(own.grants.iter().map(|(right, grant)| (name, right, grant, None)));
        let Some(Principal { rights, .. }) = access.find(name).map(Arc::as_ref) else { continue };
        for role in &rights.roles {
            let given = access.holdings(role).into_iter().flat_map(|own| &own.grants);
            let held = given.filter(|(right, _)| rights.grants.contains_key(right));
            rows.extend(held.map(|(right, grant)| (name, right, grant, Some(role))));
        }
    }
    let object = |on: &Securable| match on {
        Securable::Database => ("database", None),
        Securable::Schema(name) => ("schema", Some(name.clone())),
        Securable::Table(id) => {
            // The grant still opens that table's past, and says nothing of a later table with the same name.
            let is_dropped = definitions.dropped(*id).is_some_and(|dropped| dropped <= reading.point.commit);
            let name = definitions.version(*id, reading.point.commit).map(|(_, table)| table.name.to_string());
            (if is_dropped { "dropped_table" } else { "table" }, name)
        }
        Securable::Proposal(kind) => ("proposal", Some(kind.clone())),
    };
    vec![
        texts(&rows, |(name, ..)| Some(name)),
        texts(&rows, |(_, (privilege, _), ..)| Some(privilege.to_string())),
        texts(&rows, |(_, (_, on), ..)| Some(object(on).0)),
        texts(&rows, |(_, (_, on), ..)| object(on).1),
        numbers(&rows, |(.., grant, _)| Some(grant.since.0)),
        texts(&rows, |(.., grant, _)| Some(&grant.limits.first()?.text)),
        texts(&rows, |(.., role)| *role),
    ]
}

fn queries(reading: &Reading) -> Columns {
    let mut rows = reading.context.jobs.list();
    let is_seen = |own: &Principal| reading.reader.is_admin() || reading.reader.identity == own.identity;
    rows.retain(|job| reading.point.origin == Origin::Present && is_seen(&job.principal));
    vec![
        numbers(&rows, |job| Some(job.id)),
        texts(&rows, |job| Some(job.principal.name())),
        texts(&rows, |job| Some(job.kind.name())),
        texts(&rows, |job| Some(if job.is_waiting.load(Ordering::Relaxed) { "waiting" } else { "running" })),
        texts(&rows, |job| Some(&job.sql[..job.sql.floor_char_boundary(SHOWN_BYTES_MAX)])),
        times(&rows, |job| Some(job.started_at)),
        fractions(&rows, |job| Some(job.started.elapsed().as_secs_f64())),
        numbers(&rows, |job| Some(job.memory.reserved() as i64)),
        fractions(&rows, |job| Some(job.building.lock().as_ref()?.progress().into())),
    ]
}
