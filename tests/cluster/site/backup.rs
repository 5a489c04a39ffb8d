//! Restores a cluster from a backup, and rebuilds one from a single surviving controller.

use crate::support::{Cluster, free_address, source, wait_for};

crate::tests! {
    Nothing: a_restored_backup_has_the_same_head_and_the_same_accounting,
    Nothing: the_configuration_is_exported_from_the_cluster_its_past_and_a_backup,
    Nothing: a_damaged_or_foreign_backup_is_refused,
    Nothing: one_survivor_rebuilds_the_cluster_and_its_jobs_run_on,
}

const BACKUP: &str =
    "muster backup --data $MUSTER_DIR/ctl2 --credentials $MUSTER_DIR/etc/hosts/ctl2";
const SACCT: &str = "sacct -aDP -s CD,F -S 2000-01-01 -E now+1day -o all";

fn a_restored_backup_has_the_same_head_and_the_same_accounting() {
    let cluster = Cluster::start();
    cluster.sh(&format!("sbatch -W --wrap 'echo hush'; {BACKUP} copy; grep -rq hush copy"));
    cluster.sh("sbatch -W -a 1-3 --wrap 'srun true'; muster log erase --job 1; sbatch -H --wrap 'echo kept'");
    let second = cluster.sh(&format!("{BACKUP} copy"));
    let head = cluster.sh("muster log head");
    let field =
        |name: &str| serde_json::from_str::<serde_json::Value>(&head).unwrap()[name].clone();
    let position = format!("#{} {}", field("index"), field("hash").as_str().unwrap());
    assert!(second.ends_with(&position), "{second} {position}");
    assert!(cluster.sh(&format!("{BACKUP} copy")).starts_with("Copied 0 new"));
    assert_eq!(cluster.run("grep -rl hush copy").out, "");
    let accounting = cluster.sh(SACCT);
    cluster
        .sh("muster down; rm -r $MUSTER_DIR/ctl? slurm.conf; echo MusterSocket=new.sock >new.conf");

    let restore =
        format!("muster restore copy --state new --name new --address {}", free_address());
    let advice = cluster.sh(&restore);
    assert!(advice.lines().next().unwrap().ends_with(&position));
    let _daemons = ["controller", "agent --no-jobs --socket new.sock"]
        .map(|daemon| cluster.daemon(&format!("muster {daemon} --state new")));
    let ask = |script: &str| cluster.sh(&format!("export SLURM_CONF=new.conf; {script}"));
    assert_eq!(ask(SACCT), accounting);
    assert!(ask("muster log verify --head copy/head.json").contains("1 held"));
    assert!(ask("scontrol write batch_script $(squeue -h -o %i) -").contains("echo kept"));
    assert_eq!(ask("sinfo -h -o %a"), "down");
    assert!(ask("sbatch --parsable --wrap true").parse::<u64>().unwrap() > 10_000_000);
    assert_eq!(ask(advice.rsplit('`').nth(1).unwrap()), "PartitionName=main: State DOWN -> UP");
}

fn the_configuration_is_exported_from_the_cluster_its_past_and_a_backup() {
    let cluster = Cluster::with_settings("NodeName=g1 Gres=gpu:2 Features=a,b State=FUTURE");
    cluster.sh(&format!("{BACKUP} copy; scontrol update PartitionName=main MaxTime=5"));
    assert_eq!(cluster.sh("muster config export now"), "now/slurm.conf\nnow/cgroup.conf");
    cluster.sh("muster config check now/slurm.conf");
    let changes =
        |folder| cluster.sh(&format!("muster config apply --dry-run {folder}/slurm.conf"));
    assert_eq!(changes("now"), "No change.");

    cluster.sh("muster config export --from copy then");
    assert_eq!(changes("then"), "PartitionName=main: MaxTime 00:05:00 -> UNLIMITED");
    let index = &serde_json::from_str::<serde_json::Value>(&cluster.read("copy/head.json"))
        .unwrap()["index"];
    cluster.sh(&format!("muster config export --at '#{index}' past; diff -r then past"));

    cluster.sh(&format!("muster config export --from {:?} old", source("tests/logs/format-1")));
    assert!(cluster.run("muster config export now").err.contains("now/slurm.conf exists"));
    cluster.sh("scontrol update NodeName=g1 ActiveFeatures=a");
    let ran = cluster.run("muster config export later");
    assert!(ran.code == 1 && ran.err.contains("ActiveFeatures a -> ALL"), "{ran:?}");
}

fn a_damaged_or_foreign_backup_is_refused() {
    let cluster = Cluster::start();
    let other = Cluster::start();
    cluster.sh(&format!("sbatch -W --wrap true; {BACKUP} copy; mkdir home; touch home/thesis"));
    assert!(cluster.run(&format!("{BACKUP} home")).err.contains("holds other files"));
    assert_eq!(other.run(&format!("{BACKUP} {:?}", cluster.path("copy"))).code, 1);
    cluster.sh("muster log verify --from copy/log --head copy/head.json");
    cluster.sh("printf xx | dd of=$(ls copy/log/*) bs=1 seek=900 conv=notrunc");
    assert_eq!(cluster.run(&format!("{BACKUP} copy")).code, 1);
    assert_eq!(cluster.run("muster restore copy --state new --name new").code, 1);
    assert!(!cluster.path("new/credentials").exists());
}

fn one_survivor_rebuilds_the_cluster_and_its_jobs_run_on() {
    let cluster = Cluster::start();
    let job = cluster.started("", "true");
    let survivor = cluster.leader();
    let folders =
        format!("--data $MUSTER_DIR/{survivor} --credentials $MUSTER_DIR/etc/hosts/{survivor}");
    assert!(
        cluster.run(&format!("muster rebuild --yes {folders}")).err.contains("stop the controller")
    );
    muster::local::CONTROLLERS.iter().for_each(|name| cluster.kill(name));

    let asked = cluster.run(&format!("muster rebuild {folders}"));
    assert!(asked.out.contains("missing: jobs from id 2 on") && asked.code == 1, "{asked:?}");
    cluster.sh(&format!("muster rebuild --yes --first-job-id 500 {folders}"));
    let _controller = cluster.daemon(&format!("muster controller {folders}"));
    wait_for(&*survivor, || cluster.run("muster status | awk 'NR > 1 {print $1}'").out);
    cluster.sh(&format!("touch go; muster wait {job}; muster config apply"));
    assert_eq!(cluster.submit("-W --wrap true"), "500");
    assert_eq!(cluster.sh(&format!("wc -l <started-{job}")), "1");
    cluster.sh("muster log verify");
}
