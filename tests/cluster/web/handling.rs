//! A page in a reader's hands: selecting, mistyping, sliding, going back, and a narrow window.

use super::scene::{Scene, ZONE, cases};
use crate::support::wait_for;

cases! {
    a_selection_pauses_the_page_and_says_so,
    a_mistyped_filter_keeps_its_form,
    a_refused_moment_or_job_keeps_the_slider,
    the_slider_is_right_after_back,
    the_slider_has_the_time_zone_of_the_page,
    a_narrow_window_is_readable_and_keeps_its_scrolling,
}

fn a_selection_pauses_the_page_and_says_so(scene @ Scene { browser, cluster, .. }: &Scene) {
    cluster.submit("-H -J first --wrap true");
    scene.open("");
    let is_note_shown = || browser.ask("document.getElementById('paused').checkVisibility()");
    browser.ask("getSelection().selectAllChildren(document.querySelector('#queue td.name'))");
    browser.await_text("#status", "Paused");
    assert_eq!(is_note_shown(), true);
    cluster.submit("-H -J second --wrap true");
    assert_eq!(browser.ask("getSelection().toString()"), "first");
    browser.click("#nodes h2");
    browser.await_text("#queue", "second");
    assert_eq!((browser.text("#status"), is_note_shown()), ("Live".into(), false.into()));
}

fn a_mistyped_filter_keeps_its_form(scene @ Scene { browser, .. }: &Scene) {
    let too_long = "x".repeat(1100);
    for (page, field, typed, error) in [
        ("audit", "job", "12x", "12x is not a job's id"),
        ("audit", "kind", "job_endd", "job_endd"),
        ("schedule", "nodes", "n[1-", "host"),
        ("schedule", "nodes", "m1", "No node is named m1."),
        ("", "search", &too_long, "a search may have"),
    ] {
        scene.open(&format!("{page}?{field}={typed}"));
        let shown = browser.text("section:has(form[role=search]) .fault");
        assert!(shown.contains(error), "{typed}: {shown}");
        let kept = browser.each(&format!("[type=search][name={field}]"), "it.value");
        assert_eq!((kept, browser.texts("#slider").len()), (vec![typed.to_owned()], 1));
    }
    scene.fill("search", "");
    assert_eq!(browser.text(".fault"), "");
}

fn a_refused_moment_or_job_keeps_the_slider(scene @ Scene { browser, cluster, .. }: &Scene) {
    let job = cluster.submit("-H --wrap true");
    scene.open(&format!("job?job={job}"));
    scene.slide_to("slider.min");
    browser.await_text("#notice", &format!("you can see no job {job}"));
    scene.fill("at", "soon");
    browser.await_text("#notice", "That is no moment");
    assert_eq!(browser.each(".timeline [name=at]", "it.value"), ["soon"]);
    scene.slide_to("slider.max");
    assert_eq!(browser.texts("h1 .badge"), ["PENDING"]);
}

fn the_slider_is_right_after_back(scene @ Scene { browser, .. }: &Scene) {
    let place = || browser.ask("(slider.value - slider.min) / (slider.max - slider.min)").as_f64();
    scene.open("accounts");
    scene.slide_to("(Number(slider.min) + Number(slider.max)) / 2");
    let middle = (browser.ask("slider.value"), browser.text("#moment"));
    scene.slide_to("slider.min");
    browser.back();
    wait_for(middle, || (browser.ask("slider.value"), browser.text("#moment")));
    browser.back();
    wait_for(Some(1.0), place);
    assert_eq!(browser.text("#status"), "Live");
}

fn the_slider_has_the_time_zone_of_the_page(scene @ Scene { browser, cluster, .. }: &Scene) {
    scene.open("audit?kind=founded");
    browser.await_text("#events", "founded");
    let founded = browser.ask("Math.floor(slider.min / 1000)");
    let time = cluster.sh(&format!("{ZONE} date -d @{founded} '+%F %T'"));
    assert!(browser.text("#events td.brief").starts_with(&time));
    browser.ask("(slider.value = slider.min, slider.dispatchEvent(new Event('input')))");
    assert_eq!(browser.text("#moment"), time);
    scene.slide_to("slider.min");
    assert!(browser.text("#moment").starts_with(&format!("{time} NPT")));
}

fn a_narrow_window_is_readable_and_keeps_its_scrolling(
    scene @ Scene { browser, cluster, .. }: &Scene,
) {
    let job = cluster.started("-t 30", "true");
    let widths = [700_u32, 360];
    let charts = ["schedule", "accounts", "goodput", &format!("job?job={job}")];
    for page in charts.into_iter().chain(["suspects", "audit", ""]) {
        scene.open(page);
        for width in widths {
            browser.resize(width);
            let needed = browser.ask("document.documentElement.scrollWidth");
            assert!(needed.as_u64() <= Some(width.into()), "{page} needs {needed} pixels");
            let labels = ".names text, .ticks g:first-child text, .chart a div";
            let heights = browser.each(labels, "it.getBoundingClientRect().height");
            assert_eq!(!heights.is_empty(), charts.contains(&page));
            assert!(
                heights.iter().all(|height| height.parse::<f64>().unwrap() >= 11.0),
                "{page}: {heights:?}"
            );
        }
    }
    cluster.sh("for _ in {1..8}; do sbatch -QH -J $(printf %060d 0) --wrap true; done");
    wait_for(9, || browser.rows("#queue").len());
    for width in widths {
        browser.resize(width);
        let table = "document.querySelector('#queue .scroll')";
        browser.ask(&format!("({table}.scrollLeft = 10, scrollTo(0, 100))"));
        let name = format!("after-{width}");
        cluster.submit(&format!("-H -J {name} --wrap true"));
        browser.await_text("#queue", &name);
        assert_eq!(browser.ask(&format!("[{table}.scrollLeft, scrollY].join()")), "10,100");
        let ends = browser.each("#queue .words", "it.getBoundingClientRect().right <= innerWidth");
        assert!(ends.iter().all(|is_seen| is_seen == "true"), "why a job waits is out of sight");
    }
}
