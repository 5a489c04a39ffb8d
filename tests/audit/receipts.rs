//! Receipts and checkpoints of a real cluster, checked with no cluster, by Muster and by Go.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::offline;
use crate::support::trials::is_installed;
use crate::support::{Cluster, CommandOutput, free_address, source, wait_for};

crate::tests! {
    Root: a_receipt_proves_its_job_alone_to_whoever_has_the_key,
    Nothing: checkpoints_outlive_a_leader_and_show_what_a_restore_lost,
    That(has_go): the_reference_packages_of_go_verify_every_kind_of_proof,
}

/// Where Debian puts Go's libraries.
const GOPATH: &str = "/usr/share/gocode";
const NOBODY: u32 = 65534;

fn has_go() -> bool {
    is_installed("go") && Path::new(GOPATH).join("src/golang.org/x/mod/sumdb/tlog").exists()
}

#[track_caller]
fn assert_fails(ran: CommandOutput, cause: &str) {
    assert!(ran.code == 1 && ran.out.is_empty() && ran.err.contains(cause), "{ran:?}");
}

/// Copies a receipt with another text in its leaf.
fn forge(cluster: &Cluster, receipt: &str, from: &str, to: &str) {
    let text = cluster.read(receipt) + "\n";
    let extra = text.lines().find_map(|line| line.strip_prefix("extra ")).unwrap();
    let leaf = String::from_utf8(BASE64_STANDARD.decode(extra).unwrap()).unwrap();
    assert!(leaf.contains(from), "{leaf}");
    let forged = text.replace(extra, &BASE64_STANDARD.encode(leaf.replace(from, to)));
    fs::write(cluster.path("forged"), forged).unwrap();
}

fn a_receipt_proves_its_job_alone_to_whoever_has_the_key() {
    let cluster = Cluster::with_settings("PrivateData=jobs");
    let verify =
        |file: &str| offline(&cluster.path(""), &format!("muster receipt verify {file} --key key"));
    let shown = |job: &str| {
        cluster.sh(&format!("muster receipt {job} >receipt"));
        let verified = verify("receipt");
        assert!(verified.out.ends_with("The receipt is sound."), "{verified:?}");
        move |name: &str| {
            let value = |line: &str| Some(line.strip_prefix(&format!("{name:12} "))?.to_owned());
            verified.out.lines().find_map(value).unwrap_or_default()
        }
    };
    cluster.sh("muster log key >key; sbatch -W -J first -N2 -c3 -n2 --wrap 'sleep 1'");
    let ended = shown("1");
    assert_eq!(
        ["user", "account", "state", "elapsed", "nodes"].map(&ended).join("|"),
        cluster.account("1", "user,account,state,elapsed,nodelist").replacen("root", "root(0)", 1)
    );
    assert_eq!(["resources", "billing"].map(&ended), ["cpu=6,mem=600M,node=2", "6"]);
    assert!(ended("used").starts_with(&(cluster.account("1", "cputimeraw") + " CPU-seconds")));

    forge(&cluster, "receipt", "cpus 6", "cpus 1");
    assert_fails(verify("forged"), "not in the checkpoint's tree");
    cluster.sh(r"(printf '\xef\xbb\xbf'; sed 's/$/\r/' receipt) | head -c -2 >mailed");
    assert_eq!(verify("mailed"), verify("receipt"));
    assert_fails(verify("key"), "not a receipt");

    let running = cluster.started("-d afterok:1", "true");
    assert_eq!(["state", "end"].map(shown(&running)), ["RUNNING", ""]);
    cluster.sh(&format!("scontrol requeuehold {running}"));
    wait_for("1", || shown(&running)("attempt"));
    assert_eq!(shown(&format!("{running} --attempt 0"))("state"), "REQUEUED");

    let array = cluster.submit("-H -a 1-9 --wrap true");
    cluster.sh(&format!("scontrol release {array}_3; muster wait {array}_3"));
    let task = ["job", "state"].map(shown(&format!("{array}_3")));
    assert_eq!(task, [&*format!("{array}_3"), "COMPLETED"]);
    assert_eq!(shown(&format!("{array}_5"))("job"), format!("{array}_[1-2,4-9]"));
    assert_fails(cluster.run(&format!("muster receipt {array}_10")), "Invalid job id");

    let own = cluster.run_as(NOBODY, "sbatch --parsable -H --wrap true").out;
    assert_eq!(cluster.run_as(NOBODY, &format!("muster receipt {own}")).code, 0);
    assert_fails(cluster.run_as(NOBODY, "muster receipt 1"), "Invalid job id");
    assert_eq!(cluster.run_as(NOBODY, "muster receipt 1"), cluster.run("muster receipt 999"));

    cluster.sh(&format!("muster import {:?}", source("tests/cluster/slurm-jobs.txt")));
    let imported = shown("700001");
    assert_eq!(imported("used"), "12 CPU-seconds, 12 billing-seconds");
    assert!(imported("imported").starts_with("yes"));
}

