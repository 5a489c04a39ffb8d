//! The queue, newest first, with why each pending job waits.

use maud::{Markup, html};
use muster_audit::{describe, parse_job_id};
use muster_commands::queries;
use muster_commands::table::MemoryUnits;
use muster_commands::views::job::DisplayedJob;
use muster_commands::views::target::JobSelector;
use muster_commands::views::{states, target};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Excerpt, JobFilter, JobState, QueueQuery};
use muster_slurm::syntax::duration::compact;

use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets;
use crate::widgets::{Pager, escaped};

const PAGER: Pager = Pager { param: UrlParam::Skip, per_page: 50, anchor: "queue" };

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

/// One way to read a search.
struct QueueSearch<'a> {
    /// The jobs or tasks that the search names.
    id: Option<JobSelector>,
    words: Vec<&'a str>,
    states: &'a [JobState],
}

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let (tab, states) =
        TABS.into_iter().find(|tab| tab.0 == url.get(UrlParam::State)).unwrap_or(TABS[0]);
    let jobs = jobs(request, states).await;
    Ok(html! {
        section {
            div.bar {
                h2 { "Queue" }
                (widgets::tabs(url, UrlParam::State, tab, TABS.map(|tab| tab.0)))
                (widgets::search(url, &[(UrlParam::Search, "Id, name, user, account, node")]))
            }
            div #queue data-live { (request.or_refusal(jobs)?) }
        }
    })
}

/// Shows what the first of these finds: a word such as `12_3` as a task's id, every word as text, and
/// a lone id in any state and at any age.
async fn jobs(request: &mut PageRequest<'_>, states: &[JobState]) -> Result<Markup, PageError> {
    let words = Vec::from_iter(request.url.get(UrlParam::Search).split_whitespace());
    let id = |word: &str| parse_job_id(word).ok();
    let as_part = words.iter().find_map(|word| {
        let part = id(word).filter(|id| id.tasks.is_some() || id.component.is_some())?;
        let others = words.iter().copied().filter(|other| other != word).collect();
        Some(QueueSearch { id: Some(part), words: others, states })
    });
    let in_any_state = match words[..] {
        [word] => id(word).map(|id| QueueSearch { id: Some(id), words: Vec::new(), states: &[] }),
        _ => None,
    };
    let as_text = QueueSearch { id: None, words, states };
    for search in as_part.into_iter().chain([as_text]).chain(in_any_state) {
        let mut answer = request.read(search.query(request.url.skipped(PAGER.param))).await?;
        if !answer.found.is_empty() {
            answer.jobs.reverse();
            return Ok(list(request, &search, &answer));
        }
    }
    Ok(html! { p { "No jobs." } })
}

impl QueueSearch<'_> {
    fn query(&self, skip: usize) -> Subject {
        let named = self.id.as_ref().map(|id| target::filter([id])).unwrap_or_default();
        let states = self.states.iter().map(|&it| it.into()).collect();
        Subject::Queue(QueueQuery {
            filter: Some(JobFilter { states, ..named }),
            recently_ended: self.states.is_empty(),
            skip_hidden: self.id.is_none() && !queries::sees_hidden(),
            excerpt: Some(Excerpt {
                search: self.words.join(" "),
                skip: skip as u32,
                count: PAGER.per_page as u32,
                why: true,
            }),
            ..QueueQuery::default()
        })
    }
}

fn list(request: &PageRequest, search: &QueueSearch, answer: &Answer) -> Markup {
    let jobs = DisplayedJob::all(answer, MemoryUnits::default());
    let jobs = jobs.map(|job| if search.id.is_some() { job.with_task_listed() } else { job });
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
    html! {
        p { @for (state, count) in &answer.found_tasks {
            @let state = JobState::try_from(*state).unwrap_or_default();
            span.badge.(widgets::tone(state)) { (count) " " (describe::state(state)) } " "
        } }
        (widgets::table(&headings, html! { @for job in jobs { (row(request, &job)) } }))
        (PAGER.links(request.url, answer.found.values().sum::<u64>() as usize))
    }
}

fn row(request: &PageRequest, job: &DisplayedJob) -> Markup {
    html! {
        tr {
            td.brief { a href=(request.url.page_of(job)) { (job.name()) } }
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
