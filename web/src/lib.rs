//! `muster web`: shows the cluster in a browser, with the rights of the user who starts it.
//!
//! [`WebArgs::run`] serves HTTP on loopback until the process is ended. A request passes `access`, which
//! checks the token, and `server`, which routes it. Then `layout` connects as of the URL's moment, and one of
//! `pages` renders HTML from the same queries that the commands use. The browser's script only fetches its
//! page again when the log has grown. A copied log is read through `muster-audit`.
//!
//! Two more servers are here, which other hosts call through `listener` and its `gate`. [`RestArgs::run`]
//! carries the API of `muster_commands::rest` over HTTP, and [`WitnessArgs::run`] is an auditor's witness.

mod access;
mod chart;
mod closures;
mod dashboard;
mod gate;
mod layout;
mod listener;
mod pages;
mod request;
mod rest;
mod server;
mod timeline;
mod url;
mod use_curves;
mod widgets;
mod witness;

pub use rest::RestArgs;
pub use server::WebArgs;
pub use witness::WitnessArgs;
