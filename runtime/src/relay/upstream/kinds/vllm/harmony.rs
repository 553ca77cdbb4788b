//! gpt-oss. Its chat route can neither continue a message nor force one, so the answer goes on as a completion, and we
//! parse its format, Harmony. Our parser first reads the answer so far, and must find in it what vLLM's did.
//!
//! Each message is `<|start|>assistant<|channel|>NAME to=RECIPIENT<|message|>TEXT<|end|>`.

use serde_json::{Value, json};

use super::{
    carrier::Carrier,
    legs::{Legs, Plan},
};
use crate::{
    base::resume::transcript::Field,
    relay::upstream::{Way, chunks::Parser},
};

const MARKERS: [&str; 7] = [START, "<|channel|>", "<|constrain|>", MESSAGE, "<|end|>", CALL, RETURN];
const START: &str = "<|start|>";
const MESSAGE: &str = "<|message|>";
const CALL: &str = "<|call|>";
const RETURN: &str = "<|return|>";
/// The prompt ends in `<|start|>assistant`.
const OPENING_TOKENS: usize = 2;

/// The id of each of `MARKERS`.
#[derive(Clone)]
pub struct Markers(Vec<u32>);

#[derive(Clone)]
struct Harmony {
    markers: Markers,
    /// `None` in a message's text.
    header: Option<String>,
    body: Body,
    calls: u32,
    /// The engine is told to stop at each message's text, so that a grammar can be put on that.
    pauses: bool,
    is_at_text: bool,
}

#[derive(Clone, PartialEq)]
enum Body {
    Reasoning,
    Content,
    Call(String),
    /// For a tool of the server's own.
    Hidden,
}

impl Markers {
    /// `None` if the answer is in another format.
    pub async fn find(legs: &Legs<'_>) -> Option<Self> {
        (legs.answer.call.features.is_chat && legs.answer.server.may(Way::Harmony)).then_some(())?;
        let end = &legs.prompt.ids[legs.prompt.ids.len().checked_sub(OPENING_TOKENS)?..];
        legs.answer.detokenize(end).await?.starts_with(START).then_some(())?;
        let ids = legs.answer.engine.tokenize(legs.answer, &MARKERS.concat()).await?;
        (ids.len() == MARKERS.len()).then_some(Self(ids))
    }

    fn id(&self, marker: &str) -> u32 {
        self.0[MARKERS.iter().position(|it| *it == marker).expect("it is one of them")]
    }
}

pub async fn run(mut legs: Legs<'_>, markers: Markers) -> Option<()> {
    // A stop string would hold a marker's text back, behind its id.
    (legs.answer.stops().is_empty() && !legs.answer.call.features.wants_logprobs).then_some(())?;
    // A header that has given the client nothing is drawn again, unless we have just stopped at its end.
    let has_paused = legs.choice.ids.last() == Some(&markers.id(MESSAGE)) && legs.answer.has_run_a_leg;
    let kept = if has_paused { legs.choice.ids.len() } else { legs.kept() };
    let (kept, _) = legs.spelling.back_from(legs.answer, kept, |_| true).await?;
    let pauses = legs.grammar.is_some() || legs.tools.are_constrained();
    let mut parser =
        Harmony { markers, header: Some(String::new()), body: Body::Hidden, calls: 0, pauses, is_at_text: false };
    let (mut found, mut text) = (Vec::new(), String::new());
    // Piece by piece, so that text which only looks like a marker is not taken for one.
    let is_plain = |id: &u32| !parser.markers.0.contains(id);
    for ids in legs.choice.ids[..kept].chunk_by(|a, b| is_plain(a) && is_plain(b)).collect::<Vec<_>>() {
        let piece = legs.answer.detokenize(ids).await?;
        found.push(parser.delta(&piece, ids));
        if parser.is_at_text { text.clear() } else { text += &piece }
    }
    let words = |text: &str| text.split_whitespace().collect::<String>();
    let joined = |pointer| words(&found.iter().filter_map(|it| it.pointer(pointer)?.as_str()).collect::<String>());
    let arguments: String = legs.choice.calls().map(|(_, arguments)| arguments).collect();
    let is_same = joined("/reasoning") == words(legs.choice.reasoning())
        && joined("/content") == words(legs.choice.text(&Field::Text))
        && joined("/tool_calls/0/function/arguments") == words(&arguments)
        && parser.calls as usize == legs.choice.calls().count();
    is_same.then_some(())?;

    let mut plan = Plan { split: kept, kept, ..Plan::default() };
    let grammar = match &parser.body {
        _ if parser.header.is_some() => None,
        Body::Content => legs.grammar.clone(),
        Body::Call(name) if legs.tools.are_constrained() => legs.tools.arguments_after(name, &text),
        _ => None,
    };
    if let Some(grammar) = grammar {
        plan.rest = Some(grammar.after(&text)?);
    }
    let mut stops: Vec<u32> = serde_json::from_value(legs.answer.call.body.get("stop_token_ids")).unwrap_or_default();
    stops.extend([CALL, RETURN].into_iter().chain(pauses.then_some(MESSAGE)).map(|it| parser.markers.id(it)));
    plan.edits = vec![("skip_special_tokens", false.into()), ("stop_token_ids", stops.into())];
    plan.edits.extend(["response_format", "structured_outputs"].map(|name| (name, Value::Null)));
    let check = legs.check().filter(|_| pauses);
    legs.run_with(Carrier::Completion, plan, check, Some(Box::new(parser))).await
}

