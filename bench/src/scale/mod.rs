//! Three real controllers, driven over the real protocol by light agents and by many users.

mod changes;
mod dashboard;
mod fleet;
mod users;
mod wide;

use std::cell::Cell;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
pub use fleet::FleetArgs;
use futures_util::future::try_join_all;
use muster::local::{CONTROLLERS, DaemonLauncher, DaemonProcess, LOGIN};
use muster_agent::link::ControllerLink;
use muster_proto::tls::Credentials;
use muster_proto::v1::Diagnostics;
use muster_proto::v1::controller_status::Role;
use nix::sys::signal::Signal;
use tokio::time::sleep;

use self::users::LoginHost;
use crate::cluster::BenchCluster;
use crate::measure::{cpu_time, memory, mib, percentile, raise_file_limit};
use crate::workload;

/// Each agent has a connection to every controller, and a process may be allowed only 20,000
/// descriptors.
const AGENTS_PER_PROCESS: u32 = 5000;
const IN_FLIGHT: usize = 2000;
const SQUEUE_LOOPS: u32 = 20;
const SPAN: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct ScaleArgs {
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(20..=65_536))]
    nodes: u32,
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u64).range(..=1_500_000))]
    jobs: u64,
    /// Have strace add this many milliseconds to each of the controllers' syncs, and measure only submissions
    #[arg(long, value_name = "MS")]
    slow_sync: Option<u32>,
    /// Time the dashboard's pages too
    #[arg(long, conflicts_with = "slow_sync")]
    dashboard: bool,
    /// Measure only one job on all the nodes, and a step across it
    #[arg(long, conflicts_with_all = ["slow_sync", "dashboard"])]
    wide: bool,
}

struct ScaleRun {
    /// The processes of light agents. Each ends when its standard input is closed.
    fleets: Vec<Child>,
    users: LoginHost,
    cluster: BenchCluster,
}

fn row(name: &str, value: std::fmt::Arguments) {
    println!("{name:34} {value}");
}

impl ScaleArgs {
    pub fn run(self) -> Result<()> {
        raise_file_limit()?;
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut run = self.begin().await?;
            if self.wide {
                return run.span_all(self.nodes).await;
            }
            run.idle().await?;
            run.fill(self.jobs).await?;
            run.latency().await?;
            if self.slow_sync.is_none() {
                run.backfill().await?;
                run.update_partition().await?;
                run.failover().await?;
                run.await_connections(self.nodes).await?;
                run.job_throughput(self.nodes).await?;
            }
            let term = run.users.link.statuses().await.iter().map(|it| it.term).max().unwrap_or(0);
            row("elections, with the first", format_args!("{term}"));
            if self.dashboard {
                let busy = jiff::Timestamp::now();
                run.set_job_lifetime("for ever")?;
                sleep(SPAN).await;
                dashboard::measure(&run.cluster, run.users.submitted.get(), busy)?;
            }
            Ok(())
        })
    }

    async fn begin(&self) -> Result<ScaleRun> {
        let cluster = BenchCluster::new()?;
        let slow_down = |name: &str, command: &mut Command| {
            if let Some(delay) = self.slow_sync.filter(|_| name != LOGIN) {
                let mut traced = Command::new("strace");
                traced.args(["-fqqo/dev/null", "--seccomp-bpf", "--trace=fdatasync"]);
                traced.arg(format!("--inject=fdatasync:delay_exit={delay}ms"));
                traced.arg(command.get_program()).args(command.get_args()).stderr(Stdio::null());
                *command = traced;
            }
        };
        let launcher = DaemonLauncher::new(&cluster.local).adjusting(&slow_down);
        CONTROLLERS
            .into_iter()
            .chain([LOGIN])
            .try_for_each(|name| launcher.spawn(name).map(drop))?;
        let conf = if self.wide { workload::conf } else { changes::conf };
        cluster.write("slurm.conf", &conf(self.nodes))?;
        cluster.muster("config apply slurm.conf")?;
        let users = LoginHost::new(
            ControllerLink::start(&Credentials::load(&cluster.local.credentials(LOGIN))?)?,
            self.nodes,
        );
        users.add_accounts().await?;

        let fleets = (0..self.nodes).step_by(AGENTS_PER_PROCESS as usize).map(|first| {
            let mut fleet = Command::new(std::env::current_exe()?);
            fleet.arg("fleet").arg(cluster.local.root()).stdin(Stdio::piped());
            fleet
                .args([first, AGENTS_PER_PROCESS.min(self.nodes - first)].map(|it| it.to_string()))
                .spawn()
        });
        let fleets = fleets.collect::<Result<_, _>>()?;
        let run = ScaleRun { fleets, users, cluster };
        row(
            "nodes",
            format_args!("{}, in session after {:.1?}", self.nodes, run.await_nodes().await),
        );
        Ok(run)
    }
}

