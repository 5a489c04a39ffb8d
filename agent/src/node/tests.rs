//! Tests of `NodeStateMachine` against repeated, late and stale orders.

use muster_proto::v1::StopOrder;
use muster_slurm::units::{Attempt, JobId, StepId};

use super::*;

const NOW: Time = Time(1000);
const ATTEMPT: Attempt = Attempt { job: JobId(7), number: 0 };
const A: Unit = Unit { attempt: ATTEMPT, step: None };
const B: Unit = Unit { attempt: ATTEMPT, step: Some(StepId(0)) };

fn order(node: &mut NodeStateMachine, term: u64, kind: order::Kind) -> Vec<NodeEffect> {
    node.handle(NOW, NodeInput::Order(Box::new(Order { term, kind: Some(kind) })))
}

fn welcome() -> order::Kind {
    order::Kind::Welcome(Welcome {
        heartbeat_interval_ms: 500,
        grants_leases: true,
        ..Welcome::default()
    })
}

fn launch(unit: Unit) -> order::Kind {
    order::Kind::Launch(Box::new(Launch { unit: Some(unit.into()), ..Launch::default() }))
}

fn stop(unit: Unit) -> order::Kind {
    order::Kind::Stop(StopOrder { unit: Some(unit.into()), stop: None })
}

fn signal(unit: Unit, serial: u32) -> order::Kind {
    order::Kind::Signal(SignalOrder {
        message: String::new(),
        unit: Some(unit.into()),
        serial,
        signal: None,
    })
}

fn forget(unit: Unit) -> order::Kind {
    order::Kind::Forget(unit.into())
}

fn exited(exit_code: u32) -> Outcome {
    Outcome { kind: outcome::Kind::Ran.into(), exit_code, ..Outcome::default() }
}

fn reported(unit: Unit, outcome: Outcome) -> [NodeEffect; 1] {
    [NodeEffect::Send(Box::new(Report { kind: Some(report::Kind::Ended(ended(unit, outcome))) }))]
}

fn greet(node: &mut NodeStateMachine) -> Hello {
    match node.handle(NOW, NodeInput::Connected).as_slice() {
        [NodeEffect::Send(report)] if let Some(report::Kind::Hello(hello)) = &report.kind => {
            hello.clone()
        }
        other => panic!("{other:?}"),
    }
}

/// A node in a session of term 5 that runs `A`.
fn running() -> NodeStateMachine {
    let mut node = NodeStateMachine::new(RecoveredSpool::default());
    greet(&mut node);
    assert_eq!(order(&mut node, 5, welcome()), [NodeEffect::KeepTerm(5)]);
    assert!(matches!(order(&mut node, 5, launch(A))[..], [NodeEffect::Start(A, _)]));
    node
}

#[test]
fn hello_lists_the_spool() {
    let units = [(A, Some(exited(3))), (B, None)].into();
    let recovered = RecoveredSpool {
        incarnation: "i".into(),
        boot: Time(9),
        address: "a:1".into(),
        term: 1,
        units,
    };
    let expected = Hello {
        software: Some(muster_core::facts::software()),
        incarnation: "i".into(),
        boot_ms: 9,
        address: "a:1".into(),
        running: vec![B.into()],
        ended: vec![ended(A, exited(3))],
        hardware: Some(Hardware { cpus: 4, ..Hardware::default() }),
        vitals: None,
        is_first: true,
    };
    let mut node = NodeStateMachine::new(recovered);
    node.set_hardware(expected.hardware.clone().unwrap());
    assert_eq!(greet(&mut node), expected);
}

#[test]
fn a_lease_is_taken_only_from_the_leader_and_ends_under_one_that_grants_none() {
    let mut node = running();
    let grant = LeaseGrant { timeout_s: 300, ..LeaseGrant::default() };
    assert_eq!(order(&mut node, 4, order::Kind::Lease(grant.clone())), []);
    assert_eq!(order(&mut node, 5, order::Kind::Lease(grant.clone())), [NodeEffect::Lease(grant)]);
    let old_welcome = || order::Kind::Welcome(Welcome::default());
    assert!(!greet(&mut node).is_first);
    assert_eq!(order(&mut node, 4, old_welcome()), [NodeEffect::HangUp]);
    greet(&mut node);
    assert_eq!(order(&mut node, 5, old_welcome()), [NodeEffect::Lease(LeaseGrant::default())]);
}

#[test]
fn a_unit_never_starts_twice() {
    let mut node = running();
    assert_eq!(order(&mut node, 5, launch(A)), []);
    assert_eq!(node.handle(NOW, NodeInput::Ended(A, exited(0))), reported(A, exited(0)));
    assert_eq!(order(&mut node, 5, launch(A)), []);
    assert_eq!(order(&mut node, 5, forget(A)), [NodeEffect::Remove(A)]);
    for late in [launch(A), stop(A), signal(A, 1), forget(A)] {
        assert_eq!(order(&mut node, 5, late), []);
    }
    assert!(matches!(order(&mut node, 5, launch(B))[..], [NodeEffect::Start(B, _)]));
}

