//! `muster web`, in a real browser and from the outside.

mod copies;
mod figures;
mod goodput;
mod handling;
mod scene;
mod schedule;

use std::fs;

use self::scene::Scene;
use crate::browser::{self, Browser};
use crate::support::{BackgroundProcess, Cluster, wait_for};

crate::tests! {
    That(browser::is_there): a_page_follows_jobs_and_failovers_and_goes_back_in_time,
    That(browser::is_there): every_page_keeps_users_text_as_text_live_and_from_a_copy,
    Programs(&["chromedriver", "curl", "setpriv"]): the_pages_are_right_through_a_forwarded_port,
    Programs(&["curl"]): a_request_needs_the_token_and_a_local_host,
    Programs(&["curl", "setpriv"]): the_dashboard_has_its_users_rights,
    Programs(&["curl"]): long_lists_come_a_page_at_a_time,
}

const ENTER: &str = "\u{e007}";
const HOME: &str = "\u{e011}";
const RIGHT: &str = "\u{e014}";

/// Starts `muster web`, and returns the process and the address that it prints.
fn serve(cluster: &Cluster, command: &str) -> (BackgroundProcess, String) {
    let _ = fs::remove_file(cluster.path("address"));
    let daemon = cluster.daemon(&format!("{command} >address"));
    wait_for(true, || cluster.read("address").ends_with('/'));
    (daemon, cluster.read("address"))
}

/// Returns the HTTP status and the body.
fn fetch(cluster: &Cluster, arguments: &str) -> (String, String) {
    let status =
        cluster.sh(&format!("curl -sg --noproxy '*' -o body -w '%{{http_code}}' {arguments}"));
    (status, cluster.read("body"))
}

/// These cases share a cluster and a browser, which take longer to start than most of them take to run.
fn the_pages_are_right_through_a_forwarded_port() {
    Scene::start().run(
        &[figures::CASES, goodput::CASES, schedule::CASES, handling::CASES, copies::CASES].concat(),
    );
}

fn a_page_follows_jobs_and_failovers_and_goes_back_in_time() {
    let cluster = Cluster::start();
    let (_web, address) = serve(&cluster, "muster web");
    let browser = Browser::start(&cluster);
    browser.open(&address);
    browser.await_text("#queue", "No jobs");
    browser.ask("window.isSamePage = true");
    let early = cluster.started("-J early -w n1 -c 1024 -t 30", "true");
    browser.await_text("#queue tbody tr", "early");
    browser.await_text("#nodes .grid a", "n1 allocated");

    let leader = cluster.leader();
    let card = "[data-role=leader] strong";
    browser.await_text(card, &leader);
    cluster.kill(&leader);
    cluster.submit("-J later -w n1 --wrap true");
    browser.await_text("#queue tbody tr", "Resources It needs 1 CPU and 100M of memory on 1 node.");
    browser.await_text(card, &cluster.leader());
    browser.await_text("[data-role=unreachable] strong", &leader);
    assert_eq!(browser.ask("window.isSamePage"), true);

    browser.ask("document.querySelector('#nodes .grid a').focus()");
    browser.press(&format!("{RIGHT}{ENTER}"));
    browser.await_text(".chart", "n2");
    browser.open(&format!("{address}schedule"));
    browser.await_text(".chart .planned title", "later");
    browser.await_text(".chart .ahead title", "early");
    browser.open(&address);
    browser.press(&format!("/EARL{ENTER}"));
    wait_for(true, || {
        browser.text("#queue").contains("early") && !browser.text("#queue").contains("later")
    });

    let then = browser.ask("Number(slider.max)");
    cluster.sh(&format!("scancel -n later; touch go; muster wait {early}"));
    browser.open(&address);
    browser.await_text("#queue", "No jobs");
    browser.ask(&format!("(slider.value = {then}, slider.dispatchEvent(new Event('change')))"));
    browser.await_text("#queue tbody tr", "later");
    browser.await_text("#nodes .grid a", "n1 allocated");
    wait_for("slider", || browser.ask("document.activeElement.id"));
    browser.press(HOME);
    browser.await_text("#queue", "No jobs");

    let backgrounds = ["light", "dark"].map(|scheme| {
        browser.prefer(scheme);
        browser.ask("getComputedStyle(document.body).backgroundColor")
    });
    assert_eq!(backgrounds, ["rgb(244, 245, 247)", "rgb(17, 20, 24)"]);
}

