//! Says what to change before a failed job is run again.

use muster_commands::views::target::JobSelector;
use muster_proto::v1::memory::Per;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{GpuError, JobSpec, JobView, Memory, job_spec};
use muster_slurm::shrink::lost_host;
use muster_slurm::syntax::{duration, signal, size};
use muster_slurm::units::Mib;
use muster_slurm::xid;

use super::failure::{FailedStep, Failure};

/// The exit codes with which a shell reports a command that it could not run.
const NOT_EXECUTABLE: u32 = 126;
const NOT_FOUND: u32 = 127;

/// `step` is the first step that failed, and `max_minutes` the partition's `MaxTime`. Gives `None` if
/// nothing went wrong.
pub fn advice(
    job: &JobView,
    step: Option<FailedStep>,
    errors: &[GpuError],
    max_minutes: Option<u32>,
) -> Option<String> {
    // The job's exit code usually only passes on the failure of a step.
    let (failure, step) = match (Failure::of_job(job), step) {
        (None | Some(Failure::Exit(_) | Failure::Signal(_)), Some(it)) => (it.failure, step),
        (Some(Failure::TimeLimit), _) if is_batch(job) && lost_host(&job.losses).is_some() => {
            (Failure::LostNode, None)
        }
        (own, _) => (own?, None),
    };
    let spec = step.map_or(job, |step| step.job).spec.as_ref()?;
    let again = |options: &str| again(job, options);
    let is_broken = |error: &&GpuError| xid::is_a_fault(error.xid);
    Some(match failure {
        Failure::Stopped(Cause::Cancelled | Cause::Requeued) => return None,
        Failure::Exit(_)
        | Failure::Signal(_)
        | Failure::TimeLimit
        | Failure::Stopped(Cause::IdleGpus)
            if let Some(GpuError { node, .. }) = errors.iter().find(is_broken) =>
        {
            let excluded = spec.resources.as_ref().map_or("", |asked| &asked.excluded_nodes);
            let list = format!("{excluded},{node}");
            format!(
                "a GPU of {node} is the likely cause, so tell the site, and {}",
                again(&format!("--exclude={}", list.trim_start_matches(',')))
            )
        }
        Failure::OutOfMemory => more_memory(job, spec, step),
        Failure::TimeLimit if step.is_some() => "raise the --time of the step's srun".into(),
        Failure::TimeLimit => more_time(job, spec.time_limit_minutes(), max_minutes),
        Failure::LostNode | Failure::Stopped(Cause::NodeLost) => {
            let options = if is_batch(job) && !spec.requeue() { "--requeue" } else { "" };
            format!("nothing in the job, since the fault was the node's; {}", again(options))
        }
        Failure::Launch if has_container(job, step) => {
            "check the image, its registry's credentials and the container's mounts; the runtime's \
             own message is in the job's errors"
                .into()
        }
        Failure::Launch => {
            "correct the path, or its permissions; it must be valid on the job's nodes".into()
        }
        Failure::Stopped(cause) => after_stop(job, cause)?,
        Failure::Exit(NOT_FOUND) => {
            "a command was not found, so check its name, PATH and the loaded modules".into()
        }
        Failure::Exit(NOT_EXECUTABLE) => "a command is not executable, so check its mode".into(),
        Failure::Exit(_) | Failure::Signal(_) => {
            let hint = failure.signal().and_then(after_signal);
            let hint = hint.unwrap_or("correct the error that the program reports");
            format!("{hint}; then {}", again(""))
        }
    })
}

pub fn is_batch(job: &JobView) -> bool {
    !job.imported && job.spec.as_ref().is_some_and(|spec| spec.kind() == job_spec::Kind::Batch)
}

/// How to run the job again with these options.
fn again(job: &JobView, options: &str) -> String {
    let mut id = JobSelector { component: None, ..JobSelector::of(job) };
    // Tasks that ended together may be too many to list, and the array stands for all that failed.
    id.tasks.take_if(|tasks| tasks.len() > 1);
    match (is_batch(job), options) {
        (true, "") => format!("run `muster retry {id}`"),
        (true, _) => format!("try `muster retry {id} {options}`"),
        (false, "") => "run it again".into(),
        (false, _) => format!("try it again with {options}"),
    }
}

