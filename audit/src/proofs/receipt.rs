//! `muster receipt`, which prints the proof of one job's record, and `muster receipt verify`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::views::target::JobSelector;
use muster_core::view::receipt::LeafLines;
use muster_proto::v1::ReceiptQuery;
use muster_proto::v1::query::Subject;
use muster_slurm::refusal::{Code, refuse};
use muster_tlog::{InclusionProof, KeyRole};

use super::files::{fault, read, read_key};
use super::record;
use crate::attempts::attempts_query;
use crate::job_id::parse_job_id;
use crate::{PROGRAM_NAME, log_time};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct ReceiptArgs {
    /// A job, such as 12, 13_4 or 14+1
    #[arg(required = true)]
    job: Option<String>,
    /// Prove this attempt of a job that was requeued, counted from 0 [default: the last]
    #[arg(long, value_name = "NUMBER")]
    attempt: Option<u32>,
    #[command(subcommand)]
    verb: Option<ReceiptVerb>,
}

#[derive(Subcommand)]
enum ReceiptVerb {
    /// Check a receipt and show its job, with no cluster and no log
    Verify(ReceiptVerifyArgs),
}

#[derive(Args)]
struct ReceiptVerifyArgs {
    /// What `muster receipt` printed
    file: PathBuf,
    /// What `muster log key` printed
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// Also require the cosignature of the witness whose key is in this file. May be repeated
    #[arg(long, value_name = "FILE")]
    witness: Vec<PathBuf>,
}

impl ReceiptArgs {
    pub async fn run(self) -> Result<(), Exit> {
        if let Some(ReceiptVerb::Verify(verify)) = self.verb {
            return verify.run();
        }
        let target = parse_job_id(&self.job.unwrap_or_default())?;
        let mut connection = ClusterConnection::find()?;
        let found = resolve(&mut connection, &target).await?;
        let query = ReceiptQuery { attempt: self.attempt.or(found.attempt), ..found };
        let receipt = granted(connection.read(Subject::Receipt(query)).await?)?.proof;

        let proof: InclusionProof = receipt.parse().map_err(Exit::error)?;
        if let Some(leaf) = LeafLines::parse(&proof.extra)
            && target.tasks.is_none()
            && leaf.number("array") == Some(target.job)
        {
            let covered = record::job_name(&leaf);
            let notice = format!("job {target} is an array, and this receipt is of {covered}");
            console::notice(PROGRAM_NAME, notice);
        }
        console::print(receipt)
    }
}

/// Finds the job that an array's task or a component has become.
async fn resolve(
    connection: &mut ClusterConnection,
    target: &JobSelector,
) -> Result<ReceiptQuery, Exit> {
    if target.tasks.as_ref().is_some_and(|tasks| tasks.only().is_none()) {
        return Err(Exit::error(format_args!("a receipt is of one task, and {target} is several")));
    }
    if target.tasks.is_none() && target.component.is_none() {
        return Ok(ReceiptQuery { job: target.job, attempt: None });
    }
    let attempts = granted(connection.read(attempts_query(target, false)).await?)?.jobs;
    let last = attempts.iter().max_by_key(|job| (job.end_ms.unwrap_or(i64::MAX), job.attempt));
    let last = last.ok_or_else(|| refused(refuse(Code::InvalidJobId)))?;
    Ok(ReceiptQuery { job: last.id, attempt: Some(last.attempt) })
}

impl ReceiptVerifyArgs {
    fn run(self) -> Result<(), Exit> {
        let key = read_key(&self.key, KeyRole::Log)?;
        let proof: InclusionProof = read(&self.file, "a receipt")?;
        let tree = proof.verify(&proof.extra, &key).map_err(|cause| fault(&self.file, cause))?;
        let leaf = LeafLines::parse(&proof.extra).filter(|leaf| leaf.text("job").is_some());
        let leaf = leaf.ok_or_else(|| fault(&self.file, "its leaf holds no record of a job"))?;
        let zone = TimeZone::system();
        let mut facts = record::facts(&leaf, &zone);
        facts.push(("signed by", format!("{}, at {} leaves", tree.origin, tree.size)));
        for file in &self.witness {
            let witness = read_key(file, KeyRole::Witness)?;
            let cosigned = proof.checkpoint.cosigned_at(&witness);
            let seconds = cosigned.map_err(|cause| fault(&self.file, cause))?;
            let time = log_time::format(seconds.cast_signed().saturating_mul(1000), &zone);
            facts.push(("cosigned by", format!("{}, at {time}", witness.name())));
        }
        let lines =
            facts.iter().map(|(name, value)| format!("{name:12} {}\n", visible(value.as_bytes())));
        console::print(String::from_iter(lines) + "The receipt is sound.\n")
    }
}
