//! `muster witness` beside a cluster whose history grows, is rewritten, or is put back.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use muster::local::CONTROLLERS;

use crate::forgery::rewrite_in_place;
use crate::support::{BackgroundProcess, Cluster, free_address, wait_for};

crate::tests! {
    Nothing: a_witness_follows_a_log_through_failures_of_either,
    Nothing: a_witness_refuses_a_rewritten_log,
    Nothing: a_witness_refuses_old_files_that_are_put_back_and_an_honest_restore,
}

struct Witnessed {
    cluster: Cluster,
    address: String,
    witness: Option<BackgroundProcess>,
}

impl Witnessed {
    /// `others` are further URLs, each after a comma.
    fn start(others: &str) -> Self {
        let address = free_address();
        let settings = format!("Witnesses=http://{address}/w{others} WitnessInterval=1");
        let cluster = Cluster::with_settings(&settings);
        cluster.sh("muster log key >log.key");
        fs::write(cluster.path("alarm"), "#!/bin/sh\nhead -1 >>alarms\n").unwrap();
        fs::set_permissions(cluster.path("alarm"), fs::Permissions::from_mode(0o755)).unwrap();
        let mut witnessed = Self { cluster, address, witness: None };
        witnessed.restart_witness();
        witnessed
    }

    fn restart_witness(&mut self) {
        self.witness = None;
        let options = format!("--listen {} --alarm ./alarm", self.address);
        self.witness =
            Some(self.cluster.daemon(&format!("muster witness --dir w --key log.key {options}")));
    }

    /// The origin, size and root that were last cosigned.
    fn cosigned(&self) -> String {
        self.cluster.run("head -3 w/checkpoints/*").out
    }

    fn catch_up(&self) -> String {
        wait_for(true, || {
            self.cosigned() == self.cluster.sh("muster log checkpoint | sed -n 1,3p")
        });
        self.cosigned()
    }

    fn await_alarm(&self, words: &str) {
        wait_for(true, || self.cluster.read("alarms").contains(words));
        let status = self.cluster.run("muster witness --dir w --status");
        assert!(status.code == 1 && status.out.contains(words), "{status:?}");
    }
}

fn a_witness_follows_a_log_through_failures_of_either() {
    let never_answers = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut site = Witnessed::start(&format!(",http://{}", never_answers.local_addr().unwrap()));
    site.cluster.sh("sbatch -W --wrap true");
    let first = site.catch_up();
    assert!(
        site.cluster.run("muster witness --dir w --key log.key").err.contains("another witness")
    );

    site.witness = None;
    site.cluster.kill(&site.cluster.leader());
    let job = site.cluster.submit("-W --wrap true");
    site.restart_witness();
    assert_ne!(site.catch_up(), first);
    assert!(!site.cluster.sh("muster witness --dir w --status").contains("ALARM"));
    let verify =
        format!("muster receipt {job} >r; muster receipt verify r --key log.key --witness w/key");
    wait_for(true, || site.cluster.run(&verify).out.contains("cosigned"));
    assert!(site.cluster.run("muster doctor").out.contains("warn  witnesses"));
}

fn a_witness_refuses_a_rewritten_log() {
    let site = Witnessed::start("");
    let Witnessed { cluster, .. } = &site;
    cluster.sh("sbatch -W -J expensive --wrap true");
    site.catch_up();
    cluster.sh("muster down");
    let seen = site.cosigned();
    for name in CONTROLLERS {
        rewrite_in_place(&cluster.local.root().join(name), "expensive", "thriftier");
    }
    cluster.up();
    cluster.sh("sbatch -W --wrap true; muster log verify");
    assert_eq!(cluster.account("1", "JobName"), "thriftier");
    site.await_alarm("that does not begin with");
    assert_eq!(site.cosigned(), seen);
    wait_for(true, || cluster.run("muster doctor").out.contains("FAIL  witnesses"));
}

fn a_witness_refuses_old_files_that_are_put_back_and_an_honest_restore() {
    let site = Witnessed::start("");
    let Witnessed { cluster, .. } = &site;
    cluster
        .sh("muster backup --data $MUSTER_DIR/ctl2 --credentials $MUSTER_DIR/etc/hosts/ctl2 copy");
    cluster.sh("muster down; mkdir old; cp -a $MUSTER_DIR/ctl? old; muster up");
    cluster.sh("for i in $(seq 12); do sbatch -H --wrap true; done");
    site.catch_up();
    cluster.sh("muster down; rm -r $MUSTER_DIR/ctl?; cp -a old/* $MUSTER_DIR");
    let seen = site.cosigned();
    cluster.up();
    site.await_alarm("has gone back");
    cluster.sh("for i in $(seq 24); do sbatch -H --wrap true; done");
    site.await_alarm("that does not begin with");

    cluster.sh(&format!(
        "muster down; muster restore copy --state new --name new --address {}",
        free_address()
    ));
    let _restored = cluster.daemon("muster controller --state new");
    site.await_alarm("seems to have been restored");
    assert_eq!(site.cosigned(), seen);
}
