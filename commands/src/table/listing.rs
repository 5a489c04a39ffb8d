//! The options that `squeue` and `sinfo` have in common, and what they do.

use std::io;
use std::num::NonZeroU32;
use std::time::Duration;

use muster_client::console;
use muster_client::console::Exit;

use crate::json;
use crate::options::{Opt, OptionValue, set};
use crate::table::{FormatField, TableLayout, TableWriter};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListingFormat {
    /// The argument of `-o`.
    Letters(String),
    /// The argument of `-O`.
    Names(String),
}

impl ListingFormat {
    pub fn layout<G>(&self, fields: &'static [FormatField<G>]) -> Result<TableLayout<G>, Exit> {
        match self {
            Self::Letters(format) => TableLayout::from_letters(format, fields),
            Self::Names(format) => TableLayout::from_names(format, fields),
        }
        .map_err(Exit::error)
    }
}

#[derive(Debug, Default)]
pub struct ListingOptions {
    pub clusters: Vec<String>,
    pub long: bool,
    pub json: bool,
    pub no_header: bool,
    pub letters: Option<String>,
    pub names: Option<String>,
    pub interval: Option<Duration>,
    verbose: bool,
}

impl ListingOptions {
    pub fn options<S: AsMut<Self>>() -> Vec<Opt<S>> {
        let clusters = |s: &mut S, v: OptionValue| set(&mut s.as_mut().clusters, v.list());
        vec![
            Opt::<S>::value("clusters", "NAMES")
                .short('M')
                .env(&["SLURM_CLUSTERS"])
                .does("This cluster's name, or all", clusters),
            Opt::<S>::value("cluster", "NAMES").short('M').does("", clusters),
            Opt::<S>::value("format", "FORMAT")
                .short('o')
                .does("Fields by letter, each as %[.][WIDTH]LETTER, or %all", |s, v| {
                    set(&mut s.as_mut().letters, Some(v.text().into()))
                }),
            Opt::<S>::value("Format", "FIELDS")
                .short('O')
                .does("Fields by name, each as NAME[:[.][WIDTH][SUFFIX]]", |s, v| {
                    set(&mut s.as_mut().names, Some(v.text().into()))
                }),
            Opt::<S>::value("iterate", "SECONDS").short('i').does(
                "Repeat at this interval",
                |s, v| {
                    let seconds: NonZeroU32 = v
                        .text()
                        .parse()
                        .map_err(|_| Exit::error(format!("--iterate={}", v.text())))?;
                    set(&mut s.as_mut().interval, Some(Duration::from_secs(seconds.get().into())))
                },
            ),
            Opt::<S>::flag("long")
                .short('l')
                .does("Show more", |s, _| set(&mut s.as_mut().long, true)),
            Opt::<S>::flag("noheader")
                .short('h')
                .does("Leave out the headings", |s, _| set(&mut s.as_mut().no_header, true)),
            Opt::<S>::flag("verbose")
                .short('v')
                .does("Date the listing", |s, _| set(&mut s.as_mut().verbose, true)),
            Opt::flag("local").satisfied("Show this cluster alone"),
            Opt::flag("federation").satisfied("The same, since a cluster is in no federation"),
            json::option(|s: &mut S, v| json::choose(&mut s.as_mut().json, v)),
            json::yaml(),
            Opt::help(),
            Opt::usage(),
            Opt::version(),
        ]
    }

    /// The format from the command line, if there is one.
    pub fn format(&self) -> Result<Option<ListingFormat>, Exit> {
        match (&self.letters, &self.names) {
            (Some(_), Some(_)) => {
                Err(Exit::error("-O (--Format) is incompatible with -o (--format)"))
            }
            (Some(_), None) if self.long => Err(Exit::silent(1).and_named(
                "fatal: Options -o(--format) and -l(--long) are mutually exclusive. \
                 Please remove one and retry.",
            )),
            (Some(letters), None) => Ok(Some(ListingFormat::Letters(letters.clone()))),
            (None, names) => Ok(names.clone().map(ListingFormat::Names)),
        }
    }

    /// Writes the date, the cluster's name and the headings, as the options ask.
    pub fn head<G>(
        &self,
        page: &mut TableWriter,
        cluster: &str,
        layout: &TableLayout<G>,
    ) -> io::Result<()> {
        if self.no_header {
            return Ok(());
        }
        if self.long || self.verbose || self.interval.is_some() {
            page.date()?;
        }
        if !self.clusters.is_empty() {
            page.line(format!("CLUSTER: {cluster}"))?;
        }
        page.headings(layout)
    }

    /// Lists once, or for ever under `--iterate`.
    pub fn repeat(&self, mut list: impl FnMut() -> Result<(), Exit>) -> Result<(), Exit> {
        loop {
            list()?;
            let Some(interval) = self.interval else { return Ok(()) };
            console::print("\n")?;
            std::thread::sleep(interval);
        }
    }
}
