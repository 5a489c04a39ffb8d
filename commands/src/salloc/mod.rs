//! `salloc`: holds an allocation while a command or a shell runs on this host.

mod child;
mod table;
mod variables;

use std::env;
use std::ffi::OsString;
use std::process::{Command, ExitCode};

use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_proto::v1::job_spec::Kind;
use muster_proto::v1::{JobState, JobView};
use muster_slurm::shrink::lost_nodes;
use muster_slurm::units::JobId;
use nix::unistd::{Uid, User};

use self::child::SallocChild;
pub(crate) use self::table::command;
use crate::allocation::{AllocationRequester, HeldAllocation, WaitOptions};
use crate::host::signals::{CaughtSignals, Signal};
use crate::job::{JobRequest, OptionOrigin};
use crate::options::parts;
use crate::views::job as view;
use crate::x11::{X11Forwarding, X11Nodes};
use crate::{allocation, job};

const NAME: &str = "salloc";
const REQUESTER: AllocationRequester =
    AllocationRequester { name: NAME, failure: "Job submit/allocate failed", says_pending: true };
const CAUGHT: [Signal; 7] = {
    use Signal::*;
    [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2]
};

#[derive(Debug, Default)]
pub(crate) struct SallocSettings {
    job: JobRequest,
    waiting: WaitOptions,
    no_shell: bool,
    bell: bool,
    /// The signal that the command gets when the allocation is revoked.
    kill_signal: Option<Signal>,
    x11: Option<X11Nodes>,
}

parts!(SallocSettings { job: JobRequest, waiting: WaitOptions, x11: Option<X11Nodes> });

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let table = command();
    let mut settings = SallocSettings::default();
    let mut jobs: Vec<JobRequest> = Vec::new();
    let mut words = Vec::new();
    for part in job::split_components(&table, args.get(1..).unwrap_or_default())? {
        settings.job = jobs.last().map(JobRequest::next_component).unwrap_or_default();
        settings.job.origin = OptionOrigin::Variable;
        table.apply_variables(&mut settings, |name| env::var_os(name))?;
        settings.job.origin = OptionOrigin::CommandLine;
        words = table.apply_words(&mut settings, part)?;
        jobs.push(std::mem::take(&mut settings.job));
    }
    let SallocSettings { waiting, no_shell, bell, kill_signal, x11, .. } = settings;
    if no_shell && x11.is_some() {
        return Err(Exit::error(
            "--x11 cannot be used with --no-shell, since salloc must stay to forward X11",
        )
        .and_advice("Run `srun --jobid=ID --x11` in the allocation."));
    }
    let clusters = jobs[0].clusters.clone();
    let (name, kind) =
        if no_shell { ("no-shell", Kind::Unattended) } else { ("interactive", Kind::Attended) };
    let here = job::current_dir()?;
    let specs = jobs.into_iter().map(|job| job.finish(name, &here, |it| waiting.say(NAME, it)));
    let mut specs = specs.collect::<Result<Vec<_>, _>>()?;
    specs[0].set_kind(kind);

    let mut x11 = X11Forwarding::prepare(x11).await?;
    let mut connection = ClusterConnection::find()?;
    job::chosen_cluster(&mut connection, &clusters).await?;
    let mut signals = CaughtSignals::catch(&CAUGHT)?;
    let argv = job::invocation(&words, &[])?.arguments;
    let first = REQUESTER.obtain(&mut connection, &mut signals, waiting, specs, argv).await?;
    let id = JobId(first.job.id);
    let waits_for_prologs = first.waits_for_prologs();
    waiting.say(NAME, format_args!("Granted job allocation {id}"));
    let mut components = first.with_components(&connection).await?;
    if waits_for_prologs {
        waiting.say(NAME, "Waiting for resource configuration");
    }
    for component in components.iter_mut().filter(|_| waiting.verbose || waits_for_prologs) {
        if waits_for_prologs {
            REQUESTER.await_prologs(&mut connection, &mut signals, component).await?;
        }
        waiting.say(
            NAME,
            format_args!("Nodes {} are ready for job", variables::nodes(&component.job)),
        );
    }
    if let Some(x11) = &mut x11 {
        x11.start(&REQUESTER, &mut connection, &mut signals, &mut components, true).await?;
    }
    if bell {
        console::ring();
    }
    if no_shell {
        return Ok(());
    }

    let mut monitor = CommandMonitor { waiting, kill_signal, revoked: false };
    let result = match SallocChild::spawn(program(&words, &components)) {
        Ok(child) => monitor.run(child, components.swap_remove(0), &mut signals).await,
        Err(exit) => {
            console::complain(NAME, &exit);
            view::JobExitCode::FAILURE
        }
    };
    if !monitor.revoked {
        waiting.say(NAME, format_args!("Relinquishing job allocation {id}"));
        signals.unless_terminated(allocation::release(NAME, &mut connection, id, result)).await;
    }
    Err(Exit::silent(status(result)))
}

