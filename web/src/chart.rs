//! Draws bars in named lanes along one axis, as SVG. Positions along the axis are percentages and all
//! else is in pixels, so a chart fills any window and its text keeps its size.

use std::ops::Range;

use jiff::Timestamp;
use maud::{Markup, html};

use crate::request::PageRequest;
use crate::url::PageUrl;
use crate::widgets::escaped;

const AXIS_HEIGHT: u32 = 22;
/// A lane's name is cut to this many characters.
const NAME_LENGTH: usize = 20;
/// In pixels.
const CHARACTER_WIDTH: usize = 7;
const LINE_HEIGHT: f64 = 14.0;
/// In percent of the axis: the least width of a bar, and of a bar with a label.
const LEAST_WIDTH: f64 = 0.25;
const LEAST_LABELLED_WIDTH: f64 = 3.0;
const MOST_TICKS: i64 = 10;
const TICK_SECONDS: [i64; 15] = [
    1,
    5,
    15,
    30,
    60,
    300,
    900,
    1800,
    3600,
    3 * 3600,
    6 * 3600,
    12 * 3600,
    DAY_S,
    2 * DAY_S,
    7 * DAY_S,
];
const DAY_S: i64 = 86_400;

pub struct SwimlaneChart {
    /// The label for screen readers.
    pub title: &'static str,
    pub lanes: Vec<ChartLane>,
    pub lane_height: u32,
    pub axis: ChartAxis,
    pub bars: Vec<ChartBar>,
}

pub struct ChartLane {
    pub name: String,
    /// A second line below the name. May be empty.
    pub note: String,
}

pub struct ChartAxis {
    pub range: Range<i64>,
    pub ticks: Vec<(i64, String)>,
    /// Where a line marks the present.
    pub now: Option<i64>,
}

#[derive(Clone)]
pub struct ChartBar {
    pub lane: usize,
    /// The part of the lane's height that the bar covers, from 0 at the top to 1.
    pub band: Range<f64>,
    pub span: Range<i64>,
    /// Classes of the style sheet.
    pub classes: String,
    /// The text inside the bar, which is cut to fit.
    pub label: String,
    pub tip: String,
    pub link: Option<PageUrl>,
}

impl From<String> for ChartLane {
    fn from(name: String) -> Self {
        Self { name, note: String::new() }
    }
}

impl ChartAxis {
    /// Makes an axis in milliseconds, with ticks at round local times.
    pub fn of_time(request: &PageRequest, range: Range<i64>, now_ms: i64) -> Self {
        let least = (range.end - range.start) / 1000 / MOST_TICKS;
        let seconds =
            TICK_SECONDS.into_iter().find(|it| *it > least).unwrap_or((least / DAY_S + 1) * DAY_S);
        let start = Timestamp::from_millisecond(range.start).unwrap_or_default();
        let step = seconds * 1000;
        let offset = i64::from(request.zone.to_offset(start).seconds()) * 1000;
        let first = range.start + (-range.start - offset).rem_euclid(step);
        // The characters of `2036-01-02 03:04:05` that a tick shows.
        let shown = match seconds {
            ..60 => 11..19,
            60..21_600 => 11..16,
            21_600..DAY_S => 5..16,
            _ => 0..10,
        };
        let tick =
            |time| (time, request.time(time).get(shown.clone()).unwrap_or_default().to_owned());
        let ticks = (first..range.end).step_by(step as usize).map(tick).collect();
        Self { now: range.contains(&now_ms).then_some(now_ms), range, ticks }
    }

    /// Returns how far along the axis a value is, in percent.
    fn place(&self, value: i64) -> f64 {
        let Range { start, end } = self.range;
        (value.clamp(start, end) - start) as f64 * 100.0 / (end - start) as f64
    }
}

fn percent(amount: f64) -> String {
    format!("{amount:.3}%")
}

fn pixels(amount: f64) -> String {
    format!("{amount:.1}")
}

impl SwimlaneChart {
    pub fn draw(&self) -> Markup {
        let ChartAxis { range, ticks, now } = &self.axis;
        let x = |value: i64| percent(self.axis.place(value));
        let bottom = self.top_of(self.lanes.len());
        let is_seen = |bar: &&ChartBar| bar.span.start < range.end && bar.span.end >= range.start;
        html! {
            div.chart role="group" aria-label=(self.title) data-arrows {
                (self.names())
                svg.plot height=(bottom + 1.0) {
                    g.ticks aria-hidden="true" { @for (value, label) in ticks { g {
                        text x=(x(*value)) y=(AXIS_HEIGHT - 8) { (label) }
                        line x1=(x(*value)) x2=(x(*value)) y1=(AXIS_HEIGHT - 4) y2=(bottom) {}
                    } } }
                    g.rules { @for lane in 0..=self.lanes.len() {
                        line x1="0" x2="100%" y1=(self.top_of(lane)) y2=(self.top_of(lane)) {}
                    } }
                    g { @for bar in self.bars.iter().filter(is_seen) { (self.bar(bar)) } }
                    @if let Some(now) = now { line.now x1=(x(*now)) x2=(x(*now)) y1=(AXIS_HEIGHT) y2=(bottom) {} }
                }
            }
        }
    }

    fn top_of(&self, lane: usize) -> f64 {
        f64::from(AXIS_HEIGHT + lane as u32 * self.lane_height)
    }

    fn names(&self) -> Markup {
        let cut = |text: &String| format!("{:.NAME_LENGTH$}", escaped(text));
        let lines = Vec::from_iter(self.lanes.iter().map(|lane| [&lane.name, &lane.note].map(cut)));
        let longest = lines.iter().flatten().map(|line| line.chars().count()).max().unwrap_or(0);
        let width = (longest + 1) * CHARACTER_WIDTH;
        html! {
            svg.names width=(width) height=(self.top_of(self.lanes.len())) aria-hidden="true" {
                @for (lane, [name, note]) in lines.iter().enumerate() {
                    @let middle = self.top_of(lane) + f64::from(self.lane_height) / 2.0;
                    @let shift = if note.is_empty() { 0.0 } else { LINE_HEIGHT / 2.0 };
                    text x=(width) y=(pixels(middle - shift)) { (name) }
                    @if !note.is_empty() { text.note x=(width) y=(pixels(middle + shift)) { (note) } }
                }
            }
        }
    }

    fn bar(&self, bar: &ChartBar) -> Markup {
        let left = self.axis.place(bar.span.start);
        let width = (self.axis.place(bar.span.end) - left).max(LEAST_WIDTH);
        let room = f64::from(self.lane_height) - 4.0;
        let top = self.top_of(bar.lane) + 2.0 + bar.band.start * room;
        let height = ((bar.band.end - bar.band.start) * room).max(1.0);
        let has_label = height >= LINE_HEIGHT && width >= LEAST_LABELLED_WIDTH;
        let [x, y, width, height] = [percent(left), pixels(top), percent(width), pixels(height)];
        html! {
            a class=(bar.classes) href=[&bar.link] tabindex="-1" {
                title { (escaped(&bar.tip)) }
                rect x=(x) y=(y) width=(width) height=(height) rx="2" {}
                @if has_label {
                    foreignObject x=(x) y=(y) width=(width) height=(height) { div { (escaped(&bar.label)) } }
                }
            }
        }
    }
}
