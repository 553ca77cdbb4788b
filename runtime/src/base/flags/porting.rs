//! Reads a server's command line, which may have been written for `vllm serve`.

use std::{env, ffi::OsString};

use clap::{Error, FromArgMatches, error::ErrorKind};

use super::{
    Cli, Command,
    values::secret,
    vllm::{self, Verdict},
    words::{self, Flag, Takes, Word},
};

const KEYS: &str = "--api-key";
const NAMES: &str = "--served-model-name";

/// A `serve` line with its flags told from its model.
struct Line {
    flags: Vec<Flag>,
    /// If no flag gives it.
    model: Option<String>,
}

pub fn parse(arguments: Vec<OsString>) -> Result<Cli, Error> {
    let mut definition = Cli::definition();
    definition.build();
    let texts: Option<Vec<String>> = arguments.iter().map(|word| word.to_str().map(String::from)).collect();
    match texts.as_deref() {
        Some([_, name, words @ ..]) if name == "serve" => serve(words, &definition),
        Some([_, name, words @ ..]) if name == "wrap" || name == "gateway" => {
            let command = subcommand(&definition, name);
            let (line, rest) = words::split(words, |flag| takes(command, flag).unwrap_or(Takes::Nothing));
            // clap would quote the word.
            let is_astray =
                |pair: &[Word]| matches!(pair, [Word::Flag(flag), Word::Lone(_)] if vllm::is_secret(&flag.name));
            if line.windows(2).any(is_astray) {
                return Err(refuse(
                    "a flag that takes one value has several. Join a list's items with commas alone".into(),
                ));
            }
            let written = line.into_iter().flat_map(|word| match word {
                Word::Flag(flag) => flag.for_clap(),
                Word::Lone(word) => vec![word],
            });
            by_clap(&definition, name, written.chain(rest.iter().cloned()))
        }
        _ => Cli::from_arg_matches(&definition.try_get_matches_from(arguments)?),
    }
}

fn serve(words: &[String], definition: &clap::Command) -> Result<Cli, Error> {
    let command = subcommand(definition, "serve");
    let (mut words, rest) = words::split(words, |flag| takes(command, flag).unwrap_or(vllm::takes(flag)));
    words.extend(rest.iter().skip(1).cloned().map(Word::Lone));
    let line = Line::new(words)?;
    let model = line.model.as_ref().or(flagged_model(&line.flags));
    let model = model.cloned().or(variable("--model"));
    let wrap = subcommand(definition, "wrap");
    let wrap_line = vllm::wrap_line(model.as_deref().unwrap_or("MODEL"), &line.flags, wrap);
    let with_vllm = format!("To run vLLM itself, and lose no request all the same:\n\n  {wrap_line}\n");

    let (ours, idle_flags) = translate(&line.flags, command, &with_vllm)?;
    let written = ours.iter().flat_map(Flag::for_clap).chain(["--".into()]).chain(line.model.clone());
    let mut cli = by_clap(definition, "serve", written).map_err(|error| {
        let text = error.to_string();
        let is_vllms = ["--load-format", "--quantization", "-parser"].iter().any(|flag| text.contains(flag));
        match text.strip_prefix("error: ").and_then(|text| text.split("\nFor more").next()) {
            Some(cause) if is_vllms && error.kind() == ErrorKind::InvalidValue => {
                refuse(format!("{cause}\n{with_vllm}"))
            }
            _ => error,
        }
    })?;
    if let Command::Serve(options) = &mut cli.command {
        options.model = options.positional_model.take().unwrap_or(options.model.clone()).trim().to_owned();
        if options.common.keys.api_keys.is_empty() {
            // As in vLLM, an empty one is none.
            options.common.keys.api_keys.extend(env::var("VLLM_API_KEY").ok().and_then(|key| secret(&key).ok()));
        }
        (options.wrap_line, options.idle_flags) = (vllm::wrap_line(&options.model, &line.flags, wrap), idle_flags);
    }
    Ok(cli)
}

/// Our own flags for these, and the names of those that change nothing.
fn translate(flags: &[Flag], command: &clap::Command, with_vllm: &str) -> Result<(Vec<Flag>, Vec<String>), Error> {
    let (mut ours, mut idle, mut faults) = (Vec::<Flag>::new(), Vec::new(), String::new());
    let mut needs_vllm = false;
    for flag in flags {
        let name = flag.name.as_str();
        let verdict = match name {
            "--max-model-len" if flag.values == ["auto"] || flag.values == ["-1"] => {
                Verdict::Cancels("--max-model-len")
            }
            _ if takes(command, name).is_some() => Verdict::Becomes(flag.clone()),
            _ => vllm::judge(flag),
        };
        match verdict {
            // The pod's true grace counts for more than vLLM's share of it.
            Verdict::Becomes(_) if name == "--shutdown-timeout" && is_given("--grace-period", flags) => {
                idle.push(name.into())
            }
            Verdict::Becomes(flag) => {
                // As in vLLM, a later list of names replaces an earlier one. The chart counts on it.
                ours.retain(|earlier| flag.name != NAMES || earlier.name != NAMES);
                ours.push(flag);
            }
            Verdict::Cancels(other) => ours.retain(|earlier| earlier.name != other),
            Verdict::Idle => idle.push(name.into()),
            Verdict::Advice(advice) => faults += &format!("\n  {name}: {advice}"),
            Verdict::NeedsVllm => {
                faults += &format!("\n  {name}{}", likely_meant(name, command).unwrap_or_default());
                needs_vllm = true;
            }
        }
    }
    if faults.is_empty() {
        return Ok((ours, idle));
    }
    let way_out = if needs_vllm { format!("\n\n{with_vllm}") } else { String::new() };
    Err(refuse(format!("`lastword serve` cannot do what these flags ask:{faults}{way_out}")))
}

