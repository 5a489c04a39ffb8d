//! What it costs to look at a full cluster, with no I/O: a plan, every job's reason, and `why`.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use muster_core::schedule::Plan;
use muster_core::state::State;
use muster_core::view::{Heard, Outlook, Sight, Steps, Viewer};
use muster_proto::v1::User;

use crate::author::Author;
use crate::measure::timed;
use crate::workload;

const JOBS_PER_NODE: u32 = 10;

pub fn run() -> Result<()> {
    println!(
        "{:>7} {:>9} {:>7} {:>10} {:>7} {:>10} {:>10}",
        "nodes", "jobs", "limits", "a plan", "books", "squeue", "why"
    );
    for (nodes, own_limits) in [(1000, false), (10_000, false), (10_000, true)] {
        let state = &full_cluster(nodes, own_limits)?;
        let heard = Heard { attending: true, responding: true, vitals: None };
        let presence = (0..nodes).map(|index| (workload::node(index), heard)).collect();
        let outlook = Outlook { presence, ..Outlook::default() };
        let newest = state.jobs(..).filter(|job| job.is_pending()).last().context("none waits")?;

        let mut booked = 0;
        let plan = timed(|| {
            booked = Plan::new(state, |_| true, None).forecasts.len();
            Ok(())
        })?;
        let squeue = timed(|| {
            let mut viewer = Viewer::new(state, &outlook, state.now());
            state.jobs(..).for_each(|job| drop(black_box(viewer.job(job, Steps::None))));
            Ok(())
        })?;
        let why = timed(|| {
            let outlook = outlook.replanned(state, state.now(), Some(newest.id()));
            let viewer = Viewer::new(state, &outlook, state.now());
            Ok(viewer.explain(newest, &Sight::new(state, state, &User::default())))
        })?;
        let (jobs, limits) = (state.job_count(), if own_limits { "own" } else { "three" });
        println!(
            "{nodes:>7} {jobs:>9} {limits:>7} {plan:>10.1?} {booked:>7} {squeue:>10.1?} {why:>10.1?}"
        );
    }
    Ok(())
}

/// With `own_limits` no two users ask for the same time, so they share no shape of request.
fn full_cluster(nodes: u32, own_limits: bool) -> Result<State> {
    let (mut author, mut rng) = (Author::new(&workload::conf(nodes))?, Rng::with_seed(1));
    author.ask(User::default(), workload::accounts(nodes, author.state.directory().revision))?;
    for count in 1..=nodes * JOBS_PER_NODE {
        let (user, mut submit) = workload::job(&mut rng);
        if let Some(spec) = submit.spec.as_mut().filter(|_| own_limits) {
            spec.time_limit_minutes = Some(spec.time_limit_minutes() + user.uid % workload::USERS);
        }
        author.submit(user, submit)?;
        if count % 100 == 0 {
            author.state.advance(author.state.now() + Duration::from_secs(1));
            author.schedule();
        }
    }
    Ok(author.state)
}
