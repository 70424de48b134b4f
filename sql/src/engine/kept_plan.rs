//! A prepared key read keeps its plan, since binding it takes longer than reading the row.
//!
//! The plan is made with its parameters left open, once a second run finds the same definitions, rights and settings as the
//! first. Any change in those drops it. A read that needs a receipt, or whose words mean something else each time, keeps none.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock, Weak};

use arrow::datatypes::SchemaRef;
use asofdb_catalog::definitions::{Definitions, Head};
use asofdb_catalog::model::ids::{CommitId, TableId};
use asofdb_catalog::model::rights::Principal;
use datafusion::sql::sqlparser::ast::{Expr, Value, ValueWithSpan, visit_expressions};

use super::Engine;
use crate::bind::Binder;
use crate::optimize::key_read::KeyRead;
use crate::parse::{Body, Statement};
use crate::session::Caller;
use crate::session::point::{Origin, Point};
use crate::translate::scope::Scope;

/// All that a plan rests on, besides its text. Rights are among the definitions.
struct Grounds {
    definitions: Weak<Definitions>,
    principal: Weak<Principal>,
    /// The schema, the time zone and the database's name.
    settings: [String; 3],
    last_read_id: Option<i64>,
    parameters: SchemaRef,
}

impl PartialEq for Grounds {
    fn eq(&self, other: &Self) -> bool {
        self.definitions.ptr_eq(&other.definitions)
            && self.principal.ptr_eq(&other.principal)
            && (&self.settings, self.last_read_id) == (&other.settings, other.last_read_id)
            && self.parameters == other.parameters
    }
}

pub(super) struct KeptRead {
    pub read: KeyRead,
    pub tables: BTreeSet<TableId>,
}

struct Kept {
    grounds: Grounds,
    /// Those definitions held from here on.
    since: CommitId,
    /// Unset until the second run.
    plan: OnceLock<Option<Arc<KeptRead>>>,
}

fn kept_by(statement: &Statement) -> Option<Arc<Kept>> {
    statement.kept_plan.lock().clone()?.downcast().ok()
}

/// `None` unless it reads the present, outside a transaction and with no receipt.
fn grounds_of(caller: &Caller, scope: &Scope, head: &Head) -> Option<Grounds> {
    let is_present = scope.point.origin == Origin::Present && caller.pin.is_none() && scope.valid_time.is_none();
    let parameters = scope.parameters.as_ref().filter(|_| is_present && !caller.is_recorded)?;
    Some(Grounds {
        definitions: Arc::downgrade(&head.definitions),
        principal: Arc::downgrade(&caller.principal),
        settings: [&scope.schema, &scope.planner.zone, scope.database()].map(str::to_owned),
        last_read_id: scope.last_read_id,
        parameters: parameters.0.schema(),
    })
}

impl Engine {
    pub(super) fn kept_read(&self, caller: &Caller, statement: &Statement, scope: &Scope) -> Option<Arc<KeptRead>> {
        let kept = kept_by(statement)?;
        let plan = kept.plan.get()?.clone().filter(|_| kept.since <= scope.point.commit)?;
        (kept.grounds == grounds_of(caller, scope, &self.store().head())?).then_some(plan)
    }

    /// For a run that was bound, and turned out to be a key read.
    pub(super) async fn keep_plan(&self, caller: &Caller, statement: &Statement, scope: &Scope) {
        let head = self.store().head();
        let Some(grounds) = grounds_of(caller, scope, &head) else { return };
        match kept_by(statement).filter(|kept| kept.grounds == grounds) {
            Some(kept) if kept.plan.get().is_some() => {}
            Some(kept) => _ = kept.plan.set(Box::pin(self.plan_to_keep(statement, scope, &grounds)).await),
            None => {
                *statement.kept_plan.lock() =
                    Some(Arc::new(Kept { grounds, since: head.commit, plan: OnceLock::new() }))
            }
        }
    }

    async fn plan_to_keep(&self, statement: &Statement, scope: &Scope, grounds: &Grounds) -> Option<Arc<KeptRead>> {
        let Body::Query { query, points, explain: None } = &statement.body else { return None };
        // This run may have taken its point before those definitions came.
        let point = Point::present(self.store(), &scope.caller);
        let mut uses = 0;
        let _ = visit_expressions(query, |expr| {
            uses += usize::from(matches!(expr, Expr::Value(ValueWithSpan { value: Value::Placeholder(_), .. })));
            ControlFlow::<()>::Continue(())
        });
        (uses == statement.parameter_count && points.system.is_none() && points.valid.is_none()).then_some(())?;
        let open = Scope {
            point,
            parameters: None,
            declared: grounds.parameters.fields().iter().map(|field| Some(field.data_type().clone())).collect(),
            ..scope.clone()
        };
        let mut binder = Binder::new(&self.context, scope.caller.clone());
        let plan = binder.statement(open, query, points, None).await.ok()?;
        let read = KeyRead::of(&plan, &scope.planner).filter(|read| read.is_worth_keeping(uses))?;
        let definitions = self.store().head().definitions;
        let is_lasting = binder.gives_lasting_plan()
            && grounds.definitions.ptr_eq(&Arc::downgrade(&definitions))
            && !definitions.records_reads(binder.footprint.shown());
        is_lasting.then(|| Arc::new(KeptRead { read, tables: binder.footprint.tables }))
    }
}
