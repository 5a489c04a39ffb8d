//! What an undo brings back, who may ask for one, and when it is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_core::decide::{self, ChangeTrace, EndedJobs, LoggedChange, PreparedUndo, UndoSteps};
use muster_core::facts::{Facts, Payer, PayloadNames};
use muster_core::policy::retention::kept_after_end;
use muster_core::view::report::PlannedTime;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::update_nodes::Change;
use muster_slurm::cost::{CostGauge, SLICE};
use muster_slurm::refusal::message;
use muster_slurm::usage::Period;

use crate::accounting::directory::{ENFORCED, account, limit, member};
use crate::world::*;

const OTHER: u32 = 1001;

fn caller(uid: u32) -> Caller {
    Caller { user: Some(user(uid)), host: "login".into(), console: true }
}

fn text(refusal: Refusal) -> String {
    format!("{}: {}", message(refusal.code()), refusal.detail)
}

/// A cluster on which nothing starts by itself.
fn stalled(lines: &str) -> World {
    let mut world = World::with(lines);
    world.starts_jobs = false;
    world
}

fn cancel(filter: Option<JobFilter>) -> Action {
    Action::Cancel(Cancel { filter, ..Cancel::default() })
}

fn hold(filter: Option<JobFilter>, hold: Hold) -> Action {
    Action::SetHold(SetHold { filter, hold: hold.into(), after: 0 })
}

fn drain(nodes: &str, reason: &str) -> Action {
    let (nodes, reason) = (nodes.into(), reason.into());
    Action::UpdateNodes(UpdateNodes {
        nodes,
        reason,
        change: Change::Drain.into(),
        ..<_>::default()
    })
}

fn update_partition(key: &str, value: &str) -> Action {
    let subject = Some(amend::Subject::UpdatePartition("all".into()));
    Action::Amend(Amend {
        subject,
        settings: vec![Setting { key: key.into(), value: value.into() }],
    })
}

impl World {
    /// Makes the transaction at `index` a request of the command that began at `first`.
    fn attribute(&mut self, index: usize, first: usize, uid: u32) {
        let id = [first, index].map(|part| (part as u64).to_be_bytes()).concat().into();
        let request = Request { caller: Some(caller(uid)), id, ..Request::default() };
        self.batches[index].transactions[0].origin = Some(Origin::Request(request));
    }

    /// Sends a command with all its pages, and returns the index of its first.
    fn command(&mut self, uid: u32, mut action: Action) -> u64 {
        let first = self.batches.len();
        loop {
            let index = self.batches.len();
            let result = self.ask(uid, action.clone()).unwrap();
            self.attribute(index, first, uid);
            match (result, &mut action) {
                (
                    reply::Result::JobsChanged(JobsChanged { resume_after: Some(next), .. }),
                    Action::Cancel(Cancel { after, .. }) | Action::SetHold(SetHold { after, .. }),
                ) => *after = next,
                _ => return first as u64,
            }
        }
    }

    fn batches(&self) -> impl DoubleEndedIterator<Item = (u64, Batch)> {
        let id = |index: usize| BatchId { term: 1, sequence: index as u64 };
        self.batches.iter().enumerate().map(move |(index, batch)| {
            let after = index.checked_sub(1).map(id);
            (index as u64, Batch { id: Some(id(index)), after, ..batch.clone() })
        })
    }

    fn follow(&self, trace: &mut ChangeTrace, from: usize) {
        for (index, batch) in self.batches().skip(from) {
            trace.follow(index, 1, &batch).unwrap();
        }
    }

    fn plan(&self, uid: u32, index: Option<u64>) -> Result<(PreparedUndo, UndoPlan), String> {
        let earlier = self.batches().rev().filter(|(at, _)| index.is_none_or(|last| *at <= last));
        let query = UndoQuery { index, ordinal: None };
        let change = LoggedChange::find(&self.state, &user(uid), query, earlier).map_err(text)?;
        let mut trace = ChangeTrace::new(change, Facts::default());
        self.follow(&mut trace, 0);
        let (steps, plan) =
            UndoSteps::plan(&self.state, &caller(uid), &trace, BTreeMap::new()).map_err(text)?;
        Ok((PreparedUndo { trace, steps: steps.into(), is_at_console: true }, plan))
    }

