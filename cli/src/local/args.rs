//! The `--dir` option, which names a local cluster.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::LocalCluster;

#[derive(Args)]
pub struct LocalClusterArgs {
    /// The local cluster's folder [default: muster-UID among the temporary files]
    #[arg(long, value_name = "FOLDER", env = "MUSTER_DIR")]
    pub dir: Option<PathBuf>,
}

impl LocalClusterArgs {
    pub fn cluster(&self) -> Result<LocalCluster> {
        LocalCluster::at(self.dir.as_deref())
    }
}
