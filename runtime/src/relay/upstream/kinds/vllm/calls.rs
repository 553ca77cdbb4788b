//! The rest of a tool call that the engine held to a grammar: a strict, required or named one.
//!
//! That grammar would displace the one that forces our ids, so the request goes with plain tools, and we write its
//! rest ourselves. We know no model's markup. The engine shows it to us, in a sample call of a tool with no freedom.

use serde_json::{Value, json};

use super::{
    carrier::Carrier,
    legs::{Legs, Plan},
};
use crate::{
    base::resume::transcript::Choice,
    relay::upstream::{
        call::Tools,
        chunks::common_words,
        remainder::{Format, Grammar},
    },
};

const SAMPLE_TOOL: &str = "zq";
const SAMPLE_TOKENS: u64 = 64;

/// What a model writes around a call whose arguments are JSON.
struct Markup {
    before_name: String,
    before_arguments: String,
    closing: String,
}

/// Completes the plan of a leg that repeats the calls so far.
pub async fn constrain(legs: &mut Legs<'_>, carrier: Carrier, plan: &mut Plan) -> Option<()> {
    if !legs.tools.are_constrained() {
        return Some(());
    }
    plan.edits = vec![("tools", legs.tools.without_strict()), ("tool_choice", "auto".into())];
    let markup = Markup::learn(legs, carrier, plan.split).await;
    let written = legs.answer.detokenize(&legs.choice.ids[plan.split..plan.kept]).await?;
    plan.rest = markup.and_then(|markup| markup.rest(&written, &legs.choice, &legs.tools));
    // Arguments in XML, for one. The model is then left free, and what it writes is checked before it goes out.
    plan.is_held = plan.rest.is_none();
    Some(())
}

/// Whether a finished choice has the calls that its request demands.
pub fn are_valid(tools: &Tools, choice: &Choice, is_whole: bool) -> bool {
    let count = choice.calls().count();
    let fits = |(at, (name, arguments)): (usize, (&str, &str))| {
        let is_complete = is_whole || at + 1 < count;
        tools.named().is_none_or(|named| named == name)
            && if is_complete { tools.allow(name, arguments) } else { tools.arguments_of(name).is_some() }
    };
    !tools.are_constrained()
        || (choice.calls().enumerate().all(fits) && (count > 0 || !is_whole || !tools.must_be_called()))
}

impl Markup {
    /// After the answer's own prompt, where the reasoning is over. That leaves it in the prefix cache too.
    async fn learn(legs: &Legs<'_>, carrier: Carrier, split: usize) -> Option<Self> {
        let parameters = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
        let tool =
            json!({"type": "function", "function": {"name": SAMPLE_TOOL, "strict": true, "parameters": parameters}});
        let mut edits = carrier.carry(legs.answer, &legs.prompt, &legs.choice.ids[..split]).await?.edits;
        edits.extend([
            ("tools", json!([tool])),
            ("tool_choice", "required".into()),
            ("parallel_tool_calls", false.into()),
        ]);
        edits.extend(["stop", "response_format", "structured_outputs", "logit_bias"].map(|name| (name, Value::Null)));
        edits.extend([("temperature", 0.into()), ("min_tokens", 0.into()), ("ignore_eos", false.into())]);
        let sample = legs.answer.sample(edits, SAMPLE_TOKENS).await?;
        serde_json::from_str::<Value>(&sample.arguments).ok()?;
        // The last id is the end token.
        let text = legs.answer.detokenize(&sample.ids[..sample.ids.len().checked_sub(1)?]).await?;
        let (before_name, behind) = text.trim_start().split_once(SAMPLE_TOOL)?;
        let (before_arguments, behind) = behind.split_once(sample.arguments.trim())?;
        // Some releases let a second call follow.
        let second = behind.find(before_name.split_whitespace().next()?);
        let closing = second.map_or((!sample.is_cut_off).then_some(behind), |at| Some(&behind[..at]))?.trim_end();
        Some(Self {
            before_name: before_name.into(),
            before_arguments: before_arguments.into(),
            closing: closing.into(),
        })
    }

    /// What may follow the text of the calls so far.
    fn rest(&self, written: &str, choice: &Choice, tools: &Tools) -> Option<Format> {
        let (name, arguments) = choice.calls().last()?;
        let grammar = tools.arguments_after(name, arguments)?;
        let open_call = written.rmatch_indices(name).find_map(|(at, _)| {
            let (markup, text) = cut_common(&self.before_arguments, &written[at + name.len()..])?;
            let text = text.trim_start();
            text.starts_with(arguments.trim()).then_some(())?;
            let (value, behind) = grammar.after_value(text)?;
            let (closing, behind) = cut_common(&self.closing, behind)?;
            behind.trim().is_empty().then(|| [Format::text(markup), value, Format::text(closing)])
        })?;
        let later = tools.for_later_calls().map(|name| self.whole_call(name, &tools.arguments_of(name)?));
        let later = Format::any_of(later.collect::<Option<Vec<_>>>()?);
        let later = later.map(|call| Format::sequence([Format::regex(r"\n?"), call]).repeat(0, None));
        Some(Format::sequence(open_call.into_iter().chain(later)))
    }

    fn whole_call(&self, name: &str, arguments: &Grammar) -> Option<Format> {
        let opening = Format::text([&self.before_name, name, &self.before_arguments].concat());
        Some(Format::sequence([opening, arguments.after("")?, Format::text(&self.closing)]))
    }
}

/// What is left of each once their common start is cut off, whatever white space they have. One is then empty.
fn cut_common<'m, 't>(markup: &'m str, text: &'t str) -> Option<(&'m str, &'t str)> {
    let (in_markup, in_text) = common_words(markup.as_bytes(), text.as_bytes())?;
    markup.get(in_markup..).zip(text.get(in_text..))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::resume::transcript::Field, relay::upstream::Call};

    #[test]
    fn a_required_call_that_is_not_strict_goes_on_as_json_whatever_it_has_begun_as() {
        let parameters = json!({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]});
        let tool = json!({"type": "function", "function": {"name": "note", "parameters": parameters}});
        let tools = Tools::of(&Call::of("/v1/chat/completions", &json!({"tools": [tool], "tool_choice": "required"})));
        let markup = Markup { before_name: "<".into(), before_arguments: ">".into(), closing: "</>".into() };
        let called = |arguments: &str| {
            let texts = [(Field::CallName(0), "note".into()), (Field::CallArguments(0), arguments.into())];
            Choice { texts: texts.into(), ..Choice::default() }
        };
        for begun in [r#"{"a": 1"#, r#"{"a": "x"#, r#""3"#, "[1, "] {
            assert!(markup.rest(&format!("<note>{begun}"), &called(begun), &tools).is_some(), "{begun}");
        }
        assert!(are_valid(&tools, &called(r#""30""#), true));
        assert!(!are_valid(&tools, &called(r#""30", "b": 1"#), true));
    }
}
