//! `muster lua-filter`: answers a controller's calls on standard input and output, until the
//! controller closes the input.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;

use bytes::Bytes;
use muster_proto::v1::{LuaCall, LuaSetup};
use nix::sys::prctl;
use nix::unistd::{alarm, dup2_stdin, dup2_stdout};
use prost::Message;

use crate::script::{self, Script};

/// The controller kills a call that is out of time. If the controller has died meanwhile, an alarm
/// ends the process this much later.
const GRACE_S: u32 = 2;

pub fn serve() -> io::Result<()> {
    // The script and its commands use the standard streams, so the calls move to other descriptors.
    let mut calls = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    let mut answers = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    dup2_stdout(io::stderr())?;
    prctl::set_name(c"muster-lua")?;
    // The controller's protection from the OOM killer is not for the script.
    let _ = fs::write("/proc/self/oom_score_adj", "500");

    let Some(setup) = receive::<LuaSetup>(&mut calls)? else { return Ok(()) };
    let mut loaded = None;
    while let Some(call) = receive::<LuaCall>(&mut calls)? {
        alarm::set(setup.timeout_s + GRACE_S);
        let answer = match loaded.take().map_or_else(|| Script::load(&setup), Ok) {
            Ok(script) => loaded.insert(script).call(call),
            Err(error) => script::failed(&error),
        };
        loaded.take_if(|script| script.is_bloated());
        alarm::cancel();
        let length = (answer.encoded_len() as u32).to_le_bytes();
        answers.write_all(&[&length[..], &answer.encode_to_vec()].concat())?;
    }
    Ok(())
}

fn receive<M: Message + Default>(input: &mut impl Read) -> io::Result<Option<M>> {
    let mut length = [0; 4];
    match input.read_exact(&mut length) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        read => read?,
    }
    let mut body = vec![0; u32::from_le_bytes(length) as usize];
    input.read_exact(&mut body)?;
    Ok(Some(M::decode(Bytes::from(body))?))
}
