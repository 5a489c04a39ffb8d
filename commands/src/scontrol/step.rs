//! `scontrol show step`.

use muster_client::console::Exit;
use muster_proto::v1::QueueQuery;
use muster_proto::v1::query::Subject;
use muster_slurm::refusal::{Code, refuse};

use super::Session;
use super::record::{Record, pairs};
use crate::json;
use crate::table::{NULL, Units, Value};
use crate::views::job::Job;
use crate::views::step::Step;
use crate::views::target::{self, Target};
use crate::views::{self, states};

const CALL: &str = "slurm_get_job_steps";

pub fn show(session: &mut Session, id: Option<&str>) -> Result<(), Exit> {
    let invalid = || views::refused_by(CALL, &refuse(Code::InvalidJobId));
    let target = id.map(|id| Target::parse(id).ok_or_else(invalid)).transpose()?;
    let query = QueueQuery {
        filter: Some(target.as_ref().map(|it| target::filter([it])).unwrap_or_default()),
        recently_ended: id.is_some(),
        skip_hidden: id.is_none() && !session.switches.all,
        steps: true,
        ..QueueQuery::default()
    };
    let answer = session.load(CALL, Subject::Queue(query))?;
    if answer.jobs.is_empty() && id.is_some() {
        return Err(invalid());
    }
    let all = Job::all(&answer, Units::Fitting).flat_map(Step::running);
    let steps: Vec<_> =
        all.filter(|step| target.as_ref().is_none_or(|it| it.covers(step))).collect();
    session.print(answer.now_ms, |page| match id {
        _ if session.switches.json => {
            json::write(page, "steps", steps.iter().map(json::queue::step))
        }
        _ if session.switches.quiet && steps.is_empty() => Ok(()),
        None if steps.is_empty() => page.line("No job steps in the system"),
        Some(id) if steps.is_empty() => page.line(format!("Job step {id} not found")),
        _ => steps.iter().try_for_each(|step| record(step).write(page, session.switches.one_line)),
    })?;
    if steps.is_empty() && id.is_some() { Err(Exit::silent(1)) } else { Ok(()) }
}

fn record<'a>(step: &Step<'a>) -> Record<'a> {
    let (mut record, tres) = (Record::default(), step.tres());
    pairs!(record,
        "StepId" => step.full_id(), "UserId" => step.job.owner.uid,
        "StartTime" => Value::time_or(step.start_ms(), "Unknown"),
        "TimeLimit" => step.limit_s().map_or("UNLIMITED".into(), Value::Padded));
    pairs!(record,
        "State" => states::of(step.shown_state()).long, "Partition" => step.job.partition(),
        "NodeList" => step.nodes());
    pairs!(record,
        "Nodes" => tres.nodes, "CPUs" => tres.cpus, "Tasks" => step.tasks(), "Name" => step.name(),
        "Network" => NULL);
    pairs!(record, "TRES" => tres.list(step.job.units));
    pairs!(record, "ResvPorts" => NULL);
    pairs!(record, "CPUFreqReq" => "Default", "Dist" => step.layout());
    pairs!(record, "SrunHost:Pid" => "(null):0");
    record
}
