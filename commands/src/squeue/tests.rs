//! Tests of listings of made-up queues, and of the queries that options produce.

use muster_proto::v1::{Forecast, JobFilter, JobState, JobView, StepView};
use proptest::prelude::*;

use super::*;
use crate::views;
use crate::views::builders::{NOW, answer, any_line, complaint, job, parse, seeded, text};

fn settings(line: &str) -> Result<SqueueSettings, Exit> {
    let (mut settings, operands) = parse(options::command(), line)?;
    settings.take_operands(&operands).and(Ok(settings))
}

fn list(line: &str, answer: &Answer) -> String {
    let settings = settings(line).unwrap();
    let report = SqueueReport::new(&settings, |_| None).unwrap();
    let mut listed = ListedJobs::default();
    let mut rest = Answer { jobs: Vec::new(), ..answer.clone() };
    for job in &answer.jobs {
        let mut page = Answer { jobs: vec![job.clone()], ..answer.clone() };
        if report.is_brief() {
            page.jobs[0].spec = job.spec.as_ref().map(muster_slurm::brief::brief);
            page.jobs[0].dependency.clear();
        }
        report.take(&mut listed, &mut page, &TimeStyle::new(jiff::tz::TimeZone::UTC));
        rest.jobs.append(&mut page.jobs);
    }
    text(|page| report.render(&rest, listed.lines, page))
}

#[test]
fn a_field_that_counts_as_brief_shows_the_same_from_a_brief_answer() {
    let queue = answer([
        job(1, "running").on(&["n1", "n2"]),
        job(2, "later").with(|job| job.eligible_ms = None).asking(|spec| {
            spec.begin_ms = Some(NOW + 3_500_000);
            spec.partitions.push("debug".into());
        }),
        job(3, "failed").on(&["n1"]).ended(JobState::Failed, 3, 0),
    ]);
    for letter in fields::BRIEF.chars() {
        // The working directory is not in a brief answer, so this format gets the whole one.
        let whole = list(&format!("-o %{letter}|%Z"), &queue);
        let column = whole.lines().map(|line| format!("{}\n", line.rsplit_once('|').unwrap().0));
        assert_eq!(list(&format!("-o %{letter}"), &queue), String::from_iter(column), "{letter}");
        assert!(whole.ends_with("|/home/user\n"));
    }
}

fn filter(line: &str) -> JobFilter {
    settings(line).unwrap().query().filter.unwrap()
}

#[test]
fn the_default_listing_goes_by_partition_state_and_priority() {
    let queue = answer([
        job(1, "a-very-long-name").on(&["n1", "n2"]),
        job(2, "low").with(|job| job.priority = 5),
        job(3, "high"),
        job(4, "other").asking(|spec| spec.partitions = vec!["debug".into()]),
    ]);
    let expected =
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)
                 4     debug    other     user PD       0:00      1 (Resources)
                 3   general     high     user PD       0:00      1 (Resources)
                 2   general      low     user PD       0:00      1 (Resources)
                 1   general a-very-l     user  R       1:30      2 n[1-2]
";
    assert_eq!(list("", &queue), expected);
    assert!(list("-l -M all", &queue).starts_with("Fri Dec 25 13:01:40 2026\nCLUSTER: test\n "));
}

#[test]
fn times_follow_the_life_of_a_job() {
    let queue = answer([
        job(1, "running").on(&["n1"]),
        job(2, "later").with(|job| job.eligible_ms = Some(NOW + 3_500_000)),
        job(3, "endless").asking(|spec| spec.time_limit_minutes = Some(u32::MAX)),
        job(4, "cancelled").ended(JobState::Cancelled, 0, 0),
    ]);
    let expected = "2026-12-25T13:00:10|2026-12-25T14:00:10|1:30|58:30
2026-12-25T14:00:00|2026-12-25T15:00:00|0:00|1:00:00
N/A|NONE|0:00|UNLIMITED
2026-12-25T13:01:00|2026-12-25T13:01:00|0:00|1:00:00
";
    assert_eq!(list("-h -S i -o %S|%e|%M|%L", &queue), expected);
    assert_eq!(list("-h -S e -o %i", &queue), "4\n1\n2\n3\n");
    assert_eq!(list("-h --start -o %i", &queue), "1\n4\n2\n3\n");
}

#[test]
fn times_that_print_alike_tie() {
    let queue = answer([job(1, "x"), job(2, "x").with(|job| job.submit_ms += 999)]);
    assert_eq!(list("-h -S -V,i -o %i", &queue), "1\n2\n");
}

#[test]
fn named_fields_show_resources_and_files() {
    let queue = answer([job(1, "x").on(&["n1"]).ended(JobState::Failed, 3, 0)]);
    assert_eq!(
        list("-h -O tres-alloc:|,exit_code:|,stderr:|,minmemory:|,priority:", &queue),
        "cpu=2,mem=1G,node=1,billing=2|768|(null)|100M|0.00000232830644\n"
    );
}

#[test]
fn a_pending_job_is_listed_under_each_partition_on_request() {
    let queue = answer([job(1, "x").asking(|spec| spec.partitions.push("gpu".into()))]);
    assert_eq!(list("-h -o %P", &queue), "general,gpu\n");
    assert_eq!(list("-hP -o %P", &queue), "general\ngpu\n");
    assert_eq!(list("-hP -p gpu -o %P", &queue), "gpu\n");
}

