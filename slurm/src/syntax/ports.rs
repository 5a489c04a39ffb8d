//! Ranges of ports, such as `12000-12002,12005`.

use muster_proto::v1::PortRange;

use super::ExpectedSyntax;

/// Parses one range.
pub fn parse(text: &str) -> Result<PortRange, ExpectedSyntax> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse::<u16>(), last.parse::<u16>()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => {
            Ok(PortRange { first: first.into(), last: last.into() })
        }
        _ => Err(ExpectedSyntax("a range of ports from 1 to 65535, such as ports=12000-12999")),
    }
}

pub fn format(ranges: &[PortRange]) -> String {
    let one = |&PortRange { first, last }| match first == last {
        true => format!("{first}"),
        false => format!("{first}-{last}"),
    };
    Vec::from_iter(ranges.iter().map(one)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_reads_back_unless_it_is_no_range_of_ports() {
        let ranges = ["12000-12002", "12005"].map(|text| parse(text).unwrap());
        assert_eq!(format(&ranges), "12000-12002,12005");
        for text in ["", "0-5", "9-8", "1-65536", "1-2-3", "a-b"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
