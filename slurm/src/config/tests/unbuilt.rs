//! Tests of the settings that are not built, and of files with several errors.

use std::io;
use std::path::{Path, PathBuf};

use super::{SITE, parse_text, site_with};
use crate::config::{ConfigFiles, ERRORS, NoteKind, ParsedConfig, describe, inspect};

/// Inspects `SITE` with more lines, and with other files in its folder. A file whose text is `?` is
/// unreadable.
pub(super) fn inspected(lines: &str, others: &[(&str, &str)]) -> ParsedConfig {
    let main = format!("{SITE}{lines}");
    let files = [&[("slurm.conf", main.as_str())], others].concat();
    let mut read = |path: &Path| -> io::Result<Vec<u8>> {
        match files.iter().find(|(name, _)| Path::new(name) == path) {
            Some((_, "?")) => Err(io::ErrorKind::PermissionDenied.into()),
            Some((_, text)) => Ok(text.as_bytes().to_vec()),
            None => Err(io::ErrorKind::NotFound.into()),
        }
    };
    let glob = |pattern: &Path| -> Vec<PathBuf> {
        let paths = files.iter().map(|(name, _)| PathBuf::from(name));
        paths.filter(|path| path.parent() == pattern.parent()).collect()
    };
    inspect(Path::new("slurm.conf"), ConfigFiles { read: &mut read, glob: &glob })
}

fn kinds(parsed: &ParsedConfig) -> Vec<(NoteKind, &str)> {
    assert_eq!(parsed.errors, []);
    parsed.notes.iter().map(|note| (note.kind, &*note.subject)).collect()
}

#[test]
fn a_setting_that_matters_refuses_the_file_until_it_is_ignored() {
    let cases = [
        ("Alternate", "PartitionName=p Alternate=general"),
        ("CliFilterPlugins", "CliFilterPlugins=lua"),
        ("ExclusiveTopo", "PartitionName=p ExclusiveTopo=YES"),
        ("FrontendName", "FrontendName=f1 AllowUsers=a"),
        ("Gres", "NodeName=x Gres=mps:100"),
        ("JobContainerType", "JobContainerType=job_container/cncu"),
        ("JobFileAppend", "JobFileAppend=1"),
        ("JobSubmitPlugins", "JobSubmitPlugins=all_partitions"),
        ("LaunchParameters", "LaunchParameters=slurmstepd_memlock,enable_nss_slurm"),
        ("LLN", "PartitionName=DEFAULT LLN=yes"),
        ("MaxCPUsPerSocket", "PartitionName=p MaxCPUsPerSocket=4"),
        ("MCSPlugin", "MCSPlugin=mcs/account"),
        ("MpiDefault", "MpiDefault=cray_shasta"),
        ("OverSubscribe", "PartitionName=p OverSubscribe=FORCE:4"),
        ("PreemptMode", "PreemptMode=SUSPEND,GANG\nPreemptType=preempt/partition_prio"),
        ("PrivateData", "PrivateData=jobs,nodes"),
        ("RestrictedCoresPerGPU", "NodeName=x RestrictedCoresPerGPU=2"),
        ("SchedulerParameters", "SchedulerParameters=defer,extra_constraints"),
        ("SelectTypeParameters", "SelectTypeParameters=CR_Core_Memory,CR_LLN"),
        ("SelectTypeParameters", "PartitionName=p SelectTypeParameters=CR_Core"),
        ("SrunProlog", "SrunProlog=/p"),
        ("SwitchType", "SwitchType=switch/hpe_slingshot"),
        ("TopologyPlugin", "TopologyPlugin=topology/3d_torus"),
        ("VSizeFactor", "VSizeFactor=110 JobAcctGatherParams=OverMemoryKill"),
    ];
    for (key, lines) in cases {
        let error = parse_text(format!("{SITE}{lines}")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("/etc/slurm.conf:7: {key}")), "{error}");
        assert!(error.ends_with(&format!(". MusterIgnore={key} accepts that")), "{error}");
        assert!(parse_text(format!("{SITE}{lines}\nMusterIgnore=Other")).is_err(), "{lines}");
        let accepted = inspected(&format!("{lines}\nmusterignore=a,{}", key.to_lowercase()), &[]);
        assert_eq!(kinds(&accepted)[0].0, NoteKind::Ignored, "{lines}");
    }
}