    /// Has the leader decide one page, and returns the rest.
    fn undo_page(&mut self, uid: u32, prepared: PreparedUndo, page: Undo) -> Result<Undo, Code> {
        let past = EndedJobs { undo: Some(Ok(Arc::new(prepared))), ..EndedJobs::default() };
        let attach = |_| PayloadNames::default();
        let gauge = CostGauge::start();
        let decision = decide::command(&self.state, &past, &user(uid), Action::Undo(page), attach);
        let decision = decision.map_err(|refusal| refusal.code())?;
        assert!(gauge.read() <= SLICE, "a page costs {:?}", gauge.read());
        let index = self.batches.len();
        self.happen(decision.events);
        self.attribute(index, index, uid);
        let reply::Result::Undoing(rest) = decision.result else { panic!("{:?}", decision.result) };
        Ok(rest)
    }

    fn undo(&mut self, uid: u32, index: u64) -> Result<UndoPlan, String> {
        let (PreparedUndo { mut trace, steps, .. }, plan) = self.plan(uid, Some(index))?;
        let mut rest = plan.undo.unwrap();
        while rest.steps > 0 {
            let followed = self.batches.len();
            let prepared =
                PreparedUndo { trace: trace.clone(), steps: steps.clone(), is_at_console: true };
            rest = self.undo_page(uid, prepared, rest).unwrap();
            self.follow(&mut trace, followed);
        }
        Ok(plan)
    }

    /// Every live job as its owner sees it, without the counters that any change raises.
    fn queue(&self) -> Vec<JobView> {
        let plain = |view: JobView| {
            let spec = view.spec.map(|it| JobSpec { undone_attempts: 0, undone_part: 0, ..it });
            JobView { attempt: 0, revision: 0, spec, ..view }
        };
        self.state.jobs(..).map(|job| plain(self.view(job.id()))).collect()
    }

