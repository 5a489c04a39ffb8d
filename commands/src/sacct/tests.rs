//! Tests of reports on made-up histories, and of the queries that options produce.

use jiff::tz::TimeZone;
use muster_proto::v1::outcome::Kind;
use muster_proto::v1::{HistoryQuery, JobState, job_spec};
use proptest::prelude::*;

use super::*;
use crate::accounting::{columns, fields};
use crate::table::{MOST_COLUMNS, MOST_WIDTH};
use crate::views;
use crate::views::builders::{
    JobBuilder, NOW, answer, any_line, complaint, job, parse, seeded, text,
};

const MIDNIGHT: i64 = NOW - (13 * 3600 + 100) * 1000;

fn prepare(line: &str) -> Result<(SacctSettings, SacctTimeWindow), Exit> {
    let (settings, _) = parse(options::command(), line)?;
    let now = jiff::Timestamp::from_millisecond(NOW).unwrap().to_zoned_datetime(TimeZone::UTC);
    let window = settings.selection.window(&now)?;
    Ok((settings, window))
}

fn report(line: &str, jobs: impl IntoIterator<Item = JobBuilder>) -> String {
    let (settings, window) = prepare(line).unwrap();
    let report = SacctReport::new(&settings, window, None).unwrap();
    text(|page| report.render(&answer(jobs), &SacctDetails::default(), page))
}

fn query(line: &str, uid: u32) -> HistoryQuery {
    let (settings, window) = prepare(line).unwrap();
    settings.selection.query(window, uid)
}

fn ran(state: JobState, exit_code: u32, signal: u32) -> JobBuilder {
    job(7, "a-rather-long-name").on(&["n1", "n2"]).ended(state, exit_code, signal)
}

#[test]
fn the_default_report_has_a_row_for_the_script() {
    let expected = [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode \n",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- \n",
        "7            a-rather-+    general       root          4     FAILED      1:0 \n",
        "7.batch           batch                  root          2     FAILED      1:0 \n",
    ];
    assert_eq!(report("", [ran(JobState::Failed, 1, 0)]), expected.concat());
}

#[test]
fn qosraw_is_the_id_of_the_qos() {
    let (settings, window) = prepare("-nXP -o qos,qosraw").unwrap();
    let report = SacctReport::new(&settings, window, None).unwrap();
    let qos_ids = QosIds::of(&views::builders::with_qos(&["high", "scavenger"]));
    let details = SacctDetails { qos_ids, ..SacctDetails::default() };
    let jobs = [(1, "normal"), (2, "high"), (3, "scavenger"), (4, "gone")]
        .map(|(id, qos)| job(id, "a").with(|it| it.spec.as_mut().unwrap().qos = qos.into()));
    let shown = text(|page| report.render(&answer(jobs), &details, page));
    assert_eq!(shown, "normal|1\nhigh|2\nscavenger|3\ngone|0\n");
}

#[test]
fn widths_and_delimiters() {
    for (line, expected) in [
        ("-nX -o jobid%3,sta%-11,elapsed%2,user%3", "  7 2026-12-25T 00:00:50 us+ \n"),
        ("-pX -o jobid,state%1", "JobID|State|\n7|COMPLETED|\n"),
        (
            "-PX --delimiter=^|^ -b -o uid",
            "UID^|^JobID^|^State^|^ExitCode\n1000^|^7^|^COMPLETED^|^0:0\n",
        ),
        ("-nP -o jobid -j 7.batch", "7.batch\n"),
        ("-nP -o jobid -j 7.0", ""),
    ] {
        assert_eq!(report(line, [ran(JobState::Completed, 0, 0)]), expected, "{line}");
    }
}

