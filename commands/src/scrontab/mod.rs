//! `scrontab`: installs, edits, lists and removes a user's table of recurring jobs.

mod install;
mod table;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::process::{Command, ExitCode};

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{ClusterQuery, CrontabQuery};
use muster_slurm::limits::CRONTAB_BYTES;
use nix::unistd::{self, Uid, User};

use self::install::install;
use crate::host::users;
use crate::options::{CommandSyntax, OperandOrder, Opt, put};
use crate::output;
use crate::queries::refusals::granted;

const NAME: &str = "scrontab";

/// What the editor shows to a user who has no crontab.
const EXAMPLE: &str = "\
# Each entry is five fields of time, and a command. #SCRON lines give the next entry sbatch's options.
#
# minute  hour  day of month  month  day of week  command
#
##SCRON --time=10 --job-name=nightly
#30 2 * * mon-fri $HOME/nightly.sh
";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ScrontabAction {
    #[default]
    Edit,
    List,
    Remove,
}

#[derive(Default)]
pub(crate) struct ScrontabSettings {
    action: Option<ScrontabAction>,
    user: Option<String>,
}

pub(crate) fn command() -> CommandSyntax<ScrontabSettings> {
    type O = Opt<ScrontabSettings>;
    let options = vec![
        O::flag("edit").short('e').does("Edit the crontab with VISUAL or EDITOR", |s, _| {
            put(&mut s.action, Ok(Some(ScrontabAction::Edit)))
        }),
        O::flag("list")
            .short('l')
            .does("Print the crontab", |s, _| put(&mut s.action, Ok(Some(ScrontabAction::List)))),
        O::flag("remove")
            .short('r')
            .does("Remove the crontab, and cancel its waiting jobs", |s, _| {
                put(&mut s.action, Ok(Some(ScrontabAction::Remove)))
            }),
        O::value("user", "USER").short('u').does("For root: this user's crontab", |s, v| {
            put(&mut s.user, Ok(Some(v.text().into())))
        }),
        O::help(),
        O::usage(),
        O::version(),
    ];
    CommandSyntax {
        name: NAME,
        operands: "[FILE|-]",
        summary: "Install a table of recurring jobs from a file or standard input, or edit yours.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = ScrontabSettings::default();
    let given = match (&command().parse(&mut settings, args)?[..], settings.action) {
        ([], None) if !io::stdin().is_terminal() => {
            Some(read_text("standard input", Ok(io::stdin()))?)
        }
        ([], _) => None,
        ([dash], None) if dash == "-" => Some(read_text("standard input", Ok(io::stdin()))?),
        ([path], None) => Some(read_text(&path.to_string_lossy(), File::open(path))?),
        _ => return Err(Exit::error("give one file, or one of -e, -l and -r")),
    };
    let owner = become_owner(settings.user.as_deref())?;
    let mut client = BlockingClient::connect()?;
    let action = settings.action.unwrap_or_default();
    if action == ScrontabAction::Remove {
        return install::set(&mut client, None, "");
    }
    let config = granted(client.read(Subject::Cluster(ClusterQuery::default()))?)?.config;
    if !config.is_some_and(|config| config.allows_crontabs) {
        return Err(Exit::silent(1).and_named("fatal: scrontab is disabled on this cluster"));
    }
    if let Some(text) = given {
        return install(&mut client, &text, &owner.dir);
    }
    match (granted(client.read(Subject::Crontab(CrontabQuery {}))?)?.crontab, action) {
        (Some(text), ScrontabAction::List) => output::print_file(&text),
        (None, ScrontabAction::List) => {
            Err(Exit::silent(1).and_bare(format_args!("no crontab for {}", owner.name)))
        }
        (text, _) => edit(&mut client, text.as_deref().unwrap_or(EXAMPLE.as_bytes()), &owner.dir),
    }
}

/// The user whose crontab is meant. Root takes on that user's ids, so the cluster sees only the user.
fn become_owner(named: Option<&str>) -> Result<User, Exit> {
    let uid = named.map_or(Some(users::current_uid()), users::uid).map(Uid::from_raw);
    let owner = uid.and_then(|uid| User::from_uid(uid).ok()?);
    let owner = owner.ok_or_else(|| {
        Exit::error(format_args!("cannot find user {}", named.unwrap_or("of this process")))
    })?;
    if owner.uid != Uid::current() {
        let switched = unistd::setgroups(&[owner.gid])
            .and_then(|()| unistd::setgid(owner.gid))
            .and_then(|()| unistd::setuid(owner.uid));
        switched.map_err(|_| Exit::error("only root may name another user"))?;
    }
    Ok(owner)
}

fn read_text(name: &str, source: io::Result<impl Read>) -> Result<String, Exit> {
    let text = source.and_then(|source| io::read_to_string(source.take(CRONTAB_BYTES as u64 + 1)));
    let text = text.map_err(|error| Exit::error(format_args!("cannot read {name}: {error}")))?;
    if text.len() > CRONTAB_BYTES {
        return Err(Exit::error(format_args!("{name} is larger than {} MiB", CRONTAB_BYTES >> 20)));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// A crontab that cannot be installed is left in its file, so that the edit is not lost.
fn edit(client: &mut BlockingClient, before: &[u8], home: &Path) -> Result<(), Exit> {
    let failed = |error: io::Error| Exit::error(format_args!("cannot edit the crontab: {error}"));
    let mut path =
        tempfile::Builder::new().prefix("scrontab-").tempfile().map_err(failed)?.into_temp_path();
    fs::write(&path, before).map_err(failed)?;
    let mut editor = Command::new("/bin/sh");
    editor.args(["-c", r#"exec ${VISUAL:-${EDITOR:-vi}} "$1""#, NAME]).arg(&path);
    let status = editor.status().map_err(failed)?;
    if !status.success() {
        return Err(Exit::error(format_args!(
            "the editor failed ({status}), so nothing was changed"
        )));
    }
    let name = path.display().to_string();
    let text = read_text(&name, File::open(&path));
    let result = text.and_then(|text| {
        if text.as_bytes() == before { Ok(()) } else { install(client, &text, home) }
    });
    path.disable_cleanup(result.is_err());
    result.map_err(|exit| exit.and_bare(format_args!("Your edit is kept in {name}")))
}
