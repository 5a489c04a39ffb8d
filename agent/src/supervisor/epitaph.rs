//! A line for a job's output that is prepared in the spool, for when its node or its supervisor dies
//! and nobody is left who knows the job.

use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{fs, io};

use muster_proto::v1::User;
use prost::Message;

use super::job::Job;
use super::notice;
use crate::spool::Folder;

#[derive(Clone, PartialEq, Message)]
pub struct Epitaph {
    #[prost(message, required, tag = "1")]
    owner: User,
    #[prost(bytes = "vec", tag = "2")]
    path: Vec<u8>,
    #[prost(string, tag = "3")]
    text: String,
}

impl Epitaph {
    pub fn prepare(job: &Job, folder: &Folder) -> io::Result<()> {
        let (owner, path) = (job.owner.clone(), job.stderr().into_os_string().into_vec());
        folder.keep_epitaph(&Self { owner, path, text: notice::lost(job) }.encode_to_vec())
    }

    pub fn left_in(folder: &Folder) -> Option<Self> {
        Self::decode(&*fs::read(folder.epitaph()).ok()?).ok()
    }

    pub fn write(self) {
        notice::append(&self.owner, OsStr::from_bytes(&self.path).as_ref(), &self.text);
    }
}
