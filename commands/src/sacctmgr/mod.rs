//! `sacctmgr`: accounts, users, their associations and QOS.
//!
//! A request that changes them reads the current associations, changes a copy, and sends the
//! difference.

mod add;
pub(crate) mod api;
mod change;
mod delete;
pub mod draft;
mod dump;
mod fields;
mod job;
mod limits;
pub mod load;
mod modify;
mod past;
mod qos_table;
mod select;
mod service;
mod show;
#[cfg(test)]
mod tests;
mod transactions;
mod words;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, IsTerminal, Read};
use std::process::ExitCode;
use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, DirectoryQuery, EventsQuery, Refusal, reply};
use muster_slurm::associations::Associations;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;

use self::draft::{AssociationsDraft, DraftOutcome};
use self::select::EntityFilter;
use self::words::{
    AssignmentSign, RequestWord, SacctmgrEntity, clauses, complaint, matches_keyword,
};
use crate::accounting::columns::ColumnOptions;
use crate::options::{CommandSyntax, OperandOrder, Opt, parts, set, version_line};
use crate::views::node::site_tres_names;
use crate::{json, queries, rehearsal};

const NAME: &str = "sacctmgr";
const FILE_BYTES: u64 = 64 << 20;
const LINE_BYTES: u64 = 1 << 20;
/// How many times a request is tried when other clients change the associations first.
const TRIES: u64 = 100;
/// The entities that Slurm has and Muster lacks.
const OTHER_ENTITIES: &str = "F[ederations] I[nstances] Res[ources] S[tats]";
const OTHER_VERBS: &str = "ar[chive] cl[ear] rec[onfigure] ro[llup] shu[tdown]";

type Report = fn(&mut SacctmgrShell, &[RequestWord]) -> Result<(), Exit>;

/// What `show` lists apart from accounts, users and their settings.
const REPORTS: &[(&str, Report)] = &[
    ("Con[figuration]", service::config),
    ("E[vents]", past::events),
    ("Reser[vations]", past::reservations),
    ("Ru[nAwayJobs] O[rphanJobs] L[ostJobs]", service::runaway_jobs),
    ("Tra[nsactions] Txn", transactions::show),
];

/// The options and the connection of one run of `sacctmgr`, which may handle many requests.
#[derive(Default)]
pub(crate) struct SacctmgrShell {
    column_options: ColumnOptions,
    immediate: bool,
    read_only: bool,
    dry_run: bool,
    quiet: bool,
    json: bool,
    with_associations: bool,
    client: Option<BlockingClient>,
    /// Set if the results are for the REST API, and not to be printed.
    kept: Option<api::Outcome>,
}

parts!(SacctmgrShell { column_options: ColumnOptions });

