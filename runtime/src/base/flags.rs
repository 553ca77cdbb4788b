//! The command line. Every flag also reads `LASTWORD_<FLAG>`.

mod common;
mod porting;
mod serve;
mod trials;
mod values;
mod vllm;
mod words;

use std::{env, path::PathBuf, time::Duration};

use clap::{
    Arg, ArgAction, ArgGroup, Args, CommandFactory, Parser, Subcommand, ValueEnum, builder::BoolishValueParser,
};
pub use common::{ClientCertificates, Common, Cors, Keys, LogFormat, StoreOptions, Tls};
use lastword_protocol::Device;
pub use serve::{LoadFormat, Quantization, ReasoningParser, Serve, ToolCallParser};
pub use trials::{Strictness, Trials};
pub use values::Allowed;
use values::{Addresses, at_least, device_groups, duration, name, path, route, secret};

use super::secret::{Address, Secret};

/// An LLM server that loses no request when its GPU, worker or pod goes away
#[derive(Parser)]
#[command(name = "lastword", version, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Serve a model over OpenAI's API
    Serve(Box<Serve>),
    /// Run another engine, such as vLLM, and lose no request when it crashes, hangs or is shut down
    Wrap(Box<Wrap>),
    /// Stand in front of servers, and continue each answer on another when its own goes away
    Gateway(Box<Gateway>),
    /// Stream an answer through a gateway while its servers are killed, and compare it with an undisturbed one
    Demo(Demo),
    /// Show the phase, the workers and the requests in flight
    Status {
        #[command(flatten)]
        server: Remote,
        /// Print the server's JSON
        #[arg(long)]
        json: bool,
    },
    /// Take the server, one worker or one of a gateway's pods out of service without losing a request
    Drain {
        #[command(flatten)]
        server: Remote,
        /// Drain only this worker, and move its requests to the others
        #[arg(long, value_name = "N")]
        worker: Option<usize>,
        /// At a gateway: take this pod out, by its name or address, and move its requests to the others
        #[arg(long, value_name = "POD", conflicts_with = "worker")]
        pod: Option<String>,
        /// Show progress until the drain is over
        #[arg(long)]
        wait: bool,
        /// For a preStop hook: begin a shutdown, and return when admission has closed
        #[arg(long, conflicts_with_all = ["worker", "pod", "wait"])]
        terminating: bool,
    },
    /// Undo a drain
    Undrain {
        #[command(flatten)]
        server: Remote,
        /// Bring this worker back
        #[arg(long, value_name = "N")]
        worker: Option<usize>,
        /// At a gateway: put this pod back
        #[arg(long, value_name = "POD", conflicts_with = "worker")]
        pod: Option<String>,
    },
    /// Begin a shutdown, as SIGTERM does
    Shutdown {
        #[command(flatten)]
        server: Remote,
    },
    /// Write the plug-ins into a folder, to be put on the PYTHONPATH of an engine that does not run under `wrap`
    #[command(visible_alias = "sglang-plugin")]
    VllmPlugin { folder: PathBuf },
    #[command(hide = true)]
    Keep {
        with_plugin: String,
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    #[command(hide = true)]
    TryGrammar { vocab_size: usize },
    /// Print a script that completes lastword's commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
#[command(args_override_self = true, group = ArgGroup::new("pods").required(true).args(["backends", "service"]))]
pub struct Gateway {
    /// The servers' API ports
    #[arg(long, value_name = "URL,URL", value_parser = Addresses, hide_env_values = true)]
    pub backends: Vec<AddressList>,
    /// Kubernetes Services, whose EndpointSlices list the servers. PORT is a name or a number
    #[arg(long, value_name = "NAMESPACE/NAME[:PORT],...", action = ArgAction::Set, value_delimiter = ',', value_parser = name)]
    pub service: Vec<String>,
    /// Whether each address is a router or a balancer, with many pods behind it
    #[arg(long, value_enum, default_value_t = Pools::Auto, num_args = 0..=1, default_missing_value = "yes")]
    pub pools: Pools,
    /// Models to list, and to hold requests for, even if no server has been seen with them
    #[arg(long, value_name = "NAME,NAME", value_delimiter = ',', value_parser = name)]
    pub served_model_name: Vec<String>,
    /// How long a request may wait for a ready pod
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    pub hold_timeout: Duration,
    /// The most new requests of one key's name that wait for a ready pod; more get 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_held: u32,
    /// How often in a row a request that gets no token is moved off a pod that died, before it can be given up
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub max_moves: u32,
    /// How many streams from draining pods one pod prefills at a time. With 0 they move only when handed back
    #[arg(long, value_name = "N", default_value_t = 4)]
    pub moves_at_once: u16,
    /// The requests of a pod that gives no sign of life for this long are started on another too
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = at_least(Duration::from_millis(100)))]
    pub silence_timeout: Duration,
    /// An answer that gets no token for this long is offered to another pod. A first token may take four times that
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = at_least(Duration::from_millis(100)))]
    pub token_timeout: Duration,
    /// Let a begun answer whose weights are gone for good go on with their successor, if that has the same tokenizer
    #[arg(long)]
    pub continue_on_new_weights: bool,
    #[command(flatten)]
    pub trials: Trials,
    #[command(flatten)]
    pub other_servers: OtherServers,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Pools {
    Auto,
    #[value(alias = "true", alias = "1")]
    Yes,
    #[value(alias = "false", alias = "0")]
    No,
}

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Wrap {
    /// One process for each, such as cuda:0,cuda:1 or cpu,cpu. With cuda:0+cuda:1, one process gets both. With auto
    /// there is one process, which sees every GPU
    #[arg(long, default_value = "auto", value_parser = device_groups)]
    pub devices: DeviceGroups,
    /// Any text. An answer moves only between servers where it is the same. Weights are told apart without it too
    #[arg(long, value_name = "TEXT")]
    pub model_version: Option<String>,
    /// The model's version in words, for status [default: its source and version]
    #[arg(long, value_name = "TEXT")]
    pub model_label: Option<String>,
    /// Serve gRPC here, and pass its calls to the engine's {grpc_port}
    #[arg(long, value_name = "PORT")]
    pub grpc_port: Option<u16>,
    /// Do not give vLLM or SGLang the plug-in
    #[arg(long)]
    pub no_plugin: bool,
    /// How long a request may wait for the engine to come back
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = duration)]
    pub hold_timeout: Duration,
    /// The most new requests of one key's name that wait for that; more get 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_queue: usize,
    /// An engine that is unready, or gives nobody a token, for this long is restarted. A first token may take four times that
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = at_least(Duration::from_millis(100)))]
    pub stall_timeout: Duration,
    /// An engine that is not ready after this long has failed to start
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = at_least(Duration::from_millis(100)))]
    pub start_timeout: Duration,
    /// How long an engine with no request left has from SIGTERM to SIGKILL, if the grace allows
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub stop_timeout: Duration,
    #[command(flatten)]
    pub trials: Trials,
    #[command(flatten)]
    pub other_servers: OtherServers,
    #[command(flatten)]
    pub common: Common,
    /// The engine's command. {port} in it becomes a free port, and so do {grpc_port} and {metrics_port}
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

