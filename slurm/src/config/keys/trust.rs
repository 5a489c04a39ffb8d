//! The cluster-wide key that says which nodes speak for any user.

use std::collections::BTreeSet;

use muster_proto::v1::{Config, LoginNodes};

use crate::config::table::key::{ConfigKey, key};
use crate::config::table::value::{ValueError, joined};
use crate::syntax::{ExpectedSyntax, hostlist};

pub const KEYS: &[ConfigKey<Config>] =
    &[key("MusterLoginNodes", login_nodes).shown(show_login_nodes).defaults_to("")];

/// Whether `MusterLoginNodes` names a node, or is `ALL`.
pub fn is_login_node(config: &Config, node: &str) -> bool {
    config.login_nodes.as_ref().is_some_and(|login| {
        login.all || login.names.binary_search_by(|name| name.as_str().cmp(node)).is_ok()
    })
}

fn login_nodes(config: &mut Config, text: &str) -> Result<(), ValueError> {
    let all = text.eq_ignore_ascii_case("ALL");
    let names = if all || text.is_empty() { Ok(Vec::new()) } else { hostlist::expand(text) };
    let names = names.or(Err(ExpectedSyntax("a host list, or ALL")))?;
    let names = BTreeSet::from_iter(names).into_iter().collect();
    config.login_nodes = Some(LoginNodes { names, all });
    Ok(())
}

fn show_login_nodes(config: &Config) -> Option<String> {
    let Some(login) = config.login_nodes.as_ref().filter(|login| !login.all) else {
        return Some("ALL".into());
    };
    let mut names = login.names.clone();
    hostlist::sort(&mut names);
    joined([hostlist::fold(names)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::parse_alone;

    #[test]
    fn the_list_is_kept_in_one_form_and_is_empty_by_default() {
        let read = |line: &str| {
            let text = format!("NodeName=n[1-12]\nPartitionName=p Nodes=ALL\n{line}");
            let config = parse_alone("slurm.conf", &text).unwrap().config;
            let named = ["n1", "n2", "n10"].map(|node| is_login_node(&config, node));
            (show_login_nodes(&config).unwrap(), named)
        };
        assert_eq!(read(""), ("(null)".into(), [false; 3]));
        assert_eq!(read("MusterLoginNodes=all"), ("ALL".into(), [true; 3]));
        assert_eq!(read("MusterLoginNodes=n10,n2,n10"), ("n[2,10]".into(), [false, true, true]));
    }
}
