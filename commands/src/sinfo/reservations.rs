//! The table of `sinfo --reservation`.

use std::io;

use muster_proto::v1::Answer;

use crate::table::{CellOverflow, CellValue, TableWriter};
use crate::views::reservation::{self, DisplayedReservation};

const HEADINGS: [&str; 6] =
    ["RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"];

pub fn render(answer: &Answer, no_header: bool, page: &mut TableWriter) -> io::Result<()> {
    let names = answer.reservations.iter().map(|it| it.name.chars().count());
    let Some(longest) = names.max() else { return page.line(reservation::NONE) };
    let widths = [longest.max(HEADINGS[0].len()), 8, 19, 19, 11, 0];
    let rows = DisplayedReservation::all(answer).map(|shown| {
        let [start, end] = [shown.span.start.0, shown.span.end.0].map(CellValue::time);
        let nodes = CellValue::hosts(&shown.reservation.nodes);
        [(&shown.reservation.name).into(), shown.state(), start, end, shown.duration(), nodes]
    });
    for row in (!no_header).then(|| HEADINGS.map(CellValue::from)).into_iter().chain(rows) {
        for (place, (value, width)) in row.iter().zip(widths).enumerate() {
            page.literal(if place == 0 { "" } else { "  " })?;
            page.cell(value, width, place > 0, CellOverflow::Spill)?;
        }
        page.literal("\n")?;
    }
    Ok(())
}
