//! Tests how the commands show a site's own priorities. The expected texts are those of Slurm 24.11.

use crate::support::Cluster;

crate::tests! {
    Root: sprio_sshare_and_scontrol_show_the_sites_tuning,
}

const SITE: &str = "\
ClusterName=test
DefMemPerCPU=10
Licenses=solver:4
SlurmdParameters=config_overrides
PriorityFlags=NO_FAIR_TREE,CALCULATE_RUNNING
PriorityWeightTRES=GRES/gpu=3000,CPU=1000,Mem=2000,Node=-100,License/solver=70,GRES/gpu:a100=10,billing=500
PriorityUsageResetPeriod=QUARTERLY
OverTimeLimit=5
NodeName=g1 CPUs=4 RealMemory=1000 Gres=gpu:a100:2
PartitionName=best Nodes=g1 Default=YES State=DOWN OverTimeLimit=UNLIMITED
";

fn sprio_sshare_and_scontrol_show_the_sites_tuning() {
    let cluster = Cluster::with_conf(SITE);
    let job = cluster.submit("--gres=gpu:a100:1 -L solver:1 --wrap 'sleep 600'");
    let points =
        "cpu=250,mem=20,node=-100,billing=125,gres/gpu=1500,gres/gpu:a100=5,license/solver=18";
    let factors = "cpu=0.25,mem=0.01,node=1.00,billing=0.25,gres/gpu=0.50,gres/gpu:a100=0.50,license/solver=0.25";
    assert_eq!(cluster.sh("sprio -ho '%Y %T %t'"), format!("1817 {points} {factors}"));
    let words = |script: &str| cluster.sh(&format!("{script} | xargs"));
    assert_eq!(
        words("sprio -w"),
        "JOBID PARTITION PRIORITY SITE TRES Weights 1 GRES/gpu=3000,CPU=10"
    );

    let headings = "          JOBID PARTITION     USER  ACCOUNT   PRIORITY       SITE        AGE      ASSOC  FAIRSHARE    JOBSIZE  PARTITION    QOSNAME        QOS        NICE                 TRES";
    assert_eq!(cluster.sh("echo .; sprio -l").lines().nth(1), Some(headings));
    assert_eq!(
        words("sprio -hl"),
        format!("{job} best root root 1817 0 0 0 0 0 0 normal 0 0 cpu=250,mem=20,node=")
    );
    assert_eq!(
        words("sprio -ln | sed -n 1p"),
        "JOBID PARTITION USER ACCOUNT PRIORITY AGE ASSOC FAIRSHARE JOBSIZE PARTITION QOSNAME QOS TRES"
    );

    let shares = cluster.sh("sshare -anP -o User,NormShares,EffectvUsage,FairShare,LevelFS");
    assert_eq!(
        shares,
        "|1.000000|1.000000|0.500000|0.000000\nroot|1.000000|0.000000|1.000000|0.000000"
    );
    assert!(!cluster.sh("sshare -l").contains("LevelFS"));

    let shown = words("scontrol show config | grep -E 'OverTime|UsageReset'");
    assert_eq!(shown, "OverTimeLimit = 5 min PriorityUsageResetPeriod = QUARTERLY");
    let of_partition = || cluster.sh("scontrol show partition | grep -o 'OverTimeLimit=[^ ]*'");
    assert_eq!(of_partition(), "OverTimeLimit=UNLIMITED");
    cluster.sh("scontrol update PartitionName=best OverTimeLimit=2 State=UP");
    assert_eq!(of_partition(), "OverTimeLimit=2");
    cluster.wait_state(&job, "RUNNING");
    assert_eq!(cluster.sh("sprio -ho %Y"), "1817");
}
