//! Answers queries from one snapshot of the state and the history. The same code answers for the
//! present, for a past moment and for a copied log.

pub mod answer;
pub mod context;
mod goodput;
pub mod recall;
pub mod selection;
mod statement;
mod suspects;
pub mod texts;
mod usage;
