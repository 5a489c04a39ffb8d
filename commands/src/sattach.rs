//! `sattach`: joins the input and output of a running step, or its terminal.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{ClusterConnection, JobWatch, console};
use muster_proto::v1::{JobState, JobView, job_spec};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::number;
use muster_slurm::units::JobId;

use crate::host::signals::{CaughtSignals, Signal};
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, put};
use crate::step_io::{
    LineMerger, LocalStreams, OutputSink, StepConnection, StepEvent, TaskExits, TaskLayout,
    WatchedStep,
};
use crate::views::step::SlurmStepId;
use crate::views::target::JobSelector;
use crate::{allocation, job, views};

const NAME: &str = "sattach";
const CAUGHT: [Signal; 6] = {
    use Signal::*;
    [SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH]
};

#[derive(Default)]
pub(crate) struct SattachSettings {
    label: bool,
    layout: bool,
    quiet: bool,
    output_rank: Option<u32>,
    error_rank: Option<u32>,
}

pub(crate) fn command() -> CommandSyntax<SattachSettings> {
    type O = Opt<SattachSettings>;
    fn rank(value: OptionValue) -> Result<Option<u32>, Exit> {
        number(&value.text()).map(Some).ok_or_else(|| job::invalid(value, "expected a task's rank"))
    }
    let options = vec![
        O::flag("label")
            .short('l')
            .does("Begin each line with its task's rank", |s, _| put(&mut s.label, Ok(true))),
        O::flag("layout").does("Show which tasks run where, and do not attach", |s, _| {
            put(&mut s.layout, Ok(true))
        }),
        O::value("output-filter", "RANK")
            .does("Show only this task's output", |s, v| put(&mut s.output_rank, rank(v))),
        O::value("error-filter", "RANK")
            .does("Show only this task's errors", |s, v| put(&mut s.error_rank, rank(v))),
        O::flag("pty").satisfied("Join the step's terminal, as happens whenever it has one"),
        O::flag("quiet").short('Q').does("Print only errors", |s, _| put(&mut s.quiet, Ok(true))),
        O::flag("verbose").short('v').ignored(),
        O::value("input-filter", "RANK"),
        O::help().short('h'),
        O::usage().short('u'),
        O::version(),
    ];
    CommandSyntax {
        name: NAME,
        operands: "JOB.STEP",
        summary: "Join the input and output of a running step. Leaving does not end the step.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

fn step_id(operands: &[OsString]) -> Result<(JobSelector, u32), Exit> {
    let target = match operands {
        [word] => word.to_str().and_then(JobSelector::parse),
        _ => None,
    };
    match target {
        Some(target @ JobSelector { step: Some(SlurmStepId::Numbered(step)), .. }) => {
            Ok((target, step))
        }
        _ => Err(Exit::error("Failed to parse stepid from command line options")
            .and_bare("Usage: sattach [options] <jobid.stepid>")),
    }
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SattachSettings::default();
    let (target, step) = step_id(&command().parse(&mut settings, args)?)?;
    let mut connection = ClusterConnection::find()?;
    let unknown = |cause: &dyn std::fmt::Display| {
        Exit::error(format_args!("Could not get job step info: {cause}"))
    };
    let id = JobId(match target.tasks {
        None => target.id(),
        Some(_) => match &connection.read(target.query()).await?.jobs[..] {
            [task] => task.id,
            _ => return Err(unknown(&refusal::message(Code::InvalidJobId))),
        },
    });
    let mut watch = JobWatch::new(&connection, id, Some(NAME)).with_step(step);
    let mut job = watch.next().await.map_err(|lost| unknown(&lost))?;
    let view = job.steps.pop().ok_or_else(|| unknown(&refusal::message(Code::InvalidJobId)))?;
    if view.state() != JobState::Running {
        return Err(unknown(&refusal::message(Code::AlreadyEnded)));
    }
    let layout = TaskLayout::of(&job, &view);
    if settings.layout {
        return console::print(describe(&layout, &view.nodes));
    }
    let has_terminal =
        view.spec.as_ref().and_then(|spec| spec.tasks.as_ref()).is_some_and(|it| it.terminal);
    let streams = streams(&settings, &layout, has_terminal)?;
    let mut signals = CaughtSignals::catch(&CAUGHT)?;
    watch.focus_on_step(step);
    let step_io = StepConnection::open(
        NAME,
        &connection,
        vec![WatchedStep { watch, layout, step: view }],
        streams,
        false,
    )?;
    let result = relay(step_io, &mut signals, settings.quiet).await?;
    if has_terminal && step == 0 && was_made_by_srun(&job) {
        signals.unless_terminated(allocation::release(NAME, &mut connection, id, result)).await;
    }
    Err(Exit::silent(result.for_shell()))
}

/// Whether `srun` made the job for its step. Such a job ends with that step, and its `srun` may
/// have exited with a lost terminal.
fn was_made_by_srun(job: &JobView) -> bool {
    job.spec
        .as_ref()
        .is_some_and(|spec| spec.kind() == job_spec::Kind::Attended && !spec.command.is_empty())
}

fn describe(layout: &TaskLayout, hosts: &str) -> String {
    let tasks = layout.tasks();
    let nodes = layout.nodes.len();
    let hosts = visible(hosts.as_bytes());
    let lines = layout.nodes.iter().enumerate().map(|(index, node)| {
        let ranks = String::from_iter(node.ranks.iter().map(|rank| format!("{rank} ")));
        format!(
            "\tNode {index} ({}), {} task(s): {ranks}\n",
            visible(node.name.as_bytes()),
            node.ranks.len()
        )
    });
    format!(
        "Job step layout:\n\t{tasks} tasks, {nodes} nodes ({hosts})\n\n{}",
        String::from_iter(lines)
    )
}

fn streams(
    settings: &SattachSettings,
    layout: &TaskLayout,
    has_terminal: bool,
) -> Result<LocalStreams, Exit> {
    let terminal = has_terminal && io::stdin().is_terminal();
    let sink = |file, only| {
        let mut sink = OutputSink::new(
            file,
            LineMerger::new(layout.tasks(), settings.label && !terminal, has_terminal),
        );
        sink.only = only;
        sink
    };
    Ok(LocalStreams {
        input: Some(OutputSink::own(io::stdin())?),
        input_rank: has_terminal.then_some(0),
        stdout: sink(OutputSink::own(io::stdout())?, settings.output_rank),
        stderr: sink(OutputSink::own(io::stderr())?, settings.error_rank),
        terminal,
    })
}

/// Relays the streams until the step ends, and gives the step's result. An error means that this
/// command left first.
async fn relay(
    mut step_io: StepConnection,
    signals: &mut CaughtSignals,
    quiet: bool,
) -> Result<views::job::JobExitCode, Exit> {
    let left = |signal: Signal| Exit::silent(128 + signal as u8);
    step_io.refresh_terminal();
    let mut exits = TaskExits::default();
    loop {
        tokio::select! {
            event = step_io.next() => match event {
                StepEvent::Drained => break,
                StepEvent::Ended(end) => drop(exits.add(end)),
                StepEvent::Failed(cause) => return Err(Exit::error(cause)),
                StepEvent::Unwritable(error) => return Err(error.into()),
                StepEvent::HungUp => return Err(left(Signal::SIGHUP)),
                StepEvent::Lagged if !quiet => {
                    step_io.say(Exit::default().and_named("some output was skipped, since it was read too slowly"));
                }
                StepEvent::Lagged | StepEvent::Pmi(_) | StepEvent::Step(..) => {}
            },
            signal = signals.next() => match signal {
                Signal::SIGWINCH | Signal::SIGCONT => step_io.refresh_terminal(),
                signal => return Err(left(signal)),
            },
        }
    }
    step_io.say(exits.failures(&step_io.layout));
    signals.unless_terminated(step_io.wait_until_logged()).await;
    step_io.say(exits.abnormal_end(&step_io.step, &step_io.layout));
    Ok(exits.result(&step_io.step))
}
