//! Each change gives its fields before and after, alike on a cluster and from a copy.

use serde_json::{Value, json};

use crate::support::{Cluster, wait_for};
use crate::{offline, sample};

crate::tests! {
    Nothing: changes_are_told_and_filtered_alike_by_a_cluster_and_a_copy,
    Nothing: a_requeued_arrays_programs_belong_to_their_own_tasks,
    Nothing: a_log_of_format_1_tells_its_changes,
    Root: earlier_values_are_private_where_the_records_are,
}

/// Leaves only the sentence of each line.
const SENTENCES: &str = r"sed -E 's/^(\S+ +){4}//'";
const NOBODY: u32 = 65534;

fn changes_are_told_and_filtered_alike_by_a_cluster_and_a_copy() {
    let cluster = Cluster::start();
    let before = cluster.sh("muster log head | grep -o 'index.:[0-9]*' | tr -dc 0-9");
    cluster.sh("sacctmgr -i add qos long priority=10; sacctmgr -i add account lab,other
        sacctmgr -i modify qos long set priority=99999 MaxTRESPerUser=cpu=8,mem=2G
        sacctmgr -i modify account lab set MaxWall=90 QOS+=long
        printf 'MaxArraySize=77\\nPartitionName=spare Nodes=n2\\n' >>slurm.conf
        muster config apply slurm.conf; scontrol update PartitionName=spare MaxTime=30
        scontrol update NodeName=n2 State=DRAIN Reason='new disk'
        scontrol create reservation ReservationName=r StartTime=now+1hour Duration=9 Nodes=n1 Users=root
        scontrol update ReservationName=r Users+=nobody
        sbatch -H -t 5 -a 1-4 --wrap true; scontrol update JobId=1 Priority=999999
        scontrol update JobId=1_3 TimeLimit=7; scontrol update JobId=1_[1-2,4] Partition=spare
        scontrol update JobId=1 ArrayTaskThrottle=2; scancel 1
        job=$(sbatch --parsable -H --nice=-5 --comment=one --wrap true); scancel $job
        for word in two three; do sacctmgr -i modify job where JobId=$job set Comment=$word; done");
    let show = |options: &str| cluster.sh(&format!("muster log show {options}"));
    let copied = |options: &str| show(&format!("--from $MUSTER_DIR/ctl1 {options}"));
    wait_for(show("--json"), || copied("--json"));
    let told = |options: &str| {
        let options = format!("{options} | {SENTENCES}");
        assert_eq!(show(&options), copied(&options));
        show(&options)
    };

    let of_qos = "add QOS long: Description=long, Priority=10\n\
        set QOS long: Priority 10 -> 99999, MaxTRESPerUser (null) -> cpu=8,mem=2G\n\
        set association 3 (lab): QOS (null) -> +long, MaxWall (null) -> 01:30:00";
    assert_eq!(told("--qos LONG"), of_qos);
    let of_account = told("--account other");
    assert!(of_account.starts_with("add account other") && !of_account.contains("lab"));
    let of_partition = told("--partition spare -k configured,partition_updated");
    let expected =
        "add partition spare: Nodes=n2\nset partition spare: MaxTime UNLIMITED -> 00:30:00";
    assert_eq!(of_partition, expected);
    assert!(told("-k configured").contains(": MaxArraySize 1001 -> 77; add partition spare"));
    assert!(told("--reservation r").contains("set reservation r: Users root -> "));
    assert!(told("-k node_changed").ends_with(r#"State UP -> DRAIN, Reason (null) -> "new disk""#));

    let changes = |task| told(&format!("-k job_updated,array_throttled --job 1_{task}"));
    let [moved, longer] = [1, 3].map(changes);
    for (lines, own, other) in [(&moved, "-> spare", "00:07:00"), (&longer, "-> 00:07:00", "spare")]
    {
        assert!(lines.starts_with("set job 1: Priority (null) -> 999999\n"), "{lines}");
        assert!(lines.ends_with("ArrayTaskThrottle 0 -> 2"), "{lines}");
        assert!(lines.contains(own) && !lines.contains(other), "{lines}");
    }
    assert_eq!(told("--job 1_3 -k job_ended").lines().count(), 1);
    assert_eq!(told("--job 1_9 -k job_submitted,job_ended"), "");
    assert_eq!(told("--partition spare -k job_submitted"), "");
    assert!(cluster.sh("muster why 1_3").contains("Priority (null) -> 999999"));

    assert!(told("-k job_submitted").ends_with(" nice=-5"));
    let remarks = told("--qos normal -k job_remarked");
    let fields = Vec::from_iter(remarks.lines().map(|line| line.split_once(": ").unwrap().1));
    assert_eq!(fields, ["Comment one -> two", "Comment two -> three"]);

    let event: Value = serde_json::from_str(&show("--json --qos long | sed -n 2p")).unwrap();
    let priority = json!({"name": "Priority", "before": "10", "after": "99999"});
    assert_eq!(event["changes"][0]["fields"][0], priority);

    for source in ["", "--from $MUSTER_DIR/ctl1"] {
        let size = |when: &str| {
            cluster.sh(&format!("muster at {source} '{when}' scontrol show config | grep MaxArr"))
        };
        assert!(size(&format!("#{before}")).ends_with("= 1001") && size("end").ends_with("= 77"));
    }
}

fn a_requeued_arrays_programs_belong_to_their_own_tasks() {
    let cluster = Cluster::with_settings("EpilogSlurmctld=/bin/true");
    cluster.sh("sbatch -H -a 1-2 --wrap true; scancel 1; muster undo --last --yes
        scontrol release 1; muster wait 1");
    for source in ["", "--from $MUSTER_DIR/ctl1"] {
        for task in [1, 2] {
            let count = format!("muster log show {source} -j 1_{task} -k program_due | wc -l");
            wait_for("1".to_owned(), || cluster.sh(&count));
        }
    }
}

fn a_log_of_format_1_tells_its_changes() {
    let told = offline(&sample(1), "muster log show --from log").out;
    for words in ["add account physics: ", "Comment (null) -> slowly", "State UP -> DRAIN"] {
        assert!(told.contains(words), "{words}: {told}");
    }
}

fn earlier_values_are_private_where_the_records_are() {
    let cluster = Cluster::with_settings("PrivateData=reservations,usage");
    cluster.sh("scontrol create reservation ReservationName=r StartTime=now+1hour Duration=9 Nodes=n1 Users=daemon
        scontrol update ReservationName=r Users=nobody; sacctmgr -i modify account root set RawUsage=0");
    let seen = cluster.run_as(NOBODY, "muster log show --json").out;
    assert!(seen.contains("\"reserved\"") && !seen.contains("daemon"), "{seen}");
    assert!(seen.contains(r#"{"name":"RawUsage","after":"0"}"#), "{seen}");
    assert_eq!(cluster.run_as(NOBODY, "muster log show --user daemon").out, "");
    let all = cluster.sh("muster log show");
    assert!(all.contains("Users daemon -> nobody") && all.contains("RawUsage 0 -> 0"), "{all}");
}
