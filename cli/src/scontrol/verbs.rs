//! The table of `scontrol`'s commands, and the small ones among them.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use muster_core::refusal::{Code, refuse};
use muster_core::syntax::number;
use muster_proto::v1::Hold;
use muster_proto::v1::query::Subject;

use super::words::{Keyword, find, too_few, too_many};
use super::{Session, change, cluster, show};
use crate::console::{self, Exit};
use crate::options::VERSION;
use crate::views::{self, set};

type Verb = fn(&mut Session, &[String]) -> Result<(), Exit>;

pub const SUMMARY: &str = "\
Show the cluster in full, or change it. Without a command, read commands from standard input.

Commands:
  show job|node|partition [NAME]   Show one, or all
  show config                      Show the configuration
  show hostnames [LIST]            Expand a host list; by default the job's own
  show hostlist|hostlistsorted NAMES|/FILE
                                   Fold names into a host list
  ping                             Show which controllers answer
  hold|uhold|release IDS|Name=NAME...
                                   Hold pending jobs, or let them go. An owner may undo uhold
  update NodeName=LIST State=DRAIN|DOWN|RESUME|UNDRAIN [Reason=TEXT]
                                   Take nodes out of service, or bring them back
  write batch_script ID [FILE|-]   Save a job's script, by default as slurm-ID.sh
  help, version, exit";

/// `None` is for a command of Slurm's that Muster lacks.
const VERBS: &[Keyword<Option<Verb>>] = &[
    ("all", 2, Some(|session, _| set(&mut session.switches.all, true))),
    ("details", 3, Some(|session, _| set(&mut session.switches.details, true))),
    ("exit", 2, Some(|session, _| set(&mut session.ended, true))),
    ("help", 2, Some(|_, _| console::print(super::command().help()))),
    ("hide", 2, Some(|session, _| set(&mut session.switches.all, false))),
    ("hold", 4, Some(|session, words| change::hold(session, words, Hold::Admin))),
    ("holdu", 5, Some(|session, words| change::hold(session, words, Hold::User))),
    ("oneliner", 1, Some(|session, _| set(&mut session.switches.one_line, true))),
    ("ping", 3, Some(ping)),
    ("quiet", 4, Some(|session, _| set(&mut session.switches.quiet, true))),
    ("quit", 4, Some(|session, _| set(&mut session.ended, true))),
    ("release", 3, Some(|session, words| change::hold(session, words, Hold::None))),
    ("show", 3, Some(show::show)),
    ("uhold", 2, Some(|session, words| change::hold(session, words, Hold::User))),
    ("update", 1, Some(change::update)),
    ("version", 4, Some(|_, _| console::print(format!("{VERSION}\n")))),
    ("write", 5, Some(write)),
    ("abort", 5, None),
    ("cancel_reboot", 3, None),
    ("cluster", 2, None),
    ("completing", 2, None),
    ("create", 2, None),
    ("delete", 3, None),
    ("errnumstr", 2, None),
    ("fsdampeningfactor", 3, None),
    ("listpids", 1, None),
    ("notify", 1, None),
    ("pidinfo", 3, None),
    ("reboot", 3, None),
    ("reconfigure", 3, None),
    ("requeue", 3, None),
    ("requeuehold", 8, None),
    ("resume", 3, None),
    ("schedloglevel", 3, None),
    ("setdebug", 4, None),
    ("setdebugflags", 9, None),
    ("shutdown", 8, None),
    ("suspend", 2, None),
    ("takeover", 8, None),
    ("token", 3, None),
    ("top", 3, None),
    ("verbose", 4, None),
    ("wait_job", 2, None),
];

pub fn run(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    let Some((verb, rest)) = words.split_first() else { return Ok(()) };
    match find(VERBS, verb) {
        Some((_, Some(run))) => run(session, rest),
        Some((verb, None)) => Err(Exit::error(format_args!("{verb} is not supported yet"))),
        None => Err(Exit::silent(1).and_bare(format_args!("invalid keyword: {verb}"))),
    }
}

fn ping(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    if !words.is_empty() {
        return Err(too_many("ping"));
    }
    let controllers = session.client()?.controllers()?;
    session.print(0, |page| cluster::ping(&controllers, page))?;
    if cluster::has_quorum(&controllers) {
        Ok(())
    } else {
        Err(Exit::error("no quorum of controllers answers"))
    }
}

fn write(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    const CALL: &str = "job script retrieval";
    let (id, path) = match words {
        [what, ..] if find(&[("batch_script", 1, ())], what).is_none() => {
            return Err(Exit::error(format_args!("write {what} is not supported yet")));
        }
        [] | [_] => return Err(too_few("write")),
        [_, id] => (id, format!("slurm-{id}.sh")),
        [_, id, path] => (id, path.clone()),
        _ => return Err(too_many("write")),
    };
    let job = number(id).ok_or_else(|| views::refused_by(CALL, &refuse(Code::InvalidJobId)))?;
    let script = session.load(CALL, Subject::Payload(job))?.payload.unwrap_or_default().script;
    if path == "-" {
        return views::print_file(&script);
    }
    // A script may hold secrets, so a new file is its owner's alone.
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
    let written = file.and_then(|mut file| file.write_all(&script));
    written.map_err(|error| Exit::error(format_args!("cannot write {path}: {error}")))?;
    session.print(0, |page| page.line(format!("batch script for job {job} written to {path}")))
}
