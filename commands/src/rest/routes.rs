//! The one table of routes, from which requests are dispatched and `/openapi/v3` is written.

use super::{RestCall, RestError, accounting, cluster, jobs, openapi, submit};
use crate::json::SCHEMA;

type Handler = fn(&mut RestCall) -> Result<(), RestError>;

pub struct Route {
    pub method: &'static str,
    /// Without the version. A last segment in braces stands for a name.
    pub path: &'static str,
    /// The end of Slurm's `operationId`.
    pub operation: &'static str,
    /// The key that holds the answer, if one does.
    pub key: &'static str,
    /// The query's parameters, with commas between.
    pub parameters: &'static str,
    handler: Handler,
}

const fn route(
    method: &'static str,
    path: &'static str,
    operation: &'static str,
    key: &'static str,
    parameters: &'static str,
    handler: Handler,
) -> Route {
    Route { method, path, operation, key, parameters, handler }
}

/// An answer has everything, whatever these say.
const SINCE: &str = "update_time,flags";
const OF_JOBS: &str = "account,association,cluster,constraints,groups,job_name,partition,qos,reason,state,step,\
    start_time,end_time,node,users,wckey,show_duplicates,skip_steps";
const OF_ASSOCIATIONS: &str = "account,cluster,default_qos,id,parent_account,partition,qos,user,Filter to only defaults,Include sub acct information";
const OF_USERS: &str =
    "admin_level,default_account,default_wckey,with_assocs,with_coords,with_wckeys,with_deleted";
const OF_ACCOUNTS: &str =
    "description,with_assocs,with_coords,with_deleted,WithAssociations,WithCoordinators,DELETED";

#[rustfmt::skip]
pub static ROUTES: &[Route] = &[
    route("GET", "slurm/ping/", "get_ping", "pings", "", cluster::ping),
    route("GET", "slurm/diag/", "get_diag", "statistics", "", cluster::diag),
    route("GET", "slurm/licenses/", "get_licenses", "licenses", "", cluster::licenses),
    route("GET", "slurm/shares", "get_shares", "shares", "accounts,users", cluster::shares),
    route("POST", "slurm/job/submit", "post_job_submit", "job_id", "", submit::batch),
    route("POST", "slurm/job/allocate", "post_job_allocate", "job_id", "", submit::allocate),
    route("GET", "slurm/jobs/", "get_jobs", "jobs", SINCE, jobs::read),
    route("DELETE", "slurm/jobs/", "delete_jobs", "status", "", jobs::cancel_many),
    route("GET", "slurm/jobs/state/", "get_jobs_state", "jobs", "job_id", jobs::states),
    route("GET", "slurm/job/{job_id}", "get_job", "jobs", SINCE, jobs::read),
    route("POST", "slurm/job/{job_id}", "post_job", "results", "", jobs::update),
    route("DELETE", "slurm/job/{job_id}", "delete_job", "status", "signal,flags", jobs::cancel),
    route("GET", "slurm/nodes/", "get_nodes", "nodes", SINCE, cluster::nodes),
    route("POST", "slurm/nodes/", "post_nodes", "", "", cluster::update_nodes),
    route("GET", "slurm/node/{node_name}", "get_node", "nodes", SINCE, cluster::nodes),
    route("POST", "slurm/node/{node_name}", "post_node", "", "", cluster::update_nodes),
    route("GET", "slurm/partitions/", "get_partitions", "partitions", SINCE, cluster::partitions),
    route("GET", "slurm/partition/{partition_name}", "get_partition", "partitions", SINCE, cluster::partitions),
    route("GET", "slurm/reservations/", "get_reservations", "reservations", SINCE, cluster::reservations),
    route("GET", "slurm/reservation/{reservation_name}", "get_reservation", "reservations", SINCE, cluster::reservations),
    route("GET", "slurmdb/ping/", "get_ping", "pings", "", cluster::ping_accounting),
    route("GET", "slurmdb/jobs/", "get_jobs", "jobs", OF_JOBS, accounting::jobs),
    route("GET", "slurmdb/job/{job_id}", "get_job", "jobs", "", accounting::jobs),
    route("GET", "slurmdb/accounts/", "get_accounts", "accounts", OF_ACCOUNTS, accounting::accounts),
    route("POST", "slurmdb/accounts/", "post_accounts", "", "", accounting::put_records),
    route("GET", "slurmdb/account/{account_name}", "get_account", "accounts", OF_ACCOUNTS, accounting::accounts),
    route("DELETE", "slurmdb/account/{account_name}", "delete_account", "removed_accounts", "", accounting::delete_account),
    route("POST", "slurmdb/accounts_association/", "post_accounts_association", "added_accounts", "", accounting::add_accounts),
    route("GET", "slurmdb/users/", "get_users", "users", OF_USERS, accounting::users),
    route("POST", "slurmdb/users/", "post_users", "", "", accounting::put_records),
    route("GET", "slurmdb/user/{name}", "get_user", "users", OF_USERS, accounting::users),
    route("DELETE", "slurmdb/user/{name}", "delete_user", "", "", accounting::delete_user),
    route("POST", "slurmdb/users_association/", "post_users_association", "added_users", SINCE, accounting::add_users),
    route("GET", "slurmdb/associations/", "get_associations", "associations", OF_ASSOCIATIONS, accounting::associations),
    route("POST", "slurmdb/associations/", "post_associations", "", "", accounting::put_records),
    route("DELETE", "slurmdb/associations/", "delete_associations", "removed_associations", OF_ASSOCIATIONS, accounting::delete_associations),
    route("GET", "slurmdb/association/", "get_association", "associations", OF_ASSOCIATIONS, accounting::associations),
    route("DELETE", "slurmdb/association/", "delete_association", "removed_associations", OF_ASSOCIATIONS, accounting::delete_associations),
    route("GET", "slurmdb/qos/", "get_qos", "qos", "name,description,preempt_mode", accounting::qos),
    route("POST", "slurmdb/qos/", "post_qos", "", "", accounting::put_records),
    route("GET", "slurmdb/qos/{qos}", "get_single_qos", "qos", "with_deleted", accounting::qos),
    route("DELETE", "slurmdb/qos/{qos}", "delete_single_qos", "removed_qos", "", accounting::delete_qos),
    route("GET", "slurmdb/clusters/", "get_clusters", "clusters", SINCE, accounting::clusters),
    route("GET", "slurmdb/cluster/{cluster_name}", "get_cluster", "clusters", "", accounting::clusters),
    route("GET", "slurmdb/tres/", "get_tres", "TRES", "", accounting::tres),
    route("GET", "slurmdb/wckeys/", "get_wckeys", "wckeys", "name,user,cluster", accounting::wckeys),
];

