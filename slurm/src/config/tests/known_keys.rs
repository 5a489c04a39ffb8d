//! Every key that any release of Slurm from 22.05 to 25.11 accepts is known, whether it is built or
//! not.

use super::unbuilt::inspected;

const CLUSTER: &str = "\
    AccountingStorageBackupHost AccountingStorageEnforce AccountingStorageExternalHost
    AccountingStorageHost AccountingStorageLoc AccountingStorageParameters
    AccountingStoragePass AccountingStoragePort AccountingStorageTRES AccountingStorageType
    AccountingStorageUser AccountingStoreFlags AccountingStoreJobComment AcctGatherEnergyType
    AcctGatherFilesystemType AcctGatherInfinibandType AcctGatherInterconnectType
    AcctGatherNodeFreq AcctGatherProfileType AllowSpecResourcesUsage AuthAltParameters
    AuthAltTypes AuthInfo AuthType BackupAddr BackupController BatchStartTimeout BcastExclude
    BcastParameters BurstBufferParameters BurstBufferType CertgenParameters CertgenType
    CertmgrParameters CertmgrType CliFilterParameters CliFilterPlugins ClusterName
    CommunicationParameters CompleteWait ControlAddr ControlMachine CoreSpecPlugin CpuFreqDef
    CpuFreqGovernors CredType CryptoType DataParserParameters DebugFlags DefCPUPerGPU
    DefMemPerCPU DefMemPerGPU DefMemPerNode DependencyParameters DisableRootJobs DownNodes
    EioTimeout EnforcePartLimits Epilog EpilogMsgTime EpilogSlurmctld EpilogTimeout
    ExtSensorsFreq ExtSensorsType FairShareDampeningFactor FastSchedule FederationParameters
    FirstJobId FrontendName GetEnvTimeout GpuFreqDef GresTypes GroupUpdateForce
    GroupUpdateTime HashPlugin HealthCheckInterval HealthCheckNodeState HealthCheckProgram
    HttpParserType InactiveLimit InteractiveStepOptions JobAcctGatherFrequency
    JobAcctGatherParams JobAcctGatherType JobCompHost JobCompLoc JobCompParams JobCompPass
    JobCompPassScript JobCompPort JobCompType JobCompUser JobContainerType
    JobCredentialPrivateKey JobCredentialPublicCertificate JobFileAppend JobRequeue
    JobSubmitPlugins KeepAliveTime KillOnBadExit KillWait LaunchParameters LaunchType Licenses
    LogTimeFormat MailDomain MailProg MaxArraySize MaxBatchRequeue MaxDBDMsgs MaxJobCount
    MaxJobId MaxMemPerCPU MaxMemPerNode MaxNodeCount MaxStepCount MaxTasksPerNode
    MCSParameters MCSPlugin MessageTimeout MetricsType MinJobAge MpiDefault MpiParams
    NamespaceType NodeFeaturesPlugins NodeName NodeSet OverTimeLimit PartitionName PluginDir
    PlugStackConfig PowerParameters PowerPlugin PreemptExemptTime PreemptMode
    PreemptParameters PreemptType PrEpParameters PrEpPlugins PriorityCalcPeriod
    PriorityDecayHalfLife PriorityFavorSmall PriorityFlags PriorityMaxAge PriorityParameters
    PrioritySiteFactorParameters PrioritySiteFactorPlugin PriorityType
    PriorityUsageResetPeriod PriorityWeightAge PriorityWeightAssoc PriorityWeightFairshare
    PriorityWeightJobSize PriorityWeightPartition PriorityWeightQOS PriorityWeightTRES
    PrivateData ProctrackType Prolog PrologEpilogTimeout PrologFlags PrologSlurmctld
    PrologTimeout PropagatePrioProcess PropagateResourceLimits PropagateResourceLimitsExcept
    RebootProgram ReconfigFlags RequeueExit RequeueExitHold ResumeFailProgram ResumeProgram
    ResumeRate ResumeTimeout ResvEpilog ResvOverRun ResvProlog ReturnToService RoutePlugin
    SallocDefaultCommand SbcastParameters SchedulerAuth SchedulerParameters SchedulerTimeSlice
    SchedulerType ScronParameters SelectType SelectTypeParameters SlurmctldAddr SlurmctldDebug
    SlurmctldHost SlurmctldLogFile SlurmctldParameters SlurmctldPidFile SlurmctldPlugstack
    SlurmctldPort SlurmctldPrimaryOffProg SlurmctldPrimaryOnProg SlurmctldSyslogDebug
    SlurmctldTimeout SlurmdDebug SlurmdLogFile SlurmdParameters SlurmdPidFile SlurmdPort
    SlurmdSpoolDir SlurmdSyslogDebug SlurmdTimeout SlurmdUser SlurmSchedLogFile
    SlurmSchedLogLevel SlurmUser SrunEpilog SrunPortRange SrunProlog StateSaveLocation
    SuspendExcNodes SuspendExcParts SuspendExcStates SuspendProgram SuspendRate SuspendTime
    SuspendTimeout SwitchParameters SwitchType TaskEpilog TaskPlugin TaskPluginParam
    TaskProlog TCPTimeout TLSParameters TLSType TmpFS TopologyParam TopologyPlugin TrackWCKey
    TreeWidth UnkillableStepProgram UnkillableStepTimeout UrlParserType UsePAM VSizeFactor
    WaitTime X11Parameters";
