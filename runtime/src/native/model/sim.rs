//! The stand-in model's tokenizer and template.

use anyhow::Result;
use lastword_protocol::sim::{CONTEXT, END, FIRST_WORD, VOCAB, WORDS};
use serde_json::{Map, Value, json};

use super::{
    Defaults, Model, Overrides, fingerprint,
    template::{self, Sources},
    tokenizer,
};

const END_NAME: &str = "<|end|>";
const TEMPLATE: &str = "{% if tools %}tools: {{ tools | tojson }} as <tool_call>{{ eos_token }}{% endif %}\
    {% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}\
    {% if add_generation_prompt %}assistant:{% endif %}";

impl Model {
    pub fn sim(name: &str, overrides: &Overrides) -> Result<Self> {
        let bytes = (0..=u8::MAX).map(|byte| (byte_name(byte).to_string(), json!(byte)));
        let words = WORDS.iter().zip(FIRST_WORD..).map(|(word, id)| (format!("{}{word}", byte_name(b' ')), json!(id)));
        let vocab: Map<String, Value> = bytes.chain(words).collect();
        let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        let tokenizer = json!({
            "added_tokens": [{
                "id": END, "content": END_NAME, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": true},
        });
        let settings = json!({"eos_token": END_NAME});
        let (tokenizer, vocabulary) = tokenizer::read(tokenizer, &settings)?;
        let (templates, departures) = template::find(Ok(Sources::stand_in(TEMPLATE)), &settings, overrides)?;
        Ok(Self {
            tokenizer,
            vocabulary,
            vocab_size: VOCAB,
            templates,
            config: String::new(),
            context: CONTEXT,
            // It has no positions to run out of.
            longest_context: u32::MAX as usize,
            end_tokens: vec![END],
            defaults: Defaults::default(),
            fingerprint: fingerprint::departing(fingerprint::of_sim(name), &departures),
            departures,
        })
    }
}

/// Byte-level BPE names printable bytes by themselves, and the others by the characters from U+0100 on.
fn byte_name(byte: u8) -> char {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let before = (0..byte).filter(|byte| !printable(byte)).count() as u32;
    if printable(&byte) { byte.into() } else { char::from_u32(0x100 + before).expect("far below the surrogates") }
}
