//! The programs that a site gives its controllers: `SubmitFilter`, `MailProg` and `HeadProgram`.
//! The leader runs them, outside its loop.

mod fields;
mod filter;
mod mail;
mod mail_message;
pub mod program;
