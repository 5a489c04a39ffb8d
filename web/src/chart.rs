//! Draws bars in named lanes along one axis, as SVG. The `plotters` crate draws the axes and gives the
//! scales. The bars are written here, because they are links with tooltips and take their colours from
//! the style sheet.

use std::error::Error;
use std::ops::Range;

use jiff::Timestamp;
use maud::{Markup, PreEscaped, html};
use plotters::prelude::*;

use crate::request::PageRequest;
use crate::url::PageUrl;
use crate::widgets::escaped;

const WIDTH: u32 = 1200;
const AXIS_HEIGHT: u32 = 26;
/// A lane's name is cut to this many characters.
const NAME_LENGTH: usize = 20;
/// In pixels.
const CHARACTER_WIDTH: i32 = 7;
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
    pub lanes: Vec<String>,
    pub lane_height: u32,
    pub axis: ChartAxis,
    pub bars: Vec<ChartBar>,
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
    /// The text inside the bar, which is left out if it does not fit.
    pub label: String,
    pub tip: String,
    pub link: Option<PageUrl>,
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
}

impl SwimlaneChart {
    pub fn draw(&self) -> Markup {
        let size = (WIDTH, self.lanes.len() as u32 * self.lane_height + AXIS_HEIGHT + 1);
        let mut axes = String::new();
        match self.lay_out(SVGBackend::with_string(&mut axes, size)) {
            _ if self.lanes.is_empty() => Markup::default(),
            Err(cause) => html! { p { "The chart cannot be drawn: " (cause) } },
            Ok(bars) => html! {
                svg.chart viewBox={ "0 0 " (size.0) " " (size.1) } role="group" aria-label=(self.title) data-arrows {
                    g.axes aria-hidden="true" { (PreEscaped(axes)) }
                    (bars)
                }
            },
        }
    }

    /// Draws the axes on `backend`, and returns the bars. Each lane is two units high, and its name is
    /// at the odd unit in its middle.
    fn lay_out(&self, backend: SVGBackend) -> Result<Markup, Box<dyn Error>> {
        let ChartAxis { range, ticks, now } = &self.axis;
        let top = 2 * self.lanes.len() as i64;
        let names = Vec::from_iter(
            self.lanes.iter().map(|name| format!("{:.NAME_LENGTH$}", escaped(name))),
        );
        let longest = names.iter().map(|name| name.chars().count() as i32).max().unwrap_or(0);
        let area = backend.into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin_right(36)
            .top_x_label_area_size(AXIS_HEIGHT)
            .y_label_area_size(longest * CHARACTER_WIDTH + 24)
            .build_cartesian_2d(
                range.clone().with_key_points(ticks.iter().map(|tick| tick.0).collect()),
                (0..top).with_key_points((1..top).step_by(2).collect()),
            )?;
        let tick = |at: &i64| {
            ticks.iter().find(|tick| tick.0 == *at).map(|tick| tick.1.clone()).unwrap_or_default()
        };
        let name = |unit: &i64| names[((top - unit) / 2) as usize].clone();
        chart
            .configure_mesh()
            .disable_y_mesh()
            .x_label_formatter(&tick)
            .y_label_formatter(&name)
            .draw()?;
        let rule =
            |unit| PathElement::new([(range.start, unit), (range.end, unit)], BLACK.mix(0.2));
        chart.draw_series((0..top).step_by(2).map(rule))?;
        area.present()?;

        let x = |at: i64| chart.backend_coord(&(at.clamp(range.start, range.end), 0)).0;
        let y =
            |lanes: usize| f64::from(chart.backend_coord(&(range.start, top - 2 * lanes as i64)).1);
        let seen = self
            .bars
            .iter()
            .filter(|bar| bar.span.start < range.end && bar.span.end >= range.start);
        Ok(html! {
            @for bar in seen {
                @let high = y(bar.lane) + 2.0;
                @let room = y(bar.lane + 1) - y(bar.lane) - 3.0;
                (bar.draw(x(bar.span.start)..x(bar.span.end), high + bar.band.start * room..high + bar.band.end * room))
            }
            @if let Some(now) = now { line.now x1=(x(*now)) x2=(x(*now)) y1=(y(0)) y2=(y(self.lanes.len())) {} }
        })
    }
}

impl ChartBar {
    fn draw(&self, across: Range<i32>, down: Range<f64>) -> Markup {
        let width = (across.end - across.start).max(2);
        let height = (down.end - down.start).max(1.0);
        let label = escaped(&self.label);
        let has_room =
            height >= 11.0 && (label.chars().count() as i32 + 1) * CHARACTER_WIDTH <= width;
        let pixels = |amount: f64| format!("{amount:.1}");
        html! {
            a class=(self.classes) href=[&self.link] tabindex="-1" {
                title { (escaped(&self.tip)) }
                rect x=(across.start) y=(pixels(down.start)) width=(width) height=(pixels(height)) rx="2" {}
                @if has_room { text x=(across.start + 4) y=(pixels(down.start + height / 2.0)) { (label) } }
            }
        }
    }
}