fn checkpoints_outlive_a_leader_and_show_what_a_restore_lost() {
    let cluster = Cluster::start();
    let backup = "muster backup --data $MUSTER_DIR/ctl2 --credentials $MUSTER_DIR/etc/hosts/ctl2";
    let verify = |words: &str| format!("muster log checkpoint verify --key key {words}");
    cluster.sh("muster log key >key; sbatch -W --wrap true; muster log checkpoint >early");
    cluster.sh(&format!("{backup} copy; sbatch -W --wrap true; muster receipt 2 >late"));

    cluster.kill(&cluster.leader());
    assert_eq!(cluster.sh("muster log key"), cluster.read("key"));
    cluster.sh("muster log checkpoint --since early >proof");
    for words in ["late", "early --proof proof", "early --from copy"] {
        assert!(cluster.sh(&verify(words)).ends_with("that muster/test/0 signed."));
    }
    assert_fails(cluster.run(&verify("late --from copy")), "and the log only");
    let foreign = format!("early --from {:?}", crate::sample(1));
    assert_fails(cluster.run(&verify(&foreign)), "are not the checkpoint's");

    cluster.sh("muster down; echo MusterSocket=new.sock >new.conf");
    cluster.sh(&format!("muster restore copy --state new --name new --address {}", free_address()));
    let _daemons = ["controller", "agent --no-jobs --socket new.sock"]
        .map(|daemon| cluster.daemon(&format!("muster {daemon} --state new")));
    let restored = |script: &str| cluster.run(&format!("export SLURM_CONF=new.conf; {script}"));
    assert_eq!(restored("muster log key >new-key; muster receipt 1 >again").code, 0);
    assert_eq!(restored(&verify("early")).code, 0);
    assert_fails(restored(&verify("late")), "late: the ");
    assert_fails(restored("muster receipt verify again --key key"), "is of the log muster/test/0");
    assert_eq!(restored("muster receipt verify again --key new-key").code, 0);
}

fn the_reference_packages_of_go_verify_every_kind_of_proof() {
    let cluster = Cluster::start();
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("go");
    let program = source("tests/audit/go/verify.go");
    cluster.sh(&format!("GOPATH={GOPATH} GO111MODULE=off GOCACHE={cache:?} go build {program:?}"));
    cluster.sh("muster log key >key; sbatch -W -J proven --wrap true; muster log checkpoint >old");
    cluster.sh("sbatch -W -a 1-3 --wrap true; muster receipt 1 >receipt");
    cluster.sh("muster log checkpoint --since old >proof; muster log checkpoint >new");

    let leaf = cluster.sh("./verify key old receipt proof");
    assert!(leaf.contains("\nname proven\n") && leaf.contains("\nstate COMPLETED\n"), "{leaf}");
    forge(&cluster, "receipt", "COMPLETED", "FAILED");
    assert_fails(cluster.run("./verify key old forged proof"), "receipt: ");
    assert_fails(cluster.run("./verify key new receipt proof"), "consistency: ");
    cluster.sh("sed '2s/$/0/' old >longer");
    assert_fails(cluster.run("./verify key longer receipt proof"), "checkpoint: ");
}