impl Harmony {
    fn take_marker(&mut self, marker: &str, delta: &mut Value) {
        self.is_at_text = marker == MESSAGE;
        match (marker, &mut self.header) {
            (MESSAGE, Some(header)) => {
                self.body = Body::of(header);
                self.header = None;
                if let Body::Call(name) = &self.body {
                    let (id, function) = (
                        format!("chatcmpl-tool-{:016x}", rand::random::<u64>()),
                        json!({"name": name, "arguments": ""}),
                    );
                    push(delta, json!({"id": id, "type": "function", "index": self.calls, "function": function}));
                    self.calls += 1;
                }
            }
            (_, Some(header)) => *header += &format!(" {marker}"),
            (_, None) => self.header = Some(String::new()),
        }
    }

    fn take_text(&mut self, text: &str, delta: &mut Value) {
        if text.is_empty() {
            return;
        }
        self.is_at_text = false;
        let mut add = |name: &str| delta[name] = [delta[name].as_str().unwrap_or_default(), text].concat().into();
        match (&mut self.header, &self.body) {
            (Some(header), _) => *header += text,
            (_, Body::Reasoning) => add("reasoning"),
            (_, Body::Content) => add("content"),
            (_, Body::Call(_)) => push(delta, json!({"index": self.calls - 1, "function": {"arguments": text}})),
            (_, Body::Hidden) => {}
        }
    }
}

impl Parser for Harmony {
    fn delta(&mut self, mut text: &str, ids: &[u32]) -> Value {
        let mut delta = json!({});
        for id in ids {
            let Some(at) = self.markers.0.iter().position(|marker| marker == id) else { continue };
            // vLLM leaves out the text of the token that it stops at.
            let (before, behind) = text.split_once(MARKERS[at]).unwrap_or((text, ""));
            self.take_text(before, &mut delta);
            self.take_marker(MARKERS[at], &mut delta);
            text = behind;
        }
        self.take_text(text, &mut delta);
        delta
    }

    fn finish_reason(&self, engines: &str) -> Option<String> {
        match engines {
            "stop" if self.pauses && self.is_at_text => None,
            "stop" if self.calls > 0 => Some("tool_calls".into()),
            other => Some(other.into()),
        }
    }
}

impl Body {
    fn of(header: &str) -> Self {
        let word_after = |start| header.split_once(start).and_then(|(_, behind)| behind.split_whitespace().next());
        match (word_after("to="), word_after("<|channel|>")) {
            (Some(recipient), _) => {
                recipient.strip_prefix("functions.").map_or(Self::Hidden, |name| Self::Call(name.into()))
            }
            (None, Some("analysis")) => Self::Reasoning,
            (None, _) => Self::Content,
        }
    }
}

fn push(delta: &mut Value, call: Value) {
    match delta["tool_calls"].as_array_mut() {
        Some(calls) => calls.push(call),
        None => delta["tool_calls"] = json!([call]),
    }
}
