//! A `slurm.conf` is checked, and applied to a cluster that runs.

use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Nothing: each_key_is_sorted_with_its_file_and_line,
    Nothing: nodes_and_partitions_come_and_go_unless_jobs_use_them,
    Nothing: a_node_with_too_little_memory_is_drained_until_the_numbers_agree,
}

fn each_key_is_sorted_with_its_file_and_line() {
    let report = Cluster::unstarted().sh(&format!(
        "printf 'ClusterName=c\\nSlurmdUser=slurm\\nInclude more.conf\\n' >slurm.conf
         printf 'NodeName=n1\\nSuspendProgram=/bin/true\\n' >more.conf
         '{MUSTER}' config check slurm.conf"
    ));
    let expected = "supported    slurm.conf:1: ClusterName\n\
                    supported    more.conf:1: NodeName\n\
                    not needed   slurm.conf:2: SlurmdUser\n\
                    unsupported  more.conf:2: SuspendProgram\n\
                    1 node in 0 partitions. Keys: 2 supported, 1 not needed, 1 unsupported.";
    assert_eq!(report, expected);
}

fn nodes_and_partitions_come_and_go_unless_jobs_use_them() {
    let cluster = Cluster::start();
    cluster.sh(
        "cp slurm.conf old.conf; printf 'NodeName=n3\\nPartitionName=new Nodes=n3\\n' >>slurm.conf",
    );
    let shown = cluster.sh("muster config apply --dry-run");
    assert!(shown.contains("NodeName=n3") && shown.contains("PartitionName=new"), "{shown}");
    assert_eq!(cluster.sh("sinfo -h -o %R"), "main");
    assert_eq!(cluster.sh("scontrol reconfigure"), shown);
    assert_eq!(cluster.sh("scontrol reconfigure"), "No change.");
    cluster.up();

    let job = cluster.started("-p new --mem=1", "true");
    let refused = cluster.run("muster config apply old.conf");
    assert!(refused.code == 1 && refused.err.contains(&format!("job {job}")), "{refused:?}");
    cluster.sh(&format!("touch go; muster wait {job}; muster config apply old.conf"));
    assert_eq!(cluster.sh("sinfo -h -o '%R %N'"), "main n[1-2]");
    assert_eq!(cluster.sh("muster log show --kind configured | wc -l"), "3");
}

fn a_node_with_too_little_memory_is_drained_until_the_numbers_agree() {
    let cluster = Cluster::with_conf(
        "ClusterName=c\nNodeName=n1 RealMemory=900000000\nPartitionName=p Nodes=n1 Default=YES\n",
    );
    let node = || cluster.sh("sinfo -h -o '%T %E'");
    let has = cluster.sh("awk '/MemTotal/ {print int($2 / 1024)}' /proc/meminfo");
    wait_for(true, || node().starts_with("drained Low RealMemory"));
    assert!(node().contains(&has) && node().contains("900000000"), "{}", node());
    cluster.sh("sed -i s/900000000/100/ slurm.conf; scontrol reconfigure");
    wait_for("idle none", node);
}
