//! The dashboard's pages, their URL parameters, and the links between them. Every link is relative, so
//! it keeps the access token that begins the path.

use std::collections::BTreeMap;
use std::fmt;

use maud::{Markup, Render, html};
use muster_commands::views::job::DisplayedJob;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DashboardPage {
    Overview,
    Schedule,
    Suspects,
    Accounts,
    Goodput,
    Audit,
    Job,
}

impl DashboardPage {
    pub const ALL: [Self; 7] = [
        Self::Overview,
        Self::Schedule,
        Self::Suspects,
        Self::Accounts,
        Self::Goodput,
        Self::Audit,
        Self::Job,
    ];

    pub fn path(self) -> &'static str {
        self.names().0
    }

    pub fn title(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Overview => ("", "Overview"),
            Self::Schedule => ("schedule", "Schedule"),
            Self::Suspects => ("suspects", "Suspects"),
            Self::Accounts => ("accounts", "Accounts"),
            Self::Goodput => ("goodput", "Goodput"),
            Self::Audit => ("audit", "Audit"),
            Self::Job => ("job", "Job"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum UrlParam {
    /// A moment, as `muster at` takes it.
    At,
    Account,
    After,
    Before,
    Job,
    Kind,
    Nodes,
    Partition,
    Qos,
    Reservation,
    Search,
    Skip,
    Span,
    State,
    /// As `Skip`, for a job's table of steps.
    Steps,
    User,
}

impl Render for UrlParam {
    fn render(&self) -> Markup {
        html! { (serde_json::json!(self).as_str().unwrap_or_default()) }
    }
}

pub type UrlParams = BTreeMap<UrlParam, String>;

/// A page with its parameters. It renders as a relative link.
#[derive(Clone)]
pub struct PageUrl {
    pub page: DashboardPage,
    /// No value is the empty string.
    params: UrlParams,
}

impl PageUrl {
    pub fn new(page: DashboardPage, params: UrlParams) -> Self {
        let blank = Self { page, params: UrlParams::new() };
        params.into_iter().fold(blank, |url, (param, value)| url.with(param, value.trim()))
    }

    /// Returns the empty string if the parameter is absent.
    pub fn get(&self, param: UrlParam) -> &str {
        self.params.get(&param).map_or("", String::as_str)
    }

    /// Returns how many rows the earlier pages of a table have shown.
    pub fn skipped(&self, param: UrlParam) -> usize {
        self.get(param).parse::<u32>().unwrap_or(0) as usize
    }

    pub fn with(&self, param: UrlParam, value: impl ToString) -> Self {
        let mut url = self.clone();
        url.params.insert(param, value.to_string());
        url.params.retain(|_, value| !value.is_empty());
        url
    }

    /// Changes a parameter that selects rows, and goes back to the first page of rows.
    pub fn choosing(&self, param: UrlParam, value: impl ToString) -> Self {
        let places = [UrlParam::Skip, UrlParam::Steps, UrlParam::Before];
        places.into_iter().fold(self.with(param, value), |url, place| url.with(place, ""))
    }

    /// Links to another page, as of the same moment.
    pub fn to(&self, page: DashboardPage) -> Self {
        Self::new(page, UrlParams::new()).with(UrlParam::At, self.get(UrlParam::At))
    }

    pub fn job(&self, id: impl ToString) -> Self {
        self.to(DashboardPage::Job).with(UrlParam::Job, id)
    }

    /// Links to one row's job. An array's waiting tasks may be too many to name, so their link names
    /// the array.
    pub fn page_of(&self, job: &DisplayedJob) -> Self {
        let array = job.array().filter(|_| job.index().is_none());
        self.job(array.map_or(job.name(), |array| array.to_string()))
    }

    /// Renders the hidden inputs with which a form keeps every parameter but those in `asked`.
    pub fn hidden_but(&self, asked: &[UrlParam]) -> Markup {
        let kept = asked.iter().fold(self.clone(), |url, param| url.choosing(*param, ""));
        html! { @for (param, value) in &kept.params { input type="hidden" name=(param) value=(value); } }
    }

    /// Returns `?` and the parameters, or the empty string if there are none.
    pub fn query(&self) -> String {
        let query =
            serde_urlencoded::to_string(&self.params).expect("names and text are encodable");
        if query.is_empty() { query } else { format!("?{query}") }
    }
}

impl fmt::Display for PageUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "./{}{}", self.page.path(), self.query())
    }
}

impl Render for PageUrl {
    fn render(&self) -> Markup {
        self.to_string().render()
    }
}
