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

use super::record::not_found;
use super::words::{Keyword, find, too_few, too_many};
use super::{ScontrolSettings, ScontrolShell, cluster, job, license, reservation};
use crate::table::{MemoryUnits, TableWriter};
use crate::views::job::DisplayedJob;
use crate::views::node::{DisplayedNode, memberships};
use crate::views::partition::PartitionSizes;
use crate::views::target;
use crate::views::target::JobSelector;
use crate::{json, queries};

type ShowHandler = fn(&mut ScontrolShell, Option<&str>) -> Result<(), Exit>;

const ENTITIES: &[Keyword<Option<ShowHandler>>] = &[
    ("config", 1, Some(super::config::show)),
    ("hostnames", 5, Some(hostnames)),
    ("hostlist", 5, Some(|shell, list| fold(shell, list, false))),
    ("hostlistsorted", 9, Some(|shell, list| fold(shell, list, true))),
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
    ("bbstat", 2, None),
    ("burstbuffer", 2, None),
    ("daemons", 1, None),
    ("dwstat", 2, None),
    ("federation", 2, None),
    ("frontend", 2, None),
    ("slurmd", 2, None),
    ("steps", 2, Some(super::step::show)),
    ("topology", 1, Some(topology)),
];

pub fn show(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let (entity, name) = match words {
        [] => return Err(too_few("show")),
        [entity, rest @ ..]
            if find(&[("assoc_mgr", 2, ()), ("cache", 2, ())], entity).is_some() =>
        {
            return super::assoc_mgr::show(shell, rest);
        }
        [word] => word.split_once('=').map_or((word.as_str(), None), |(e, name)| (e, Some(name))),
        [entity, name] if !entity.contains('=') => (entity.as_str(), Some(name.as_str())),
        _ => return Err(too_many("show")),
    };
    match find(ENTITIES, entity) {
        Some((_, Some(show))) => show(shell, name),
        Some((entity, None)) => {
            Err(Exit::error(format_args!("show {entity} is not supported yet")))
        }
        None => Err(Exit::silent(1).and_bare(format!("invalid entity:{entity} for keyword:show "))),
    }
}

fn jobs(shell: &mut ScontrolShell, id: Option<&str>) -> Result<(), Exit> {
    const CALL: &str = "slurm_load_jobs";
    let invalid = |call| queries::refused_by(call, &refuse(Code::InvalidJobId));
    let read = |id| JobSelector::parse(id).filter(|it| it.step.is_none());
    let target = id.map(|id| read(id).ok_or_else(|| invalid("scontrol_print_job"))).transpose()?;
    let filter = Some(target.as_ref().map(|it| target::filter([it])).unwrap_or_default());
    let skip_hidden = id.is_none() && !shell.switches.all;
    let query = QueueQuery { filter, recently_ended: true, skip_hidden, ..QueueQuery::default() };
    let mut answer = shell.load(CALL, Subject::Queue(query))?;
    let picked = target.is_some_and(|it| it.tasks.is_some());
    match id.filter(|_| answer.jobs.is_empty() && !shell.switches.json) {
        Some(id) if picked => {
            shell.print(0, |page| not_found("Job", id, &shell.switches, page))?;
            return Err(Exit::silent(1));
        }
        Some(_) => return Err(invalid(CALL)),
        None => {}
    }
    if shell.switches.details || shell.switches.json {
        let Answer { config, nodes, .. } =
            shell.load(CALL, Subject::Cluster(ClusterQuery::default()))?;
        answer = Answer { config, nodes, ..answer };
    }
    shell.print(answer.now_ms, |page| render_jobs(&answer, picked, &shell.switches, page))
}

