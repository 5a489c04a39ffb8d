//! The queue, newest first, with why each pending job waits.

use maud::{Markup, html};
use muster_audit::describe;
use muster_commands::table::Units;
use muster_commands::views;
use muster_commands::views::job::Job;
use muster_commands::views::states;
use muster_commands::views::target::Target;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Excerpt, JobFilter, JobState, QueueQuery};
use muster_slurm::syntax::duration::compact;

use crate::address::Param;
use crate::parts::{self, plain};
use crate::visit::{Trouble, Visit};

const ROWS: usize = 50;

/// No states are all, with the jobs that ended within `MinJobAge`.
const TABS: [(&str, &[JobState]); 4] = [
    ("live", &states::LIVE),
    ("running", &[JobState::Running, JobState::Completing, JobState::Suspended]),
    ("pending", &[JobState::Pending, JobState::SpecialExit]),
    ("with recent", &[]),
];

pub async fn render(visit: &mut Visit<'_>) -> Result<Markup, Trouble> {
    let address = visit.address;
    let (tab, states) =
        TABS.into_iter().find(|tab| tab.0 == address.get(Param::State)).unwrap_or(TABS[0]);
    let search = address.get(Param::Search);
    let query = QueueQuery {
        filter: Some(JobFilter {
            states: states.iter().map(|&it| it.into()).collect(),
            ..<_>::default()
        }),
        recently_ended: states.is_empty(),
        skip_hidden: !views::sees_hidden(),
        excerpt: Some(Excerpt {
            search: search.into(),
            skip: address.skip() as u32,
            count: ROWS as u32,
            why: true,
        }),
        ..QueueQuery::default()
    };
    let mut answer = visit.read(Subject::Queue(query)).await?;
    answer.jobs.reverse();
    let rows = html! { @for job in Job::all(&answer, Units::default()) { (row(visit, &job)) } };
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
                (parts::tabs(address, Param::State, tab, TABS.map(|tab| tab.0)))
                (parts::search(address, &[(Param::Search, "Id, name, user, account, node")]))
            }
            div #queue data-live {
                p {
                    @for (state, count) in &answer.found {
                        @let state = JobState::try_from(*state).unwrap_or_default();
                        span.badge.(parts::tone(state)) { (count) " " (describe::state(state)) } " "
                    }
                    @if answer.found.is_empty() { "No jobs. " }
                    @if answer.found.is_empty() && Target::parse(search).is_some() {
                        a href=(address.job(search)) { "Look for job " (search) " in the history" }
                    }
                }
                @if !answer.jobs.is_empty() { (parts::table(&headings, rows)) }
                (parts::pager(address, ROWS, answer.found.values().sum::<u64>() as usize))
            }
        }
    })
}

fn row(visit: &Visit, job: &Job) -> Markup {
    // The tasks that wait together may be too many to name in a link.
    let target =
        job.array().filter(|_| job.index().is_none()).map_or(job.name(), |array| array.to_string());
    html! {
        tr {
            td.brief { a href=(visit.address.job(target)) { (job.name()) } }
            td.name { (plain(&job.spec.name)) }
            td { (plain(job.user())) }
            td { (plain(&job.spec.account)) }
            td { (plain(job.partition())) }
            td { (parts::state(job.state())) }
            td.number { (job.tres().cpus) }
            td.number { (compact(job.elapsed_s())) }
            td.words {
                @if job.is_pending() {
                    strong { (plain(job.reason())) } " " (plain(&job.view.why))
                    @if let Some(forecast) = &job.view.forecast { " It should start by " (visit.time(forecast.start_ms)) "." }
                } @else {
                    (plain(job.nodes()))
                }
            }
        }
    }
}
