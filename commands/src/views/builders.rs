//! Builds answers, jobs and command lines for tests.

use std::ffi::OsString;
use std::io;

use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_proto::v1::*;
use muster_slurm::associations::Associations;
use proptest::strategy::Strategy;

use crate::options::{CommandSyntax, OptionAction, OptionArgument};
use crate::table::{TableWriter, TimeStyle};

/// 2026-12-25T13:00:00 in UTC.
pub const SUBMITTED: i64 = 1_798_203_600_000;
pub const NOW: i64 = SUBMITTED + 100_000;

/// Parses a command line whose words have tabs or, failing that, spaces between them.
pub fn parse<S: Default>(
    command: CommandSyntax<S>,
    line: &str,
) -> Result<(S, Vec<OsString>), Exit> {
    let separator = if line.contains('\t') { '\t' } else { ' ' };
    let words: Vec<_> =
        line.split(separator).filter(|w| !w.is_empty()).map(OsString::from).collect();
    let mut settings = S::default();
    let operands = command.apply_words(&mut settings, &words)?;
    Ok((settings, operands))
}

pub fn text<T>(render: impl FnOnce(&mut TableWriter) -> io::Result<T>) -> String {
    let mut out = Vec::new();
    render(&mut TableWriter::new(&mut out, &TimeStyle::new(TimeZone::UTC), NOW)).unwrap();
    String::from_utf8(out).unwrap()
}

pub fn complaint<T>(result: Result<T, Exit>) -> String {
    result.err().expect("it should fail").text("name", false)
}

pub struct JobBuilder(pub JobView);

/// A pending job that asks for one CPU for an hour.
pub fn job(id: u64, name: &str) -> JobBuilder {
    let memory = Memory { mib: 100, per: memory::Per::Cpu.into() };
    JobBuilder(JobView {
        id,
        owner: Some(User {
            uid: 1000,
            gid: 100,
            name: "user".into(),
            group: "users".into(),
            ..User::default()
        }),
        spec: Some(JobSpec {
            name: name.into(),
            partitions: vec!["general".into()],
            account: "root".into(),
            qos: "normal".into(),
            resources: Some(Resources { memory: Some(memory), ..Resources::default() }),
            time_limit_minutes: Some(60),
            requeue: Some(true),
            work_dir: "/home/user".into(),
            submit_host: "login".into(),
            ..JobSpec::default()
        }),
        state: JobState::Pending.into(),
        reason: "Resources".into(),
        priority: 10_000,
        submit_ms: SUBMITTED,
        eligible_ms: Some(SUBMITTED),
        requested: Some(Totals { nodes: 1, tasks: 1, cpus: 1, memory_mib: 100, gpus: 0 }),
        requested_billing_millionths: 1_000_000,
        ..JobView::default()
    })
}

impl JobBuilder {
    pub fn with(mut self, change: impl FnOnce(&mut JobView)) -> Self {
        change(&mut self.0);
        self
    }

    pub fn asking(self, change: impl FnOnce(&mut JobSpec)) -> Self {
        self.with(|job| change(job.spec.as_mut().unwrap()))
    }

    /// Makes the job these tasks of an array.
    pub fn tasks(self, array: u64, list: &str) -> Self {
        let ranges = muster_slurm::syntax::array::parse_indexes(list).unwrap().ranges();
        self.with(|job| job.tasks = Some(Tasks { array, ranges }))
    }

    /// Starts the job ten seconds after its submission, with two CPUs and a gibibyte on each node.
    pub fn on(mut self, nodes: &[&str]) -> Self {
        let share = |node: &&str| Share {
            node: node.to_string(),
            cpus: vec![0, 1],
            memory_mib: 1024,
            tasks: 1,
            ..Share::default()
        };
        let shares = nodes.iter().map(share).collect();
        let billing_millionths = 2_000_000 * nodes.len() as u64;
        let charge = Some(muster_proto::v1::Charge { billing_millionths, ..Default::default() });
        self.0.allocation = Some(Allocation { partition: "general".into(), shares, charge });
        self.0.start_ms = Some(SUBMITTED + 10_000);
        self.0.reason.clear();
        self.0.set_state(JobState::Running);
        self
    }

    /// Adds a step of four tasks on all of the job's nodes, starting ten seconds after the job.
    pub fn step(mut self, state: JobState, exit_code: u32) -> Self {
        let shares = &self.0.allocation.as_ref().unwrap().shares;
        let ended = state != JobState::Running;
        let usage = Some(Usage {
            user_us: 8_000_000,
            system_us: 0,
            peak_memory_bytes: 1 << 20,
            gpus: None,
            ..Default::default()
        });
        let kind = outcome::Kind::Ran.into();
        let nodes = shares.len() as u32;
        self.0.steps.push(StepView {
            id: self.0.steps.len() as u32,
            spec: Some(StepSpec { name: "work".into(), ..StepSpec::default() }),
            state: state.into(),
            start_ms: SUBMITTED + 20_000,
            end_ms: ended.then_some(SUBMITTED + 30_000),
            nodes: muster_slurm::syntax::hostlist::fold(shares.iter().map(|share| &share.node)),
            allocated: Some(Totals { nodes, tasks: 4, cpus: 4, memory_mib: 2048, gpus: 0 }),
            outcome: ended.then(|| Outcome { kind, exit_code, usage, ..Outcome::default() }),
            ..StepView::default()
        });
        self
    }