/// `picked` is whether tasks were asked for by their indexes.
pub fn render_jobs(
    answer: &Answer,
    picked: bool,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<()> {
    let mut jobs = DisplayedJob::all(answer, MemoryUnits::Fitting)
        .map(|job| if picked { job.with_task_listed() } else { job });
    if switches.json {
        let records = json::queue::JobRecords::new(answer);
        return json::write(page, answer, json::JOBS, jobs.map(|job| records.job(&job)));
    }
    if answer.jobs.is_empty() && !switches.quiet {
        return page.line("No jobs in the system");
    }
    let nodes = switches.details.then(|| DisplayedNode::all(answer));
    jobs.try_for_each(|job| job::record(&job, nodes.as_deref()).write(page, switches.one_line))
}

fn nodes(shell: &mut ScontrolShell, list: Option<&str>) -> Result<(), Exit> {
    let names = list.map(hostlist::expand).transpose().map_err(Exit::error)?;
    show_cluster(shell, "slurm_load_node", |answer, switches, page| {
        render_nodes(answer, names.as_deref(), switches, page)
    })
}

/// Prints the nodes. Returns whether all named nodes were found.
pub fn render_nodes(
    answer: &Answer,
    names: Option<&[String]>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<bool> {
    let mut all = DisplayedNode::all(answer);
    all.retain(|node| switches.future || !node.is_future());
    let by_name: BTreeMap<_, _> = all.iter().map(|node| (&node.config.name, node)).collect();
    let memberships = memberships(answer);
    let names: Vec<_> = match names {
        Some(names) => names.iter().collect(),
        None => all.iter().map(|node| &node.config.name).collect(),
    };
    let found_all = names.iter().all(|name| by_name.contains_key(name));
    if switches.json {
        let shown = names.iter().filter_map(|name| Some(**by_name.get(name)?));
        return json::write(page, answer, json::NODES, json::cluster::nodes(answer, shown))
            .and(Ok(true));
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

fn partitions(shell: &mut ScontrolShell, name: Option<&str>) -> Result<(), Exit> {
    show_cluster(shell, "slurm_load_partitions", |answer, switches, page| {
        render_partitions(answer, name, switches, page)
    })
}

/// Prints the partitions. Returns false if a name was given and not found.
pub fn render_partitions(
    answer: &Answer,
    name: Option<&str>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<bool> {
    let sizes = PartitionSizes::new(answer);
    let all = answer.config.iter().flat_map(|config| &config.partitions);
    let shown: Vec<_> =
        all.filter(|p| name.map_or(switches.all || !p.hidden, |name| name == p.name)).collect();
    if switches.json {
        let records = shown.into_iter().map(|it| json::cluster::partition(it, &sizes));
        return json::write(page, answer, json::PARTITIONS, records).and(Ok(true));
    }
    if let (Some(name), []) = (name, shown.as_slice()) {
        return not_found("Partition", name, switches, page).and(Ok(false));
    }
    for partition in shown {
        cluster::partition(partition, &sizes).write(page, switches.one_line)?;
    }
    Ok(true)
}

fn show_cluster(
    shell: &mut ScontrolShell,
    call: &str,
    render: impl FnOnce(&Answer, &ScontrolSettings, &mut TableWriter) -> io::Result<bool>,
) -> Result<(), Exit> {
    let answer = shell.load(call, Subject::Cluster(ClusterQuery::default()))?;
    let answer = crate::views::partition::with_inherited_settings(answer);
    let found = shell.print(answer.now_ms, |page| render(&answer, &shell.switches, page))?;
    if found { Ok(()) } else { Err(Exit::silent(1)) }
}

fn reservations(shell: &mut ScontrolShell, name: Option<&str>) -> Result<(), Exit> {
    show_cluster(shell, "slurm_load_reservations", |answer, switches, page| {
        reservation::reservations(answer, name, switches, page)
    })
}

fn topology(shell: &mut ScontrolShell, name: Option<&str>) -> Result<(), Exit> {
    let answer = shell.load("slurm_load_topo", Subject::Cluster(ClusterQuery::default()))?;
    let lines = super::topology::lines(&answer.config.unwrap_or_default(), name);
    console::print(String::from_iter(
        lines.map_err(Exit::error)?.into_iter().map(|line| line + "\n"),
    ))
}

fn licenses(shell: &mut ScontrolShell, name: Option<&str>) -> Result<(), Exit> {
    show_cluster(shell, "slurm_load_licenses", |answer, switches, page| {
        license::licenses(answer, name, switches, page).and(Ok(true))
    })
}

fn hostnames(shell: &mut ScontrolShell, list: Option<&str>) -> Result<(), Exit> {
    let inherited = || {
        ["SLURM_JOB_NODELIST", "SLURM_NODELIST"].iter().find_map(|name| std::env::var(name).ok())
    };
    let list = list.map(String::from).or_else(inherited);
    lines(shell, expand(&list.ok_or_else(|| Exit::error("host list is empty"))?)?)
}

/// Folds host names. An argument that starts with `/` is a file that holds the names.
fn fold(shell: &ScontrolShell, list: Option<&str>, sorted: bool) -> Result<(), Exit> {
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
    lines(shell, [hostlist::fold(names)])
}

/// Reads one byte past the limit, so that a list which is too long is refused and not cut.
fn read_list(path: &str) -> io::Result<String> {
    io::read_to_string(File::open(path)?.take(HOSTLIST_BYTES as u64 + 1))
}

fn expand(list: &str) -> Result<Vec<String>, Exit> {
    hostlist::expand(list).map_err(Exit::error)
}

fn lines(shell: &ScontrolShell, lines: impl IntoIterator<Item = String>) -> Result<(), Exit> {
    if shell.switches.json {
        return shell.print(0, |page| {
            json::write(
                page,
                &Answer::default(),
                json::plain("hosts"),
                lines.into_iter().map(Into::into),
            )
        });
    }
    let shown = lines.into_iter().map(|line| format!("{}\n", visible(line.as_bytes())));
    console::print(shown.collect::<String>())
}
