//! One job or array: how it stands, its timeline, its attempts and steps, and what it used and cost.

use std::time::Duration;

use maud::{Markup, html};
use muster_audit::why::Story;
use muster_audit::{wait, why};
use muster_commands::sacct::memory::Rss;
use muster_commands::seff;
use muster_commands::table::{Units, Value};
use muster_commands::views::job::Job;
use muster_commands::views::step::Step;
use muster_slurm::syntax::duration::padded;

use crate::address::Param;
use crate::chart::{Axis, Bar, Chart};
use crate::parts::{self, plain};
use crate::visit::{Trouble, Visit};

/// Of attempts, of steps and of events, the last so many are shown.
const ROWS: usize = 100;
const LANES: usize = 20;
/// To explain a job takes plans and a search of the log, which outlast other reads on a large cluster.
const PATIENCE: Duration = Duration::from_secs(30);

pub async fn render(visit: &mut Visit<'_>) -> Result<Markup, Trouble> {
    let target = wait::parse(visit.address.get(Param::Job))?;
    let answer = visit.read(why::attempts(&target, true)).await?;
    let patient = visit.connection.clone().with_patience(PATIENCE);
    let story = Story::of_job(patient, &target, &answer.jobs).await?;
    let attempts = Vec::from_iter(Job::all(&answer, Units::default()).map(Job::picked));
    let steps = Vec::from_iter(attempts.iter().copied().flat_map(Step::all));
    let figures = seff::report(&attempts).unwrap_or_default();
    Ok(html! {
        div #job data-live {
            section {
                @if let Some(job) = attempts.last() {
                    h1 { "Job " (target) " " span.name { (plain(&job.spec.name)) } " " (parts::state(job.state())) }
                    @for line in &story.lines { p { (plain(line)) } }
                    div.columns {
                        div { h2 { "Request" } (request(job)) }
                        div {
                            h2 { "Efficiency and cost" }
                            dl { @for line in &figures {
                                @let (name, value) = line.split_once(": ").unwrap_or(("", line));
                                dt { (name) } dd { (plain(value)) }
                            } }
                        }
                    }
                }
            }
            section {
                (heading("Timeline", story.events.len()))
                (chart(visit, last(&attempts, LANES), last(&steps, LANES), answer.now_ms).draw())
                (parts::events(visit, last(&story.events, ROWS)))
            }
            section { (heading("Attempts", attempts.len())) (attempt_table(visit, last(&attempts, ROWS))) }
            @if !steps.is_empty() { section { (heading("Steps", steps.len())) (step_table(visit, last(&steps, ROWS))) } }
        }
    })
}

fn last<T>(all: &[T], count: usize) -> &[T] {
    &all[all.len().saturating_sub(count)..]
}

fn heading(title: &str, count: usize) -> Markup {
    html! { h2 { (title) @if count > ROWS { " " small { "the last " (ROWS) " of " (count) } } } }
}

fn request(job: &Job) -> Markup {
    let facts: [(&str, Value); 9] = [
        ("Partition", job.partition()),
        ("Account", (&job.spec.account).into()),
        ("QOS", (&job.spec.qos).into()),
        ("Resources", job.requested().list(job.units).into()),
        ("Time limit", job.limit_s().map_or("UNLIMITED".into(), padded).into()),
        ("Script", (&job.spec.command).into()),
        ("Directory", (&job.spec.work_dir).into()),
        ("Output", job.expand(&job.stdout()).into()),
        ("Comment", (&job.spec.comment).into()),
    ];
    let facts = facts.into_iter().map(|(name, value)| (name, plain(value)));
    html! { dl { @for (name, value) in facts.filter(|fact| !fact.1.is_empty()) { dt { (name) } dd { (value) } } } }
}

fn chart(visit: &Visit, attempts: &[Job], steps: &[Step], now_ms: i64) -> Chart {
    let (mut lanes, mut bars) = (Vec::new(), Vec::new());
    let mut add = |lane, look: &str, what: &str, start: Option<i64>, end: Option<i64>| {
        let Some(span) = start.map(|start| start..end.unwrap_or(now_ms)) else { return };
        let label =
            format!("{what} {}", padded((span.end - span.start).max(0).unsigned_abs() / 1000));
        bars.push(Bar {
            lane,
            band: 0.0..1.0,
            span,
            look: look.into(),
            tip: label.clone(),
            label,
            link: None,
        });
    };
    for job in attempts {
        add(lanes.len(), "c1 planned", "waits", Some(job.view.submit_ms), job.start_ms());
        add(lanes.len(), "c0", "runs", job.view.start_ms, job.view.end_ms);
        lanes.push(format!("{} attempt {}", job.name(), job.view.attempt + 1));
    }
    for step in steps {
        add(lanes.len(), "c2", &step.name().plain(), step.start_ms(), step.end_ms());
        lanes.push(step.full_id().plain());
    }
    let start = bars.iter().map(|bar| bar.span.start).min().unwrap_or(now_ms);
    let end = bars.iter().map(|bar| bar.span.end).fold(start + 1000, i64::max);
    Chart {
        title: "Attempts and steps over time",
        lanes,
        lane_height: 24,
        axis: Axis::of_time(visit, start..end, now_ms),
        bars,
    }
}

fn attempt_table(visit: &Visit, attempts: &[Job]) -> Markup {
    let rows = html! {
        @for job in attempts { tr {
            td.brief { a href=[job.index().map(|_| visit.address.job(job.name()))] { (job.name()) } }
            td.number { (job.view.attempt + 1) }
            td { (parts::state(job.state())) }
            td.brief { (job.view.start_ms.map(|it| visit.time(it)).unwrap_or_default()) }
            td.number { (padded(job.elapsed_s())) }
            td.words { (plain(job.nodes())) }
            td.words { (job.allocated().list(job.units)) }
            td.number { (plain(job.exit_code())) }
        } }
    };
    parts::table(&["Job", ">Attempt", "State", "Start", ">Time", "Nodes", "Given", ">Exit"], rows)
}

fn step_table(visit: &Visit, steps: &[Step]) -> Markup {
    let rows = html! {
        @for step in steps { tr {
            td.brief { (plain(step.full_id())) }
            td.name { (plain(step.name())) }
            td { (parts::state(step.shown_state())) }
            td.brief { (step.start_ms().map(|it| visit.time(it)).unwrap_or_default()) }
            td.number { (padded(step.elapsed_s())) }
            td.words { (plain(step.nodes())) }
            td.number { (step.tasks()) }
            td.number { @if let Some(used) = step.usage() { (padded(used.user_us.saturating_add(used.system_us) / 1_000_000)) } }
            td.number { @if let Some(rss) = Rss::of_step(*step) { (seff::size(rss.max_bytes)) } }
            td.number { @if step.end_ms().is_some() { (plain(step.exit_code())) } }
        } }
    };
    parts::table(
        &[
            "Step",
            "Name",
            "State",
            "Start",
            ">Time",
            "Nodes",
            ">Tasks",
            ">CPU time",
            ">Peak memory",
            ">Exit",
        ],
        rows,
    )
}
