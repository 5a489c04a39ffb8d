//! Real MPI programs, started by `srun` and by their own launchers.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::jobs::steps::{await_ready, exit_code};
use crate::support::trials::TestNeeds;
use crate::support::{Cluster, wait_for};

crate::tests! {
    Programs(&["mpicc.mpich"]): four_nodes_carry_on_through_a_failover_and_a_restart_of_an_agent,
    Programs(&["mpicc.mpich"]): an_abort_ends_every_rank,
    Programs(&["mpicc.openmpi", "mpirun.openmpi"]): open_mpi_starts_its_daemons_through_srun,
    Programs(&["mpicc.openmpi"]): an_uneven_pmix_world_carries_on_through_failovers_and_restarts,
    That(has_mpi4py): mpi4py_carries_on_through_failovers_and_restarts,
    Programs(&["mpicc.openmpi"]): an_abort_under_pmix_ends_every_rank,
    Programs(&["mpicc.openmpi", "mpicc.mpich"]): components_share_one_world,
    Programs(&["mpicc.openmpi"]): a_program_that_would_run_alone_is_told_which_mpi_it_needs,
}

/// An MPI program that waits for a file before each of its two phases. With an argument, rank 1 aborts.
pub const PROGRAM: &str = r#"
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void pause_at(const char *file) {
    if (system("echo >>ready") != 0) exit(1);
    while (access(file, F_OK) != 0) usleep(20000);
}

int main(int argc, char **argv) {
    int rank, size, sum;
    pause_at("start");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (argc > 1 && rank == 1) MPI_Abort(MPI_COMM_WORLD, 7);
    pause_at("finish");
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d of %d: %d\n", rank, size, sum);
    return MPI_Finalize();
}
"#;
const SRUN: &str = "UCX_TLS=self,sm exec srun --mpi=pmi2";
/// The nodes are one machine, so they must not take each other's shared memory for their own.
pub const SRUN_PMIX: &str = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo \
                         exec srun --mpi=pmix";
/// As `PROGRAM`.
const PYTHON_PROGRAM: &str = r#"
import os, time

def pause_at(file):
    os.system("echo >>ready")
    while not os.path.exists(file):
        time.sleep(0.02)

pause_at("start")
from mpi4py.MPI import COMM_WORLD as world
pause_at("finish")
os.write(1, f"{world.rank} of {world.size}: {world.allreduce(world.rank)}\n".encode())
"#;

/// What the ranks of one world print.
pub fn sums(size: u64) -> String {
    let sum: u64 = (0..size).sum();
    Vec::from_iter((0..size).map(|rank| format!("{rank} of {size}: {sum}"))).join("\n")
}

/// The first `python3` on the path that has mpi4py.
fn python() -> Option<PathBuf> {
    let imports = |python: &PathBuf| {
        Command::new(python)
            .args(["-c", "import mpi4py"])
            .output()
            .is_ok_and(|it| it.status.success())
    };
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join("python3")).find(imports)
}

fn has_mpi4py() -> bool {
    TestNeeds::Programs(&["mpicc.openmpi"]).is_met() && python().is_some()
}

fn prepare(compiler: &str) -> Cluster {
    let cluster = Cluster::with_conf(
        "ClusterName=test\nKillWait=1\nSlurmdParameters=config_overrides\nDefMemPerCPU=500\n\
         NodeName=n[1-4] CPUs=4 RealMemory=4000\nPartitionName=main Nodes=ALL Default=YES\n",
    );
    fs::write(cluster.path("sum.c"), PROGRAM).unwrap();
    cluster.sh(&format!("{compiler} sum.c -o sum"));
    cluster
}

/// The ranks go on while an agent and the leader are away: first into their exchange of keys, then
/// to their end.
fn carries_on(cluster: &Cluster, command: &str, ranks: u64) {
    let mut srun = cluster.shell(&format!("{command} >out")).spawn().unwrap();
    for (ready, agent, file) in [(ranks, "n2", "start"), (2 * ranks, "n3", "finish")] {
        await_ready(cluster, ready);
        cluster.kill(&cluster.leader());
        cluster.kill(agent);
        fs::write(cluster.path(file), "").unwrap();
        cluster.up();
    }
    assert_eq!((exit_code(&mut srun), cluster.sh("sort out")), (0, sums(ranks)));
    wait_for("COMPLETED\nCOMPLETED", || cluster.sh("sacct -nP -o State"));
}

fn four_nodes_carry_on_through_a_failover_and_a_restart_of_an_agent() {
    carries_on(&prepare("mpicc.mpich"), &format!("{SRUN} -N4 ./sum"), 4);
}

fn an_uneven_pmix_world_carries_on_through_failovers_and_restarts() {
    carries_on(&prepare("mpicc.openmpi"), &format!("{SRUN_PMIX} -N3 -n7 ./sum"), 7);
}

fn mpi4py_carries_on_through_failovers_and_restarts() {
    let cluster = prepare("mpicc.openmpi");
    fs::write(cluster.path("sum.py"), PYTHON_PROGRAM).unwrap();
    carries_on(&cluster, &format!("{SRUN_PMIX} -N3 -n7 {:?} sum.py", python().unwrap()), 7);
}

fn an_abort_under_pmix_ends_every_rank() {
    let cluster = prepare("mpicc.openmpi");
    let ran = cluster.run(&format!("touch start; {SRUN_PMIX} -N2 -n4 -m cyclic ./sum abort"));
    assert_eq!(ran.code, 7, "{ran:?}");
}

fn components_share_one_world() {
    for (compiler, srun) in [("mpicc.openmpi", SRUN_PMIX), ("mpicc.mpich", SRUN)] {
        let cluster = prepare(compiler);
        let script = format!("touch start finish; {srun} -n1 ./sum : -N2 -n4 -c2 ./sum >out");
        cluster.sh(&script);
        assert_eq!(cluster.sh("sort out"), sums(5), "{compiler}");
    }
}

fn a_program_that_would_run_alone_is_told_which_mpi_it_needs() {
    let cluster = prepare("mpicc.openmpi");
    let ran = cluster.run("touch start finish; srun -n2 ./sum");
    assert!(ran.err.contains("./sum uses Open MPI, which needs --mpi=pmix"), "{ran:?}");
}

fn an_abort_ends_every_rank() {
    let cluster = prepare("mpicc.mpich");
    let ran = cluster.run(&format!("touch start; {SRUN} -N2 -n4 -m cyclic ./sum abort"));
    assert_eq!(ran.code, 7, "{ran:?}");
}

fn open_mpi_starts_its_daemons_through_srun() {
    let cluster = prepare("mpicc.openmpi");
    // The nodes are one machine, so they must not take each other's shared memory for their own.
    let mpirun = "mpirun.openmpi --allow-run-as-root --bind-to none --mca pml ob1 --mca btl self,tcp \
                  --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo --mca rtc ^hwloc \
                  -x PMIX_MCA_gds=hash ./sum";
    let script = format!(
        "touch start finish; PMIX_MCA_gds=hash salloc -Q -N2 --ntasks-per-node=2 {mpirun} | sort"
    );
    assert_eq!(cluster.sh(&script), sums(4));
    assert_eq!(cluster.sh("sacct -nP -o JobName,NNodes | tail -n1"), "orted|2");
}
