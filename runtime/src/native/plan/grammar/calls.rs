//! The rules for tool calls, in each family's format.

use serde_json::json;

use super::{ANY, Loose, Rule, json_rule, literal, quote};
use crate::{
    answer::Failure,
    native::{
        model::Model,
        plan::{
            schema::{Rigour, may_be},
            tools::Toolbox,
            wire::Function,
        },
        text::ToolFormat,
    },
};

/// The rule `calls`, and `opened`, which is what follows their first marker.
pub(super) fn rules(tools: &Toolbox, loose: Loose, model: &Model) -> Result<String, Failure> {
    let format = tools.bound_format();
    let markers: Vec<_> = format.markers().iter().map(|marker| literal(marker, model)).collect();
    let more = |rule: &str| if tools.parallel { format!("({rule})*") } else { String::new() };
    let opened = match format {
        ToolFormat::Hermes | ToolFormat::Qwen3Coder => {
            let one = format!(r#""\n" call "\n" {}"#, markers[1]);
            format!("{one} {}", more(&format!(r#""\n" {} {one}"#, markers[0])))
        }
        // Llama's templates take one call for each turn.
        ToolFormat::Llama => "call".into(),
        ToolFormat::Mistral => format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#)),
        ToolFormat::MistralArgs | ToolFormat::Functionary => format!("call {}", more(&format!("{} call", markers[0]))),
    };
    let (mut alternatives, mut schemas) = (Vec::new(), String::new());
    for (at, function) in tools.functions.iter().enumerate() {
        let name = &function.name;
        let object = |key: &str| {
            format!(r#"{} arguments_{at} "}}""#, quote(&format!(r#"{{"name": {}, "{key}": "#, quote(name))))
        };
        alternatives.push(match format {
            ToolFormat::Hermes | ToolFormat::Qwen3Coder | ToolFormat::Mistral => object("arguments"),
            ToolFormat::Llama => object("parameters"),
            ToolFormat::MistralArgs => {
                format!("{} ({} /[a-zA-Z0-9]{{9}}/)? {} arguments_{at}", quote(name), markers[1], markers[2])
            }
            ToolFormat::Functionary => format!("{} arguments_{at} {}", quote(&format!("{name}>")), markers[1]),
        });
        let rule = arguments(function, loose).map_err(|cause| {
            Failure::invalid("tools", format!("the parameters of the strict tool `{name:.100}`: {cause}"))
        })?;
        schemas += &format!("\narguments_{at}: {rule}");
    }
    let first = markers.first().map_or("", String::as_str);
    Ok(format!("calls: {first} opened\nopened: {opened}\ncall: {}{schemas}", alternatives.join(" | ")))
}

/// Always an object, which is all that a client can pass to a function.
fn arguments(function: &Function, loose: Loose) -> Rule {
    let is_strict = function.strict == Some(true);
    let mut schema = match function.parameters.as_object().filter(|schema| !schema.is_empty()) {
        None => json!({"properties": {}, "additionalProperties": false}),
        Some(given) if is_strict && !may_be(given, "object") => return Err("#/type must be object".into()),
        Some(given) if is_strict || (loose == Loose::Followed && may_be(given, "object")) => {
            function.parameters.clone()
        }
        Some(_) => json!({}),
    };
    schema["type"] = "object".into();
    json_rule(&schema, if is_strict { Rigour::Strict } else { Rigour::Loose })
}

/// Any text, in which a marker must begin a valid call. `but` narrows that text.
pub(super) fn after_text(format: ToolFormat, but: &str, model: &Model) -> String {
    match format.markers().first().map(|marker| literal(marker, model)) {
        None => format!("TEXT | calls\nTEXT: /\\s*[^{{\\s](?s:.*)/{but}"),
        Some(text) if text.starts_with('"') => {
            format!("TEXT? | lead opened\nTEXT: {ANY}{but}\nLEAD: ({ANY} {text}){but}\nlead[lazy]: LEAD")
        }
        Some(_) => format!("TEXT? calls?\nTEXT: {ANY}{but}"),
    }
}
