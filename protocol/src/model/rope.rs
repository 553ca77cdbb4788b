//! How a config describes its rotary position embeddings.

use std::f64::consts::TAU;

use serde_json::{Map, Value};

use super::Raw;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
    /// Between the pairs `ramp.0` and `ramp.1`, a rate goes from its own to that over `factor`.
    Yarn {
        factor: f64,
        ramp: (f64, f64),
        attention_factor: f64,
        original_context: f64,
    },
}

/// transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`. Checkpoints have either.
pub(super) fn read(raw: &Raw, head_dim: usize) -> Result<(f64, RopeScaling), String> {
    let mut given = raw.rope_parameters.clone().unwrap_or_default();
    given.extend(raw.rope_scaling.clone().unwrap_or_default());
    let number = |name: &str| {
        let value = given.get(name).and_then(Value::as_f64).filter(|value| *value > 0.0);
        value.ok_or(format!("rope_scaling needs a positive number for {name}"))
    };
    if number("partial_rotary_factor").ok().or(raw.partial_rotary_factor).is_some_and(|factor| factor != 1.0) {
        return Err("partial_rotary_factor is not supported".into());
    }
    if given.values().any(Value::is_object) {
        return Err("rope_parameters that differ between layers are not supported".into());
    }
    let theta = if given.contains_key("rope_theta") { number("rope_theta")? } else { raw.rope_theta.unwrap_or(1e4) };
    let scaling = match given.get("rope_type").or(given.get("type")).and_then(Value::as_str).unwrap_or("default") {
        "default" => RopeScaling::None,
        "linear" => RopeScaling::Linear { factor: number("factor")? },
        "llama3" => RopeScaling::Llama3 {
            factor: number("factor")?,
            low: number("low_freq_factor")?,
            high: number("high_freq_factor")?,
            original_context: number("original_max_position_embeddings")?,
        },
        "yarn" => {
            let context = raw.max_position_embeddings as f64;
            let original_context = number("original_max_position_embeddings").unwrap_or(context);
            let factor =
                if given.get("factor") == Some(&Value::Null) { context / original_context } else { number("factor")? };
            // The pair that turns so many times over the original context.
            let pair = |turns: f64| head_dim as f64 * (original_context / (turns * TAU)).ln() / (2.0 * theta.ln());
            let (low, high) = (pair(number("beta_fast").unwrap_or(32.0)), pair(number("beta_slow").unwrap_or(1.0)));
            let (low, high) =
                if given.get("truncate") == Some(&false.into()) { (low, high) } else { (low.floor(), high.ceil()) };
            let gain = |weight: f64| 1.0 + 0.1 * weight * factor.ln().max(0.0);
            let weighted = number("mscale").and_then(|own| Ok(gain(own) / gain(number("mscale_all_dim")?)));
            let attention_factor = number("attention_factor").or(weighted).unwrap_or(gain(1.0));
            let (low, high) = (low.max(0.0), high.min(head_dim as f64 - 1.0));
            let ramp = (low, if low == high { high + 0.001 } else { high });
            RopeScaling::Yarn { factor, ramp, attention_factor, original_context }
        }
        other => {
            return Err(format!(
                "rope_scaling with rope_type {other:?} is not supported, only linear, llama3 and yarn"
            ));
        }
    };
    if theta > 0.0 { Ok((theta, scaling)) } else { Err("rope_theta must be positive".into()) }
}

/// An override in either style must replace what the config says in the other, and keep its base.
pub(super) fn make_way_for(overrides: &Map<String, Value>, config: &mut Map<String, Value>) {
    let parameters = config.get_mut("rope_parameters").and_then(Value::as_object_mut);
    if let Some(theta) = parameters.and_then(|parameters| parameters.remove("rope_theta")) {
        config.insert("rope_theta".into(), theta);
    }
    let styles = ["rope_parameters", "rope_scaling"];
    if styles.iter().any(|style| overrides.contains_key(*style)) {
        config.retain(|name, _| !styles.contains(&name.as_str()));
    }
}
