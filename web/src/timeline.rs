//! The slider and the field by which a reader chooses the moment of a page.

use jiff::Timestamp;
use maud::{Markup, html};
use muster_slurm::recurrence::utc_offsets;

use crate::dashboard::Dashboard;
use crate::request::{AnswerStamp, PageError, PageRequest};
use crate::url::UrlParam;

/// A moment that was refused stays in its field, to be corrected.
pub async fn render(
    request: &PageRequest<'_>,
    dashboard: &Dashboard,
    stamp: &AnswerStamp,
    is_wrong_moment: bool,
) -> Result<Markup, PageError> {
    let url = request.url;
    let at = url.get(UrlParam::At);
    let founded_ms = dashboard.founded_ms().await?;
    let (latest, last_ms) = match dashboard.end_ms() {
        Some(end_ms) => ("End of the copy", end_ms),
        None if at.is_empty() => ("Live", stamp.now_ms),
        None => ("Live", Timestamp::now().as_millisecond().max(stamp.now_ms)),
    };
    let instant = |time_ms| Timestamp::from_millisecond(time_ms).unwrap_or_default();
    // The browser's own time zone may be another, so its script is given this one's offsets.
    let offsets = utc_offsets(&request.zone, instant(founded_ms));
    let offsets = offsets.take_while(|it| it.from_ms <= last_ms).map(|it| (it.from_ms, it.seconds));
    let offsets = serde_json::json!(Vec::from_iter(offsets)).to_string();
    let zone = request.zone.to_offset_info(instant(stamp.now_ms));
    let time = format!("{} {}", request.time(stamp.now_ms), zone.abbreviation());
    Ok(html! {
        form.timeline.past[!at.is_empty()] autocomplete="off" {
            (url.hidden_but(&[UrlParam::At]))
            input #slider type="range" step="any" min=(founded_ms) max=(last_ms) value=(stamp.now_ms)
                data-offsets=(offsets) aria-label="Moment" aria-valuetext=(time);
            output #moment data-live for="slider" aria-live="off" { (time) " · #" (stamp.index) }
            input name=(UrlParam::At) value=[is_wrong_moment.then_some(at)] size="16" placeholder="14:30, #120"
                aria-label="Go to a time or an index";
            @if at.is_empty() { span #status.latest { (latest) } }
            @else { a.latest href=(url.with(UrlParam::At, "")) { (latest) " →" } }
        }
    })
}
