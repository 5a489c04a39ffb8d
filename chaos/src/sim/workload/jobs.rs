//! The jobs and steps that users submit.

use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{
    ContainerOptions, Counted, Environment, GpuRequest, Invocation, JobSpec, MailType, Memory,
    Payload, Release, Resources, StartStep, StepResources, StepSpec, Submit, TaskOptions,
};

use super::WorkloadInputs;
use crate::check::MAIL_USER;
use crate::sim::{NODES, Script, pick};

pub fn job(script: Script, resources: Resources) -> Submit {
    let environment = Environment { variables: vec!["TERM=dumb".into()], ..<_>::default() };
    let payload = Payload {
        script: script.text(),
        environment: Some(environment),
        invocation: Some(Invocation::default()),
    };
    let spec = JobSpec { resources: Some(resources), ..JobSpec::default() };
    Submit { spec: Some(spec), payload: Some(payload), ..Submit::default() }
}

fn script(draw: &mut WorkloadInputs) -> Script {
    // There are few distinct scripts, so that they repeat as real ones do. A few outlast the timeout of
    // a lost node, and a rare one reaches its time limit.
    let lengths = [0, 10, 50, 200, 200, 600, 600, 1500, 3000];
    Script {
        runs_ms: match draw.rng.u32(..2000) {
            0 => 90_000,
            1..50 => 8000,
            _ => pick(&mut draw.rng, &lengths),
        },
        exit_code: pick(&mut draw.rng, &[0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 7, 42, 98, 99]),
        ignores_sigterm: draw.one_in(4),
        runs_out_of_memory: draw.one_in(30),
    }
}

pub fn submit(draw: &mut WorkloadInputs) -> Submit {
    let mut script = script(draw);
    let is_wide = draw.one_in(8);
    let odds = if is_wide { 2 } else { 12 };
    let (no_kill, expedite) = (draw.one_in(odds), draw.one_in(odds));
    if is_wide && no_kill {
        // The job must still run when a lost node times out.
        script.runs_ms = script.runs_ms.max(8000);
    }
    let gpus = draw.one_in(6).then(|| GpuRequest { count: draw.rng.u32(1..=2), ..<_>::default() });
    let resources = Resources {
        min_nodes: is_wide.then_some(2),
        cpus_per_task: Some(pick(&mut draw.rng, &[1, 1, 1, 2, 4])),
        memory: draw.one_in(5).then(|| Memory { mib: draw.rng.u64(1..2500), ..<_>::default() }),
        required_nodes: if draw.one_in(5) { pick(&mut draw.rng, &NODES[2..]) } else { "" }.into(),
        exclusive: draw.one_in(40),
        exclusive_user: draw.one_in(60),
        constraint: if draw.one_in(10) { pick(&mut draw.rng, &["fast", "[fast|big]"]) } else { "" }
            .into(),
        preferred: if draw.one_in(20) { "fast" } else { "" }.into(),
        counted: counted(draw, "scratch"),
        gpus,
        ..Resources::default()
    };
    let mut job = job(script, resources);
    let spec = job.spec.get_or_insert_default();
    let partitions: &[&str] = match draw.rng.u32(..40) {
        0 => &["absent"],
        1..4 => &["gpu"],
        4..8 => &["gpu", "all"],
        8 => &["own"],
        9 => &["gpu", "own"],
        10 => &["own", "all"],
        _ => &[],
    };
    spec.partitions = partitions.iter().map(|name| name.to_string()).collect();
    spec.time_limit_minutes = Some(pick(&mut draw.rng, &[1, 1, 2, 3]));
    spec.least_minutes = draw.one_in(15).then_some(1);
    spec.begin_ms = draw.one_in(12).then(|| draw.now_ms + draw.rng.i64(-500..3000));
    spec.hold = draw.one_in(15);
    spec.requeue = draw.one_in(5).then_some(false);
    (spec.no_kill, spec.expedite) = (no_kill, expedite);
    spec.set_kind(match draw.rng.u32(..2000) {
        0 => Kind::Unattended,
        1..160 => Kind::Attended,
        _ => Kind::Batch,
    });
    spec.nice = pick(&mut draw.rng, &[0, 0, 0, 0, 100]);
    spec.name = pick(&mut draw.rng, &["a", "b", "c"]).into();
    spec.container = (spec.name == "c").then(container);
    let mail = [MailType::Begin, MailType::End, MailType::Requeue].map(i32::from);
    spec.mail_types = if draw.one_in(8) { mail.into() } else { Vec::new() };
    spec.mail_user = if spec.mail_types.is_empty() { "" } else { MAIL_USER }.into();
    spec.licenses = counted(draw, "solver");
    spec.array =
        if draw.one_in(10) { pick(&mut draw.rng, &["0-3", "1-5:2%1", "2,3,4%2"]) } else { "" }
            .into();
    spec.dependency = if draw.one_in(5) { dependency(draw) } else { String::new() };
    spec.kill_on_invalid_dependency = Some(draw.rng.bool());
    let limit_ms = i64::from(spec.time_limit_minutes()) * 60_000;
    spec.deadline_ms = draw.one_in(20).then(|| draw.now_ms + limit_ms + draw.rng.i64(0..4000));
    spec.reservation = draw.reservation().filter(|_| draw.one_in(3)).unwrap_or_default();
    job
}

fn container() -> Box<ContainerOptions> {
    Box::new(ContainerOptions { image: "app:1".into(), ..ContainerOptions::default() })
}

fn counted(draw: &mut WorkloadInputs, name: &str) -> Vec<Counted> {
    let some = Counted { name: name.into(), model: String::new(), count: draw.rng.u64(1..3) };
    Vec::from_iter(draw.one_in(12).then_some(some))
}

/// Names only jobs that exist or never will, so that no refusal depends on the order of arrival.
fn dependency(draw: &mut WorkloadInputs) -> String {
    let joint = pick(&mut draw.rng, &[",", ",", "?"]);
    let conditions = (0..draw.rng.u32(1..3)).map(|_| {
        let job = draw.job().min(draw.last_job);
        let array = draw.array().unwrap_or(u64::MAX);
        match pick(
            &mut draw.rng,
            &["after", "afterany", "afterok", "afternotok", "aftercorr", "singleton"],
        ) {
            "singleton" => "singleton".to_owned(),
            "aftercorr" => format!("aftercorr:{array}"),
            kind if draw.one_in(6) => format!("{kind}:{array}_3"),
            kind => format!("{kind}:{job}"),
        }
    });
    conditions.collect::<Vec<_>>().join(joint)
}

pub fn start_step(draw: &mut WorkloadInputs) -> StartStep {
    let resources = StepResources {
        tasks: draw.one_in(3).then(|| draw.rng.u32(1..4)),
        cpus_per_task: draw.one_in(5).then(|| draw.rng.u32(1..3)),
        gpus: draw.one_in(5).then(<_>::default),
        exact: draw.rng.bool(),
        overlap: draw.one_in(3),
        plane: draw.rng.u32(..2),
        ..StepResources::default()
    };
    let no_kill = draw.one_in(4);
    let tasks = Some(TaskOptions { container: resources.exact.then(container), ..<_>::default() });
    let spec = Some(StepSpec { resources: Some(resources), tasks, no_kill, ..StepSpec::default() });
    let payload = job(script(draw), Resources::default()).payload;
    StartStep { job: draw.own_job(|_| true), spec, payload, ..StartStep::default() }
}

pub fn release(draw: &mut WorkloadInputs) -> Release {
    Release {
        job: draw.own_job(|kind| kind != Kind::Batch),
        exit_code: draw.rng.u32(..3),
        signal: 0,
    }
}
