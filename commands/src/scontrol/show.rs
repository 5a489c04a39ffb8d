//! `scontrol show`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};

use muster_client::console;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, QueueQuery};
use muster_slurm::limits::HOSTLIST_BYTES;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::hostlist;

use super::words::{Keyword, find, too_few, too_many};
use super::{Session, Switches, cluster, held, job};
use crate::table::{Page, Units, Value};
use crate::views::job::Job;
use crate::views::node::{Node, memberships};
use crate::views::target::{self, Target};
use crate::{json, views};

type Show = fn(&mut Session, Option<&str>) -> Result<(), Exit>;

const ENTITIES: &[Keyword<Option<Show>>] = &[
    ("config", 1, Some(config)),
    ("hostnames", 5, Some(hostnames)),
    ("hostlist", 5, Some(|session, list| fold(session, list, false))),
    ("hostlistsorted", 9, Some(|session, list| fold(session, list, true))),
    ("jobs", 1, Some(jobs)),
    ("jobid", 1, Some(jobs)),
    ("licenses", 1, Some(licenses)),
    ("nodes", 1, Some(nodes)),
    ("nodename", 5, Some(nodes)),
    ("partitions", 1, Some(partitions)),
    ("partitionname", 1, Some(partitions)),
    ("reservations", 1, Some(reservations)),
    ("reservationname", 1, Some(reservations)),
    ("aliases", 1, None),
    ("assoc_mgr", 2, None),
    ("bbstat", 2, None),
    ("burstbuffer", 2, None),
    ("daemons", 1, None),
    ("dwstat", 2, None),
    ("federation", 2, None),
    ("frontend", 2, None),
    ("slurmd", 2, None),
    ("steps", 2, Some(super::step::show)),
    ("topology", 1, None),
];

pub fn show(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    let (entity, name) = match words {
        [] => return Err(too_few("show")),
        [word] => word.split_once('=').map_or((word.as_str(), None), |(e, name)| (e, Some(name))),
        [entity, name] if !entity.contains('=') => (entity.as_str(), Some(name.as_str())),
        _ => return Err(too_many("show")),
    };
    match find(ENTITIES, entity) {
        Some((_, Some(show))) => show(session, name),
        Some((entity, None)) => {
            Err(Exit::error(format_args!("show {entity} is not supported yet")))
        }
        None => Err(Exit::silent(1).and_bare(format!("invalid entity:{entity} for keyword:show "))),
    }
}

fn jobs(session: &mut Session, id: Option<&str>) -> Result<(), Exit> {
    const CALL: &str = "slurm_load_jobs";
    let invalid = |call| views::refused_by(call, &refuse(Code::InvalidJobId));
    let read = |id| Target::parse(id).filter(|it| it.step.is_none());
    let target = id.map(|id| read(id).ok_or_else(|| invalid("scontrol_print_job"))).transpose()?;
    let filter = Some(target.as_ref().map(|it| target::filter([it])).unwrap_or_default());
    let skip_hidden = id.is_none() && !session.switches.all;
    let query = QueueQuery { filter, recently_ended: true, skip_hidden, ..QueueQuery::default() };
    let mut answer = session.load(CALL, Subject::Queue(query))?;
    let picked = target.is_some_and(|it| it.tasks.is_some());
    match id.filter(|_| answer.jobs.is_empty()) {
        Some(id) if picked && !session.switches.json => {
            session.print(0, |page| not_found("Job", id, &session.switches, page))?;
            return Err(Exit::silent(1));
        }
        Some(_) => return Err(invalid(CALL)),
        None => {}
    }
    if session.switches.details {
        let Answer { config, nodes, .. } =
            session.load(CALL, Subject::Cluster(ClusterQuery::default()))?;
        answer = Answer { config, nodes, ..answer };
    }
    session.print(answer.now_ms, |page| render_jobs(&answer, picked, &session.switches, page))
}

/// `picked` is whether tasks were asked for by their indexes.
pub fn render_jobs(
    answer: &Answer,
    picked: bool,
    switches: &Switches,
    page: &mut Page,
) -> io::Result<()> {
    let mut jobs =
        Job::all(answer, Units::Fitting).map(|job| if picked { job.picked() } else { job });
    if switches.json {
        return json::write(page, "jobs", jobs.map(|job| json::queue::job(&job)));
    }
    if answer.jobs.is_empty() && !switches.quiet {
        return page.line("No jobs in the system");
    }
    let nodes = switches.details.then(|| Node::all(answer));
    jobs.try_for_each(|job| job::record(&job, nodes.as_deref()).write(page, switches.one_line))
}

fn nodes(session: &mut Session, list: Option<&str>) -> Result<(), Exit> {
    let names = list.map(hostlist::expand).transpose().map_err(Exit::error)?;
    show_cluster(session, "slurm_load_node", |answer, switches, page| {
        render_nodes(answer, names.as_deref(), switches, page)
    })
}

/// Says whether all were found.
pub fn render_nodes(
    answer: &Answer,
    names: Option<&[String]>,
    switches: &Switches,
    page: &mut Page,
) -> io::Result<bool> {
    let mut all = Node::all(answer);
    all.retain(|node| switches.future || !node.is_future());
    let by_name: BTreeMap<_, _> = all.iter().map(|node| (&node.config.name, node)).collect();
    let memberships = memberships(answer);
    let names: Vec<_> = match names {
        Some(names) => names.iter().collect(),
        None => all.iter().map(|node| &node.config.name).collect(),
    };
    let found_all = names.iter().all(|name| by_name.contains_key(name));
    if switches.json {
        let records = names.iter().filter_map(|name| {
            let partitions = memberships.get(name.as_str()).map_or(&[][..], Vec::as_slice);
            Some(json::cluster::node(by_name.get(name)?, partitions))
        });
        return json::write(page, "nodes", records).and(Ok(found_all));
    }
    for name in &names {
        match by_name.get(name) {
            Some(node) => cluster::node(node, &memberships, switches.details, page)
                .write(page, switches.one_line)?,
            None => not_found("Node", name, switches, page)?,
        }
    }
    Ok(found_all)
}

