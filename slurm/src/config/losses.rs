//! The cluster-wide settings of `slurm.conf` that Muster does not act on, and what is lost with each.

use muster_proto::v1::{Config, PreemptType};

use super::draft::Draft;
use super::unbuilt::{Unbuilt, changes, met, not_needed, restricts, warns};
use crate::limits::SCRIPT_BYTES;

pub const BINDING: &str = "tasks are not bound within their job's CPUs";
pub const GPU_DEFAULTS: &str = "a job's CPUs and memory do not follow from its GPUs";
pub const LEAST_LOADED: &str = "jobs would be packed onto nodes, not spread over the least loaded";
pub const OVER_TIME: &str = "jobs end at their time limit";
pub const POWER: &str = "nodes are never powered up or down";
pub const SUSPENSION: &str = "no job would be suspended to make room for another";
pub const TOPOLOGY: &str = "nodes are chosen without regard to the network";
pub const WHOLE_SOCKETS: &str = "jobs get whole cores, not whole sockets";

pub fn never_preempts(config: &Config, _: &Draft, _: &str) -> bool {
    config.preempt_type() == PreemptType::None
}

/// The number in an option such as `max_array_tasks=1000`.
fn amount(option: &str) -> Option<u64> {
    option.split_once('=')?.1.parse().ok()
}

