//! `scontrol listpids` and `pidinfo`: which processes of this node belong to which job.

use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, JobFilter, LiveUsage, QueueQuery};
use muster_slurm::config::node_hostname;
use muster_slurm::syntax::number;

use super::ScontrolShell;
use super::job_control::invalid_id;
use super::words::{only, too_many};
use crate::queries;
use crate::table::{CellValue, MemoryUnits};
use crate::views::job::{DisplayedJob, seconds_between};
use crate::views::step::DisplayedStep;
use crate::views::target::JobSelector;

/// The node that this command runs on.
fn own_node(shell: &mut ScontrolShell) -> Result<String, Exit> {
    if let Ok(node) = std::env::var("SLURMD_NODENAME") {
        return Ok(node);
    }
    let host = nix::unistd::gethostname().unwrap_or_default();
    let host = host.to_string_lossy();
    let names = [&*host, host.split('.').next().unwrap_or_default()];
    let config = shell.load("slurm_load_node", Subject::Cluster(ClusterQuery::default()))?.config;
    let mut nodes = config.unwrap_or_default().nodes.into_iter();
    let own = nodes.find(|node| names.contains(&node_hostname(node)));
    own.map(|node| node.name).ok_or_else(|| Exit::error(format_args!("{host} is not a node")))
}

fn jobs_on(shell: &mut ScontrolShell, node: &str) -> Result<Answer, Exit> {
    let filter = Some(JobFilter { nodes: node.into(), ..JobFilter::default() });
    shell.load(
        "slurm_load_jobs",
        Subject::Queue(QueueQuery { filter, steps: true, ..QueueQuery::default() }),
    )
}

/// The steps that have processes on `node`. A node shows a step only to its owner and to root.
fn measured<'a>(
    answer: &'a Answer,
    node: &str,
) -> Result<Vec<(DisplayedStep<'a>, LiveUsage)>, Exit> {
    let uid = crate::host::users::current_uid();
    let jobs = DisplayedJob::all(answer, MemoryUnits::Fitting)
        .filter(|job| [0, job.owner.uid].contains(&uid));
    muster_client::block_on(async {
        let stub = ClusterConnection::find()?.reconnecting_stub();
        let mut found = Vec::new();
        for step in jobs.flat_map(DisplayedStep::running).filter(|step| ranks(step, node).is_some())
        {
            let usage = queries::measure(stub.clone(), node, step).await;
            let usage =
                usage.map_err(|cause| Exit::error(format_args!("cannot ask {node}: {cause}")))?;
            found.extend(usage.map(|usage| (step, usage)));
        }
        Ok(found)
    })
}

fn ranks<'a>(step: &DisplayedStep<'a>, node: &str) -> Option<&'a [u32]> {
    let Some(view) = step.view else { return (step.job.batch_host()? == node).then_some(&[0]) };
    let is_here =
        |part: &&muster_proto::v1::StepShare| part.share.as_ref().is_some_and(|it| it.node == node);
    view.shares.iter().find(is_here).map(|part| &part.ranks[..])
}

pub fn list(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let node = match words {
        [] | [_] => own_node(shell)?,
        [_, node] => node.clone(),
        _ => return Err(too_many("listpids")),
    };
    let word = words.first().filter(|word| *word != "*");
    let target =
        word.map(|word| JobSelector::parse(word).ok_or_else(|| invalid_id(word))).transpose()?;
    let answer = jobs_on(shell, &node)?;
    let mut steps = measured(&answer, &node)?;
    steps.retain(|(step, _)| target.as_ref().is_none_or(|target| target.covers(step)));
    if steps.is_empty() {
        return Err(Exit::silent(1).and_bare(match word {
            Some(job) => format!("JobId={job} does not exist on this node."),
            None => "No job steps exist on this node.".into(),
        }));
    }
    shell.print(answer.now_ms, |page| {
        page.line("PID      JOBID    STEPID   LOCALID GLOBALID")?;
        for (step, LiveUsage { mut pids, task_pids, .. }) in steps {
            let (job, id) = (step.job.view.id, step.id().to_string());
            let task_of = |pid: &i32| task_pids.iter().position(|it| it == pid);
            pids.sort_by_key(|pid| task_of(pid).unwrap_or(usize::MAX));
            for pid in pids {
                let task =
                    task_of(&pid).and_then(|task| Some((task, ranks(&step, &node)?.get(task)?)));
                let [local, global] =
                    task.map_or(["-".into(), "-".into()], |(a, b)| [a.to_string(), b.to_string()]);
                page.line(format!("{pid:<8} {job:<8} {id:8} {local:7} {global:8}"))?;
            }
        }
        Ok(())
    })
}

pub fn info(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let word = only("pidinfo", words)?;
    let node = own_node(shell)?;
    let answer = jobs_on(shell, &node)?;
    let steps = measured(&answer, &node)?;
    let found =
        number(word).and_then(|pid| steps.iter().find(|(_, usage)| usage.pids.contains(&pid)));
    let job =
        found.ok_or_else(|| queries::failed("slurm_pid2jobid", "Invalid job id specified"))?.0.job;
    shell.print(answer.now_ms, |page| {
        let Some(end) = job.expected_end_ms() else {
            return page.line(format!("Slurm JobId={} has no time limit", job.view.id));
        };
        page.literal(&format!("Slurm JobId={} ends at ", job.view.id))?;
        page.line(CellValue::time(end))?;
        page.line(format!("Job remaining time is {} seconds", seconds_between(answer.now_ms, end)))
    })
}