#[test]
fn one_option_can_be_ignored_alone() {
    let lines = "MusterIgnore=SchedulerParameters=extra_constraints\nMusterIgnore=LLN
        SchedulerParameters=extra_constraints,time_min_as_soft_limit";
    let parsed = inspected(lines, &[]);
    let expected = [
        (NoteKind::Refused, "SchedulerParameters=time_min_as_soft_limit"),
        (NoteKind::Ignored, "SchedulerParameters=extra_constraints"),
    ];
    assert_eq!(kinds(&parsed), expected);
    let shown = ("MusterIgnore", "SchedulerParameters=extra_constraints,LLN".into());
    assert!(describe(&parsed.config).contains(&shown));
}

#[test]
fn a_setting_that_loses_nothing_draws_no_warning() {
    let lines = "SwitchType=switch/none MpiDefault=none JobCompType=jobcomp/none JobFileAppend=0
        MCSPlugin=mcs/none MCSParameters=enforced TopologyPlugin=topology/default MaxTasksPerNode=512
        FairShareDampeningFactor=1 PreemptExemptTime=-1 PrEpPlugins=prep/script SrunProlog=(null)
        CpuFreqGovernors=OnDemand SchedulerTimeSlice=60 TmpFS=/scratch JobSubmitPlugins=
        VSizeFactor=110 PreemptMode=GANG PreemptParameters=reclaim_licenses
        SchedulerParameters=bf_continue,max_array_tasks=1001,max_script_size=4194304,spec_cores_first
        PartitionName=p LLN=NO OverSubscribe=NO MaxCPUsPerSocket=UNLIMITED SelectTypeParameters=CR_Core_Memory
        NodeName=x CpuBind=none Port=7000 RestrictedCoresPerGPU=0";
    let parsed = inspected(lines, &[]);
    assert_eq!(kinds(&parsed).into_iter().find(|(kind, _)| *kind != NoteKind::NotNeeded), None);
}

#[test]
fn a_setting_that_the_cluster_can_do_without_only_warns() {
    let lines = [
        "SchedulerParameters=bf_busy_nodes",
        "SchedulerParameters=bf_interval=-1",
        "SchedulerParameters=max_script_size=4194305",
        "PriorityFlags=TICKET_BASED",
        "X11Parameters=use_raw_hostname",
        "UnkillableStepProgram=/p",
        "PreemptExemptTime=0:10:00",
        "JobCompType=jobcomp/kafka",
        "NodeName=x Parameters=l3cache_as_socket",
    ];
    for line in lines {
        let found = Vec::from_iter(kinds(&inspected(line, &[])).into_iter().map(|it| it.0));
        assert_eq!(found, [NoteKind::Unsupported], "{line}");
    }
}

#[test]
fn notes_come_once_and_worst_first() {
    let lines = "slurmduser=a\nSlurmdUser=b\nEpilogTimeout=9\nSrunProlog=/p\nMCSPlugin=mcs/user";
    assert_eq!(
        Vec::from_iter(inspected(lines, &[]).notes.iter().map(ToString::to_string)),
        [
            "slurm.conf:11: MCSPlugin=mcs/user is not supported: jobs with different security labels would share nodes. MusterIgnore=MCSPlugin accepts that",
            "slurm.conf:10: SrunProlog is not supported: the program would not run. MusterIgnore=SrunProlog accepts that",
            "slurm.conf:9: EpilogTimeout is not supported yet, and has no effect: PrologEpilogTimeout limits both",
            "slurm.conf:7: SlurmdUser is not needed",
        ]
    );
}

