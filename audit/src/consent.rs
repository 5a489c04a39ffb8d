//! Reads the answer to a question that ends with `[y/N]`.

use std::io;

/// Anything but `y` or `yes` is a no, and so is the end of the input.
pub fn answers_yes() -> io::Result<bool> {
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_ascii_lowercase(), "y" | "yes"))
}
