//! The sampling defaults in `generation_config.json`. An odd one is passed over, with a warning.

use lastword_protocol::Token;
use serde_json::{Map, Value};
use tracing::warn;

/// As in vLLM, `do_sample` is not read.
#[derive(Clone, Default)]
pub struct Defaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
}

impl Defaults {
    pub fn read(file: &Map<String, Value>) -> Self {
        let field = |name: &str, is_sound: fn(f64) -> bool| {
            let given = file.get(name).filter(|value| !value.is_null())?;
            let sound = number(given).filter(|number| is_sound(*number));
            if sound.is_none() {
                warn!(field = name, value = %given, "An odd value in generation_config.json is passed over");
            }
            sound
        };
        let share = |name| field(name, |it| (0.0..=1.0).contains(&it)).map(|it| it as f32);
        Self {
            temperature: field("temperature", |it| (0.0..=f32::MAX.into()).contains(&it)).map(|it| it as f32),
            top_p: share("top_p"),
            // Both -1 and 0 turn it off.
            top_k: field("top_k", |it| it >= -1.0 && it.fract() == 0.0).map(|it| it as u32),
            min_p: share("min_p"),
            repetition_penalty: field("repetition_penalty", |it| it > 0.0 && it <= 100.0).map(|it| it as f32),
            max_new_tokens: field("max_new_tokens", |it| it >= 1.0 && it.fract() == 0.0).map(|it| it as usize),
        }
    }
}

/// An `eos_token_id` is one id, or a list.
pub fn ids(given: &Value) -> impl Iterator<Item = Token> {
    let all = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
    all.iter().filter(|id| !id.is_null()).filter_map(|id| {
        let token = number(id).filter(|id| *id >= 0.0 && id.fract() == 0.0).map(|id| id as Token);
        if token.is_none() {
            warn!(value = %id, "An odd eos_token_id is passed over");
        }
        token
    })
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}
