//! `scontrol show step`.

use muster_client::console::Exit;
use muster_proto::v1::QueueQuery;
use muster_proto::v1::query::Subject;
use muster_slurm::refusal::{Code, refuse};

use super::ScontrolShell;
use super::record::{ScontrolRecord, pairs};
use crate::table::{CellValue, MemoryUnits, NULL};
use crate::views::job::DisplayedJob;
use crate::views::step::DisplayedStep;
use crate::views::target::JobSelector;
use crate::views::{states, target};
use crate::{json, queries};

const CALL: &str = "slurm_get_job_steps";

pub fn show(shell: &mut ScontrolShell, id: Option<&str>) -> Result<(), Exit> {
    let invalid = || queries::refused_by(CALL, &refuse(Code::InvalidJobId));
    let target = id.map(|id| JobSelector::parse(id).ok_or_else(invalid)).transpose()?;
    let query = QueueQuery {
        filter: Some(target.as_ref().map(|it| target::filter([it])).unwrap_or_default()),
        recently_ended: id.is_some(),
        skip_hidden: id.is_none() && !shell.switches.all,
        steps: true,
        ..QueueQuery::default()
    };
    let answer = shell.load(CALL, Subject::Queue(query))?;
    if answer.jobs.is_empty() && id.is_some() {
        return Err(invalid());
    }
    let all = DisplayedJob::all(&answer, MemoryUnits::Fitting).flat_map(DisplayedStep::running);
    let steps: Vec<_> =
        all.filter(|step| target.as_ref().is_none_or(|it| it.covers(step))).collect();
    shell.print(answer.now_ms, |page| match id {
        _ if shell.switches.json => {
            json::write(page, &answer, json::STEPS, steps.iter().map(json::queue::step))
        }
        _ if shell.switches.quiet && steps.is_empty() => Ok(()),
        None if steps.is_empty() => page.line("No job steps in the system"),
        Some(id) if steps.is_empty() => page.line(format!("Job step {id} not found")),
        _ => steps.iter().try_for_each(|step| record(step).write(page, shell.switches.one_line)),
    })?;
    if steps.is_empty() && id.is_some() && !shell.switches.json {
        Err(Exit::silent(1))
    } else {
        Ok(())
    }
}

fn record<'a>(step: &DisplayedStep<'a>) -> ScontrolRecord<'a> {
    let mut record = ScontrolRecord::default();
    let tres = step.tres();
    pairs!(record,
        "StepId" => step.full_id(), "UserId" => step.job.owner.uid,
        "StartTime" => CellValue::time_or(step.start_ms(), "Unknown"),
        "TimeLimit" => step.limit_s().map_or("UNLIMITED".into(), CellValue::Padded));
    pairs!(record,
        "State" => states::of(step.shown_state()).long, "Partition" => step.job.partition(),
        "NodeList" => step.nodes());
    pairs!(record,
        "Nodes" => tres.nodes, "CPUs" => tres.cpus, "Tasks" => step.tasks(), "Name" => step.name(),
        "Network" => NULL);
    pairs!(record, "TRES" => tres.list(step.job.units));
    pairs!(record, "ResvPorts" => step.ports());
    pairs!(record, "CPUFreqReq" => "Default", "Dist" => step.layout());
    pairs!(record, "SrunHost:Pid" => "(null):0");
    record
}
