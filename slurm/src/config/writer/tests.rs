//! Exports sample configurations, and reads them back.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use super::*;
use crate::config::tests::{SITE, parse_files};
use crate::config::{parse_alone, set_source};

/// Each sample is its files, `slurm.conf` first. Between them they set every field of `Config`.
const SAMPLES: &[&[(&str, &str)]] = &[
    &[(MAIN_FILE, SITE)],
    &[(MAIN_FILE, include_str!("../../../../tests/conformance/cluster.conf"))],
    &[(MAIN_FILE, include_str!("../../../../tests/conformance/placement/cluster.conf"))],
    &[(MAIN_FILE, include_str!("../../../../tests/conformance/threads/cluster.conf"))],
    &[(MAIN_FILE, include_str!("../../../../bench/race/cluster.conf"))],
    &[(MAIN_FILE, MOST), ("cgroup.conf", CGROUP), ("gres.conf", GRES), ("topology.conf", TREE)],
    &[(MAIN_FILE, THE_REST), ("topology.conf", "BlockName=b Nodes=n[1-2]\nBlockSizes=2")],
    &[(MAIN_FILE, "NodeName=n1\nScriptRetention=UNLIMITED\nJobAcctGatherParams=OverMemoryKill")],
    &[(MAIN_FILE, POLICY), (lua::FILE_NAME, "require 'site.rules'"), ("site/rules.lua", "x = 1")],
    &[(MAIN_FILE, CLOUD)],
    &[(MAIN_FILE, PRIVATE), (job_container::FILE_NAME, PRIVATE_DIRS)],
];

const MOST: &str = r#"ClusterName=lab FirstJobId=7 MaxJobCount=9 MinJobAge=8 KillWait=7
UnkillableStepTimeout=99 SlurmdTimeout=5 ReturnToService=2 DefMemPerCPU=10 MaxMemPerCPU=20
MaxBatchRequeue=2 AccountingStorageEnforce=limits,qos,wckeys EnforcePartLimits=ALL TrackWCKey=yes
SlurmdParameters=config_overrides PropagateResourceLimitsExcept=CORE RequeueExit=1-3,7 RequeueExitHold=9
SchedulerParameters=kill_invalid_depend,nohold_on_prolog_fail,enable_user_top,max_switch_wait=4,bf_job_part_count_reserve=3
Licenses=solver:3,mesh@db:2 PriorityFlags=MAX_TRES PriorityFavorSmall=yes PriorityWeightAge=1
PriorityWeightAssoc=2 PriorityWeightFairShare=3 PriorityWeightJobSize=4 PriorityWeightPartition=5
PriorityWeightQOS=6 PreemptType=preempt/qos PreemptMode=CANCEL DisableRootJobs=yes SlurmUser=slurm
PrivateData=jobs,usage,users,reservations,events ReconfigFlags=KeepPartInfo,KeepPartState
MailProg=/bin/mail MailDomain=example.org SubmitFilter=/bin/filter HeadProgram=/bin/head
Witnesses=https://a.example.org/w,http://[::1]:6830 WitnessInterval=3
SuspectAvoidWidth=8 SuspectDrainLimit=2 SuspectInterval=30
ScriptRetention=90-0 CertificateLifetime=2-0 JobAcctGatherFrequency=task=9 MusterUserStorage=2G
Prolog=first Prolog="/etc/two words/*" Epilog=/etc/a\#b Epilog=/etc/c\\d PrologEpilogTimeout=30
TaskProlog=/bin/a TaskEpilog=/bin/b HealthCheckProgram=/bin/c HealthCheckInterval=60 HealthCheckNodeState=IDLE
PrologFlags=DeferBatch,ForceRequeueOnFail,RunInJob,Serial,NoHold MpiDefault=pmix PmixLibrary=/lib/pmix.so
KillOnBadExit=1 WaitTime=3 LaunchParameters=use_interactive_step InteractiveStepOptions="--pty sh"
SelectTypeParameters=CR_Socket_Memory,CR_ONE_TASK_PER_CORE,CR_CORE_DEFAULT_DIST_BLOCK,CR_Pack_Nodes,ENFORCE_BINDING_GRES
AllowSpecResourcesUsage=yes TaskPlugin=task/affinity,task/cgroup DefCpuPerGPU=2 DefMemPerGPU=30
TaskPluginParam=cores,autobind=threads,Verbose,OOMKillStep TopologyPlugin=topology/tree
TopologyParam=TopoOptional MusterIgnore=SwitchType,Gres=mps
NodeName=z9,a[01-02] CPUs=4 RealMemory=900 TmpDisk=5 Weight=3 Features=CLUSTER,b NodeAddr=10.0.0.[1-3] NodeHostname=h[1-3]
NodeName=g1 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=99 CoreSpecCount=1 MemSpecLimit=9 \
    Gres=gpu:old:1,gpu:new:2,shard:6,fpga:x:2,disk:no_consume:4G,net:fast:no_consume:2 CpuBind=core \
    State=DRAIN Reason="bad fan \#2"
