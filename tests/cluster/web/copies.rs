//! `muster web --from`: copies that are damaged or torn, several at once, and a time past the end.

use super::scene::{ForwardedWeb, Scene, cases};

cases! {
    copies_are_open_at_once_each_with_its_verdict_and_its_sound_part,
    damage_is_found_behind_an_index_that_was_built_before_it,
    a_copy_with_no_sound_part_has_only_its_verdict,
    a_time_past_the_end_has_a_notice,
}

const LOG: &str = "\"$MUSTER_DIR/$(muster leader)/log\"";

fn serve_copy(scene: &Scene, folder: &str) -> ForwardedWeb {
    ForwardedWeb::start(&scene.cluster, &format!("env -u SLURM_CONF muster web --from {folder}"))
}

/// Submits the jobs `early` and then `late`, and copies the log. Returns the id of `early`, and an
/// offset between the two.
fn copy_with_two_jobs(Scene { cluster, .. }: &Scene, folder: &str) -> (String, u64) {
    let early = cluster.submit("-H -J early --wrap true");
    let pad = "for _ in 1 2 3; do sbatch -QH --wrap true; done";
    let size: u64 = cluster.sh(&format!("{pad}; stat -c %s {LOG}/*.log")).parse().unwrap();
    cluster.sh(&format!("sbatch -QH -J late --wrap true; {pad}; cp -r {LOG} {folder}"));
    (early, size - 8)
}

fn damage(scene: &Scene, folder: &str, offset: u64) {
    let file = format!("$(ls {folder}/*.log)");
    scene
        .cluster
        .sh(&format!("printf XXXX | dd of={file} bs=1 seek={offset} conv=notrunc status=none"));
}

fn copies_are_open_at_once_each_with_its_verdict_and_its_sound_part(scene: &Scene) {
    let Scene { browser, cluster, .. } = scene;
    let (early, offset) = copy_with_two_jobs(scene, "whole");
    cluster.sh("cp -r whole damaged; cp -r whole torn; truncate -s -3 torn/*.log");
    damage(scene, "damaged", offset);
    let webs = ["whole", "damaged", "torn"].map(|folder| serve_copy(scene, folder));
    let verdicts = ["The log is sound", "a frame fails its checksum", "the last frame is damaged"];
    for ((web, verdict), has_late) in webs.iter().zip(verdicts).zip([true, false, true]) {
        browser.open(&web.address);
        browser.await_text("#verdict", verdict);
        let names = browser.texts("#queue td.name");
        assert_eq!(["early", "late"].map(|it| names.contains(&it.into())), [true, has_late]);
    }
    for (page, selector, text) in [
        ("schedule", ".names", "n1"),
        ("suspects", "#suspects", "Suspects"),
        ("accounts", "#accounts", "user root"),
        ("goodput", "#goodput tbody", "cpu"),
        (&format!("job?job={early}"), "h1", "early"),
        ("audit", "#events", "job_submitted"),
    ] {
        browser.open(&format!("{}{page}", webs[1].address));
        let main = browser.text("main");
        assert!(main.contains(verdicts[1]) && browser.text(selector).contains(text), "{main}");
    }
}

fn damage_is_found_behind_an_index_that_was_built_before_it(scene @ Scene { browser, .. }: &Scene) {
    let (_, offset) = copy_with_two_jobs(scene, "rotting");
    let web = serve_copy(scene, "rotting");
    browser.open(&format!("{}audit", web.address));
    browser.await_text("#verdict", "The log is sound");
    damage(scene, "rotting", offset);
    browser.click("#verification button");
    browser.await_text("#verdict", "a frame fails its checksum");
    browser.open(&web.address);
    let names = browser.texts("#queue td.name");
    assert!(names.contains(&"early".into()) && !names.contains(&"late".into()), "{names:?}");
}

fn a_copy_with_no_sound_part_has_only_its_verdict(scene @ Scene { browser, cluster, .. }: &Scene) {
    // The first is in the segment's header, and the second in its first entries.
    for offset in [10, 300] {
        let folder = format!("ruined-{offset}");
        cluster.sh(&format!("cp -r {LOG} {folder}"));
        damage(scene, &folder, offset);
        let web = serve_copy(scene, &folder);
        browser.open(&web.address);
        browser.await_text("#verdict.fault", "at offset");
        browser.await_text("#notice", "No part of this copy is sound");
    }
    let no_log = cluster.run("mkdir empty; timeout 60 muster web --from empty");
    assert_eq!((no_log.code, &*no_log.out), (1, ""), "{}", no_log.err);
}

fn a_time_past_the_end_has_a_notice(scene @ Scene { browser, cluster, .. }: &Scene) {
    cluster.sh(&format!("cp -r {LOG} past"));
    let web = serve_copy(scene, "past");
    browser.open(&web.address);
    assert_eq!(browser.text("#notice"), "");
    scene.fill("at", "2099-01-01");
    browser.await_text("#notice", "the log goes no further than");
    assert_eq!(browser.texts("#nodes .grid a").len(), 4);
    scene.open("?at=2099-01-01");
    browser.await_text("#notice", "the log goes no further than");
}
