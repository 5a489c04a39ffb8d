//! Sends an answer as a stream of pages.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, stream};
use muster_proto::v1::Answer;
use muster_raft::Runtime;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::controller::Controller;
use crate::error::Unavailable;
use crate::limiter::per_user::CallSlot;
use crate::limiter::read_pool::ReadPool;
use crate::platform::Platform;
use crate::query::context::QueryContext;
use crate::query::selection::JobPageCursor;

/// How often a waiting caller is told that reads are making progress. A command waits at least a
/// second for a page.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);

/// How long an answer, and the snapshot that it holds, waits for its caller to take a page.
const LONGEST_UNREAD: Duration = Duration::from_mins(1);

pub type AnswerPages = BoxStream<'static, Result<Answer, Unavailable>>;

impl<P: Platform> Controller<P> {
    /// Streams the pages after the first. Each page takes a turn of its own, so a reader that
    /// stalls holds up nobody.
    pub(super) fn later_pages(
        self: Arc<Self>,
        context: Arc<QueryContext>,
        selection: Box<JobPageCursor>,
        slot: CallSlot,
    ) -> AnswerPages {
        let (sender, receiver) = mpsc::channel(1);
        P::Runtime::spawn(async move {
            let mut rest = Some(selection);
            while let Some(selection) = rest {
                let context = context.clone();
                let page = sender.reserve();
                let page = timeout(LONGEST_UNREAD, page).await.ok()?.ok()?;
                let turned = tokio::select! {
                    biased;
                    () = sender.closed() => return None,
                    turned = slot.run_blocking::<P, _>(move || context.next_page(selection)) => turned,
                };
                let answer;
                (answer, rest) = match turned.flatten().map_err(|failure| self.refusal(failure)) {
                    Ok(turned) => turned,
                    Err(refusal) => {
                        (Answer { refused: Some(refusal.ok()?), ..Answer::default() }, None)
                    }
                };
                page.send((answer, rest.is_some()));
            }
            Some(())
        });
        let pages = stream::unfold(Some(receiver), |receiver| async {
            let mut receiver = receiver?;
            Some(match receiver.recv().await {
                Some((page, has_more)) => (Ok(page), has_more.then_some(receiver)),
                None => (Err(Unavailable), None),
            })
        });
        pages.boxed()
    }
}

/// Inserts an empty page into each silence during which any read made progress. A read that waits
/// behind others thus counts as making progress too.
pub(crate) fn with_keepalive(pages: AnswerPages, pool: Arc<ReadPool>) -> AnswerPages {
    let pages = stream::unfold((pages, pool), |(mut pages, pool)| async {
        let before = pool.progress();
        let page = loop {
            match timeout(KEEPALIVE_INTERVAL, pages.next()).await {
                Ok(page) => break page?,
                Err(_) if pool.progress() != before => break Ok(Answer::default()),
                Err(_) => {}
            }
        };
        Some((page, (pages, pool)))
    });
    pages.boxed()
}

pub fn only(answer: Answer) -> AnswerPages {
    stream::iter([Ok(answer)]).boxed()
}