pub const CLUSTER: &[Unbuilt] = &[
    restricts(
        "AccountingStorageEnforce=all|wckeys",
        "jobs would be admitted without a valid wckey",
    ),
    restricts("CliFilterPlugins", "the site's filter would neither amend nor refuse any command"),
    restricts("FrontendName", "scripts would run on compute nodes, for any user"),
    restricts("JobContainerType NamespaceType", "jobs would share /tmp and /dev/shm"),
    restricts(
        "JobSubmitPlugins",
        "the site's plugins would neither amend nor refuse any job; a SubmitFilter can take their place",
    ),
    restricts("MCSPlugin", "jobs with different security labels would share nodes"),
    restricts("PrivateData=all|nodes|partitions", "every user would see nodes and partitions"),
    restricts("SchedulerParameters=max_array_tasks", "only MaxArraySize would limit an array")
        .unless(|config, _, option| amount(option) >= Some(config.max_array_size.into())),
    restricts("SchedulerParameters=max_script_size", "a script could have 4 MiB, and no more")
        .unless(|_, _, option| amount(option) == Some(SCRIPT_BYTES as u64)),
    restricts("UsePAM", "PAM would neither refuse jobs nor set their limits"),
    restricts("VSizeFactor", "virtual memory would not be limited")
        .unless(|_, draft, _| !draft.plugins.polls_memory),
    changes("BurstBufferType", "no burst buffer would be made, and no file staged"),
    changes("CpuFreqDef GpuFreqDef", "steps would run at whatever frequency the node has"),
    changes("JobFileAppend", "a job would overwrite its output files, not append to them"),
    changes(
        "LaunchParameters=enable_nss_slurm",
        "a job's user and groups would have names only where the node's own name service has them",
    ),
    changes("LaunchParameters=disable_send_gids", "a job would not take its groups from its node"),
    changes("LaunchParameters=cray_net_exclusive SwitchType", "no network would be set up for a job"),
    changes("MpiDefault", "srun would start the tasks of an MPI program as separate worlds"),
    changes("NodeFeaturesPlugins", "no node would be rebooted into the features that a job asks for"),
    changes("PreemptMode=SUSPEND|GANG", SUSPENSION).unless(never_preempts),
    changes("PreemptMode=WITHIN", "no job would displace another of its own QOS")
        .unless(|config, _, _| config.preempt_type() != PreemptType::Qos),
    changes("PreemptParameters=min_exempt_priority", "jobs of any priority would be displaced")
        .unless(never_preempts),
    changes("PreemptParameters=reclaim_licenses", "no job would be displaced for its licences")
        .unless(never_preempts),
    changes("PreemptParameters=send_user_signal", "a displaced job would not get its --signal")
        .unless(never_preempts),
    changes("PrEpPlugins TaskPlugin SelectType", "Muster cannot load this plugin"),
    changes("PrioritySiteFactorPlugin", "priorities would lack the site's factor"),
    changes("PropagatePrioProcess", "tasks would not take the nice value of their submitter"),
    changes("ResvEpilog ResvProlog SrunEpilog SrunProlog", "the program would not run"),
    changes("SallocDefaultCommand", "salloc would start a shell on the host where it is run"),
    changes("SchedulerParameters=extra_constraints", "--extra would not choose nodes"),
    changes("SchedulerParameters=spec_cores_first", "CoreSpecCount would keep the last cores")
        .unless(|config, _, _| config.nodes.iter().all(|node| node.system_cpus.is_empty())),
    changes("SelectTypeParameters=CR_LLN", LEAST_LOADED),
    changes("SelectTypeParameters=CR_Pack_Nodes", "a step's tasks would be spread over its nodes"),
    changes("TopologyPlugin", "nodes would be chosen without regard to the network"),
    warns(
        "AccountingStorageEnforce=nojobs|nosteps AccountingStoreFlags",
        "every job and step is recorded in full",
    ),
    warns(
        "AccountingStorageTRES AcctGatherEnergyType AcctGatherFilesystemType AcctGatherInfinibandType
         AcctGatherInterconnectType AcctGatherProfileType ExtSensorsType",
        "it is not measured",
    ),
    warns("AllowSpecResourcesUsage", "no job may use the cores that are kept for the system"),
    warns("BcastExclude BcastParameters SbcastParameters", "there is no sbcast"),
    warns("CliFilterPlugins=syslog|cli_filter/syslog", "submissions are in the log, not in syslog"),
    warns("CompleteWait", "jobs start while others are completing"),
    warns("DefCpuPerGPU DefMemPerGPU", GPU_DEFAULTS),
    warns("EpilogSlurmctld PrologSlurmctld UnkillableStepProgram", "the program does not run"),
    warns("EpilogTimeout PrologTimeout", "PrologEpilogTimeout limits both"),
    warns(
        "FairShareDampeningFactor PriorityFlags PriorityWeightTRES",
        "priorities are worked out without it",
    ),
    warns("FastSchedule=2", "SlurmdParameters=config_overrides takes its place"),
    warns("FederationParameters", "there are no federations"),
    warns("HealthCheckNodeState", "the health check runs on drained nodes too"),
    warns(
        "InteractiveStepOptions LaunchParameters=use_interactive_step",
        "salloc starts its shell on the host where it is run",
    ),
    warns("JobAcctGatherParams", "MaxRSS counts shared pages in full"),
    warns(
        "JobCompType JobSubmitPlugins=logging|job_submit/logging",
        "jobs are recorded only in the log",
    ),
    warns("LaunchParameters MpiParams", "tasks start as they do without it"),
    warns("MinJobAge", "squeue shows an ended job for 300 s"),
    warns("MpiDefault=pmix", "an MPI program needs srun --mpi=pmi2, or mpirun"),
    warns("OverTimeLimit", OVER_TIME),
    warns("PreemptExemptTime", "a job can be displaced as soon as it has started"),
    warns("PreemptParameters", "the jobs to displace are chosen as they are without it"),
    warns("PriorityUsageResetPeriod", "usage only decays"),
    warns("PrologFlags=X11 X11Parameters", "there is no --x11"),
    warns("RebootProgram", "there is no scontrol reboot"),
    warns(
        "PowerPlugin PrivateData=cloud ReconfigFlags ResumeFailProgram ResumeProgram SuspendProgram
         SuspendTime",
        POWER,
    ),
    warns("ResvOverRun", "a job ends with its reservation"),
    warns("SchedulerParameters", "jobs are scheduled as they are without it"),
    warns("ScronParameters", "there is no scrontab"),
    warns("SelectTypeParameters=CR_Socket|CR_Socket_Memory", WHOLE_SOCKETS),
    warns("SelectTypeParameters=CR_ONE_TASK_PER_CORE", "each thread of a core can get a task"),
    warns(
        "SelectTypeParameters=CR_CORE_DEFAULT_DIST_BLOCK|ENFORCE_BINDING_GRES|LL_SHARED_GRES
         SelectTypeParameters=MULTIPLE_SHARING_GRES_PJ|ONE_TASK_PER_SHARING_GRES",
        "cores and GPUs are chosen as they are without it",
    ),
    warns("SlurmctldParameters=node_reg_mem_percent", "a node needs all of its RealMemory"),
    warns("SlurmctldParameters=user_resv_delete", "only operators delete reservations"),
    warns("SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg", "a failover runs no program"),
    warns(
        "SlurmdParameters=l3cache_as_socket|numa_node_as_socket",
        "a machine's sockets are its packages",
    ),
    warns("TaskPluginParam", BINDING),
    warns("TopologyPlugin=topology/block|topology/tree TopologyParam", TOPOLOGY),
    warns("TrackWCKey", "a wckey is only a label of its job"),
    not_needed(
        "AccountingStorageBackupHost AccountingStorageExternalHost AccountingStorageHost
         AccountingStorageLoc AccountingStorageParameters AccountingStoragePass AccountingStoragePort
         AccountingStorageType AccountingStorageUser AccountingStoreJobComment AuthAltParameters
         AuthAltTypes AuthInfo AuthType BackupAddr BackupController BatchStartTimeout CacheGroups
         CertgenParameters CertgenType CertmgrParameters CertmgrType CommunicationParameters
         ControlAddr ControlMachine CoreSpecPlugin CredType CryptoType DataParserParameters DebugFlags
         DependencyParameters EioTimeout EpilogMsgTime FastSchedule GetEnvTimeout GroupUpdateForce
         GroupUpdateTime HashPlugin JobAcctGatherType JobCredentialPrivateKey
         JobCredentialPublicCertificate KeepAliveTime LaunchType LogTimeFormat MaxDBDMsgs MaxJobId
         MaxNodeCount MessageTimeout PluginDir ProctrackType RoutePlugin SchedulerPort SlurmctldAddr
         SlurmctldDebug SlurmctldHost SlurmctldLogFile SlurmctldParameters SlurmctldPidFile
         SlurmctldPlugstack SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdDebug
         SlurmdLogFile SlurmdParameters SlurmdPidFile SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug
         SlurmdUser SlurmSchedLogFile SlurmSchedLogLevel SrunPortRange StateSaveLocation TCPTimeout
         TLSParameters TLSType TmpFS TreeWidth
         LaunchParameters=lustre_no_flush|mpir_use_nodeaddr|send_gids|slurmstepd_memlock
         LaunchParameters=slurmstepd_memlock_all|ulimit_pam_adopt MpiParams=ports
         TaskPluginParam=SlurmdOffSpec TopologyParam=RoutePart|RouteTree",
    ),
    // Each only tunes another setting, which has a row of its own.
    not_needed(
        "AcctGatherNodeFreq BurstBufferParameters CliFilterParameters CpuFreqGovernors ExtSensorsFreq
         JobCompHost JobCompLoc JobCompParams JobCompPass JobCompPort JobCompUser MCSParameters
         PowerParameters PrEpParameters PriorityParameters PrioritySiteFactorParameters ResumeRate
         ResumeTimeout SchedulerTimeSlice SuspendExcNodes SuspendExcParts SuspendExcStates SuspendRate
         SuspendTimeout SwitchParameters LaunchParameters=batch_step_set_cpu_freq",
    ),
    // These only pace Slurm's own loops, or concern what it does while nodes boot.
    not_needed(
        "SchedulerParameters=batch_sched_delay|bb_array_stage_cnt|bf_continue|bf_interval|bf_max_time
         SchedulerParameters=bf_node_space_size|bf_resolution|bf_window_linear|bf_yield_interval
         SchedulerParameters=bf_yield_sleep|build_queue_timeout|correspond_after_task_cnt
         SchedulerParameters=default_queue_depth|defer|defer_batch|enable_job_state_cache|Ignore_NUMA
         SchedulerParameters=max_depend_depth|max_rpc_cnt|max_sched_time|max_submit_line_size
         SchedulerParameters=no_backup_scheduling|partition_job_depth|salloc_wait_nodes
         SchedulerParameters=sbatch_wait_nodes|sched_interval|sched_max_job_start|sched_min_interval
         SchedulerParameters=step_retry_count|step_retry_time",
    ),
    warns("SchedulerParameters=bf_interval=-1", "SchedulerType=sched/builtin turns off backfill"),
    met("AcctGatherEnergyType=acct_gather_energy/none AcctGatherProfileType=acct_gather_profile/none
         AcctGatherFilesystemType=acct_gather_filesystem/none
         AcctGatherInfinibandType=acct_gather_infiniband/none
         AcctGatherInterconnectType=acct_gather_interconnect/none AllowSpecResourcesUsage=NO|FALSE|0
         BurstBufferType=burst_buffer/none CliFilterPlugins=none|cli_filter/none CompleteWait=0
         CpuFreqDef=Unknown DefCpuPerGPU=0 DefMemPerGPU=0 ExtSensorsType=ext_sensors/none
         FairShareDampeningFactor=1 JobCompType=jobcomp/none JobContainerType=job_container/none
         JobFileAppend=NO|FALSE|0 JobSubmitPlugins=none|job_submit/none
         MCSPlugin=mcs/none NamespaceType=namespace/none OverTimeLimit=0 PlugStackConfig
         PowerPlugin=power/none PreemptExemptTime=0|-1|00:00:00 PrEpPlugins=script|prep/script
         PrioritySiteFactorPlugin=site_factor/none PriorityUsageResetPeriod=NONE
         PropagatePrioProcess=0 ResvOverRun=0 SchedulerParameters=disable_job_shrink
         SlurmdParameters=allow_ecores SuspendTime=-1|INFINITE|NONE SwitchType=switch/none
         TopologyPlugin=topology/none|topology/default|topology/flat TrackWCKey=NO|FALSE|0
         UsePAM=NO|FALSE|0 VSizeFactor=0"),
];
