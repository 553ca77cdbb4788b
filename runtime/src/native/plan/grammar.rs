//! Writes what a request asks of its answer's form as one grammar, in llguidance's dialect of Lark.

mod calls;

use std::sync::Arc;

use lastword_policy::pod::Refusal;
use serde_json::{Value, json};

use super::{
    prompts::Opening,
    sampling::at_most,
    schema::{self, Rigour},
    tools::Toolbox,
    wire::{Options, ResponseFormat, Structure},
};
use crate::{
    answer::Failure,
    http::Core,
    native::{
        grammar_check::{self, Verdict},
        model::Model,
        text::Section,
    },
};

/// Of the schemas, patterns and choices of one request together.
pub const MAX_BYTES: usize = 256 << 10;
const ANY: &str = "/(?s:.*)/";

pub struct Grammar {
    /// The field that asked for it.
    param: &'static str,
    /// The first that compiles is followed. A second leaves out the schemas that were not asked to be strict.
    larks: Vec<Arc<str>>,
}

/// What becomes of a schema that is not strict.
#[derive(Clone, Copy, PartialEq)]
enum Loose {
    Followed,
    AnyObject,
}

impl Grammar {
    pub async fn checked(self, core: &Core, model: &Model) -> Result<Arc<str>, Failure> {
        let mut cause = String::new();
        for lark in self.larks {
            match grammar_check::check(&lark, model.vocab_size).await.map_err(Failure::internal)? {
                Verdict::Sound => return Ok(lark),
                Verdict::Busy => return Err(core.refuse(Refusal::Full)),
                Verdict::Faulty(fault) => cause = fault,
            }
        }
        Err(Failure::invalid(self.param, format!("{} cannot be followed: {cause}", self.param)))
    }

    pub fn bytes(&self) -> usize {
        self.larks.iter().map(|lark| lark.len()).sum()
    }
}

/// `None` when the answer is free.
pub fn of(
    options: &Options,
    tools: Option<&Toolbox>,
    opening: Opening,
    model: &Model,
) -> Result<Option<Grammar>, Failure> {
    let Some((param, loosest)) = lark(options, tools, opening, Loose::AnyObject, model)? else { return Ok(None) };
    if options.ignore_eos == Some(true) {
        return Err(Failure::invalid(
            "ignore_eos",
            format!("ignore_eos cannot be used with {param}, whose answer must end"),
        ));
    }
    at_most(param, loosest.len(), MAX_BYTES, "bytes of grammar")?;
    let has_loose = tools.is_some_and(|tools| tools.functions.iter().any(|function| function.strict != Some(true)))
        || matches!(&options.response_format, Some(ResponseFormat::JsonSchema { json_schema }) if json_schema.strict == Some(false));
    let closest = if has_loose { lark(options, tools, opening, Loose::Followed, model)? } else { None };
    let closest = closest.map(|(_, lark)| lark).filter(|lark| lark.len() <= MAX_BYTES && *lark != loosest);
    Ok(Some(Grammar { param, larks: closest.into_iter().chain([loosest]).map(Arc::from).collect() }))
}

fn lark(
    options: &Options,
    tools: Option<&Toolbox>,
    opening: Opening,
    loose: Loose,
    model: &Model,
) -> Result<Option<(&'static str, String)>, Failure> {
    let content = content(options, loose)?;
    let [open, close] = opening.thinks.markers().map(|marker| literal(marker, model));
    // Where the markers are plain text, free text would match a thought too, and a call's marker in it would bind.
    let is_opened_by_text = opening.section == Section::Opening && [&open, &close].iter().all(|it| it.starts_with('"'));
    let binding = tools.filter(|tools| tools.strict || content.is_some());
    let rules = binding.map(|tools| calls::rules(tools, loose, model)).transpose()?.unwrap_or_default();
    let mut before_thought = "";
    let (param, answer) = match (content, binding) {
        (None, None) => return Ok(None),
        (Some((param, content)), None) => (param, content),
        (_, Some(tools)) if tools.required => ("tools", format!("calls\n{rules}")),
        (Some((param, content)), Some(_)) => (param, format!("content | calls\ncontent: {content}\n{rules}")),
        (None, Some(tools)) => {
            before_thought = r"/\s*/";
            let but = if is_opened_by_text { format!(" & ~({before_thought} {open} {ANY})") } else { String::new() };
            ("tools", format!("{}\n{rules}", calls::after_text(tools.bound_format(), &but, model)))
        }
    };
    let lazy = if close.starts_with('"') { "[lazy]" } else { "" };
    let (start, thought) = match opening.section {
        Section::Opening if is_opened_by_text => ("(thought GAP?)?".into(), format!("{before_thought} {open} {ANY}")),
        Section::Opening => (format!("({open} thought GAP?)?"), ANY.into()),
        Section::Reasoning => ("thought GAP?".into(), ANY.into()),
        Section::Content | Section::Calls => return Ok(Some((param, format!("start: {answer}")))),
    };
    let lark = format!("start: {start} answer\nthought{lazy}: {thought} {close}\nGAP: /\\n{{1,2}}/\nanswer: {answer}");
    Ok(Some((param, lark)))
}

