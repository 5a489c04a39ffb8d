//! What the leader tells a node, and what it concludes from a node's silence.

use muster_core::sessions::{NodeOrder, NodeSessions, TICK};
use muster_proto::v1::order::Kind;
use muster_proto::v1::update_nodes::Change;
use muster_slurm::units::Unit;

use crate::world::*;

fn told(node_orders: Vec<NodeOrder>) -> Vec<String> {
    let unit = |id: Option<UnitId>| Unit::from(id.unwrap());
    let show = |node_order: NodeOrder| match node_order.order {
        Kind::Launch(it) => format!(
            "{} {}",
            if node_order.payload.is_some() { "run" } else { "hold" },
            unit(it.unit)
        ),
        Kind::Stop(it) => format!("stop {} {:?}", unit(it.unit), it.stop.unwrap().cause()),
        other => format!("{other:?}"),
    };
    node_orders.into_iter().map(show).collect()
}

#[test]
fn a_new_session_repairs_both_ways() {
    let mut world = World::new();
    let stray = world.submit("w=n2 no-requeue");
    let stray = world.unit(stray, None);
    world.set_nodes("n2", Change::Down);
    world.set_nodes("n2", Change::Resume);
    let [known, _missing, cancelled, _wide] =
        ["w=n2", "w=n2", "w=n2", "w=n[1-2]"].map(|words| world.submit(words));
    world.cancel(OWNER, cancelled).unwrap();

    let mut sessions = NodeSessions::default();
    let orders = sessions.open(&world.state, "n2", [stray, world.unit(known, None)].into_iter());
    assert_eq!(told(orders), ["stop 1.0 Superseded", "run 3.0", "stop 4.0 Cancelled", "hold 5.0"]);
    assert_eq!(told(sessions.reconcile(&world.state, "n2", None)), [""; 0]);

    assert!(!sessions.is_ready("n2"));
    sessions.forget("n2", stray);
    assert!(sessions.is_ready("n2"));
}

#[test]
fn a_new_leader_gives_every_node_a_full_timeout() {
    let world = World::with("SlurmdTimeout=10");
    let mut sessions = NodeSessions::default();
    sessions.expect(&world.state);
    for _ in 0..=10_000 / TICK.as_millis() {
        assert_eq!(sessions.tick(&world.state), [""; 0]);
        sessions.hear(&world.state, "n2", None);
    }
    assert_eq!(sessions.tick(&world.state), ["n1", "g1", "g2"]);
}
