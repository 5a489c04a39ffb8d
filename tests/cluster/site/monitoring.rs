//! What watches a cluster: Prometheus with the shipped rules, the health check, and `muster doctor`.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{Cluster, free_address, source, wait_for};

crate::tests! {
    Programs(&["curl", "prometheus", "promtool"]): prometheus_scrapes_every_metric_that_the_rules_and_the_dashboard_use,
    Nothing: each_alert_has_a_runbook,
    Nothing: the_doctor_passes_a_healthy_cluster_and_names_a_lost_controller,
}

fn shipped(name: &str) -> String {
    fs::read_to_string(source(name)).unwrap()
}

fn prometheus_scrapes_every_metric_that_the_rules_and_the_dashboard_use() {
    let cluster = Cluster::with_settings(&format!("Witnesses=http://{}", free_address()));
    let server = free_address();
    cluster.submit("-W --wrap true");
    let addresses = cluster.local.addresses().unwrap();
    let targets = Vec::from_iter(addresses.iter().map(|it| format!("127.0.0.1:{}", it.port + 2)));
    let rules = source("deploy/monitoring/alerts.yml");
    let settings = format!(
        "global: {{scrape_interval: 1s}}\nrule_files: [{rules:?}]\n\
         scrape_configs: [{{job_name: muster, static_configs: [{{targets: {targets:?}}}]}}]\n"
    );
    fs::write(cluster.path("prometheus.yml"), settings).unwrap();
    cluster.sh(&format!("promtool check config prometheus.yml; promtool check rules {rules:?}"));
    let _prometheus = cluster.daemon(&format!(
        "prometheus --config.file=prometheus.yml --storage.tsdb.path=series --web.listen-address={server}"
    ));
    let query =
        |text: &str| cluster.run(&format!("promtool query instant http://{server} '{text}'"));
    wait_for(true, || query("sum(up)").out.contains("=> 3 "));
    wait_for(true, || {
        query("sum(muster_jobs_ended_total{state=\"completed\"})").out.contains("=> 1 ")
    });

    let dashboard = shipped("deploy/monitoring/dashboard.json");
    let panels = serde_json::from_str::<serde_json::Value>(&dashboard).unwrap()["panels"].take();
    for target in panels.as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap())
    {
        let expression = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        assert_eq!(query(&expression).code, 0, "{expression}");
    }
    let text =
        shipped("deploy/monitoring/alerts.yml") + &dashboard + &shipped("docs/monitoring.md");
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in BTreeSet::from_iter(words.filter(|word| word.starts_with("muster_"))) {
        wait_for((name, true), || (name, query(name).out.contains("=>")));
    }

    let health = || {
        cluster.run(&format!("curl -s --noproxy '*' -w %{{http_code}} {}/health", targets[0])).out
    };
    wait_for("ok\n200", health);
    cluster.kill("ctl2");
    cluster.kill("ctl3");
    wait_for("no controller leads\n503", health);
}

fn each_alert_has_a_runbook() {
    let after = |prefix: &str, text: String| {
        Vec::from_iter(
            text.lines().filter_map(|line| Some(line.trim().strip_prefix(prefix)?.to_owned())),
        )
    };
    let alerts = after("- alert: ", shipped("deploy/monitoring/alerts.yml"));
    assert!(!alerts.is_empty());
    assert_eq!(alerts, after("### ", shipped("docs/monitoring.md")));
}

fn the_doctor_passes_a_healthy_cluster_and_names_a_lost_controller() {
    let cluster = Cluster::start();
    assert!(cluster.sh("muster doctor").contains("all 3 controllers answer"));
    cluster.kill("ctl3");
    let ran = cluster.run("muster doctor");
    assert!(ran.code == 1 && ran.out.contains("FAIL  quorum        ctl3: no answer"), "{ran:?}");
}
