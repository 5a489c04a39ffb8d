//! Builds an imported job from its `sacct` row and the rows of its steps.

use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::{Context, Result, bail, ensure};
use muster_commands::host::users;
use muster_commands::views::states;
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Allocation, AttemptId, Charge, Component, GpuRequest, ImportedJob, JobSpec, JobState, Memory,
    Outcome, Resources, Share, StepSpec, StepView, Stop, TaskPeaks, Tasks, Totals, Usage, User,
    gpu_request, outcome,
};
use muster_slurm::limits::{IMPORTED_JOB_BYTES, NODE_CPUS, NODE_GPUS};
use muster_slurm::syntax::{array, duration, hostlist, number};
use muster_slurm::units::Minutes;
use prost::Message;

use super::rows::{SacctRow, SacctRows, scaled};

const MILLION: u64 = 1_000_000;
const GPU: &str = "gres/gpu";
const MOST_CPUS: u64 = 1 << 21;
/// A job that is larger than this loses its last steps, so that it can still be imported. The margin is
/// for what the leader adds.
const JOB_BYTES: usize = IMPORTED_JOB_BYTES - (64 << 10);

type TresCounts = BTreeMap<String, u64>;
/// The users that have been looked up.
pub(crate) type UidsByName = BTreeMap<String, Option<u32>>;

/// Reads jobs from [`SacctRows`]. Call `read_next` until it returns `None`. The public counts are then
/// final.
pub struct SacctJobs<'a, R> {
    rows: SacctRows<'a, R>,
    ahead: Option<SacctRow>,
    uids: UidsByName,
    /// Whether a component of a heterogeneous job is marked as one. Its `count` is then only a least
    /// value. A log of format 1 cannot hold the mark.
    pub marks_components: bool,
    /// The highest job id so far, including jobs that have not ended.
    pub last_id: u64,
    pub unended: u64,
    pub without_all_steps: u64,
}

impl<'a, R: BufRead> SacctJobs<'a, R> {
    pub fn new(mut rows: SacctRows<'a, R>) -> Result<Self> {
        let ahead = rows.read_next()?;
        Ok(Self {
            ahead,
            rows,
            uids: BTreeMap::new(),
            marks_components: false,
            last_id: 0,
            unended: 0,
            without_all_steps: 0,
        })
    }

    pub fn bytes_read(&self) -> u64 {
        self.rows.bytes_read()
    }

    /// Returns the next job that has ended, with the number of its line.
    pub fn read_next(&mut self) -> Result<Option<(u64, ImportedJob)>> {
        let at = |row: &SacctRow| format!("line {}", row.line);
        while let Some(row) = std::mem::replace(&mut self.ahead, self.rows.read_next()?) {
            let mut job = self.job(&row).with_context(|| at(&row))?;
            let prefix = format!("{}.", raw_id(&row));
            while let Some(step) = self.ahead.take_if(|next| raw_id(next).starts_with(&prefix)) {
                if let Some(job) = &mut job {
                    add_step(job, &raw_id(&step)[prefix.len()..], &step)
                        .with_context(|| at(&step))?;
                }
                self.ahead = self.rows.read_next()?;
            }
            match job {
                Some(mut job) => {
                    self.without_all_steps += u64::from(drop_excess_steps(&mut job));
                    return Ok(Some((row.line, job)));
                }
                None => self.unended += 1,
            }
        }
        Ok(None)
    }

    /// Returns `None` if the job has not ended.
    fn job(&mut self, row: &SacctRow) -> Result<Option<ImportedJob>> {
        let id = raw_id(row);
        ensure!(!id.contains('.'), "the step {id:.40} does not follow its job");
        ensure!(
            !id.contains(['_', '+']),
            "{id:.40} has an id of its own, so JobIDRaw is needed too"
        );
        let job = number::<u32>(id).with_context(|| format!("JobID cannot be {id:.40?}"))?.into();
        self.last_id = self.last_id.max(job);
        let Some((state, stop, end_ms)) = ending(row)? else { return Ok(None) };
        let script = self.ahead.as_ref().filter(|next| raw_id(next) == format!("{id}.batch"));
        let mut job = ImportedJob {
            end_ms,
            suspended_ms: row.span("Suspended")? / 1000,
            state: state.into(),
            outcome: Some(outcome(row, end_ms)?),
            stop,
            ..without_end(job, row, script, end_ms, &mut self.uids)?
        };
        // Only a job that was requeued for its exit code has that code in its own row.
        if state == JobState::Requeued && job.outcome.iter().all(|it| it.exit_code == 0) {
            job.stop = Some(Stop { cause: Cause::Requeued.into(), ..Stop::default() });
        }
        if let Some(spec) = job.spec.as_mut().filter(|_| self.marks_components) {
            spec.component = component(row.text("JobID"));
        }
        Ok(Some(job))
    }
}

