//! The Lua state that holds a site's script, and one call of the script.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use mlua::chunk::ChunkMode;
use mlua::{BString, Error, FromLua, Function, IntoLua, Lua, MultiValue, Result, Table};
use muster_proto::v1::lua_answer::Failure;
use muster_proto::v1::lua_call::Request;
use muster_proto::v1::{LuaAnswer, LuaCall, LuaSetup};
use muster_slurm::config::LUA_FILE_NAME;
use muster_slurm::error_numbers;
use muster_slurm::limits::{ENVIRONMENT_BYTES, PATH_BYTES, REMARK_BYTES, SCRIPT_BYTES};
use muster_slurm::syntax::duration;

use crate::fields::{self, FLAG_BITS, Form, MAIL_BITS};
use crate::job_desc::{JobDesc, Values, canonical};
use crate::value::{
    INFINITE, MEM_PER_CPU, NICE_OFFSET, NO_VAL, NO_VAL16, NO_VAL64, Rejection, Value,
};
use crate::{records, submission, update};

pub const SUBMIT: &str = "slurm_job_submit";
pub const MODIFY: &str = "slurm_job_modify";
const MEMORY_BYTES: usize = 128 << 20;
/// The most lines that one call adds to the controller's log.
const LOG_LINES: u32 = 1000;

const CONSTANTS: [(&str, i64); 21] = [
    ("ALLOC_SID_ADMIN_HOLD", 1),
    ("ALLOC_SID_USER_HOLD", 2),
    ("ERROR", -1),
    ("FAILURE", -1),
    ("GRES_ALLOW_TASK_SHARING", 1 << 40),
    ("GRES_MULT_TASKS_PER_SHARING", 1 << 39),
    ("GRES_ONE_TASK_PER_SHARING", 1 << 38),
    ("INFINITE", INFINITE),
    ("JOB_SHARED_MCS", 3),
    ("JOB_SHARED_NONE", 0),
    ("JOB_SHARED_OK", 1),
    ("JOB_SHARED_USER", 2),
    ("NICE_OFFSET", NICE_OFFSET),
    ("NO_VAL", NO_VAL),
    ("NO_VAL16", NO_VAL16),
    ("NO_VAL8", 0xfe),
    ("SHARED_FORCE", 1 << 15),
    ("SLURM_ERROR", -1),
    ("SLURM_SUCCESS", 0),
    ("STEPMGR_ENABLED", 1 << 41),
    ("SUCCESS", 0),
];

/// What the functions of the table `slurm` share with the call in progress.
#[derive(Default)]
struct CallState {
    message: String,
    log_lines: u32,
    qos_priorities: BTreeMap<String, u32>,
}

pub struct Script {
    lua: Lua,
    gres_prefix: String,
    partitions: BTreeMap<String, Table>,
    state: Rc<RefCell<CallState>>,
}

/// Compiles a file as Lua reads one from disk: without a byte order mark or a first line of `#`.
pub fn compile(lua: &Lua, name: &str, text: &[u8]) -> Result<Function> {
    let mut text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    if text.starts_with(b"#") {
        text = &text[text.iter().position(|byte| *byte == b'\n').unwrap_or(text.len())..];
    }
    lua.load(text).set_name(format!("@{name}")).set_mode(ChunkMode::Text).into_function()
}

pub fn module_file(name: &str) -> String {
    format!("{}.lua", name.replace('.', "/"))
}

