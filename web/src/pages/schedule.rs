//! The schedule page: what each node has run and is running, what the backfill plan gives it next, and
//! when it is reserved or out of service.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::{once, successors};
use std::ops::Range;

use maud::{Markup, html};
use muster_audit::describe;
use muster_commands::table::MemoryUnits;
use muster_commands::views::job::DisplayedJob;
use muster_commands::views::node::DisplayedNode;
use muster_commands::views::reservation::DisplayedReservation;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, ClusterQuery, Excerpt, HistoryQuery, JobFilter, JobState, Outage, QueueQuery,
};
use muster_slurm::recurrence::next_after;
use muster_slurm::shape::held_cpus;
use muster_slurm::syntax::{counted, hostlist};
use muster_slurm::units::Time;

use super::nodes;
use super::schedule_lane::NodeLane;
use super::suspensions::Suspensions;
use crate::chart::{ChartAxis, ChartBar, ChartLane, SwimlaneChart};
use crate::closures::{Closure, ClosureName, PastClosures};
use crate::dashboard::Dashboard;
use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets;
use crate::widgets::{Pager, escaped};

const PAGER: Pager = Pager { param: UrlParam::Skip, per_page: 24, anchor: "schedule" };
/// The limit applies to started jobs and to planned jobs separately.
const MOST_JOBS: u32 = 2000;
/// How many minutes the chart may cover on each side of the present.
const SPANS: [(&str, i64); 5] =
    [("5 min", 5), ("1 hour", 60), ("6 hours", 360), ("1 day", 1440), ("1 week", 10_080)];
const COLOURS: u64 = 6;

/// The chart's lanes and bars while they are laid out.
struct ScheduleBars<'a> {
    request: &'a PageRequest<'a>,
    past: &'a PastClosures<'a>,
    range: Range<i64>,
    now_ms: i64,
    lanes: Vec<ChartLane>,
    /// Each node's place in `lanes`, and its CPUs. Its suspended jobs, if any, have the next lane.
    nodes: BTreeMap<&'a str, (usize, NodeLane<'a>)>,
    /// Outages and reservations, which are drawn behind the jobs.
    backdrops: Vec<ChartBar>,
    bars: Vec<ChartBar>,
}

/// What is to have some of the nodes' CPUs.
enum Booking<'a> {
    Reservation(&'a DisplayedReservation<'a>),
    Job(DisplayedJob<'a>),
}

#[derive(Clone, Copy, PartialEq)]
enum JobPhase {
    Ran,
    Suspended,
    /// From the present to a running job's limit.
    Ahead,
    Planned,
}

pub async fn render(
    request: &mut PageRequest<'_>,
    dashboard: &Dashboard,
) -> Result<Markup, PageError> {
    let url = request.url;
    let (span, minutes) =
        SPANS.into_iter().find(|span| span.0 == url.get(UrlParam::Span)).unwrap_or(SPANS[1]);
    let schedule = schedule(request, dashboard, minutes).await;
    Ok(html! {
        section {
            div.bar {
                h2 { "Schedule" }
                (widgets::tabs(url, UrlParam::Span, span, SPANS.map(|span| span.0)))
                (widgets::search(url, &[(UrlParam::Nodes, "Nodes, such as n[1-8]")]))
            }
            div #schedule data-live { (request.or_refusal(schedule)?) }
        }
    })
}

async fn schedule(
    request: &mut PageRequest<'_>,
    dashboard: &Dashboard,
    minutes: i64,
) -> Result<Markup, PageError> {
    let cluster = request.read(Subject::Cluster(ClusterQuery::default())).await?;
    let all = request.nodes(&cluster)?;
    let nodes = PAGER.page(request.url, &all);
    let now_ms = cluster.now_ms;
    let range = now_ms - minutes * 60_000..now_ms + minutes * 60_000;
    let answers = read_jobs(request, nodes, range.start).await?;
    let is_cut = answers.iter().any(|it| it.found.values().sum::<u64>() > MOST_JOBS.into());
    let [started, planned] =
        answers.each_ref().map(|it| Vec::from_iter(DisplayedJob::all(it, MemoryUnits::default())));
    let suspensions = Suspensions::read(request, &started, range.start).await?;
    let closures = dashboard.closures(&request.connection, range.start, &cluster).await?;
    let past = closures.through(cluster.index);
    let reservations = Vec::from_iter(DisplayedReservation::all(&cluster));

    let is_suspended_in_range = |job: &&DisplayedJob| {
        job.state() == JobState::Suspended || job.view.suspend_ms >= Some(range.start)
    };
    let shares = started.iter().filter(is_suspended_in_range).flat_map(DisplayedJob::shares);
    let with_suspended = BTreeSet::from_iter(shares.map(|share| &*share.node));
    let mut drawn = ScheduleBars::new(request, &past, range, now_ms);
    for node in nodes {
        drawn.add_node(node, with_suspended.contains(&*node.config.name));
    }
    past.spans.iter().for_each(|(span, closure)| drawn.add_past(closure, span));
    started.iter().for_each(|job| drawn.add_started(job, &suspensions));
    drawn.add_bookings(&reservations, &planned);
    Ok(html! {
        p.legend {
            span { span.key.c0 {} "has run" }
            span { span.key.c0.ahead {} "may run until its limit" }
            span { span.key.c0.planned {} "planned, if every job runs to its limit" }
            span { span.key.calm.closed {} "reserved" }
            span { span.key.wait.closed {} "drained" }
            span { span.key.bad.closed {} "down" }
            "A bar's height is its part of the node's CPUs. "
            @if is_cut { "Only the newest " (MOST_JOBS) " jobs are drawn. Choose fewer nodes or a shorter time. " }
            @if let Some(time_ms) = closures.known_from_ms() {
                "The log is too long to search, so outages and reservations that ended before "
                (request.time(time_ms)) " are not drawn. "
            }
            (suspensions.caveat())
        }
        (drawn.into_chart().draw())
        (PAGER.links(request.url, all.len()))
    })
}

