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
User - 'u1':Partition='debug':DefaultAccount='geo':Coordinator='geo':Fairshare=2147483647:QOS='-normal'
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
    let untidy = FILE.replace("=90", "=01:30:00:GrpJobsAccrue=-1").replace('\'', "\"");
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
        "User - 'u2':MaxJobsAccrue=4",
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
