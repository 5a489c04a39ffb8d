//! One case: how it is run, and what is masked before its output is compared.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use regex_lite::{Captures, Regex};

use crate::support::Cluster;

pub struct ConformanceCase {
    pub name: String,
    path: PathBuf,
    library: PathBuf,
}

impl ConformanceCase {
    pub fn all(root: &Path, folder: &str) -> Vec<Self> {
        let mut paths: Vec<_> =
            fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "sh"));
        // The slow cases come first, so that the others run beside them.
        paths.sort_by_key(|path| {
            (!path.file_name().unwrap().to_str().unwrap().contains("slow"), path.clone())
        });
        let case = |path: PathBuf| Self {
            name: path.file_stem().unwrap().to_str().unwrap().into(),
            path,
            library: root.join("lib.sh"),
        };
        paths.into_iter().map(case).collect()
    }

    /// Returns the part of the case's name before the first dash.
    pub fn script(&self) -> String {
        fs::read_to_string(&self.path).unwrap()
    }

    pub fn check(&self, cluster: &Cluster) -> Result<(), String> {
        let folder =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        let state = folder.path().canonicalize().unwrap();
        let work = state.join("work");
        fs::create_dir(&work).unwrap();
        // Some cases act as another user.
        fs::set_permissions(&work, Permissions::from_mode(0o777)).unwrap();
        File::create(state.join("labels")).unwrap();

        let limit = if self.name.contains("slow") { 240 } else { 90 };
        for (script, seconds) in [("source \"$2\"", limit), ("clean_up", 60)] {
            let append =
                |name| File::options().create(true).append(true).open(state.join(name)).unwrap();
            let mut shell = cluster.shell(&format!(
                "timeout -s KILL {seconds} bash -c 'source \"$1\"; {script}' case \"$1\" \"$2\"; (($? != 137)) || echo GAVE UP"
            ));
            shell
                .arg("run")
                .arg(&self.library)
                .arg(&self.path)
                .current_dir(&work)
                .env("PWD", &work)
                .env("CASE_STATE", &state);
            shell.stdout(append("stdout")).stderr(append("stderr")).status().unwrap();
        }

        let read =
            |name| mask(&String::from_utf8_lossy(&fs::read(state.join(name)).unwrap()), &state);
        let actual = read("stdout");
        let recorded = fs::read_to_string(self.path.with_extension("out")).unwrap();
        if actual == recorded {
            return Ok(());
        }
        Err(format!(
            "Slurm printed:\n{recorded}\nMuster printed:\n{actual}\nand on standard error:\n{}",
            read("stderr")
        ))
    }
}

/// Hides what differs between runs. Job ids and timestamps keep their width.
fn mask(text: &str, state: &Path) -> String {
    let labels = fs::read_to_string(state.join("labels")).unwrap();
    let labels: BTreeMap<_, _> = labels.lines().filter_map(|line| line.split_once(' ')).collect();
    let text = text.replace(state.join("work").to_str().unwrap(), "<dir>");
    // A job id is the last six digits of a number, after a zero or after nothing.
    let text = Regex::new(r"\d{6,}").unwrap().replace_all(&text, |number: &Captures| {
        let (padding, id) = number[0].split_at(number[0].len() - 6);
        if id.starts_with('7') && (padding.is_empty() || padding.ends_with('0')) {
            format!("{padding}<job{}>", labels.get(id).unwrap_or(&"?"))
        } else {
            number[0].to_owned()
        }
    });
    let text = Regex::new(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
        .unwrap()
        .replace_all(&text, "YYYY-MM-DDThh:mm:ss");
    let text = Regex::new(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}")
        .unwrap()
        .replace_all(&text, "<date>");
    text.lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}
