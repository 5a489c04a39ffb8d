//! Tests of the reports. The expected layouts are those that Slurm 22.05 printed for the same
//! usage.

use jiff::tz::TimeZone;
use muster_proto::v1::{Association, Directory, UsageView, UserUsage};
use muster_slurm::usage::Amounts;

use super::*;
use crate::table::{TableWriter, TimeStyle};

fn shown(line: &str) -> Result<String, Exit> {
    let cpus = |seconds| Amounts::from([("cpu".into(), seconds)]);
    let users = [("art", 6), ("phys", 5), ("root", 11), ("sci", 12)].map(|(account, seconds)| {
        let mut used = cpus(seconds);
        used.insert("billing".into(), seconds * 2_780_000);
        UserUsage { account: account.into(), user: "nemo".into(), used, ..UserUsage::default() }
    });
    let reported = cpus(24_320);
    let down = cpus(320);
    let allocated = cpus(34);
    let size = cpus(64);
    let usage =
        UsageView { reported, down, allocated, size, users: users.into(), ..UsageView::default() };
    let associations =
        [(1, "root", ""), (2, "sci", "root"), (3, "phys", "sci")].map(|(id, account, parent)| {
            Association {
                id,
                account: account.into(),
                parent: parent.into(),
                ..Association::default()
            }
        });
    let directory = Directory { associations: associations.into(), ..Directory::default() }.into();

    let line = format!("sreport {line} start=2036-01-02T17:00 end=2036-01-02T18:00");
    let request = SreportRequest::parse(&Vec::from_iter(line.split(' ').map(OsString::from)))?;
    let style = TimeStyle::new(TimeZone::UTC);
    let mut out = Vec::new();
    let period = request.period(&jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(TimeZone::UTC))?;
    let usage_report = UsageReport { request: &request, period, cluster: "test", usage: &usage };
    let columns = UsageColumns::new(&request)?;
    let resources = usage_report.resources()?;
    let rows = rows::of(&request, &usage, &directory, &resources[0]);
    usage_report.print(
        &columns,
        &rows,
        &resources,
        &style,
        &mut TableWriter::new(&mut out, &style, 0),
    )?;
    Ok(String::from_utf8(out).unwrap())
}

#[test]
fn utilization_divides_what_was_reported() {
    let rule = "-".repeat(80);
    let lines = [
        &rule,
        "Cluster Utilization 2036-01-02T17:00:00 - 2036-01-02T17:59:59",
        "Usage reported in CPU Seconds",
        &rule,
        "  Cluster Allocate     Down PLND Dow     Idle  Planned Reported ",
        "--------- -------- -------- -------- -------- -------- -------- ",
        "     test       34      320        0    23966        0    24320 \n",
    ];
    assert_eq!(shown("cluster utilization -t sec").unwrap(), lines.join("\n"));
    let percentages = shown("cluster util -t percent -nP").unwrap();
    assert_eq!(percentages, "test|0.14%|1.32%|0.00%|98.54%|0.00%|10.56%\n");
}

#[test]
fn accounts_include_those_below_them_and_an_unknown_one_is_below_the_root() {
    let report =
        |more| shown(&format!("cluster account -t s -nP format=acc,login,used {more}")).unwrap();
    assert_eq!(
        report("tree"),
        "root||34\n root|nemo|11\n art||6\n  art|nemo|6\n sci||17\n  sci|nemo|12\n  phys||5\n   phys|nemo|5\n"
    );
    assert_eq!(report("accounts=SCI"), "sci||17\nsci|nemo|12\nphys||5\nphys|nemo|5\n");
    assert_eq!(report("users=nemo accounts=phys"), "phys|nemo|5\n");
}

#[test]
fn users_are_ranked_and_billing_is_summed_before_it_is_rounded() {
    let top = |more| shown(&format!("user top -t s -nP format=acc,used {more}")).unwrap();
    assert_eq!(top("topcount=2"), "sci|12\nroot|11\n");
    assert_eq!(top("group -T billing"), "art, phys, root, sci|95\n");
}

#[test]
fn what_is_not_understood_is_refused() {
    let wrong =
        ["foo bar", "cluster foo", "job sizes grouping=x", "user top foo=1", "user top format=foo"];
    for line in wrong.into_iter().chain(["user top -T foo", "user top -t foo", "user top topc=x"]) {
        assert_eq!(shown(line).map_err(|exit| exit.status), Err(1), "{line}");
    }
}
