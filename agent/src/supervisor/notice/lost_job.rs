//! A line for the job's output, saved in the spool in advance. It is written if the node crashes or
//! the supervisor is killed.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{fs, io};

use muster_proto::v1::User;
use prost::Message;

use super::{append, lost};
use crate::spool::UnitFolder;
use crate::supervisor::job::LaunchedJob;

#[derive(Clone, PartialEq, Message)]
pub struct LostJobNotice {
    #[prost(message, required, tag = "1")]
    owner: User,
    #[prost(bytes = "vec", tag = "2")]
    path: Vec<u8>,
    #[prost(string, tag = "3")]
    text: String,
}

impl LostJobNotice {
    pub fn prepare(job: &LaunchedJob, folder: &UnitFolder) -> io::Result<()> {
        let owner = job.owner.clone();
        let path = job.stderr().into_os_string().into_vec();
        folder.keep_lost_notice(&Self { owner, path, text: lost(job) }.encode_to_vec())
    }

    pub fn left_in(folder: &UnitFolder) -> Option<Self> {
        Self::decode(&*fs::read(folder.lost_notice()).ok()?).ok()
    }

    pub fn write(self) {
        append(&self.owner, OsStr::from_bytes(&self.path).as_ref(), &self.text);
    }
}
