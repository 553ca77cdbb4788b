//! Says `propertyNames`, which the key type of a dictionary becomes, with `properties` or `patternProperties`.

use serde_json::{Value, json};

use super::{FORMATS, Schema, patterns, pointer_of};

const UUID: &str = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
const DATE: &str = r"^\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)$";

pub fn reword(schema: &mut Schema, root: &Value, room: &mut usize) -> Result<(), String> {
    let given = &schema["propertyNames"];
    let names = given["$ref"].as_str().and_then(|path| root.pointer(&pointer_of(path)?)).unwrap_or(given);
    if ["anyOf", "oneOf", "allOf", "not", "$ref"].iter().any(|keyword| names.get(keyword).is_some()) {
        return Err("names can only be a list, a pattern or a length".into());
    }
    // Each name gets a copy of the values' schema. A list that is referred to is copied too.
    let values = schema.get("additionalProperties").cloned().unwrap_or(true.into());
    let copies = names["enum"].as_array().map_or(0, Vec::len);
    let copied = if copies > *room { copies } else { names.to_string().len() + copies * values.to_string().len() };
    *room = room.checked_sub(copied).ok_or("it has too many names")?;
    let listed = names["enum"].as_array().cloned().or(names.get("const").map(|one| vec![one.clone()]));
    let (listed, pattern) = (listed.or((*names == false).then(Vec::new)), pattern(names)?);
    if (listed.is_some() || pattern.is_some()) && schema.contains_key("patternProperties") {
        return Err("it cannot be combined with patternProperties".into());
    }
    if let Some(listed) = listed {
        let declared = |name: &str| schema.get("properties").and_then(|all| all.get(name)).unwrap_or(&values).clone();
        // A key is text in JSON, even if it is a number in the program.
        let name = |name: &Value| name.as_str().map_or(name.to_string(), String::from);
        let properties: Schema = listed.iter().map(name).map(|name| (name.clone(), declared(&name))).collect();
        schema.extend([("properties".into(), properties.into()), ("additionalProperties".into(), false.into())]);
    } else if let Some(pattern) = pattern {
        patterns::check(&pattern)?;
        schema.extend([
            ("patternProperties".into(), json!({pattern: values})),
            ("additionalProperties".into(), false.into()),
        ]);
    }
    schema.shift_remove("propertyNames");
    Ok(())
}

/// `None` if any name will do.
fn pattern(names: &Value) -> Result<Option<String>, String> {
    let (least, most) = (names["minLength"].as_u64().unwrap_or(0), names["maxLength"].as_u64());
    let by_length = (least > 0 || most.is_some())
        .then(|| format!("^(?s:.{{{least},{}}})$", most.map(|most| most.to_string()).unwrap_or_default()));
    // Where Zod gives both, the pattern is what it checks.
    let by_form = match (names["pattern"].as_str(), names["format"].as_str()) {
        (Some(pattern), _) => Some(pattern),
        (None, Some("uuid")) => Some(UUID),
        (None, Some("date")) => Some(DATE),
        (None, Some(format)) if FORMATS.contains(&format) => {
            return Err(format!("names cannot be held to the format {format}"));
        }
        (None, _) => None,
    };
    match (by_form, by_length) {
        (Some(_), Some(_)) => Err("names can have a pattern or a length, and not both".into()),
        (by_form, by_length) => Ok(by_form.map(String::from).or(by_length)),
    }
}