/// Reads the jobs that have run on the nodes since a time, and the jobs that are planned.
async fn read_jobs(
    request: &mut PageRequest<'_>,
    nodes: &[DisplayedNode<'_>],
    since_ms: i64,
) -> Result<[Answer; 2], PageError> {
    let excerpt = Some(Excerpt { count: MOST_JOBS, ..Excerpt::default() });
    let filter = match hostlist::fold(nodes.iter().map(|node| &node.config.name)) {
        none if none.is_empty() => muster_commands::views::no_job(),
        nodes => JobFilter { nodes, states: vec![JobState::Running.into()], ..<_>::default() },
    };
    let started = HistoryQuery {
        filter: Some(filter),
        since_ms: Some(since_ms),
        every_attempt: true,
        excerpt: excerpt.clone(),
        ..<_>::default()
    };
    let planned = QueueQuery { planned: true, excerpt, ..<_>::default() };
    Ok([
        request.read(Subject::History(started)).await?,
        request.read(Subject::Queue(planned)).await?,
    ])
}

impl<'a> ScheduleBars<'a> {
    fn new(
        request: &'a PageRequest<'a>,
        past: &'a PastClosures<'a>,
        range: Range<i64>,
        now_ms: i64,
    ) -> Self {
        let (lanes, nodes, backdrops, bars) = Default::default();
        Self { request, past, range, now_ms, lanes, nodes, backdrops, bars }
    }

    fn add_node(&mut self, node: &DisplayedNode<'a>, has_suspended: bool) {
        let name = &node.config.name;
        let lane = self.lanes.len();
        self.nodes.insert(name, (lane, NodeLane::new(node.config)));
        self.lanes.push(ChartLane { name: name.clone(), note: nodes::state(node) });
        self.lanes.extend(
            has_suspended.then(|| ChartLane { name: name.clone(), note: "suspended".into() }),
        );
        let Some(outage) = node.outage() else { return };
        let span = outage.since_ms..outage.resume_ms.unwrap_or(i64::MAX);
        self.add_outage(name, outage, self.past.rest_of(ClosureName::Node(name), span));
    }

    fn add_past(&mut self, closure: &Closure, span: &Range<i64>) {
        let reservation = match closure {
            Closure::Outage { node, outage } => return self.add_outage(node, outage, span.clone()),
            Closure::Reservation(reservation) => reservation,
        };
        for (place, node) in reservation.nodes.iter().enumerate() {
            let Some((_, cpus)) = self.nodes.get(&**node) else { continue };
            let ids = cpus.last(reservation.parts.get(place).map_or(u32::MAX, |part| part.cpus));
            self.add_reserved(&reservation.name, node, &ids, span);
        }
    }

    fn add_outage(&mut self, node: &str, outage: &Outage, span: Range<i64>) {
        let Some((lane, _)) = self.nodes.get(node) else { return };
        let label = describe::outage(Some(outage));
        self.backdrops.push(ChartBar {
            lane: *lane,
            band: 0.0..1.0,
            classes: if outage.down { "bad closed" } else { "wait closed" }.into(),
            tip: format!("{node} is {label}, {}", self.period(&span)),
            span,
            label,
            link: None,
        });
    }

    /// A suspended job has given its CPUs back, so it neither grows nor keeps others out.
    fn add_started(&mut self, job: &DisplayedJob<'a>, suspensions: &Suspensions) {
        let Some(start) = job.view.start_ms else { return };
        let so_far = job.view.end_ms.unwrap_or(job.now_ms);
        let end = match job.state() {
            JobState::Suspended | JobState::Completing => so_far,
            _ => job.expected_end_ms().unwrap_or(i64::MAX).max(so_far),
        };
        let mut stretches = suspensions.divide(job, start..so_far);
        stretches.retain(|stretch| stretch.span.end >= self.range.start);
        for share in job.shares() {
            let Some((_, cpus)) = self.nodes.get_mut(&*share.node) else { continue };
            let mut ids = Vec::from_iter(held_cpus(share));
            ids.sort();
            if so_far < end {
                cpus.hold(&ids, end, &job.spec.reservation);
                self.add_job(job, &share.node, &ids, so_far..end, JobPhase::Ahead);
            }
            for stretch in &stretches {
                let phase = if stretch.is_suspended { JobPhase::Suspended } else { JobPhase::Ran };
                self.add_job(job, &share.node, &ids, stretch.span.clone(), phase);
            }
        }
    }

    fn add_bookings(
        &mut self,
        reservations: &'a [DisplayedReservation<'a>],
        planned: &[DisplayedJob<'a>],
    ) {
        let mut all = Vec::new();
        for shown in reservations {
            let next = |last: &_| next_after(last, Time(0));
            let later = successors(next(shown.reservation), next).map(|it| it.start_ms..it.end_ms);
            let spans = once(shown.span.start.0..shown.span.end.0).chain(later);
            let spans = spans.take_while(|span| span.start < self.range.end);
            all.extend(spans.map(|span| (span, Booking::Reservation(shown))));
        }
        for job in planned {
            let Some(forecast) = &job.view.forecast else { continue };
            let span = forecast.start_ms..job.expected_end_ms().unwrap_or(i64::MAX);
            all.extend((span.start < self.range.end).then_some((span, Booking::Job(*job))));
        }
        all.sort_by_key(|(span, _)| span.start);
        for (span, booking) in all {
            match booking {
                Booking::Reservation(shown) => self.add_reservation(shown, span),
                Booking::Job(job) => self.add_planned(&job, span),
            }
        }
    }

    fn add_reservation(&mut self, shown: &DisplayedReservation<'a>, span: Range<i64>) {
        let name = &shown.reservation.name;
        let span = self.past.rest_of(ClosureName::Reservation(name), span);
        for (node, count) in shown.cpus_by_node().filter(|_| !span.is_empty()) {
            let Some((_, cpus)) = self.nodes.get_mut(node) else { continue };
            let ids = cpus.reserve(count, &(span.start.max(self.now_ms)..span.end), name);
            self.add_reserved(name, node, &ids, &span);
        }
    }

    fn add_reserved(&mut self, name: &str, node: &str, ids: &[u32], span: &Range<i64>) {
        let (lane, cpus) = &self.nodes[node];
        let label = format!("reservation {name}");
        let count = counted(ids.len() as u64, "CPU");
        let tip = format!("{label}: {count} on {node}, {}", self.period(span));
        self.backdrops.extend(cpus.bands(ids).into_iter().map(|band| ChartBar {
            lane: *lane,
            band,
            span: span.clone(),
            classes: "calm closed".into(),
            label: label.clone(),
            tip: tip.clone(),
            link: None,
        }));
    }

    fn period(&self, span: &Range<i64>) -> String {
        match span.end {
            i64::MAX => format!("since {}", self.request.time(span.start)),
            end => format!("from {} to {}", self.request.time(span.start), self.request.time(end)),
        }
    }

    fn add_planned(&mut self, job: &DisplayedJob<'a>, span: Range<i64>) {
        let Some(forecast) = &job.view.forecast else { return };
        let nodes = hostlist::expand(&forecast.nodes).unwrap_or_default();
        for (node, count) in nodes.iter().zip(&forecast.cpus_by_node) {
            let Some((_, cpus)) = self.nodes.get_mut(&**node) else { continue };
            let ids = cpus.book(*count, &span, &job.spec.reservation);
            self.add_job(job, node, &ids, span.clone(), JobPhase::Planned);
        }
    }

    fn add_job(
        &mut self,
        job: &DisplayedJob,
        node: &str,
        ids: &[u32],
        span: Range<i64>,
        phase: JobPhase,
    ) {
        let (lane, cpus) = &self.nodes[node];
        let (class, what) = match phase {
            JobPhase::Ran => ("ran", "runs"),
            JobPhase::Suspended => ("suspended closed", "is suspended"),
            JobPhase::Ahead => ("ahead", "may run"),
            JobPhase::Planned => ("planned", "is planned"),
        };
        let label = format!("{} {}", job.name(), job.spec.name);
        let tip = format!(
            "{label}, of {}: {} on {node}, {what} from {}",
            escaped(job.user()),
            counted(ids.len() as u64, "CPU"),
            self.request.time(span.start)
        );
        self.bars.extend(cpus.bands(ids).into_iter().map(|band| ChartBar {
            lane: lane + usize::from(phase == JobPhase::Suspended),
            band,
            span: span.clone(),
            classes: format!("c{} {class}", job.view.id % COLOURS),
            label: label.clone(),
            tip: tip.clone(),
            link: Some(self.request.url.page_of(job)),
        }));
    }

    fn into_chart(self) -> SwimlaneChart {
        SwimlaneChart {
            title: "Allocations by node over time",
            lane_height: (720 / self.lanes.len().max(1) as u32).clamp(34, 110),
            lanes: self.lanes,
            axis: ChartAxis::of_time(self.request, self.range, self.now_ms),
            bars: [self.backdrops, self.bars].concat(),
        }
    }
}
