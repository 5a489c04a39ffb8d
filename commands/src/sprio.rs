//! `sprio`: what makes up the priority of each job that waits for its turn.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{JobFilter, JobState, Priorities, PriorityView, QueueQuery};
use muster_slurm::syntax::weights::{self, PriorityWeight};

use crate::host::users;
use crate::options::{CommandSyntax, Opt, set};
use crate::table::{BLANK, CellValue, FormatField, MemoryUnits, SortOrder, TableLayout};
use crate::views::job::DisplayedJob;
use crate::views::tres::STANDARD;
use crate::{options, output, queries, views};

const NAME: &str = "sprio";
const BILLION: u128 = 1_000_000_000;

/// One row of `sprio`. The row of weights has no job.
pub(crate) struct SprioRow<'a> {
    job: Option<(DisplayedJob<'a>, &'a PriorityView)>,
    weights: &'a Priorities,
    /// `PriorityWeightTRES`, as written and as parsed.
    tres_text: &'a str,
    tres_weights: &'a BTreeMap<String, PriorityWeight>,
}

type SprioGetter = for<'a> fn(&SprioRow<'a>) -> CellValue<'a>;

impl<'a> SprioRow<'a> {
    fn of_job<T: Into<CellValue<'a>>>(
        &self,
        get: fn(DisplayedJob<'a>, &'a PriorityView) -> T,
    ) -> CellValue<'a> {
        self.job.map(|(job, view)| get(job, view)).into()
    }

    fn factor(&self, weight: u32, get: fn(&PriorityView) -> u64) -> CellValue<'a> {
        self.job.map_or(weight.into(), |(_, view)| {
            CellValue::Ranked(get(view), format!("{:.7}", get(view) as f64 / BILLION as f64).into())
        })
    }

    fn weighted(&self, weight: u32, get: fn(&PriorityView) -> u64) -> CellValue<'a> {
        self.job.map_or(weight.into(), |(_, view)| {
            CellValue::Number(
                ((u128::from(get(view)) * u128::from(weight) + BILLION / 2) / BILLION) as i128,
            )
        })
    }

    /// Lists the job's TRES factors, each as `show` writes it. The standard resources come first.
    fn tres(&self, show: fn(&PriorityWeight, u64) -> String) -> Option<CellValue<'a>> {
        let mut factors = Vec::from_iter(&self.job?.1.tres);
        factors.sort_by_key(|(name, _)| {
            STANDARD.iter().position(|it| it == name).unwrap_or(usize::MAX)
        });
        let entries = factors.into_iter().filter_map(|(name, factor)| {
            Some(format!("{name}={}", show(self.tres_weights.get(name)?, *factor)))
        });
        Some(Vec::from_iter(entries).join(",").into())
    }
}

const fn field(letter: char, heading: &'static str, get: SprioGetter) -> FormatField<SprioGetter> {
    FormatField { letter: Some(letter), names: "", heading, get }
}

#[rustfmt::skip]
pub(crate) static FIELDS: &[FormatField<SprioGetter>] = &[
    field('a', "AGE", |row| row.factor(row.weights.age, |it| it.age)),
    field('A', "AGE", |row| row.weighted(row.weights.age, |it| it.age)),
    field('b', "ASSOC", |row| row.factor(row.weights.association, |it| it.association)),
    field('B', "ASSOC", |row| row.weighted(row.weights.association, |it| it.association)),
    field('c', "CLUSTER", |row| row.of_job(|job, _| job.cluster)),
    field('f', "FAIRSHARE", |row| row.factor(row.weights.fair_share, |it| it.fair_share)),
    field('F', "FAIRSHARE", |row| row.weighted(row.weights.fair_share, |it| it.fair_share)),
    field('i', "JOBID", |row| row.of_job(|job, _| job.view.id).or("Weights".into())),
    field('j', "JOBSIZE", |row| row.factor(row.weights.size, |it| it.size)),
    field('J', "JOBSIZE", |row| row.weighted(row.weights.size, |it| it.size)),
    field('n', "QOSNAME", |row| row.of_job(|job, _| &job.spec.qos)),
    field('N', "NICE", |row| row.of_job(|job, _| job.spec.nice)),
    field('o', "ACCOUNT", |row| row.of_job(|job, _| &job.spec.account)),
    field('p', "PARTITION", |row| row.factor(row.weights.partition, |it| it.partition_factor)),
    field('P', "PARTITION", |row| row.weighted(row.weights.partition, |it| it.partition_factor)),
    field('q', "QOS", |row| row.factor(row.weights.qos, |it| it.qos)),
    field('Q', "QOS", |row| row.weighted(row.weights.qos, |it| it.qos)),
    field('r', "PARTITION", |row| row.of_job(|_, view| &view.partition)),
    // Muster has no site factor. The column is kept because scripts count it.
    field('S', "SITE", |row| row.weighted(1, |_| 0)),
    field('t', "TRES", |row| row.tres(|_, factor| format!("{:.2}", factor as f64 / BILLION as f64)).unwrap_or(BLANK)),
    field('T', "TRES", |row| {
        let points = row.tres(|weight, factor| format!("{:.0}", weight.points(factor) as f64 / BILLION as f64));
        points.unwrap_or_else(|| row.tres_text.into())
    }),
    field('u', "USER", |row| row.of_job(|job, _| &job.owner.name)),
    field('y', "PRIORITY", |row| row.of_job(|_, view| CellValue::Fraction(view.priority))),
    field('Y', "PRIORITY", |row| row.of_job(|_, view| view.priority)),
];