impl Route {
    /// The path with the version in it.
    pub fn url(&self) -> String {
        format!("/{}", self.path.replacen('/', &format!("/{SCHEMA}/"), 1))
    }

    /// The name that the path gives, or an empty one if the route takes none.
    fn name_in<'a>(&self, path: &[&'a str]) -> Option<&'a str> {
        let url = self.url();
        let own = Vec::from_iter(url.split('/').filter(|it| !it.is_empty()));
        match (own.split_last()?, path.split_last()?) {
            ((last, rest), (name, given)) if last.starts_with('{') => {
                (rest == given).then_some(*name)
            }
            _ => (own == path).then_some(""),
        }
    }
}

pub fn dispatch(call: &mut RestCall) -> Result<(), RestError> {
    let request = call.request;
    let path = Vec::from_iter(request.path.iter().map(String::as_str).filter(|it| !it.is_empty()));
    if request.method == "GET"
        && matches!(path[..], ["openapi", "v3"] | ["openapi" | "openapi.json"])
    {
        return Ok((call.write)(&openapi::document().to_string())?);
    }
    let matching =
        Vec::from_iter(ROUTES.iter().filter_map(|route| Some((route, route.name_in(&path)?))));
    let Some(&(route, name)) = matching.iter().find(|(route, _)| route.method == request.method)
    else {
        return Err(match matching[..] {
            [] => RestError::with_status(
                404,
                format!("there is no such route; /openapi/v3 lists them, and all are of {SCHEMA}"),
            ),
            _ => {
                RestError::with_status(405, format!("this route does not take {}", request.method))
            }
        });
    };
    call.name = name;
    for (key, _) in
        request.query.iter().filter(|(key, _)| !route.parameters.split(',').any(|it| it == key))
    {
        // A condition that was ignored would widen a change.
        if route.method != "GET" {
            return Err(RestError::invalid(format!("the parameter {key} is not supported")));
        }
        call.warn(format!("Ignoring the parameter {key}, which is not supported"));
    }
    (route.handler)(call)
}
