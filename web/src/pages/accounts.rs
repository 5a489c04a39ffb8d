//! The accounts and users directly below one account: their shares, their use, and the fair share that follows.

use std::cmp::Reverse;

use maud::{Markup, html};
use muster_commands::sshare::{self, ShareTable, SshareRow};
use muster_slurm::associations::ROOT;
use muster_slurm::tres::BILLION;

use crate::chart::{ChartAxis, ChartBar, SwimlaneChart};
use crate::request::{PageError, PageRequest};
use crate::url::{PageUrl, UrlParam};
use crate::widgets;
use crate::widgets::{Pager, escaped};

const PAGER: Pager = Pager { param: UrlParam::Skip, per_page: 30, anchor: "accounts" };
const PERCENT: i64 = BILLION as i64 / 100;
/// The fields of `sshare` that the table has.
const FIELDS: [&str; 5] = ["RawShares", "NormShares", "RawUsage", "EffectvUsage", "FairShare"];
/// The further columns, each with the TRES whose `GrpTRESRaw` it shows in hours.
const HOURS: [(&str, &str); 2] = [("CPU-hours", "cpu"), ("GPU-hours", "gres/gpu")];

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let answer = request.read(sshare::query()).await?;
    let shares = ShareTable::new(&answer);
    let directory = &shares.directory;
    let name = Some(url.get(UrlParam::Account)).filter(|name| !name.is_empty()).unwrap_or(ROOT);
    let account = directory
        .own(name)
        .ok_or_else(|| PageError::Refused(format!("You can see no account {name}.")))?;
    let mut all = Vec::from_iter(directory.children(account.id).filter_map(|it| shares.row(it)));
    all.sort_by_key(|row| Reverse(row.share.raw_usage));
    let rows = PAGER.page(url, &all);
    let numbers = FIELDS.into_iter().chain(HOURS.map(|column| column.0));
    let numbers = Vec::from_iter(numbers.map(|heading| format!(">{heading}")));
    let headings =
        Vec::from_iter(["Account or user"].into_iter().chain(numbers.iter().map(String::as_str)));
    let (of_shares, of_use) = match shares.has_fair_tree {
        true => ("part of the shares at its level", "part of the use at its level"),
        false => ("part of the cluster's shares", "effective part of the cluster's use"),
    };
    Ok(html! {
        section #accounts data-live {
            h2 { "Accounts" @for above in Vec::from_iter(directory.lineage(account)).iter().rev() {
                " / " a href=(url.choosing(UrlParam::Account, &above.account)) { (escaped(&above.account)) }
            } }
            p.legend {
                span { span.key.c0 {} "NormShares: " (of_shares) }
                span { span.key.c1 {} "EffectvUsage: " (of_use) }
                "Use decays with the half-life, and RawUsage is in billing-seconds. "
                @if rows.iter().any(|row| row.association.shares.is_none()) {
                    "A row with “parent” shows the shares of the nearest account above it that has its own."
                }
            }
            (chart(url, rows).draw())
            (widgets::table(&headings, html! { @for row in rows { (table_row(url, row)) } }))
            (PAGER.links(url, all.len()))
        }
    })
}

fn chart(url: &PageUrl, rows: &[SshareRow]) -> SwimlaneChart {
    let bars = Vec::from_iter(rows.iter().enumerate().flat_map(|(lane, row)| {
        let parts = [
            ("c0", "shares", row.share.shares_billionths, 0.0),
            ("c1", "use", row.share.usage_billionths, 0.5),
        ];
        parts.into_iter().filter(|it| it.2 > 0).map(move |(classes, what, part, top)| ChartBar {
            lane,
            band: top..top + 0.5,
            span: 0..part.cast_signed(),
            classes: classes.into(),
            label: percent(part),
            tip: format!("{} has {} of the {what}", name(row), percent(part)),
            link: link(url, row),
        })
    }));
    let step =
        (bars.iter().map(|bar| bar.span.end).max().unwrap_or(0) - 1).max(0) / (10 * PERCENT) + 1;
    let ticks = (0..=10).map(|tick| (tick * step * PERCENT, format!("{}%", tick * step))).collect();
    SwimlaneChart {
        title: "Shares and use",
        lanes: rows.iter().map(|row| name(row).into()).collect(),
        lane_height: 36,
        axis: ChartAxis { range: 0..10 * step * PERCENT, ticks, now: None },
        bars,
    }
}

fn percent(billionths: u64) -> String {
    format!("{:.1}%", billionths as f64 / PERCENT as f64)
}

fn name(row: &SshareRow) -> String {
    match (&*row.association.user, &*row.association.partition) {
        ("", _) => row.association.account.clone(),
        (user, "") => format!("user {user}"),
        (user, partition) => format!("user {user} in {partition}"),
    }
}

fn link(url: &PageUrl, row: &SshareRow) -> Option<PageUrl> {
    let is_account = row.association.user.is_empty();
    is_account.then(|| url.choosing(UrlParam::Account, &row.association.account))
}

fn table_row(url: &PageUrl, row: &SshareRow) -> Markup {
    let field = |name| sshare::FIELDS.iter().find(|it| it.0 == name).expect("sshare has the field");
    let hours = |tres| row.share.used_minutes.get(tres).map_or(0.0, |it| *it as f64 / 60.0);
    html! {
        tr {
            td.brief { a href=[link(url, row)] { (escaped(name(row))) } }
            @for (_, _, value) in FIELDS.map(field) { td.number { (escaped(value(row))) } }
            @for (_, tres) in HOURS { td.number { (format!("{:.1}", hours(tres))) } }
        }
    }
}
