//! Which `--mail-user` values are accepted.

use muster_proto::v1::Refusal;
use muster_slurm::refusal::{Code, refuse};

/// Accepts addresses between commas, or nothing. A mailer could read other text as an option, a
/// file or a command.
pub fn check_address(list: &str) -> Result<(), Refusal> {
    let is_plain = |address: &str| {
        address.starts_with(|first: char| first.is_alphanumeric() || first == '_')
            && address.chars().all(|c| c.is_alphanumeric() || "@._+-=%':".contains(c))
    };
    let is_sound = list.split_terminator(',').all(is_plain);
    if is_sound { Ok(()) } else { Err(refuse(Code::InvalidMailUser)) }
}

#[cfg(test)]
mod tests {
    use super::check_address;

    #[test]
    fn an_address_is_never_an_option_a_header_a_file_or_a_command() {
        for sound in
            ["", "ann", "o'neil+hpc@lab.example", "a@x.example,b@x.example", "zoë@x.example"]
        {
            assert!(check_address(sound).is_ok(), "{sound}");
        }
        for unsound in ["-x", "a,-x", "a b", "a\nBcc: b", "a\0", "|cat", "/tmp/x", "a/b", "+x", ","]
        {
            assert!(check_address(unsound).is_err(), "{unsound:?}");
        }
    }
}