#[test]
fn running_steps_are_listed_before_the_script() {
    let job = job(1, "x").on(&["n3", "n4"]).step(JobState::Failed, 1).step(JobState::Running, 0);
    let queue = answer([job]);
    let step = "            1.1     work   general     user      1:20 n[3-4]\n";
    let script = "        1.batch    batch   general     user      1:30 n3\n";
    assert_eq!(list("-hs", &queue), [step, script].concat());
    assert_eq!(list("-hs1.1,1.0", &queue), step);
}

#[test]
fn a_name_cannot_forge_a_row() {
    assert_eq!(list("-h -o %i|%j", &answer([job(1, "a\n2|b")])), "1|a\\n2|b\n");
}

#[test]
fn every_field_takes_a_view_with_nothing_in_it() {
    let running = StepView { state: JobState::Running.into(), ..StepView::default() };
    let view = JobView { steps: vec![running], ..JobView::default() };
    let empty = Answer { jobs: vec![view], ..Answer::default() };
    let of_jobs = Vec::from_iter(fields::JOBS.iter().flat_map(|f| f.names.split(' ')));
    let of_steps = Vec::from_iter(steps::STEPS.iter().flat_map(|f| f.names.split(' ')));
    for (option, names) in [("-h", of_jobs), ("-hs", of_steps)] {
        let row = list(&format!("{option} -O {}:|", names.join(":|,")), &empty);
        assert_eq!(row.matches('|').count(), names.len());
    }
}

#[test]
fn the_format_variables_yield_to_options() {
    let heading = |line| {
        let settings = settings(line).unwrap();
        let report =
            SqueueReport::new(&settings, |name| (name == "SQUEUE_FORMAT").then(|| "%j".into()));
        text(|page| report.unwrap().render(&Answer::default(), SortedLines::default(), page))
    };
    assert_eq!(heading(""), "NAME\n");
    assert_eq!(heading("-O jobid:"), "JOBID\n");
    assert!(heading("-l").contains("TIME_LIMI"));
}

#[test]
fn ids_may_follow_their_option_as_an_operand() {
    assert_eq!(filter("-j 7,8 -h").ids, [7, 8]);
    assert_eq!(filter("--job=7.0").ids, [7]);
    assert_eq!(complaint(settings("-j abc")), "name: error: Invalid job id: abc\n");
    assert_eq!(complaint(settings("7")), "name: error: Unrecognized option: 7\n");
}

#[test]
fn a_filter_that_nothing_can_pass_does_not_pass_everything() {
    for line in ["-t revoked", "--jobs=", "--name=", "-w ,", "--reservation=", "-L ,"] {
        assert_eq!(filter(line), views::no_job(), "{line}");
    }
}

#[test]
fn ended_jobs_are_asked_for_only_by_state() {
    let ended = |line| settings(line).unwrap().query().recently_ended;
    assert_eq!(
        ["", "-j7", "-t r,PD", "-t cd", "-t all"].map(ended),
        [false, false, false, true, true]
    );
}

#[test]
fn the_rest_of_an_array_is_one_row() {
    let queue = answer([
        job(1, "a").tasks(1, "3-999999").with(|job| job.throttle = 2),
        job(2, "b").tasks(2, "5"),
        job(3, "a").tasks(1, "2").on(&["n1"]),
        job(4, "a").tasks(1, "1").on(&["n1"]),
        job(5, "c").tasks(5, "1,4,7,10,13,16,19,22,25,28,99"),
    ]);
    let expected = "1_[3-999999%2]|1|1|3-999999%2\n2_[5]|2|2|5
5_[1,4,7,10,13,16,19,22,25,28,9|5|5|1,4,7,10,13,16,19,22,25,28,99\n1_1|4|1|1\n1_2|3|1|2\n";
    assert_eq!(list("-h -o %i|%A|%F|%K", &queue), expected);
    assert_eq!(list("-h -Si -o %A", &queue), "4\n3\n1\n2\n5\n");
}

#[test]
fn tasks_have_rows_when_they_are_asked_for() {
    let queue = answer([job(1, "a").tasks(1, "1,10"), job(2, "a").tasks(1, "2"), job(3, "b")]);
    assert_eq!(list("-h -r -o %i", &queue), "1_1\n1_2\n1_10\n3\n");
    assert_eq!(list("-h -j 1_2 -o %i", &answer([job(1, "a").tasks(1, "2")])), "1_2\n");
    let asked = filter("-j 1_[2,4],3 -L matlab -R course");
    assert_eq!((asked.ids, asked.tasks.len(), asked.tasks[0].array), (vec![3], 1, 1));
    assert_eq!(
        (asked.licenses, asked.reservations),
        (vec!["matlab".into()], vec!["course".into()])
    );
}

#[test]
fn a_forecast_gives_the_start_and_the_end() {
    let forecast = Forecast { start_ms: NOW, nodes: "n[1-2]".into(), ..Forecast::default() };
    let queue = answer([job(1, "a").with(|job| job.forecast = Some(forecast))]);
    assert_eq!(list("-h -o %S|%e|%Y", &queue), "2026-12-25T13:01:40|2026-12-25T14:01:40|n[1-2]\n");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_options_are_refused_or_give_a_bounded_listing(line in any_line(options::command())) {
        // An unknown user is not an error, and is reported straight to standard error.
        prop_assume!(!line.contains("--user"));
        if let Ok(settings) = settings(&line) && SqueueReport::new(&settings, |_| None).is_ok() {
            settings.query();
            let queue = answer([job(1, "runs").on(&["n1", "n2"]), job(2, "waits")]);
            prop_assert!(list(&line, &queue).len() < 1 << 20);
        }
    }
}
