//! Tests of the requests that command lines and variables produce.

use std::collections::BTreeSet;
use std::path::Path;

use muster_proto::v1::StepDefaults;

use super::routes::StdioDestination;
use super::*;
use crate::views::builders::complaint;

const TWO_BY_TWO: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_NNODES=2 SLURM_NTASKS_PER_NODE=2";

fn plan(variables: &str, line: &str) -> Result<SrunRequest, Exit> {
    let variables = variables.split_whitespace().filter_map(|entry| entry.split_once('='));
    let variables = Vec::from_iter(variables.map(|(name, value)| (name.into(), value.into())));
    let args =
        Vec::from_iter(["srun"].into_iter().chain(line.split_whitespace()).map(OsString::from));
    SrunRequest::new(&args, &variables, Path::new("/home/user"))
}

/// Each candidate as nodes, tasks and tasks per node, with 0 for a count that is unset.
fn counts(variables: &str, line: &str) -> Vec<[u32; 3]> {
    let candidates = plan(variables, line).unwrap().components.remove(0).candidates;
    candidates
        .iter()
        .map(|candidate| [candidate.min_nodes(), candidate.tasks(), candidate.tasks_per_node()])
        .collect()
}

#[test]
fn no_name_or_letter_is_used_twice() {
    let options = table::command().options;
    let own = Vec::from_iter(options.iter().filter(|option| option.long != "cluster"));
    assert_eq!(BTreeSet::from_iter(own.iter().map(|option| option.long)).len(), own.len());
    let letters = Vec::from_iter(own.iter().filter_map(|option| option.short));
    assert_eq!(BTreeSet::from_iter(&letters).len(), letters.len());
}

#[test]
fn inherited_counts_yield_to_the_command_line() {
    assert_eq!(counts(TWO_BY_TWO, "a"), [[2, 4, 2], [0, 0, 0]]);
    assert_eq!(counts(TWO_BY_TWO, "-n1 a"), [[1, 1, 0], [0, 1, 0]]);
    assert_eq!(counts(TWO_BY_TWO, "-N1 a"), [[1, 2, 2], [1, 0, 0]]);
    assert_eq!(counts(TWO_BY_TWO, "--ntasks-per-node=1 a"), [[2, 0, 1], [0, 0, 1]]);
    assert_eq!(counts(TWO_BY_TWO, "-N2 -n2 a"), [[2, 2, 0]]);
    assert_eq!(counts(TWO_BY_TWO, "--jobid=8 a"), [[0, 0, 1]]);
    assert_eq!(counts(TWO_BY_TWO, "--jobid=8 -c2 a"), [[0, 0, 0]]);
    assert_eq!(counts(TWO_BY_TWO, "-c2 a"), [[2, 4, 2], [0, 4, 2]]);
}

#[test]
fn options_and_variables_beat_the_clusters_defaults() {
    let defaults =
        StepDefaults { mpi: "pmi2".into(), kill_on_bad_exit: true, wait_s: 9, ..<_>::default() };
    let settled = |variables, line| {
        let policy = plan(variables, line).unwrap().policy.or(&defaults);
        (policy.mpi.unwrap(), policy.kill_on_bad_exit.unwrap(), policy.wait.unwrap().as_secs())
    };
    assert_eq!(settled("", "a"), (MpiType::Pmi2, true, 9));
    assert_eq!(settled("", "--mpi=none -K0 -W0 a"), (MpiType::None, false, 0));
    let variables = "SLURM_MPI_TYPE=none SLURM_KILL_BAD_EXIT=0 SLURM_WAIT=3";
    assert_eq!(settled(variables, "a"), (MpiType::None, false, 3));
}

