//! `sacctmgr` on a running cluster: what goes along with a change, and who may make one.

use crate::support::Cluster;

crate::tests! {
    Root: what_depends_on_a_deleted_thing_goes_with_it,
    Root: nothing_changes_without_a_yes_or_from_a_bad_file,
    Root: changes_made_at_once_are_all_kept,
    Root: a_coordinator_manages_only_their_accounts,
}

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
