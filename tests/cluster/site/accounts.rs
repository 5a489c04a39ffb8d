//! Tests accounts on a running cluster: the effects of a change, who may make it, and how accounts are
//! shown.

use crate::support::Cluster;

crate::tests! {
    Root: what_depends_on_a_deleted_thing_goes_with_it,
    Root: nothing_changes_without_a_yes_or_from_a_bad_file,
    Root: a_dump_from_slurm_loads_and_dumps_back_the_same,
    Root: limits_and_lists_read_as_in_slurm,
    Root: a_qos_has_one_id_in_every_command,
    Root: sshare_picks_users_as_slurm_does,
    Root: partitions_show_their_policy_and_their_cost,
    Root: changes_made_at_once_are_all_kept,
    Root: a_coordinator_manages_only_their_accounts,
}

const REFERENCE: &str = include_str!("../../conformance/cluster.conf");
const NOBODY: u32 = 65534;

fn what_depends_on_a_deleted_thing_goes_with_it() {
    let cluster = Cluster::start();
    cluster.sh("sacctmgr -i add qos fast && sacctmgr -i add account a,b qos+=fast maxjobs=4");
    cluster.sh("sacctmgr -i add user u1 account=a,b && sacctmgr -i add coord u1 account=a");
    let listed = || cluster.sh("sacctmgr -nP show user u1 withassoc format=defaulta,acc,qos,maxj");
    assert_eq!(listed(), "a|a|fast,normal|4\na|b|fast,normal|4");
    cluster.sh("sacctmgr -i delete qos fast && sacctmgr -i delete user u1 account=a");
    assert_eq!(listed(), "b|b|normal|4");
    cluster.sh("sacctmgr -i delete user u1 account=b");
    assert_eq!(listed(), "");
    assert_eq!(cluster.sh("sacctmgr -nP show account a withcoord"), "a|a|a|");
}

fn nothing_changes_without_a_yes_or_from_a_bad_file() {
    let cluster = Cluster::start();
    cluster.sh("echo n | sacctmgr add account a; sacctmgr add account b </dev/null");
    cluster.sh("sacctmgr dump $(sacctmgr -nP show cluster format=cluster) file=f");
    let said = cluster.sh("printf 'Account - c\nAccount - d:X=1' >>f; ! sacctmgr -i load f 2>&1");
    assert!(said.contains("line(9)"), "{said}");
    cluster.sh("echo y | sacctmgr add account e");
    assert_eq!(cluster.sh("sacctmgr -nP show account format=account"), "e\nroot");
}

/// `slurm-dump.cfg` is what Slurm 22.05.8's `sacctmgr dump` wrote, without its comments.
fn a_dump_from_slurm_loads_and_dumps_back_the_same() {
    let cluster = Cluster::with_conf(REFERENCE);
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cluster/slurm-dump.cfg");
    cluster.sh(&format!("sacctmgr -i add qos urgent,scavenge && sacctmgr -i load '{file}'"));
    let dumped = cluster.sh("sacctmgr dump test file=f && grep -v '^#' f");
    assert_eq!(dumped, include_str!("../slurm-dump.cfg").trim_end());
}

fn limits_and_lists_read_as_in_slurm() {
    let cluster = Cluster::with_conf(REFERENCE);
    cluster.sh("sacctmgr -i add qos fast && sacctmgr -i add user u1 account=root qos+=fast");
    let said = cluster.sh("sacctmgr -Qi add account a grptres=gres/gpu:x=2k,gres/gpus=1 2>&1");
    assert_eq!(said, "sacctmgr: warning: the cluster has no gres/gpus to limit");
    cluster.sh("sacctmgr -i modify account root set maxwall=5");
    cluster.sh("sacctmgr -i modify account where user=u1 set maxjobs=7");
    assert_eq!(
        cluster.sh("sacctmgr -nP show assoc withrawqos format=user,grptres,maxjobs,maxwall,qos"),
        "|||00:05:00|normal\nroot|||00:05:00|normal\nu1||7|00:05:00|+fast,normal\n\
         |gres/gpu:x=2048,gres/gpus=1||00:05:00|normal"
    );
    let said = cluster.sh("! sacctmgr show cluster withfed 2>&1");
    assert_eq!(said, "sacctmgr: error: withfed is not supported");
}

