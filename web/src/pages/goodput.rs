//! What became of the cluster's CPU and GPU time, as `sreport cluster goodput` has it.

use std::time::Duration;

use maud::{Markup, html};
use muster_commands::sreport::goodput::{self, CLASSES};
use muster_proto::v1::GoodputClasses;
use muster_slurm::units::Time;
use muster_slurm::usage::Period;

use crate::chart::{ChartAxis, ChartBar, SwimlaneChart};
use crate::request::{PageError, PageRequest};
use crate::url::UrlParam;
use crate::widgets::{self, escaped};

/// Each span's name, and its length in hours.
const SPANS: [(&str, u64); 4] = [("hour", 1), ("day", 24), ("week", 7 * 24), ("30 days", 30 * 24)];
/// The style sheet's class for each of [`CLASSES`].
const TONES: [&str; CLASSES.len()] = ["good", "wait", "bad", "c5", "c3", "c0", "c4"];
/// The length of the chart's axis.
const WHOLE: i64 = 1_000_000;

pub async fn render(request: &mut PageRequest<'_>) -> Result<Markup, PageError> {
    let url = request.url;
    let (span, hours) =
        SPANS.into_iter().find(|span| span.0 == url.get(UrlParam::Span)).unwrap_or(SPANS[1]);
    let until = Time(request.stamp().await?.now_ms);
    let since = until - Duration::from_hours(hours);
    let answer = request.read(goodput::query(Period { since, until })).await?;
    let rows = Vec::from_iter(answer.goodput.unwrap_or_default().by_tres);
    let numbers = CLASSES.map(|class| format!(">{}", class.name));
    let numbers = numbers.iter().map(String::as_str);
    let headings = Vec::from_iter(["TRES"].into_iter().chain(numbers).chain([">Reported"]));
    Ok(html! {
        section #goodput data-live {
            h2 { "Goodput" }
            (widgets::tabs(url, UrlParam::Span, span, SPANS.map(|span| span.0)))
            p.legend {
                @for (class, tone) in CLASSES.iter().zip(TONES) {
                    span { span.key.(tone) {} (class.name) ": " (class.meaning) }
                }
            }
            (chart(&rows).draw())
            (widgets::table(&headings, html! { @for (tres, classes) in &rows { (row(tres, classes)) } }))
            p.legend { "Hours, from " (request.time(since.0)) " to " (request.time(until.0)) "." }
            @for (tres, classes) in &rows {
                @for caveat in goodput::caveats(tres, classes) { p.remark { "Note: " (escaped(caveat)) "." } }
            }
        }
    })
}

fn percent(amount: u64, whole: u64) -> String {
    format!("{:.2}%", 100.0 * amount as f64 / whole.max(1) as f64)
}

fn row(tres: &str, classes: &GoodputClasses) -> Markup {
    let hundredths = goodput::rounded(classes, 36);
    let hours = |hundredths: u64| format!("{}.{:02}", hundredths / 100, hundredths % 100);
    html! {
        tr {
            td.brief { (escaped(tres)) }
            @for (class, hundredths) in CLASSES.iter().zip(hundredths) {
                td.number { (hours(hundredths)) " (" (percent((class.amount)(classes), classes.reported)) ")" }
            }
            td.number { (hours(hundredths.iter().sum())) }
        }
    }
}

fn chart(rows: &[(String, GoodputClasses)]) -> SwimlaneChart {
    let mut bars = Vec::new();
    for (lane, (tres, classes)) in rows.iter().enumerate() {
        let place = |amount: u64| (amount as f64 / classes.reported as f64 * WHOLE as f64) as i64;
        let mut before = 0;
        for (class, tone) in CLASSES.iter().zip(TONES) {
            let amount = (class.amount)(classes);
            bars.extend((amount > 0).then(|| ChartBar {
                lane,
                band: 0.0..1.0,
                span: place(before)..place(before + amount),
                classes: tone.into(),
                label: class.name.into(),
                tip: format!(
                    "{} of {tres} is {}",
                    percent(amount, classes.reported),
                    class.meaning
                ),
                link: None,
            }));
            before += amount;
        }
    }
    let ticks = (0..=10).map(|tick| (tick * WHOLE / 10, format!("{}%", tick * 10))).collect();
    SwimlaneChart {
        title: "Goodput",
        lanes: rows.iter().map(|(tres, _)| tres.clone().into()).collect(),
        lane_height: 36,
        axis: ChartAxis { range: 0..WHOLE, ticks, now: None },
        bars,
    }
}
