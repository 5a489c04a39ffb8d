//! The pages' figures are the commands' figures, and a search finds what was asked for.

use super::scene::{ForwardedWeb, Scene, ZONE, cases};
use crate::support::source;

cases! {
    an_array_is_summed_up_by_state,
    every_failed_task_of_an_array_is_on_some_page,
    attempts_and_steps_are_those_of_sacct,
    a_failed_step_is_red,
    the_queue_counts_waiting_tasks_and_finds_one,
    the_audit_page_finds_one_task,
    an_ordinary_user_is_told_who_may_verify,
    shares_are_those_of_sshare,
    an_imported_job_is_marked,
}

/// Runs an array whose tasks fail unless their index `i` passes the shell's arithmetic test.
fn ended_array(scene: &Scene, options: &str, passes: &str) -> String {
    let array = scene
        .cluster
        .submit(&format!("{options} --wrap 'i=$SLURM_ARRAY_TASK_ID; [ $(({passes})) = 1 ]'"));
    scene.cluster.run(&format!("muster wait {array}"));
    array
}

fn an_array_is_summed_up_by_state(scene @ Scene { browser, .. }: &Scene) {
    let array = ended_array(scene, "-a 0-3", "i != 1");
    scene.open(&format!("job?job={array}"));
    assert_eq!(browser.texts("h1 .badge"), ["3 COMPLETED", "1 FAILED"]);
    assert!(browser.text("dl").ends_with("/slurm-%A_%a.out"), "{}", browser.text("dl"));
    browser.click("h1 .bad");
    assert_eq!(browser.texts("#attempts td:first-child"), [format!("{array}_1")]);
    browser.click("#attempts td a");
    assert_eq!(browser.texts("h1 .badge"), ["FAILED"]);
    assert!(browser.text("dl").ends_with(&format!("/slurm-{array}_1.out")));
}

fn every_failed_task_of_an_array_is_on_some_page(scene @ Scene { browser, cluster, .. }: &Scene) {
    let array = ended_array(scene, "-a 0-104 -o /dev/null", "i % 52 == 0");
    scene.open(&format!("job?job={array}"));
    browser.click("h1 .bad");
    let mut listed = browser.texts("#attempts td:first-child");
    browser.click("#attempts a[rel=next]");
    listed.extend(browser.texts("#attempts td:first-child"));
    let failed = cluster
        .sh(&format!("sacct -XnP -j {array} -o JobID,State | sed -n 's/|FAILED//p' | sort -V"));
    assert_eq!((listed.len(), listed.join("\n")), (102, failed));
}

fn attempts_and_steps_are_those_of_sacct(scene @ Scene { browser, cluster, .. }: &Scene) {
    let [requeued, cancelled] = ["", ""].map(|options| cluster.started(options, "true"));
    cluster.sh(&format!("scontrol requeuehold {requeued}; scancel {cancelled}"));
    cluster.wait_state(&requeued, "PENDING");
    cluster.run(&format!("scancel {requeued}; muster wait {requeued} {cancelled}"));
    for (job, attempts) in [(requeued, 2), (cancelled, 1)] {
        let sacct = |options: &str| {
            cluster.sh(&format!("{ZONE} SLURM_TIME_FORMAT='%F %T' sacct -DnP -j {job} {options}"))
        };
        scene.open(&format!("job?job={job}"));
        let fields = "JobID,Restarts,State,ExitCode,Start,Elapsed,NodeList,AllocTRES";
        assert_eq!(browser.rows("#attempts").join("\n"), sacct(&format!("-X -o {fields}")));
        assert_eq!(browser.texts("#attempts td:nth-child(4)"), vec!["0:0"; attempts]);
        let fields = "JobID,JobName,State,ExitCode,Start,Elapsed,NodeList,NTasks,TotalCPU,MaxRSS";
        assert_eq!(browser.rows("#steps").join("\n"), sacct(&format!("-o {fields} | grep batch")));
    }
}

