//! Reads `job_container.conf`.

use muster_proto::v1::JobContainerLine;

use super::{ConfigReader, FileKind};
use crate::config::error::FileLine;
use crate::config::keys::job_container::{FILE_NAME, LINES, TABLE, doubt};
use crate::config::lexer::KeyValue;
use crate::limits::HOSTLIST_HOSTS;

impl ConfigReader<'_> {
    /// As in Slurm, the file is read only if `JobContainerType` asks for it, and must then exist.
    pub(super) fn job_container_file(&mut self) {
        if self.config.job_container.is_none() {
            return;
        }
        let path = self.main.with_file_name(FILE_NAME);
        let errors = self.errors.len();
        if !self.optional_file(&path, FileKind::JobContainer) {
            let cause = format!("JobContainerType needs a {FILE_NAME} beside this file");
            self.fail(&FileLine::whole(self.main), cause);
        }
        let file = self.config.job_container.as_ref().filter(|_| self.errors.len() == errors);
        if let Some(effect) = file.and_then(doubt) {
            self.notes.warn(&FileLine::whole(&path), "BasePath", effect.into());
        }
    }

    /// Returns the cause of each error.
    pub(super) fn job_container_line(
        &mut self,
        pairs: &[KeyValue],
        place: &FileLine,
    ) -> Vec<String> {
        let mut line = JobContainerLine::default();
        let mut causes = self.notes.apply(&TABLE, &mut line, pairs, place);
        let lines = &mut self.config.job_container.get_or_insert_default().lines;
        let names: usize = lines.iter().chain([&line]).map(|line| line.nodes.len()).sum();
        if lines.len() == LINES || names > HOSTLIST_HOSTS {
            causes.push(format!(
                "there are more than {LINES} lines, or {HOSTLIST_HOSTS} names of nodes"
            ));
        }
        lines.extend((causes.is_empty() && line.settings.is_some()).then_some(line));
        causes
    }
}