impl Script {
    /// Runs the script's top level.
    pub fn load(setup: &LuaSetup) -> Result<Self> {
        // SAFETY: this state has the library `debug` and may load C modules, so a script can corrupt
        // the process. The process holds nothing but the script, and has no rights.
        let lua = unsafe { Lua::unsafe_new() };
        lua.set_memory_limit(MEMORY_BYTES)?;
        let state = Rc::default();
        lua.globals().set("slurm", slurm_table(&lua, &setup.cluster, &state)?)?;

        let filter = setup.filter.clone().unwrap_or_default();
        // A script may take its own folder from its name, to find other files there.
        let script_name = format!("{}{LUA_FILE_NAME}", setup.folder);
        let (modules, folder) = (filter.modules, setup.folder.clone());
        let load_module = lua.create_function(move |lua, name: String| {
            let file = format!("{folder}{}", module_file(&name));
            modules.get(&name).map(|text| compile(lua, &file, text)).transpose()
        })?;
        compile(&lua, "prelude.lua", include_bytes!("prelude.lua"))?.call::<()>(load_module)?;
        let returned = compile(&lua, &script_name, &filter.script)?.call(())?;
        let status = status(&lua, returned)?;
        if status != 0 {
            return Err(Error::runtime(format!("it returned {status} when it was loaded")));
        }

        let mut partitions = BTreeMap::new();
        for partition in &setup.partitions {
            let values = records::partition(partition.clone());
            partitions.insert(values["name"].string(), table(&lua, &values)?);
        }
        Ok(Self { lua, gres_prefix: setup.gres_prefix.clone(), partitions, state })
    }

    /// Whether the script keeps so much memory between calls that it should be loaded afresh.
    pub fn is_bloated(&self) -> bool {
        let is_large = || self.lua.used_memory() > MEMORY_BYTES / 2;
        is_large() && (self.lua.gc_collect().is_err() || is_large())
    }

    pub fn call(&self, mut call: LuaCall) -> LuaAnswer {
        let qos_priorities = std::mem::take(&mut call.qos_priorities);
        self.state.replace(CallState { qos_priorities, ..CallState::default() });
        self.answer(&call).unwrap_or_else(|error| LuaAnswer {
            message: self.state.take().message,
            ..failed(&error)
        })
    }

    fn answer(&self, call: &LuaCall) -> Result<LuaAnswer> {
        let spec = call.spec.clone().unwrap_or_default();
        let request = call.request.as_ref().ok_or_else(|| Error::runtime("no request"))?;
        let asked = match request {
            Request::Submission(it) => submission::values(&spec, it, &self.gres_prefix),
            Request::Update(it) => update::values(&spec, it, &self.gres_prefix),
        };
        let desc = RefCell::new(JobDesc::new(asked, call, &self.gres_prefix));
        let set_variables = RefCell::default();
        let status = self.run(call, request, &desc, &set_variables)?;

        let message = self.state.take().message;
        let environment = set_variables.take();
        let mut answer = LuaAnswer { status, message, environment, ..LuaAnswer::default() };
        let desc = &mut desc.into_inner();
        let amended = match request {
            _ if status != 0 => Ok(()),
            Request::Submission(_) => submission::amend(desc, spec, &mut answer),
            Request::Update(it) => update::amend(desc, &spec, it, &mut answer),
        };
        match amended {
            Ok(()) => {}
            Err(Rejection::Invalid(number)) => answer.status = number,
            Err(Rejection::Unsupported(what)) => answer.failure = Some(Failure::Unsupported(what)),
        }
        Ok(answer)
    }

