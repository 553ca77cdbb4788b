//! Tries whether a whole response that is built from a stream is the one that the server would have given.

use serde_json::{Map, Value, json};

use super::{CHAT, COMPLETIONS, Examiner, Trial};
use crate::{
    base::resume::transcript::{Choice, Field},
    relay::upstream::{Profile, Way, chunks::Assembly, continuation::Sample},
};

/// With these biases and a large repetition penalty, any model writes these tokens in turn, however its logits vary.
/// The white space shows whether a parser trims its whole text.
const SCRIPT: [(&str, i32); 4] = [(" z", 100), ("\n\n\n", 80), ("</think>", 60), (" q", 40)];
/// What differs between any two responses.
const OF_ONE_RUN: [&str; 5] = ["/id", "/created", "/timings", "/usage/prompt_tokens_details", "/metrics"];

pub async fn try_out(examiner: &Examiner, trial: &mut Trial) -> bool {
    if examiner.path == CHAT {
        trial.chat_blank = blank_of(examiner, trial).await.map(Into::into);
    }
    trial.completion_blank = blank_of(&Examiner { path: COMPLETIONS, ..examiner.clone() }, trial).await.map(Into::into);
    if examiner.path == CHAT { trial.chat_blank.is_some() } else { trial.completion_blank.is_some() }
}

async fn blank_of(examiner: &Examiner, trial: &mut Trial) -> Option<Value> {
    let mut plain = json!({"max_tokens": 1});
    if examiner.path == CHAT {
        plain["chat_template_kwargs"] = json!({"enable_thinking": true, "thinking": true});
    }
    let ask = async |fields: &[&Value]| {
        let fields = fields.iter().filter_map(|it| it.as_object().cloned()).flatten().collect::<Map<_, _>>();
        examiner.line.listen(Some(examiner.path), vec![examiner.body(fields.into()).to_string().into()]).await
    };
    let (asker, mut bias) = (examiner.answer(&examiner.body(plain.clone()), Way::Whole), Map::new());
    for (text, size) in SCRIPT {
        if let [id] = examiner.engine.tokenize(&asker, text).await?[..] {
            bias.insert(id.to_string(), size.into());
        }
    }
    // SGLang refuses such a penalty. With no bias either, two greedy runs of so few tokens are nearly always the same.
    let ways = [json!({"logit_bias": bias, "repetition_penalty": 100}), json!({"logit_bias": bias}), json!({})];
    let mut found = None;
    for script in ways {
        trial.refuses_logit_bias = script.get("logit_bias").is_none();
        let heard = ask(&[&plain, &script]).await;
        if !heard.status.is_client_error() {
            found = Some((heard.into_success()?.pop()?, script));
            break;
        }
    }
    trial.refuses_logit_bias &= found.is_some();
    let (blank, mut script) = found?;
    script["max_tokens"] = bias.len().max(2).into();
    let message = &blank["choices"][0]["message"];
    let reasons = message["reasoning"].is_string() || message["reasoning_content"].is_string();
    if let Some(member) = examiner.engine.plugin_member().filter(|_| reasons && trial.passed.contains(&Way::Output)) {
        let ids = examiner.engine.tokenize(&asker, " z\n</think>\n\n q\n").await?;
        script = json!({"max_tokens": ids.len(), member: {"lastword_tokens": json!([ids]).to_string()}});
    }

    let whole = ask(&[&plain, &script]).await.into_success()?.pop()?;
    let has_ids = examiner.engine.tells_ids(&Profile { trial: trial.clone(), ..examiner.server.clone() });
    let streamed = json!({"stream": true, "stream_options": {"include_usage": true}, "return_token_ids": has_ids});
    let (chunks, mut assembly) = (ask(&[&plain, &script, &streamed]).await.into_success()?, Assembly::new(&blank));
    let Sample { content, reasoning, .. } = Sample::of(&chunks);
    let choice = Choice { texts: [(Field::Text, content), (Field::Reasoning, reasoning)].into(), ..Choice::default() };
    chunks.iter().skip_while(|chunk| chunk["choices"][0]["finish_reason"].is_null()).for_each(|it| assembly.take(it));
    // Otherwise nothing has been shown of how the two are told apart.
    (!reasons || !choice.text(&Field::Text).is_empty()).then_some(())?;
    (comparable(assembly.finish(&choice).clone()) == comparable(whole)).then_some(blank)
}

fn comparable(mut response: Value) -> Value {
    for pointer in OF_ONE_RUN {
        response.pointer_mut(pointer).into_iter().for_each(|value| *value = value.is_null().into());
    }
    response
}