fn partitions(session: &mut Session, name: Option<&str>) -> Result<(), Exit> {
    show_cluster(session, "slurm_load_partitions", |answer, switches, page| {
        render_partitions(answer, name, switches, page)
    })
}

/// Says whether the one that is named was found.
pub fn render_partitions(
    answer: &Answer,
    name: Option<&str>,
    switches: &Switches,
    page: &mut Page,
) -> io::Result<bool> {
    let nodes = Node::all(answer);
    let all = answer.config.iter().flat_map(|config| &config.partitions);
    let shown: Vec<_> =
        all.filter(|p| name.map_or(switches.all || !p.hidden, |name| name == p.name)).collect();
    if switches.json {
        let found = name.is_none() || !shown.is_empty();
        return json::write(page, "partitions", shown.into_iter().map(json::cluster::partition))
            .and(Ok(found));
    }
    if let (Some(name), []) = (name, shown.as_slice()) {
        return not_found("Partition", name, switches, page).and(Ok(false));
    }
    for partition in shown {
        cluster::partition(partition, &nodes).write(page, switches.one_line)?;
    }
    Ok(true)
}

fn show_cluster(
    session: &mut Session,
    call: &str,
    render: impl FnOnce(&Answer, &Switches, &mut Page) -> io::Result<bool>,
) -> Result<(), Exit> {
    let answer = session.load(call, Subject::Cluster(ClusterQuery::default()))?;
    let answer = crate::views::with_inherited_settings(answer);
    let found = session.print(answer.now_ms, |page| render(&answer, &session.switches, page))?;
    if found { Ok(()) } else { Err(Exit::silent(1)) }
}

pub fn not_found(kind: &str, name: &str, switches: &Switches, page: &mut Page) -> io::Result<()> {
    if switches.quiet { Ok(()) } else { page.line(format!("{kind} {name} not found")) }
}

fn config(session: &mut Session, _: Option<&str>) -> Result<(), Exit> {
    let answer = session.load("slurm_load_ctl_conf", Subject::Cluster(ClusterQuery::default()))?;
    let controllers = session.client()?.controllers()?;
    session.print(answer.now_ms, |page| {
        let settings = answer.config.iter().flat_map(muster_slurm::config::describe);
        if session.switches.json {
            return json::write(page, "settings", settings.map(json::cluster::setting));
        }
        page.literal("Configuration data as of ")?;
        page.line(Value::time(answer.now_ms))?;
        for (key, value) in settings {
            page.line(format!("{key:23} = {value}"))?;
        }
        page.literal("\nCgroup Support Configuration:\n")?;
        for (key, value) in answer.config.iter().flat_map(muster_slurm::config::describe_cgroups) {
            page.line(format!("{key:23} = {value}"))?;
        }
        page.literal("\n")?;
        cluster::ping(&controllers, page)
    })
}

fn reservations(session: &mut Session, name: Option<&str>) -> Result<(), Exit> {
    show_cluster(session, "slurm_load_reservations", |answer, switches, page| {
        held::reservations(answer, name, switches, page)
    })
}

fn licenses(session: &mut Session, name: Option<&str>) -> Result<(), Exit> {
    show_cluster(session, "slurm_load_licenses", |answer, switches, page| {
        held::licenses(answer, name, switches, page)
    })
}

fn hostnames(session: &mut Session, list: Option<&str>) -> Result<(), Exit> {
    let inherited = || {
        ["SLURM_JOB_NODELIST", "SLURM_NODELIST"].iter().find_map(|name| std::env::var(name).ok())
    };
    let list = list.map(String::from).or_else(inherited);
    lines(session, expand(&list.ok_or_else(|| Exit::error("host list is empty"))?)?)
}

/// The list is the text itself or, after a `/`, a file that holds it.
fn fold(session: &Session, list: Option<&str>, sorted: bool) -> Result<(), Exit> {
    let mut names = match list.ok_or_else(|| too_few("show"))? {
        path if path.starts_with('/') => {
            let text = read_list(path)
                .map_err(|error| Exit::error(format!("cannot read {path}: {error}")))?;
            expand(text.trim_start_matches('\u{feff}'))?
        }
        list => expand(list)?,
    };
    if sorted {
        hostlist::sort(&mut names);
    }
    lines(session, [hostlist::fold(names)])
}

/// Reads one byte past the limit, so that a list which is too long is refused and not cut.
fn read_list(path: &str) -> io::Result<String> {
    io::read_to_string(File::open(path)?.take(HOSTLIST_BYTES as u64 + 1))
}

fn expand(list: &str) -> Result<Vec<String>, Exit> {
    hostlist::expand(list).map_err(Exit::error)
}

fn lines(session: &Session, lines: impl IntoIterator<Item = String>) -> Result<(), Exit> {
    if session.switches.json {
        return session
            .print(0, |page| json::write(page, "hosts", lines.into_iter().map(Into::into)));
    }
    let shown = lines.into_iter().map(|line| format!("{}\n", visible(line.as_bytes())));
    console::print(shown.collect::<String>())
}
