//! Erasure reaches every controller's disk, and takes nothing that a live job needs.

use muster::local::CONTROLLERS;

use crate::support::{Cluster, wait_for};

crate::tests! {
    Nothing: an_erasure_reaches_a_controller_that_was_down_and_one_that_is_new,
    Nothing: what_a_live_job_has_is_kept_and_what_is_erased_can_be_handed_in_again,
    Nothing: retention_erases_by_age,
    Nothing: an_environment_goes_once_its_last_job_is_min_job_age_old,
    Nothing: scripts_go_too_without_job_script,
    Nothing: environments_that_are_kept_can_be_erased_apart_from_scripts,
}

/// Lists the secrets found in any file of the cluster, each with the top-level folder that holds it.
fn secrets(cluster: &Cluster) -> String {
    let search =
        "grep -rao --exclude-dir=bin 'hush-[a-z]\\{3\\}' | sed 's|/.*:hush||' | sort -u | xargs";
    cluster.run(&format!("cd $MUSTER_DIR; {search}")).out
}

fn an_erasure_reaches_a_controller_that_was_down_and_one_that_is_new() {
    let cluster = Cluster::start();
    cluster.sh("printf '#!/bin/sh\\nsrun true hush-\"\"stp # hush-scr\\n' >job; TOKEN=hush-env sbatch -W job hush-arg");
    cluster.sh("sbatch -W --wrap ': hush-own'");
    let leader = cluster.leader();
    let away = CONTROLLERS.into_iter().find(|name| *name != leader).unwrap();
    wait_for(true, || secrets(&cluster).contains(&format!("{away}-own")));
    cluster.kill(away);

    let ran = cluster.run("muster log erase --job 1");
    assert!(ran.code == 0 && ran.err.contains(&format!("{away} still has its copies")), "{ran:?}");
    let left = secrets(&cluster).replace(&format!("{away}-"), "away-");
    assert_eq!(left.matches("away-").count(), 5, "{left}");
    assert_eq!(left.split(' ').count(), 7, "{left}");
    cluster.up();
    wait_for("ctl1-own ctl2-own ctl3-own", || secrets(&cluster));

    cluster.kill(away);
    cluster.sh(&format!("rm -r $MUSTER_DIR/{away}/*; muster repair $MUSTER_DIR/{away}; muster up"));
    wait_for(0, || cluster.run("muster log verify").code);
    assert_eq!(secrets(&cluster), "ctl1-own ctl2-own ctl3-own");
    assert!(cluster.run("scontrol write batch_script 1 -").err.contains("has been erased"));
    assert!(cluster.run("scontrol requeue 1").err.contains("has been erased"));
    assert!(cluster.sh("sacct -j 1 --env-vars").ends_with("NONE"));
    assert_eq!(cluster.account("1", "State"), "COMPLETED");
    assert!(cluster.sh("muster log show --job 1 --kind erased").ends_with("attachments of job 1"));
}

fn what_a_live_job_has_is_kept_and_what_is_erased_can_be_handed_in_again() {
    let cluster = Cluster::start();
    cluster.sh("printf '#!/bin/sh\\necho hush-scr\\n' >job; sbatch -W job; sbatch -H job");
    assert!(cluster.run("muster log erase --job 2").err.ends_with("job 2: Job has not ended"));
    let ran = cluster.run("muster log erase --user $(id -u)");
    assert!(ran.code == 1 && ran.err.contains("kept what live jobs also have (2)"), "{ran:?}");
    cluster.sh("scontrol release 2; muster wait 2; muster log erase --user $(id -u)");
    assert_eq!(cluster.read("slurm-2.out"), "hush-scr");
    wait_for("", || secrets(&cluster));

    cluster.sh("sbatch -W job; muster log verify");
    assert_eq!(cluster.read("slurm-3.out"), "hush-scr");
    assert!(
        cluster.sh("sacct -Bj 3").contains("hush") && !cluster.sh("sacct -Bj 1,2").contains("hush")
    );
}

fn retention_erases_by_age() {
    let cluster = Cluster::with_settings("ScriptRetention=0:01");
    let waiting = cluster.submit("-H --wrap ': hush-new'");
    cluster.sh("sbatch -W --wrap ': hush-old'");
    wait_for("ctl1-new ctl2-new ctl3-new", || secrets(&cluster));
    cluster.sh(&format!("scontrol release {waiting}; muster wait {waiting}"));
    wait_for("", || secrets(&cluster));
    assert!(
        cluster
            .sh("muster log verify; muster log show -k erased")
            .ends_with("older than ScriptRetention")
    );
}

fn an_environment_goes_once_its_last_job_is_min_job_age_old() {
    let cluster = Cluster::with_settings("MinJobAge=1");
    let leader = cluster.leader();
    let away = CONTROLLERS.into_iter().find(|name| *name != leader).unwrap();
    cluster.sh("printf '#!/bin/sh\\n[ ${#TOKEN} = 8 ] && STEP=hush-\"\"stp srun true\\n' >job
        TOKEN=hush-arr sbatch -H -a 0-1 job; sbatch -H --export=ALL,TOKEN=hush-env job");
    wait_for(true, || secrets(&cluster).contains(&format!("{away}-env")));
    assert!(cluster.account("2", "SubmitLine").ends_with("TOKEN=hush-env job"));
    cluster.kill(away);
    cluster.sh("scontrol release 1_0; muster wait 1_0; scontrol release 2; muster wait 2");
    cluster.up();
    wait_for("ctl1-arr ctl2-arr ctl3-arr", || secrets(&cluster));
    assert!(cluster.run("scontrol requeue 2").err.contains("has been erased"));
    assert!(cluster.account("2", "SubmitLine").ends_with("--export=ALL,TOKEN=... job"));
    assert!(cluster.sh("sacct -Bj 2").contains("srun true"));

    cluster.sh("scontrol release 1_1; muster wait 1");
    wait_for("", || secrets(&cluster));
    cluster.sh("sbatch -W --export=ALL,TOKEN=hush-env job");
    assert!(cluster.run("scontrol requeue 2").err.contains("has been erased"));
    let logged = cluster.sh("muster log verify; muster log show -k erased");
    assert!(logged.ends_with("older than MinJobAge"), "{logged}");
}

fn scripts_go_too_without_job_script() {
    let cluster = Cluster::with_settings("MinJobAge=1\nAccountingStoreFlags=job_env");
    cluster.sh("TOKEN=hush-env sbatch -W --wrap ': hush-scr'");
    wait_for("ctl1-env ctl2-env ctl3-env", || secrets(&cluster));
    assert!(cluster.run("scontrol requeue 1").err.contains("has been erased"));
    assert!(cluster.account("1", "SubmitLine").ends_with("-W --wrap ..."));
}

fn environments_that_are_kept_can_be_erased_apart_from_scripts() {
    let cluster = Cluster::with_settings("AccountingStoreFlags=job_env,job_script");
    cluster.sh("TOKEN=hush-env sbatch -W --wrap ': hush-scr'; muster log erase --environments");
    wait_for("ctl1-scr ctl2-scr ctl3-scr", || secrets(&cluster));
    assert!(cluster.sh("muster log show -k erased").ends_with("that held environments"));
}