#[derive(Default)]
pub(crate) struct SprioSettings {
    filter: JobFilter,
    clusters: Vec<String>,
    format: Option<String>,
    sort: Option<String>,
    no_header: bool,
    long: bool,
    normalized: bool,
    weights: bool,
}

pub(crate) fn command() -> CommandSyntax<SprioSettings> {
    type O = Opt<SprioSettings>;
    let options = vec![
        O::optional("jobs", "IDS").short('j').does("These jobs", |s, v| s.take_jobs(v)),
        O::value("users", "USERS").short('u').does("Jobs of these users", |s, v| {
            let uid = |user: &String| {
                users::uid(user).ok_or_else(|| Exit::error(format_args!("Invalid user: {user}")))
            };
            set(&mut s.filter.uids, v.list().iter().map(uid).collect::<Result<_, _>>()?)
        }),
        O::value("partition", "NAMES")
            .short('p')
            .does("Jobs in these partitions", |s, v| set(&mut s.filter.partitions, v.list())),
        O::value("clusters", "NAMES")
            .short('M')
            .env(&["SLURM_CLUSTERS"])
            .does("This cluster's name, or all", |s, v| set(&mut s.clusters, v.list())),
        O::value("format", "FORMAT")
            .short('o')
            .env(&["SPRIO_FORMAT"])
            .does("Fields by letter, each as %[.][WIDTH]LETTER", |s, v| {
                set(&mut s.format, Some(v.text().into()))
            }),
        O::value("sort", "KEYS")
            .short('S')
            .does("Sort by these letters of --format; - reverses one", |s, v| {
                set(&mut s.sort, Some(v.text().into()))
            }),
        O::flag("noheader")
            .short('h')
            .does("Leave out the headings", |s, _| set(&mut s.no_header, true)),
        O::flag("long").short('l').does("Show every factor", |s, _| set(&mut s.long, true)),
        O::flag("norm").short('n').does("Factors from 0 to 1, without their weights", |s, _| {
            set(&mut s.normalized, true)
        }),
        O::flag("weights")
            .short('w')
            .does("Show the weights in place of jobs", |s, _| set(&mut s.weights, true)),
        O::flag("local").satisfied("Show this cluster alone"),
        O::flag("federation").satisfied("The same, since a cluster is in no federation"),
        O::flag("sibling").satisfied("Siblings in a federation, of which there are none"),
        O::flag("verbose").short('v').ignored(),
        O::help(),
        O::usage(),
        O::version(),
    ];
    CommandSyntax {
        name: NAME,
        operands: "[IDS]",
        summary: "Show what makes up the priority of pending jobs.",
        order: options::OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl SprioSettings {
    fn take_jobs(&mut self, list: options::OptionValue) -> Result<(), Exit> {
        for id in list.list() {
            let invalid = |_| Exit::error(format_args!("Invalid job id: {id}"));
            self.filter.ids.push(id.parse().map_err(invalid)?);
        }
        Ok(())
    }

    /// The default format. Without `--long`, it has only the factors that have a weight.
    fn default_format(&self, weights: &Priorities, weighs_tres: bool) -> String {
        let Priorities { age, association, fair_share, size, partition, qos, .. } = *weights;
        // Whether each column is shown without `--long`, its format, and its format with `--norm`.
        let columns = [
            (true, "%.15i %9r", "%.15i %9r"),
            (!self.filter.uids.is_empty(), "%.8u", "%.8u"),
            (false, "%.8o", "%.8o"),
            (true, "%.10Y %.10S", "%10y"),
            (age > 0, "%.10A", "%10a"),
            (association > 0, "%.10B", "%10b"),
            (fair_share > 0, "%.10F", "%10f"),
            (size > 0, "%.10J", "%10j"),
            (partition > 0, "%.10P", "%10p"),
            (false, "%.10n", "%10n"),
            (qos > 0, "%.10Q", "%10q"),
            (false, "%.11N", ""),
            (weighs_tres, "%.20T", "%20t"),
        ];
        let shown = columns.into_iter().filter(|(is_usual, ..)| self.long || *is_usual);
        let formats =
            shown.map(|(_, weighted, norm)| if self.normalized { norm } else { weighted });
        Vec::from_iter(formats.filter(|format| !format.is_empty())).join(" ")
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut settings = SprioSettings::default();
    for operand in command().parse(&mut settings, args)? {
        settings.take_jobs(options::OptionValue::new("jobs", Some(&operand)))?;
    }
    let order = SortOrder::parse(settings.sort.as_deref().unwrap_or("i"), FIELDS);
    if let Some(letter) = order.unknown.last() {
        return Err(Exit::error(format_args!("Invalid sort specification: {letter}")));
    }
    let mut client = BlockingClient::connect()?;
    let mut load = |states: &[JobState]| {
        let states = states.iter().map(|state| i32::from(*state)).collect();
        let jobs = JobFilter { states, ..settings.filter.clone() };
        let filter = Some(if settings.weights { views::no_job() } else { jobs });
        let query = QueueQuery { filter, priorities: true, ..QueueQuery::default() };
        queries::load(&mut client, "sprio:", Subject::Queue(query))
    };
    let mut answer = load(&[JobState::Pending])?;
    if answer.priorities.and_then(|it| it.flags).is_some_and(|flags| flags.calculate_running) {
        answer = load(&[JobState::Pending, JobState::Running, JobState::Suspended])?;
    }
    queries::check_clusters(&settings.clusters, &answer.cluster_name)?;
    let weights = &answer.priorities.unwrap_or_default();
    if !weights.multifactor {
        return Err(Exit::silent(1)
            .and_bare("You are not running a supported priority plugin")
            .and_bare("(priority/basic).")
            .and_bare("Only 'priority/multifactor' is supported."));
    }
    let tres_text = &*answer.tres_weights;
    let tres_weights = &weights::of_priority(tres_text).unwrap_or_default();
    let by_default = || settings.default_format(weights, !tres_text.is_empty());
    let format = settings.format.clone().unwrap_or_else(by_default);
    let layout = TableLayout::from_letters(&format, FIELDS).map_err(Exit::error)?;
    for letter in &layout.unknown {
        console::complain(
            NAME,
            &Exit::error(format_args!("Invalid job format specification: {letter}")),
        );
    }
    let JobFilter { partitions, ids, .. } = &settings.filter;
    let all = DisplayedJob::all(&answer, MemoryUnits::Fitting)
        .flat_map(|job| job.view.priorities.iter().map(move |view| (job, view)));
    let shown =
        all.filter(|(_, view)| partitions.is_empty() || partitions.contains(&view.partition));
    let row = |job| SprioRow { job, weights, tres_text, tres_weights };
    let mut rows = Vec::from_iter(shown.map(Some).map(row));
    if settings.weights {
        rows.push(row(None));
    } else if rows.is_empty() && !ids.is_empty() {
        return console::print("Unable to find jobs matching user/id(s) specified\n");
    }
    order.sort(&mut rows, |key, row| (key.field.get)(row));
    output::print(&output::style(NAME), answer.now_ms, |page| {
        if !settings.no_header {
            page.headings(&layout)?;
        }
        rows.iter().try_for_each(|row| page.row(&layout, |get| get(row)))
    })
}
