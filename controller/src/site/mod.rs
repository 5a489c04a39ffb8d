//! The programs that a site gives its controllers: `SubmitFilter`, `MailProg` and `HeadProgram`.
//! The leader runs them, outside its loop.

mod defaults;
mod fields;
mod filter;
pub mod filter_report;
mod lua;
mod lua_process;
mod mail;
mod mail_message;
pub mod program;
