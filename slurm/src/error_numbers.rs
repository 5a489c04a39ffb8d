//! Slurm's error numbers, which `job_submit.lua` returns, and the message that a user sees for each.

use std::io;

/// Each line has a number, its name and its message, as Slurm 24.11 has them.
const TABLE: &str = include_str!("error_numbers.tsv");

/// `slurm.ERROR`.
pub const UNSPECIFIED: i32 = -1;

/// Each number with its name, such as `ESLURM_INVALID_GRES`, and its message.
pub fn all() -> impl Iterator<Item = (i32, &'static str, &'static str)> {
    TABLE.lines().filter_map(|line| {
        let mut columns = line.split('\t');
        Some((columns.next()?.parse().ok()?, columns.next()?, columns.next()?))
    })
}

/// `None` for 0, which is success. A number that is not Slurm's own is read as an `errno`.
pub fn message(number: i32) -> Option<String> {
    let of_system = || {
        let text = io::Error::from_raw_os_error(number).to_string();
        text.trim_end_matches(&format!(" (os error {number})")).to_owned()
    };
    Some(match number {
        0 => return None,
        UNSPECIFIED => "Unspecified error".into(),
        ..0 => "Unknown negative error number".into(),
        _ => all().find(|row| row.0 == number).map_or_else(of_system, |row| row.2.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_is_read_and_other_numbers_are_the_systems() {
        assert_eq!(all().count(), TABLE.lines().count());
        assert_eq!(message(2066).unwrap(), "Invalid qos specification");
        assert_eq!(message(1).unwrap(), "Operation not permitted");
    }
}
