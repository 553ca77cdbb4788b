//! A short answer that we asked for ourselves, joined from its chunks.

use serde_json::Value;

#[derive(Default)]
pub struct Sample {
    pub prompt: Vec<u32>,
    pub ids: Vec<u32>,
    pub content: String,
    pub reasoning: String,
    pub arguments: String,
    pub is_cut_off: bool,
}

impl Sample {
    pub fn of(chunks: &[Value]) -> Self {
        let mut sample = Self::default();
        let ids = |list: &Value| serde_json::from_value::<Vec<u32>>(list.clone()).unwrap_or_default();
        for chunk in chunks {
            let (choice, delta) = (&chunk["choices"][0], &chunk["choices"][0]["delta"]);
            if sample.prompt.is_empty() {
                sample.prompt = [ids(&chunk["prompt_token_ids"]), ids(&choice["prompt_token_ids"])].concat();
            }
            sample.ids.extend(ids(&choice["token_ids"]));
            sample.content += delta["content"].as_str().or(choice["text"].as_str()).unwrap_or_default();
            sample.reasoning += delta["reasoning"].as_str().or(delta["reasoning_content"].as_str()).unwrap_or_default();
            for call in delta["tool_calls"].as_array().into_iter().flatten().filter(|call| call["index"] == 0) {
                sample.arguments += call["function"]["arguments"].as_str().unwrap_or_default();
            }
            sample.is_cut_off |= choice["finish_reason"] == "length";
        }
        sample
    }
}
