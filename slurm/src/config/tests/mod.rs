//! Tests of reading, checking, describing and changing a configuration.

mod known_keys;
mod tuning;
mod unbuilt;

use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, GpuGroup, Memory};
use proptest::prelude::*;

use super::*;
use crate::syntax::tests::seeded;

pub const SITE: &str = r#"ClusterName=test
KillWait=2
DefMemPerCPU=100
NodeName=n[1-2] CPUs=16 RealMemory=64000 Features=skylake,ib
NodeName=n3 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 Gres=gpu:2080ti:2
PartitionName=general Nodes=n3,n[1-2] Default=YES MaxTime=12:00:00
"#;

/// The first file is the main one.
pub fn parse_files(files: &[(&str, &[u8])]) -> Result<ParsedConfig, ConfigError> {
    parse(Path::new(files[0].0), &mut |path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.to_vec()).ok_or(io::ErrorKind::NotFound.into())
    })
}

pub fn parse_text(text: impl AsRef<[u8]>) -> Result<ParsedConfig, ConfigError> {
    parse_files(&[("/etc/slurm.conf", text.as_ref())])
}

pub fn site_with(lines: &str) -> Config {
    parse_text(format!("{SITE}{lines}")).unwrap().config
}

#[test]
fn reads_a_site() {
    let config = site_with("");
    assert_eq!(
        (config.cluster_name.as_str(), config.kill_wait_s, config.max_job_count),
        ("test", 2, 2_000_000)
    );
    assert_eq!(config.default_memory, Some(Memory { mib: 100, per: Per::Cpu.into() }));
    let shapes: Vec<_> =
        config.nodes.iter().map(|node| (node.cpus, node.sockets, node.memory_mib)).collect();
    assert_eq!(shapes, [(16, 16, 64000), (16, 16, 64000), (16, 2, 1)]);
    assert_eq!(config.nodes[0].features, ["skylake", "ib"]);
    assert_eq!(config.nodes[2].gpus, [GpuGroup { model: "2080ti".into(), count: 2 }]);
    assert_eq!(config.partitions[0].nodes, ["n1", "n2", "n3"]);
    assert_eq!(config.partitions[0].max_time_minutes, 720);
}

/// Parses the text, and drops the line numbers of its keys.
fn meaning(text: impl AsRef<[u8]>) -> ParsedConfig {
    ParsedConfig { supported: Vec::new(), ..parse_text(text).unwrap() }
}

#[test]
fn reads_the_same_however_the_file_was_saved() {
    let forms = [
        SITE.replace('\n', "\r\n"),
        SITE.replace('\n', "\r"),
        SITE.replace(' ', "\t"),
        SITE.replace('=', " = "),
        SITE.replace(' ', " \\ # continued\r\n  "),
        SITE.replace('\n', "  # a remark\n\n"),
        SITE.replace("skylake,ib", "\"skylake, ib\""),
        SITE.replace("ClusterName=test\n", "CLUSTERNAME=Test "),
        SITE.to_lowercase(),
        SITE.replace("gpu", "GPU") + "GresTypes=GPU",
        SITE.trim_end().into(),
        format!("\u{feff}{SITE}"),
        SITE.replace(' ', "\u{a0}"),
    ];
    for form in forms {
        assert_eq!(meaning(&form), meaning(SITE), "{form}");
    }
    assert_eq!(meaning([b"# caf\xe9\n", SITE.as_bytes()].concat()), meaning(SITE));
}