#[derive(Args)]
pub struct Demo {
    /// A Hugging Face model id or a folder [default: a stand-in that needs no download]
    #[arg(long, value_name = "HUB_ID|DIR")]
    pub model: Option<String>,
    /// The same as --model
    #[arg(value_name = "MODEL")]
    pub positional_model: Option<String>,
    /// For each of the two servers [default: cpu, or sim:25ms with no model]
    #[arg(long)]
    pub devices: Option<String>,
}

/// For a server of a kind that lastword does not know.
#[derive(Args)]
pub struct OtherServers {
    /// A path that answers 2xx when the server is ready. If there are several, all must
    #[arg(long, value_name = "PATH", value_delimiter = ',', value_parser = path)]
    pub ready_path: Vec<String>,
    /// One more route to pass on, such as /predict or /api/*
    #[arg(long, value_name = "PATH", value_delimiter = ',', value_parser = route)]
    pub pass_route: Vec<String>,
    /// Always choose the least full server, and not the one that has a conversation's start cached
    #[arg(long)]
    pub no_affinity: bool,
}

#[derive(Args)]
pub struct Remote {
    /// The server's admin port on this machine
    #[arg(long, value_name = "PORT", default_value_t = 8001)]
    pub admin_port: u16,
    /// Reach a server through its API port instead, with --admin-token
    #[arg(long, value_parser = Addresses, hide_env_values = true)]
    pub url: Option<AddressList>,
    /// The server's admin token
    #[arg(long, value_name = "TOKEN", value_parser = secret, hide_env_values = true)]
    pub admin_token: Option<Secret>,
}

/// Under this name clap takes the list for one value.
type AddressList = Vec<Address>;

/// Empty for `auto`.
#[derive(Clone)]
pub struct Devices(pub Vec<Device>);

/// The GPUs of each process, by their numbers. Empty for `auto`.
#[derive(Clone)]
pub struct DeviceGroups(pub Vec<Vec<usize>>);

impl Cli {
    pub fn definition() -> clap::Command {
        Self::command().mut_subcommands(|command| command.mut_args(with_variable))
    }

    pub fn read() -> Self {
        porting::parse(env::args_os().collect()).unwrap_or_else(|error| error.exit())
    }
}

fn variable_of(flag: &str) -> String {
    format!("LASTWORD_{}", flag.trim_start_matches('-').to_uppercase().replace('-', "_"))
}

fn with_variable(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else { return arg };
    let name = variable_of(flag);
    // A Service named `lastword` makes the kubelet set LASTWORD_PORT=tcp://... An empty key is not passed over, since
    // that would open the server in silence.
    let guards = arg.is_hide_env_values_set() && !["backends", "url"].contains(&flag);
    let foreign = |value: String| value.starts_with("tcp://") || (value.is_empty() && !guards);
    match arg.get_action() {
        _ if env::var(&name).is_ok_and(foreign) => arg,
        ArgAction::SetTrue => arg.env(name).value_parser(BoolishValueParser::new()),
        _ => arg.env(name).ignore_case(true),
    }
}
