//! A `slurm.conf` is checked, and applied to a cluster that runs.

use std::fs;

use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Nothing: each_key_is_sorted_with_its_file_and_line,
    Nothing: a_check_names_every_fault_at_once,
    Nothing: a_loss_must_be_accepted_and_never_stops_a_start,
    Nothing: nodes_and_partitions_come_and_go_unless_jobs_use_them,
    Nothing: a_node_with_too_little_memory_is_drained_until_the_numbers_agree,
    Nothing: a_partition_keeps_its_state_if_the_file_asks,
    Nothing: only_active_features_meet_a_constraint,
    Nothing: a_change_by_name_says_when_it_is_refused,
    Root: the_files_beside_the_main_one_act,
    Programs(&["python3"]): the_configurators_file_runs_a_python_job,
    Programs(&["mpicc.mpich"]): with_a_default_mpi_plain_srun_makes_one_world,
}

const NOBODY: u32 = 65534;

/// The lines that Slurm's configurator writes for two nodes, when it is told nothing else.
const CONFIGURATOR: &str = "ClusterName=cluster
SlurmctldHost=linux0
ProctrackType=proctrack/cgroup
ReturnToService=1
SlurmctldPidFile=/var/run/slurmctld.pid
SlurmctldPort=6817
SlurmdPidFile=/var/run/slurmd.pid
SlurmdPort=6818
SlurmdSpoolDir=/var/spool/slurmd
SlurmUser=slurm
StateSaveLocation=/var/spool/slurmctld
SwitchType=switch/none
TaskPlugin=task/affinity
InactiveLimit=0
KillWait=30
MinJobAge=300
SlurmctldTimeout=120
SlurmdTimeout=300
Waittime=0
SchedulerType=sched/backfill
SelectType=select/cons_tres
AccountingStorageType=accounting_storage/none
JobCompType=jobcomp/none
JobAcctGatherFrequency=30
JobAcctGatherType=jobacct_gather/none
SlurmctldDebug=info
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdDebug=info
SlurmdLogFile=/var/log/slurmd.log
NodeName=linux[1-2] CPUs=1 State=UNKNOWN
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
";

fn each_key_is_sorted_with_its_file_and_line() {
    let report = Cluster::unstarted().sh(&format!(
        "printf 'ClusterName=c\\nSlurmdUser=slurm\\nInclude more.conf\\n' >slurm.conf
         printf 'NodeName=n1\\nUnkillableStepProgram=/bin/true\\n' >more.conf
         '{MUSTER}' config check slurm.conf"
    ));
    let expected = "unsupported  more.conf:2: UnkillableStepProgram: the program does not run\n\
                    not needed   slurm.conf:2: SlurmdUser\n\
                    supported    slurm.conf:1: ClusterName\n\
                    supported    more.conf:1: NodeName\n\
                    What nodes enforce follows from the defaults, since there is no cgroup.conf.\n\
                    Enforced: CPUs, GPUs.\n\
                    Not enforced: memory, swap.\n\
                    Memory is never limited on n1, for lack of RealMemory.\n\
                    1 node in 0 partitions. Keys: 2 supported, 1 not needed, 1 unsupported.";
    assert_eq!(report, expected);
}

fn a_check_names_every_fault_at_once() {
    let ran = Cluster::unstarted().run(&format!(
        "printf 'Epilog=/no/such/*\\nMCSPlugin=mcs/user\\nKillWait=soon\\nNodeName=n1 CPU=2\\nMailProg=/etc/passwd\\n' >slurm.conf
         mkdir d; echo \"include $PWD/d/*.conf\" >plugstack.conf; echo required x.so >d/x.conf
         '{MUSTER}' config check slurm.conf"
    ));
    let expected = [
        ("error", "slurm.conf:3: KillWait"),
        ("error", "slurm.conf:4: CPU is not a key"),
        ("refused", "slurm.conf:2: MCSPlugin"),
        ("refused", "d/x.conf:1: PlugStackConfig=x.so"),
        ("warning", "slurm.conf:5: MailProg names /etc/passwd, which cannot be run"),
        ("warning", "slurm.conf:1: Epilog names /no/such/*, which does not exist"),
    ];
    assert!(ran.code == 1 && ran.out.lines().count() > expected.len(), "{ran:?}");
    for (line, (verdict, text)) in ran.out.lines().zip(expected) {
        assert!(line.starts_with(verdict) && line.contains(text), "{}", ran.out);
    }
}

