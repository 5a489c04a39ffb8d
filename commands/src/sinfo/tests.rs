//! Tests of listings of a made-up cluster.

use proptest::prelude::*;

use super::*;
use crate::views::builders::{
    answer, any_line, complaint, outage, parse, reservation, seeded, text,
};

fn list(line: &str, answer: &Answer) -> String {
    let (settings, _) = parse(options::command(), line).unwrap();
    text(|page| SinfoReport::new(&settings, None).unwrap().render(answer, page))
}

/// `n1` is down, `n2` drained, `n3` mixed and `n4` draining.
fn troubled() -> Answer {
    let mut cluster = answer([]);
    cluster.nodes[0].outage = outage(true, "gone");
    cluster.nodes[1].outage = outage(false, "bad disk");
    cluster.nodes[2].allocated_cpus = 6;
    cluster.nodes[2].allocated_gpus = vec![1];
    cluster.nodes[3].allocated_cpus = 2;
    cluster.nodes[3].outage = outage(false, "bad disk");
    cluster
}

#[test]
fn the_default_listing_goes_by_partition_and_state() {
    let expected = "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST
general*     up   12:00:00      1   drng n4
general*     up   12:00:00      1  drain n2
general*     up   12:00:00      1    mix n3
general*     up   12:00:00      1   down n1
debug        up      30:00      1   down n1
gpu          up   infinite      1   drng n4
gpu          up   infinite      1    mix n3
";
    assert_eq!(list("", &troubled()), expected);
}

#[test]
fn a_node_in_several_partitions_counts_once() {
    assert_eq!(list("-ho %D|%F|%A|%C", &troubled()), "4|2/0/2/4|2/0|8/10/46/64\n");
    assert_eq!(list("-hN -n n1 -o %N|%R", &troubled()), "n1|general\nn1|debug\n");
}

#[test]
fn nodes_with_one_reason_share_a_row() {
    let expected = "REASON               USER      TIMESTAMP           NODELIST
bad disk             root      2026-12-25T13:00:00 n[2,4]
gone                 root      2026-12-25T13:00:00 n1
";
    assert_eq!(list("-R", &troubled()), expected);
}

#[test]
fn states_select_nodes() {
    for (states, nodes) in [
        ("alloc", "n[3-4]"),
        ("IDLE", "n2"),
        ("drain", "n[2,4]"),
        ("mix&drain", "n4"),
        ("down,drng", "n[1,4]"),
    ] {
        assert_eq!(list(&format!("-ho %N -t {states}"), &troubled()).trim(), nodes);
    }
    assert_eq!(list("-ho %R|%D|%t -t mix -p debug", &troubled()), "debug|0|n/a\n");
    assert!(complaint(parse(options::command(), "-t bad")).contains("Bad state string: \"bad\""));
}

#[test]
fn silent_nodes_are_starred() {
    let mut cluster = answer([]);
    cluster.nodes[0].registered = false;
    cluster.nodes[1].responding = false;
    cluster.nodes[2].completing = true;
    assert_eq!(
        list("-hN -p general -O statecompact:|,statelong:|,statecomplete:", &cluster),
        "unk*|unknown*|unknown+not_responding\nidle*|idle*|idle+not_responding\n\
         comp|completing|idle+completing\nidle|idle|idle\n"
    );
    assert_eq!(list("-hdo %N", &cluster), "n[1-2]\n");
    assert_eq!(list("-hro %N", &cluster), "n[3-4]\n");
}

#[test]
fn sizes_split_rows_only_when_exact() {
    let mut cluster = answer([]);
    cluster.config.as_mut().unwrap().nodes[1].cpus = 32;
    assert_eq!(list("-ho %N|%c", &cluster), "n[1-4]|16+\n");
    assert_eq!(list("-heo %N|%c -S -c", &cluster), "n2|32\nn[1,3-4]|16\n");
}

#[test]
fn gpus_in_use_are_listed_by_index() {
    assert_eq!(
        list("-h -S N -O nodelist:|,gresused:", &troubled()),
        "n[1-2]|(null)\nn3|gpu:2080ti:1(IDX:1)\nn4|gpu:2080ti:0(IDX:N/A)\n"
    );
}

#[test]
fn long_names_widen_only_the_built_in_formats() {
    let mut cluster = answer([]);
    cluster.config.as_mut().unwrap().partitions[1].name = "interactive".into();
    assert!(list("-s", &cluster).starts_with("PARTITION   AVAIL"));
    assert_eq!(list("-ho %9P -p interactive", &cluster), "interacti\n");
}

#[test]
fn hidden_partitions_are_shown_on_request() {
    let mut cluster = answer([]);
    cluster.config.as_mut().unwrap().partitions[1].hidden = true;
    assert_eq!(list("-ho %R", &cluster), "general\ngpu\n");
    assert_eq!(list("-aho %R", &cluster), "general\ndebug\ngpu\n");
}

#[test]
fn reserved_nodes_say_so() {
    let mut cluster = troubled();
    cluster.nodes[0].outage = None;
    cluster.nodes[1].outage = None;
    cluster.nodes.iter_mut().for_each(|node| node.reserved = true);
    cluster.nodes[1..].iter_mut().for_each(|node| node.in_maintenance = true);
    assert_eq!(list("-hN -p general -o %t", &cluster), "resv\nmaint\nmix$\ndrng$\n");
    cluster.reservations = vec![reservation("course")];
    let expected = "\
RESV_NAME     STATE           START_TIME             END_TIME     DURATION  NODELIST
course       ACTIVE  2026-12-25T13:00:00  2026-12-25T14:00:00     01:00:00  n[1-2]\n";
    assert_eq!(list("-T", &cluster), expected);
}

#[test]
fn what_the_system_keeps_is_not_free() {
    use muster_proto::v1::{Hardware, Vitals};
    let mut cluster = answer([]);
    let node = &mut cluster.config.as_mut().unwrap().nodes[0];
    node.system_cpus = vec![14, 15];
    node.system_memory_mib = 4000;
    cluster.nodes[0].vitals =
        Some(Vitals { load: 0, free_memory_mib: 63_000, ..Vitals::default() });
    cluster.nodes[0].hardware =
        Some(Hardware { cpus: 16, sockets: 2, threads_per_core: 2, ..Hardware::default() });
    assert_eq!(list("-h -p debug -o %t|%C|%e|%z", &cluster), "idle|0/14/2/16|60000|2:4:2\n");
    cluster.nodes[0].allocated_cpus = 14;
    assert_eq!(list("-h -p debug -o %t|%C", &cluster), "alloc|14/0/2/16\n");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_options_are_refused_or_give_a_bounded_listing(line in any_line(options::command())) {
        if let Ok((settings, _)) = parse(options::command(), &line)
            && let Ok(mut report) = SinfoReport::new(&settings, None)
        {
            prop_assert!(text(|page| report.render(&troubled(), page)).len() < 1 << 20);
        }
    }
}
