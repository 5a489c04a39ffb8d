//! Tests of reading jobs and balances from what Slurm's commands print.

use jiff::tz::{TimeZone, offset};
use muster_proto::v1::ImportedJob;

use super::balances;
use super::job::SacctJobs;
use super::rows::{KnownWorkDirs, SacctRows};

const HEAD: &str = "JobID|JobIDRaw|UID|JobName|State|Start|End|AllocTRES|NodeList\n";
const ROW: &str =
    "7_[1-3%2]|7|5|a|b|CANCELLED by 5|2026-01-01T01:00:00|1767225660|cpu=3,mem=1.50G|n[1-2]\n";

fn read(text: &str) -> Result<Vec<ImportedJob>, String> {
    let all = || {
        let directories = KnownWorkDirs::of(|| Ok(text.as_bytes()))?;
        let zone = TimeZone::fixed(offset(1));
        let mut jobs = SacctJobs::new(SacctRows::new(text.as_bytes(), zone, &directories)?)?;
        std::iter::from_fn(|| jobs.read_next().transpose())
            .map(|it| Ok(it?.1))
            .collect::<anyhow::Result<_>>()
    };
    all().map_err(|error: anyhow::Error| format!("{error:#}"))
}

#[test]
fn a_row_becomes_a_job() {
    let [job] = &read(&format!("{HEAD}{ROW}")).unwrap()[..] else { panic!() };
    let shares = job.allocation.iter().flat_map(|it| &it.shares);
    let shares = Vec::from_iter(shares.map(|it| (&*it.node, it.cpus.len(), it.memory_mib)));
    assert_eq!(shares, [("n1", 2, 768), ("n2", 1, 768)]);
    assert_eq!(
        (job.end_ms - job.start_ms.unwrap(), &*job.spec.as_ref().unwrap().name),
        (60_000, "a|b")
    );
    assert_eq!(
        (job.tasks.as_ref().unwrap().ranges[0].last, job.stop.as_ref().unwrap().by_uid),
        (3, Some(5))
    );
}

#[test]
fn a_file_as_people_save_it_reads_as_a_clean_one() {
    let clean = format!("{HEAD}{ROW}");
    let variants = [
        format!("\u{feff}{}\r\n\r\n", clean.replace('\n', "\r\n")),
        clean.trim_end().to_owned(),
        clean.replace('\n', "|\n"),
        clean.replace('\n', "|  \n"),
        format!("{HEAD}\u{feff}{clean}"),
    ];
    for text in variants {
        assert_eq!(read(&text), read(&clean), "{text}");
    }
}

#[test]
fn a_bad_row_is_named() {
    let cases = [
        ("|7|5|", "|x|5|", "line 3: JobID cannot be \"x\""),
        ("|7|5|", "|7.0|5|", "line 3: the step 7.0 does not follow its job"),
        ("CANCELLED by 5", "DONE", "line 3: State cannot be \"DONE\""),
        ("1767225660", "Unknown", "line 3: it is CANCELLED, and has no End"),
        ("2026-01-01T01", "2026-13-01T01", "line 3: Start cannot be \"2026-13-01T01:00:00\""),
        ("cpu=3", "cpu=many", "line 3: AllocTRES cannot be \"cpu=many,mem=1.50G\""),
        ("cpu=3", "cpu=99999", "line 3: it has more CPUs or GPUs than its nodes could"),
        ("|a|b|", "|", "line 3 has 8 fields, and the heading has 9"),
    ];
    for (good, bad, message) in cases {
        let text = format!("{HEAD}{}{}", ROW.replace("|7|", "|6|"), ROW.replace(good, bad));
        assert_eq!(read(&text), Err(message.into()));
    }
    assert!(read(ROW).unwrap_err().contains("no heading JobID"));
}

/// Returns the working directory and the name of each job.
fn texts(file: &str) -> Result<Vec<[String; 2]>, String> {
    let specs = read(file)?.into_iter().filter_map(|job| job.spec);
    Ok(specs.map(|spec| [String::from_utf8_lossy(&spec.work_dir).into(), spec.name]).collect())
}

/// Writes a job and a step for each pair of directory and name. `end` follows each row.
fn listing(jobs: &[[&str; 2]], delimiter: &str, end: &str) -> String {
    let heading = ["JobID", "UID", "State", "Start", "End", "WorkDir", "JobName"];
    let mut file = heading.join(delimiter) + end + "\n";
    for (&[directory, name], id) in jobs.iter().zip(1..) {
        for (id, directory) in [(format!("{id}"), directory), (format!("{id}.0"), "")] {
            file += &[&id, "5", "COMPLETED", "10", "20", directory, name].join(delimiter);
            file += &format!("{end}\n");
        }
    }
    file
}