#[test]
fn each_ending_shows_as_in_slurm() {
    let outcome = |job: JobBuilder, kind| job.with(|j| j.outcome.as_mut().unwrap().set_kind(kind));
    let requeued = |job: JobBuilder| job.with(|job| job.requeued = true);
    for (job, expected) in [
        (ran(JobState::Failed, 0, 9), "FAILED|0:9\nCANCELLED|0:9\n"),
        (ran(JobState::Cancelled, 0, 15), "CANCELLED by 0|0:0\nCANCELLED|0:15\n"),
        (ran(JobState::Timeout, 0, 15), "TIMEOUT|0:0\nCANCELLED|0:15\n"),
        (ran(JobState::OutOfMemory, 0, 9), "OUT_OF_MEMORY|0:125\nOUT_OF_MEMORY|0:125\n"),
        (outcome(ran(JobState::Failed, 0, 0), Kind::JobFault), "FAILED|0:53\nCANCELLED|0:53\n"),
        (
            requeued(outcome(ran(JobState::NodeFail, 0, 0), Kind::Lost)),
            "NODE_FAIL|0:0\nCANCELLED|\n",
        ),
        (requeued(ran(JobState::Cancelled, 0, 15)), "REQUEUED|0:0\nCANCELLED|0:15\n"),
        (job(7, "x").ended(JobState::Cancelled, 0, 0), "CANCELLED by 0|0:0\n"),
        (
            job(7, "x").on(&["n1"]).with(|j| j.set_state(JobState::Completing)),
            "RUNNING|0:0\nRUNNING|0:0\n",
        ),
    ] {
        assert_eq!(report("-nP -o state,exitcode", [job]), expected);
    }
}

#[test]
fn usage_belongs_to_the_step() {
    let usage = |options| {
        let line = format!("-nP -o maxrss,totalcpu,cputimeraw,alloctres {options}");
        report(&line, [ran(JobState::Completed, 0, 0)])
    };
    assert_eq!(
        usage(""),
        "|00:01.520|200|billing=4,cpu=4,mem=2G,node=2\n76140K|00:01.520|100|cpu=2,mem=1G,node=1\n"
    );
    assert!(usage("--units=M").ends_with("74.36M|00:01.520|100|cpu=2,mem=1024M,node=1\n"));
    assert!(usage("-X").starts_with("|00:00:00|"));
}

#[test]
fn each_step_has_a_row_and_adds_to_its_jobs_time() {
    let stepped = || ran(JobState::Completed, 0, 0).step(JobState::Failed, 5);
    let line = "-nP -o jobid,state,exitcode,nodelist,ntasks,elapsed,totalcpu,avecpu,maxrssnode";
    let expected = [
        "7|COMPLETED|0:0|n[1-2]||00:00:50|00:09.520||\n",
        "7.batch|COMPLETED|0:0|n1|1|00:00:50|00:01.520|00:00:01|n1\n",
        "7.0|FAILED|5:0|n[1-2]|4|00:00:10|00:08.000|00:00:02|\n",
    ];
    assert_eq!(report(line, [stepped()]), expected.concat());
    assert_eq!(report(&format!("{line} -j 7.0"), [stepped()]), expected[2]);
    let allocation = stepped().asking(|spec| spec.set_kind(job_spec::Kind::Attended));
    assert_eq!(report("-nP -o jobid", [allocation]), "7\n7.0\n");
}

#[test]
fn the_mean_cpu_time_leaves_out_the_tasks_of_a_lost_node() {
    let mut job = ran(JobState::Completed, 0, 0).step(JobState::Completed, 0);
    let step = &mut job.0.steps[0];
    step.lost_nodes = vec!["n2".into()];
    let usage = step.outcome.as_mut().unwrap().usage.as_mut().unwrap();
    usage.resident.get_or_insert_default().tasks = 2;
    assert_eq!(report("-nP -j 7.0 -o ntasks,totalcpu,avecpu", [job]), "4|00:08.000|00:00:04\n");
}