#[test]
fn an_end_is_in_every_hello_until_it_is_forgotten() {
    let mut node = running();
    node.handle(NOW, NodeInput::Disconnected);
    assert_eq!(node.handle(NOW, NodeInput::Ended(A, exited(3))), []);
    assert_eq!(node.handle(NOW, NodeInput::Ended(A, exited(4))), []);
    for _ in 0..2 {
        assert_eq!(greet(&mut node).ended, [ended(A, exited(3))]);
    }
    order(&mut node, 6, welcome());
    order(&mut node, 6, forget(A));
    assert_eq!(greet(&mut node).ended, []);
}

#[test]
fn an_end_between_hello_and_welcome_is_reported() {
    let mut node = running();
    assert_eq!(greet(&mut node).running, [A.into()]);
    assert_eq!(node.handle(NOW, NodeInput::Ended(A, exited(0))), reported(A, exited(0)));
}

#[test]
fn a_stop_that_overtakes_its_launch_wins() {
    let mut node = running();
    let kind = outcome::Kind::NotStarted.into();
    let not_started = Outcome { kind, end_ms: NOW.0, ..Outcome::default() };
    assert_eq!(order(&mut node, 5, stop(B)), reported(B, not_started.clone()));
    assert_eq!(order(&mut node, 5, launch(B)), []);
    assert_eq!(greet(&mut node).ended, [ended(B, not_started)]);
}

#[test]
fn a_signal_is_passed_on_once() {
    let mut node = running();
    let passed = [1, 1, 2, 1].map(|serial| order(&mut node, 5, signal(A, serial)).len());
    assert_eq!(passed, [1, 0, 1, 0]);
}

#[test]
fn only_later_terms_are_passed_on() {
    let mut node = running();
    let terms =
        |serial| order::Kind::Terms(Terms { unit: Some(A.into()), serial, ..<_>::default() });
    assert_eq!([2, 2, 1, 3].map(|serial| order(&mut node, 5, terms(serial)).len()), [1, 0, 0, 1]);
}

#[test]
fn a_running_unit_is_killed_before_it_is_forgotten() {
    let mut node = running();
    let superseded = Stop { cause: stop::Cause::Superseded.into(), ..Stop::default() };
    assert_eq!(order(&mut node, 5, forget(A)), [NodeEffect::Stop(A, superseded)]);
    assert_eq!(greet(&mut node).running, [A.into()]);
}

#[test]
fn a_deposed_leader_is_not_obeyed() {
    let mut node = running();
    assert_eq!(order(&mut node, 4, stop(A)), []);

    let mut restarted =
        NodeStateMachine::new(RecoveredSpool { term: 5, ..RecoveredSpool::default() });
    greet(&mut restarted);
    assert_eq!(order(&mut restarted, 4, welcome()), [NodeEffect::HangUp]);
    assert_eq!(order(&mut restarted, 4, launch(A)), []);
}

#[test]
fn orders_and_heartbeats_wait_for_the_welcome() {
    let mut node = running();
    let beat = NodeInput::Heartbeat(Vitals::default());
    assert_eq!(node.heartbeat_interval(), Some(Duration::from_millis(500)));
    assert_eq!(node.handle(NOW, beat.clone()).len(), 1);
    greet(&mut node);
    assert_eq!(node.handle(NOW, beat), []);
    assert_eq!(order(&mut node, 5, launch(B)), []);
}

#[test]
fn memory_of_forgotten_units_is_bounded() {
    let mut node = running();
    for job in 100..100 + 2 * FORGOTTEN_KEPT as u64 {
        order(&mut node, 5, forget(Attempt { job: JobId(job), number: 0 }.into()));
    }
    assert_eq!(node.origins.len(), node.units.len() + FORGOTTEN_KEPT);
    assert_eq!(node.forgotten.len(), FORGOTTEN_KEPT);
}

#[test]
fn a_forgotten_id_is_launched_again_only_for_another_start() {
    let started = |start_ms| {
        order::Kind::Launch(Box::new(Launch {
            unit: Some(A.into()),
            start_ms: Some(start_ms),
            ..Launch::default()
        }))
    };
    let mut node = NodeStateMachine::new(RecoveredSpool {
        units: [(A, Some(exited(0)))].into(),
        ..RecoveredSpool::default()
    });
    greet(&mut node);
    order(&mut node, 5, welcome());
    for start_ms in [100, 200] {
        order(&mut node, 5, forget(A));
        assert!(matches!(order(&mut node, 5, started(start_ms))[..], [NodeEffect::Start(A, _)]));
        node.handle(NOW, NodeInput::Ended(A, exited(0)));
        order(&mut node, 5, forget(A));
        assert_eq!(order(&mut node, 5, started(start_ms)), []);
    }
}

#[test]
fn gpu_errors_wait_for_a_leader_that_takes_them() {
    let mut node = running();
    let error = GpuError { xid: 79, ..GpuError::default() };
    let idle = || NodeInput::IdleGpus(IdleGpus::default());
    assert_eq!(node.handle(NOW, NodeInput::GpuError(error.clone())), []);
    assert_eq!(node.handle(NOW, idle()), []);
    greet(&mut node);
    let welcome = Welcome { takes_gpu_reports: true, ..Welcome::default() };
    order(&mut node, 6, order::Kind::Welcome(welcome));
    let sent = [report::Kind::GpuError(error), report::Kind::IdleGpus(IdleGpus::default())];
    let sent = sent.map(|kind| NodeEffect::Send(Box::new(Report { kind: Some(kind) })));
    assert_eq!(node.handle(NOW, idle()), sent);
}
