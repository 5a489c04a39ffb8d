//! Draws what a job and its steps used over time. Only the bars are SVG, so the text keeps its size on
//! a narrow screen.

use maud::{Markup, html};
use muster_client::ClusterConnection;
use muster_commands::seff::{self, EfficiencyReport};
use muster_commands::views::job::DisplayedJob;
use muster_proto::v1::{JobView, Outcome, Totals, UseCurves};
use muster_slurm::curves::Curve;
use muster_slurm::shrink::totals;
use muster_slurm::syntax::duration::padded;

use crate::widgets::escaped;

/// How many of the last steps that have curves are drawn.
const STEPS: usize = 4;
/// A page is made again with every event, so it asks the nodes of no job that is wider than this.
const MOST_PARTS: usize = 256;
/// The side of a chart, in its own units.
const SIDE: f64 = 1000.0;

/// The lines of `seff`, and the section with the curves. A running job's nodes are asked for both.
pub async fn rate(
    connection: &ClusterConnection,
    attempts: &[DisplayedJob<'_>],
) -> (Vec<String>, Markup) {
    let Some(mut report) = EfficiencyReport::new(attempts) else { return Default::default() };
    report.measure(connection, MOST_PARTS).await;
    (report.lines(), report.rated().map(draw).unwrap_or_default())
}

/// Draws nothing for a job that has no curves.
fn draw(job: &JobView) -> Markup {
    let Some(curves) = curves_of(&job.outcome) else { return Markup::default() };
    let held = totals(job.allocation.iter().flat_map(|allocation| &allocation.shares));
    let steps = job.steps.iter().filter_map(|step| Some((step, curves_of(&step.outcome)?)));
    let steps = Vec::from_iter(steps);
    html! {
        section #curves {
            h2 { "Use over time " small { "the mean of each " (padded(curves.period_s.into())) ", over all nodes" } }
            (charts(curves, held))
            @for (step, curves) in &steps[steps.len().saturating_sub(STEPS)..] {
                @let name = step.spec.as_ref().map_or("", |spec| &spec.name);
                h3 { "Step " (step.id) " " small { (escaped(name)) } }
                (charts(curves, step.allocated.unwrap_or_default()))
            }
            @if steps.len() > STEPS { p { small { "These are the last " (STEPS) " of " (steps.len()) " steps with curves." } } }
        }
    }
}

fn curves_of(outcome: &Option<Outcome>) -> Option<&UseCurves> {
    outcome.as_ref()?.curves.as_deref()
}

fn charts(curves: &UseCurves, held: Totals) -> Markup {
    let has_gpu_figures = !curves.gpu_ms.is_empty() || !curves.gpu_memory_mib_s.is_empty();
    html! {
        div.columns {
            (chart(curves, Curve::Cpu, u64::from(held.cpus) * 1000))
            (chart(curves, Curve::Memory, held.memory_mib))
            @if has_gpu_figures {
                (chart(curves, Curve::Gpu, u64::from(held.gpus) * 1000))
                (chart(curves, Curve::GpuMemory, 0))
            }
        }
    }
}

/// The chart's top is what was `held`, in the units of the curve's means, or else the highest mean.
fn chart(curves: &UseCurves, curve: Curve, held: u64) -> Markup {
    let devices: fn(u64) -> String = |thousandths| format!("{:.2}", thousandths as f64 / 1000.0);
    let size: fn(u64) -> String = |mib| seff::size(mib.saturating_mul(1 << 20));
    let (name, tone, show) = match curve {
        Curve::Cpu => ("Busy CPUs", "c0", devices),
        Curve::Memory => ("Memory", "c2", size),
        Curve::Gpu => ("Busy GPUs", "c3", devices),
        Curve::GpuMemory => ("GPU memory", "c4", size),
    };
    let means = Vec::from_iter(curve.means(curves));
    let highest = means.iter().map(|(_, mean)| *mean).max().unwrap_or(0);
    let of_held = if held > 0 { format!(" of {}", show(held)) } else { String::new() };
    let caption =
        format!("up to {}{of_held}, over {}", show(highest), padded(curves.span_ms / 1000));
    let scaled = |part: u64, whole: u64| (SIDE * part as f64 / whole.max(1) as f64).round();
    html! {
        div class=(tone) {
            p { (name) " " small { (caption) } }
            svg viewBox={ "0 0 " (SIDE) " " (SIDE) } preserveAspectRatio="none" width="100%" height="90"
                role="img" aria-label={ (name) ": " (caption) } fill="var(--tone)" {
                rect width=(SIDE) height=(SIDE) fill-opacity="0.08" {}
                @for (period, mean) in &means {
                    @let left = scaled(period.start, curves.span_ms);
                    @let height = scaled(*mean, highest.max(held));
                    rect x=(left) y=(SIDE - height) width=(scaled(period.end, curves.span_ms) - left) height=(height) {
                        title { (show(*mean)) " from " (padded(period.start / 1000)) }
                    }
                }
            }
        }
    }
}