#[test]
fn sampling_and_the_oom_rule_reach_the_tasks() {
    let options = |variables, line| {
        let tasks = plan(variables, line)
            .unwrap()
            .components
            .remove(0)
            .request
            .spec
            .unwrap()
            .tasks
            .unwrap();
        (tasks.sample_interval_s, tasks.oom_kills_step)
    };
    let variables = "SLURM_JOB_ID=7 SLURM_ACCTG_FREQ=task=5 SLURM_OOM_KILL_STEP=0";
    assert_eq!(options("", "a"), (0, None));
    assert_eq!(options(variables, "a"), (5, Some(false)));
    assert_eq!(options(variables, "--acctg-freq=1 --oom-kill-step a"), (1, Some(true)));
}

#[test]
fn a_step_that_declines_gpus_asks_for_none_in_every_wish() {
    let counts = |line| {
        let candidates = plan(&format!("{TWO_BY_TWO} SLURM_GPUS_PER_TASK=1"), line)
            .unwrap()
            .components
            .remove(0)
            .candidates;
        Vec::from_iter(
            candidates.into_iter().map(|candidate| candidate.gpus.map(|gpus| gpus.count)),
        )
    };
    for line in ["--gres=none a", "--gres=gpu:0 a", "--gpus=0 a", "--gpus-per-node=0 a"] {
        assert_eq!(counts(line), [Some(0), Some(0)], "{line}");
    }
    assert_eq!(counts("-G2 --gres=none a"), [Some(2), Some(2)]);
    assert_eq!(counts("a"), [Some(1), None]);
}

#[test]
fn each_component_has_the_counts_of_its_own_job() {
    let job = "SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_HET_SIZE=3 SLURM_NTASKS_HET_GROUP_1=4";
    let components = |variables, line| {
        let each = plan(variables, line).unwrap().components.into_iter().map(|it| {
            let program = it.request.payload.unwrap().invocation.unwrap().arguments.remove(0);
            format!("{}:{}:{}", it.group, it.tasks.unwrap_or(0), program.escape_ascii())
        });
        Vec::from_iter(each).join(" ")
    };
    assert_eq!(components(job, "a : b"), "0:1:a 1:4:b");
    assert_eq!(components(job, "--het-group=1-2 a"), "1:4:a 2:0:a");
    assert_eq!(components(TWO_BY_TWO, "-n1 : -n2 b"), "0:1:b 0:2:b");
    assert!(complaint(plan("", "a :")).contains("No command given"));
}

#[test]
fn a_step_takes_neither_its_jobs_name_nor_all_its_memory() {
    let variables = "SLURM_JOB_NAME=outer SLURM_MEM_PER_NODE=500";
    let inside =
        plan(&format!("SLURM_JOB_ID=7 {variables}"), "/bin/a").unwrap().components.remove(0);
    assert_eq!(
        (inside.request.spec.unwrap().name.as_str(), inside.candidates[0].memory),
        ("a", None)
    );
    let JobChoice::Allocate(mut specs) = plan(variables, "a").unwrap().job_choice else {
        panic!("no job")
    };
    let spec = specs.remove(0);
    assert_eq!((spec.name.as_str(), spec.resources.unwrap().memory.unwrap().mib), ("outer", 500));
}

#[test]
fn any_version_of_pmix_is_served() {
    assert_eq!(plan("SLURM_MPI_TYPE=pmix_v4", "a").unwrap().policy.mpi, Some(MpiType::Pmix));
    assert!(complaint(plan("", "--mpi=cray_shasta a")).contains("Invalid MPI type"));
}

#[test]
fn only_a_file_for_each_task_or_node_is_opened_on_the_nodes() {
    let destination = |text: &'static str| StdioDestination::of(&text.into(), 4);
    assert_eq!(destination("3"), StdioDestination::Own(Some(3)));
    assert_eq!(destination("None"), StdioDestination::OnNodes("/dev/null".into()));
    for text in ["4", "%j.%s", "%%t", r"\%t"] {
        assert_eq!(destination(text), StdioDestination::Here(text.into()));
    }
    for text in ["%3t", "%n", "%N"] {
        assert_eq!(destination(text), StdioDestination::OnNodes(text.into()));
    }
}
