//! Reasoning's `encrypted_content`. Some clients send back nothing else of it.
//!
//! It only has to be opaque, since the client has been shown the text. With no key, any replica and release can read it.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde_json::{Value, json};

use crate::api::translate::draft::is_set;

/// Clients store these, so every later release reads them. `tests/stored` holds a sample.
const VERSION: &str = "lwe1.";

pub fn seal(text: &str) -> String {
    VERSION.to_owned() + &BASE64.encode(text)
}

/// Gives an item the `content` that is sealed in it. Another server's seal is dropped, since only that can read it.
pub fn unseal(item: &mut Value) {
    let Some(fields) = item.as_object_mut().filter(|it| it.get("type").is_some_and(|kind| kind == "reasoning")) else {
        return;
    };
    let sealed = fields.shift_remove("encrypted_content").unwrap_or_default();
    let text = || String::from_utf8(BASE64.decode(sealed.as_str()?.strip_prefix(VERSION)?).ok()?).ok();
    if !is_set(&item["content"])
        && let Some(text) = text()
    {
        item["content"] = json!([{"type": "reasoning_text", "text": text}]);
    }
}
