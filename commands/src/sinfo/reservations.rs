//! The table of `sinfo --reservation`.

use std::io;

use muster_proto::v1::Answer;

use crate::table::{CellOverflow, CellValue, TableWriter};
use crate::views::reservation::{self, duration, state};

const HEADINGS: [&str; 6] =
    ["RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"];

pub fn render(answer: &Answer, no_header: bool, page: &mut TableWriter) -> io::Result<()> {
    let names = answer.reservations.iter().map(|it| it.name.chars().count());
    let Some(longest) = names.max() else { return page.line(reservation::NONE) };
    let widths = [longest.max(HEADINGS[0].len()), 8, 19, 19, 11, 0];
    let rows = answer.reservations.iter().map(|reservation| {
        let [start, end] = [reservation.start_ms, reservation.end_ms].map(CellValue::time);
        let nodes = CellValue::hosts(&reservation.nodes);
        [
            (&reservation.name).into(),
            state(reservation, answer.now_ms),
            start,
            end,
            duration(reservation),
            nodes,
        ]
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
