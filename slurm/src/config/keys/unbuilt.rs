//! The cluster-wide settings of Slurm 22.05 to 25.11 that Muster does not act on, and the files that
//! it does not read.

use muster_proto::v1::PreemptType;

use super::losses::{LEAST_LOADED, SUSPENSION, TOPOLOGY, never_preempts};
use crate::config::table::unbuilt::{
    FinalSettings, UnbuiltRule, changes, met, not_needed, restricts, warns,
};

/// The files that Slurm reads if they are beside `slurm.conf`, though no key names them.
pub static UNREAD_FILES: [(&str, UnbuiltRule); 2] = [
    ("resources.yaml", restricts("", "no job would be limited by its hierarchical resources")),
    ("topology.yaml", changes("", TOPOLOGY)),
];

/// Each rule says what is lost without its settings.
pub const UNBUILT: &[UnbuiltRule] = &[
    restricts("CliFilterPlugins", "the site's filter would neither amend nor refuse any command"),
    restricts("FrontendName", "scripts would run on compute nodes, for any user"),
    restricts("JobContainerType NamespaceType", "jobs would share /tmp and /dev/shm"),
    restricts(
        "JobSubmitPlugins",
        "the site's plugins would neither amend nor refuse any job; a job_submit.lua or a SubmitFilter can take their place",
    ),
    restricts("MCSPlugin", "jobs with different security labels would share nodes"),
    restricts("PrivateData=all|nodes|partitions", "every user would see nodes and partitions"),
    restricts("SlurmctldParameters=max_powered_nodes", "any number of nodes could be powered up"),
    restricts("VSizeFactor", "virtual memory would not be limited")
        .unless(|settings, _| !settings.polls_memory),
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
    changes("PreemptMode=SUSPEND|ON|GANG", SUSPENSION).unless(never_preempts),
    changes("PreemptMode=WITHIN", "no job would displace another of its own QOS")
        .unless(|FinalSettings { config, .. }, _| config.preempt_type() != PreemptType::Qos),
    changes("PreemptMode=PRIORITY", "a job would displace jobs whose priority is higher than its own")
        .unless(never_preempts),
    changes("PreemptParameters=min_exempt_priority", "jobs of any priority would be displaced")
        .unless(never_preempts),
    changes("PreemptParameters=reclaim_licenses", "no job would be displaced for its licences")
        .unless(never_preempts),
    changes(
        "PreemptParameters=send_user_signal SlurmctldParameters=preempt_send_user_signal",
        "a displaced job would not get its --signal",
    )
    .unless(never_preempts),
    changes("PrEpPlugins TaskPlugin SelectType", "Muster cannot load this plugin"),
    changes("PrioritySiteFactorPlugin", "priorities would lack the site's factor"),
    changes("PropagatePrioProcess", "tasks would not take the nice value of their submitter"),
    changes("ResvEpilog ResvProlog SrunEpilog SrunProlog", "the program would not run"),
    changes("SallocDefaultCommand", "salloc would start a shell on the host where it is run"),
    changes("SchedulerParameters=extra_constraints", "--extra would not choose nodes"),
    changes("SchedulerParameters=spec_cores_first", "CoreSpecCount would keep the last cores")
        .unless(|FinalSettings { config, .. }, _| config.nodes.iter().all(|node| node.system_cpus.is_empty())),
    changes(
        "SchedulerParameters=time_min_as_soft_limit",
        "a job with --time-min could be ended before its --time",
    ),
    changes("SelectTypeParameters=CR_LLN", LEAST_LOADED),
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
    warns("BcastExclude BcastParameters SbcastParameters", "files are sent as they are without it"),
    warns("CliFilterPlugins=syslog|cli_filter/syslog", "submissions are in the log, not in syslog"),
    warns("UnkillableStepProgram", "the program does not run"),
    warns("EpilogTimeout PrologTimeout", "PrologEpilogTimeout limits both"),
    warns("FastSchedule=2", "SlurmdParameters=config_overrides takes its place"),
    warns("FederationParameters", "there are no federations"),
    warns("HealthCheckNodeState", "the health check runs on drained nodes too"),
    warns("HealthCheckNodeState=START_ONLY", "HealthCheckInterval=0 takes its place"),
    warns("JobAcctGatherParams", "MaxRSS counts shared pages in full"),
    warns(
        "JobCompType JobSubmitPlugins=logging|job_submit/logging",
        "jobs are recorded only in the log",
    ),
    warns("LaunchParameters", "tasks start as they do without it"),
    warns("MetricsType", "Muster has metrics of its own, under other names"),
    warns("MinJobAge", "squeue shows an ended job for 300 s"),
    warns("PowerPlugin", "the power of nodes is not capped"),
    warns("PreemptExemptTime", "a job can be displaced as soon as it has started"),
    warns("PreemptParameters", "the jobs to displace are chosen as they are without it"),
    warns("PriorityFlags", "Slurm has no such flag either"),
    warns("X11Parameters", "displays are forwarded as they are without it"),
    warns("ReconfigFlags", "the file replaces what scontrol has changed"),
    warns("SchedulerParameters", "jobs are scheduled as they are without it"),
    warns(
        "SchedulerParameters=allow_zero_lic|ignore_constraint_validation|ignore_prefer_validation",
        "a job is refused if it asks for what the cluster lacks",
    ),
    warns("SchedulerParameters=max_script_size", "a script has 4 MiB at most"),
    warns(
        "SchedulerParameters=preempt_reorder_count|preempt_strict_order|preempt_youngest_first",
        "the jobs to displace are chosen as they are without it",
    )
    .unless(never_preempts),
    warns("SchedulerParameters=requeue_delay", "a requeued job may start again at once"),
    warns(
        "SelectTypeParameters=LL_SHARED_GRES|MULTIPLE_SHARING_GRES_PJ|ONE_TASK_PER_SHARING_GRES",
        "a job's shards on a node are on one GPU, the fullest that has room",
    ),
    warns("SlurmctldParameters=user_resv_delete", "only operators delete reservations"),
    warns("SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg", "a failover runs no program"),
    warns(
        "SlurmdParameters=l3cache_as_socket|numa_node_as_socket",
        "a machine's sockets are its packages",
    ),
    warns("TaskPluginParam", "tasks are bound as they are without it"),
    warns("TopologyParam", "nodes are chosen and ordered as they are without it"),
    not_needed(
        "AccountingStorageBackupHost AccountingStorageExternalHost AccountingStorageHost
         AccountingStorageLoc AccountingStorageParameters AccountingStoragePass AccountingStoragePort
         AccountingStorageType AccountingStorageUser AccountingStoreJobComment AuthAltParameters
         AuthAltTypes AuthInfo AuthType BackupAddr BackupController BatchStartTimeout CacheGroups
         CertgenParameters CertgenType CertmgrParameters CertmgrType CommunicationParameters
         ControlAddr ControlMachine CoreSpecPlugin CredType CryptoType DataParserParameters DebugFlags
         DependencyParameters EioTimeout EpilogMsgTime FastSchedule GetEnvTimeout GroupUpdateForce
         GroupUpdateTime HashPlugin HttpParserType JobAcctGatherType JobCredentialPrivateKey
         JobCredentialPublicCertificate KeepAliveTime LaunchType LogTimeFormat MaxDBDMsgs MaxJobId
         MessageTimeout PluginDir ProctrackType RoutePlugin SchedulerAuth SchedulerPort SlurmctldAddr
         SlurmctldDebug SlurmctldHost SlurmctldLogFile SlurmctldParameters SlurmctldPidFile
         SlurmctldPlugstack SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdDebug
         SlurmdLogFile SlurmdParameters SlurmdPidFile SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug
         SlurmdUser SlurmSchedLogFile SlurmSchedLogLevel SrunPortRange StateSaveLocation TCPTimeout
         TLSParameters TLSType TmpFS TreeWidth UrlParserType
         LaunchParameters=lustre_no_flush|mpir_use_nodeaddr|send_gids|slurmstepd_memlock
         LaunchParameters=slurmstepd_memlock_all|ulimit_pam_adopt PrivateData=cloud
         TaskPluginParam=SlurmdOffSpec TopologyParam=RoutePart|RouteTree",
    ),
    // Slurm had dropped these by 22.05, and older files still have them.
    not_needed(
        "CheckpointType DefaultStorageHost DefaultStorageLoc DefaultStoragePass DefaultStoragePort
         DefaultStorageType DefaultStorageUser JobCheckpointDir",
    ),
    // Each of these only tunes another setting, which has a rule of its own.
    not_needed(
        "AcctGatherNodeFreq BurstBufferParameters CliFilterParameters CpuFreqGovernors ExtSensorsFreq
         JobCompHost JobCompParams JobCompPass JobCompPassScript JobCompPort JobCompUser MCSParameters
         PowerParameters PrEpParameters PriorityParameters PrioritySiteFactorParameters
         SchedulerTimeSlice SwitchParameters LaunchParameters=batch_step_set_cpu_freq
         LaunchParameters=interactive_step_set_cpu_freq SchedulerParameters=delay_boot",
    ),
    // These only pace Slurm's own loops, or concern what Slurm does while nodes boot.
    not_needed(
        "SchedulerParameters=batch_sched_delay|bb_array_stage_cnt|bf_continue|bf_interval|bf_max_time
         SchedulerParameters=bf_node_space_size|bf_resolution|bf_window_linear|bf_yield_interval
         SchedulerParameters=bf_yield_sleep|build_queue_timeout|correspond_after_task_cnt
         SchedulerParameters=default_queue_depth|defer|defer_batch|enable_job_state_cache|Ignore_NUMA
         SchedulerParameters=max_depend_depth|max_rpc_cnt|max_sched_time|max_submit_line_size
         SchedulerParameters=no_backup_scheduling|partition_job_depth|salloc_wait_nodes
         SchedulerParameters=sbatch_wait_nodes|sched_interval|sched_max_job_start|sched_min_interval
         SchedulerParameters=step_retry_count|step_retry_time|bf_yield_rpc_cnt|bf_yield_rpc_count
         SchedulerParameters=max_job_bf|max_rpc_count|no_env_cache|requeue_setup_env_fail",
    ),
    // A plan books licences and running jobs, books a job once, and books its components together.
    met("SchedulerParameters=bf_hetjob_immediate|bf_hetjob_prio|bf_licenses|bf_one_resv_per_job
         SchedulerParameters=bf_running_job_reserve|enable_hetjob_steps"),
    warns("SchedulerParameters=bf_interval=-1", "SchedulerType=sched/builtin turns off backfill"),
    met("AcctGatherEnergyType=acct_gather_energy/none AcctGatherProfileType=acct_gather_profile/none
         AcctGatherFilesystemType=acct_gather_filesystem/none
         AcctGatherInfinibandType=acct_gather_infiniband/none
         AcctGatherInterconnectType=acct_gather_interconnect/none
         BurstBufferType=burst_buffer/none CliFilterPlugins=none|cli_filter/none
         CpuFreqDef=Unknown ExtSensorsType=ext_sensors/none
         JobContainerType=job_container/none
         JobFileAppend=NO|FALSE|0 JobSubmitPlugins=none|job_submit/none
         MCSPlugin=mcs/none NamespaceType=namespace/none PlugStackConfig
         PowerPlugin=power/none PreemptExemptTime=0|-1|00:00:00 PrEpPlugins=script|prep/script
         PrioritySiteFactorPlugin=site_factor/none
         PropagatePrioProcess=0 SchedulerParameters=disable_job_shrink
         SlurmdParameters=allow_ecores SwitchType=switch/none
         VSizeFactor=0"),
];