#[test]
fn says_so_of_utf_16() {
    let text: Vec<_> =
        format!("\u{feff}{SITE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(parse_text(text).unwrap_err().to_string().contains("UTF-16"));
}

#[test]
fn defaults_add_up_and_sets_resolve() {
    let config = site_with(
        "NodeName=DEFAULT CPUs=4\nNodeName=default RealMemory=8G\nPartitionName=DEFAULT DefaultTime=60 Nodes=ALL
         PartitionName=all Default=YES\nPartitionName=short Nodes=fast,m1 MaxTime=5\nPartitionName=none Nodes= Hidden=YES
         NodeSet=fast Feature=ib\nNodeName=m1",
    );
    assert_eq!((config.nodes[3].cpus, config.nodes[3].memory_mib), (4, 8192));
    let partitions =
        config.partitions.iter().map(|p| (p.nodes.join(","), p.is_default, p.default_time_minutes));
    let expected = [
        ("n1,n2,n3", false, None),
        ("n1,n2,n3,m1", true, Some(60)),
        ("n1,n2,m1", false, None),
        ("", false, Some(60)),
    ];
    assert_eq!(
        partitions.collect::<Vec<_>>(),
        expected.map(|(nodes, default, time)| (nodes.to_owned(), default, time))
    );
}

#[test]
fn includes_are_found_beside_the_main_file() {
    let main = (
        "/etc/slurm.conf",
        &b"ClusterName=x\nMusterSocket=\"run/a b\" # here\ninclude d/%c.conf\n"[..],
    );
    let parsed =
        parse_files(&[main, ("/etc/d/x.conf", b"Include nodes"), ("/etc/nodes", b"NodeName=a")])
            .unwrap();
    assert_eq!(parsed.config.nodes[0].name, "a");
    assert_eq!(parsed.socket, Some("/etc/run/a b".into()));
    assert_eq!(socket(Path::new(main.0), main.1), parsed.socket);
    let error = parse_files(&[main, ("/etc/d/x.conf", b"\nKillWait=soon")]).unwrap_err();
    assert_eq!(error.place.to_string(), "/etc/d/x.conf:2");
}

#[test]
fn errors_name_the_line_and_the_cause() {
    let cases = [
        ("KilWait=3", "KilWait is not a key of slurm.conf"),
        ("KillWait=-3", "KillWait is \"-3\": expected a whole number"),
        ("KillWait 3", "expected KEY=VALUE, found \"KillWait\""),
        ("NodeName=x Features=\"a", "not closed"),
        ("NodeName=n2", "node n2 is declared twice"),
        ("NodeName=x[1-999999999999]", "more than 65536 hosts"),
        ("NodeName=../x", "expected a name"),
        ("NodeName=x CPUs=99999", "from 1 to 16384 CPUs"),
        ("NodeName=x Gres=gpu:4G", "more than 256 GPUs"),
        ("PartitionName=general", "declared twice"),
        ("PartitionName=p Nodes=n[1-4]", "declares \"n4\""),
        ("PartitionName=p MinNodes=2 MaxNodes=1", "MinNodes above"),
        ("Include missing", "cannot read \"/etc/missing\""),
    ];
    for (line, cause) in cases {
        let error = parse_text(format!("{SITE}{line}")).unwrap_err().to_string();
        assert!(error.starts_with("/etc/slurm.conf:7: ") && error.contains(cause), "{error}");
    }
    assert!(parse_text("Include slurm.conf").unwrap_err().cause.contains("include itself"));
    assert!(parse_text("").unwrap_err().cause.contains("no NodeName"));
    let crowded = format!("NodeName=n[1-1000]\nPartitionName=p Nodes={}", "ALL,".repeat(501));
    assert!(parse_text(crowded).unwrap_err().cause.contains("in all"));
}

#[test]
fn a_node_has_the_cpus_that_slurm_gives_it() {
    let cases = [
        ("CPUs=96 Procs=48", 96, 96),
        ("Procs=48 CPUs=96", 96, 96),
        ("Procs=48", 48, 48),
        ("Boards=2 Sockets=2 CoresPerSocket=2", 4, 2),
        ("CPUs=4 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2", 4, 1),
        ("CPUs=4 CoresPerSocket=4 ThreadsPerCore=2", 4, 1),
        ("CPUs=7 Sockets=2 CoresPerSocket=2 ThreadsPerCore=2", 8, 2),
        ("CPUs=8 Sockets=2", 2, 2),
    ];
    for (keys, cpus, sockets) in cases {
        let node = site_with(&format!("NodeName=x {keys}")).nodes.remove(3);
        assert_eq!((node.cpus, node.sockets), (cpus, sockets), "{keys}");
    }
    let reset = parse_text("NodeName=x CPUs=8 Sockets=2").unwrap().notes.remove(0).to_string();
    assert!(reset.starts_with("/etc/slurm.conf:1: CPUs is 8,") && reset.ends_with("becomes 2"));
}

#[test]
fn what_is_left_out_has_slurms_default() {
    let weights = site_with("PriorityWeightAge=1000").priorities.unwrap();
    assert!(weights.multifactor && weights.age == 1000);
    assert!(!site_with("PriorityType=priority/basic").priorities.unwrap().multifactor);
    assert!(site_with("").memory_is_allocated);
    assert!(!site_with("SelectType=select/linear").memory_is_allocated);
    assert!(
        site_with("SelectTypeParameters=CR_Memory SelectType=select/linear").memory_is_allocated
    );
    let waits = ["", "MessageTimeout=60", "UnkillableStepTimeout=90 MessageTimeout=60"];
    assert_eq!(waits.map(|lines| site_with(lines).unkillable_timeout_s), [60, 300, 90]);
}

#[test]
fn a_feature_stands_for_its_nodes() {
    let config =
        site_with("PartitionName=p Nodes=feature{ib},n[3]\nPartitionName=q Nodes=feature{x}");
    assert_eq!(config.partitions[1].nodes, ["n1", "n2", "n3"]);
    assert!(config.partitions[2].nodes.is_empty());
}

#[test]
fn a_relative_prolog_is_beside_the_file() {
    let mut config = site_with("Prolog=/a\nProlog=prolog.d/*\nEpilog=last");
    set_source(&mut config, Path::new("/etc/site/slurm.conf"));
    let expected =
        [("Prolog", "/a"), ("Prolog", "/etc/site/prolog.d/*"), ("Epilog", "/etc/site/last")];
    assert_eq!(named_programs(&config), expected);
}

#[test]
fn says_what_is_enforced_and_what_a_change_turns_off() {
    let read = |lines: &str, cgroups: Option<&str>| {
        let main = format!("{lines}\nNodeName=a RealMemory=100");
        let mut files = vec![("/slurm.conf", main.as_bytes())];
        files.extend(cgroups.map(|text| ("/cgroup.conf", text.as_bytes())));
        parse_files(&files).unwrap().config
    };
    let cases = [
        ("", None, "CPUs, GPUs, memory, swap", ""),
        ("TaskPlugin=task/affinity", None, "CPUs", "GPUs,memory,swap"),
        ("", Some("ConstrainRAMSpace=yes"), "memory", "CPUs,GPUs,swap"),
        ("TaskPlugin=task/none", Some("ConstrainRAMSpace=yes"), "nothing", "CPUs,GPUs,memory,swap"),
        (
            "TaskPlugin=task/none JobAcctGatherParams=OverMemoryKill",
            None,
            "memory, swap",
            "CPUs,GPUs",
        ),
        ("SelectTypeParameters=CR_Core", None, "CPUs, GPUs", "memory,swap"),
        ("NodeName=b[1-2]", None, "CPUs, GPUs, memory, swap", "memory on b[1-2]"),
    ];
    for (lines, cgroups, on, off) in cases {
        let new = read(lines, cgroups);
        assert_eq!(enforced(&new)[0], format!("Enforced: {on}."), "{lines}");
        assert_eq!(turned_off(Some(&read("", None)), &new).join(","), off, "{lines}");
        assert!(turned_off(Some(&new), &new).is_empty());
    }
}

#[test]
fn reconfig_flags_keep_what_slurm_keeps() {
    let old = "NodeName=n[1-2]\nPartitionName=p Nodes=ALL Default=YES State=DRAIN MaxTime=20
        PartitionName=q Nodes=n1 State=DOWN MaxTime=15\nPartitionName=made Nodes=n2 MaxTime=7";
    let new = "NodeName=n[1-3]\nPartitionName=p Nodes=ALL MaxTime=10 ExclusiveUser=YES
        PartitionName=q Nodes=n[1-2] MaxTime=17\nPartitionName=added Default=YES MaxTime=5";
    let kept = |flag: &str, was_checked: bool| {
        let mut old = parse_text(old).unwrap().config;
        old.ignored = was_checked.then(Default::default);
        let mut new = parse_text(format!("ReconfigFlags={flag}\n{new}")).unwrap().config;
        keep_partitions(&old, &mut new);
        assert_eq!(check(&new), Ok(()));
        let show = |it: &v1::PartitionConfig| {
            let marks = "*".repeat(it.is_default.into()) + &"!".repeat(it.exclusive_user.into());
            format!(
                "{}{marks} {:?} {} {}",
                it.name,
                it.state(),
                it.max_time_minutes,
                it.nodes.len()
            )
        };
        Vec::from_iter(new.partitions.iter().map(show)).join(", ")
    };
    assert_eq!(kept("(null)", true), "p! Up 10 3, q Up 17 2, added* Up 5 0");
    assert_eq!(kept("KeepPartState", true), "p! Drain 10 3, q Down 17 2, added* Up 5 0");
    assert_eq!(kept("KeepPartInfo", true), "p* Drain 20 3, q Down 15 1, added Up 5 0, made Up 7 1");
    assert!(kept("KeepPartInfo", false).starts_with("p*! Drain 20 3"));
}

#[test]
fn active_features_are_some_of_the_available_ones() {
    let update = |config: &Config, pairs: &[(&str, &str)]| {
        let settings =
            pairs.iter().map(|&(key, value)| v1::Setting { key: key.into(), value: value.into() });
        amend(config, &v1::amend::Subject::UpdateNodes("n1".into()), &Vec::from_iter(settings))
    };
    let features = |config: &Config| {
        [available_features(&config.nodes[0]).join(","), config.nodes[0].features.join(",")]
    };
    let some = update(&site_with(""), &[("ActiveFeatures", "b"), ("AvailableFeatures", "a,b,c")]);
    let some = some.unwrap();
    assert_eq!(features(&some), ["a,b,c", "b"]);
    assert_eq!(features(&update(&some, &[("ActiveFeatures", "")]).unwrap()), ["a,b,c", ""]);
    assert_eq!(features(&update(&some, &[("AvailableFeatures", "b,d")]).unwrap()), ["b,d", "b,d"]);
    assert!(update(&some, &[("ActiveFeatures", "z")]).unwrap_err().detail.contains("not subset"));
}

#[test]
fn what_is_described_reads_back() {
    let config = site_with(
        "SelectTypeParameters=CR_Core\nPropagateResourceLimitsExcept=MEMLOCK\nEnforcePartLimits=YES
         InteractiveStepOptions=\"--interactive --pty bash\"",
    );
    assert!(!config.memory_is_allocated && config.propagated_limits.len() == 9);
    let described = describe(&config);
    assert!(described.contains(&("MinJobAge", "300 sec".into())));
    let lines = described
        .iter()
        .map(|(key, value)| format!("{key}=\"{}\"\n", super::writer::without_unit(value)));
    assert_eq!(site_with(&lines.collect::<String>()), config);
}

#[test]
fn check_refuses_what_a_file_could_not_say() {
    let faults: [fn(&mut Config); 6] = [
        |config| config.nodes[1].name = "n1".into(),
        |config| config.nodes[0].cpus = 0,
        |config| config.partitions[0].nodes.reverse(),
        |config| config.partitions[0].nodes.push("n9".into()),
        |config| config.partitions[0].state = 9,
        |config| config.cluster_name = "a\nb".into(),
    ];
    for fault in faults {
        let mut config = site_with("");
        fault(&mut config);
        assert!(check(&config).is_err());
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_refused_or_sound(edits in prop::collection::vec((0..SITE.len(), "[\\[\\]\"=#\\\\,:\n 0-9é-]{0,3}"), 1..4)) {
        let mut text = SITE.as_bytes().to_vec();
        for (at, inserted) in edits {
            text.splice(at..at, inserted.bytes());
        }
        match parse_text(&text) {
            Ok(parsed) => prop_assert_eq!(check(&parsed.config), Ok(())),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
