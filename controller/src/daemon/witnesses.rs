//! Sends the tree's checkpoints to the configured witnesses while this controller leads. Nothing else
//! waits for this task.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::future::join_all;
use hyper::StatusCode;
use muster_core::state::State;
use muster_proto::v1::WitnessStatus;
use muster_tlog::witness::ADD_CHECKPOINT;
use muster_tlog::{NoteSignature, SignedCheckpoint};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::ControllerDaemon;
use super::http_post::post;
use crate::lock::lock;
use crate::tree::EventTree;

const DEFAULT_INTERVAL_S: u32 = 10;
/// How often a controller looks whether a checkpoint is due.
const CHECK: Duration = Duration::from_millis(250);
const ANSWER_TIME: Duration = Duration::from_secs(5);
/// Eight such lines still leave a receipt under 8 KiB.
const SIGNATURE_LINE_BYTES: usize = 384;
const SHOWN_CHARACTERS: usize = 200;

/// What a witness made of one checkpoint.
enum WitnessAnswer {
    Cosigned(NoteSignature),
    /// The witness has seen a tree of this size, and wants the proof from there.
    Knows(u64),
    Fork(String),
}

impl ControllerDaemon {
    pub(super) async fn send_to_witnesses(self: Arc<Self>) {
        let mut last_round: Option<Instant> = None;
        loop {
            sleep(CHECK).await;
            let (urls, interval) = settings(&self.controller.replica.state());
            if urls.is_empty() || self.controller.leader().is_err() {
                lock(&self.witnesses).clear();
                last_round = None;
            } else if last_round.is_none_or(|began| began.elapsed() >= interval) {
                last_round = Some(Instant::now());
                // A size that a witness names may be another leader's latest. So it is compared only
                // with a checkpoint that is signed afterwards, in a second round.
                if self.send_round(&urls).await {
                    self.send_round(&urls).await;
                }
            }
        }
    }

    /// Returns whether some witness has named another size than was expected.
    async fn send_round(&self, urls: &[String]) -> bool {
        let mut checkpoint = match self.controller.tree_checkpoint().await {
            Ok(checkpoint) => checkpoint,
            Err(cause) => {
                let failure = format!("no checkpoint can be signed: {cause}");
                let failed = |url| WitnessStatus { failure: failure.clone(), ..self.witness(url) };
                self.note_witnesses(urls.iter().map(|url| failed(url)).collect());
                return false;
            }
        };
        let mut witnesses = Vec::from_iter(urls.iter().map(|url| self.witness(url)));
        let answers = join_all(witnesses.iter().map(|it| self.ask(it, &checkpoint))).await;
        let mut must_repeat = false;
        let mut is_cosigned = false;
        for (witness, answer) in witnesses.iter_mut().zip(answers) {
            match answer {
                Ok(WitnessAnswer::Cosigned(signature)) => {
                    checkpoint.add_signature(signature);
                    is_cosigned = true;
                    let (url, size) = (witness.url.clone(), checkpoint.claimed().size);
                    *witness = WitnessStatus { url, size, ..WitnessStatus::default() };
                }
                Ok(WitnessAnswer::Knows(size)) => {
                    witness.size = size;
                    must_repeat = true;
                }
                Ok(WitnessAnswer::Fork(failure)) => {
                    witness.failure = failure;
                    witness.sees_fork = true;
                }
                Err(cause) => witness.failure = format!("{cause:#}"),
            }
        }
        if is_cosigned {
            self.controller.tree.keep_cosigned(checkpoint);
        }
        self.note_witnesses(witnesses);
        must_repeat
    }

    fn witness(&self, url: &str) -> WitnessStatus {
        let known = lock(&self.witnesses).iter().find(|witness| witness.url == url).cloned();
        let failure = "it has not cosigned yet".into();
        known.unwrap_or(WitnessStatus { url: url.into(), failure, ..WitnessStatus::default() })
    }

    /// Logs only what has changed.
    fn note_witnesses(&self, witnesses: Vec<WitnessStatus>) {
        for WitnessStatus { url, failure, .. } in &witnesses {
            match self.witness(url).failure == *failure {
                true => {}
                false if failure.is_empty() => info!("the witness {url} cosigns"),
                false => warn!("the witness {url} does not cosign: {failure}"),
            }
        }
        *lock(&self.witnesses) = witnesses;
    }

    async fn ask(
        &self,
        witness: &WitnessStatus,
        checkpoint: &SignedCheckpoint,
    ) -> Result<WitnessAnswer> {
        let old_size = witness.size;
        let tree = checkpoint.claimed();
        let size = tree.size;
        let signed = checkpoint.clone();
        let prove = move |tree: &EventTree| tree.consistency_proof(old_size, signed.clone());
        let request = self.controller.read_tree(prove).await?;
        let url = format!("{}/{ADD_CHECKPOINT}", witness.url);
        let answer = timeout(ANSWER_TIME, post(&url, request.to_string())).await;
        let (status, text) = answer.ok().context("no answer within 5 s")??;
        let line = text.lines().next().unwrap_or_default();
        let other_history = || format!("the {old_size} leaves that it cosigned are not this log's");
        Ok(match status {
            StatusCode::OK => {
                // A line in the log's own name would spoil every receipt that carries it.
                let is_fit = |signature: &NoteSignature| {
                    line.len() <= SIGNATURE_LINE_BYTES && signature.name() != tree.origin
                };
                let signature = line.parse().ok().filter(is_fit);
                WitnessAnswer::Cosigned(signature.context("its answer is not a cosignature")?)
            }
            StatusCode::CONFLICT => match line.parse().context("its answer is not a size")? {
                seen_size if seen_size == old_size => WitnessAnswer::Fork(other_history()),
                seen_size => WitnessAnswer::Knows(seen_size),
            },
            StatusCode::UNPROCESSABLE_ENTITY => WitnessAnswer::Fork(other_history()),
            StatusCode::BAD_REQUEST if old_size > size => WitnessAnswer::Fork(format!(
                "it has cosigned {old_size} leaves, and this log has fewer"
            )),
            _ => {
                let shown = String::from_iter(line.chars().take(SHOWN_CHARACTERS));
                bail!("it answers {status}: {}", shown.escape_debug())
            }
        })
    }
}

fn settings(state: &State) -> (Vec<String>, Duration) {
    let config = state.config();
    let given = Some(config.witness_interval_s).filter(|seconds| *seconds > 0);
    (config.witnesses.clone(), Duration::from_secs(given.unwrap_or(DEFAULT_INTERVAL_S).into()))
}
