//! Under `PrivateData=jobs`, nothing about one's own job names another user's.

use muster_core::decide;
use muster_core::decide::EndedJobs;
use muster_core::facts::PayloadNames;
use muster_core::policy::privacy::PrivacyFilter;
use muster_core::view::audit::AnnotatedEvent;
use muster_core::view::redact_order;
use muster_proto::v1::event::Kind;
use muster_slurm::units::JobId;

use crate::world::*;

const OTHER: u32 = 1001;
const TIERS: &str = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n\
                     PartitionName=high Nodes=ALL PriorityTier=9\n";

fn seen_by(world: &World, uid: u32, id: JobId) -> JobView {
    let state = &world.state;
    let reader = user(uid);
    let mut view = world.view(id);
    let find = |id| state.job(id).cloned();
    PrivacyFilter::new(state, state, &reader).redact_job(&mut view, find);
    view
}

fn event_seen_by(world: &World, uid: u32, kind: Kind) -> Kind {
    let state = &world.state;
    let reader = user(uid);
    let logged = LoggedEvent { event: Some(Event { kind: Some(kind) }), ..<_>::default() };
    let event = AnnotatedEvent { logged, ..<_>::default() };
    let filter = PrivacyFilter::new(state, state, &reader);
    filter.shown_event(&event, |id| state.job(id).cloned(), |_| None).event.unwrap().kind.unwrap()
}

#[test]
fn a_preemptor_is_named_only_to_those_who_see_it() {
    for (lines, preempting_user, is_named) in
        [("PrivateData=jobs", OTHER, false), ("PrivateData=jobs", OWNER, true), ("", OTHER, true)]
    {
        let mut world = World::with(&format!("{TIERS}{lines}"));
        let victim = world.submit("w=n1 c=4");
        let urgent = world.submit_as(preempting_user, "w=n1 c=4 p=high").0;
        world.backfill();
        let expected = if is_named { urgent } else { 0 };
        let view = seen_by(&world, OWNER, victim);
        assert_eq!([view.preempted_by, view.stop.unwrap().by_job], [expected; 2]);
        assert_eq!(seen_by(&world, ROOT, victim).preempted_by, urgent);

        let stop = |by_job| Some(Stop { by_job, ..Stop::default() });
        let events = |by| {
            [
                Kind::JobPreempted(JobPreempted { by, ..<_>::default() }),
                Kind::Stopping(Stopping { stop: stop(by), ..<_>::default() }),
                Kind::JobEnded(JobEnded { stop: stop(by), ..<_>::default() }),
            ]
        };
        assert_eq!(events(urgent).map(|it| event_seen_by(&world, OWNER, it)), events(expected));

        let unit = Some(world.unit(victim, None).into());
        let order = |by| order::Kind::Stop(StopOrder { unit, stop: stop(by) });
        let mut sent = order(urgent);
        redact_order(&world.state, &mut sent);
        assert_eq!(sent, order(expected));
    }
}

#[test]
fn a_dependency_on_a_hidden_task_shows_what_was_typed() {
    let mut world = World::with("PrivateData=jobs");
    let array = world.submit_as(OTHER, "a=70-72");
    let task = world.task(array, 71);
    let typed = format!("afterok:{task},afterany:{array}");
    let job = world.submit(&format!("d={typed}"));
    let shown = |uid| seen_by(&world, uid, job).dependency.replace("(unfulfilled)", "");
    assert_eq!(shown(OWNER), typed);
    assert_eq!(shown(ROOT), format!("afterok:{array}_71,afterany:{array}_*"));

    let dependency = world.state.job(job).unwrap().dependency.as_ref().map(|dependency| {
        Dependency { conditions: dependency.conditions.clone(), ..<_>::default() }
    });
    let submitted = JobSubmitted { spec: world.view(job).spec, dependency, ..<_>::default() };
    let Kind::JobSubmitted(seen) =
        event_seen_by(&world, OWNER, Kind::JobSubmitted(Box::new(submitted)))
    else {
        unreachable!()
    };
    let first = seen.dependency.unwrap().conditions[0];
    assert_eq!((first.job, first.task), (task.0, None));
}

#[test]
fn a_refusal_repeats_only_what_was_named() {
    let mut world = World::with("PrivateData=jobs");
    let array = world.submit_as(OTHER, "a=70-72");
    let task = world.task(array, 71);
    let refusals = |filter| {
        let cancel = Action::Cancel(Cancel { filter, ..Cancel::default() });
        let attach = |_| PayloadNames::default();
        let decision =
            decide::command(&world.state, &EndedJobs::default(), &user(OWNER), cancel, attach);
        let reply::Result::JobsChanged(changed) = decision.unwrap().result else { unreachable!() };
        changed.refusals
    };
    let denied = |job: JobId, tasks| JobRefusal {
        job: job.0,
        code: Code::AccessDenied.into(),
        tasks,
        ..JobRefusal::default()
    };
    for id in [task, array] {
        assert_eq!(refusals(only(id)), [denied(id, Vec::new())]);
    }
    for indexes in ["0-99", "5"] {
        let filter = some(array, indexes);
        let tasks = filter.clone().unwrap().tasks.remove(0).ranges;
        assert_eq!(refusals(filter), [denied(array, tasks)]);
    }
}

#[test]
fn sdiag_counts_no_other_users_calls() {
    let world = World::with("PrivateData=jobs");
    let callers = |uid| {
        let mut figures = Diagnostics::default();
        figures.callers.extend([OWNER, OTHER].map(|uid| (uid, Timing::default())));
        PrivacyFilter::new(&world.state, &world.state, &user(uid)).redact_diagnostics(&mut figures);
        Vec::from_iter(figures.callers.into_keys())
    };
    assert_eq!([callers(OWNER), callers(ROOT)], [vec![OWNER], vec![OWNER, OTHER]]);
}

#[test]
fn a_drained_node_does_not_name_the_job_that_failed_on_it() {
    let mut world = World::with("PrivateData=jobs");
    let job = world.submit_as(OTHER, "w=n1");
    let detail = format!("cannot write /spool/{job}.0/script");
    world.finish(job, Outcome { detail, ..ended_as(outcome::Kind::NodeFault) });
    let reason = |uid| {
        let changed = NodeChanged { node: "n1".into(), outage: world.state.outage("n1").cloned() };
        let Kind::NodeChanged(seen) = event_seen_by(&world, uid, Kind::NodeChanged(changed)) else {
            unreachable!()
        };
        seen.outage.unwrap().reason
    };
    assert_eq!(reason(OWNER), "Job launch failed");
    assert!(reason(ROOT).ends_with("/script"));
}
