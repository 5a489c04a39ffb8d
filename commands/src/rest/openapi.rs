//! The OpenAPI document. It types the routes, their parameters and a job's description. The records in
//! answers are those of Slurm's own document for the same version.

use serde_json::{Map, Value as Json, json};

use super::fields::{FieldForm, JOB};
use super::routes::{ROUTES, Route};
use crate::json::SCHEMA;
use crate::options::RELEASE;

pub fn document() -> Json {
    let mut paths = json!({});
    for route in ROUTES {
        paths[route.url()][route.method.to_lowercase()] = operation(route);
    }
    let header = |name| json!({"type": "apiKey", "in": "header", "name": name});
    let job = Map::from_iter(JOB.iter().map(|field| (field.key.into(), schema(field.form))));
    json!({
        "openapi": "3.0.3",
        "info": {"title": "Slurm REST API, as Muster serves it", "version": format!("Slurm-{RELEASE}")},
        "servers": [{"url": "/"}],
        "security": [{"token": []}, {"user": [], "token": []}, {"bearerAuth": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {
                "user": header("X-SLURM-USER-NAME"),
                "token": header("X-SLURM-USER-TOKEN"),
                "bearerAuth": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"},
            },
            "schemas": {"job_desc_msg": {"type": "object", "properties": job}},
        },
    })
}

fn schema(form: FieldForm) -> Json {
    let of = |kind| json!({"type": kind});
    match form {
        FieldForm::Number | FieldForm::Moment => {
            let optional =
                json!({"set": of("boolean"), "infinite": of("boolean"), "number": of("integer")});
            json!({"oneOf": [of("integer"), {"type": "object", "properties": optional}]})
        }
        FieldForm::Switch(..) => of("boolean"),
        FieldForm::Hosts | FieldForm::Words(_) | FieldForm::Translated(_) => {
            json!({"type": "array", "items": of("string")})
        }
        FieldForm::Text | FieldForm::Gres | FieldForm::Tres => of("string"),
    }
}

fn operation(route: &Route) -> Json {
    let parameter = |name: &str, place| json!({"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}});
    let named =
        route.path.split_once('{').map(|(_, name)| parameter(name.trim_end_matches('}'), "path"));
    let queried = route
        .parameters
        .split(',')
        .filter(|it| !it.is_empty())
        .map(|name| parameter(name, "query"));
    let content = |properties| json!({"application/json": {"schema": {"type": "object", "properties": properties}}});
    let notes = json!({"type": "array", "items": {"type": "object"}});
    let mut answer = json!({"meta": {"type": "object"}, "errors": notes, "warnings": notes});
    if !route.key.is_empty() {
        answer[route.key] = json!({});
    }
    let service = route.path.split('/').next().unwrap_or_default();
    let mut operation = json!({
        "tags": [service],
        "operationId": format!("{service}_{}_{}", SCHEMA.replace('.', ""), route.operation),
        "parameters": Vec::from_iter(named.into_iter().chain(queried)),
        "responses": {"default": {"description": route.operation.replace('_', " "), "content": content(answer)}},
    });
    let job = json!({"$ref": "#/components/schemas/job_desc_msg"});
    operation["requestBody"] = match route.operation {
        "post_job" => json!({"content": {"application/json": {"schema": job}}}),
        "post_job_submit" | "post_job_allocate" => {
            json!({"content": content(json!({"script": {"type": "string"}, "job": job, "jobs": {"type": "array", "items": job}}))})
        }
        name if name.starts_with("post") || name == "delete_jobs" => {
            json!({"content": content(json!({}))})
        }
        _ => return operation,
    };
    operation
}
