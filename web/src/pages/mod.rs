//! The content of each page. A part that is marked `data-live` is replaced as the cluster changes, so
//! forms stay outside those.

mod accounts;
mod audit;
mod controllers;
mod job;
mod nodes;
mod queue;
mod schedule;

use std::sync::Arc;

use maud::{Markup, html};

pub use self::controllers::render as controllers;
use super::address::Page;
use super::site::Site;
use super::visit::{Trouble, Visit};

pub async fn render(visit: &mut Visit<'_>, site: &Arc<Site>) -> Result<Markup, Trouble> {
    match visit.address.page {
        Page::Overview => Ok(html! { (nodes::render(visit).await?) (queue::render(visit).await?) }),
        Page::Schedule => schedule::render(visit).await,
        Page::Accounts => accounts::render(visit).await,
        Page::Audit => audit::render(visit, site).await,
        Page::Job => job::render(visit).await,
    }
}
