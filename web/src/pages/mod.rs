//! The content of each page. The browser replaces every element that is marked `data-live` as the
//! cluster changes, so text inputs stay outside such elements.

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
use crate::dashboard::Dashboard;
use crate::request::{PageError, PageRequest};
use crate::url::DashboardPage;

pub async fn render(
    request: &mut PageRequest<'_>,
    dashboard: &Arc<Dashboard>,
) -> Result<Markup, PageError> {
    match request.url.page {
        DashboardPage::Overview => {
            Ok(html! { (nodes::render(request).await?) (queue::render(request).await?) })
        }
        DashboardPage::Schedule => schedule::render(request).await,
        DashboardPage::Accounts => accounts::render(request).await,
        DashboardPage::Audit => audit::render(request, dashboard).await,
        DashboardPage::Job => job::render(request).await,
    }
}
