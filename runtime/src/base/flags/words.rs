//! Splits a command line into flags and lone words, as vLLM's parser does, and writes it out as clap takes it.

use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub enum Word {
    Flag(Flag),
    Lone(String),
}

#[derive(Clone, Debug)]
pub struct Flag {
    /// With its dashes, and with no underscore.
    pub name: String,
    pub values: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    One,
    /// Every word up to the next flag.
    Several,
}

impl Flag {
    pub fn new(name: &str, value: impl ToString) -> Self {
        Self { name: name.into(), values: vec![value.to_string()] }
    }

    /// Once for each value, and joined to it, so that clap takes no value for a flag or a model.
    pub fn for_clap(&self) -> Vec<String> {
        match &self.values[..] {
            [] => vec![self.name.clone()],
            values => values.iter().map(|value| format!("{}={value}", self.name)).collect(),
        }
    }

    /// `--hf-overrides.a.b 2` is `--hf-overrides '{"a": {"b": 2}}'`.
    fn undotted(self) -> Self {
        let (Some((name, keys)), [text]) = (self.name.split_once('.'), &self.values[..]) else { return self };
        let value = serde_json::from_str(text).unwrap_or(Value::from(text.as_str()));
        Self::new(name, keys.rsplit('.').fold(value, |value, key| json!({key: value})))
    }
}

/// Also returns what is left from a `--` on.
pub fn split(mut words: &[String], takes: impl Fn(&str) -> Takes) -> (Vec<Word>, &[String]) {
    let mut line = Vec::new();
    while let Some((word, rest)) = words.split_first().filter(|(word, _)| *word != "--") {
        words = rest;
        if !is_flag(word) {
            line.push(Word::Lone(word.clone()));
            continue;
        }
        // A manifest may have a flag and its value in one item.
        let (name, joined) =
            word.split_once(['=', ' ']).map_or((word.as_str(), None), |(name, value)| (name, Some(value)));
        let (stem, keys) = name.split_at(name.find('.').unwrap_or(name.len()));
        let stem = stem.replace('_', "-");
        let following = match takes(&stem) {
            Takes::One if joined.is_none() => words.iter().take(1).take_while(|word| !word.starts_with("--")).count(),
            Takes::Several => words.iter().take_while(|word| !is_flag(word)).count(),
            Takes::One | Takes::Nothing => 0,
        };
        let values = joined.map(String::from).into_iter().chain(words[..following].iter().cloned()).collect();
        words = &words[following..];
        line.push(Word::Flag(Flag { name: stem + keys, values }.undotted()));
    }
    (line, words)
}

/// Short flags have up to three letters. A longer word with one dash is a value, as a random key can be.
fn is_flag(word: &str) -> bool {
    let name = word.split(['=', '.', ' ']).next().unwrap_or_default();
    word.starts_with("--") || (word.starts_with('-') && name.len() <= 4 && word.parse::<f64>().is_err())
}
