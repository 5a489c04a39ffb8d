//! Batches, and what the fold makes of them.

use std::sync::Arc;

use muster_core::facts::{ApplyError, FORMAT_VERSION};
use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_slurm::units::{JobId, RequestId, Time, Uid};

use crate::world::*;

fn batch(state: &State, time_ms: i64, transactions: Vec<Transaction>) -> Batch {
    let sequence = state.last_batch().map_or(0, |last| last.sequence + 1);
    Batch {
        id: Some(BatchId { term: 1, sequence }),
        after: state.last_batch(),
        time_ms,
        transactions,
    }
}

fn event(kind: Option<Kind>) -> Vec<Transaction> {
    vec![Transaction { origin: None, events: vec![Event { kind }] }]
}

#[test]
fn a_batch_that_lands_anywhere_else_is_void() {
    let mut state = State::default();
    let stale = batch(&state, 9, Vec::new());
    state.apply(&batch(&state, 1, Vec::new()), 1).unwrap();
    state.apply(&stale, 1).unwrap();
    state.apply(&batch(&state, 9, Vec::new()), 2).unwrap();
    assert_eq!(state.now(), Time(1));
}

#[test]
fn a_reply_lasts_ten_minutes_even_if_the_clock_leaps() {
    let caller = Some(Caller { user: Some(user(OWNER)), host: "login".into(), console: true });
    let request = Request {
        attached: Vec::new(),
        caller,
        id: vec![7; 16].into(),
        reply: Some(Reply::default()),
        amendments: Vec::new(),
        texts: Vec::new(),
    };
    let mut state = State::default();
    let asked = vec![Transaction {
        origin: Some(transaction::Origin::Request(request)),
        events: Vec::new(),
    }];
    state.apply(&batch(&state, 0, asked), 1).unwrap();
    let mut is_kept_after = |steps, step_ms| {
        for _ in 0..steps {
            state.apply(&batch(&state, state.now().0 + step_ms, Vec::new()), 1).unwrap();
        }
        state.reply(Uid(OWNER), RequestId([7; 16])).is_some()
    };
    assert_eq!(
        [is_kept_after(1, 86_400_000), is_kept_after(600, 1000), is_kept_after(1, 1000)],
        [true, true, false]
    );
}

#[test]
fn what_cannot_be_followed_is_an_error() {
    let newer = Founded { format_version: FORMAT_VERSION + 1, ..Founded::default() };
    let faults = [
        (Some(Kind::Founded(newer)), ApplyError::NewerFormat(FORMAT_VERSION + 1)),
        (None, ApplyError::Incomplete("kind")),
        (
            Some(Kind::JobHeld(JobHeld { job: 7, ..JobHeld::default() })),
            ApplyError::Illegal(JobId(7)),
        ),
    ];
    for (kind, error) in faults {
        let mut state = State::default();
        assert_eq!(state.apply(&batch(&state, 0, event(kind)), 1).err(), Some(error));
    }
}

#[test]
fn jobs_that_differ_only_in_their_labels_share_a_specification_and_keep_their_labels() {
    let mut world = World::new();
    let given = ["a", "b"].map(|it| JobSpec {
        comment: format!("comment {it}"),
        work_dir: format!("/work/{it}").into(),
        stdout: format!("{it}.out").into(),
        ..spec(&format!("hold J={it}"))
    });
    for spec in given.clone() {
        let submit = Submit { spec: Some(spec), payload: Some(<_>::default()), ..<_>::default() };
        world.ask(OWNER, Action::Submit(submit)).unwrap();
    }
    let jobs = Vec::from_iter(world.state.jobs(..));
    assert!(
        Arc::ptr_eq(&jobs[0].spec, &jobs[1].spec) && Arc::ptr_eq(&jobs[0].owner, &jobs[1].owner)
    );
    let labels = |it: JobSpec| (it.name, it.comment, it.work_dir, it.stdout);
    for (job, given) in jobs.iter().zip(given) {
        assert_eq!(labels(world.view(job.id()).spec.unwrap()), labels(given));
    }
}
