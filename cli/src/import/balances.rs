//! Reads what associations and QOS have used, from `sshare --parsable2` and `scontrol show assoc_mgr`.

use std::collections::BTreeMap;
use std::io::BufRead;

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_proto::v1::{Balance, Balances};
use muster_slurm::syntax::number;

use super::lines::{LineReader, NumberedLine};

const ASSOC_MGR: &str = "Current Association Manager state";
/// The name under which wall time is counted.
const WALL: &str = "";

/// Usage in TRES-seconds, by the name of the TRES.
type BalanceSeconds = BTreeMap<String, u64>;

/// Whether a file that begins with this line has balances, and not jobs.
pub fn begins(line: &str) -> bool {
    number::<u32>(line.trim()).is_some() || line.trim() == ASSOC_MGR || is_sshare_heading(line)
}

fn is_sshare_heading(line: &str) -> bool {
    let names = Vec::from_iter(line.split(|c: char| !c.is_ascii_alphabetic()));
    let has = |wanted: &str| names.iter().any(|name| name.eq_ignore_ascii_case(wanted));
    !line.contains('=') && (has("RawUsage") || has("GrpTRESRaw"))
}

/// Reads a file of balances. They count as of `written_ms`, unless the file's first line gives a time.
pub fn read(input: impl BufRead, written_ms: i64) -> Result<Balances> {
    let mut lines = LineReader::new(input);
    let stamp = lines.next_if(|line| number::<u32>(line.trim()).is_some())?;
    let seconds = stamp.and_then(|line| number::<i64>(line.text.trim()));
    let mut found = BTreeMap::<_, BalanceSeconds>::new();
    while let Some(line) = lines.next()? {
        let part = match line.text.trim() {
            ASSOC_MGR => assoc_mgr(&mut lines)?,
            heading if is_sshare_heading(heading) => sshare(&line, &mut lines)?,
            _ => bail!("line {} is no heading of sshare; see `muster import --help`", line.number),
        };
        for Balance { account, user, partition, qos, seconds } in part {
            found.entry((account, user, partition, qos)).or_default().extend(seconds);
        }
    }
    ensure!(!found.is_empty(), "it has no balances");
    let balances = found.into_iter().map(|((account, user, partition, qos), seconds)| Balance {
        account,
        user,
        partition,
        qos,
        seconds,
    });
    let taken_ms = seconds.map_or(written_ms, |seconds| seconds * 1000);
    Ok(Balances { taken_ms, balances: balances.collect() })
}

fn sshare(heading: &NumberedLine, lines: &mut LineReader<impl BufRead>) -> Result<Vec<Balance>> {
    let columns = Vec::from_iter(heading.text.split('|').map(str::trim));
    let position_of =
        |wanted: &str| columns.iter().position(|name| name.eq_ignore_ascii_case(wanted));
    ensure!(
        position_of("Account").and(position_of("User")).is_some(),
        "line {} needs the headings Account and User, with a | between them, as `sshare -aP` prints",
        heading.number
    );
    let mut found = BTreeMap::new();
    while let Some(line) = lines.next_if(|line| !begins(line))? {
        let values = Vec::from_iter(line.text.split('|').map(str::trim));
        let text = |column| position_of(column).map_or("", |position| values[position]);
        let row = || {
            let given = values.len();
            let wanted = columns.len();
            ensure!(given == wanted, "it has {given} fields, and the heading has {wanted}");
            ensure!(!text("Account").is_empty(), "it has no Account");
            let mut seconds = minutes(text("GrpTRESRaw"), Some)
                .with_context(|| format!("GrpTRESRaw cannot be {:.80?}", text("GrpTRESRaw")))?;
            if position_of("RawUsage").is_some() {
                let usage = number(text("RawUsage"))
                    .with_context(|| format!("RawUsage cannot be {:.80?}", text("RawUsage")))?;
                seconds.insert("billing".into(), usage);
            }
            Ok(Balance {
                account: text("Account").to_ascii_lowercase(),
                user: text("User").into(),
                partition: text("Partition").into(),
                qos: String::new(),
                seconds,
            })
        };
        let balance = row().with_context(|| format!("line {}", line.number))?;
        let key = [&balance.account, &balance.user, &balance.partition].map(String::clone);
        if let Some((earlier, _)) = found.insert(key, (line.number, balance)) {
            let hint =
                if position_of("Partition").is_none() { "; Partition is needed too" } else { "" };
            bail!("lines {earlier} and {} are of one user and account{hint}", line.number);
        }
    }
    Ok(found.into_values().map(|(_, balance)| balance).collect())
}