NodeName=g[2-4] CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=DRAIN MaxTime=90 DefaultTime=5 MinNodes=1 MaxNodes=2 \
    DefMemPerCPU=100 MaxMemPerCPU=200 PriorityTier=2 PriorityJobFactor=3 Hidden=YES RootOnly=YES \
    OverSubscribe=EXCLUSIVE TRESBillingWeights="CPU=1,Mem=0.5G" PreemptMode=REQUEUE GraceTime=4 QOS=high \
    AllowAccounts=a AllowGroups=g AllowQos=q ExclusiveUser=YES ReqResv=YES AllocNodes=l[1-2] \
    DisableRootJobs=NO MaxCPUsPerNode=2 CpuBind=socket DefCpuPerGPU=1 DefMemPerGPU=2
PartitionName=empty DenyAccounts=a DenyQos=q DisableRootJobs=YES
"#;
const CGROUP: &str = "ConstrainCores=yes ConstrainRAMSpace=yes ConstrainSwapSpace=yes
AllowedRAMSpace=101.5 AllowedSwapSpace=0.0001 MaxRAMPercent=98 MaxSwapPercent=7 MinRAMSpace=40";
const GRES: &str = "NodeName=g1 Name=gpu Type=new File=/dev/nvidia[0-1] Cores=2-3 AutoDetect=nvml
NodeName=g1 Name=gpu Type=old MultipleFiles=/dev/nvidia7,/dev/caps/[3-4]
NodeName=g1 Name=shard File=/dev/nvidia0 Count=6
NodeName=g2 AutoDetect=rsmi
NodeName=g3 Name=gpu Flags=intel_gpu_env,opencl_env AutoDetect=off";
const TREE: &str = "SwitchName=s1 Nodes=a[01-02] LinkSpeed=9\nSwitchName=top Switches=s1";
const THE_REST: &str = "NodeName=n[1-2] State=FUTURE
SelectType=select/linear SchedulerType=sched/builtin TaskPlugin=task/none PriorityType=priority/basic
PriorityDecayHalfLife=0 AccountingStoreFlags=job_env HealthCheckNodeState=ALLOC PrologFlags=Alloc
ReturnToService=0 JobRequeue=0 PropagateResourceLimits=NONE TopologyPlugin=topology/block";
const POLICY: &str = "NodeName=n[1-2] Gres=gpu:1
ContainerParameters=container_scope=global,execute_entrypoint=1,data_path=/scratch,cdi_path=/opt/cdi
JobSubmitPlugins=lua JobSubmitGresPrefix=gres: UsePAM=1 MusterLoginNodes=n2 ScronParameters=enable,explicit_scancel
MpiParams=ports=12000-12999,disable_slurm_hydra_bootstrap OverTimeLimit=5 ResvOverRun=UNLIMITED CompleteWait=3
SchedulerParameters=bf_window=60,bf_max_job_test=9,bf_max_job_user=8,bf_max_job_assoc=7,bf_max_job_part=6,\\
bf_max_job_user_part=5,bf_max_job_start=4,bf_max_job_array_resv=3,bf_min_age_reserve=2,bf_min_prio_reserve=1,\\
expedite_keep_time=90,no_expedite,max_array_tasks=10,max_script_size=999,assoc_limit_stop,reduce_completing_frag
PriorityFlags=ACCRUE_ALWAYS,SMALL_RELATIVE_TO_TIME,CALCULATE_RUNNING,DEPTH_OBLIVIOUS,NO_FAIR_TREE,INCR_ONLY,\\
MAX_TRES_GRES,NO_NORMAL_ALL PriorityWeightTRES=CPU=10,GRES/gpu=20 FairShareDampeningFactor=4
CreditNodeFailures=YES
PriorityUsageResetPeriod=MONTHLY PrologSlurmctld=/bin/a PrologSlurmctld=/bin/b EpilogSlurmctld=/bin/c
JobCompType=jobcomp/script JobCompLoc=/bin/d
PartitionName=p Nodes=ALL OverTimeLimit=2 IdleGpuWarnTime=0:90 IdleGpuCancelTime=1-0";
const PRIVATE: &str = "NodeName=n[1-12]\nJobContainerType=tmpfs X11Parameters=home_xauthority";
const PRIVATE_DIRS: &str = "AutoBasePath=true Shared=true CloneNSScript_Wait=3 CloneNSEpilog_Wait=4
BasePath=\"/local disk/%n\" Dirs=/tmp,/var/tmp InitScript=/bin/a CloneNSScript=/bin/b CloneNSEpilog=/bin/c
NodeName=n[2-11] BasePath=none Shared=false";
const CLOUD: &str = "NodeName=c[1-4] State=CLOUD Features=spot
NodeSet=cheap Feature=spot
MaxNodeCount=9 MusterLoginNodes=ALL ResumeProgram=/bin/a SuspendProgram=/bin/b ResumeFailProgram=/bin/c
RebootProgram=/bin/d ResumeRate=5 SuspendRate=6 ResumeTimeout=7 SuspendTimeout=8 SuspendTime=9
SuspendExcNodes=c[1-2]:1,c3 SuspendExcParts=kept SuspendExcStates=DOWN SuspectDrainLimit=5%
SlurmctldParameters=idle_on_node_suspend,reboot_from_controller,node_reg_mem_percent=90
PartitionName=kept Nodes=ALL
PartitionName=spot Nodes=cheap SuspendTime=1 ResumeTimeout=2 SuspendTimeout=3 PowerDownOnIdle=YES";

