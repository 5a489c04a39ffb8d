use jiff::tz::{TimeZone, offset};
use muster_proto::v1::ImportedJob;

use super::job::Jobs;

const HEAD: &str = "JobID|JobIDRaw|UID|JobName|State|Start|End|AllocTRES|NodeList\n";
const ROW: &str =
    "7_[1-3%2]|7|5|a|b|CANCELLED by 5|2026-01-01T01:00:00|1767225660|cpu=3,mem=1.50G|n[1-2]\n";

fn read(text: &str) -> Result<Vec<ImportedJob>, String> {
    let all = || {
        let mut jobs = Jobs::new(text.as_bytes(), TimeZone::fixed(offset(1)))?;
        std::iter::from_fn(|| jobs.next().transpose())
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