#[test]
fn with_a_delimiter_of_its_own_any_name_and_path_is_read_exactly() {
    let forged = "x\n9|5|COMPLETED|10|20|/|forged";
    let jobs = [["/no/d|r", "x|y"], ["/no/n\n\nl", "end\n"], ["/no/\n12", "\n"], ["/no", forged]];
    assert_eq!(texts(&listing(&jobs, "<77>", "<77>")).unwrap(), jobs);
}

#[test]
fn with_a_bar_between_fields_a_row_is_read_rightly_or_refused() {
    let jobs = [
        ["/no/work", "a|b"],
        ["/no/work", "two\n\nlines"],
        ["/no/n\nl", "plain"],
        ["/no/work", "a|b\nc|d"],
        ["/", "known|here"],
    ];
    for end in ["", "|"] {
        assert_eq!(texts(&listing(&jobs, "|", end)).unwrap(), jobs, "{end}");
    }
    let unsure = texts(&listing(&[["/no/work", "plain"], ["/no/d|r", "name"]], "|", ""));
    assert!(unsure.unwrap_err().starts_with("line 4 can be read in several ways"));
}

#[test]
fn the_other_columns_tell_which_text_has_the_bar() {
    let file = "JobID|JobName|UID|Constraints|State|Start|End|WorkDir\n\
        1|a|b\nc|5|x|y|FAILED|10|20|/d|r\n";
    let [job] = &read(file).unwrap()[..] else { panic!() };
    let spec = job.spec.clone().unwrap();
    assert_eq!((&*spec.name, &*spec.resources.unwrap().constraint), ("a|b\nc", "x|y"));
    assert_eq!(spec.work_dir, "/d|r");
}

#[test]
fn a_row_that_is_cut_short_does_not_become_a_part_of_a_name() {
    let whole = listing(&[["/no", "one"], ["/no", "two"]], "|", "");
    let cut = whole.replace("2|5|COMPLETED|10|20|/no|two", "2|5|COMP");
    assert_eq!(texts(&cut), Err("line 4 has 3 fields, and the heading has 7".into()));
}

#[test]
fn balances_are_read_from_sshare_and_from_the_association_manager() {
    let file = "1767225660\nAccount|User|RawUsage|GrpTRESRaw\n\
        root||152|cpu=4,energy=0,billing=2,gres/gpu=1,gres/gpumem=0\n  Art|ann|33|\n\
        Current Association Manager state\n\nAssociation Records\n\n\
        ClusterName=test Account=art UserName=ann(7) Partition= Priority=0 ID=2\n\
        \x20   UsageRaw/Norm/Efctv=33.95/1.00/1.00\n    GrpWall=N(1.50)\n    GrpTRESMins=cpu=90(2)\n\
        QOS Records\nQOS=half(3) UsageRaw=14.000000 GrpWall=60(0.10) GrpTRESMins=mem=N(23)\n";
    let read = |file: &str| balances::read(file.as_bytes(), 5).map_err(|it| format!("{it:#}"));
    let found = read(file).unwrap();
    let shown = found.balances.iter().map(|balance| {
        format!("{}/{}/{} {:?}", balance.account, balance.user, balance.qos, balance.seconds)
    });
    let expected = [
        r#"//half {"": 6, "billing": 14, "mem": 1380}"#,
        r#"art/ann/ {"": 90, "billing": 33, "cpu": 120}"#,
        r#"root// {"billing": 152, "cpu": 240, "gres/gpu": 60}"#,
    ];
    assert_eq!(Vec::from_iter(shown), expected);
    assert_eq!(found.taken_ms, 1_767_225_660_000);
    assert_eq!(read("Account|User|RawUsage\nroot||1\n").unwrap().taken_ms, 5);
    for (file, cause) in [
        ("Account User RawUsage\nroot 1\n", "as `sshare -aP` prints"),
        ("Account|User|RawUsage\nart|ann|1\nart|ann|2\n", "Partition is needed too"),
        ("Account|User|RawUsage\nart|ann|1,024\n", "line 2: RawUsage cannot be \"1,024\""),
    ] {
        assert!(read(file).unwrap_err().contains(cause), "{file}");
    }
}