pub(crate) fn command() -> CommandSyntax<SacctmgrShell> {
    type O = Opt<SacctmgrShell>;
    let mut options = vec![
        O::flag("immediate")
            .short('i')
            .does("Commit without asking", |s, _| set(&mut s.immediate, true)),
        O::flag("quiet")
            .short('Q')
            .does("Do not list what was changed", |s, _| set(&mut s.quiet, true)),
        O::flag("readonly")
            .short('r')
            .does("Refuse every change", |s, _| set(&mut s.read_only, true)),
        O::flag("dry-run").does(rehearsal::HELP, |s, _| set(&mut s.dry_run, true)),
        O::flag("associations")
            .short('s')
            .does("As withassoc", |s, _| set(&mut s.with_associations, true)),
        json::option(|s: &mut SacctmgrShell, schema| json::choose(&mut s.json, schema)),
        json::yaml(),
        O::flag("verbose").short('v').ignored(),
        O::help().short('h'),
        O::usage(),
        O::version(),
    ];
    options.extend(ColumnOptions::options().into_iter().filter(|option| option.short != Some('o')));
    CommandSyntax {
        name: NAME,
        operands: "[add|modify|delete|show ENTITY [where KEY=VALUE...] [set KEY=VALUE...] | dump CLUSTER [file=FILE] | load FILE [clean]]",
        summary: "Manage an account, association, cluster, coordinator, qos or user. Modify an ended job. Show config, event, problems, reservation, runawayjobs, transactions, tres or wckey.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut shell = SacctmgrShell::default();
    let operands = command().parse(&mut shell, args)?;
    let words = operands
        .iter()
        .map(|word| word.to_str().ok_or_else(|| Exit::error("an argument is not UTF-8")));
    match &words.collect::<Result<Vec<_>, _>>()?[..] {
        [] => shell.run_interactively(),
        [verb, words @ ..] => shell.request(verb, words),
    }
}

/// Reads a line of standard input. Gives `None` at the end of the input.
fn read_line() -> Result<Option<String>, Exit> {
    let mut line = String::new();
    match io::stdin().lock().take(LINE_BYTES).read_line(&mut line) {
        Ok(0) => Ok(None),
        Ok(length) if length as u64 == LINE_BYTES => Err(Exit::error("a line is over 1 MiB")),
        Ok(_) => Ok(Some(line)),
        Err(error) => Err(Exit::error(format_args!("cannot read the input: {error}"))),
    }
}

/// Asks a question. The end of the input counts as no.
fn confirm(question: &str) -> Result<bool, Exit> {
    console::print(format!("{question}\n(N/y): "))?;
    let answer = read_line()?.unwrap_or_default();
    if !io::stdin().is_terminal() {
        console::print("\n")?;
    }
    Ok(matches_keyword(answer.trim(), "y[es]"))
}

impl SacctmgrShell {
    /// Takes a request from each line of the input, and fails at the end if any request failed.
    fn run_interactively(&mut self) -> Result<(), Exit> {
        let mut status = 0;
        loop {
            if io::stdin().is_terminal() {
                console::print("sacctmgr: ")?;
            }
            let Some(line) = read_line()? else { break };
            let result = match words::split(&line, char::is_whitespace).as_deref() {
                Ok([verb, ..]) if matches_keyword(verb, "exit quit") => break,
                Ok(words) => self.request_of_line(words),
                Err(fault) => Err(Exit::error(fault)),
            };
            if let Err(exit) = result {
                console::complain(NAME, &exit);
                status = status.max(exit.status);
            }
        }
        if status == 0 { Ok(()) } else { Err(Exit::silent(status)) }
    }

    /// A line of the input has no options but `--dry-run`, which holds for that line. If it were taken
    /// for a name, the request would be carried out.
    fn request_of_line(&mut self, words: &[&str]) -> Result<(), Exit> {
        let (options, words): (Vec<&str>, Vec<&str>) =
            words.iter().partition(|word| matches_keyword(word, "--d[ry-run]"));
        let [verb, words @ ..] = &words[..] else {
            let alone = Exit::error("--dry-run needs a request on its line");
            return if options.is_empty() { Ok(()) } else { Err(alone) };
        };
        let for_all_lines = self.dry_run;
        self.dry_run |= !options.is_empty();
        let result = self.request(verb, words);
        self.dry_run = for_all_lines;
        result
    }

    fn request(&mut self, verb: &str, words: &[&str]) -> Result<(), Exit> {
        use SacctmgrEntity::*;
        const CHANGEABLE: &[SacctmgrEntity] = &[Account, Cluster, Coordinator, Qos, User];
        let (conditions, settings) = clauses(words.get(1..).unwrap_or_default());
        let all = [&conditions[..], &settings[..]].concat();
        let names = |entities| words.first().is_some_and(|word| matches_keyword(word, entities));
        match verb {
            _ if matches_keyword(verb, "sh[ow] li[st]") => {
                if let Some((_, report)) = REPORTS.iter().find(|(entities, _)| names(entities)) {
                    return report(self, &all);
                }
                let entity = entity(
                    "list",
                    words,
                    &[CHANGEABLE, &[Association, Problem, Tres, Wckey]].concat(),
                )?;
                let switch = self.with_associations.then(|| RequestWord::new("withassoc"));
                show::run(self, entity, all.into_iter().chain(switch).collect())
            }
            _ if matches_keyword(verb, "ad[d] cr[eate]") => {
                let entity = entity("add", words, CHANGEABLE)?;
                self.commit(|draft| add::plan(draft, entity, &all))
            }
            _ if matches_keyword(verb, "m[odify] up[date]") && names("J[obs]") => {
                job::modify(self, &conditions, &settings)
            }
            _ if matches_keyword(verb, "pi[ng]") => service::ping(self),
            _ if matches_keyword(verb, "m[odify] up[date]") => {
                let entity = entity("modify", words, &[Account, Cluster, Qos, User])?;
                let filter = EntityFilter::parse(&conditions, entity)?;
                self.commit(|draft| {
                    let changes = change::all(&settings, entity, draft.before)?;
                    modify::plan(draft, entity, &filter, &changes)
                })
            }
            _ if matches_keyword(verb, "del[ete] rem[ove]") => {
                let entity = entity("delete", words, CHANGEABLE)?;
                self.commit(|draft| delete::plan(draft, entity, &all))
            }
            _ if matches_keyword(verb, "du[mp]") => self.dump(words),
            _ if matches_keyword(verb, "lo[ad]") => self.load_file(words),
            _ if matches_keyword(verb, "h[elp]") => console::print(command().help()),
            _ if matches_keyword(verb, "vers[ion]") => console::print(version_line()),
            _ if matches_keyword(verb, OTHER_VERBS) => {
                Err(Exit::error(format_args!("{verb} is not supported: there is no database")))
            }
            _ => Err(Exit::silent(1).and_bare(format_args!("invalid keyword: {verb}"))),
        }
    }

    fn dump(&mut self, words: &[&str]) -> Result<(), Exit> {
        let mut name = None;
        let mut path = None;
        for word in words.iter().copied().map(RequestWord::new) {
            match word {
                _ if word.has("F[ile]") => path = Some(word.value.to_owned()),
                _ if name.is_none()
                    && (word.sign == AssignmentSign::Bare || word.has("C[luster]")) =>
                {
                    name = Some(word.value)
                }
                _ => return Err(complaint(format_args!("Unknown option: {word}"))),
            }
        }
        let name = name.ok_or_else(|| complaint("We need a cluster to dump."))?;
        // Only users who may read the whole log may dump. This query tests that right without
        // fetching any event.
        let whole = EventsQuery { whole: true, until_ms: Some(0), ..EventsQuery::default() };
        let refused = self.client()?.read(Subject::Events(whole))?.refused;
        if refused.is_some_and(|refusal| refusal.code() == Code::AccessDenied) {
            return Err(complaint(
                "Your user does not have sufficient privileges to dump clusters.",
            ));
        }
        let (cluster, directory) = self.directory()?;
        if !name.eq_ignore_ascii_case(&cluster) {
            return Err(complaint(format_args!("Cluster {name} doesn't exist.")));
        }
        let path = path.unwrap_or_else(|| format!("./{cluster}.cfg"));
        fs::write(&path, dump::text(&directory, &cluster))
            .map_err(|error| complaint(format_args!("Unable to write \"{path}\": {error}")))
    }

    fn load_file(&mut self, words: &[&str]) -> Result<(), Exit> {
        let mut path = None;
        let mut cluster = None;
        let mut clean = false;
        for word in words.iter().copied().map(RequestWord::new) {
            match word {
                _ if word.is("clean") => clean = true,
                _ if word.has("C[luster]") => cluster = Some(word.value),
                _ if path.is_none()
                    && (word.sign == AssignmentSign::Bare || word.has("F[ile]")) =>
                {
                    path = Some(word.value)
                }
                _ => return Err(complaint(format_args!("Unknown option: {word}"))),
            }
        }
        let path = path.ok_or_else(|| complaint("No filename given, specify one with file=''"))?;
        let unreadable = |why: &dyn std::fmt::Display| {
            complaint(format_args!("Unable to read \"{path}\": {why}"))
        };
        let mut text = String::new();
        let read =
            File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_string(&mut text));
        if read.map_err(|error| unreadable(&error))? as u64 > FILE_BYTES {
            return Err(unreadable(&"it is over 64 MiB"));
        }
        let options = load::DumpLoadOptions { clean, is_renamed: cluster.is_some() };
        self.commit(|draft| {
            if let Some(other) = cluster.filter(|name| !name.eq_ignore_ascii_case(draft.cluster)) {
                return Err(add::missing("This cluster", other));
            }
            load::plan(draft, &text, &options).map_err(|(line, fault)| {
                complaint(format_args!("Problem with line({line}) of {path}: {fault}"))
            })?;
            Ok(DraftOutcome::Ready)
        })
    }

    fn tell(&mut self, report: String) -> Result<(), Exit> {
        match &mut self.kept {
            Some(kept) => set(&mut kept.report, report),
            None => console::print(report),
        }
    }

    fn check_writable(&self) -> Result<(), Exit> {
        match self.read_only {
            true => Err(Exit::silent(1).and_bare("Can't run this command in readonly mode.")),
            false => Ok(()),
        }
    }

    fn commit(
        &mut self,
        plan: impl Fn(&mut AssociationsDraft) -> Result<DraftOutcome, Exit>,
    ) -> Result<(), Exit> {
        self.check_writable()?;
        for tried in 1..=TRIES {
            let (cluster, directory) = self.directory()?;
            let mut draft = AssociationsDraft::new(&cluster, &directory);
            match plan(&mut draft)? {
                DraftOutcome::Ready => {}
                DraftOutcome::NoEffect if self.kept.is_some() => return Ok(()),
                // Slurm says so on standard output, and fails.
                DraftOutcome::NoEffect => {
                    return console::print(draft.report).and(Err(Exit::silent(1)));
                }
            }
            let edits = draft.edits();
            if tried == 1 {
                self.warn_of_absent(draft.newly_limited())?;
            }
            let asks = !self.immediate && !self.dry_run && !edits.edits.is_empty();
            if asks && !confirm(&format!("{}Would you like to commit changes?", draft.report))? {
                return console::print(" Changes Discarded\n");
            }
            let action = (!edits.edits.is_empty()).then_some(Action::EditDirectory(edits));
            match self.send(action)? {
                Ok(effects) if asks || self.quiet => return self.tell(effects),
                Ok(effects) => return self.tell(draft.report + &effects),
                Err(refusal) if refusal.code() == Code::DirectoryChanged => {
                    // A random pause keeps concurrent scripts from colliding again.
                    std::thread::sleep(Duration::from_millis(fastrand::u64(..10 * tried)));
                }
                Err(refusal) => return Err(refused(refusal.code(), &refusal.detail)),
            }
        }
        Err(refused(Code::DirectoryChanged, ""))
    }

    /// Every change goes to the cluster through here. Gives what a dry run prints, which is empty for a
    /// real change.
    fn send(
        &mut self,
        actions: impl IntoIterator<Item = Action>,
    ) -> Result<Result<String, Refusal>, Exit> {
        if self.dry_run {
            return Ok(rehearsal::ask(self.client()?, actions)?.map(|it| rehearsal::text(&it)));
        }
        for action in actions {
            match self.client()?.execute(action)? {
                reply::Result::Done(_) => {}
                reply::Result::Refused(refusal) => return Ok(Err(refusal)),
                _ => return Err(muster_client::Error::UnexpectedReply.into()),
            }
        }
        Ok(Ok(String::new()))
    }

    /// Warns of limits on resources that the cluster lacks. Such a limit is kept, since accounts
    /// may be loaded before their nodes are declared.
    fn warn_of_absent(&mut self, resources: BTreeSet<&str>) -> Result<(), Exit> {
        let known = if resources.is_empty() { Vec::new() } else { self.site_tres()? };
        for name in resources.iter().filter(|name| !known.iter().any(|it| it == *name)) {
            console::notice(NAME, format_args!("warning: the cluster has no {name} to limit"));
        }
        Ok(())
    }

    fn site_tres(&mut self) -> Result<Vec<String>, Exit> {
        Ok(site_tres_names(&self.load(Subject::Cluster(ClusterQuery::default()))?))
    }

    fn client(&mut self) -> Result<&mut BlockingClient, Exit> {
        let client = self.client.take().map_or_else(BlockingClient::connect, Ok)?;
        Ok(self.client.insert(client))
    }

    fn load(&mut self, subject: Subject) -> Result<Answer, Exit> {
        queries::load(self.client()?, "sacctmgr:", subject)
    }

    /// Loads the cluster's name and associations.
    fn directory(&mut self) -> Result<(String, Associations), Exit> {
        self.directory_with(false)
    }

    fn directory_with(&mut self, deleted: bool) -> Result<(String, Associations), Exit> {
        let answer =
            self.load(Subject::Directory(DirectoryQuery { deleted, ..DirectoryQuery::default() }))?;
        Ok((answer.cluster_name.to_ascii_lowercase(), answer.directory.unwrap_or_default().into()))
    }
}

fn refused(code: Code, detail: &str) -> Exit {
    let exit = complaint(format_args!("Error with request: {}", refusal::message(code)));
    if detail.is_empty() { exit } else { exit.and_bare(format_args!("  {detail}")) }
}

/// The entity that the first word names, if the verb takes that entity.
fn entity(verb: &str, words: &[&str], taken: &[SacctmgrEntity]) -> Result<SacctmgrEntity, Exit> {
    let word = words.first().copied().unwrap_or_default();
    if matches_keyword(word, OTHER_ENTITIES) {
        return Err(Exit::error(format_args!("{verb} {word} is not supported")));
    }
    SacctmgrEntity::named(word).filter(|entity| taken.contains(entity)).ok_or_else(|| {
        let names = Vec::from_iter(taken.iter().map(|entity| format!("\"{entity:?}\"")));
        Exit::silent(1)
            .and_bare(format_args!("No valid entity in {verb} command"))
            .and_bare(format_args!("Input line must include one of {}", names.join(", ")))
    })
}