impl ScaleRun {
    /// Waits until every node has a session with the leader, and returns how long that took.
    async fn await_nodes(&self) -> Duration {
        let began = Instant::now();
        while !self.users.nodes().await.is_ok_and(|all| all.iter().all(|node| node.attending)) {
            assert!(began.elapsed() < Duration::from_mins(10), "the nodes do not come");
            sleep(5 * POLL).await;
        }
        began.elapsed()
    }

    /// Waits until the agents have connected to a controller that has restarted, so that their
    /// handshakes do not count towards the next figure.
    async fn await_connections(&self, nodes: u32) -> Result<()> {
        let began = Instant::now();
        for name in CONTROLLERS {
            let descriptors = format!("/proc/{}/fd", self.cluster.pid(name)?);
            while std::fs::read_dir(&descriptors)?.count() < nodes as usize {
                anyhow::ensure!(began.elapsed() < Duration::from_mins(10), "{name} is left out");
                sleep(5 * POLL).await;
            }
        }
        Ok(())
    }

    /// The CPU time that the three controllers have used together.
    fn controllers_cpu(&self) -> Result<Duration> {
        CONTROLLERS.iter().map(|name| cpu_time(&self.cluster.pid(name)?)).sum()
    }

    /// What the nodes' heartbeats, leases and probes take from every later rate.
    async fn idle(&self) -> Result<()> {
        let cpus = || {
            let of_fleets = self.fleets.iter().map(|fleet| cpu_time(&fleet.id().to_string()));
            anyhow::Ok([self.controllers_cpu()?, of_fleets.sum::<Result<_>>()?])
        };
        let before = cpus()?;
        sleep(SPAN).await;
        let after = cpus()?;
        let [controllers, agents] =
            [0, 1].map(|whose| 100.0 * (after[whose] - before[whose]).div_duration_f64(SPAN));
        row(
            "with no job",
            format_args!("{controllers:.0}% of a core in controllers, {agents:.0}% in agents"),
        );
        let leader = self.cluster.pid(&self.cluster.muster("leader")?)?;
        row("the leader's memory then", format_args!("{:.0} MiB", mib(memory(&leader, "VmRSS")?)));
        Ok(())
    }

    async fn fill(&self, jobs: u64) -> Result<()> {
        let leader = self.cluster.muster("leader")?;
        let follower = CONTROLLERS[usize::from(leader == CONTROLLERS[0])];
        let sizes = || [&*leader, follower].map(|name| memory(&self.cluster.pid(name)?, "VmRSS"));
        let before = sizes();
        let cpu_before = self.controllers_cpu()?;
        let began = Instant::now();
        self.users.flood(IN_FLIGHT, async || self.users.submitted.get() < jobs).await?;
        let rate = self.users.submitted.get() as f64 / began.elapsed().as_secs_f64();
        let cpu = (self.controllers_cpu()? - cpu_before) / self.users.submitted.get() as u32;
        row(
            "submissions a second",
            format_args!("{rate:.0}, at {cpu:.0?} of the controllers' CPU"),
        );
        let Diagnostics { pending, running, .. } = self.users.diagnostics().await?;
        row("jobs", format_args!("{pending} pending, {running} running"));
        for ((whose, before), after) in
            ["the leader's memory", "a follower's"].iter().zip(before).zip(sizes())
        {
            let after = after?;
            let each = after.saturating_sub(before?) / (pending + running);
            row(whose, format_args!("{:.0} MiB, {each} bytes more a job", mib(after)));
        }
        Ok(())
    }

