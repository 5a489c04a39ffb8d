//! The table of `scontrol`'s commands, with `ping`, `reconfigure` and `write`.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Instant;

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::Hold;
use muster_proto::v1::payload::Part;
use muster_proto::v1::query::Subject;
use muster_slurm::refusal::{Code, refuse};

use super::words::{Keyword, find, too_few, too_many};
use super::{
    ScontrolShell, cluster, config, job_actions, job_control, power, processes, show, update,
};
use crate::options::{set, version_line};
use crate::views::target::JobSelector;
use crate::{json, output, queries, reconfigure};

type VerbHandler = fn(&mut ScontrolShell, &[String]) -> Result<(), Exit>;

pub const SUMMARY: &str = "\
Show the cluster in full, or change it. Without a command, read commands from standard input.

Commands:
  show job|step|node|partition|reservation|licenses [NAME]
                                   Show one, or all
  show config                      Show the configuration
  show hostnames [LIST]            Expand a host list; by default the job's own
  show hostlist|hostlistsorted NAMES|/FILE
                                   Fold names into a host list
  show assoc_mgr [Users=LIST] [Accounts=LIST] [QOS=LIST] [Flags=users,assoc,qos]
                                   Show limits, and what counts against them
  completing                       Show the jobs that are being stopped
  listpids [ID[.STEP]], pidinfo PID
                                   On a node: show a job's processes, or a process's job
  notify ID TEXT                   Write a line into a running job's output
  top IDS                          Put pending jobs ahead of their owner's others
  wait_job ID                      Wait until a job has its nodes
  token [Username=NAME] [Lifespan=SECONDS]
                                   Make a token for the REST API
  write config [FILE]              Save the configuration as a slurm.conf
  ping                             Show which controllers answer
  reconfigure                      Read slurm.conf again, show what differs, and commit it
  hold|uhold|release IDS|Name=NAME...
                                   Hold jobs, or let them go. An owner may undo uhold
  requeue [Incomplete] IDS...      Send batch jobs back to the queue
  requeuehold [State=SpecialExit] [Incomplete] IDS...
                                   The same, and hold them
  suspend|resume IDS...            Stop the processes of jobs, or let them go on
  update JobId=IDS|JobName=NAME KEY=VALUE...
                                   Change jobs, as with TimeLimit=+30 or Partition=debug
  update NodeName=LIST State=DRAIN|DOWN|RESUME|UNDRAIN [Reason=TEXT] [ResumeAfter=SECONDS]
                                   Take nodes out of service, or bring them back
  update NodeName=LIST Features=LIST|ActiveFeatures=LIST|Gres=LIST|Weight=N|Comment=TEXT|Extra=TEXT...
                                   Change what nodes offer
  power up|down [asap|force] LIST [Reason=TEXT]
                                   Power nodes up, or down once they are idle
  reboot [ASAP] [NextState=RESUME|DOWN] [Reason=TEXT] LIST|ALL, cancel_reboot LIST
                                   Reboot nodes once they are idle, or take that back
  create NodeName=LIST State=CLOUD|FUTURE KEY=VALUE...
                                   Add nodes, with the keys of slurm.conf
  create|update PartitionName=NAME KEY=VALUE...
                                   Make or change a partition, with the keys of slurm.conf
  create|update ReservationName=NAME StartTime=TIME Duration=TIME Nodes=LIST Users=LIST...
                                   Set nodes aside
  delete NodeName=LIST|PartitionName=NAME|ReservationName=NAME
  write batch_script ID [FILE|-]   Save a job's script, by default as slurm-ID.sh
  help, version, exit";