const NODE: &str = "\
    BcastAddr Boards CoreSpecCount CoresPerSocket CpuBind CPUs CPUSpecList Feature Features
    Gres GresConf MemSpecLimit NodeAddr NodeHostname Parameters Port Procs RealMemory Reason
    RestrictedCoresPerGPU Sockets SocketsPerBoard State ThreadsPerCore TmpDisk Topology
    TRESWeights Weight";
const PARTITION: &str = "\
    AllocNodes AllowAccounts AllowGroups AllowQos Alternate CpuBind Default DefaultTime
    DefCPUPerGPU DefMemPerCPU DefMemPerGPU DefMemPerNode DenyAccounts DenyQos DisableRootJobs
    ExclusiveTopo ExclusiveUser GraceTime Hidden LLN MaxCPUsPerNode MaxCPUsPerSocket
    MaxMemPerCPU MaxMemPerNode MaxNodes MaxTime MinNodes Nodes OverSubscribe OverTimeLimit
    PowerDownOnIdle PreemptMode Priority PriorityJobFactor PriorityTier QOS ReqResv
    ResumeTimeout RootOnly SelectTypeParameters Shared State SuspendTime SuspendTimeout
    Topology TRESBillingWeights";
const CGROUP: &str = "\
    AllowedDevicesFile AllowedKmemSpace AllowedRAMSpace AllowedSwapSpace CgroupAutomount
    CgroupMountpoint CgroupPlugin CgroupReleaseAgentDir CgroupSlice ConstrainCores
    ConstrainDevices ConstrainKmemSpace ConstrainRAMSpace ConstrainSwapSpace EnableControllers
    EnableExtraControllers IgnoreSystemd IgnoreSystemdOnFailure MaxKmemPercent MaxRAMPercent
    MaxSwapPercent MemoryLimitEnforcement MemoryLimitThreshold MemorySwappiness MinKmemSpace
    MinRAMSpace RootOwnedCgroups SignalChildrenProcesses SystemdTimeout";
const GRES: &str = "\
    AutoDetect Cores Count CPUs File Files Flags Link Links MultipleFiles Name NodeName Type";
const DATABASE: &str = "\
    AllowNoDefAcct AllResourcesAbsolute ArchiveDir ArchiveEvents ArchiveJobs ArchiveResvs
    ArchiveScript ArchiveSteps ArchiveSuspend ArchiveTXN ArchiveUsage AuthAltParameters
    AuthAltTypes AuthInfo AuthType CommitDelay CommunicationParameters DbdAddr DbdBackupHost
    DbdHost DbdPort DebugFlags DebugLevel DebugLevelSyslog DefaultQOS DisableArchiveCommands
    DisableCoordDBD HashPlugin JobPurge LogFile LogTimeFormat MaxPurgeLimit MaxQueryTimeRange
    MessageTimeout Parameters PidFile PluginDir PrivateData PurgeEventAfter PurgeEventMonths
    PurgeJobAfter PurgeJobMonths PurgeResvAfter PurgeStepAfter PurgeStepMonths
    PurgeSuspendAfter PurgeSuspendMonths PurgeTXNAfter PurgeTXNMonths PurgeUsageAfter
    PurgeUsageMonths SlurmUser StepPurge StorageBackupHost StorageHost StorageLoc
    StorageParameters StoragePass StoragePassScript StoragePort StorageType StorageUser
    TCPTimeout TLSParameters TLSType TrackSlurmctldDown TrackWCKey";
const TOPOLOGY: &str = "BlockLevels BlockName BlockSizes LinkSpeed Nodes Switches SwitchName";
const JOB_CONTAINER: &str = "\
    AutoBasePath BasePath CloneNSEpilog CloneNSEpilog_Wait CloneNSScript CloneNSScript_Wait Dirs
    EntireStepInNS InitScript NodeName Shared";

#[test]
fn no_key_of_slurms_is_unknown() {
    let places = [
        ("slurm.conf", "", CLUSTER),
        ("slurm.conf", "NodeName=x", NODE),
        ("slurm.conf", "PartitionName=p", PARTITION),
        ("slurm.conf", "DownNodes=n1", "Reason State"),
        ("slurm.conf", "NodeSet=s", "Feature Nodes"),
        ("cgroup.conf", "", CGROUP),
        ("gres.conf", "", GRES),
        ("slurmdbd.conf", "", DATABASE),
        ("topology.conf", "", TOPOLOGY),
        ("job_container.conf", "", JOB_CONTAINER),
    ];
    for (file, start, keys) in places {
        let is_unknown = |key: &&str| {
            let line = format!("{start} {key}=1");
            let parsed = match file {
                "slurm.conf" => inspected(&line, &[]),
                _ => inspected(
                    "TopologyPlugin=topology/tree JobContainerType=tmpfs",
                    &[(file, &line)],
                ),
            };
            parsed.errors.iter().any(|error| error.cause.contains("is not a key"))
        };
        let unknown = keys.split_whitespace().chain(["Misspelt"]).filter(is_unknown);
        assert_eq!(Vec::from_iter(unknown), ["Misspelt"], "{file} {start}");
    }
}
