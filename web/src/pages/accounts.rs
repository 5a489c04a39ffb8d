//! The accounts and users directly below one account: their shares, their use, and the fair share that follows.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Association, DirectoryQuery, ShareView};
use muster_slurm::associations::{Associations, ROOT};
use muster_slurm::tres::BILLION;

use crate::chart::{ChartAxis, ChartBar, SwimlaneChart};
use crate::request::{PageError, PageRequest};
use crate::url::{PageUrl, UrlParam};
use crate::widgets;
use crate::widgets::escaped;

const ROWS: usize = 30;
const PERCENT: i64 = BILLION as i64 / 100;

struct AssociationRow<'a> {
    association: &'a Association,
    share: &'a ShareView,
}

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let mut answer = request
        .read(Subject::Directory(DirectoryQuery { shares: true, ..DirectoryQuery::default() }))
        .await?;
    let directory = Associations::from(answer.directory.take().unwrap_or_default());
    let name = Some(url.get(UrlParam::Account)).filter(|name| !name.is_empty()).unwrap_or(ROOT);
    let account = directory
        .own(name)
        .ok_or_else(|| PageError::Refused(format!("You can see no account {name}.")))?;
    let shares = BTreeMap::from_iter(answer.shares.iter().map(|it| (it.association, it)));
    let mut all = Vec::from_iter(directory.children(account.id).filter_map(|association| {
        Some(AssociationRow { association, share: shares.get(&association.id)? })
    }));
    all.sort_by_key(|row| Reverse(row.share.raw_usage));
    let rows = Vec::from_iter(all.iter().skip(url.skip()).take(ROWS));
    let headings = [
        "Account or user",
        ">Shares",
        ">Of the shares",
        ">Of the use",
        ">Billing-hours",
        ">CPU-hours",
        ">GPU-hours",
        ">Fair share",
    ];
    let (of_shares, of_use) = match answer.priorities.and_then(|it| it.flags) {
        Some(flags) if flags.no_fair_tree => {
            ("part of the cluster's shares ", "effective part of its use")
        }
        _ => ("part of this account's shares ", "part of its use"),
    };
    Ok(html! {
        section #accounts data-live {
            h2 { "Accounts" @for above in Vec::from_iter(directory.lineage(account)).iter().rev() {
                " / " a href=(url.choosing(UrlParam::Account, &above.account)) { (escaped(&above.account)) }
            } }
            p.legend {
                span.key.c0 {} (of_shares) span.key.c1 {} (of_use) ", which decays with the half-life"
            }
            (chart(url, &rows).draw())
            (widgets::table(&headings, html! { @for row in &rows { (row.render(url)) } }))
            (widgets::pager(url, ROWS, all.len()))
        }
    })
}

fn chart(url: &PageUrl, rows: &[&AssociationRow]) -> SwimlaneChart {
    let bars = Vec::from_iter(rows.iter().enumerate().flat_map(|(lane, row)| {
        let parts = [
            ("c0", "shares", row.share.shares_billionths, 0.0),
            ("c1", "use", row.share.usage_billionths, 0.5),
        ];
        parts.map(|(classes, what, part, top)| ChartBar {
            lane,
            band: top..top + 0.5,
            span: 0..part.cast_signed(),
            classes: classes.into(),
            label: percent(part),
            tip: format!("{} has {} of the {what}", row.name(), percent(part)),
            link: row.link(url),
        })
    }));
    let step =
        (bars.iter().map(|bar| bar.span.end).max().unwrap_or(0) - 1).max(0) / (10 * PERCENT) + 1;
    let ticks = (0..=10).map(|tick| (tick * step * PERCENT, format!("{}%", tick * step))).collect();
    SwimlaneChart {
        title: "Shares and use",
        lanes: rows.iter().map(|row| row.name()).collect(),
        lane_height: 36,
        axis: ChartAxis { range: 0..10 * step * PERCENT, ticks, now: None },
        bars,
    }
}

fn percent(billionths: u64) -> String {
    format!("{:.1}%", billionths as f64 / PERCENT as f64)
}

impl AssociationRow<'_> {
    fn name(&self) -> String {
        match (&*self.association.user, &*self.association.partition) {
            ("", _) => self.association.account.clone(),
            (user, "") => format!("user {user}"),
            (user, partition) => format!("user {user} in {partition}"),
        }
    }

    fn link(&self, url: &PageUrl) -> Option<PageUrl> {
        self.association
            .user
            .is_empty()
            .then(|| url.choosing(UrlParam::Account, &self.association.account))
    }

    fn render(&self, url: &PageUrl) -> Markup {
        let share = self.share;
        let hours = |tres| {
            format!("{:.1}", share.used_minutes.get(tres).map_or(0.0, |it| *it as f64 / 60.0))
        };
        html! {
            tr {
                td { a href=[self.link(url)] { (escaped(self.name())) } }
                td.number { (self.association.shares.map_or("parent".into(), |shares| shares.to_string())) }
                td.number { (percent(share.shares_billionths)) }
                td.number { (percent(share.usage_billionths)) }
                td.number { (format!("{:.2}", share.raw_usage as f64 / 3600.0)) }
                td.number { (hours("cpu")) }
                td.number { (hours("gres/gpu")) }
                td.number { @if let Some(factor) = share.factor_billionths { (format!("{:.3}", factor as f64 / BILLION as f64)) } }
            }
        }
    }
}
