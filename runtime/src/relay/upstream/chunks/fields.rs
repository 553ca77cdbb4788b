//! The parts of a choice that grow by appending: its strings, and its log-probabilities.

use compact_str::CompactString;
use serde_json::value::RawValue;

use crate::{
    base::resume::transcript::Field,
    relay::upstream::{Garbled, json::Object},
};

/// Takes a string, and returns how many bytes to cut from its start.
pub type Trim<'a> = &'a mut dyn FnMut(Field, &str) -> usize;

/// Shows `trim` each string of a delta that is not empty.
pub fn trim_delta(delta: &mut Object, trim: Trim) -> Result<(), Garbled> {
    let is_string = |name: &&CompactString| *name != "role" && delta.0[*name].get().starts_with('"');
    for name in delta.0.keys().filter(is_string).cloned().collect::<Vec<_>>() {
        let field = match name.as_str() {
            "content" => Field::Text,
            "reasoning" => Field::Reasoning,
            _ => Field::Other(name.to_string()),
        };
        trim_string(delta, &name, field, trim)?;
    }
    let Some(calls) = delta.get::<Vec<Object>>("tool_calls")?.filter(|calls| !calls.is_empty()) else { return Ok(()) };
    let mut left = Vec::new();
    for mut call in calls {
        if trim_call(&mut call, trim)? {
            left.push(call);
        }
    }
    if left.is_empty() {
        delta.remove("tool_calls");
    } else {
        delta.set("tool_calls", &left);
    }
    Ok(())
}

/// Returns whether the call is still worth sending.
fn trim_call(call: &mut Object, trim: Trim) -> Result<bool, Garbled> {
    let index = call.get("index")?.unwrap_or(0);
    let mut was_trimmed = trim_string(call, "id", Field::CallId(index), trim)?;
    if was_trimmed {
        call.remove("id");
        call.remove("type");
    }
    let Some(mut function) = call.get::<Object>("function")? else { return Ok(!was_trimmed) };
    if trim_string(&mut function, "name", Field::CallName(index), trim)? {
        was_trimmed = true;
        if !has_text(&function, "name") {
            function.remove("name");
        }
    }
    was_trimmed |= trim_string(&mut function, "arguments", Field::CallArguments(index), trim)?;
    call.set("function", &function);
    Ok(!was_trimmed || has_text(call, "id") || has_text(&function, "name") || has_text(&function, "arguments"))
}

/// Returns whether anything was cut.
pub fn trim_string(object: &mut Object, name: &str, field: Field, trim: Trim) -> Result<bool, Garbled> {
    let Some(text) = object.get::<String>(name)?.filter(|text| !text.is_empty()) else { return Ok(false) };
    let cut = trim(field, &text);
    if cut > 0 {
        object.set(name, &&text[cut..]);
    }
    Ok(cut > 0)
}

fn has_text(object: &Object, name: &str) -> bool {
    object.raw(name).is_some_and(|text| text != r#""""#)
}

/// Cuts up to `most` tokens from the start of each list in `logprobs`. Returns how many were cut, and how many are left.
pub fn trim_logprobs(choice: &mut Object, most: usize) -> Result<(usize, usize), Garbled> {
    let Some(mut logprobs) = choice.get::<Object>("logprobs")? else { return Ok((0, 0)) };
    let lists =
        logprobs.0.iter().filter_map(|(name, list)| Some((name.clone(), serde_json::from_str(list.get()).ok()?)));
    let lists: Vec<(CompactString, Vec<Box<RawValue>>)> = lists.collect();
    let count = lists.iter().map(|(_, list)| list.len()).max().unwrap_or(0);
    let cut = count.min(most);
    if cut > 0 && cut == count {
        choice.clear("logprobs");
    } else if cut > 0 {
        for (name, list) in lists {
            logprobs.set(&name, &list.get(cut..).unwrap_or_default());
        }
        choice.set("logprobs", &logprobs);
    }
    Ok((cut, count - cut))
}
