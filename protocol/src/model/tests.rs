use serde_json::json;

use super::*;

fn parse(changes: Value) -> Result<ModelConfig, String> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 100, "hidden_size": 64, "intermediate_size": 128,
        "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&config)
}

#[test]
fn what_is_unsupported_is_refused_by_name() {
    for (name, value) in [
        ("model_type", json!("gemma")),
        ("architectures", json!(["LlamaForSequenceClassification"])),
        ("quantization_config", json!({"bits": 4})),
        ("hidden_act", json!("gelu")),
        ("rope_scaling", json!({"type": "longrope", "factor": 4})),
        ("partial_rotary_factor", json!(0.5)),
        ("hidden_size", json!("64")),
        ("num_key_value_heads", json!(0)),
    ] {
        let error = parse(json!({name: value})).unwrap_err();
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn both_spellings_of_rope_give_one_config() {
    let old = parse(json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}})).unwrap();
    let new = parse(json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500_000}}));
    assert_eq!((old.rope_theta, old.rope_scaling), (5e5, RopeScaling::Linear { factor: 2.0 }));
    assert_eq!(new, Ok(old));
}

#[test]
fn an_override_in_either_spelling_replaces_the_scaling_and_keeps_the_base() {
    let linear = json!({"rope_type": "linear", "factor": 2});
    let old = json!({"rope_theta": 5e5, "rope_scaling": linear});
    let new = json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 5e5}});
    for (mut config, name) in [(old, "rope_parameters"), (new, "rope_scaling")] {
        apply_overrides(&mut config, json!({name: {"type": "yarn", "factor": 4}}).as_object().unwrap());
        let config = parse(config).unwrap();
        assert_eq!((config.rope_theta, config.context, config.longest_context()), (5e5, 512, 2048));
    }
}

#[test]
fn each_family_has_its_own_rule_for_sliding_windows() {
    let windows = |changes| parse(changes).unwrap().windows;
    assert_eq!(windows(json!({"model_type": "mistral"})), [Some(4096); 2]);
    assert_eq!(windows(json!({"model_type": "mistral", "sliding_window": null})), [None; 2]);
    assert_eq!(windows(json!({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0})), [None; 2]);
    let upper = json!({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": true, "max_window_layers": 1});
    assert_eq!(windows(upper), [None, Some(8)]);
}