/// Doubles the time limit, as far as the partition allows.
fn more_time(job: &JobView, minutes: u32, max_minutes: Option<u32>) -> String {
    let more = minutes.saturating_mul(2).min(max_minutes.unwrap_or(u32::MAX));
    if more <= minutes {
        return "its partition allows no more time, so use another, or save checkpoints upon --signal"
            .into();
    }
    let option = format!("--time={}", duration::padded(u64::from(more) * 60));
    format!("ask for more time, or save checkpoints upon --signal; {}", again(job, &option))
}

/// The need of a job that was killed is unknown, so this doubles the request.
fn more_memory(job: &JobView, spec: &JobSpec, step: Option<FailedStep>) -> String {
    let twice = |memory: Memory| {
        let option = match memory.per() {
            Per::Node => "--mem",
            Per::Cpu => "--mem-per-cpu",
            Per::Gpu => "--mem-per-gpu",
        };
        let mib = Some(memory.mib.saturating_mul(2)).filter(|mib| *mib > 0)?;
        // `size::format` may write a fraction, which the options do not take.
        let text = Some(size::format(Mib(mib))).filter(|text| !text.contains('.'));
        Some(format!("{option}={}", text.unwrap_or(format!("{mib}M"))))
    };
    let of_step = step.and_then(|it| it.step.spec.as_ref()?.resources.as_ref()?.memory);
    let of_job = spec.resources.as_ref().and_then(|asked| asked.memory);
    // A step's `srun` repeats its job's request, from the job's variables.
    match (of_step.filter(|own| Some(*own) != of_job).and_then(twice), of_job.and_then(twice)) {
        (Some(option), _) => format!("ask for more memory in the step's srun, such as {option}"),
        (None, Some(option)) => format!("ask for more memory; {}", again(job, &option)),
        (None, None) => "it had all of a node's memory, so use larger nodes or more of them".into(),
    }
}

fn after_stop(job: &JobView, cause: Cause) -> Option<String> {
    Some(match cause {
        Cause::Preempted => format!(
            "choose a partition or QOS that is not preempted, or save checkpoints; then {}",
            again(job, "")
        ),
        Cause::IdleGpus => {
            "check that the program finds its GPUs, or do the work that needs none in another job"
                .into()
        }
        Cause::DependencyFailed => format!(
            "run the job that it waited for again, and then {}",
            again(job, "--dependency=afterok:NEW_ID")
        ),
        Cause::Deadline => "give a later --deadline or a shorter --time".into(),
        Cause::ReservationEnded => "use a longer reservation, or none".into(),
        Cause::BudgetSpent => "ask the account's coordinator for a larger budget".into(),
        Cause::Abandoned => "keep its srun or salloc running, or submit it with sbatch".into(),
        _ => return None,
    })
}

fn after_signal(number: u32) -> Option<&'static str> {
    Some(match &*signal::format(number) {
        "SIGSEGV" => "the program used an invalid address, so debug it, and check `ulimit -s`",
        "SIGBUS" => "check for a full /dev/shm, or a mapped file that was truncated",
        "SIGILL" => "the program may be built for another CPU, so rebuild it or use --constraint",
        "SIGFPE" => "the program made an arithmetic error, such as a division by zero",
        "SIGABRT" => "the program aborted itself, so correct the error that it reports",
        "SIGXCPU" | "SIGXFSZ" => "raise the `ulimit` that the job inherited",
        "SIGKILL" | "SIGTERM" => "find out who sent the signal",
        _ => return None,
    })
}

fn has_container(job: &JobView, step: Option<FailedStep>) -> bool {
    match step {
        Some(failed) => failed.step.outcome.as_ref().is_some_and(|it| it.container.is_some()),
        None => job.spec.as_ref().is_some_and(|spec| spec.container.is_some()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_more_time_is_advised_than_the_partition_allows() {
        let after_an_hour = |max_minutes| more_time(&JobView::default(), 60, max_minutes);
        assert!(after_an_hour(None).ends_with("--time=02:00:00"));
        assert!(after_an_hour(Some(90)).ends_with("--time=01:30:00"));
        assert!(after_an_hour(Some(60)).starts_with("its partition allows no more time"));
    }
}
