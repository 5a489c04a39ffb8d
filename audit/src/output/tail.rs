//! Reads the last lines of a file, within a bound on bytes and on time.

use std::io::{self, Read, Seek, SeekFrom};
use std::time::Duration;

use muster_client::visible::visible;
use tokio::sync::{Semaphore, oneshot};

use super::file::{OutputFile, modified_ms};

const LINES: usize = 10;
const LINE_CHARACTERS: usize = 300;
const TAIL_BYTES: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(3);
/// A read from a dead file server keeps its thread, so the dashboard must not start them for ever.
static READERS: Semaphore = Semaphore::const_new(8);

pub struct Tail {
    /// These are safe to print on a terminal.
    pub lines: Vec<String>,
    pub modified_ms: i64,
}

pub async fn last_lines(file: &OutputFile) -> io::Result<Tail> {
    let file = file.clone();
    let reading = async {
        let permit = READERS.acquire().await.map_err(io::Error::other)?;
        let (sender, receiver) = oneshot::channel();
        // A runtime waits for its own blocking threads before the command can exit.
        std::thread::Builder::new().spawn(move || (sender.send(read(&file)).is_ok(), permit))?;
        receiver.await.map_err(io::Error::other)?
    };
    let late = |_| io::Error::other("its file system does not answer");
    tokio::time::timeout(PATIENCE, reading).await.map_err(late)?
}

fn read(file: &OutputFile) -> io::Result<Tail> {
    let (mut opened, metadata) = file.open()?;
    let wanted = metadata.len().min(TAIL_BYTES);
    opened.seek(SeekFrom::Start(metadata.len() - wanted))?;
    let mut bytes = Vec::new();
    opened.take(wanted).read_to_end(&mut bytes)?;
    Ok(Tail { lines: shown_lines(&bytes), modified_ms: modified_ms(&metadata) })
}

fn shown_lines(bytes: &[u8]) -> Vec<String> {
    let lines = bytes.rsplit(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_end);
    let last = Vec::from_iter(lines.filter(|line| !line.is_empty()).take(LINES));
    let shown = last.into_iter().rev().map(|line| {
        // A progress bar draws each state over the one before.
        let drawn = line.rsplit(|byte| *byte == b'\r').next().unwrap_or_default();
        let text = String::from_utf8_lossy(drawn).replace('\t', "    ");
        let (kept, cut) = match text.char_indices().nth(LINE_CHARACTERS) {
            Some((end, _)) => (&text[..end], "..."),
            None => (&text[..], ""),
        };
        format!("{}{cut}", visible(kept.as_bytes()))
    });
    shown.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_few_short_and_harmless() {
        let lines = shown_lines(b"10%\r90%\r\n\n\tat \x1b[2Jmain\xff\nlast");
        assert_eq!(lines, ["90%", "    at \\u{1b}[2Jmain\u{fffd}", "last"]);
        let long = shown_lines(format!("{}\n", "é".repeat(400)).repeat(30).as_bytes());
        assert_eq!(long, vec![format!("{}...", "é".repeat(LINE_CHARACTERS)); LINES]);
    }
}