/// The fields that no file sets.
const NOT_OF_FILES: [&str; 6] = [
    // The file's own path, and its host's time zone.
    ".source",
    ".usage_reset.offsets",
    // `scontrol` sets these.
    ".nodes.available_features",
    ".nodes.is_dynamic",
    // A licence has no type, and only a partition has `PowerDownOnIdle`.
    ".licenses.model",
    ".power.times.powers_down_on_idle",
];

fn read(files: &[(impl AsRef<str>, impl AsRef<[u8]>)]) -> Config {
    let files = Vec::from_iter(files.iter().map(|(name, text)| (name.as_ref(), text.as_ref())));
    let mut config = parse_files(&files).unwrap_or_else(|error| panic!("{error}")).config;
    set_source(&mut config, Path::new("/etc/slurm.conf"));
    config
}

#[test]
fn every_sample_reads_back_the_same() {
    for sample in SAMPLES {
        let config = read(sample);
        assert_eq!(read(&export(&config)), config, "{}", write(&config));
    }
}

#[test]
fn the_samples_set_every_field() {
    fn visit(value: &Value, path: &str, all: &mut BTreeSet<String>, set: &mut BTreeSet<String>) {
        all.insert(path.into());
        let is_set = match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, it)| visit(it, &format!("{path}.{name}"), all, set));
                true
            }
            Value::Array(entries) => {
                entries.iter().for_each(|entry| visit(entry, path, all, set));
                !entries.is_empty()
            }
            other => !(other.is_null() || *other == false || *other == 0 || *other == ""),
        };
        set.extend(is_set.then(|| path.to_owned()));
    }
    let mut all = BTreeSet::new();
    let mut set = BTreeSet::from(NOT_OF_FILES.map(String::from));
    for sample in SAMPLES {
        visit(&serde_json::to_value(read(sample)).unwrap(), "", &mut all, &mut set);
    }
    let unset = Vec::from_iter(all.difference(&set));
    assert!(unset.is_empty(), "set these in a sample, to show that they are exported: {unset:?}");
}

#[test]
fn a_dynamic_node_is_written_as_the_command_that_makes_it() {
    let declared = read(&[(MAIN_FILE, CLOUD)]);
    let mut running = declared.clone();
    let made = NodeConfig { name: "d1".into(), is_dynamic: true, ..declared.nodes[0].clone() };
    running.nodes.push(made);
    running.partitions.iter_mut().for_each(|it| it.nodes.push("d1".into()));
    assert!(write(&running).contains("\n# scontrol create NodeName=d1 "));
    let mut again = read(&export(&running));
    assert_eq!(again, declared);
    crate::config::keep_dynamic(&running, &mut again);
    assert_eq!(again, running);
}

#[test]
fn nodes_that_are_alike_share_a_line() {
    let config = parse_alone(MAIN_FILE, "NodeName=n[1-3] CPUs=4\nNodeName=g1").unwrap().config;
    let written = write(&config);
    assert!(written.contains("NodeName=n[1-3] CPUs=4 "), "{written}");
    assert_eq!(parse_alone(MAIN_FILE, &written).unwrap().config, config);
}
