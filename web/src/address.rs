//! The pages, what each may be asked, and the links between them. All links are relative to the token.

use std::collections::BTreeMap;

use maud::{Markup, Render, html};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Overview,
    Schedule,
    Accounts,
    Audit,
    Job,
}

impl Page {
    pub const ALL: [Self; 5] =
        [Self::Overview, Self::Schedule, Self::Accounts, Self::Audit, Self::Job];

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
            Self::Accounts => ("accounts", "Accounts"),
            Self::Audit => ("audit", "Audit"),
            Self::Job => ("job", "Job"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Param {
    /// A moment, as `muster at` takes it.
    At,
    Account,
    After,
    Before,
    Job,
    Kind,
    Nodes,
    Search,
    Skip,
    Span,
    State,
    User,
}

impl Render for Param {
    fn render(&self) -> Markup {
        html! { (serde_json::json!(self).as_str().unwrap_or_default()) }
    }
}

pub type Params = BTreeMap<Param, String>;

#[derive(Clone)]
pub struct Address {
    pub page: Page,
    /// None is empty.
    params: Params,
}

impl Address {
    pub fn new(page: Page, params: Params) -> Self {
        let blank = Self { page, params: Params::new() };
        params.into_iter().fold(blank, |address, (param, value)| address.with(param, value.trim()))
    }

    /// Empty if it is not given.
    pub fn get(&self, param: Param) -> &str {
        self.params.get(&param).map_or("", String::as_str)
    }

    /// How many rows earlier pages have shown.
    pub fn skip(&self) -> usize {
        self.get(Param::Skip).parse::<u32>().unwrap_or(0) as usize
    }

    pub fn with(&self, param: Param, value: impl ToString) -> Self {
        let mut address = self.clone();
        address.params.insert(param, value.to_string());
        address.params.retain(|_, value| !value.is_empty());
        address
    }

    /// Another choice of rows, which begins at the first of them.
    pub fn choosing(&self, param: Param, value: impl ToString) -> Self {
        self.with(param, value).with(Param::Skip, "").with(Param::Before, "")
    }

    /// Another page, as of the same moment.
    pub fn to(&self, page: Page) -> Self {
        Self::new(page, Params::new()).with(Param::At, self.get(Param::At))
    }

    pub fn job(&self, id: impl ToString) -> Self {
        self.to(Page::Job).with(Param::Job, id)
    }

    /// What a form has to pass on, besides the parameters that it asks for.
    pub fn hidden_but(&self, asked: &[Param]) -> Markup {
        let kept = asked.iter().fold(self.clone(), |address, param| address.choosing(*param, ""));
        html! { @for (param, value) in &kept.params { input type="hidden" name=(param) value=(value); } }
    }
}

impl Render for Address {
    fn render(&self) -> Markup {
        let query =
            serde_urlencoded::to_string(&self.params).expect("names and text are encodable");
        html! { "./" (self.page.path()) @if !query.is_empty() { "?" (query) } }
    }
}
