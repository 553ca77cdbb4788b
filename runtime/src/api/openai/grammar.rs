//! Writes what a request asks of its answer's form as one grammar, in llguidance's dialect of Lark.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    sampling::at_most,
    tools::Toolbox,
    wire::{Options, ResponseFormat, Structure},
};
use crate::{
    grammar_check::{self, Verdict},
    http::{Core, error::ApiError},
    model::Model,
    pod::Refusal,
    text::{Section, THINK, ToolFormat},
};

/// Of the schemas, patterns and choices of one request together.
pub const MAX_BYTES: usize = 256 << 10;
const ANY: &str = "/(?s:.*)/";

pub struct Grammar {
    /// The field that asked for it.
    param: &'static str,
    pub lark: Arc<str>,
}

impl Grammar {
    pub async fn check(&self, core: &Core, model: &Model) -> Result<(), ApiError> {
        match grammar_check::check(&self.lark, model.vocab_size).await.map_err(ApiError::internal)? {
            Verdict::Sound => Ok(()),
            Verdict::Busy => Err(core.refuse(Refusal::Full)),
            Verdict::Faulty(cause) => {
                Err(ApiError::invalid(self.param, format!("{} cannot be followed: {cause}", self.param)))
            }
        }
    }
}

/// `None` when the answer is free.
pub fn of(
    options: &Options,
    tools: Option<&Toolbox>,
    section: Section,
    model: &Model,
) -> Result<Option<Grammar>, ApiError> {
    let content = content(options)?;
    let binding = tools.filter(|tools| tools.strict || content.is_some());
    let (param, answer) = match (content, binding) {
        (None, None) => return Ok(None),
        (Some((param, content)), None) => (param, content),
        (_, Some(tools)) if tools.required => ("tools", format!("calls\n{}", calls(tools, model))),
        (Some((param, content)), Some(tools)) => {
            (param, format!("content | calls\ncontent: {content}\n{}", calls(tools, model)))
        }
        (None, Some(tools)) => ("tools", format!("{}\n{}", text_or_calls(tools.format, model), calls(tools, model))),
    };
    let [open, close] = THINK.map(|marker| literal(marker, model));
    let thought = if close.starts_with('"') {
        format!("thought[lazy]: {ANY} {close}")
    } else {
        format!("thought: {ANY} {close}")
    };
    let lark = match section {
        Section::Opening => format!("start: ({open} thought /\\n{{1,2}}/?)? answer\n{thought}\nanswer: {answer}"),
        Section::Reasoning => format!("start: thought /\\n{{1,2}}/? answer\n{thought}\nanswer: {answer}"),
        _ => format!("start: {answer}"),
    };
    if options.ignore_eos == Some(true) {
        return Err(ApiError::invalid(
            "ignore_eos",
            format!("ignore_eos cannot be used with {param}, whose answer must end"),
        ));
    }
    at_most(param, lark.len(), MAX_BYTES, "bytes of grammar")?;
    Ok(Some(Grammar { param, lark: lark.into() }))
}

/// The field that shapes the content, and a rule for it.
fn content(options: &Options) -> Result<Option<(&'static str, String)>, ApiError> {
    let none = Structure::default();
    let Structure { json, regex, choice, json_object, unsupported } =
        options.structured_outputs.as_ref().unwrap_or(&none);
    if let Some((name, _)) = unsupported.iter().find(|(_, value)| !value.is_null() && **value != false) {
        return Err(ApiError::invalid(
            "structured_outputs",
            format!("structured_outputs.{name:.100} is not supported"),
        ));
    }
    let object = json!({"type": "object"});
    let format = match &options.response_format {
        None | Some(ResponseFormat::Text) => None,
        Some(ResponseFormat::JsonObject { schema }) => schema.as_ref().or(Some(&object)),
        Some(ResponseFormat::JsonSchema { json_schema }) => Some(&json_schema.schema),
    };
    let asked = [
        ("response_format", format.map(schema)),
        ("structured_outputs", json_object.filter(|it| *it).map(|_| schema(&object))),
        ("structured_outputs", json.as_ref().map(schema)),
        ("structured_outputs", regex.as_deref().map(pattern)),
        ("structured_outputs", choice.as_deref().map(one_of)),
        ("guided_json", options.guided_json.as_ref().map(schema)),
        ("guided_regex", options.guided_regex.as_deref().map(pattern)),
        ("guided_choice", options.guided_choice.as_deref().map(one_of)),
    ];
    let mut asked = asked.into_iter().filter_map(|(param, rule)| Some((param, rule?)));
    match (asked.next(), asked.next()) {
        (None, _) => Ok(None),
        (Some((first, _)), Some((second, _))) => {
            Err(ApiError::invalid(second, format!("{first} and {second} each give the answer a form: give only one")))
        }
        (Some((param, rule)), None) => {
            rule.map(|rule| Some((param, rule))).map_err(|cause| ApiError::invalid(param, format!("{param}: {cause}")))
        }
    }
}