fn a_loss_must_be_accepted_and_never_stops_a_start() {
    let cluster = Cluster::start();
    cluster.sh("printf 'MCSPlugin=mcs/user\\nKillWait=7\\n' >>slurm.conf");
    let kill_wait = || cluster.sh("scontrol show config | awk '/^KillWait/ {print $3}'");
    let before = kill_wait();
    let restart = "muster down; muster up --conf slurm.conf";
    for command in ["muster config apply", "scontrol reconfigure", restart] {
        let ran = cluster.run(command);
        assert!(ran.code == 1 && ran.err.contains("MusterIgnore=MCSPlugin"), "{ran:?}");
        assert_eq!((kill_wait(), cluster.sh("srun -N2 echo")), (before.clone(), String::new()));
    }
    cluster.sh("muster down; muster up; echo MusterIgnore=MCSPlugin >>slurm.conf");
    assert!(cluster.sh("scontrol reconfigure").contains("MusterIgnore (null) -> MCSPlugin"));
    assert_eq!(kill_wait(), "7");
}

fn a_partition_keeps_its_state_if_the_file_asks() {
    let cluster = Cluster::with_settings("ReconfigFlags=KeepPartState\nDisableRootJobs=YES");
    let shown = || {
        let keys = "AllocNodes|DisableRootJobs|ExclusiveUser|MaxCPUsPerNode|ReqResv|State";
        cluster.sh(&format!("scontrol show partition main | grep -owE '({keys})=\\S+' | xargs"))
    };
    cluster
        .sh("scontrol update PartitionName=main State=DRAIN AllocNodes=a1,a2 DisableRootJobs=NO \
         ExclusiveUser=YES MaxCPUsPerNode=1 ReqResv=YES");
    assert_eq!(
        shown(),
        "AllocNodes=a[1-2] DisableRootJobs=NO ExclusiveUser=YES MaxCPUsPerNode=1 ReqResv=YES State=DRAIN"
    );
    let said = cluster.sh("scontrol reconfigure");
    assert!(
        said.contains("because of ReconfigFlags: PartitionName=main: State DRAIN -> UP"),
        "{said}"
    );
    assert_eq!(
        shown(),
        "AllocNodes=ALL DisableRootJobs=YES ExclusiveUser=NO MaxCPUsPerNode=UNLIMITED ReqResv=NO State=DRAIN"
    );
    cluster.sh("scontrol update PartitionName=main State=DOWN");
    assert!(shown().ends_with("State=DOWN"));
    cluster.sh("sed -i /ReconfigFlags/d slurm.conf; scontrol reconfigure");
    assert!(shown().ends_with("State=UP"));
}

