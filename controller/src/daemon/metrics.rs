//! The Prometheus metrics. They are computed when they are scraped, and cost nothing in between.

use std::sync::atomic::AtomicU64;

use muster_core::index::ResourceAmounts;
use muster_core::state::State;
use muster_core::view::PresenceByNode;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::{Diagnostics, JobState, Timing, WitnessStatus};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::ControllerDaemon;
use crate::lock::lock;
use crate::platform::Platform;

type MetricLabels = Vec<(&'static str, String)>;

struct MetricSet(Registry);

impl MetricSet {
    fn gauges(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (MetricLabels, f64)>,
    ) {
        let family = Family::<MetricLabels, Gauge<f64, AtomicU64>>::default();
        all.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }

    fn counters(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (MetricLabels, f64)>,
    ) {
        let family = Family::<MetricLabels, Counter<f64, AtomicU64>>::default();
        all.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }

    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    fn counter(&mut self, name: &str, help: &str, value: f64) {
        let counter = Counter::<f64, AtomicU64>::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }
}

fn by(label: &'static str, value: &str, number: f64) -> (MetricLabels, f64) {
    (vec![(label, value.to_owned())], number)
}

fn seconds(timing: &Timing) -> f64 {
    timing.total_us as f64 / 1e6
}

impl ControllerDaemon {
    /// Returns all metrics as text. This blocks.
    pub(super) fn metrics(&self) -> String {
        let mut metrics = MetricSet(Registry::with_prefix("muster"));
        let mut text = String::new();
        self.of_controller(&mut metrics);
        // Only the leader reports on the cluster, so that sums over controllers are right.
        if let Ok(handle) = self.controller.leader() {
            let state = self.controller.replica.state();
            of_work(&mut metrics, &handle.stats.read(&state));
            of_nodes(&mut metrics, &state, &handle.soft_state.presence);
            of_witnesses(&mut metrics, &lock(&self.witnesses));
        }
        encode(&mut text, &metrics.0).expect("a string takes any text");
        text
    }

    fn of_controller(&self, metrics: &mut MetricSet) {
        let status = self.controller.status();
        let health = self.health();
        let log = self.controller.log.status();
        let syncs = self.controller.log.syncs();
        let software = status.software.clone().unwrap_or_default();
        let about = vec![("controller", status.name.clone()), ("version", software.version)];
        metrics.gauges("build_info", "Its name and release", [(about, 1.0)]);
        metrics.gauge("format", "The format that the log is in", status.format.into());
        metrics.gauge("known_format", "The newest that it knows", software.format.into());
        metrics.gauge("is_leader", "Whether it leads", (status.role() == Role::Leader).into());
        metrics.gauge("has_leader", "Whether any controller leads", self.has_leader().into());
        metrics.gauge("term", "Rises with each election", status.term as f64);
        metrics.gauge("voters", "The controllers that have a vote", log.voters.len() as f64);
        metrics.gauge("log_applied_index", "The last entry in its state", status.applied as f64);
        metrics.counter("log_syncs", "Writes to its log", syncs.count as f64);
        metrics.counter("log_sync_seconds", "The time that they took", syncs.total.as_secs_f64());
        metrics.gauge("disk_free_bytes", "Where its log is", health.free_bytes as f64);
        metrics.gauge("disk_size_bytes", "Where its log is", health.disk_bytes as f64);
        metrics.gauge(
            "disk_on_reserve",
            "Whether only its reserve is left",
            status.is_on_reserve.into(),
        );
        let stalled = status.stall.as_ref().map_or(0.0, |stall| stall.lasted_ms as f64 / 1e3);
        metrics.gauge("leader_stuck_seconds", "At one thing, or 0 if under five", stalled);
        metrics.gauge("jobs_set_aside", "Kept from its scheduler", status.set_aside.len() as f64);
        let expiry = health.certificate_expires_ms as f64 / 1e3;
        metrics.gauge("certificate_expiry_timestamp_seconds", "Of its own", expiry);
        let lifetime = self.lifetime().as_secs_f64();
        metrics.gauge("certificate_lifetime_seconds", "CertificateLifetime", lifetime);

        let peers = lock(&self.controller.peers);
        let now = self.controller.platform.now();
        let answering = 1 + peers.answering().count();
        metrics.gauge("controllers_answering", "Itself included", answering as f64);
        let offsets = peers
            .answering()
            .map(|(peer, clock)| by("peer", &peer.name, (clock.0 - now.0) as f64 / 1e3));
        metrics.gauges(
            "clock_offset_seconds",
            "How far a peer's clock is ahead of its own",
            offsets,
        );
    }
}

fn of_work(metrics: &mut MetricSet, work: &Diagnostics) {
    let jobs =
        [by("state", "pending", work.pending as f64), by("state", "running", work.running as f64)];
    metrics.gauges("jobs", "With each task of an array as one", jobs);
    metrics.counter("jobs_submitted", "Under this leader", work.submitted as f64);
    metrics.counter("jobs_started", "Under this leader", work.started as f64);
    metrics.counter("jobs_backfilled", "Under this leader", work.backfilled as f64);
    let ended = work.ended.iter().filter_map(|(state, count)| {
        let name = JobState::try_from(*state).ok()?.as_str_name().trim_start_matches("JOB_STATE_");
        Some(by("state", &name.to_ascii_lowercase(), *count as f64))
    });
    metrics.counters("jobs_ended", "Attempts, under this leader", ended);
    let calls = work.calls.iter();
    metrics.counters(
        "calls",
        "Answered",
        calls.clone().map(|(call, timing)| by("call", call, timing.count as f64)),
    );
    metrics.counters(
        "call_seconds",
        "Spent",
        calls.map(|(call, timing)| by("call", call, seconds(timing))),
    );
    let parts = [("pass", work.passes), ("plan", work.plans)];
    let spent = parts.map(|(part, timing)| by("part", part, seconds(&timing.unwrap_or_default())));
    metrics.counters("scheduler_seconds", "Spent in passes and in backfill", spent);
    metrics.gauge("mails_waiting", "To be sent", work.mails_waiting as f64);
}

fn of_witnesses(metrics: &mut MetricSet, witnesses: &[WitnessStatus]) {
    let each = |holds: fn(&WitnessStatus) -> bool| {
        witnesses.iter().map(move |witness| by("url", &witness.url, holds(witness).into()))
    };
    let cosigns = each(|witness| witness.failure.is_empty());
    metrics.gauges("witness_cosigns", "Whether it cosigned the last checkpoint", cosigns);
    let sees_fork = each(|witness| witness.sees_fork);
    metrics.gauges("witness_sees_fork", "Whether it has cosigned another history", sees_fork);
}

const NODE_STATES: [&str; 6] = ["idle", "busy", "silent", "drained", "down", "off"];

fn of_nodes(metrics: &mut MetricSet, state: &State, presence: &PresenceByNode) {
    let mut counts = Vec::from(NODE_STATES.map(|name| by("state", name, 0.0)));
    let mut configured = Vec::new();
    let mut allocated = Vec::new();
    for (index, node) in state.layout().nodes() {
        let usage = state.usage(index);
        let heard = presence.get(&*node.name);
        let name = match state.outage(&node.name) {
            Some(outage) if outage.down => "down",
            Some(_) => "drained",
            None if !state.is_on(&node.name) => "off",
            None if !heard.is_some_and(|heard| heard.responding) => "silent",
            None if usage.jobs().next().is_some() => "busy",
            None => "idle",
        };
        counts.push(by("state", name, 1.0));
        let amounts = |load: &ResourceAmounts| {
            let gpus: u64 = (0..node.gpus.len()).map(|group| load.count(group)).sum();
            [("cpu", load.cpus.into()), ("memory_bytes", load.memory.0 << 20), ("gpu", gpus)]
                .map(|(resource, amount)| by("resource", resource, amount as f64))
        };
        configured.extend(amounts(state.layout().capacity(index)));
        allocated.extend(amounts(usage.load()));
    }
    metrics.gauges("nodes", "Each is in one state", counts);
    metrics.gauges("resources_configured", "That jobs may have", configured);
    metrics.gauges("resources_allocated", "That jobs have", allocated);
    let vitals = presence.values().filter(|heard| heard.attending).filter_map(|heard| heard.vitals);
    if let Some(soonest) = vitals.map(|it| it.certificate_expires_ms).min() {
        let name = "node_certificate_expiry_timestamp_seconds";
        metrics.gauge(name, "The soonest among the agents in session", soonest as f64 / 1e3);
    }
}
