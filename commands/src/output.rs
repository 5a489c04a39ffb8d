//! Writes a command's tables and files to standard output.

use std::io::{self, BufWriter, IsTerminal, Write};

use muster_client::console;
use muster_client::console::Exit;
use muster_client::visible::visible;

use crate::host::zone;
use crate::table::{TableWriter, TimeStyle};

/// The time style that `TZ` and `SLURM_TIME_FORMAT` ask for.
pub fn style(command: &str) -> TimeStyle {
    let mut style = TimeStyle::new(zone::local());
    let format = std::env::var("SLURM_TIME_FORMAT").unwrap_or_default();
    if !style.set_time_format(&format) {
        console::complain(command, &Exit::error(format!("invalid SLURM_TIME_FORMAT = '{format}'")));
    }
    style
}

/// Renders to standard output, through a buffer.
pub fn print<T>(
    style: &TimeStyle,
    now_ms: i64,
    render: impl FnOnce(&mut TableWriter) -> io::Result<T>,
) -> Result<T, Exit> {
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let result = render(&mut TableWriter::new(&mut out, style, now_ms))?;
    out.flush()?;
    Ok(result)
}

/// Prints a file such as a script. On a terminal, control characters other than newline and tab are
/// escaped.
pub fn print_file(text: &[u8]) -> Result<(), Exit> {
    if !io::stdout().is_terminal() {
        return console::print(text);
    }
    let pieces = text.split_inclusive(|byte| b"\n\t".contains(byte)).map(|piece| match piece {
        [line @ .., end @ (b'\n' | b'\t')] => format!("{}{}", visible(line), char::from(*end)),
        line => visible(line).into(),
    });
    console::print(pieces.collect::<String>())
}
