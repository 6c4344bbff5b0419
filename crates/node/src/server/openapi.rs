//! The OpenAPI document, made from the table of routes and the types that they use.

use axum::http::Method;
use mica_api::Error;
use mica_api::types::Operation;
use schemars::generate::SchemaSettings;
use schemars::transform::{ReplaceBoolSchemas, Transform};
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::operations::KEY_PATTERN;
use super::table::{Handler, Media, PLAIN_TEXT, Route, Table, named};

const ERRORS: [(&str, &str); 7] = [
    ("400", "usage"),
    ("403", "forbidden"),
    ("404", "not_found"),
    ("409", "conflict, or held"),
    ("422", "refused"),
    ("500", "failed"),
    ("503", "unavailable"),
];

pub fn document(table: &Table) -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|it| it.definitions_path = "/components/schemas".into())
        .with_transform(spell_out_any)
        .with_transform(merge_words);
    let (mut types, mut paths) = (settings.into_generator(), json!({}));
    for route in &table.0 {
        paths[&route.path][route.method.as_str().to_lowercase()] = describe(route, &mut types);
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "mica",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Served on the Unix socket `mica.sock` in a node's state directory. Sizes are in bytes. A later release may add routes, fields and events.",
        },
        "paths": paths,
        "components": {"schemas": types.take_definitions(true)},
    })
}

/// Writes the schema of "any value" as `{}`. Generators of clients reject its short form, `true`.
fn spell_out_any(schema: &mut Schema) {
    let mut transform = ReplaceBoolSchemas::default();
    transform.skip_additional_properties = true;
    transform.transform(schema);
}

/// An enum whose variants have comments comes as a choice among several schemas, of which
/// generators make several types. This merges them into one list of words.
fn merge_words(schema: &mut Schema) {
    let Some(choices) = schema.get("oneOf").and_then(Value::as_array) else { return };
    if choices.iter().any(|choice| choice["type"] != "string") {
        return;
    }
    let mut words = Vec::new();
    let mut comments =
        Vec::from_iter(schema.get("description").and_then(Value::as_str).map(String::from));
    for choice in choices {
        words.extend(choice["enum"].as_array().into_iter().flatten().chain(choice.get("const")));
        if let (Some(word), Some(comment)) =
            (choice["const"].as_str(), choice["description"].as_str())
        {
            comments.push(format!("`{word}`: {comment}"));
        }
    }
    *schema = json_schema!({"type": "string", "enum": words, "description": comments.join("\n\n")});
}

fn content(media: Media, types: &mut SchemaGenerator) -> Value {
    let mut body = match media {
        Media::Json(describe) | Media::Lines(describe) => {
            let mut schema = describe(types);
            spell_out_any(&mut schema);
            json!({"schema": schema})
        }
        Media::Other(_) if media.is_text() => json!({"schema": {"type": "string"}}),
        Media::Other(_) => json!({"schema": {"type": "string", "format": "binary"}}),
    };
    if matches!(media, Media::Lines(_)) {
        body["x-line-schema"] = body["schema"].clone();
    }
    let mut content = json!({media.content_type(): body});
    if media.is_text() {
        content[PLAIN_TEXT] = json!({"schema": {"type": "string"}});
    }
    content
}

fn describe(route: &Route, types: &mut SchemaGenerator) -> Value {
    let mut parameters = Vec::new();
    for (name, pattern) in [("name", "^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"), ("id", KEY_PATTERN)] {
        if route.path.contains(&format!("{{{name}}}")) {
            parameters.push(json!({"name": name, "in": "path", "required": true, "schema": {"type": "string", "pattern": pattern}}));
        }
    }
    let query = route.query.map(|describe| describe(types).to_value()).unwrap_or_default();
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        let mut schema = schema.clone();
        // An optional parameter is left out of the query, so its type does not include null.
        if let Some(kind) = schema["type"].get(0).cloned() {
            schema["type"] = kind;
            schema.as_object_mut().and_then(|it| it.remove("default"));
        }
        parameters.push(json!({"name": name, "in": "query", "schema": schema}));
    }

    let mut responses =
        json!({"200": {"description": "Done.", "content": content(route.reply, types)}});
    for (status, codes) in ERRORS {
        responses[status] =
            json!({"description": codes, "content": content(Media::Json(named::<Error>), types)});
    }
    if route.method != Method::GET && matches!(route.handler, Handler::Json(_)) {
        responses["202"] = json!({"description": "Begun.", "content": content(Media::Json(named::<Operation>), types)});
        parameters.extend([
            json!({"name": "Idempotency-Key", "in": "header", "schema": {"type": "string", "pattern": KEY_PATTERN},
                "description": "The operation's id. The same request with the same key joins the first, or gets its result."}),
            json!({"name": "Prefer", "in": "header", "schema": {"type": "string"},
                "description": "With `respond-async`, the answer is 202 and the operation."}),
        ]);
    }
    let mut operation = json!({"operationId": route.id, "summary": route.summary, "parameters": parameters, "responses": responses});
    if let Some(body) = route.body {
        operation["requestBody"] = json!({"content": content(body, types)});
    }
    operation
}