#[test]
fn every_error_is_named_and_none_leads_to_another() {
    let lines = "KilWait=3\nNodeName=x[1-9] CPUs=many Wieght=1\nNodeName=y[1-9] CPUs=99999
        PartitionName=p Nodes=x1,y1 MaxTime=soon\nPartitionName=q Nodes=z\nMaxArraySize=4000000000\nSrunProlog=/p";
    let others = [("cgroup.conf", "ConstrainCores=perhaps"), ("gres.conf", "\nNmae=gpu")];
    let parsed = inspected(lines, &others);
    let places = Vec::from_iter(parsed.errors.iter().map(|error| error.place.to_string()));
    let expected = "slurm.conf:7 slurm.conf:8 slurm.conf:8 slurm.conf:9 slurm.conf:10 slurm.conf:11 \
                    gres.conf:2 cgroup.conf:1 slurm.conf";
    assert_eq!(places.join(" "), expected);
    assert_eq!(parsed.refused().count(), 1);
    assert_eq!(inspected("Include nodes\nPartitionName=p Nodes=z", &[]).errors.len(), 1);
    assert_eq!(inspected(&"nonsense\n".repeat(10 * ERRORS), &[]).errors.len(), ERRORS);
}

#[test]
fn private_data_of_the_database_adds_to_that_of_the_cluster() {
    let file = "DbdHost=db\nStoragePass=\"se cret\nPrivateData=job,events\nPurgeJobAfter=12";
    let parsed = inspected("PrivateData=usage", &[("slurmdbd.conf", file)]);
    assert_eq!(parsed.config, site_with("PrivateData=events,jobs,usage"));
    let expected = [(NoteKind::Unsupported, "PurgeJobAfter"), (NoteKind::NotNeeded, "DbdHost")];
    assert_eq!(kinds(&parsed), expected);

    for file in ["DbdHost=db StoragePass=se cret", "DbdHost=db StoragePass=secret"] {
        assert!(!format!("{:?}", inspected("", &[("slurmdbd.conf", file)])).contains("cret"));
    }
    let unreadable = |lines| kinds(&inspected(lines, &[("slurmdbd.conf", "?")]))[0].0;
    assert_eq!(unreadable(""), NoteKind::Refused);
    assert_eq!(unreadable("MusterIgnore=slurmdbd.conf"), NoteKind::Ignored);
    let elsewhere = inspected("AccountingStorageType=accounting_storage/slurmdbd", &[]);
    assert_eq!(kinds(&elsewhere)[0], (NoteKind::Warning, "AccountingStorageType"));
}

#[test]
fn spank_plugins_are_named_wherever_they_are_included() {
    let others = [
        ("plugstack.conf", "# Plugins\ninclude d/*.conf\noptional /lib/renice.so min=-10"),
        (
            "d/a.conf",
            "required /lib/spank_pyxis.so execute_entrypoint=1 importer=/i\nrequired private-tmp.so",
        ),
    ];
    let expected = [
        (NoteKind::Refused, "PlugStackConfig=private-tmp.so"),
        (NoteKind::Unsupported, "PlugStackConfig=importer=/i"),
        (NoteKind::Unsupported, "PlugStackConfig=renice.so"),
    ];
    assert_eq!(kinds(&inspected("", &others)), expected);
    let containers = |text| inspected(text, &others).config.containers.unwrap();
    assert!(containers("").keeps_named && containers("").runs_entrypoints);
    assert!(!containers("ContainerParameters=data_path=/scratch").keeps_named);
    assert_eq!(kinds(&inspected("PlugStackConfig=d/a.conf", &others)), expected[..2]);
    assert_eq!(kinds(&inspected("", &[("plugstack.conf", "include d/*.conf")])), []);
}

#[test]
fn a_file_that_slurm_would_read_unasked_is_not_passed_over() {
    for name in ["resources.yaml", "topology.yaml"] {
        assert_eq!(kinds(&inspected("", &[(name, "---")])), [(NoteKind::Refused, name)]);
        let ignored = inspected(&format!("MusterIgnore={name}"), &[(name, "---")]);
        assert_eq!(kinds(&ignored), [(NoteKind::Ignored, name)]);
    }
}
