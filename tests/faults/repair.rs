//! Controllers whose files are damaged or gone.

use std::fs;
use std::time::Duration;

use fastrand::Rng;
use muster::local::{CONTROLLERS, DaemonProcess};
use muster_chaos::check::log::audit;
use muster_chaos::real::FileDamage;
use muster_proto::v1::command::Action;
use muster_proto::v1::{Cancel, JobFilter};
use muster_raft::LogReader;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: a_damaged_or_lost_log_stops_its_controller_until_it_is_repaired,
    Nothing: damage_that_a_read_finds_stops_only_that_controller,
    Nothing: a_damaged_mail_address_does_not_pass_for_an_erased_one,
    Nothing: checkpoints_and_the_index_are_rebuilt_unasked,
}

const SACCT: &str = "sacct -nP -o JobID,State,ExitCode,Start,End";

/// A cluster in which job 1 has failed and job 2 is held.
fn with_history() -> Cluster {
    let cluster = Cluster::start();
    assert_eq!(cluster.run("sbatch -W --wrap 'exit 7'").code, 7);
    cluster.submit("-H -o out --wrap 'echo from before'");
    cluster
}

fn run_the_held_job(cluster: &Cluster) {
    cluster.sh("scontrol release 2");
    cluster.wait_state("2", "COMPLETED");
    assert_eq!(cluster.read("out"), "from before");
}

fn a_damaged_or_lost_log_stops_its_controller_until_it_is_repaired() {
    let cluster = with_history();
    let mut rng = Rng::with_seed(1);
    let history = cluster.sh(SACCT);
    let cases = [
        (FileDamage::FlipInSegment, "0000000001.log is damaged at offset "),
        (FileDamage::DeleteEverything, " holds no log"),
        (FileDamage::ShortenAttachments, "0000000001.pack is damaged at offset "),
        (FileDamage::DeleteSegment, "0000000001.log is missing"),
    ];
    // Every controller is damaged in turn, so in the end all three logs are copies.
    for ((damage, words), victim) in cases.into_iter().zip(CONTROLLERS.into_iter().cycle()) {
        let data = cluster.local.data(victim);
        let jobs = || audit(LogReader::folder(data.join("log")).unwrap()).unwrap().jobs.len();
        let identity = fs::read(data.join("identity")).unwrap();
        wait_for(2, jobs);
        cluster.kill(victim);
        damage.inflict(&data, &mut rng).unwrap();

        let up = cluster.run("muster up");
        let advice = format!("muster repair {}", data.display());
        assert!(up.code == 1 && up.err.contains(words) && up.err.contains(&advice), "{up:?}");
        assert_eq!(cluster.sh(SACCT), history);

        cluster.sh(&advice);
        assert_ne!(fs::read(data.join("identity")).unwrap(), identity);
        wait_for(2, jobs);
    }
    assert_eq!(cluster.sh(SACCT), history);
    run_the_held_job(&cluster);
}

/// Flips a bit of this text in the leader's attachments, and returns the leader.
fn damage_attachment(cluster: &Cluster, text: &[u8]) -> String {
    // After a restart the attachments are on disk alone.
    cluster.sh("muster down && muster up");
    let leader = cluster.leader();
    let pack = cluster.local.data(&leader).join("attachments/0000000001.pack");
    let mut bytes = fs::read(&pack).unwrap();
    let place = bytes.windows(text.len()).position(|window| window == text).unwrap();
    bytes[place] ^= 1;
    fs::write(&pack, bytes).unwrap();
    leader
}

fn a_damaged_mail_address_does_not_pass_for_an_erased_one() {
    let cluster = Cluster::start();
    let job = cluster.submit("-H --mail-type=END --mail-user=ann@example.org --wrap true");
    damage_attachment(&cluster, b"ann@example.org");
    let shown = cluster.sh(&format!("scontrol show job {job}"));
    assert!(shown.contains("MailUser=ann@example.org"), "{shown}");
}

fn damage_that_a_read_finds_stops_only_that_controller() {
    let cluster = with_history();
    let leader = damage_attachment(&cluster, b"from before");

    run_the_held_job(&cluster);
    wait_for(true, || DaemonProcess::find(&cluster.local.pid_file(&leader)).unwrap().is_none());
    wait_for(true, || cluster.output(&leader).contains("Run `muster repair "));
    assert!(cluster.output(&leader).contains("0000000001.pack is damaged at offset "));
    cluster.sh(&format!("muster repair {leader}"));
}

fn checkpoints_and_the_index_are_rebuilt_unasked() {
    let cluster = with_history();
    let mut rng = Rng::with_seed(1);
    let history = cluster.sh(SACCT);
    // Each of these is one log entry, and a checkpoint follows 1,024 of them.
    let mut client = cluster.local.client(Duration::from_secs(60)).unwrap();
    let filter = Some(JobFilter { names: vec!["no such job".into()], ..JobFilter::default() });
    for _ in 0..1024 {
        client
            .execute(Action::Cancel(Cancel { filter: filter.clone(), ..<_>::default() }))
            .unwrap();
    }
    let files = "\"$MUSTER_DIR\"/ctl?/derived/checkpoint";
    for damage in [None].into_iter().chain(FileDamage::TO_WHAT_IS_DERIVED.map(Some)) {
        wait_for("3", || cluster.run(&format!("find {files} -size +1k | wc -l")).out);
        for name in CONTROLLERS {
            cluster.kill(name);
            if let Some(damage) = damage {
                let harmed = damage.inflict(&cluster.local.data(name), &mut rng).unwrap();
                assert!(!harmed.is_empty(), "{damage:?} found nothing to harm");
            }
        }
        cluster.up();
        assert_eq!(cluster.sh(SACCT), history, "after {damage:?}");
    }
    run_the_held_job(&cluster);
}