    /// Calls the script's function, and returns its status.
    fn run(
        &self,
        call: &LuaCall,
        request: &Request,
        desc: &RefCell<JobDesc>,
        set_variables: &RefCell<Vec<Bytes>>,
    ) -> Result<i32> {
        let lua = &self.lua;
        let (words, variables): (&[Bytes], &[Bytes]) = match request {
            Request::Submission(it) => (&it.words, &it.environment),
            Request::Update(_) => (&[], &[]),
        };
        let usable = call.partitions.iter().filter_map(|name| self.partitions.get_key_value(name));
        let part_list = lua.create_table_from(usable.map(|(name, it)| (name.as_str(), it)))?;
        lua.scope(|scope| {
            let get_variable = |_: &Lua, (_, name): (Table, BString)| {
                Ok(variable(set_variables.borrow().iter().rev().chain(variables), &name))
            };
            let set_variable = |_: &Lua, (_, name, value): (Table, BString, BString)| {
                add_variable(&mut set_variables.borrow_mut(), !variables.is_empty(), &name, &value)
            };
            let environment = proxy(
                lua,
                scope.create_function(get_variable)?,
                scope.create_function(set_variable)?,
            )?;
            let get = move |lua: &Lua, (_, name): (Table, String)| match &*name {
                "environment" => environment.clone().into_lua(lua),
                "argv" if !words.is_empty() => {
                    let words = words.iter().map(|word| BString::from(&word[..]));
                    lua.create_table_from((0..).zip(words))?.into_lua(lua)
                }
                name => desc.borrow().get(name).into_lua(lua),
            };
            let set = |lua: &Lua, (_, name, value): (Table, String, mlua::Value)| {
                self.write(lua, &mut desc.borrow_mut(), &name, value)
            };
            let job_desc = proxy(lua, scope.create_function(get)?, scope.create_function(set)?)?;
            let returned = match request {
                Request::Submission(_) => {
                    self.function(SUBMIT)?.call((job_desc, &part_list, call.caller_uid))?
                }
                Request::Update(update) => {
                    let spec = call.spec.clone().unwrap_or_default();
                    let owner = call.owner.clone().unwrap_or_default();
                    let mut values = records::job(&spec, &owner, update, &self.gres_prefix);
                    values.insert("gres", values["tres_per_node"].clone());
                    let job_rec = table(lua, &values)?;
                    self.function(MODIFY)?.call((job_desc, job_rec, &part_list, call.caller_uid))?
                }
            };
            status(lua, returned)
        })
    }

    fn function(&self, name: &str) -> Result<Function> {
        let function: Option<Function> = self.lua.globals().get(name)?;
        function.ok_or_else(|| Error::runtime(format!("{name} is not defined")))
    }

    /// `job_desc.NAME = VALUE`. A number and a text that spells one stand for each other.
    fn write(&self, lua: &Lua, desc: &mut JobDesc, name: &str, value: mlua::Value) -> Result<()> {
        let kind = value.type_name();
        let wrong = |wanted| Error::runtime(format!("job_desc.{name} takes {wanted}, not {kind}"));
        let number = |value| f64::from_lua(value, lua).map_err(|_| wrong("a number"));
        match fields::find(canonical(name)) {
            // Slurm raises an error for nil, but then admits the job, so working scripts have this.
            Some(row) if value.is_nil() => desc.set(row, row.form.unset()),
            Some(row) if row.form == Form::Text => {
                let text = lua.coerce_string(value)?.ok_or_else(|| wrong("a string"))?;
                if text.as_bytes().len() > SCRIPT_BYTES {
                    return Err(wrong("a shorter string"));
                }
                desc.set(row, Value::text(&*text.as_bytes()));
            }
            Some(row) => desc.set(row, row.form.fit(number(value)?)),
            None if JobDesc::is_memory(name) => {
                desc.set_memory(name, if value.is_nil() { NO_VAL64 } else { number(value)? })
            }
            None => {
                log(&self.state, &format!("error: job_desc.{name} is no field that can be set"))
            }
        }
        Ok(())
    }
}

pub fn failed(error: &Error) -> LuaAnswer {
    let text = format!("{:.PATH_BYTES$}", error.to_string());
    LuaAnswer { failure: Some(Failure::LuaError(text)), ..LuaAnswer::default() }
}

/// Anything but a number admits the request.
fn status(lua: &Lua, returned: MultiValue) -> Result<i32> {
    let first = returned.into_iter().next().unwrap_or_default();
    Ok(lua.coerce_number(first)?.map_or(0, |number| number as i32))
}

fn table(lua: &Lua, values: &Values) -> Result<Table> {
    lua.create_table_from(values.iter().map(|(name, value)| (*name, value)))
}

