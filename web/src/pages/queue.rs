//! The queue, newest first, with why each pending job waits.

use maud::{Markup, html};
use muster_audit::describe;
use muster_commands::queries;
use muster_commands::table::MemoryUnits;
use muster_commands::views::job::DisplayedJob;
use muster_commands::views::states;
use muster_commands::views::target::JobSelector;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Excerpt, JobFilter, JobState, QueueQuery};
use muster_slurm::syntax::duration::compact;

use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets;
use crate::widgets::escaped;

const ROWS: usize = 50;

/// Each tab's name and job states. An empty list selects all jobs, including those that ended within
/// `MinJobAge`.
const TABS: [(&str, &[JobState]); 4] = [
    ("live", &states::LIVE),
    (
        "running",
        &[JobState::Configuring, JobState::Running, JobState::Completing, JobState::Suspended],
    ),
    ("pending", &[JobState::Pending, JobState::SpecialExit]),
    ("with recent", &[]),
];

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let (tab, states) =
        TABS.into_iter().find(|tab| tab.0 == url.get(UrlParam::State)).unwrap_or(TABS[0]);
    let search = url.get(UrlParam::Search);
    let query = QueueQuery {
        filter: Some(JobFilter {
            states: states.iter().map(|&it| it.into()).collect(),
            ..<_>::default()
        }),
        recently_ended: states.is_empty(),
        skip_hidden: !queries::sees_hidden(),
        excerpt: Some(Excerpt {
            search: search.into(),
            skip: url.skip() as u32,
            count: ROWS as u32,
            why: true,
        }),
        ..QueueQuery::default()
    };
    let mut answer = request.read(Subject::Queue(query)).await?;
    answer.jobs.reverse();
    let rows = html! { @for job in DisplayedJob::all(&answer, MemoryUnits::default()) { (row(request, &job)) } };
    let headings = [
        "Job",
        "Name",
        "User",
        "Account",
        "Partition",
        "State",
        ">CPUs",
        ">Time",
        "Where, or why it waits",
    ];
    Ok(html! {
        section {
            div.bar {
                h2 { "Queue" }
                (widgets::tabs(url, UrlParam::State, tab, TABS.map(|tab| tab.0)))
                (widgets::search(url, &[(UrlParam::Search, "Id, name, user, account, node")]))
            }
            div #queue data-live {
                p {
                    @for (state, count) in &answer.found {
                        @let state = JobState::try_from(*state).unwrap_or_default();
                        span.badge.(widgets::tone(state)) { (count) " " (describe::state(state)) } " "
                    }
                    @if answer.found.is_empty() { "No jobs. " }
                    @if answer.found.is_empty() && JobSelector::parse(search).is_some() {
                        a href=(url.job(search)) { "Look for job " (search) " in the history" }
                    }
                }
                @if !answer.jobs.is_empty() { (widgets::table(&headings, rows)) }
                (widgets::pager(url, ROWS, answer.found.values().sum::<u64>() as usize))
            }
        }
    })
}

fn row(request: &PageRequest, job: &DisplayedJob) -> Markup {
    // An array's pending tasks may be too many to name in a link, so the link names the array.
    let target =
        job.array().filter(|_| job.index().is_none()).map_or(job.name(), |array| array.to_string());
    html! {
        tr {
            td.brief { a href=(request.url.job(target)) { (job.name()) } }
            td.name { (escaped(&job.spec.name)) }
            td { (escaped(job.user())) }
            td { (escaped(&job.spec.account)) }
            td { (escaped(job.partition())) }
            td { (widgets::job_state(job)) }
            td.number { (job.tres().cpus) }
            td.number { (compact(job.elapsed_s())) }
            td.words {
                @if job.is_pending() {
                    strong { (escaped(job.reason())) } " " (escaped(&job.view.why))
                    @if let Some(forecast) = &job.view.forecast { " It should start by " (request.time(forecast.start_ms)) "." }
                } @else {
                    (escaped(job.nodes()))
                }
            }
        }
    }
}
