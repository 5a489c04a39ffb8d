//! The programs that a site gives its controllers: the filter, the mailer, and those that are due
//! for jobs and for nodes' power. The leader runs them, outside its loop.

mod defaults;
mod due;
mod fields;
mod filter;
pub mod filter_report;
mod job_record;
mod job_variables;
mod lua;
mod lua_process;
mod mail;
mod mail_message;
mod power_call;
pub mod program;