    #[track_caller]
    fn assert_refused(&mut self, uid: u32, index: u64, words: &str) {
        let refusal = self.undo(uid, index).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn cancelled_jobs_come_back_as_they_were() {
    let mut world = World::with("PriorityType=priority/multifactor\nPriorityWeightAge=100000");
    let done = world.submit("");
    world.finish(done, exited(0));
    world.starts_jobs = false;
    let first = world.submit(&format!("no-requeue d=afterok:{done}"));
    let array = world.submit("a=1-9:2%2");
    for words in [
        format!("d=afterany:{first}"),
        format!("d=after:{array}"),
        format!("a=1-3 d=aftercorr:{array}"),
        "hold".into(),
        "begin=9000".into(),
        "n=1 : n=2".into(),
        "J=twin d=singleton".into(),
        "J=twin d=singleton".into(),
    ] {
        world.wait(60);
        world.submit(&words);
    }
    let last = world.submit("");
    world
        .update(OWNER, only(first), job_change::Field::Dependency(format!("afterok:{done}:{last}")))
        .unwrap();
    world.wait(60);
    let before = world.queue();
    for _ in 0..2 {
        let index = world.command(OWNER, cancel(None));
        assert_eq!(world.state.job_count(), 0);
        let plan = world.undo(OWNER, index).unwrap();
        assert_eq!((plan.steps.len(), plan.losses), (before.len(), vec![]));
        assert_eq!(world.queue(), before);
        assert!(world.state.jobs(..).all(|job| job.restarts() == 0));
        world.assert_refused(OWNER, index, "is already undone, by #");
    }
}

#[test]
fn a_task_that_leaves_a_restored_array_counts_its_own_restarts() {
    let mut world = stalled("");
    let array = world.submit("a=1-2");
    let index = world.command(OWNER, cancel(only(array)));
    world.starts_jobs = true;
    world.undo(OWNER, index).unwrap();
    for task in [1, 2].map(|task| world.task(array, task)) {
        assert_eq!(world.state.job(task).unwrap().restarts(), 0);
        world.finish(task, ended_as(outcome::Kind::Lost));
        assert_eq!(world.state.job(task).unwrap().restarts(), 1);
    }
}

#[test]
fn dependents_come_back_with_the_job_that_they_wait_for() {
    for lines in ["", "DependencyParameters=kill_invalid_depend"] {
        let mut world = stalled(lines);
        let parent = world.submit("");
        let child = world.submit_as(OTHER, &format!("d=afterok:{parent}"));
        world.submit(&format!("d=afterok:{child}"));
        let before = world.queue();
        let index = world.command(OWNER, cancel(only(parent)));
        assert_ne!(world.status(child), "Dependency");
        world.undo(OWNER, index).unwrap();
        assert_eq!(world.queue(), before);
    }
}

#[test]
fn a_dependent_that_has_started_stops_the_undo_even_after_the_plan_was_shown() {
    for words in ["d=afterany:1", "d=afternotok:1", "d=after:1", "J=twin d=singleton"] {
        let mut world = stalled("");
        let parent = world.submit("J=twin hold");
        world.submit(words);
        let index = world.command(OWNER, cancel(only(parent)));
        let (prepared, plan) = world.plan(OWNER, Some(index)).unwrap();
        world.starts_jobs = true;
        world.wait(1);
        assert_eq!(world.undo_page(OWNER, prepared, plan.undo.unwrap()), Err(Code::Busy));
        world.assert_refused(OWNER, index, "depended on job 1");
    }
}

#[test]
fn only_the_owner_or_whoever_cancelled_brings_a_job_back() {
    let mut world = stalled("");
    let [own, others] = [OWNER, OTHER].map(|uid| world.submit_as(uid, ""));
    let index = world.command(OWNER, cancel(only(own)));
    world.assert_refused(OTHER, index, "permission denied");
    world.assert_refused(ROOT, index, "permission denied");
    world.undo(OWNER, index).unwrap();

    let index = world.command(ROOT, cancel(None));
    assert_eq!(world.undo(OWNER, index).unwrap().losses, ["job 2: not yours to bring back"]);
    assert_eq!([own, others].map(|id| world.state.job(id).is_some()), [true, false]);
    assert_eq!(world.undo(ROOT, index).unwrap().steps.len(), 1);
    assert!(world.state.job(others).is_some());
}

#[test]
fn the_plan_says_what_cannot_come_back() {
    let mut world = World::with(ENFORCED);
    let limits = [limit(limit::Kind::MaxSubmitJobs, "", 4)];
    world.edit(ROOT, [account("lab", "root", 1, &[]), member(OWNER, "lab", 1, &limits)]).unwrap();
    world.submit("");
    ["hold attended", "hold", "hold"].into_iter().for_each(|words| _ = world.submit(words));
    let index = world.command(OWNER, cancel(None));
    (0..2).for_each(|_| _ = world.submit("hold"));
    let plan = world.undo(OWNER, index).unwrap();
    assert_eq!(plan.steps, ["put job 3 (\"\", of u1000) back in the queue"]);
    let causes = ["job 1: had started", "job 2: the srun or salloc", "job 4: would be refused"];
    assert_eq!(plan.losses.len(), causes.len());
    assert!(plan.losses.iter().zip(causes).all(|(line, it)| line.starts_with(it)), "{plan:?}");
}

#[test]
fn a_cancelled_job_keeps_its_payload_for_an_hour_and_needs_it() {
    let mut world = stalled("");
    let job = world.submit("");
    let mut copy = world.state.clone();
    let index = world.command(OWNER, cancel(only(job)));
    let events = world.batches[index as usize].transactions[0].events.clone();
    let ended = copy.transact(&Transaction { origin: None, events }).unwrap();
    assert_eq!(kept_after_end(&ended[0]).as_secs(), 3600);

    let attachments = vec![PayloadNames::default().environment.into()];
    world.happen(vec![Kind::Erased(Erased { attachments, ..Erased::default() })]);
    world.assert_refused(OWNER, index, "has been erased");
}

#[test]
fn a_command_of_many_pages_is_undone_whole_and_in_pages() {
    let mut world = stalled("");
    let spared = world.submit("J=spared");
    (0..3000).for_each(|_| _ = world.submit("J=many"));
    let earlier = world.command(OWNER, cancel(only(spared)));
    let filter = JobFilter { names: vec!["many".into()], ..JobFilter::default() };
    let first = world.command(OWNER, cancel(Some(filter)));
    let last = world.batches.len() as u64 - 1;
    assert!(earlier < first && first < last);
    let plan = world.undo(OWNER, last).unwrap();
    assert_eq!(
        (plan.undo.unwrap().index, plan.steps.last().unwrap().as_str()),
        (first, "and 2950 more")
    );
    assert_eq!((world.state.job_count(), world.state.job(spared).is_none()), (3000, true));
}

#[test]
fn the_leader_does_only_the_steps_that_were_shown() {
    let mut world = stalled("MaxJobCount=2");
    let job = world.submit("");
    let index = world.command(OWNER, cancel(only(job)));
    let (prepared, plan) = world.plan(OWNER, Some(index)).unwrap();
    let shown = plan.undo.unwrap();
    let other = Undo { fingerprint: !shown.fingerprint, ..shown };
    assert_eq!(world.undo_page(OWNER, prepared, other), Err(Code::CannotUndo));

    let [(once, _), (twice, _)] = [(); 2].map(|()| world.plan(OWNER, Some(index)).unwrap());
    world.undo_page(OWNER, once, shown).unwrap();
    assert_eq!(world.undo_page(OWNER, twice, shown), Err(Code::Busy));

    let index = world.command(OWNER, cancel(only(job)));
    let (prepared, plan) = world.plan(OWNER, Some(index)).unwrap();
    world.submit("a=1-2");
    assert_eq!(world.undo_page(OWNER, prepared, plan.undo.unwrap()), Err(Code::CannotUndo));
}

#[test]
fn last_means_the_latest_change_and_passes_over_only_submissions() {
    let mut world = stalled("");
    assert!(world.plan(OWNER, None).err().unwrap().contains("no recent change"));
    let job = world.submit("");
    let index = world.command(OWNER, hold(only(job), Hold::User));
    world.command(OWNER, submit(""));
    world.command(ROOT, drain("n1", "fan"));
    assert_eq!(world.plan(OWNER, None).unwrap().1.undo.unwrap().index, index);
    let changes = vec![JobChange { field: Some(job_change::Field::Nice(5)) }];
    world.command(OWNER, Action::UpdateJobs(UpdateJobs { filter: only(job), changes, after: 0 }));
    assert!(world.plan(OWNER, None).err().unwrap().contains("is not a cancellation"));
}

#[test]
fn a_restored_job_has_waited_once() {
    let mut world = stalled("");
    let id = world.submit("");
    let since = world.state.now();
    world.wait(100);
    let index = world.command(OWNER, cancel(only(id)));
    let cancelled = world.ended[&id].clone();
    world.undo(OWNER, index).unwrap();
    world.wait(50);
    let restored = &**world.state.job(id).unwrap();
    for attempts in [[&cancelled, restored], [restored, &cancelled]] {
        let mut time = PlannedTime::new(Period { since, until: world.state.now() }, &[]);
        attempts.iter().for_each(|attempt| time.count(&world.state, attempt));
        assert_eq!(time.planned_and_excess(), (0, 150));
    }
}

#[test]
fn a_job_gains_no_age_by_being_cancelled_for_long() {
    let mut world = stalled("");
    let job = world.submit("");
    let index = world.command(OWNER, cancel(only(job)));
    world.wait(3601);
    assert!(world.undo(OWNER, index).unwrap().losses[0].contains("age"));
    assert_eq!(world.view(job).eligible_ms, Some(world.state.now().0));
}

#[test]
fn a_hold_is_undone_to_the_earlier_hold_and_age() {
    let mut world = stalled("");
    let [free, _] = ["", "hold"].map(|words| world.submit(words));
    world.wait(600);
    let before = world.queue();
    let index = world.command(ROOT, hold(None, Hold::Admin));
    world.assert_refused(OWNER, index, "permission denied");
    world.undo(ROOT, index).unwrap();
    assert_eq!(world.queue(), before);
    world.assert_refused(ROOT, index, "already undone");

    let index = world.command(OWNER, hold(only(free), Hold::User));
    world.wait(3601);
    assert!(world.undo(OWNER, index).unwrap().losses[0].contains("its age"));
    assert_eq!(world.view(free).eligible_ms, Some(world.state.now().0));

    let index = world.command(OWNER, hold(only(free), Hold::User));
    world.command(ROOT, hold(only(free), Hold::Admin));
    world.assert_refused(OWNER, index, "has been changed since");
}

#[test]
fn a_drain_is_undone_to_the_earlier_state_and_reason() {
    let mut world = World::new();
    world.command(ROOT, drain("n1", "fan"));
    let before = world.state.outage("n1").cloned();
    world.wait(5);
    let index = world.command(ROOT, drain("n[1-2]", "typo"));
    world.assert_refused(OWNER, index, "permission denied");
    let steps = world.undo(ROOT, index).unwrap().steps;
    assert_eq!(steps, ["n1: drain as before (\"fan\")", "n2: return to service"]);
    assert_eq!([world.state.outage("n1"), world.state.outage("n2")], [before.as_ref(), None]);

    let index = world.command(ROOT, drain("n2", "typo"));
    world.command(ROOT, drain("n2", "smoke"));
    world.assert_refused(ROOT, index, "node n2 has been changed since");
}

#[test]
fn a_configuration_goes_back_around_later_changes_of_other_things() {
    let mut world = World::new();
    let index = world.command(ROOT, Action::Configure(parse("KillWait=7\nNodeName=x State=DRAIN")));
    assert!(world.state.outage("x").is_some());
    world.undo(ROOT, index).unwrap();
    assert_eq!((world.state.config(), world.state.outage("x")), (&parse(""), None));

    let index = world.command(ROOT, Action::Configure(parse("KillWait=7")));
    let closing = world.command(ROOT, update_partition("State", "DOWN"));
    world.undo(ROOT, index).unwrap();
    assert_eq!(world.state.config().kill_wait_s, parse("").kill_wait_s);
    assert_eq!(world.state.config().partitions[0].state(), partition_config::State::Down);
    world.command(ROOT, update_partition("MaxNodes", "2"));
    world.assert_refused(ROOT, closing, "partition all has been changed since");
}

#[test]
fn an_administrator_undoes_only_what_scontrol_could_change() {
    let mut world = World::new();
    let level = person::Level::Administrator.into();
    let person = Person { name: user(OTHER).name, level, ..Person::default() };
    world.edit(ROOT, [vec![Edit::Person(person)]]).unwrap();
    let index = world.command(ROOT, update_partition("MaxTime", "70"));
    world.undo(OTHER, index).unwrap();
    assert_eq!(*world.state.config(), parse(""));
    let index = world.command(ROOT, Action::Configure(parse("Prolog=/bin/true")));
    world.assert_refused(OTHER, index, "permission denied");
}

/// Deletes the account `lab` with its user, as `sacctmgr` would.
fn delete_lab(world: &mut World) -> u64 {
    let ids = [Some(OWNER), None].map(|uid| world.association("lab", uid).id);
    let named = [Edit::RemoveAccount("lab".into()), Edit::RemovePerson(user(OWNER).name)];
    let edits = ids.map(Edit::RemoveAssociation).into_iter().chain(named);
    let edits = edits.map(|kind| muster_proto::v1::Edit { kind: Some(kind) }).collect();
    let revision = world.state.directory().revision;
    world.command(ROOT, Action::EditDirectory(Edits { revision, edits }))
}

#[test]
fn deleted_accounts_come_back_with_their_ids_limits_and_decayed_usage() {
    let [mut kept, mut world] = [(); 2].map(|()| {
        let mut world = World::with("PriorityType=priority/multifactor\nPriorityDecayHalfLife=60");
        let limits = [limit(limit::Kind::GrpJobs, "", 3)];
        world
            .edit(ROOT, [account("lab", "root", 5, &limits), member(OWNER, "lab", 2, &[])])
            .unwrap();
        let job = world.submit("n=2");
        world.wait(100);
        world.finish(job, Outcome { end_ms: world.state.now().0, ..exited(0) });
        world
    });
    let index = delete_lab(&mut world);
    [&mut kept, &mut world].into_iter().for_each(|it| it.wait(3600));
    world.assert_refused(OTHER, index, "permission denied");
    world.undo(ROOT, index).unwrap();
    let summary = |world: &World| {
        let directory = Directory { revision: 0, ..world.state.directory().clone().into() };
        let used = |it: &Association| {
            world.state.meters().used(&Payer::Association(it.id), world.state.now())
        };
        (Vec::from_iter(directory.associations.iter().map(used)), directory)
    };
    assert_eq!(summary(&world), summary(&kept));
    assert!(summary(&world).0.iter().any(|used| !used.is_nothing()));

    let index = delete_lab(&mut world);
    world.edit(ROOT, [account("lab", "root", 1, &[])]).unwrap();
    world.assert_refused(ROOT, index, "account lab has been added again since");
}