/// Reads all of a job's row but how the job ended. `script` is the row of its batch step, and `latest_ms`
/// stands in for a missing time of submission.
pub(crate) fn without_end(
    job: u64,
    row: &SacctRow,
    script: Option<&SacctRow>,
    latest_ms: i64,
    uids: &mut UidsByName,
) -> Result<ImportedJob> {
    let given = given(row)?;
    let asked = row.tres("ReqTRES")?;
    let start_ms = row
        .time("Start")?
        .filter(|_| count(&given, "cpu") > 0 && row.text("NodeList") != "None assigned");
    let spec = spec(row, if asked.is_empty() { &given } else { &asked })?;
    let first = script.and_then(|script| script.tres("AllocTRES").ok()).unwrap_or_default();
    let allocation = start_ms.map(|_| allocation(row, &given, &first)).transpose()?;
    let submit_ms = row.time("Submit")?.or(start_ms).unwrap_or(latest_ms);
    Ok(ImportedJob {
        attempt: Some(AttemptId { job, attempt: 0 }),
        owner: Some(owner(row, uids)?),
        spec: Some(spec),
        tasks: row.read("JobID", tasks)?.flatten(),
        submit_ms,
        eligible_ms: row.time("Eligible")?.or(start_ms.map(|_| submit_ms)),
        start_ms,
        allocation,
        priority: row.read("Priority", number)?,
        ..ImportedJob::default()
    })
}

fn owner(row: &SacctRow, uids: &mut UidsByName) -> Result<User> {
    let name = row.text("User");
    let mut look_up = || *uids.entry(name.into()).or_insert_with(|| users::uid(name));
    let uid = row.read("UID", number)?.or_else(&mut look_up);
    let uid =
        uid.with_context(|| format!("this host knows no user {name:.40?}, so UID is needed too"))?;
    Ok(User {
        uid,
        gid: row.read("GID", number)?.unwrap_or(uid),
        name: if name.is_empty() {
            users::try_user_name(uid)?.unwrap_or_default()
        } else {
            name.into()
        },
        group: row.text("Group").into(),
        ..User::default()
    })
}

/// Parses an id such as `12+1`.
fn component(id: &str) -> Option<Component> {
    let (first, offset) = id.split_once('+')?;
    let offset: u16 = number(offset)?;
    Some(Component { first: number(first)?, offset: offset.into(), count: u32::from(offset) + 1 })
}

/// Drops steps from the end until the job fits in `JOB_BYTES`. Returns whether the job was too large.
fn drop_excess_steps(job: &mut ImportedJob) -> bool {
    let mut bytes = job.encoded_len();
    let is_too_large = bytes > JOB_BYTES;
    while bytes > JOB_BYTES
        && let Some(step) = job.steps.pop()
    {
        bytes -= step.encoded_len();
    }
    is_too_large
}

fn raw_id(row: &SacctRow) -> &str {
    Some(row.text("JobIDRaw")).filter(|id| !id.is_empty()).unwrap_or(row.text("JobID")).trim()
}

/// Parses the array tasks in an id such as `12_3` or `12_[4-9%2]`. Slurm may cut a long list in the
/// middle of a number, so the last entry of such a list is dropped.
fn tasks(id: &str) -> Option<Option<Tasks>> {
    let Some((array, list)) = id.split_once('_') else { return Some(None) };
    let list = list.trim_matches(['[', ']']);
    let list = if list.ends_with("...") { list.rsplit_once(',')?.0 } else { list };
    Some(Some(Tasks { array: number(array)?, ranges: array::parse(list).ok()?.0.ranges() }))
}