/// `None` marks a command of Slurm's that Muster lacks.
const VERBS: &[Keyword<Option<VerbHandler>>] = &[
    ("all", 2, Some(|shell, _| set(&mut shell.switches.all, true))),
    ("create", 2, Some(update::create)),
    ("delete", 3, Some(update::delete)),
    ("details", 3, Some(|shell, _| set(&mut shell.switches.details, true))),
    ("exit", 2, Some(|shell, _| set(&mut shell.ended, true))),
    ("help", 2, Some(|_, _| console::print(super::command().help()))),
    ("hide", 2, Some(|shell, _| set(&mut shell.switches.all, false))),
    ("hold", 4, Some(|shell, words| job_control::hold(shell, words, Hold::Admin))),
    ("holdu", 5, Some(|shell, words| job_control::hold(shell, words, Hold::User))),
    ("oneliner", 1, Some(|shell, _| set(&mut shell.switches.one_line, true))),
    ("ping", 3, Some(ping)),
    ("quiet", 4, Some(|shell, _| set(&mut shell.switches.quiet, true))),
    ("quit", 4, Some(|shell, _| set(&mut shell.ended, true))),
    ("reconfigure", 3, Some(reconfigure)),
    ("release", 3, Some(|shell, words| job_control::hold(shell, words, Hold::None))),
    ("requeue", 3, Some(|shell, words| job_control::requeue(shell, words, Hold::None))),
    ("requeuehold", 8, Some(|shell, words| job_control::requeue(shell, words, Hold::Requeued))),
    ("resume", 3, Some(|shell, words| job_control::suspend(shell, words, true))),
    ("show", 3, Some(show::show)),
    ("suspend", 2, Some(|shell, words| job_control::suspend(shell, words, false))),
    ("uhold", 2, Some(|shell, words| job_control::hold(shell, words, Hold::User))),
    ("update", 1, Some(update::update)),
    ("version", 4, Some(|_, _| console::print(version_line()))),
    ("write", 5, Some(write)),
    ("completing", 2, Some(job_actions::completing)),
    ("listpids", 1, Some(processes::list)),
    ("notify", 1, Some(job_actions::notify)),
    ("pidinfo", 3, Some(processes::info)),
    ("token", 3, Some(job_actions::token)),
    ("top", 3, Some(job_actions::top)),
    ("wait_job", 2, Some(job_actions::wait_job)),
    ("cancel_reboot", 3, Some(power::cancel_reboot)),
    ("power", 2, Some(power::power)),
    ("reboot", 3, Some(power::reboot)),
    ("abort", 5, None),
    ("cluster", 2, None),
    ("errnumstr", 2, None),
    ("fsdampeningfactor", 3, None),
    ("schedloglevel", 3, None),
    ("setdebug", 4, None),
    ("setdebugflags", 9, None),
    ("shutdown", 8, None),
    ("takeover", 8, None),
    ("verbose", 4, None),
];

pub fn run(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let Some((verb, rest)) = words.split_first() else { return Ok(()) };
    match find(VERBS, verb) {
        Some((_, Some(run))) => run(shell, rest),
        Some((verb, None)) => Err(Exit::error(format_args!("{verb} is not supported yet"))),
        None => Err(Exit::silent(1).and_bare(format_args!("invalid keyword: {verb}"))),
    }
}

fn ping(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    if !words.is_empty() {
        return Err(too_many("ping"));
    }
    let began = Instant::now();
    let controllers = shell.client()?.controllers()?;
    let latency_us = began.elapsed().as_micros() as u64;
    // Without a quorum, nothing can say what the cluster is called.
    let named = (shell.switches.json && cluster::has_quorum(&controllers))
        .then(|| shell.load("slurm_ping", queries::name_query()));
    let named = named.and_then(Result::ok).unwrap_or_default();
    shell.print(0, |page| match shell.switches.json {
        true => json::write(
            page,
            &named,
            json::plain("pings"),
            json::cluster::pings(&controllers, latency_us),
        ),
        false => cluster::ping(&controllers, page),
    })?;
    if cluster::has_quorum(&controllers) {
        Ok(())
    } else {
        Err(Exit::error("no quorum of controllers answers"))
    }
}

fn reconfigure(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    if !words.is_empty() {
        return Err(too_many("reconfigure"));
    }
    let applied = reconfigure::apply(shell.checked_client()?, None, false);
    applied.map_err(|error| match error.downcast_ref::<reconfigure::ConfigRefused>() {
        Some(refused) if refused.denies_the_user() => {
            queries::failed("slurm_reconfigure", "Invalid user id")
        }
        _ => Exit::error(format_args!("{error:#}")),
    })
}

fn write(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    const CALL: &str = "job script retrieval";
    let (id, path) = match words {
        [what, rest @ ..] if find(&[("config", 1, ())], what).is_some() => {
            return if rest.len() > 1 {
                Err(too_many("write"))
            } else {
                config::write(shell, rest.first())
            };
        }
        [what, ..] if find(&[("batch_script", 1, ())], what).is_none() => {
            return Err(Exit::error(format_args!("write {what} is not supported yet")));
        }
        [] | [_] => return Err(too_few("write")),
        [_, id] => (id, None),
        [_, id, path] => (id, Some(path.clone())),
        _ => return Err(too_many("write")),
    };
    let invalid = || queries::refused_by(CALL, &refuse(Code::InvalidJobId));
    let target = JobSelector::parse(id).filter(|it| it.step.is_none()).ok_or_else(invalid)?;
    let job = target.job;
    let part = match target.tasks {
        Some(_) => shell.load(CALL, target.query())?.jobs.first().ok_or_else(invalid)?.id,
        None => job,
    };
    let path = path.unwrap_or_else(|| format!("slurm-{job}.sh"));
    let answer = shell.load(CALL, Subject::Payload(part))?;
    if answer.erased().any(|part| part == Part::Script) {
        return Err(queries::refused_by(CALL, &refuse(Code::Erased)));
    }
    let script = answer.payload.unwrap_or_default().script;
    if path == "-" {
        return output::print_file(&script);
    }
    // A script may hold secrets, so only its owner can read a new file.
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
    let written = file.and_then(|mut file| file.write_all(&script));
    written.map_err(|error| Exit::error(format_args!("cannot write {path}: {error}")))?;
    shell.print(0, |page| page.line(format!("batch script for job {job} written to {path}")))
}
