//! The two framings of PMI. Version 1 is lines of `key=value` words. Version 2 is a length in six
//! characters, then pairs that each end in a semicolon. A semicolon within a value is doubled.

/// The limit on the size of one message.
pub const MOST_BYTES: usize = 8192;
/// The rank under which `srun` sends a node the values that it may answer gets with.
pub const VALUES_RANK: u32 = u32::MAX;
/// A node that has been sent more bytes of values than this leaves all gets to `srun`.
pub const NODE_VALUES_BYTES: usize = 16 << 20;
const LENGTH_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PmiVersion {
    /// Every connection begins in version 1.
    #[default]
    One,
    Two,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PmiMessage(Vec<(Vec<u8>, Vec<u8>)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PmiFramingError {
    #[error("a message is longer than {MOST_BYTES} bytes")]
    TooLong,
    #[error("a message does not begin with its length")]
    Length,
}

impl PmiMessage {
    pub fn new(command: impl AsRef<[u8]>) -> Self {
        Self::default().with("cmd", command)
    }

    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.0.push((key.into(), value.as_ref().into()));
        self
    }

    /// The value of a key, which is empty if the key is missing.
    pub fn get(&self, key: &str) -> &[u8] {
        self.0.iter().find(|(known, _)| known == key.as_bytes()).map_or(&[], |(_, value)| value)
    }

    /// The PMI-2 response to this request. It repeats the request's thread id, if there is one.
    pub fn response(&self, result: Result<(), &str>) -> Self {
        let answer = Self::new([self.get("cmd"), b"-response"].concat());
        let answer = match self.get("thrid") {
            [] => answer,
            thread => answer.with("thrid", thread),
        };
        match result {
            Ok(()) => answer.with("rc", "0"),
            Err(cause) => answer.with("rc", "-1").with("errmsg", cause),
        }
    }

    pub fn encode(&self, version: PmiVersion) -> Vec<u8> {
        let pairs = self.0.iter().map(|(key, value)| [key.as_slice(), value].join(&b'='));
        if version == PmiVersion::One {
            return [Vec::from_iter(pairs).join(&b' '), vec![b'\n']].concat();
        }
        let mut body = Vec::new();
        for pair in pairs {
            body.extend(
                pair.iter()
                    .flat_map(|&byte| std::iter::repeat_n(byte, 1 + usize::from(byte == b';'))),
            );
            body.push(b';');
        }
        [format!("{:<LENGTH_BYTES$}", body.len()).into_bytes(), body].concat()
    }

    /// Gives the first message in `bytes` and its length, or `None` if the message is incomplete.
    pub fn decode(
        bytes: &[u8],
        version: PmiVersion,
    ) -> Result<Option<(Self, usize)>, PmiFramingError> {
        match version {
            PmiVersion::One => {
                match bytes.iter().take(MOST_BYTES).position(|&byte| byte == b'\n') {
                    Some(end) => Ok(Some((Self::from_line(&bytes[..end]), end + 1))),
                    None if bytes.len() >= MOST_BYTES => Err(PmiFramingError::TooLong),
                    None => Ok(None),
                }
            }
            PmiVersion::Two => {
                let Some((length, rest)) = bytes.split_at_checked(LENGTH_BYTES) else {
                    return Ok(None);
                };
                let length = str::from_utf8(length).ok().and_then(|text| text.trim().parse().ok());
                match length.ok_or(PmiFramingError::Length)? {
                    MOST_BYTES.. => Err(PmiFramingError::TooLong),
                    length => Ok(rest
                        .get(..length)
                        .map(|body| (Self::from_body(body), LENGTH_BYTES + length))),
                }
            }
        }
    }

    /// Parses a line of version 1. The key `value` comes last, and its value may hold spaces.
    fn from_line(line: &[u8]) -> Self {
        const VALUE: &[u8] = b" value=";
        let at = line.windows(VALUE.len()).position(|window| window == VALUE);
        let (words, value) = line.split_at(at.unwrap_or(line.len()));
        let words = words.split(|&byte| byte == b' ').chain([value.trim_ascii_start()]);
        Self(words.filter_map(pair).collect())
    }

    fn from_body(body: &[u8]) -> Self {
        let mut pairs = Vec::new();
        let mut text = Vec::new();
        let mut bytes = body.iter().peekable();
        while let Some(&byte) = bytes.next() {
            if byte != b';' || bytes.next_if_eq(&&b';').is_some() {
                text.push(byte);
            } else {
                pairs.extend(pair(&std::mem::take(&mut text)));
            }
        }
        Self(pairs)
    }
}

fn pair(text: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let equals = text.iter().position(|&byte| byte == b'=')?;
    Some((text[..equals].into(), text[equals + 1..].into()))
}