/// Returns the state, the stop and the time of the end, or `None` if the job or step has not ended.
pub(crate) fn ending(row: &SacctRow) -> Result<Option<(JobState, Option<Stop>, i64)>> {
    let (name, by) = row.text("State").split_once(" by ").unwrap_or((row.text("State"), ""));
    let state = match states::parse(name.trim()).map(|it| (it.long, it.state)) {
        None => bail!("State cannot be {name:.40?}"),
        Some(("BOOT_FAIL", _)) => JobState::NodeFail,
        Some(("RESIZING", _)) => JobState::Requeued,
        Some(("REVOKED", _)) => JobState::Cancelled,
        Some((_, Some(state))) if !states::LIVE.contains(&state) => state,
        Some(_) => return Ok(None),
    };
    let stop = Stop { cause: Cause::Cancelled.into(), by_uid: number(by), ..Stop::default() };
    let end_ms = row.time("End")?.with_context(|| format!("it is {name}, and has no End"))?;
    Ok(Some((state, (state == JobState::Cancelled).then_some(stop), end_ms)))
}

fn count(tres: &TresCounts, name: &str) -> u64 {
    tres.get(name).copied().unwrap_or(0)
}

fn given(row: &SacctRow) -> Result<TresCounts> {
    let mut tres = row.tres("AllocTRES")?;
    for (name, column) in [("cpu", "AllocCPUS"), ("cpu", "NCPUS"), ("node", "NNodes")] {
        if let Some(amount) = row.read(column, |text| scaled(text, 1))? {
            tres.entry(name.into()).or_insert(amount);
        }
    }
    ensure!(count(&tres, "cpu") <= MOST_CPUS, "it has more than {MOST_CPUS} CPUs");
    Ok(tres)
}

fn spec(row: &SacctRow, asked: &TresCounts) -> Result<JobSpec> {
    let some = |name| u32::try_from(count(asked, name)).ok().filter(|count| *count > 0);
    let nodes = some("node").unwrap_or(1);
    let gpus =
        |count| GpuRequest { count, per: gpu_request::Per::Job.into(), model: String::new() };
    let resources = Resources {
        min_nodes: Some(nodes),
        tasks: some("cpu"),
        memory: Some(Memory { mib: count(asked, "mem") / u64::from(nodes), ..Memory::default() }),
        gpus: some(GPU).map(gpus),
        constraint: row.text("Constraints").into(),
        ..Resources::default()
    };
    let limit = row.read("Timelimit", |text| match text {
        "Partition_Limit" | "INVALID" | "NOT_SET" => Some(Minutes::UNLIMITED),
        text => duration::parse_limit(text).ok(),
    });
    let or = |column, absent: &str| {
        Some(row.text(column)).filter(|it| !it.is_empty()).unwrap_or(absent).to_ascii_lowercase()
    };
    Ok(JobSpec {
        name: row.text("JobName").into(),
        partitions: row.text("Partition").split_terminator(',').map(String::from).collect(),
        account: or("Account", "root"),
        qos: or("QOS", "normal"),
        comment: row.text("Comment").into(),
        wckey: row.text("WCKey").into(),
        reservation: row.text("Reservation").into(),
        work_dir: row.text("WorkDir").to_owned().into(),
        resources: Some(resources),
        time_limit_minutes: Some(limit?.unwrap_or(Minutes::UNLIMITED).0),
        requeue: Some(false),
        // `add_step` changes this if it finds the row of a batch script.
        kind: Kind::Unattended.into(),
        ..JobSpec::default()
    })
}

/// Slurm's accounting has only the job's totals and, in the batch step's row, the TRES of the `first`
/// node. The rest is spread evenly over the other nodes.
fn allocation(row: &SacctRow, given: &TresCounts, first: &TresCounts) -> Result<Allocation> {
    let unnamed = || {
        (1..=count(given, "node").clamp(1, 1 << 16)).map(|nth| format!("unknown{nth}")).collect()
    };
    let nodes: Vec<_> =
        row.read("NodeList", |list| hostlist::expand(list).ok())?.unwrap_or_else(unnamed);
    let parts = nodes.len() as u64;
    ensure!(parts > 0, "NodeList names no node");
    let fits = |name, most: u32| count(given, name) <= parts * u64::from(most);
    ensure!(
        fits("cpu", NODE_CPUS) && fits(GPU, NODE_GPUS),
        "it has more CPUs or GPUs than its nodes could"
    );
    let share = |(nth, node)| {
        let even =
            |total: u64, parts: u64, nth: u64| total / parts + u64::from(nth < total % parts);
        let part = |name| match (count(given, name), first.get(name)) {
            (total, Some(&first)) if parts > 1 && first <= total && nth == 0 => first,
            (total, Some(&first)) if parts > 1 && first <= total => {
                even(total - first, parts - 1, nth - 1)
            }
            (total, _) => even(total, parts, nth),
        };
        let cpus = (0..part("cpu") as u32).collect();
        let gpus = (0..part(GPU) as u32).collect();
        Share { node, cpus, gpus, memory_mib: part("mem"), tasks: 1, ..Share::default() }
    };
    let named =
        given.iter().filter(|(name, _)| name.starts_with("gres/") || name.starts_with("license/"));
    // Slurm prints the integer part of the billing, and omits it if it is 0. The leader works out the
    // fraction.
    let billing = count(given, if row.has("AllocTRES") { "billing" } else { "cpu" });
    let charge = Charge {
        billing_millionths: billing.saturating_mul(MILLION),
        usage_factor_millionths: MILLION,
        partition_qos: String::new(),
        named: named.map(|(name, count)| (name.clone(), *count)).collect(),
    };
    let shares = (0..).zip(nodes).map(share).collect();
    Ok(Allocation { partition: row.text("Partition").into(), shares, charge: Some(charge) })
}

