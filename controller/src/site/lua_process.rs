//! Makes one call of `job_submit.lua`. Its process stays for the next call, and is killed if this
//! one is cut short.

use std::io;
use std::path::Path;
use std::time::Duration;

use muster_core::state::State;
use muster_proto::MAX_MESSAGE_BYTES;
use muster_proto::v1::{LuaAnswer, LuaCall, LuaPartition, LuaSetup};
use muster_slurm::config;
use prost::Message;
use tokio::time::timeout;

use crate::controller::Controller;
use crate::platform::{Platform, ProgramCall, WarmProgram};

/// The subcommand of `muster` that runs the script.
const VERB: &str = "lua-filter";

/// Scripts are written for Slurm, which makes one call at a time in one Lua state. So a call waits
/// for the one before it, but only until that has taken this long.
const LONGEST_TURN: Duration = Duration::from_millis(100);

impl<P: Platform> Controller<P> {
    /// Calls the script of `state`'s configuration. The error says how its process failed.
    pub(super) async fn call_lua(&self, state: &State, call: &LuaCall) -> io::Result<LuaAnswer> {
        let config = state.shared_config();
        let seconds = config.submit_filter_timeout_s;
        let exchange = async {
            let mut process = match self.lua.take(&config) {
                Some(process) => process,
                None => self.start_lua(state).await?,
            };
            process.send(call.encode_to_vec()).await?;
            let answer = process.receive(2 * MAX_MESSAGE_BYTES).await?;
            let answer = LuaAnswer::decode(answer)?;
            self.lua.put_back(&config, process);
            Ok(answer)
        };
        let turn = self.lua.turn.lock().await;
        let mut exchange = std::pin::pin!(timeout(Duration::from_secs(seconds.into()), exchange));
        let quick = timeout(LONGEST_TURN, &mut exchange).await;
        drop(turn);
        let answered = match quick {
            Ok(answered) => answered,
            Err(_) => exchange.await,
        };
        answered.map_err(|_| io::Error::other(format!("it gave no answer within {seconds} s")))?
    }

    async fn start_lua(&self, state: &State) -> io::Result<Box<dyn WarmProgram>> {
        let call = ProgramCall {
            program: "/proc/self/exe".into(),
            arguments: vec![VERB.into()],
            ..ProgramCall::default()
        };
        let mut process = self.platform.start(self.for_site_user(call))?;
        process.send(setup(state).encode_to_vec()).await?;
        Ok(process)
    }
}

fn setup(state: &State) -> LuaSetup {
    let (config, layout) = (state.config(), state.layout());
    let partitions = layout.partitions().iter().map(|partition| LuaPartition {
        config: Some(partition.config.clone()),
        cpus: partition.nodes.iter().map(|node| u64::from(layout.node(*node).cpus)).sum(),
    });
    let folder = config::source(config).and_then(Path::parent);
    LuaSetup {
        filter: config.lua_filter.clone(),
        cluster: config.cluster_name.clone(),
        gres_prefix: config::gres_prefix(config).into(),
        timeout_s: config.submit_filter_timeout_s,
        partitions: partitions.collect(),
        folder: folder.map(|folder| format!("{}/", folder.display())).unwrap_or_default(),
    }
}
