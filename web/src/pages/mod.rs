//! The content of each page. The browser updates every element that is marked `data-live` as the
//! cluster changes, so text inputs stay outside such elements.

mod accounts;
mod audit;
mod controllers;
mod goodput;
mod job;
mod job_chart;
mod nodes;
mod queue;
mod sacct_table;
mod schedule;
mod schedule_lane;
mod suspects;
mod suspensions;
mod verification;

use std::sync::Arc;

use maud::{Markup, html};

pub use self::controllers::render as controllers;
pub use self::verification::verdict;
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
        DashboardPage::Schedule => schedule::render(request, dashboard).await,
        DashboardPage::Accounts => accounts::render(request).await,
        DashboardPage::Goodput => goodput::render(request).await,
        DashboardPage::Audit => audit::render(request, dashboard).await,
        DashboardPage::Suspects => suspects::render(request).await,
        DashboardPage::Job => job::render(request).await,
    }
}