impl Line {
    /// No error quotes a word, since it may be a secret.
    fn new(words: Vec<Word>) -> Result<Self, Error> {
        let (mut flags, mut lone, mut leads) = (Vec::new(), Vec::new(), false);
        for word in words {
            match word {
                Word::Flag(flag) => flags.push(flag),
                Word::Lone(word) => {
                    leads |= flags.is_empty();
                    lone.push(word);
                }
            }
        }
        if lone.len() > 1
            || lone.first().zip(flagged_model(&flags)).is_some_and(|(word, model)| !leads && word != model)
        {
            return Err(refuse("the model is named twice, or a flag that takes one value has several".into()));
        }
        let mut line = Self { flags, model: lone.pop() };
        if line.model.is_some() || is_given("--model", &line.flags) {
            return Ok(line);
        }
        // A flag that is not ours has taken every word after it.
        let mut foreign = line.flags.iter_mut().filter(|flag| ![KEYS, NAMES].contains(&&*flag.name));
        if let Some(flag) = foreign.find(|flag| matches!(&flag.values[..], [_, last] if is_like_model(last))) {
            line.model = flag.values.pop();
            return Ok(line);
        }
        if line.flags.iter().any(|flag| flag.name == KEYS && flag.values.len() > 1) {
            return Err(refuse(format!(
                "a word after {KEYS} could be a key or the model. Name the model first, or with --model: \
                 `lastword serve MODEL {KEYS} KEY KEY`"
            )));
        }
        // With the model named nowhere else, it is the one word that follows the first name.
        let mut lists = line.flags.iter_mut().filter(|flag| flag.name == NAMES && flag.values.len() > 1);
        match (lists.next(), lists.next()) {
            (None, _) => {}
            (Some(list), None) if list.values.len() == 2 => line.model = list.values.pop(),
            (Some(list), _) => {
                return Err(refuse(format!(
                    "name the model first, or with --model: any word after {} could be it",
                    list.name
                )));
            }
        }
        Ok(line)
    }
}

fn flagged_model(flags: &[Flag]) -> Option<&String> {
    flags.iter().rfind(|flag| flag.name == "--model").and_then(|flag| flag.values.first())
}

fn is_like_model(word: &str) -> bool {
    let id = word.trim_start_matches("https://huggingface.co/").trim_end_matches('/');
    id.split('/').count() == 2 && id.chars().all(|it| it.is_ascii_alphanumeric() || "-_./".contains(it))
}

fn is_given(name: &str, flags: &[Flag]) -> bool {
    flags.iter().any(|flag| flag.name == name) || variable(name).is_some()
}

fn variable(flag: &str) -> Option<String> {
    env::var(super::variable_of(flag)).ok().filter(|value| !value.is_empty())
}

/// `None` for a flag that is not the command's.
fn takes(command: &clap::Command, name: &str) -> Option<Takes> {
    let is_named = |arg: &&clap::Arg| {
        let mut longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        longs.any(|long| name.strip_prefix("--") == Some(long))
            || arg.get_short().is_some_and(|it| name == format!("-{it}"))
    };
    Some(match command.get_arguments().find(is_named)?.get_action().takes_values() {
        false => Takes::Nothing,
        true if [KEYS, NAMES].contains(&name) => Takes::Several,
        true => Takes::One,
    })
}

fn likely_meant(name: &str, command: &clap::Command) -> Option<String> {
    let mut ours = command.get_arguments().filter_map(clap::Arg::get_long);
    let near =
        ours.find(|long| strsim::damerau_levenshtein(long, name.trim_start_matches('-')) <= long.len() / 6 + 1)?;
    Some(format!(": did you mean --{near}?"))
}

fn by_clap(definition: &clap::Command, name: &str, words: impl Iterator<Item = String>) -> Result<Cli, Error> {
    let line = ["lastword", name].map(String::from).into_iter().chain(words);
    Cli::from_arg_matches(&definition.clone().try_get_matches_from(line)?)
}

fn subcommand<'a>(definition: &'a clap::Command, name: &str) -> &'a clap::Command {
    definition.find_subcommand(name).expect("it is one of ours")
}

fn refuse(message: String) -> Error {
    Error::raw(ErrorKind::ArgumentConflict, format!("{}\n", message.trim_end()))
}
