//! What the audit log keeps of a request and of its reply: no secret, and a bounded amount.

use serde_json::{Map, Value};

const HIDDEN: &str = "(hidden)";
const MAX_TEXT_CHARS: usize = 512;
const MAX_ITEMS: usize = 64;
const MAX_BYTES: usize = 8 << 10;
/// A field is hidden if its name has one of these in it.
const SECRET_WORDS: [&str; 7] =
    ["key", "secret", "token", "password", "credential", "environment", "config"];
/// Any other object within a request is hidden, so a new route leaks none by default.
const PLAIN_OBJECTS: [&str; 7] =
    ["create", "settings", "labels", "launch", "limits", "peers", "link"];
const REPLY_FIELDS: [&str; 9] = [
    "uuid",
    "point",
    "ok",
    "created",
    "deleted",
    "handed_to",
    "deleted_records",
    "deleted_objects",
    "freed_bytes",
];

/// Returns `None` for a request without fields.
pub fn request(request: Value) -> Option<Value> {
    let Value::Object(fields) = request else { return None };
    let kept = Some(object(fields)).filter(|it| !it.is_empty()).map(Value::Object)?;
    let json = kept.to_string();
    if json.len() <= MAX_BYTES {
        return Some(kept);
    }
    Some(format!("{}...", &json[..json.floor_char_boundary(MAX_BYTES)]).into())
}

pub fn reply(reply: &Value) -> Option<Value> {
    let field = |name: &str| Some((name.to_owned(), reply.get(name)?.clone()));
    request(Value::Object(REPLY_FIELDS.into_iter().filter_map(field).collect()))
}

/// Shortens the text, and removes the user, the password and the query of any URL in it.
pub fn text(text: &str) -> String {
    let without_login = |word: &str| match word.split_once("://") {
        Some((scheme, rest)) => {
            let rest = rest.rsplit_once('@').map_or(rest, |(_, rest)| rest);
            format!("{scheme}://{}", rest.split_once('?').map_or(rest, |(rest, _)| rest))
        }
        None => word.into(),
    };
    let mut text = text.split(' ').map(without_login).collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = text.char_indices().nth(MAX_TEXT_CHARS) {
        text.replace_range(end.., "...");
    }
    text
}

fn is_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}

fn object(fields: Map<String, Value>) -> Map<String, Value> {
    let fields = fields.into_iter().filter(|(_, it)| !it.is_null());
    fields.map(|(name, it)| (text(&name), field(&name, it))).collect()
}

fn field(name: &str, value: Value) -> Value {
    match value {
        Value::Bool(_) => value,
        _ if is_secret(name) => HIDDEN.into(),
        Value::Object(fields) if PLAIN_OBJECTS.contains(&name) => object(fields).into(),
        Value::Object(_) => HIDDEN.into(),
        Value::Array(items) => {
            let more =
                (items.len() > MAX_ITEMS).then(|| format!("({} in all)", items.len()).into());
            items.into_iter().take(MAX_ITEMS).map(|it| field("", it)).chain(more).collect()
        }
        Value::String(it) => text(&it).into(),
        Value::Number(_) | Value::Null => value,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_left_out_and_size_is_bounded() {
        let asked = json!({
            "store": "s3://id:hunter2@bucket/x?sig=hunter2", "key": [1, 2], "force": true,
            "options": {"variables": {"A": "hunter2"}}, "create": {"labels": {"API_Token": "hunter2"}},
        });
        let kept = json!({
            "store": "s3://bucket/x", "key": HIDDEN, "force": true,
            "options": HIDDEN, "create": {"labels": {"API_Token": HIDDEN}},
        });
        assert_eq!(request(asked), Some(kept));
        let huge: Map<_, _> = (0..999).map(|it| (it.to_string(), "é".repeat(999).into())).collect();
        assert!(request(huge.into()).unwrap().to_string().len() < 2 * MAX_BYTES);
    }
}