fn a_failed_step_is_red(scene @ Scene { browser, cluster, .. }: &Scene) {
    let job = cluster.submit("-W --wrap 'srun false; srun true'");
    scene.open(&format!("job?job={job}"));
    let colours = browser.each(".chart a:not(.planned) rect", "getComputedStyle(it).fill");
    let [green, red] = ["rgb(20, 112, 60)", "rgb(184, 35, 44)"];
    // The job, its script, and the two steps.
    assert_eq!(colours, [green, green, red, green]);
    assert_eq!(browser.texts("#steps .bad"), ["FAILED"]);
}

fn the_queue_counts_waiting_tasks_and_finds_one(scene @ Scene { browser, cluster, .. }: &Scene) {
    let ended = ended_array(scene, "-a 2-4", "1");
    let waiting = cluster.submit("-H -a 0-99 --wrap true");
    let named = cluster.submit("-H -J run_9999_3 --wrap true");
    scene.open("");
    assert_eq!(browser.texts("#queue > p .badge"), ["101 PENDING"]);
    assert_eq!(cluster.sh("squeue -hr | wc -l"), "101");
    assert_eq!(browser.text("#queue .pager"), "");
    let [waiting, ended] = [waiting, ended].map(|array| format!("{array}_3"));
    for (search, found) in [(&*waiting, &*waiting), (&ended, &ended), ("9999_3", &named)] {
        scene.fill("search", search);
        assert_eq!(browser.texts("#queue td:first-child"), [found]);
    }
}

fn the_audit_page_finds_one_task(scene @ Scene { browser, .. }: &Scene) {
    let array = ended_array(scene, "-a 2-4", "i != 3");
    scene.open("audit?kind=job_ended");
    scene.fill("job", &format!("{array}_3"));
    browser.await_text("#events", "FAILED");
    let ends = browser.rows("#events");
    assert!(matches!(&ends[..], [end] if end.contains("FAILED")), "{ends:#?}");
}

fn an_ordinary_user_is_told_who_may_verify(scene @ Scene { browser, cluster, .. }: &Scene) {
    let user = "setpriv --reuid 61001 --regid 61001 --clear-groups";
    let web = ForwardedWeb::start(cluster, &format!("{user} muster web"));
    browser.open(&format!("{}audit?kind=founded", web.address));
    browser.await_text("#verification", "Only auditors and administrators may verify");
    browser.click("#verification button");
    browser.await_text("#verification", "Only auditors and administrators may verify");
    assert_eq!(browser.each("[type=search][name=kind]", "it.value"), ["founded"]);
    assert_eq!(browser.text(".bad, .fault"), "");
    scene.open("audit");
    browser.await_text("#verification", "The log is sound");
    assert_eq!(cluster.sh("muster log show -k request_refused -u 61001"), "");
}

fn shares_are_those_of_sshare(scene @ Scene { browser, cluster, .. }: &Scene) {
    cluster.sh("sacctmgr -i add account physics fairshare=3
                sacctmgr -i add account optics parent=physics fairshare=parent
                sacctmgr -i add account plasma parent=physics fairshare=2
                sacctmgr -i add user ann account=physics fairshare=parent");
    scene.open("accounts?account=physics");
    let fields = "RawShares,NormShares,RawUsage,EffectvUsage,FairShare";
    for (name, options) in
        [("optics", "-A optics"), ("plasma", "-A plasma"), ("user ann", "-Uu ann")]
    {
        let figures = cluster.sh(&format!("sshare -nP {options} -o {fields}"));
        let rows = browser.rows("#accounts");
        assert!(rows.contains(&format!("{name}|{figures}|0.0|0.0")), "{figures} in {rows:#?}");
    }
    let bars = browser.texts(".chart title");
    for name in ["optics", "user ann"] {
        assert!(bars.contains(&format!("{name} has 75.0% of the shares")), "{bars:#?}");
    }
}

fn an_imported_job_is_marked(scene @ Scene { browser, cluster, .. }: &Scene) {
    let jobs = source("tests/cluster/slurm-jobs.txt");
    cluster.sh(&format!("grep -E '^(JobID|700002)' {jobs:?} >jobs; muster import jobs"));
    scene.open("job?job=700002");
    for part in ["h1", "#attempts"] {
        assert_eq!(browser.texts(&format!("{part} .badge")), ["FAILED", "imported"]);
    }
}
