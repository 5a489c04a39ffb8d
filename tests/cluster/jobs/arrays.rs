//! Arrays and the commands that control jobs, from the command line to the nodes.

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_million_tasks_are_one_row_and_change_in_parts,
    Nothing: ended_parts_are_requeued_page_by_page,
    Nothing: waiting_for_an_array_gives_its_worst_status,
    Nothing: a_task_is_reached_by_its_index,
    Nothing: an_allocation_outlasts_a_suspension,
    Nothing: partitions_nodes_and_licences_change_while_the_cluster_runs,
}

fn a_million_tasks_are_one_row_and_change_in_parts() {
    let cluster = Cluster::with_settings("MaxArraySize=1000000");
    let array = cluster.submit("-H -J all --array=0-999999%2 --wrap true");
    assert_eq!(cluster.sh("squeue -h -o %i"), format!("{array}_[0-999999%2]"));
    cluster.sh(&format!("scancel '{array}_[10-499999]'"));
    cluster.sh(&format!("scontrol update 'JobId={array}_[0-9]' JobName=few"));
    assert_eq!(cluster.sh("squeue -h -S j -o '%K %j'"), "500000-999999%2 all\n0-9%2 few");
    cluster.sh(&format!("scontrol release {array}_3"));
    cluster.wait_state(&format!("{array}_3"), "COMPLETED");
    cluster.sh(&format!("scancel {array}"));
    assert_eq!(cluster.sh("squeue -h"), "");
}

fn ended_parts_are_requeued_page_by_page() {
    let cluster = Cluster::with_settings("MaxArraySize=2000");
    let array = cluster.submit("-H --array=0-1299 --wrap true");
    for bit in 0..11 {
        let tasks = (0..1300).filter(|task| task >> bit & 1 == 1).map(|task| task.to_string());
        let tasks = Vec::from_iter(tasks).join(",");
        cluster.sh(&format!("scontrol update 'JobId={array}_[{tasks}]' Comment={bit}"));
    }
    let queued = || cluster.sh("squeue -hr -o %K | sort -n | xargs");
    for (named, first) in
        [(format!("{array}_[100-1299]"), 100), (array.to_string(), 0), ("[1-1300]".into(), 0)]
    {
        cluster.sh(&format!("scancel {array}"));
        assert_eq!(queued(), "");
        assert_eq!(cluster.sh(&format!("scontrol requeuehold '{named}' 2>&1")), "");
        assert_eq!(queued(), cluster.sh(&format!("seq {first} 1299 | xargs")));
    }
}

fn waiting_for_an_array_gives_its_worst_status() {
    let cluster = Cluster::start();
    let status =
        cluster.sh("sbatch -Q -W -a 1-4%2 --wrap 'exit $((SLURM_ARRAY_TASK_ID % 4))' || echo $?");
    assert_eq!(status, "3");
    assert_eq!(cluster.sh("sacct -nXP -o ExitCode"), "1:0\n2:0\n3:0\n0:0");
}

fn a_task_is_reached_by_its_index() {
    let cluster = Cluster::start();
    let array = cluster.submit("-a 1-2 --wrap 'srun sleep 600; srun -o step.%A.%a true'");
    let steps = || cluster.sh("squeue -h -s -o %i | grep -v batch || true");
    wait_for(format!("{array}_1.0\n{array}_2.0"), steps);
    assert!(cluster.sh(&format!("sattach --layout {array}_1.0")).contains("1 tasks, 1 nodes"));
    assert_eq!(cluster.sh(&format!("sstat -nP -o JobID -j {array}_1")), format!("{array}_1.0"));
    assert!(cluster.sh(&format!("scontrol write batch_script {array}_1 -")).contains("sleep 600"));
    cluster.sh(&format!("scancel {array}_1.0"));
    cluster.wait_state(&format!("{array}_1"), "COMPLETED");
    assert_eq!(cluster.sh("ls step.*"), format!("step.{array}.1"));
    assert_eq!(steps(), format!("{array}_2.0"));
}

fn an_allocation_outlasts_a_suspension() {
    let cluster = Cluster::start();
    let output = cluster.sh("salloc -K sh -c 'scontrol suspend $SLURM_JOB_ID; squeue -h -o %T
         scontrol resume $SLURM_JOB_ID; srun echo ran' 2>said");
    assert_eq!(output, "SUSPENDED\nran");
    assert!(cluster.read("said").contains("Relinquishing"));
}

fn partitions_nodes_and_licences_change_while_the_cluster_runs() {
    let cluster = Cluster::with_settings("Licenses=matlab:3");
    cluster.sh("scontrol create PartitionName=short Nodes=n2 MaxTime=15");
    cluster.sh("scontrol update NodeName=n2 Features=fast Gres=fpga:2");
    let job = cluster.started("-p short -C fast --gres=fpga -L matlab:2", "true");
    assert!(cluster.account(&job, "AllocTRES").contains("gres/fpga=1,license/matlab=2"));
    assert_eq!(cluster.sh("sinfo -h -p short -O gres:7,gresused:6"), "fpga:2 fpga:1");
    assert!(cluster.sh("scontrol show licenses").contains("Total=3 Used=2 Free=1"));
    assert_eq!(cluster.sh("scontrol show licenses other"), "");
    let refusal = cluster.sh("! scontrol delete PartitionName=short 2>&1");
    assert!(refusal.ends_with("delete_partition PartitionName=short: Partition is in use"));
    cluster.sh("touch go");
    cluster.wait_state(&job, "COMPLETED");
    cluster.sh("scontrol delete PartitionName=short");
    assert_eq!(cluster.sh("sinfo -h -o %R"), "main");
}