    async fn latency(&self) -> Result<()> {
        let report = |name, times: Vec<_>| {
            let [p50, p99] = [50, 99].map(|rank| percentile(times.clone(), rank));
            row(name, format_args!("p50 {p50:.1?}, p99 {p99:.1?}"));
        };
        report("a submission", self.users.trickle(SPAN / 2).await?);
        let listings = Cell::new(0);
        let list = async |user| loop {
            self.users.squeue(user).await?;
            listings.update(|count| count + 1);
        };
        tokio::select! {
            times = self.users.trickle(SPAN) => report("the same beside 20 squeue loops", times?),
            failed = try_join_all((0..SQUEUE_LOOPS).map(list)) => return failed.map(|_: Vec<()>| ()),
        }
        row("squeues a second", format_args!("{}", listings.get() / SPAN.as_secs()));
        Ok(())
    }

    async fn failover(&self) -> Result<()> {
        let local = &self.cluster.local;
        let leader = self.cluster.muster("leader")?;
        let process =
            DaemonProcess::find(&local.pid_file(&leader))?.context("the leader has stopped")?;
        process.signal(Signal::SIGKILL)?;
        let (times, back) = tokio::join!(self.users.trickle(SPAN), self.await_nodes());
        let down = self.users.nodes().await?.iter().filter(|node| node.outage.is_some()).count();
        row("failover: longest stall", format_args!("{:.2?}", percentile(times?, 100)));
        row("failover: all nodes in session", format_args!("{back:.1?}, with {down} down"));

        process.wait(SPAN);
        let began = Instant::now();
        let goal = self.users.link.statuses().await.iter().map(|it| it.applied).max().unwrap_or(0);
        DaemonLauncher::new(local).spawn(&leader)?;
        let has_caught_up = async || {
            let all = self.users.link.statuses().await;
            all.iter().any(|status| {
                status.name == leader
                    && status.role() != Role::Unreachable
                    && status.applied >= goal
            })
        };
        while !has_caught_up().await {
            anyhow::ensure!(began.elapsed() < Duration::from_mins(10), "{leader} does not return");
            sleep(POLL).await;
        }
        row("restart, until it has caught up", format_args!("{:.1?}", began.elapsed()));
        Ok(())
    }

    /// `most_ms` is no limit unless it is a number.
    fn set_job_lifetime(&mut self, most_ms: &str) -> Result<()> {
        let mut inputs = self.fleets.iter_mut().filter_map(|fleet| fleet.stdin.as_mut());
        Ok(inputs.try_for_each(|input| writeln!(input, "{most_ms}"))?)
    }

    /// Jobs become short enough for 20,000 to end each second, and each that ends is replaced.
    async fn job_throughput(&mut self, nodes: u32) -> Result<()> {
        self.set_job_lifetime(&(nodes * 2 / 5).to_string())?;
        let started = Cell::new(0);
        let ended = Cell::new(0);
        let first = self.users.submitted.get();
        let last = Cell::new((0, [0; 2]));
        let is_owed = async || {
            while self.users.submitted.get() - first > ended.get() {
                sleep(POLL).await;
            }
            true
        };
        let count = async |span| {
            let began = Instant::now();
            loop {
                let figures = self.users.diagnostics().await?;
                // A new leader's counters start from zero.
                let counts = [figures.started, figures.ended.values().sum()];
                let (since, before) = last.replace((figures.since_ms, counts));
                let before = if since == figures.since_ms { before } else { [0; 2] };
                started.update(|sum| sum + counts[0] - before[0]);
                ended.update(|sum| sum + counts[1] - before[1]);
                if began.elapsed() >= span {
                    let counts = [self.users.submitted.get(), started.get(), ended.get()];
                    return anyhow::Ok((Instant::now(), counts, self.controllers_cpu()?));
                }
                sleep(5 * POLL).await;
            }
        };
        let ((from, before, cpu_before), (to, after, cpu_after)) = tokio::select! {
            failed = self.users.flood(IN_FLIGHT, is_owed) => return failed,
            both = async { anyhow::Ok((count(SPAN / 2).await?, count(2 * SPAN).await?)) } => both?,
        };
        let rates = [0, 1, 2].map(|counter| {
            after[counter].saturating_sub(before[counter]) as f64 / (to - from).as_secs_f64()
        });
        let least = rates.into_iter().fold(f64::MAX, f64::min);
        let cpu = (cpu_after - cpu_before).div_f64((least * (to - from).as_secs_f64()).max(1.0));
        row("submitted, started and ended", format_args!("{rates:.0?} a second"));
        row(
            "whole lives a second",
            format_args!("{least:.0}, at {cpu:.2?} of the controllers' CPU"),
        );
        Ok(())
    }
}
