//! Runs work that may block, such as file access, off the async threads.

use std::io;

use tokio::task::spawn_blocking;

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}