type Rule = Result<String, &'static str>;

/// As in vLLM, it may come as a string.
fn schema(given: &Value) -> Rule {
    let parsed = given.as_str().map_or(Some(given.clone()), |text| serde_json::from_str(text).ok());
    parsed.and_then(|schema| schema.as_object().map(json_rule)).ok_or("the schema must be a JSON object")
}

/// White space is fixed, because a model that may write any can go on writing it to its limit. `oneOf` is
/// read as `anyOf`, because Pydantic writes it for unions that llguidance cannot prove to be apart.
fn json_rule(schema: &serde_json::Map<String, Value>) -> String {
    let mut schema = Value::from(schema.clone());
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true});
    format!("%json {schema}")
}

/// The whole answer must match, so anchors at its ends say nothing more.
fn pattern(regex: &str) -> Rule {
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    let is_escaped = |rest: &str| (rest.len() - rest.trim_end_matches('\\').len()) % 2 == 1;
    let regex = regex.strip_suffix('$').filter(|rest| !is_escaped(rest)).unwrap_or(regex);
    if regex.is_empty() || is_escaped(regex) {
        return Err("the pattern is empty or ends in a backslash");
    }
    Ok(format!("/{}/", llguidance::regex_to_lark(regex, "dw")))
}

fn one_of(choices: &[String]) -> Rule {
    let quoted: Vec<_> = choices.iter().map(|choice| quote(choice)).collect();
    if quoted.is_empty() {
        Err("there is nothing to choose from")
    } else {
        Ok(format!("CHOICE\nCHOICE: {}", quoted.join(" | ")))
    }
}

/// The rule `calls`, and `opened`, which is what follows their first marker.
fn calls(tools: &Toolbox, model: &Model) -> String {
    let markers: Vec<_> = tools.format.markers().iter().map(|marker| literal(marker, model)).collect();
    let more = |rule: &str| if tools.parallel { format!("({rule})*") } else { String::new() };
    let (key, opened) = match tools.format {
        ToolFormat::Hermes => {
            let one = format!(r#""\n" call "\n" {}"#, markers[1]);
            ("arguments", format!("{one} {}", more(&format!(r#""\n" {} {one}"#, markers[0]))))
        }
        // Llama's templates take one call for each turn.
        ToolFormat::Llama => ("parameters", "call".into()),
        ToolFormat::Mistral => ("arguments", format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#))),
    };
    let none = json!({"type": "object", "properties": {}, "additionalProperties": false});
    let (mut alternatives, mut schemas) = (Vec::new(), String::new());
    for (at, function) in tools.functions.iter().enumerate() {
        let head = quote(&format!(r#"{{"name": {}, "{key}": "#, quote(&function.name)));
        alternatives.push(format!(r#"{head} arguments_{at} "}}""#));
        let schema = function.parameters.as_ref().filter(|schema| !schema.is_empty()).or(none.as_object());
        schemas += &format!("\narguments_{at}: {}", json_rule(schema.expect("an object")));
    }
    let first = markers.first().map_or("", String::as_str);
    format!("calls: {first} opened\nopened: {opened}\ncall: {}{schemas}", alternatives.join(" | "))
}

/// Any text, in which a marker must begin a valid call.
fn text_or_calls(format: ToolFormat, model: &Model) -> String {
    match format.markers().first().map(|marker| literal(marker, model)) {
        None => r"/\s*[^{\s](?s:.*)/ | calls".into(),
        Some(text) if text.starts_with('"') => format!("{ANY} | lead opened\nlead[lazy]: {ANY} {text}"),
        Some(_) => format!("{ANY} calls?"),
    }
}

/// A special token is not its spelling, and is named by its id.
fn literal(marker: &str, model: &Model) -> String {
    model.special_token(marker).map_or(quote(marker), |token| format!("<[{token}]>"))
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
