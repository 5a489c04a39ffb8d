//! The audit of starts and of overrides.

mod honest;
mod overrides;
mod starts;

use muster_core::fairness::{AuditScope, Exception, FairnessAudit, Finding};

use crate::world::*;

const ALICE: u32 = OWNER;
const BOB: u32 = OWNER + 1;
/// A job that takes all of one node.
const WHOLE: &str = "w=n1 c=4";

fn audit(world: &World, scope: AuditScope) -> (Vec<Exception>, Vec<Override>) {
    let mut audit = FairnessAudit::new(scope);
    let mut findings =
        Vec::from_iter(world.log.iter().flat_map(|it| audit.follow(it.clone()).unwrap()));
    findings.extend(audit.finish());
    let (mut exceptions, mut overrides) = (Vec::new(), Vec::new());
    for finding in findings {
        match finding {
            Finding::Exception(it) => exceptions.push(it),
            Finding::Override(it) => overrides.push(*it),
        }
    }
    (exceptions, overrides)
}

fn reserve(world: &mut World, nodes: &str, user: u32) {
    let reserve = Reserve {
        name: "kept".into(),
        create: true,
        end: Some(reserve::End::DurationMinutes(60)),
        r#where: Some(reserve::Where::Nodes(nodes.into())),
        users: Some(NameChange { names: vec![format!("u{user}")], ..NameChange::default() }),
        ignore_jobs: Some(true),
        ..Reserve::default()
    };
    world.ask(ROOT, Action::Reserve(reserve)).unwrap();
}
