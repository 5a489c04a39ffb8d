//! Real MPI programs, started by `srun` and by their own launchers.

use std::fs;

use crate::jobs::steps::{await_ready, exit_code};
use crate::support::{Cluster, wait_for};

crate::tests! {
    Programs(&["mpicc.mpich"]): four_nodes_carry_on_through_a_failover_and_a_restart_of_an_agent,
    Programs(&["mpicc.mpich"]): an_abort_ends_every_rank,
    Programs(&["mpicc.openmpi", "mpirun.openmpi"]): open_mpi_starts_its_daemons_through_srun,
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
const SUMS: &str = "0 of 4: 6\n1 of 4: 6\n2 of 4: 6\n3 of 4: 6";
const SRUN: &str = "UCX_TLS=self,sm exec srun --mpi=pmi2";

fn prepare(compiler: &str) -> Cluster {
    let cluster = Cluster::with_conf(
        "ClusterName=test\nKillWait=1\nSlurmdParameters=config_overrides\nDefMemPerCPU=500\n\
         NodeName=n[1-4] CPUs=4 RealMemory=4000\nPartitionName=main Nodes=ALL Default=YES\n",
    );
    fs::write(cluster.path("sum.c"), PROGRAM).unwrap();
    cluster.sh(&format!("{compiler} sum.c -o sum"));
    cluster
}

fn four_nodes_carry_on_through_a_failover_and_a_restart_of_an_agent() {
    let cluster = prepare("mpicc.mpich");
    let mut srun = cluster.shell(&format!("{SRUN} -N4 ./sum >out")).spawn().unwrap();
    // The ranks go on while the agent is away: first into their exchange of keys, then to their end.
    for (ready, agent, file) in [(4, "n2", "start"), (8, "n3", "finish")] {
        await_ready(&cluster, ready);
        cluster.kill(&cluster.leader());
        cluster.kill(agent);
        fs::write(cluster.path(file), "").unwrap();
        cluster.up();
    }
    assert_eq!((exit_code(&mut srun), cluster.sh("sort out").as_str()), (0, SUMS));
    wait_for("COMPLETED|4\nCOMPLETED|4", || cluster.sh("sacct -nP -o State,NNodes"));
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
    assert_eq!(cluster.sh(&script), SUMS);
    assert_eq!(cluster.sh("sacct -nP -o JobName,NNodes | tail -n1"), "orted|2");
}
