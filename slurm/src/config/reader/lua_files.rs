//! Reads `job_submit.lua`, and the modules beside it that it requires, into the configuration.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use muster_proto::v1::LuaFilter;

use super::ConfigReader;
use crate::config::error::{ConfigError, FileLine};
use crate::config::keys::lua::{self, FILE_NAME, KEY, required_modules};
use crate::config::table::unbuilt::UnbuiltSetting;

impl ConfigReader<'_> {
    pub(super) fn lua_files(&mut self) {
        if self.config.lua_filter.take().is_none() {
            return;
        }
        match self.lua_filter() {
            Ok(None) => {
                let place = self.notes.withdraw(KEY).unwrap_or(FileLine::whole(self.main));
                let rule = &lua::NO_SCRIPT;
                self.notes.add(UnbuiltSetting { key: KEY, option: "lua".into(), rule }, &place);
            }
            Ok(filter) => self.config.lua_filter = filter,
            Err(error) => self.errors.push(error),
        }
    }

    fn lua_filter(&mut self) -> Result<Option<LuaFilter>, ConfigError> {
        let Some(script) = self.lua_file(FILE_NAME)? else { return Ok(None) };
        let place = FileLine::whole(&self.main.with_file_name(FILE_NAME));
        if script.is_empty() {
            return Err(place.error("it is empty"));
        }
        let mut wanted = required_modules(&script);
        let mut seen = BTreeSet::new();
        let mut filter = LuaFilter { script, ..LuaFilter::default() };
        while let Some(name) = wanted.pop_first() {
            lua::check(&filter).map_err(|cause| place.error(cause))?;
            if !seen.insert(name.clone()) {
                continue;
            }
            let stem = name.replace('.', "/");
            let text = match self.lua_file(&format!("{stem}.lua"))? {
                None => self.lua_file(&format!("{stem}/init.lua"))?,
                found => found,
            };
            if let Some(text) = text {
                wanted.extend(required_modules(&text));
                filter.modules.insert(name, text);
            } else {
                let effect = format!(
                    "runs a script that requires {name}, which is not beside it: every controller \
                     needs its own copy"
                );
                self.notes.warn(&place, KEY, effect);
            }
        }
        Ok(Some(filter))
    }

    /// `None` if no file of this name is beside `slurm.conf`.
    fn lua_file(&mut self, name: &str) -> Result<Option<Bytes>, ConfigError> {
        let path = self.main.with_file_name(name);
        let place = FileLine::whole(&path);
        match (self.files.read)(&path) {
            Ok(text) if text.contains(&0) => {
                Err(place.error("it is in UTF-16, or is not text; save it as UTF-8"))
            }
            Ok(text) => Ok(Some(text.into())),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Ok(None),
                _ => Err(place.error(format_args!("cannot read it: {error}"))),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::config::{ConfigFiles, NoteKind, ParsedConfig, differences, inspect};

    fn read(plugins: &str, files: &[(&str, &str)]) -> ParsedConfig {
        let conf = format!("NodeName=n1 RealMemory=9\nJobSubmitPlugins={plugins}\n");
        let main = [("slurm.conf", &*conf)];
        let mut read = |path: &Path| -> io::Result<Vec<u8>> {
            let found = main.iter().chain(files).find(|(name, _)| path == Path::new(name));
            found.map(|(_, text)| text.as_bytes().to_vec()).ok_or(io::ErrorKind::NotFound.into())
        };
        inspect(Path::new("slurm.conf"), ConfigFiles { read: &mut read, glob: &|_| Vec::new() })
    }

    #[test]
    fn modules_beside_the_script_are_committed_and_others_are_named() {
        let script = "require 'a'\nlocal ok = pcall(require, \"posix\")\n-- require('unused')";
        let mut files =
            [(FILE_NAME, script), ("a.lua", "require('b.c')"), ("b/c/init.lua", "require 'a'")];
        let parsed = read("job_submit/lua", &files);
        let modules = &parsed.config.lua_filter.as_ref().unwrap().modules;
        assert_eq!(Vec::from_iter(modules.keys()), ["a", "b.c"]);
        let [note] = &parsed.notes[..] else { panic!("{:?}", parsed.notes) };
        assert!(note.kind == NoteKind::Warning && note.effect.contains("requires posix"));

        files[2].1 = "return 1";
        let changes = differences(&parsed.config, &read("lua", &files).config);
        assert_eq!(changes, ["job_submit.lua module b.c: changed"]);
    }

    #[test]
    fn another_plugin_or_a_missing_script_refuses_the_file() {
        let refused = |parsed: ParsedConfig| {
            Vec::from_iter(parsed.refused().map(|note| note.subject.clone()))
        };
        let script = [(FILE_NAME, "return 0")];
        assert_eq!(refused(read("lua,pbs", &script)), ["JobSubmitPlugins=pbs"]);
        assert_eq!(refused(read("lua", &[])), ["JobSubmitPlugins=lua"]);
        assert_eq!(read("", &script).config.lua_filter, None);
        let large = "-".repeat(lua::TEXT_BYTES + 1);
        assert!(read("lua", &[(FILE_NAME, &large)]).errors[0].cause.contains("larger than 1 MiB"));
    }
}