fn only_active_features_meet_a_constraint() {
    let cluster = Cluster::start();
    cluster.sh("scontrol update NodeName=n1 AvailableFeatures=a,b ActiveFeatures=a
                scontrol update NodeName=n2 Features=b");
    assert_eq!(cluster.sh("sinfo -h -n n1 -o '%f %b'"), "a,b a");
    assert_eq!(cluster.sh("srun -C b printenv SLURMD_NODENAME"), "n2");
    assert_eq!(cluster.sh("srun -C a printenv SLURMD_NODENAME"), "n1");
    cluster.sh("scontrol update NodeName=n2 ActiveFeatures=");
    let ran = cluster.run("srun -C b true");
    assert!(ran.err.contains("Requested node configuration is not available"), "{ran:?}");
}

fn a_change_by_name_says_when_it_is_refused() {
    let cluster = Cluster::start();
    let job = cluster.submit("-H -J twin -t 5 --wrap true");
    let array = cluster.submit("-H -J twin -t 5 -a 1-3 --wrap true");
    cluster.submit("-H -J other -t 5 --wrap true");
    let ran = cluster.run("scontrol update JobName=twin Partition=nowhere");
    assert_eq!(ran.code, 1);
    assert!(
        ran.err.contains(&format!("Invalid partition name specified for job {job}")),
        "{ran:?}"
    );
    assert!(ran.err.contains(&format!("{array}_1-3: Invalid partition name")), "{ran:?}");
    cluster.sh("scontrol update JobName=twin TimeLimit-=1");
    assert_eq!(cluster.sh("squeue -h -S i -o '%j %l'"), "twin 4:00\ntwin 4:00\nother 5:00");
    let ran = cluster.run("scontrol update JobName=nobody TimeLimit=1");
    assert!(ran.code == 1 && ran.err.contains("No jobs with name 'nobody'"), "{ran:?}");
}

fn the_files_beside_the_main_one_act() {
    let cluster = Cluster::start();
    let job = cluster.submit("-H -J held --wrap true");
    let ran = cluster.run_as(NOBODY, "scontrol release JobName=held");
    assert!(ran.code == 1 && ran.err.contains(&format!("for job {job}")), "{ran:?}");
    let ran = cluster.run_as(NOBODY, "scontrol reconfigure");
    assert_eq!(
        (ran.code, &*ran.out, &*ran.err),
        (1, "", "slurm_reconfigure error: Invalid user id")
    );
    let seen = || {
        let script = "sacct -anX -o JobName; muster log show --kind node_registered | head -n1";
        cluster.run_as(NOBODY, script).out.lines().count()
    };
    assert_eq!(seen(), 2);

    let said =
        cluster.sh("printf 'StoragePass=swordfish\\nPrivateData=events,jobs\\n' >slurmdbd.conf
         printf 'ConstrainCores=yes\\nConstrainDevices=yes\\n' >cgroup.conf
         muster config apply 2>&1");
    assert!(said.contains("Turns off the limit on jobs' memory."), "{said}");
    assert!(!said.contains("CPUs") && !said.contains("swordfish"), "{said}");
    assert_eq!(seen(), 0);
    assert_eq!(cluster.sh("scontrol show config | awk '/^ConstrainRAM/ {print $3}'"), "no");
    assert_eq!(cluster.run("grep -rq swordfish $MUSTER_DIR/ctl?").code, 1);
}

fn the_configurators_file_runs_a_python_job() {
    let cluster = Cluster::with_conf(CONFIGURATOR);
    let report = cluster.sh("muster config check slurm.conf");
    assert!(!report.contains("unsupported") && report.contains("Enforced: CPUs.\n"), "{report}");
    let script = "#!/bin/sh\nsrun python3 -c 'print(len(b\"x\" * (64 << 20)))'\n";
    fs::write(cluster.path("job.sh"), script).unwrap();
    let job = cluster.submit("-o out job.sh");
    cluster.wait_state(&job, "COMPLETED");
    assert_eq!(cluster.read("out"), "67108864");
}

fn with_a_default_mpi_plain_srun_makes_one_world() {
    let cluster = Cluster::with_conf(&format!("{CONFIGURATOR}MpiDefault=pmi2\n"));
    fs::write(cluster.path("sum.c"), crate::jobs::steps_mpi::PROGRAM).unwrap();
    cluster.sh("mpicc.mpich sum.c -o mpi_program; touch start finish");
    let job = cluster.submit("-N2 -o out --wrap 'UCX_TLS=self,sm srun ./mpi_program'");
    cluster.wait_state(&job, "COMPLETED");
    assert_eq!(cluster.sh("sort out"), "0 of 2: 1\n1 of 2: 1");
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
