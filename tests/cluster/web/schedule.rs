//! The schedule shows each thing as what it is, and no two jobs on one CPU.

use super::scene::{Scene, cases};
use crate::browser::Browser;
use crate::support::wait_for;

cases! {
    a_planned_job_has_its_real_split,
    a_suspended_job_stops_growing,
    drains_and_reservations_are_drawn,
    drains_and_reservations_stay_drawn_when_they_are_over,
}

/// The left, top, right and bottom edges of each matching bar, in pixels.
fn edges(browser: &Browser, bars: &str) -> Vec<Vec<f64>> {
    let edges = "((box) => [box.x, box.y, box.x + box.width, box.y + box.height])(it.getBBox())";
    let all = browser.each(&format!(".chart {bars} rect"), edges);
    all.iter().map(|edges| edges.split(',').map(|edge| edge.parse().unwrap()).collect()).collect()
}

/// A bar is a few pixels wide at least, so those of jobs that followed each other closely may touch.
#[track_caller]
fn assert_no_overlap(browser: &Browser) {
    let bars = edges(browser, "a");
    for (place, one) in bars.iter().enumerate() {
        for other in &bars[..place] {
            let common =
                |axis: usize| one[axis + 2].min(other[axis + 2]) - one[axis].max(other[axis]);
            assert!(common(0) < 4.0 || common(1) < 0.5, "{one:?} overlaps {other:?}");
        }
    }
}

/// What the matching bars' tooltips say between their owner and their time.
fn tips(browser: &Browser, bars: &str) -> Vec<String> {
    browser.each(&format!(".chart {bars} title"), "it.textContent.split(/: | from/)[1]")
}

fn a_planned_job_has_its_real_split(scene @ Scene { browser, cluster, .. }: &Scene) {
    cluster.started("-w n1 -c 12 -t 50", "true");
    cluster.started("-w n2 -c 16 -t 10", "true");
    cluster.submit("-N2 -n20 -w n1,n2 -t 20 --wrap true");
    scene.open("schedule");
    wait_for(["4 CPUs on n1, is planned", "16 CPUs on n2, is planned"], || {
        tips(browser, ".planned")
    });
    let heights = Vec::from_iter(edges(browser, ".planned").iter().map(|it| it[3] - it[1]));
    assert_eq!((heights[1] / heights[0]).round(), 4.0);
    assert_no_overlap(browser);
}

fn a_suspended_job_stops_growing(scene @ Scene { browser, cluster, .. }: &Scene) {
    let job = cluster.started("-J paused -w n3 -c 16 -t 30", "true");
    cluster.sh(&format!("scontrol suspend {job}"));
    let urgent = cluster.started("-J urgent -w n3 -c 16 -t 30", "true");
    scene.open("schedule?nodes=n3");
    let its_bars = format!("a[href$='job={job}']");
    assert_eq!(tips(browser, &its_bars), ["16 CPUs on n3, runs", "16 CPUs on n3, is suspended"]);
    assert_eq!(browser.texts(".names .note"), ["allocated", "suspended"]);
    assert_no_overlap(browser);

    cluster.run(&format!("scancel {urgent}; muster wait {urgent}"));
    cluster.sh(&format!("scontrol resume {job}"));
    let phases =
        ["may run", "runs", "is suspended", "runs"].map(|it| format!("16 CPUs on n3, {it}"));
    wait_for(phases, || tips(browser, &its_bars));
}

fn drains_and_reservations_are_drawn(scene @ Scene { browser, cluster, .. }: &Scene) {
    cluster.sh("scontrol update NodeName=n4 State=DRAIN Reason=fan
                scontrol create reservation ReservationName=course StartTime=now+15minutes Duration=30 Nodes=n3 Users=root");
    scene.open("schedule?nodes=n[3-4]");
    assert_eq!(
        browser.texts(".chart .wait div, .chart .calm div"),
        ["drained: fan", "reservation course"]
    );
    let width = browser.ask("document.querySelector('.plot').clientWidth").as_f64().unwrap();
    // The chart has an hour on each side of the present.
    let minutes = |bars| {
        [0, 2].map(|side: usize| (edges(browser, bars)[0][side] / width * 120.0 - 60.0).round())
    };
    assert_eq!([minutes(".wait"), minutes(".calm")], [[0.0, 60.0], [15.0, 45.0]]);
    cluster.sh("scontrol update NodeName=n4 State=RESUME; scontrol delete ReservationName=course");
    wait_for(0, || browser.texts(".chart .calm").len());
    assert_eq!(minutes(".wait"), [0.0, 0.0]);
}

fn drains_and_reservations_stay_drawn_when_they_are_over(
    scene @ Scene { browser, cluster, .. }: &Scene,
) {
    cluster.sh("scontrol create reservation ReservationName=demo StartTime=now Duration=30 Nodes=n1 Users=root
                scontrol update NodeName=n1 State=DRAIN Reason=dust
                scontrol update NodeName=n1 State=DOWN Reason=smoke
                scontrol update NodeName=n1 State=RESUME
                scontrol delete ReservationName=demo");
    scene.open("schedule?nodes=n1");
    let ended = || browser.each(".chart .closed title", "it.textContent.split(', from')[0]");
    let expected =
        ["n1 is drained: dust", "n1 is down and drained: smoke", "reservation demo: 16 CPUs on n1"];
    assert_eq!(ended(), expected);
    scene.open("schedule?nodes=n1&span=1+day");
    assert_eq!(ended(), expected);
    scene.slide_to("slider.min");
    assert_eq!(ended(), [""; 0]);
}