#[test]
fn memory_is_the_largest_tasks_where_tasks_were_measured_apart() {
    let stepped = || ran(JobState::Completed, 0, 0).step(JobState::Completed, 0);
    let measured = stepped().with(|job| {
        let usage = job.steps[0].outcome.as_mut().unwrap().usage.as_mut().unwrap();
        usage.peak_memory_bytes = 700 << 20;
        let resident = usage.resident.insert(Default::default());
        resident.max_bytes = 400 << 20;
        resident.max_rank = 3;
        resident.max_node = 1;
        resident.total_bytes = 1000 << 20;
        resident.tasks = 4;
    });
    let line = "-nP -j7.0 -o maxrss,maxrsstask,maxrssnode,averss,tresusageinmax,\
        tresusageinmaxnode,tresusageinmaxtask,tresusageinave,tresusageintot";
    assert_eq!(
        report(line, [measured]),
        "400M|3|n2|250M|mem=400M|mem=n2|mem=3|cpu=00:00:02,mem=250M|cpu=00:00:08,mem=1000M\n"
    );
    assert_eq!(report(line, [stepped()]), "1M||||mem=1M|||cpu=00:00:02|cpu=00:00:08\n");
}

#[test]
fn a_job_that_never_ran_has_no_cpus_and_no_start() {
    let line = "-nP -o alloccpus,ncpus,start";
    let jobs = [job(7, "waits"), job(8, "gone").ended(JobState::Cancelled, 0, 0)];
    assert_eq!(report(line, jobs), "0|0|Unknown\n0|0|None\n");
}

#[test]
fn priority_is_the_recorded_one_once_a_job_has_left_the_queue() {
    let ended = |id, recorded| {
        let job = job(id, "x").on(&["n1"]).ended(JobState::Completed, 0, 0);
        job.with(|job| job.recorded_priority = recorded)
    };
    let jobs = [job(6, "waits"), ended(7, Some(42)), ended(8, None)];
    assert_eq!(report("-nPX -o jobid,priority", jobs), "6|10000\n7|42\n8|\n");
}

#[test]
fn times_are_cut_to_the_window_on_request() {
    let line = "-nPXT -S 13:00:20 -E 13:00:30 -o start,end,elapsed";
    let expected = "2026-12-25T13:00:20|2026-12-25T13:00:30|00:00:10\n";
    assert_eq!(report(line, [ran(JobState::Completed, 0, 0)]), expected);
}

#[test]
fn the_default_window_depends_on_jobs_and_states() {
    let hour_ago = NOW - 3_600_000;
    for (line, since, until) in [
        ("", Some(MIDNIGHT), None),
        ("-j7", None, None),
        ("-s R", Some(NOW), None),
        ("-s R -S now-1hour", Some(hour_ago), Some(hour_ago + 999)),
        ("-s R -j7", None, None),
        ("-E now", Some(MIDNIGHT), Some(NOW + 999)),
    ] {
        let query = query(line, 0);
        assert_eq!((query.since_ms, query.until_ms), (since, until), "{line}");
    }
    assert!(complaint(prepare("-S now+1hour")).contains("requested is after end time"));
}

#[test]
fn an_ordinary_user_sees_their_own_jobs_by_default() {
    let uids = |line, uid| query(line, uid).filter.unwrap().uids;
    assert_eq!(uids("", 1000), [1000]);
    assert_eq!(uids("-u 1001", 1000), [1001]);
    assert!([uids("", 0), uids("-a", 1000), uids("-j7", 1000)].iter().all(Vec::is_empty));
}

#[test]
fn filters_that_the_cluster_does_not_apply() {
    let ids = |line: &str| {
        let later = job(8, "later").with(|job| job.eligible_ms = Some(NOW + 1));
        let requeued = ran(JobState::Failed, 0, 0).with(|job| job.requeued = true);
        report(&format!("-nPX -o jobid {line}"), [requeued, later, job(9, "waits")])
            .replace('\n', " ")
    };
    assert_eq!(ids(""), "7 8 9 ");
    assert_eq!(ids("-j7,8 -j9"), "7 8 9 ");
    assert_eq!(
        ["-i 2-3", "-I 4", "-s RQ", "-s F", "-k 30", "-M other"].map(ids),
        ["7 ", "7 ", "7 ", "", "", ""]
    );
    assert_eq!(query("-s revoked", 0).filter, Some(views::no_job()));
    let component = query("-j 7+1", 0).filter.unwrap().components[0];
    assert_eq!((component.first, component.offset), (7, 1));
}

