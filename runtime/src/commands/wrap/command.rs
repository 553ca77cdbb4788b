//! The engine's command: what it says about the engine, and what each process of it is started with.

use std::{env, fs, io, path::Path};

use super::port::Port;
use crate::{
    base::{flags, secret::Secret},
    native::actors::card_name,
};

const PORT: &str = "{port}";
const METRICS_PORT: &str = "{metrics_port}";
const GRPC_PORT: &str = "{grpc_port}";

pub struct Command {
    words: Vec<String>,
    groups: Vec<Vec<usize>>,
}

/// The command for one start.
pub struct Launch {
    pub words: Vec<String>,
    /// For `CUDA_VISIBLE_DEVICES`, unless that is to stay as it is.
    pub cards: Option<String>,
    pub port: u16,
    pub grpc_port: Option<u16>,
    pub metrics_url: String,
    /// To be kept for as long as the process lives.
    pub reserved: [Port; 3],
}

impl Command {
    pub fn new(options: &flags::Wrap) -> Result<Self, String> {
        let mut command = Self { words: options.command.clone(), groups: options.devices.0.clone() };
        if options.grpc_port.is_some() && !command.mentions(GRPC_PORT) {
            return Err(format!(
                "--grpc-port needs {GRPC_PORT} in the command, where the engine takes its gRPC port, as in `--grpc-port {GRPC_PORT}`"
            ));
        }
        if command.takes_host_and_port() {
            if command.flag("--ssl-certfile").or(command.flag("--ssl_certfile")).is_some() {
                return Err(
                    "lastword calls the engine over plain HTTP on loopback: move the --ssl flags before the `--`"
                        .into(),
                );
            }
            // The last of a flag wins, so a manifest's own `--host 0.0.0.0 --port 8000` can stay.
            command.words.extend(["--host", "127.0.0.1"].map(String::from));
            if !command.mentions(PORT) {
                command.words.extend(["--port", PORT].map(String::from));
            }
        }
        if !command.mentions(PORT) {
            return Err(format!(
                "the command has no {PORT}. Put it where the engine takes its HTTP port, as in `--port {PORT}`, and \
                 lastword will give each process a free one"
            ));
        }
        match command.groups.iter().flatten().find(|&&index| card_name(index).is_empty()) {
            Some(index) => Err(format!("--devices has cuda:{index}, but CUDA_VISIBLE_DEVICES lists fewer GPUs")),
            None => Ok(command),
        }
    }

    pub fn processes(&self) -> usize {
        self.groups.len().max(1)
    }

    pub fn device_name(&self, process: usize) -> String {
        match self.groups.get(process) {
            None => "all".into(),
            Some(cards) if cards.is_empty() => "cpu".into(),
            Some(cards) => cards.iter().map(|index| format!("cuda:{index}")).collect::<Vec<_>>().join("+"),
        }
    }

    pub fn launch(&self, process: usize) -> io::Result<Launch> {
        let reserved = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
        let [port, metrics, grpc] = reserved.each_ref().map(|port| port.number.to_string());
        let fill = |word: &String| word.replace(PORT, &port).replace(METRICS_PORT, &metrics).replace(GRPC_PORT, &grpc);
        let cards = self.groups.get(process).map(|cards| cards.iter().copied().map(card_name).collect::<Vec<_>>());
        Ok(Launch {
            words: self.words.iter().map(fill).collect(),
            // Not empty for none: vLLM takes that for a Ray worker that will get its GPU later, and then crashes.
            cards: cards.map(|cards| if cards.is_empty() { "-1".into() } else { cards.join(",") }),
            port: reserved[0].number,
            grpc_port: self.mentions(GRPC_PORT).then_some(reserved[2].number),
            metrics_url: format!(
                "http://127.0.0.1:{}/metrics",
                if self.mentions(METRICS_PORT) { &metrics } else { &port }
            ),
            reserved,
        })
    }

    /// The engine does not report it.
    pub fn revision(&self) -> Option<&str> {
        self.flag("--revision")
    }

    pub fn has_random_weights(&self) -> bool {
        self.flag("--load-format").or(self.flag("--load_format")).is_some_and(|it| it.eq_ignore_ascii_case("dummy"))
    }

    pub fn api_key(&self) -> Option<Secret> {
        let from_environment = || ["VLLM_API_KEY", "LLAMA_API_KEY"].into_iter().find_map(|name| env::var(name).ok());
        let key = self.flag("--api-key").or(self.flag("--api_key")).map(String::from).or_else(from_environment);
        key.filter(|key| !key.is_empty()).map(Into::into)
    }

    /// TensorFlow Serving has a status only for each model, by name. Every other known engine can be asked as it is.
    pub fn ready_paths(&self) -> Vec<String> {
        if self.flag("--rest_api_port").is_none() {
            return Vec::new();
        }
        let names = match self.flag("--model_config_file") {
            Some(path) => model_names(&fs::read_to_string(path).unwrap_or_default()),
            // The image's entry point passes the variable on.
            None => vec![
                self.flag("--model_name").map(String::from).or(env::var("MODEL_NAME").ok()).unwrap_or("default".into()),
            ],
        };
        names.iter().map(|name| format!("/v1/models/{name}")).collect()
    }

    /// vLLM and SGLang, by either of the ways to start each.
    fn takes_host_and_port(&self) -> bool {
        let is_engine = |word: &String| ["vllm", "sglang"].iter().any(|name| Path::new(word).ends_with(name));
        let modules = ["vllm.entrypoints.openai.api_server", "sglang.launch_server"];
        self.words.windows(2).any(|pair| is_engine(&pair[0]) && pair[1] == "serve")
            || self.words.iter().any(|word| modules.contains(&word.as_str()))
    }

    fn mentions(&self, placeholder: &str) -> bool {
        self.words.iter().any(|word| word.contains(placeholder))
    }

    /// The last value of a flag, written either way.
    pub fn flag(&self, name: &str) -> Option<&str> {
        self.words.iter().enumerate().rev().find_map(|(at, word)| match word.strip_prefix(name)? {
            "" => self.words.get(at + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        })
    }
}

/// From the `name: "..."` entries of a config in protobuf's text format.
fn model_names(config: &str) -> Vec<String> {
    let text: String = config.lines().filter_map(|line| line.split('#').next()).collect::<Vec<_>>().join(" ");
    let parts: Vec<_> = text.split(['"', '\'']).collect();
    let is_name =
        |before: &str| before.trim_end_matches([':', ' ', '\t']).rsplit([' ', '\t', '{', ',']).next() == Some("name");
    parts.chunks_exact(2).filter(|pair| is_name(pair[0])).map(|pair| pair[1].into()).collect()
}