/// The field that shapes the content, and a rule for it.
fn content(options: &Options, loose: Loose) -> Result<Option<(&'static str, String)>, Failure> {
    let none = Structure::default();
    let Structure { json, regex, choice, json_object, unsupported } =
        options.structured_outputs.as_ref().unwrap_or(&none);
    if let Some((name, _)) = unsupported.iter().find(|(_, value)| !value.is_null() && **value != false) {
        return Err(Failure::invalid("structured_outputs", format!("structured_outputs.{name:.100} is not supported")));
    }
    let object = json!({"type": "object"});
    let schema = |given: &Value| json_rule(given, Rigour::Strict);
    let format = match &options.response_format {
        None | Some(ResponseFormat::Text) => None,
        Some(ResponseFormat::JsonObject { schema: given }) => Some(schema(given.as_ref().unwrap_or(&object))),
        Some(ResponseFormat::JsonSchema { json_schema }) => Some(match (json_schema.strict, loose) {
            (Some(false), Loose::Followed) => json_rule(&json_schema.schema, Rigour::Loose),
            (Some(false), Loose::AnyObject) if json_schema.schema["type"] == "object" => schema(&object),
            (Some(false), Loose::AnyObject) => schema(&json!({})),
            _ => schema(&json_schema.schema),
        }),
    };
    let asked = [
        ("response_format", format),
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
            Err(Failure::invalid(second, format!("{first} and {second} each give the answer a form: give only one")))
        }
        (Some((param, rule)), None) => {
            rule.map(|rule| Some((param, rule))).map_err(|cause| Failure::invalid(param, format!("{param}: {cause}")))
        }
    }
}

type Rule = Result<String, String>;

/// White space is fixed, because a model that may write any can go on writing it to its limit. `oneOf` is
/// read as `anyOf`, because Pydantic writes it for unions that llguidance cannot prove to be apart.
fn json_rule(given: &Value, rigour: Rigour) -> Rule {
    // As in vLLM, it may come as a string.
    let parsed = given.as_str().map_or(Some(given.clone()), |text| serde_json::from_str(text).ok());
    let mut schema = parsed.filter(Value::is_object).ok_or("the schema must be a JSON object")?;
    // One that is over the limit is refused for that, with no work on it.
    if schema.to_string().len() <= MAX_BYTES {
        schema::prepare(&mut schema, rigour)?;
    }
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true});
    Ok(format!("%json {schema}"))
}

/// The whole answer must match, so anchors at its ends say nothing more.
fn pattern(regex: &str) -> Rule {
    let regex = regex.strip_prefix('^').unwrap_or(regex);
    let is_escaped = |rest: &str| (rest.len() - rest.trim_end_matches('\\').len()) % 2 == 1;
    let regex = regex.strip_suffix('$').filter(|rest| !is_escaped(rest)).unwrap_or(regex);
    if regex.is_empty() || is_escaped(regex) {
        return Err("the pattern is empty or ends in a backslash".into());
    }
    Ok(format!("/{}/", llguidance::regex_to_lark(regex, "dw")))
}

fn one_of(choices: &[String]) -> Rule {
    let quoted: Vec<_> = choices.iter().map(|choice| quote(choice)).collect();
    if quoted.is_empty() {
        Err("there is nothing to choose from".into())
    } else {
        Ok(format!("CHOICE\nCHOICE: {}", quoted.join(" | ")))
    }
}

/// A special token is not its spelling, and is named by its id.
fn literal(marker: &str, model: &Model) -> String {
    model.special_token(marker).map_or(quote(marker), |token| format!("<[{token}]>"))
}

fn quote(text: &str) -> String {
    Value::from(text).to_string()
}