fn a_qos_has_one_id_in_every_command() {
    let cluster = Cluster::start();
    cluster.sh("sacctmgr -i add qos gone,high,scavenger");
    cluster.sh("sacctmgr -i modify account root set qos+=gone,high");
    // A deleted QOS is listed only if a job has used it.
    cluster.sh("sbatch --wait -q gone --wrap true && sacctmgr -i delete qos gone");
    cluster.sh("sbatch -H -q high --wrap true");
    let listed = cluster.sh("sacctmgr -nP show qos withdeleted format=name,id");
    assert_eq!(listed, "normal|1\ngone|0\nhigh|2\nscavenger|3");
    let headings = cluster.sh("scontrol show assoc_mgr flags=qos | grep ^QOS=");
    assert_eq!(headings, "QOS=normal(1)\nQOS=high(2)\nQOS=scavenger(3)");
    assert_eq!(cluster.sh("sacctmgr --json show qos high | grep -o '\"id\":[0-9]*'"), "\"id\":2");
    assert_eq!(cluster.sh("sacct -nXP -j 1,2 -o qos,qosraw"), "gone|0\nhigh|2");
}

fn sshare_picks_users_as_slurm_does() {
    let cluster = Cluster::with_conf(REFERENCE);
    cluster.sh("sacctmgr -i add user u1 account=root");
    let users = ["", "-a", "-u -1", "-a -u u1"]
        .map(|options| cluster.sh(&format!("sshare -nPU -o user {options}")));
    assert_eq!(users, ["root", "root\nu1", "root\nu1", "u1"]);
    assert!(cluster.sh("sshare -nPU -o grptresraw").ends_with(",pages=0,gres/gpu=0"));

    // Each form gives `Fairshare=parent` the shares of its account: 3 beside two users with 1 each.
    cluster.sh("sacctmgr -i add account lab fairshare=3
        sacctmgr -i add user u2 account=lab fairshare=parent");
    assert_eq!(cluster.sh("sshare -nPU -u u2 -o NormShares"), "0.600000");
    let json: serde_json::Value =
        serde_json::from_str(&cluster.sh("sshare -U -u u2 --json")).unwrap();
    assert_eq!(json["shares"]["shares"][0]["shares_normalized"]["number"], 0.6);
}

fn partitions_show_their_policy_and_their_cost() {
    let own = "PartitionName=own Nodes=n2 AllowGroups=root Priority=5";
    let cluster = Cluster::with_conf(&format!("{REFERENCE}{own}\n"));
    assert_eq!(cluster.sh("sinfo -hp own -o '%g %p %I %M'"), "root 5 5 REQUEUE");
    let billed = ["partition general", "partition gpu", "partition preempt", "node n2", "node n3"]
        .map(|subject| cluster.sh(&format!("scontrol show {subject} | grep -o 'billing=[0-9]*'")));
    assert_eq!(billed, [64, 10, 2, 16, 5].map(|cost| format!("billing={cost}")));
}

fn changes_made_at_once_are_all_kept() {
    let cluster = Cluster::start();
    cluster.sh("seq 12 | xargs -P 12 -I N sacctmgr -i add account aN");
    assert_eq!(cluster.sh("sacctmgr -nP show account | wc -l"), "13");
}

fn a_coordinator_manages_only_their_accounts() {
    let cluster = Cluster::start();
    cluster.sh("sacctmgr -i add account a,b && sacctmgr -i add user nobody account=a");
    cluster.sh("sacctmgr -i add coordinator account=a names=nobody");
    cluster.run_as(NOBODY, "sacctmgr -i add user u1 account=a; sacctmgr -i add user u2 account=b");
    cluster.run_as(NOBODY, "sacctmgr -i modify user nobody set adminlevel=admin");
    let users = cluster.sh("sacctmgr -nP show user");
    assert_eq!(users, "nobody|a|None\nroot|root|Administrator\nu1|a|None");
}
