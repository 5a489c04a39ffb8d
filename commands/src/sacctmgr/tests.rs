//! Tests of loading and dumping files, and of splitting words.

use muster_slurm::associations::Associations;

use super::draft::AssociationsDraft;
use super::words::{matches_keyword, split};
use super::{dump, load};

const FILE: &str = "\
Cluster - 'lab':Fairshare=1:QOS='normal'
Parent - 'root'
User - 'root':DefaultAccount='root':AdminLevel='Administrator':Fairshare=1
Account - 'geo':Description='rocks: #1':Organization='uni':Fairshare=7:GrpTRES=cpu=9,gres/gpu:a100=2,mem=1.50G:MaxJobs=3:MaxWallDurationPerJob=90
Parent - 'geo'
User - 'u1':Partition='debug':DefaultAccount='geo':DefaultWCKey='k2':Coordinator='geo':WCKeys='k1,k2':Fairshare=2147483647:MaxJobsAccrue=4:QOS='-normal'
";

fn loaded(before: &Associations, text: &str, clean: bool) -> Result<Associations, (usize, String)> {
    let mut draft = AssociationsDraft::new("lab", before);
    load::plan(&mut draft, text, &load::DumpLoadOptions { clean, is_renamed: false })?;
    draft.after.check().unwrap();
    Ok(draft.after)
}

fn data(directory: &Associations) -> String {
    let text = dump::text(directory, "lab");
    text.split_inclusive('\n').filter(|line| !line.starts_with('#')).collect()
}

#[test]
fn a_file_dumps_back_the_same_however_it_was_saved() {
    let untidy = FILE.replace("=90", "=01:30:00:MinPrioThreshold=-1").replace('\'', "\"");
    let untidy = format!("\u{feff}# it's ours\n\n{untidy}").replace('\n', "  # so\r\n");
    for text in [FILE, &untidy, &untidy.replace('\n', "")] {
        assert_eq!(data(&loaded(&Associations::default(), text, false).unwrap()), FILE);
    }
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    let lines = [
        "User - 'u2':MaxJobs=many",
        "User - 'u2':QOS='none'",
        "User - 'u2':DefaultAccount='root'",
        "User - 'u2':Coordinator='none'",
        "User - 'u2':MinPrioThreshold=4",
        "User - 'u 2'",
        "User - 'u2",
        "Account - 'geo'",
        "Parent - 'none'",
        "Cluster - 'lab'",
        "nonsense",
    ];
    for line in lines {
        let fault = loaded(&Associations::default(), &format!("{FILE}{line}\n"), false).err();
        assert_eq!(fault.map(|(number, _)| number), Some(7), "{line}");
    }
}

#[test]
fn only_a_clean_load_removes_what_the_file_lacks() {
    let more =
        format!("{FILE}User - 'u2'\nAccount - 'ice'\nParent - 'root'\nAccount - 'geo':GrpJobs=1");
    let more = loaded(&Associations::default(), &more, false).unwrap();
    assert_eq!(data(&loaded(&more, FILE, false).unwrap()), data(&more));
    assert_eq!(data(&loaded(&more, FILE, true).unwrap()), FILE);
}

#[test]
fn words_are_abbreviated_and_quoted() {
    let are_keys = ["maxj", "MAXJOBS", "max", "maxjobss", "maxé"]
        .map(|word| matches_keyword(word, "MaxJ[obs]"));
    assert_eq!(are_keys, [true, true, false, false, false]);
    assert_eq!(split("a='b c' it's # d", char::is_whitespace).unwrap(), ["a='b c'", "it's"]);
}

#[test]
fn a_table_of_qos_loads_however_it_was_saved() {
    let table = "Name|Priority|GraceTime|Preempt|PreemptExemptTime|PreemptMode|Flags|UsageThres|UsageFactor|MaxWall|MaxTRESPU
high|10|00:00:00|low||cluster|DenyOnLimit||2.000000|1-00:00:00|cpu=8,mem=62.50G
low|0|00:01:30||00:05:00|requeue|NoReserve||1.000000||
";
    let load = |text: &str| loaded(&Associations::default(), text, false).map(|it| it.qos);
    let qos = load(table).unwrap();
    let (high, low) = (&qos["high"], &qos["low"]);
    assert_eq!((high.priority, &high.preempt, high.limits.len()), (10, &vec!["low".to_owned()], 3));
    assert_eq!((low.grace_s, low.preempt_exempt_s), (90, Some(300)));
    for saved in [format!("\u{feff}\n{table}").replace('\n', "\r\n"), table.replace('\n', "|\n")] {
        assert_eq!(load(&saved).unwrap(), qos);
    }
    assert_eq!(load(&table.replace("|10|", "|10|1|")).unwrap_err().0, 2);
    assert_eq!(load(&table.replace("NoReserve|", "NoReserve|0.5")).unwrap_err().0, 3);
}

#[test]
fn the_log_names_each_limit_by_a_keyword_that_sets_it() {
    for key in super::limits::kinds() {
        for is_qos in [false, true] {
            let name = muster_slurm::changes::accounts::limit_name(key.kind, is_qos);
            let named = super::limits::LimitKeyword::named(name);
            assert_eq!(named.map(|it| it.kind), Some(key.kind), "{name}");
        }
    }
}
