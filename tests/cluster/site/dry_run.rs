//! Tests `--dry-run` on `scancel`, `sacctmgr` and `muster config apply`.

use crate::support::Cluster;

crate::tests! {
    Root: a_dry_run_logs_nothing_and_foretells_the_real_command,
    Root: a_dry_run_is_refused_as_the_command_is,
}

const SITE: &str = "\
ClusterName=test
KillWait=1
DefMemPerCPU=10
SlurmdParameters=config_overrides
PriorityType=priority/multifactor
PriorityWeightQOS=1000
PrivateData=jobs
NodeName=n1 CPUs=2 RealMemory=1000
PartitionName=main Nodes=n1 Default=YES MaxTime=100
";
const DAEMON: u32 = 1;
const LAST_LINE: &str = "This was a dry run: nothing was changed.";

fn a_dry_run_logs_nothing_and_foretells_the_real_command() {
    let cluster = Cluster::with_conf(SITE);
    cluster
        .sh("sacctmgr -i add qos long; sacctmgr -i add account lab; sacctmgr dump test file=dump");
    cluster.started("-J train -c2", "true");
    cluster.submit("-J sweep -c2 -t90 -a 0-2 --wrap 'sleep 600'");
    cluster.submit("-J urgent -c2 -t5 -q long --wrap 'sleep 600'");
    cluster.submit("-J report -t5 -d afterok:1 --wrap true");
    let ended = cluster.submit("-H --wrap true");
    cluster.sh(&format!("scancel {ended}; sed s/MaxTime=100/MaxTime=10/ slurm.conf >short.conf"));
    let log = cluster.sh("muster log show");

    let says = |command: &str, lines: &[&str]| assert_eq!(cluster.sh(command), lines.join("\n"));
    let cancelled = [
        "1 job would be cancelled:",
        "  1  root  train  running",
        "1 job would start:",
        "  2_0  root  sweep",
        "1 job would stop being able to start:",
        "  4  root  report  DependencyNeverSatisfied",
        "1 job would move up only because jobs ahead leave the queue.",
        LAST_LINE,
    ];
    says("scancel --dry-run 1", &cancelled);
    says("scancel --dry-run -i -t running", &cancelled);
    says("scancel --dry-run 1.batch", &cancelled);
    says(
        "scancel --dry-run -b -s USR1 1",
        &["1 job would be signalled:", "  1  root  train  signal 10", LAST_LINE],
    );
    says(
        "muster config apply --dry-run short.conf",
        &[
            "PartitionName=main: MaxTime 01:40:00 -> 00:10:00",
            "3 jobs would stop being able to start:",
            "  2_[0-2]  root  sweep  PartitionTimeLimit",
            "1 job would move up only because jobs ahead leave the queue.",
        ],
    );
    let reordered = [
        "1 job would move ahead of others in the queue:",
        "  3  root  urgent  main: place 4 -> 1",
        "3 jobs would fall behind others in the queue:",
        "  2_[0-2]  root  sweep  main: place 1 -> 2",
        LAST_LINE,
    ];
    says("sacctmgr -Q --dry-run modify qos long set priority=10", &reordered);
    says("echo modify qos long set priority=10 --dry-run | sacctmgr -iQ", &reordered);
    for request in [
        "add account new",
        "delete account lab",
        "load dump clean",
        &format!("modify job jobid={ended} set comment=late"),
    ] {
        let shown = cluster.sh(&format!("sacctmgr -i --dry-run {request}"));
        assert!(shown.ends_with(&format!("No job would be affected.\n{LAST_LINE}")), "{shown}");
    }
    assert_eq!(cluster.sh("muster log show"), log);

    cluster.sh("scancel 1");
    cluster.wait_state("2_0", "RUNNING");
    assert_eq!(cluster.sh("squeue -hj 4 -o %r"), "DependencyNeverSatisfied");
}

fn a_dry_run_is_refused_as_the_command_is() {
    let cluster = Cluster::with_conf(SITE);
    cluster.sh("sacctmgr -i add qos long; sed s/=main/=other/ slurm.conf >other.conf");
    let own = cluster.run_as(DAEMON, "sbatch --parsable -H --wrap true").out;
    let roots = cluster.submit(&format!("-J secret -q long -d afterok:{own} --wrap true"));
    for (uid, command) in [
        (DAEMON, &*format!("scancel DRY {roots}")),
        (DAEMON, "sacctmgr -i DRY add qos mine"),
        (DAEMON, "muster config apply DRY"),
        (0, "scancel DRY -s USR1 99"),
        (0, "scancel DRY 99.0"),
        (0, "sacctmgr -i DRY delete qos long"),
        (0, "muster config apply DRY other.conf"),
    ] {
        let [dry, real] =
            ["--dry-run", ""].map(|it| cluster.run_as(uid, &command.replace("DRY", it)));
        assert!(real.code != 0, "{command}: {real:?}");
        assert_eq!((dry.code, dry.err), (real.code, real.err), "{command}");
    }
    let shown = cluster.run_as(DAEMON, "scancel --dry-run --me").out;
    let counted = "1 job would stop being able to start:\n  (1 hidden by PrivateData)";
    assert!(shown.contains(counted) && !shown.contains("secret"), "{shown}");
}
