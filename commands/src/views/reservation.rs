//! The facts about a reservation that `sinfo` and `scontrol` show.

use muster_proto::v1::Reservation;

use super::job::seconds_between;
use crate::table::CellValue;

pub(crate) const NONE: &str = "No reservations in the system";

pub fn state(reservation: &Reservation, now_ms: i64) -> CellValue<'static> {
    let is_active = (reservation.start_ms..reservation.end_ms).contains(&now_ms);
    if is_active { "ACTIVE" } else { "INACTIVE" }.into()
}

pub fn duration(reservation: &Reservation) -> CellValue<'static> {
    CellValue::Padded(seconds_between(reservation.start_ms, reservation.end_ms))
}