    /// Ends the job a minute after its submission.
    pub fn ended(mut self, state: JobState, exit_code: u32, signal: u32) -> Self {
        let usage = Some(Usage {
            user_us: 1_500_000,
            system_us: 20_000,
            peak_memory_bytes: 77_967_360,
            gpus: None,
            ..Default::default()
        });
        let kind = outcome::Kind::Ran.into();
        let outcome = Outcome { kind, exit_code, signal, usage, ..Outcome::default() };
        self.0.outcome = self.0.start_ms.and(Some(outcome));
        self.0.stop =
            (state == JobState::Cancelled).then(|| Stop { by_uid: Some(0), ..Stop::default() });
        self.0.end_ms = Some(SUBMITTED + 60_000);
        self.0.set_state(state);
        self
    }
}

/// An answer with these jobs and the idle nodes `n1` to `n4`, of which the last two have GPUs.
pub fn answer(jobs: impl IntoIterator<Item = JobBuilder>) -> Answer {
    let names = ["n1", "n2", "n3", "n4"].map(String::from);
    let node = |name: &String| NodeConfig {
        name: name.clone(),
        cpus: 16,
        sockets: 16,
        cores_per_socket: 1,
        threads_per_core: 1,
        memory_mib: 64_000,
        weight: 1,
        gpus: Vec::from_iter(
            (name.as_str() > "n2").then(|| GpuGroup { model: "2080ti".into(), count: 2 }),
        ),
        ..NodeConfig::default()
    };
    let partition = |name: &str, nodes: &[String], max_time_minutes| PartitionConfig {
        name: name.into(),
        nodes: nodes.into(),
        is_default: name == "general",
        max_time_minutes,
        ..PartitionConfig::default()
    };
    let view = |name: &String| NodeView {
        name: name.clone(),
        registered: true,
        responding: true,
        ..NodeView::default()
    };
    let partitions = vec![
        partition("general", &names, 720),
        partition("debug", &names[..1], 30),
        partition("gpu", &names[2..], u32::MAX),
    ];
    Answer {
        now_ms: NOW,
        cluster_name: "test".into(),
        jobs: jobs.into_iter().map(|job| job.0).collect(),
        config: Some(Config {
            nodes: names.iter().map(node).collect(),
            partitions,
            ..Config::default()
        }),
        nodes: names.iter().map(view).collect(),
        ..Answer::default()
    }
}

/// A reservation of `n1` and `n2`, for an hour from the jobs' submission.
pub fn reservation(name: &str) -> Reservation {
    Reservation {
        name: name.into(),
        start_ms: SUBMITTED,
        end_ms: SUBMITTED + 3_600_000,
        nodes: vec!["n1".into(), "n2".into()],
        users: vec!["root".into()],
        ..Reservation::default()
    }
}

pub fn counted(name: &str, count: u64) -> Counted {
    Counted { name: name.into(), model: String::new(), count }
}

pub fn outage(down: bool, reason: &str) -> Option<Outage> {
    let reason = reason.into();
    let by = "root".into();
    Some(Outage { down, drained: !down, reason, by, since_ms: SUBMITTED, ..Outage::default() })
}

pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// A pattern that mixes pieces of every kind of option value with numbers at the limits of their
/// types.
pub const ANY_VALUE: &str = "(all|now|gpu|n|pd|jobid|%[iNC]|[0-9]{1,3}|4294967295|9223372036854775807|18446744073709551615|[\\[\\]%:,._=+#*TGé'\" -]){0,4}";

/// Generates lines for [`parse`] from the command's own table, so that a new option is tested
/// automatically.
pub fn any_line<S>(command: CommandSyntax<S>) -> impl Strategy<Value = String> {
    let rows = command.options.iter().filter(|row| matches!(row.action, OptionAction::Set(_)));
    let rows: Vec<_> = rows.map(|row| (row.long, row.argument)).collect();
    let word = (proptest::sample::select(rows), ANY_VALUE).prop_map(|(row, value)| match row {
        (long, OptionArgument::None) => format!("--{long}\t"),
        (long, _) => format!("--{long}={value}\t"),
    });
    proptest::collection::vec(word, 1..4).prop_map(|words| words.concat())
}

/// A new cluster's associations, with these further QOS.
pub fn with_qos(names: &[&str]) -> Associations {
    let mut directory = Associations::default();
    for &name in names {
        directory.qos.insert(name.into(), Qos { name: name.into(), ..Qos::default() });
    }
    directory
}