/// Reads the output of `scontrol show assoc_mgr`. A record is a line with any indented lines after it.
fn assoc_mgr(lines: &mut LineReader<impl BufRead>) -> Result<Vec<Balance>> {
    let mut found = Vec::new();
    while let Some(NumberedLine { number, mut text, .. }) = lines.next_if(|line| !begins(line))? {
        while let Some(more) = lines.next_if(|line| line.starts_with([' ', '\t']))? {
            text += &more.text;
        }
        if text.starts_with("ClusterName=") || text.starts_with("QOS=") {
            found.push(record(&text).with_context(|| format!("line {number}"))?);
            continue;
        }
        let is_known = text.starts_with("UserName=")
            || text.trim_end().ends_with(" Records")
            || text.starts_with("No ");
        ensure!(is_known, "line {number} is no record of `scontrol show assoc_mgr`");
    }
    Ok(found)
}

fn record(text: &str) -> Result<Balance> {
    let value = |key: &str| {
        text.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    };
    // A name is followed by its id, as in `normal(1)`.
    let name = |key| value(key).and_then(|name| name.split('(').next()).unwrap_or_default();
    let bad = |key: &str| match value(key) {
        Some(text) => anyhow!("{key} cannot be {text:.80?}"),
        None => anyhow!("it has no {key}"),
    };
    let is_qos = text.starts_with("QOS=");
    let usage_key = if is_qos { "UsageRaw" } else { "UsageRaw/Norm/Efctv" };
    let usage = value(usage_key).and_then(|text| decimal(text.split('/').next()?));
    let wall = value("GrpWall").and_then(used).and_then(decimal);
    let tres = value("GrpTRESMins").and_then(|list| minutes(list, used));
    let mut seconds = tres.ok_or_else(|| bad("GrpTRESMins"))?;
    seconds.insert("billing".into(), usage.ok_or_else(|| bad(usage_key))? as u64);
    seconds.insert(WALL.into(), (wall.ok_or_else(|| bad("GrpWall"))? * 60.0).round() as u64);
    Ok(match is_qos {
        true => Balance { qos: name("QOS").to_ascii_lowercase(), seconds, ..Balance::default() },
        false => Balance {
            account: name("Account").to_ascii_lowercase(),
            user: name("UserName").into(),
            partition: name("Partition").into(),
            qos: String::new(),
            seconds,
        },
    })
}

/// Takes `USED` from `LIMIT(USED)`.
fn used(text: &str) -> Option<&str> {
    text.strip_suffix(')')?.split_once('(').map(|(_, used)| used)
}

fn decimal(text: &str) -> Option<f64> {
    text.parse().ok().filter(|amount: &f64| amount.is_finite() && *amount >= 0.0)
}

/// Converts a list of minutes such as `cpu=4,mem=7359` to seconds, and drops the TRES that Muster does
/// not count.
fn minutes<'a>(
    list: &'a str,
    amount: impl Fn(&'a str) -> Option<&'a str>,
) -> Option<BalanceSeconds> {
    let is_counted = |name: &str| match name {
        "cpu" | "mem" | "node" | "billing" => true,
        "gres/gpumem" | "gres/gpuutil" => false,
        _ => name.starts_with("gres/") || name.starts_with("license/"),
    };
    let mut seconds = BalanceSeconds::new();
    for entry in list.split_terminator(',') {
        let (name, text) = entry.split_once('=')?;
        let name = name.trim().to_ascii_lowercase();
        let minutes = number::<u64>(amount(text)?)?;
        seconds.extend(is_counted(&name).then(|| (name, minutes.saturating_mul(60))));
    }
    Some(seconds)
}
