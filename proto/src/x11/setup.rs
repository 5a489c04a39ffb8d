//! The first message in each direction of an X connection, with which a server admits a client.
//!
//! The client sends a greeting, the lengths of a scheme's name and of a cookie, two unused bytes, and
//! then the name and the cookie, each padded to four bytes.

/// The only scheme of authorization that is forwarded.
pub const COOKIE_SCHEME: &str = "MIT-MAGIC-COOKIE-1";
/// The length of a server's reply up to its reason for a refusal.
pub const REPLY_HEAD_BYTES: usize = 8;
const REQUEST_HEAD_BYTES: usize = 12;
const FAILED: u8 = 0;
const SUCCEEDED: u8 = 1;

/// A client's first six bytes: its byte order, an unused byte, and its version of the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting(pub [u8; 6]);

impl Greeting {
    /// X11, with the least significant byte first.
    pub const USUAL: Self = Self([b'l', 0, 11, 0, 0, 0]);

    fn is_big_endian(self) -> bool {
        self.0[0] == b'B'
    }

    fn encode(self, count: usize) -> [u8; 2] {
        let count = count as u16;
        if self.is_big_endian() { count.to_be_bytes() } else { count.to_le_bytes() }
    }

    fn decode(self, bytes: [u8; 2]) -> usize {
        let decode = if self.is_big_endian() { u16::from_be_bytes } else { u16::from_le_bytes };
        decode(bytes).into()
    }

    /// The whole request of a client with this cookie. An empty cookie is none.
    pub fn request(self, cookie: &[u8]) -> Vec<u8> {
        let scheme = if cookie.is_empty() { "" } else { COOKIE_SCHEME }.as_bytes();
        let lengths = [self.encode(scheme.len()), self.encode(cookie.len()), [0; 2]].concat();
        [&self.0[..], &lengths, &padded(scheme), &padded(cookie)].concat()
    }

    /// A server's reply that refuses the client. X programs print the reason.
    pub fn refusal(self, reason: &str) -> Vec<u8> {
        let reason = &reason.as_bytes()[..reason.len().min(u8::MAX.into())];
        let text = padded(reason);
        let head = [FAILED, reason.len() as u8];
        [&head[..], &self.0[2..], &self.encode(text.len() / 4), &text].concat()
    }
}

fn padded(bytes: &[u8]) -> Vec<u8> {
    let mut padded = bytes.to_vec();
    padded.resize(bytes.len().next_multiple_of(4), 0);
    padded
}

/// If a server's reply is a refusal, returns the length of the reason that follows its head.
pub fn refusal_length(head: [u8; REPLY_HEAD_BYTES]) -> Option<usize> {
    (head[0] != SUCCEEDED).then_some(head[1].into())
}

#[derive(Debug, PartialEq, Eq)]
pub struct SetupRequest<'a> {
    pub greeting: Greeting,
    /// Empty if the client uses no scheme, or another.
    pub cookie: &'a [u8],
}

impl<'a> SetupRequest<'a> {
    /// An error is the number of bytes that must be read before the next try.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, usize> {
        let Some((&[greeting @ .., s0, s1, c0, c1, _, _], rest)) =
            bytes.split_first_chunk::<REQUEST_HEAD_BYTES>()
        else {
            return Err(REQUEST_HEAD_BYTES - bytes.len());
        };
        let greeting = Greeting(greeting);
        let scheme_length = greeting.decode([s0, s1]);
        let cookie_length = greeting.decode([c0, c1]);
        let cookie_at = scheme_length.next_multiple_of(4);
        let length = cookie_at + cookie_length.next_multiple_of(4);
        if rest.len() < length {
            return Err(length - rest.len());
        }
        let is_known = &rest[..scheme_length] == COOKIE_SCHEME.as_bytes();
        let cookie = if is_known { &rest[cookie_at..][..cookie_length] } else { &[] };
        Ok(Self { greeting, cookie })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_read_in_either_byte_order_and_never_past_its_end() {
        let big = b"B\0\0\x0b\0\0\0\x12\0\x05\0\0MIT-MAGIC-COOKIE-1\0\0hello\0\0\0";
        let little = b"l\0\x0b\0\0\0\x12\0\x05\0\0\0MIT-MAGIC-COOKIE-1\0\0hello\0\0\0";
        for bytes in [big, little] {
            let SetupRequest { greeting, cookie } = SetupRequest::parse(bytes).unwrap();
            assert_eq!((cookie, &greeting.request(cookie)[..]), (&b"hello"[..], &bytes[..]));
            for cut in 0..bytes.len() {
                let missing = SetupRequest::parse(&bytes[..cut]).unwrap_err();
                assert!((1..=bytes.len() - cut).contains(&missing), "{cut}");
            }
        }
    }

    #[test]
    fn a_refusal_has_its_reason() {
        let reply = Greeting::USUAL.refusal("go on");
        assert_eq!(reply, b"\0\x05\x0b\0\0\0\x02\0go on\0\0\0");
        assert_eq!(refusal_length(*reply.first_chunk().unwrap()), Some(5));
    }
}