fn outcome(row: &SacctRow, end_ms: i64) -> Result<Outcome> {
    let pair = |text: &str| {
        text.split_once(':').and_then(|(code, signal)| number(code).zip(number(signal)))
    };
    let (exit_code, signal) = row.read("ExitCode", pair)?.unwrap_or_default();
    let user_us = row.span("UserCPU")?;
    let system_us = row.span("SystemCPU")?;
    let usage = Usage {
        virtual_size: None,
        read: None,
        written: None,
        user_us: if user_us + system_us == 0 { row.span("TotalCPU")? } else { user_us },
        system_us,
        peak_memory_bytes: row.read("MaxRSS", |text| scaled(text, 1))?.unwrap_or(0),
        gpus: None,
        resident: resident(row)?,
    };
    let kind = outcome::Kind::Ran.into();
    Ok(Outcome { kind, exit_code, signal, end_ms, usage: Some(usage), ..Outcome::default() })
}

/// Reads the resident memory figures. Returns `None` unless the row has all of them.
fn resident(row: &SacctRow) -> Result<Option<TaskPeaks>> {
    let amount = |column| row.read(column, |text| scaled(text, 1));
    let (Some(max_bytes), Some(mean_bytes), Some(tasks), Some(max_rank)) =
        (amount("MaxRSS")?, amount("AveRSS")?, amount("NTasks")?, row.read("MaxRSSTask", number)?)
    else {
        return Ok(None);
    };
    let nodes = hostlist::expand(row.text("NodeList")).unwrap_or_default();
    Ok(nodes.iter().position(|node| node == row.text("MaxRSSNode")).map(|max_node| TaskPeaks {
        max_bytes,
        max_rank,
        max_node: max_node as u32,
        total_bytes: mean_bytes.saturating_mul(tasks),
        tasks: tasks as u32,
    }))
}

/// Adds a step's row to its job. The batch step's outcome becomes the job's. Steps such as `extern` have
/// no counterpart in Muster, and are skipped.
fn add_step(job: &mut ImportedJob, id: &str, row: &SacctRow) -> Result<()> {
    let Some((state, stop, end_ms)) = ending(row)? else { return Ok(()) };
    let outcome = outcome(row, end_ms)?;
    let given = given(row)?;
    if id == "batch" {
        job.spec.iter_mut().for_each(|spec| spec.set_kind(Kind::Batch));
        job.outcome = Some(outcome);
    } else if let Some(id) = number(id) {
        let [nodes, cpus, gpus] = ["node", "cpu", GPU].map(|name| count(&given, name) as u32);
        let tasks = row.read("NTasks", |text| scaled(text, 1))?.unwrap_or(1) as u32;
        job.steps.push(StepView {
            invocation: Default::default(),
            id,
            spec: Some(StepSpec { name: row.text("JobName").into(), ..StepSpec::default() }),
            state: state.into(),
            start_ms: row.time("Start")?.unwrap_or(end_ms),
            end_ms: Some(end_ms),
            suspended_ms: row.span("Suspended")? / 1000,
            nodes: row.text("NodeList").into(),
            allocated: Some(Totals { nodes, tasks, cpus, memory_mib: count(&given, "mem"), gpus }),
            shares: Vec::new(),
            lost_nodes: Default::default(),
            stop,
            outcome: Some(outcome),
        });
    }
    Ok(())
}
