//! Resolves host names. Only the first connection to a host waits for a name server. Later
//! connections use the last answer while a new answer is fetched, so a slow or dead name server
//! delays no failover.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::watch;

/// The least time from one answer for a host to the next look-up.
const LOOK_UP_INTERVAL: Duration = Duration::from_secs(1);

static SYSTEM: LazyLock<HostResolver> =
    LazyLock::new(|| HostResolver::new(ask_system, LOOK_UP_INTERVAL));

/// Resolves `HOST:PORT`.
pub(super) async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = address.parse() {
        return Ok(vec![literal]);
    }
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    let (host, port) = parts.ok_or_else(|| io::Error::other("expected HOST:PORT"))?;
    let found = SYSTEM.find(host).await?;
    Ok(found.into_iter().map(|ip| SocketAddr::new(ip, port)).collect())
}

fn ask_system(host: &str) -> io::Result<Vec<IpAddr>> {
    Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

type LookUp = fn(&str) -> io::Result<Vec<IpAddr>>;

struct HostResolver {
    ask: LookUp,
    interval: Duration,
    hosts: Mutex<HashMap<String, watch::Sender<CachedAddresses>>>,
}

#[derive(Default)]
struct CachedAddresses {
    /// The result of the last look-up that succeeded.
    addresses: Vec<IpAddr>,
    /// The error of the last look-up that failed.
    failure: String,
    is_asking: bool,
    answered: Option<Instant>,
}

impl HostResolver {
    fn new(ask: LookUp, interval: Duration) -> Self {
        Self { ask, interval, hosts: Mutex::default() }
    }

    async fn find(&self, host: &str) -> io::Result<Vec<IpAddr>> {
        let mut known = self.refresh(host);
        let known = known.wait_for(|known| !known.addresses.is_empty() || !known.is_asking).await;
        let known = known.map_err(io::Error::other)?;
        match known.addresses.is_empty() {
            true => Err(io::Error::other(format!("{host}: {}", known.failure))),
            false => Ok(known.addresses.clone()),
        }
    }

    /// Starts a look-up if one is due. A look-up cannot be cancelled, so it runs on a detached
    /// thread that delays neither a caller nor the process's exit.
    fn refresh(&self, host: &str) -> watch::Receiver<CachedAddresses> {
        let mut hosts = self.hosts.lock().unwrap_or_else(PoisonError::into_inner);
        let known = hosts.entry(host.to_owned()).or_default();
        let begins = known.send_if_modified(|known| {
            let is_due = known.answered.is_none_or(|when| when.elapsed() >= self.interval);
            is_due && !std::mem::replace(&mut known.is_asking, true)
        });
        if begins {
            let ask = self.ask;
            let host = host.to_owned();
            let sender = known.clone();
            let look_up = move || {
                let answer = ask(&host);
                sender.send_modify(|known| known.learn(answer));
            };
            if let Err(error) = std::thread::Builder::new().name("look-up".into()).spawn(look_up) {
                known.send_modify(|known| known.learn(Err(error)));
            }
        }
        known.subscribe()
    }
}

impl CachedAddresses {
    fn learn(&mut self, answer: io::Result<Vec<IpAddr>>) {
        match answer {
            Ok(addresses) => self.addresses = addresses,
            Err(error) => self.failure = error.to_string(),
        }
        self.is_asking = false;
        self.answered = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    type Answer = io::Result<Vec<IpAddr>>;

    /// A name server that answers only when the test does.
    static ANSWERS: LazyLock<(mpsc::Sender<Answer>, Mutex<mpsc::Receiver<Answer>>)> =
        LazyLock::new(|| {
            let (sender, receiver) = mpsc::channel();
            (sender, Mutex::new(receiver))
        });

    #[tokio::test]
    async fn only_the_first_connection_waits_for_the_name_server() {
        let resolver =
            HostResolver::new(|_| ANSWERS.1.lock().unwrap().recv().unwrap(), Duration::ZERO);
        let at_once = || resolver.find("ctl1").now_or_never().map(Result::unwrap);
        let answer = async |answer: Answer| {
            let mut known = resolver.hosts.lock().unwrap()["ctl1"].subscribe();
            ANSWERS.0.send(answer).unwrap();
            known.wait_for(|known| !known.is_asking).await.unwrap();
        };
        let [old, new] = [1, 2].map(|last| vec![IpAddr::from([127, 0, 0, last])]);

        // The caller gives up, and the look-up goes on.
        assert_eq!(at_once(), None);
        answer(Ok(old.clone())).await;
        assert_eq!(at_once(), Some(old.clone()));
        answer(Err(io::Error::other("no answer"))).await;
        assert_eq!(at_once(), Some(old));
        answer(Ok(new.clone())).await;
        assert_eq!(at_once(), Some(new));
    }

    #[tokio::test]
    async fn a_host_that_was_never_found_is_named_with_the_cause() {
        let resolver = HostResolver::new(|_| Err(io::Error::other("not known")), LOOK_UP_INTERVAL);
        assert_eq!(resolver.find("ctl9").await.unwrap_err().to_string(), "ctl9: not known");
    }
}
