use muster_proto::v1::memory::Per;
use muster_proto::v1::{Config, GpuGroup, Memory};
use proptest::prelude::*;

use super::*;
use crate::syntax::tests::seeded;

const SITE: &str = r#"ClusterName=test
KillWait=2
DefMemPerCPU=100
NodeName=n[1-2] CPUs=16 RealMemory=64000 Features=skylake,ib
NodeName=n3 Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 Gres=gpu:2080ti:2
PartitionName=general Nodes=n3,n[1-2] Default=YES MaxTime=12:00:00
"#;

/// The first file is the main one.
fn parse_files(files: &[(&str, &[u8])]) -> Result<Parsed, ConfigError> {
    parse(Path::new(files[0].0), &mut |path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| text.to_vec()).ok_or(io::ErrorKind::NotFound.into())
    })
}

fn parse_text(text: impl AsRef<[u8]>) -> Result<Parsed, ConfigError> {
    parse_files(&[("/etc/slurm.conf", text.as_ref())])
}

fn site_with(lines: &str) -> Config {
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

/// All but the lines that the keys are on.
fn meaning(text: impl AsRef<[u8]>) -> Parsed {
    Parsed { supported: Vec::new(), ..parse_text(text).unwrap() }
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
fn what_has_no_effect_is_noted_once() {
    let lines = "slurmduser=a\nSlurmdUser=b\nSrunProlog=/p\nMpiDefault=none\nAccountingStorageEnforce=wckeys\nNodeName=x Gres=mps:1";
    let parsed = parse_text(format!("{SITE}{lines}")).unwrap();
    assert!(parsed.config.enforce_associations);
    assert_eq!(
        parsed.notes.iter().map(Note::to_string).collect::<Vec<_>>(),
        [
            "/etc/slurm.conf:7: SlurmdUser is not needed",
            "/etc/slurm.conf:9: SrunProlog is not supported yet, and has no effect",
            "/etc/slurm.conf:11: AccountingStorageEnforce=wckeys is not supported yet, and has no effect",
            "/etc/slurm.conf:12: Gres=mps is not supported yet, and has no effect",
        ]
    );
}

#[test]
fn what_is_described_reads_back() {
    let config = site_with(
        "SelectTypeParameters=CR_Core\nPropagateResourceLimitsExcept=MEMLOCK\nEnforcePartLimits=YES",
    );
    assert!(!config.memory_is_allocated && config.propagated_limits.len() == 9);
    let described = describe(&config);
    assert!(described.contains(&("MinJobAge", "300 sec".into())));
    let lines =
        described.iter().map(|(key, value)| format!("{key}={}\n", value.trim_end_matches(" sec")));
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
