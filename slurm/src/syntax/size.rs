//! Amounts of memory and disk.

use super::{ExpectedSyntax, number, split_digits};
use crate::units::Mib;

/// The largest size, one exbibyte, so that a count of bytes still fits 64 bits.
pub const MOST: Mib = Mib(1 << 40);
const FORMS: ExpectedSyntax =
    ExpectedSyntax("a whole number, with K, M, G or T after it unless it counts mebibytes");

/// Kibibytes round up to a mebibyte.
pub fn parse(text: &str) -> Result<Mib, ExpectedSyntax> {
    let (digits, unit) = split_digits(text);
    let count: u64 = number(digits).ok_or(FORMS)?;
    let mib = match unit.to_ascii_uppercase().as_str() {
        "K" | "KB" | "KIB" => count.div_ceil(1024),
        "" | "M" | "MB" | "MIB" => count,
        "G" | "GB" | "GIB" => count.saturating_mul(1 << 10),
        "T" | "TB" | "TIB" => count.saturating_mul(1 << 20),
        _ => return Err(FORMS),
    };
    Some(Mib(mib)).filter(|&size| size <= MOST).ok_or(ExpectedSyntax("at most 1048576T"))
}

/// Formats a size in the largest unit of which it is a whole or half number: `500M`, `1.50G`, `4G`,
/// `2000M`. Zero is `0`.
pub fn format(size: Mib) -> String {
    let mut count = size.0;
    for (unit, next) in [('M', 'G'), ('G', 'T'), ('T', 'P')] {
        match (count / 1024, count % 1024) {
            (0, 0) => return "0".into(),
            (1.., 0) => count /= 1024,
            (whole @ 1.., 512) => return format!("{whole}.50{next}"),
            _ => return format!("{count}{unit}"),
        }
    }
    format!("{count}P")
}
