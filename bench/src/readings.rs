//! Times reads of a full cluster, with no I/O: a plan, every job's pending reason, `why`, a dry run, and
//! the check of whom a compute node speaks for.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use fastrand::Rng;
use muster_core::policy::privacy::PrivacyFilter;
use muster_core::policy::trust;
use muster_core::schedule::Plan;
use muster_core::state::State;
use muster_core::view::{BareHost, NodePresence, SoftState, StepSelection, ViewBuilder, rehearse};
use muster_proto::v1::command::Action;
use muster_proto::v1::{Caller, Cancel, JobFilter, User};

use crate::measure::timed;
use crate::offline_leader::OfflineLeader;
use crate::workload;

const JOBS_PER_NODE: u32 = 10;

pub fn run() -> Result<()> {
    println!(
        "{:>7} {:>9} {:>7} {:>10} {:>7} {:>10} {:>10} {:>10} {:>10}",
        "nodes", "jobs", "limits", "a plan", "books", "squeue", "why", "dry run", "trust"
    );
    for (nodes, own_limits) in [(1000, false), (10_000, false), (10_000, true)] {
        let state = &full_cluster(nodes, own_limits)?;
        let heard = NodePresence { attending: true, responding: true, vitals: None };
        let presence = (0..nodes).map(|index| (workload::node(index), heard)).collect();
        let soft_state = SoftState { presence, ..SoftState::default() };
        let newest = state.jobs(..).filter(|job| job.is_pending()).last().context("none waits")?;

        let mut booked = 0;
        let plan = timed(|| {
            booked = Plan::new(state, |_| true, None).forecasts.len();
            Ok(())
        })?;
        let squeue = timed(|| {
            let mut viewer = ViewBuilder::new(state, &soft_state, state.now());
            state.jobs(..).for_each(|job| drop(black_box(viewer.job(job, StepSelection::None))));
            Ok(())
        })?;
        let why = timed(|| {
            let soft_state = soft_state.replanned(state, state.now(), Some(newest.id()));
            let viewer = ViewBuilder::new(state, &soft_state, state.now());
            Ok(viewer.explain(newest, &PrivacyFilter::new(state, state, &User::default())))
        })?;
        let dry_run = timed(|| {
            let filter = Some(JobFilter { uids: vec![newest.owner.uid], ..JobFilter::default() });
            let cancel = vec![Action::Cancel(Cancel { filter, ..Cancel::default() })];
            rehearse(&BareHost, state, &soft_state, state.now(), &newest.owner, cancel)
                .map_err(|refusal| anyhow!("{refusal:?}"))
        })?;
        let mut callers = Vec::from_iter(state.running().filter_map(|job| {
            let user = Some((*job.owner).clone());
            Some(Caller { user, host: job.running()?.host().to_owned(), console: false })
        }));
        let trust = timed(|| {
            callers.iter_mut().for_each(|caller| trust::vouch(state, black_box(caller)));
            Ok(())
        })? / callers.len() as u32;
        let jobs = state.job_count();
        let limits = if own_limits { "own" } else { "three" };
        println!(
            "{nodes:>7} {jobs:>9} {limits:>7} {plan:>10.1?} {booked:>7} {squeue:>10.1?} {why:>10.1?} {dry_run:>10.1?} {trust:>10.1?}"
        );
    }
    Ok(())
}

/// With `own_limits` no two users ask for the same time limit, so the scheduler cannot group their jobs.
fn full_cluster(nodes: u32, own_limits: bool) -> Result<State> {
    let mut leader = OfflineLeader::new(&workload::conf(nodes))?;
    let mut rng = Rng::with_seed(1);
    leader.ask(User::default(), workload::accounts(nodes, leader.state.directory().revision))?;
    for count in 1..=nodes * JOBS_PER_NODE {
        let (user, mut submit) = workload::job(&mut rng, nodes);
        if let Some(spec) = submit.spec.as_mut().filter(|_| own_limits) {
            spec.time_limit_minutes = Some(spec.time_limit_minutes() + user.uid % workload::USERS);
        }
        leader.submit(user, submit)?;
        if count % 100 == 0 {
            leader.state.advance(leader.state.now() + Duration::from_secs(1));
            leader.schedule();
        }
    }
    Ok(leader.state)
}
