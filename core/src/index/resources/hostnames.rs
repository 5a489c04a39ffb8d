//! Maps between hosts and nodes, and finds a node's address, by `NodeHostname` and `NodeAddr`.

use muster_slurm::config::node_addr;

use super::IndexedFacts;

impl IndexedFacts {
    /// The node that a host is. A host that is not a node keeps its own name.
    pub fn node_of_host<'a>(&'a self, host: &'a str) -> &'a str {
        self.layout().find_host(host).map_or(host, |index| &self.layout().node(index).name)
    }

    /// The name in the certificate that a node last registered with.
    pub fn host_of_node<'a>(&'a self, node: &'a str) -> &'a str {
        self.node(node).map(|known| &*known.host).filter(|host| !host.is_empty()).unwrap_or(node)
    }

    /// `HOST:PORT`, where other agents reach a node that has registered.
    pub fn address_of(&self, node: &str) -> Option<String> {
        let registered = &self.node(node)?.address;
        let (host, port) = registered.rsplit_once(':')?;
        // An agent that listens on every address registers its own name, which `NodeAddr` may
        // replace. Any other agent is reachable only where it registered.
        let configured = self.layout().find_node(node).filter(|_| host == self.host_of_node(node));
        Some(match configured.map(|index| node_addr(self.layout().node(index))) {
            Some(ipv6) if ipv6.contains(':') => format!("[{ipv6}]:{port}"),
            Some(host) => format!("{host}:{port}"),
            None => registered.clone(),
        })
    }
}
