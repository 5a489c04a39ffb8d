//! What can be said of a script without running it.

use std::path::Path;

use mlua::{Error, Lua};
use muster_proto::v1::LuaFilter;
use muster_slurm::config::{ConfigError, FileLine, LUA_FILE_NAME};

use crate::fields::{self, Effect};
use crate::script::{MODIFY, SUBMIT, compile, module_file};

#[derive(Debug, Default, PartialEq)]
pub struct ScriptFindings {
    /// Each has the name of a file beside `slurm.conf`.
    pub errors: Vec<ConfigError>,
    /// Each completes "The script ...".
    pub warnings: Vec<String>,
}

pub fn check(filter: &LuaFilter) -> ScriptFindings {
    let modules = filter.modules.iter().map(|(name, text)| (module_file(name), text));
    let mut findings = ScriptFindings::default();
    let lua = Lua::new();
    // The code without its comments and blanks.
    let mut code = String::new();
    for (name, text) in [(LUA_FILE_NAME.to_owned(), &filter.script)].into_iter().chain(modules) {
        findings.errors.extend(compile(&lua, "", text).err().map(|it| syntax_error(name, &it)));
        let text = String::from_utf8_lossy(text);
        let lines = text.split(['\r', '\n']).filter_map(|line| line.split("--").next());
        code.extend(lines.flat_map(str::split_whitespace));
    }
    let mut warn = |is_so: bool, text: String| findings.warnings.extend(is_so.then_some(text));
    for name in [SUBMIT, MODIFY] {
        warn(
            !code.contains(name),
            format!("does not define {name}, so each call of it would fail"),
        );
    }
    for name in ["slurm.jobs", "slurm.reservations"] {
        warn(
            code.contains(name),
            format!("reads {name}, which is not supported and refuses the job"),
        );
    }
    for row in fields::rows() {
        let effect = match row.effect {
            Effect::Ignored => "has no effect",
            Effect::Unsupported => "is not supported and refuses the job",
            Effect::Sets(_) | Effect::Joint => continue,
        };
        let is_set = code.split(&format!(".{}=", row.name)).skip(1).any(|it| !it.starts_with('='));
        warn(is_set, format!("sets {}, which {effect}", row.name));
    }
    findings
}

/// For a chunk without a name, Lua writes `:LINE: CAUSE`.
fn syntax_error(file: String, error: &Error) -> ConfigError {
    let text = match error {
        Error::SyntaxError { message, .. } => message.clone(),
        other => other.to_string(),
    };
    let parts = text.strip_prefix(':').and_then(|rest| rest.split_once(": "));
    let (line, cause) = parts.unwrap_or(("0", &text));
    let place = FileLine { file: Path::new(&file).into(), line: line.parse().unwrap_or(0) };
    ConfigError { place, cause: cause.into() }
}