/// An empty table whose reads and writes go to these functions.
fn proxy(lua: &Lua, get: Function, set: Function) -> Result<Table> {
    let proxy = lua.create_table()?;
    proxy.set_metatable(Some(lua.create_table_from([("__index", get), ("__newindex", set)])?))?;
    Ok(proxy)
}

fn variable<'a>(mut variables: impl Iterator<Item = &'a Bytes>, name: &[u8]) -> Option<BString> {
    variables.find_map(|it| it.strip_prefix(name)?.strip_prefix(b"=")).map(BString::from)
}

/// As in Slurm, only a batch job has an environment.
fn add_variable(
    set: &mut Vec<Bytes>,
    has_environment: bool,
    name: &[u8],
    value: &[u8],
) -> Result<()> {
    let entry = [name, b"=", value].concat();
    if name.is_empty() || name.contains(&b'=') || entry.contains(&0) {
        return Err(Error::runtime(
            "job_desc.environment is given a name or a value that is not valid",
        ));
    }
    if set.iter().map(Bytes::len).sum::<usize>() + entry.len() > ENVIRONMENT_BYTES {
        return Err(Error::runtime("job_desc.environment is given too much"));
    }
    set.extend(has_environment.then(|| entry.into()));
    Ok(())
}

/// Writes a line to the controller's log. The line may quote what a user wrote.
fn log(state: &RefCell<CallState>, line: &str) {
    let lines = &mut state.borrow_mut().log_lines;
    *lines = lines.saturating_add(1);
    if *lines <= LOG_LINES {
        let line = format!("{line:.PATH_BYTES$}").replace(char::is_control, " ");
        let line = format!("{LUA_FILE_NAME}: {line}\n");
        eprint!("{line}");
    }
}

fn slurm_table(lua: &Lua, cluster: &str, state: &Rc<RefCell<CallState>>) -> Result<Table> {
    let errors = error_numbers::all().map(|(number, name, _)| (name, i64::from(number)));
    let mail = MAIL_BITS.map(|(name, bit, _)| (name, bit));
    let slurm = lua.create_table_from(errors.chain(CONSTANTS).chain(FLAG_BITS).chain(mail))?;
    slurm.set("CLUSTER_NAME", cluster)?;
    slurm.set("INFINITE64", NO_VAL64)?;
    slurm.set("MEM_PER_CPU", MEM_PER_CPU)?;
    slurm.set("NO_VAL64", NO_VAL64)?;

    let shared = state.clone();
    // As at slurmctld's usual level, only the level 0, of `log_info` and `log_error`, is kept.
    let log = move |_: &Lua, (level, line): (i64, BString)| {
        if level <= 0 {
            log(&shared, &line.to_string());
        }
        Ok(())
    };
    slurm.set("log", lua.create_function(log)?)?;
    let shared = state.clone();
    let user_msg = move |_: &Lua, line: BString| {
        let message = &mut shared.borrow_mut().message;
        if message.len() < REMARK_BYTES {
            *message += &format!("{:.REMARK_BYTES$}\n", line.to_string());
        }
        Ok(())
    };
    slurm.set("user_msg", lua.create_function(user_msg)?)?;
    let shared = state.clone();
    let priority = move |_: &Lua, qos: String| {
        Ok(shared.borrow().qos_priorities.get(&qos.to_ascii_lowercase()).copied())
    };
    slurm.set("get_qos_priority", lua.create_function(priority)?)?;
    // Slurm returns `NO_VAL` and `INFINITE` as signed numbers here, which are -2 and -1.
    let minutes = |_: &Lua, text: String| {
        Ok(duration::parse_limit(&text).map_or(NO_VAL as i32, |minutes| minutes.0 as i32))
    };
    slurm.set("time_str2mins", lua.create_function(minutes)?)?;
    Ok(slurm)
}
