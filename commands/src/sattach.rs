//! `sattach`: joins the input and output of a running step, or its terminal.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{Connection, Watch, console};
use muster_proto::v1::{JobState, JobView, job_spec};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::number;
use muster_slurm::units::JobId;

use crate::attach::{Attachment, Event, Layout, Lines, Sink, Streams, Tally};
use crate::options::{Command, Opt, Order, Value, put};
use crate::signals::{Signal, Signals};
use crate::views::step::StepKey;
use crate::views::target::Target;
use crate::{allocation, job, views};

const NAME: &str = "sattach";
const CAUGHT: [Signal; 6] = {
    use Signal::*;
    [SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH]
};

#[derive(Default)]
pub(crate) struct Settings {
    label: bool,
    layout: bool,
    quiet: bool,
    output_rank: Option<u32>,
    error_rank: Option<u32>,
}

pub(crate) fn command() -> Command<Settings> {
    type Row = Opt<Settings>;
    fn rank(value: Value) -> Result<Option<u32>, Exit> {
        number(&value.text()).map(Some).ok_or_else(|| job::invalid(value, "expected a task's rank"))
    }
    let options = vec![
        Row::flag("label")
            .short('l')
            .does("Begin each line with its task's rank", |s, _| put(&mut s.label, Ok(true))),
        Row::flag("layout").does("Show which tasks run where, and do not attach", |s, _| {
            put(&mut s.layout, Ok(true))
        }),
        Row::value("output-filter", "RANK")
            .does("Show only this task's output", |s, v| put(&mut s.output_rank, rank(v))),
        Row::value("error-filter", "RANK")
            .does("Show only this task's errors", |s, v| put(&mut s.error_rank, rank(v))),
        Row::flag("pty").satisfied("Join the step's terminal, as happens whenever it has one"),
        Row::flag("quiet").short('Q').does("Print only errors", |s, _| put(&mut s.quiet, Ok(true))),
        Row::flag("verbose").short('v').ignored(),
        Row::value("input-filter", "RANK"),
        Row::help().short('h'),
        Row::usage().short('u'),
        Row::version(),
    ];
    Command {
        name: NAME,
        operands: "JOB.STEP",
        summary: "Join the input and output of a running step. Leaving does not end the step.",
        order: Order::Permute,
        misuse_status: 1,
        options,
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

fn step_id(operands: &[OsString]) -> Result<(Target, u32), Exit> {
    let target = match operands {
        [word] => word.to_str().and_then(Target::parse),
        _ => None,
    };
    match target {
        Some(target @ Target { step: Some(StepKey::Numbered(step)), .. }) => Ok((target, step)),
        _ => Err(Exit::error("Failed to parse stepid from command line options")
            .and_bare("Usage: sattach [options] <jobid.stepid>")),
    }
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = Settings::default();
    let (target, step) = step_id(&command().parse(&mut settings, args)?)?;
    let mut connection = Connection::find()?;
    let unknown = |cause: &dyn std::fmt::Display| {
        Exit::error(format_args!("Could not get job step info: {cause}"))
    };
    let id = JobId(match target.tasks {
        None => target.job,
        Some(_) => match &connection.read(target.query()).await?.jobs[..] {
            [task] => task.id,
            _ => return Err(unknown(&refusal::message(Code::InvalidJobId))),
        },
    });
    let mut watch = Watch::new(&connection, id, Some(NAME)).with_step(step);
    let mut job = watch.next().await.map_err(|lost| unknown(&lost))?;
    let view = job.steps.pop().ok_or_else(|| unknown(&refusal::message(Code::InvalidJobId)))?;
    if view.state() != JobState::Running {
        return Err(unknown(&refusal::message(Code::AlreadyEnded)));
    }
    let layout = Layout::of(&job, &view);
    if settings.layout {
        return console::print(describe(&layout, &view.nodes));
    }
    let has_terminal =
        view.spec.as_ref().and_then(|spec| spec.tasks.as_ref()).is_some_and(|it| it.terminal);
    let streams = streams(&settings, &layout, has_terminal)?;
    let mut signals = Signals::catch(&CAUGHT)?;
    watch.focus(step);
    let attachment = Attachment::open(NAME, &connection, (watch, layout, view), streams, false)?;
    let result = relay(attachment, &mut signals, settings.quiet).await?;
    if has_terminal && step == 0 && was_made_by_srun(&job) {
        signals.unless_ended(allocation::release(NAME, &mut connection, id, result)).await;
    }
    Err(Exit::silent(result.for_shell()))
}

/// Such a job ends with its first step, and its `srun` may have gone with a lost terminal.
fn was_made_by_srun(job: &JobView) -> bool {
    job.spec
        .as_ref()
        .is_some_and(|spec| spec.kind() == job_spec::Kind::Attended && !spec.command.is_empty())
}

fn describe(layout: &Layout, hosts: &str) -> String {
    let (tasks, nodes, hosts) = (layout.tasks(), layout.nodes.len(), visible(hosts.as_bytes()));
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

fn streams(settings: &Settings, layout: &Layout, has_terminal: bool) -> Result<Streams, Exit> {
    let terminal = has_terminal && io::stdin().is_terminal();
    let sink = |file, only| {
        let mut sink =
            Sink::new(file, Lines::new(layout.tasks(), settings.label && !terminal, has_terminal));
        sink.only = only;
        sink
    };
    Ok(Streams {
        input: Some(Sink::own(io::stdin())?),
        input_rank: has_terminal.then_some(0),
        stdout: sink(Sink::own(io::stdout())?, settings.output_rank),
        stderr: sink(Sink::own(io::stderr())?, settings.error_rank),
        terminal,
    })
}

/// Gives the step's result, unless this command leaves before the step ends.
async fn relay(
    mut attachment: Attachment,
    signals: &mut Signals,
    quiet: bool,
) -> Result<views::job::ExitCode, Exit> {
    let left = |signal: Signal| Exit::silent(128 + signal as u8);
    attachment.refresh_terminal();
    let mut tally = Tally::default();
    loop {
        tokio::select! {
            event = attachment.next() => match event {
                Event::Drained => break,
                Event::Ended(end) => drop(tally.add(end)),
                Event::Failed(cause) => return Err(Exit::error(cause)),
                Event::Unwritable(error) => return Err(error.into()),
                Event::HungUp => return Err(left(Signal::SIGHUP)),
                Event::Lagged if !quiet => {
                    attachment.say(Exit::default().and_named("some output was skipped, since it was read too slowly"));
                }
                Event::Lagged | Event::Pmi(_) | Event::Step(_) => {}
            },
            signal = signals.next() => match signal {
                Signal::SIGWINCH | Signal::SIGCONT => attachment.refresh_terminal(),
                signal => return Err(left(signal)),
            },
        }
    }
    attachment.say(tally.failures(&attachment.layout));
    signals.unless_ended(attachment.recorded()).await;
    attachment.say(tally.mishap(&attachment.step, &attachment.layout));
    Ok(tally.result(&attachment.step))
}
