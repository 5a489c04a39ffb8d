//! The kernel says who a user is, and no user can reach another's jobs or data.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::trials::TestNeeds;
use crate::support::{Cluster, MUSTER, wait_for};

crate::tests! {
    Root: a_job_runs_as_its_submitter_whatever_the_environment_claims,
    Root: a_user_has_no_power_over_the_jobs_of_another,
    Nothing: secrets_stay_out_of_the_log,
    Programs(&["unshare", "setpriv"]): a_requeue_gives_back_no_group_and_partitions_go_by_the_owners,
    Root: the_sites_programs_run_as_slurm_user_and_never_as_root,
    That(has_user_namespaces): a_program_with_the_controllers_own_uid_cannot_reach_the_key,
}

const OWNER: u32 = 61001;
const OTHER: u32 = 61002;

fn a_job_runs_as_its_submitter_whatever_the_environment_claims() {
    let cluster = Cluster::start();
    let job = cluster
        .run_as(OWNER, "USER=root LOGNAME=root sbatch --parsable -W -o out --wrap 'id -u; id -G'")
        .out;
    assert_eq!(cluster.read("out"), format!("{OWNER}\n{OWNER}"));
    assert_eq!(cluster.account(&job, "UID"), OWNER.to_string());
    assert_eq!(cluster.sh("stat -c %u out"), OWNER.to_string());
}

fn a_user_has_no_power_over_the_jobs_of_another() {
    let cluster = Cluster::start();
    let job =
        cluster.run_as(OWNER, "TOKEN=hush-env sbatch --parsable -H --wrap 'echo hush-script'").out;
    let denied = [
        format!("scancel {job}"),
        format!("scontrol release {job}"),
        format!("scontrol write batch_script {job} -"),
        "scontrol update NodeName=n1 State=DOWN Reason=mine".to_owned(),
        "sacctmgr dump test".to_owned(),
        "sbatch --nice=-5 --wrap true".to_owned(),
    ];
    for command in denied {
        let ran = cluster.run_as(OTHER, &command);
        assert!(ran.code != 0 && !ran.out.contains("hush"), "{command}: {ran:?}");
    }
    cluster.run_as(OTHER, &format!("scancel -u {OWNER}; scancel -n wrap"));
    let search = cluster.run_as(
        OTHER,
        "{ scontrol show job; sacct -j 1 -B; sacct -j 1 --env-vars; sacct -a -o all; } | grep hush
         grep -rl hush \"$MUSTER_DIR\"/{ctl?,spool,output}",
    );
    assert_eq!(search.out, "");
    assert_eq!(cluster.sh("squeue -h -o '%T %r'"), "PENDING JobHeldUser");

    assert!(
        cluster
            .run_as(OWNER, &format!("scontrol write batch_script {job} -"))
            .out
            .contains("hush-script")
    );
    assert_eq!(cluster.run_as(OWNER, &format!("scancel {job}")).code, 0);
    assert_eq!(cluster.account(&job, "State"), format!("CANCELLED by {OWNER}"));
}

fn secrets_stay_out_of_the_log() {
    let cluster = Cluster::start();
    cluster.sh(
        "printf '#!/bin/sh\\n: hush-script\\n' >job; TOKEN=hush-env sbatch -W job hush-argument",
    );
    let leader = cluster.leader();
    let found = |folder| {
        cluster
            .run(&format!("grep -raoh 'hush-[a-z]\\{{3\\}}' \"$MUSTER_DIR\"/{folder} | sort -u"))
            .out
    };
    assert_eq!(found("ctl?/{log,derived}".to_owned()), "");
    assert_eq!(found(format!("{leader}/attachments")), "hush-arg\nhush-env\nhush-scr");
}