#[test]
fn a_job_cancelled_while_held_is_listed_like_any_other() {
    let held = || job(7, "x").with(|job| job.eligible_ms = None).ended(JobState::Cancelled, 0, 0);
    let ids = ["", "-j7", "-s CA"].map(|line| report(&format!("-nP -o jobid {line}"), [held()]));
    assert_eq!(ids, ["7\n"; 3]);
}

#[test]
fn every_field_fills_one_cell() {
    let rows = report("-p -o all", [ran(JobState::Completed, 0, 0), job(8, "a\nb")]);
    let cells: Vec<_> = rows.lines().map(|row| row.matches('|').count()).collect();
    assert_eq!(cells, [fields::FIELDS.len(); 4]);
    assert!(
        AccountingColumns::parse(
            options::LONG,
            &Vec::from_iter(FIELDS),
            columns::DelimiterMode::Aligned,
            "|"
        )
        .is_ok()
    );
}

#[test]
fn tasks_go_by_their_indexes() {
    let tasks = || [job(1, "a").tasks(1, "5-9"), job(2, "a").tasks(1, "4").on(&["n1"])];
    let expected = "1_4|2|SchedMain,StartReceived\n1_4.batch|2.batch|\n1_[5-9]|1|\n";
    assert_eq!(report("-nP -j1 -o jobid,jobidraw,flags", tasks()), expected);
    assert_eq!(report("-nP -j1_4.batch -o jobid", tasks()), "1_4.batch\n");
}

#[test]
fn suspended_time_is_not_elapsed_and_gpus_are_measured_without_it() {
    let ended = job(1, "a").on(&["n1"]).ended(JobState::Completed, 0, 0).with(|job| {
        let gpus = muster_proto::v1::GpuUsage { busy_ms: 30_000, peak_memory_bytes: 2 << 30 };
        job.outcome.as_mut().unwrap().usage.as_mut().unwrap().gpus = Some(gpus);
        job.suspended_ms = 10_000;
    });
    assert_eq!(
        report("-nP -j1.batch -o elapsed,suspended,tresusageintot", [ended]),
        "00:00:40|00:00:10|cpu=00:00:01,gres/gpumem=2G,gres/gpuutil=75,mem=76140K\n"
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_format_is_refused_or_gives_bounded_headings(list in "(%|%-|[0-9]{1,5}|,|job|e|all|\\PC){0,12}") {
        match AccountingColumns::parse(&list, &Vec::from_iter(FIELDS), columns::DelimiterMode::Aligned, "|") {
            Ok(columns) => {
                let headings = text(|page| columns.headings(page));
                prop_assert_eq!(headings.matches('\n').count(), 2);
                prop_assert!(headings.len() <= 2 * MOST_COLUMNS * (MOST_WIDTH + 2));
            }
            Err(exit) => prop_assert_eq!(exit.status, 1),
        }
    }

    #[test]
    fn any_options_are_refused_or_give_a_bounded_report(line in any_line(options::command())) {
        // `--helpformat` prints as soon as it is parsed.
        prop_assume!(!line.contains("--helpformat"));
        if let Ok((settings, window)) = prepare(&line)
            && let Ok(report) = SacctReport::new(&settings, window, None)
        {
            let history = answer([ran(JobState::Failed, 1, 0)]);
            prop_assert!(text(|page| report.render(&history, &SacctDetails::default(), page)).len() < 1 << 20);
        }
    }
}