fn every_page_keeps_users_text_as_text_live_and_from_a_copy() {
    const NAME: &str = "<script>window.ran=1</script><img src=x>";
    let cluster = Cluster::start();
    cluster.sh("sacctmgr -i add account physics fairshare=3");
    let job = cluster.submit(&format!("-W -J '{NAME}' --comment '\"{NAME}' --wrap 'srun true'"));
    cluster.sh("sbatch -QH --wrap true; cp -r \"$MUSTER_DIR/$(muster leader)/log\" copy");
    let browser = Browser::start(&cluster);
    for command in ["muster web", "env -u SLURM_CONF muster web --from copy"] {
        let (_web, address) = serve(&cluster, command);
        for (page, selector, text) in [
            ("?state=with+recent", "#queue", NAME),
            (&format!("?search=%22%3E{NAME}"), "#queue", "No jobs"),
            (&format!("job?job={job}"), "h1", NAME),
            (&format!("job?job={job}"), "#job", "billing-hours"),
            (&format!("job?job={job}"), "#steps tbody", &format!("{job}.0trueCOMPLETED")),
            (&format!("job?job={NAME}"), "#notice", NAME),
            ("schedule", ".chart a title", NAME),
            ("accounts", "#accounts tbody", "physics30.750000"),
            ("audit?kind=job_submitted", "#events", NAME),
            ("audit", "#verification", "The log is sound"),
            ("audit?at=%231", "#moment", "#1"),
            ("?at=soon", "#notice", "That is no moment"),
        ] {
            browser.open(&format!("{address}{page}"));
            browser.await_text(selector, text);
            let injected =
                "[window.ran ?? 0, document.scripts.length, document.images.length].join()";
            assert_eq!(browser.ask(injected), "0,1,0", "{page}");
        }
    }
}

fn a_request_needs_the_token_and_a_local_host() {
    let cluster = Cluster::start();
    let (_web, address) = serve(&cluster, "env MUSTER_TIMEOUT=2 muster web");
    let (origin, _) = address.trim_end_matches('/').rsplit_once('/').unwrap();
    assert!(origin.starts_with("http://127.0.0.1:"), "{address}");
    for (arguments, status) in [
        (address.clone(), "200"),
        (format!("{address} -H 'Host: localhost:8000'"), "200"),
        (format!("{address} -H 'Host: example.org'"), "403"),
        (format!("{address}style.css -H 'Host: localhost.example.org'"), "403"),
        (format!("{address} -H Host:"), "403"),
        (format!("{origin}/"), "403"),
        (format!("{origin}/{}/", "0".repeat(32)), "403"),
        (format!("{origin}/news"), "403"),
        (format!("{origin}/verify -X POST"), "403"),
        (format!("{address}job?job=99"), "400"),
    ] {
        assert_eq!(fetch(&cluster, &arguments).0, status, "{arguments}");
    }
    cluster.kill("ctl1");
    cluster.kill("ctl2");
    let (status, page) = fetch(&cluster, &address);
    assert_eq!((&*status, page.matches("data-role=\"unreachable\"").count()), ("503", 2), "{page}");
    assert_eq!(fetch(&cluster, &format!("{address}?at=end")).0, "503");
}

fn the_dashboard_has_its_users_rights() {
    let cluster = Cluster::with_settings("PrivateData=jobs");
    let secret = cluster.submit("-H -J secret --wrap true");
    cluster.run_as(61001, "sbatch -H -J mine --wrap true");
    let (_web, address) =
        serve(&cluster, "setpriv --reuid 61001 --regid 61001 --clear-groups muster web");
    for page in ["", "audit"] {
        let (_, page) = fetch(&cluster, &format!("{address}{page}"));
        assert!(page.contains("mine") && !page.contains("secret"), "{page}");
    }
    assert!(fetch(&cluster, &format!("{address}?search=secret")).1.contains("No jobs"));
    assert!(fetch(&cluster, &format!("{address}job?job={secret}")).1.contains("Invalid job id"));
    wait_for(true, || fetch(&cluster, &format!("{address}audit")).1.contains("Only auditors"));
}

fn long_lists_come_a_page_at_a_time() {
    let cluster = Cluster::start();
    cluster.sh("for _ in {1..120}; do sbatch -QH --wrap true; done
                echo 'NodeName=far[1-998] CPUs=4' >>slurm.conf; muster config apply slurm.conf");
    let (_web, address) = serve(&cluster, "muster web");
    let page = |query: &str| fetch(&cluster, &format!("'{address}{query}'")).1;
    let jobs = |page: &str| {
        Vec::from_iter(
            page.split("job?job=")
                .skip(1)
                .map(|rest| rest[..rest.find('"').unwrap()].parse::<u64>().unwrap()),
        )
    };
    assert_eq!(jobs(&page("?skip=100")), Vec::from_iter((1..=20).rev()));
    assert_eq!(page("").matches("data-use=").count(), 500);
    assert!(page("schedule?skip=24").contains("25 to 48 of 1000"));

    let newest = page("audit?kind=job_submitted");
    let (_, place) = newest.split_once("before=").unwrap();
    let earlier =
        page(&format!("audit?kind=job_submitted&before={}", place.split('&').next().unwrap()));
    assert_eq!([jobs(&newest), jobs(&earlier)].concat(), Vec::from_iter((1..=120).rev()));

    let array = cluster.submit("-H -a 1-4 --wrap true");
    cluster.sh(&format!("scontrol update JobId={array}_3 Priority=999999"));
    let of_task = |task| page(&format!("audit?job={array}_{task}"));
    assert!(of_task(3).contains("Priority (null) -&gt; 999999"));
    assert!(of_task(2).contains("job_submitted") && !of_task(2).contains("999999"));
}
