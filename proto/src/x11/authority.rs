//! The format of an `.Xauthority` file. Each entry is a family and four fields, each after its length.
//! All numbers are two bytes, with the most significant first.

/// The families of addresses. A local address is a host's name, and a wild one matches any.
pub const IPV4: u16 = 0;
pub const IPV6: u16 = 6;
pub const LOCAL: u16 = 256;
pub const WILD: u16 = 65_535;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuthorityEntry<'a> {
    pub family: u16,
    pub address: &'a [u8],
    /// The display's number in decimal digits, or empty for any.
    pub number: &'a [u8],
    pub scheme: &'a [u8],
    pub cookie: &'a [u8],
}

impl<'a> AuthorityEntry<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = self.family.to_be_bytes().to_vec();
        for field in [self.address, self.number, self.scheme, self.cookie] {
            bytes.extend((field.len() as u16).to_be_bytes());
            bytes.extend(field);
        }
        bytes
    }

    /// The entries of a file, up to any that is cut short.
    pub fn all_in(mut rest: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let family = take_number(&mut rest)?;
            let mut field = || {
                let length = usize::from(take_number(&mut rest)?);
                rest.split_off(..length)
            };
            let (address, number, scheme, cookie) = (field()?, field()?, field()?, field()?);
            Some(Self { family, address, number, scheme, cookie })
        })
    }
}

fn take_number(bytes: &mut &[u8]) -> Option<u16> {
    let (number, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u16::from_be_bytes(*number))
}