/// The command to run. If `words` is empty, it is the user's shell, here or on the job's first node.
fn program(words: &[OsString], components: &[HeldAllocation]) -> Command {
    let HeldAllocation { job, watch } = &components[0];
    let shell = || {
        let listed = || Some(User::from_uid(Uid::current()).ok()??.shell.into_os_string());
        let mut shells = env::var_os("SHELL").into_iter().chain(listed());
        shells.find(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())
    };
    let mut command = Command::new(words.first().cloned().unwrap_or_else(shell));
    command.args(words.iter().skip(1));
    if words.is_empty()
        && watch.step_defaults.uses_interactive_step
        && let Ok(muster) = env::current_exe()
    {
        let options = muster_slurm::config::interactive_options(&watch.step_defaults);
        command = Command::new("/bin/sh");
        command
            .arg("-c")
            .arg(format!("exec \"$0\" srun {options}"))
            .arg(muster)
            .env("SHELL", shell());
    }
    variables::set(&mut command, job, &watch.cluster, watch.step_defaults.skips_hydra);
    command.envs(allocation::component_variables(components));
    command
}

/// The exit status of `salloc`. As in Slurm, the signals with which a person ends a command count
/// as success.
fn status(result: view::JobExitCode) -> u8 {
    use Signal::{SIGHUP, SIGINT, SIGKILL, SIGQUIT};
    match Signal::try_from(result.signal.cast_signed()) {
        _ if result.signal == 0 => result.for_shell(),
        Ok(SIGHUP | SIGINT | SIGKILL | SIGQUIT) => 0,
        _ => 1,
    }
}

/// Forwards signals to the user's command, and reacts when the allocation is revoked.
struct CommandMonitor {
    waiting: WaitOptions,
    kill_signal: Option<Signal>,
    revoked: bool,
}

impl CommandMonitor {
    /// Keeps the allocation alive until the command ends, or the terminal is gone.
    async fn run(
        &mut self,
        mut child: SallocChild,
        allocation: HeldAllocation,
        signals: &mut CaughtSignals,
    ) -> view::JobExitCode {
        let HeldAllocation { job, mut watch } = allocation;
        let mut nodes_lost = 0;
        loop {
            tokio::select! {
                signal = signals.next() => match signal {
                    Signal::SIGCHLD => {
                        if let Some(result) = child.check() {
                            return result;
                        }
                    }
                    Signal::SIGHUP => {
                        child.signal(signal);
                        return view::JobExitCode::FAILURE;
                    }
                    signal => child.pass_on(signal),
                },
                seen = watch.next(), if !self.revoked => {
                    let seen = seen.unwrap_or_default();
                    for node in lost_nodes(&seen.losses).skip(nodes_lost) {
                        console::notice(NAME, format_args!("error: Node failure on {node}"));
                        nodes_lost += 1;
                    }
                    if !matches!(seen.state(), JobState::Running | JobState::Suspended) {
                        self.revoke(job.id, &seen, &child);
                    }
                }
            }
        }
    }

    fn revoke(&mut self, id: u64, job: &JobView, child: &SallocChild) {
        self.revoked = true;
        if let Some(stop) = job.stop.as_ref().filter(|stop| !stop.node.is_empty()) {
            console::notice(NAME, format_args!("error: Node failure on {}", stop.node));
        }
        let message = if job.state() == JobState::Timeout || job.reason == "TimeLimit" {
            format!("Job {id} has exceeded its time limit and its allocation has been revoked.")
        } else {
            format!("Job allocation {id} has been revoked.")
        };
        self.waiting.say(NAME, message);
        if let Some(signal) = self.kill_signal {
            child.signal(signal);
        }
    }
}