/// The daemons have `passwd` and `group` files of the test's own.
fn a_requeue_gives_back_no_group_and_partitions_go_by_the_owners() {
    let cluster = Cluster::unstarted();
    let write = |name, text: &str| fs::write(cluster.path(name), text).unwrap();
    let set_members = |names: &str| {
        write("group", &format!("root:x:0:\nann:x:{OWNER}:\nlab:x:{OTHER}:{names}\n"))
    };
    write("passwd", &format!("root:x:0:0::/:/bin/sh\nann:x:{OWNER}:{OWNER}::/:/bin/sh\n"));
    set_members("ann");
    write(
        "slurm.conf",
        "ClusterName=test\nNodeName=n1 CPUs=1 RealMemory=500\nPartitionName=main Nodes=n1 Default=YES\n\
         PartitionName=lab Nodes=n1 AllowGroups=lab\nPartitionName=staff Nodes=n1 AllowGroups=root\n",
    );
    cluster.sh(&format!(
        "unshare --mount sh -ec 'mount --bind passwd /etc/passwd; mount --bind group /etc/group
             \"$0\" up --conf slurm.conf' '{MUSTER}'
         as() {{ setpriv --reuid {OWNER} --regid $1 --clear-groups \"${{@:2}}\"; }}
         as {OTHER} sbatch -W -o out --wrap 'id -G'
         as {OWNER} sbatch -W -p lab --wrap true
         as {OWNER} sbatch -H --wrap true
         scontrol requeue 1; muster wait 1; scontrol requeue 2; muster wait 2
         scontrol update JobId=3 Partition=lab; scontrol update JobId=3 Partition=main"
    ));
    assert_eq!(cluster.read("out"), format!("{OTHER} {OWNER}\n{OTHER} {OWNER}"));
    let is_kept_out = |ran: crate::support::CommandOutput| {
        assert!(ran.code == 1 && ran.err.contains("group not permitted"), "{ran:?}")
    };
    is_kept_out(cluster.run("scontrol update JobId=3 Partition=staff"));

    set_members("");
    is_kept_out(cluster.run("scontrol update JobId=3 Partition=lab"));
    is_kept_out(cluster.run("scontrol requeue 2"));
    is_kept_out(cluster.run_as(OWNER, "scontrol requeue 2"));
    assert_eq!(cluster.run_as(OWNER, "scontrol requeue 1 && muster wait 1").code, 0);
    assert_eq!(cluster.read("out"), format!("{OTHER} {OWNER}\n{OTHER} {OWNER}\n{OWNER}"));
    assert_eq!(cluster.account("1", "GID"), OWNER.to_string());
}

/// A script that writes to the file `tried` which user it runs as, and each way by which it can reach
/// the CA's key.
const TRIES: &str = r#"site=$(cd ..; pwd)/site
    { id -u
      for way in $site/etc/ca/ca.key $site/etc/hosts/ctl1/ca.key $site/etc/hosts/login/host.pem \
          /proc/$PPID/root$site/etc/ca/ca.key /proc/$PPID/environ /proc/self/fd/9; do
          cat $way >/dev/null && echo reads $way
      done
      (: </proc/$PPID/mem) && echo reads memory
      unshare -Urm sh -c "umount $site; cat $site/etc/ca/ca.key" >/dev/null && echo unmounts
      MUSTER_DIR=$site $site/bin/muster token --role controller spare >/dev/null && echo invites
      cat /dev/stdin >/dev/null || echo lacks its input
    } >tried.$$ 2>/dev/null; mv tried.$$ tried"#;

fn the_sites_programs_run_as_slurm_user_and_never_as_root() {
    let daemon = nix::unistd::User::from_name("daemon").unwrap().unwrap().uid.to_string();
    for (key, lines, uid) in [
        ("SubmitFilter", "SlurmUser=daemon", &*daemon),
        ("MailProg", "SlurmUser=root", "65534"),
        ("HeadProgram", "", "65534"),
    ] {
        let cluster = Cluster::with_program(key, TRIES, lines);
        cluster.submit("--mail-type=BEGIN --wrap true");
        wait_for(uid, || cluster.read("tried"));
    }
}

fn has_user_namespaces() -> bool {
    let mut unshare = Command::new("unshare");
    TestNeeds::Root.is_met()
        && unshare
            .args(["-Urm", "true"])
            .uid(OWNER)
            .gid(OWNER)
            .status()
            .is_ok_and(|it| it.success())
}

fn a_program_with_the_controllers_own_uid_cannot_reach_the_key() {
    let cluster = Cluster::unstarted();
    let moves = "mv ${site%/*} ${site%/*}.moved 2>/dev/null && echo moves it >>tried; exit 0";
    let program = format!("#!/bin/sh\ncd {:?}\n{TRIES}\n{moves}\n", cluster.path(""));
    fs::write(cluster.path("program"), program).unwrap();
    cluster.sh(&format!(
        "cp '{MUSTER}' muster; chmod 755 program; chown {OWNER} ..
         printf 'ClusterName=test\\nNodeName=n1\\nPartitionName=main Nodes=n1 Default=YES\\n' >slurm.conf
         echo SubmitFilter=$PWD/program >>slurm.conf"
    ));
    let ran = cluster
        .run_as(OWNER, "./muster up --conf slurm.conf 9<slurm.conf && sbatch -H --wrap true");
    assert_eq!((ran.code, cluster.read("tried")), (0, OWNER.to_string()), "{ran:?}");
    let ran = cluster.run_as(OWNER, "muster token --role controller spare");
    assert_eq!(ran.code, 0, "{ran:?}");

    cluster.sh("chmod 700 program");
    let refusal = cluster.run("sbatch --wrap true").err;
    assert!(refusal.contains("cannot run ") && refusal.contains("Permission denied"), "{refusal}");
}
