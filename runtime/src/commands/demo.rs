//! `lastword demo`: an answer streams through a gateway while its servers are killed, and is compared with an
//! undisturbed one.

mod process;

use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use lastword_protocol::sse;
use nix::sys::signal::Signal;
use process::Process;
use serde_json::{Value, json};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use crate::{
    base::{client, flags},
    process::status::Status,
};

const TOKENS: usize = 200;
const PROMPT: &str = "Tell me a long story about a lighthouse keeper.";
const SIM: &str = "sim:25ms";
/// Each comes once this many pieces of the answer have, and the last has moved it.
const FAULTS: [(usize, Disruption); 3] =
    [(30, Disruption::Terminate), (90, Disruption::Kill), (140, Disruption::KillAll)];
const NAMES: [&str; 2] = ["A", "B"];
const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Disruption {
    Terminate,
    Kill,
    KillAll,
}

struct Demo {
    client: reqwest::Client,
    servers: [Process; 2],
    gateway: Process,
}

struct Completion {
    response: reqwest::Response,
    events: sse::Reader,
}

pub fn run(options: flags::Demo) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let [interrupt, terminate, hang_up] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
        let (mut interrupt, mut terminate, mut hang_up) = (interrupt?, terminate?, hang_up?);
        // Returning kills the servers, which dying of the signal would not.
        tokio::select! {
            result = show(options) => return result,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hang_up.recv() => {}
        }
        bail!("the demo was interrupted")
    })
}

async fn show(options: flags::Demo) -> Result<()> {
    let mut demo = Demo::start(options).await?;
    say("Asking once, with nothing in the way.\n")?;
    let (mut answer, mut undisturbed) = (demo.ask().await?, String::new());
    while let Some(piece) = answer.next().await? {
        undisturbed += &piece;
    }
    demo.gateway.wait_for("Request ended").await?;

    say(&format!("Asking again, with the same seed: {PROMPT}\n\n"))?;
    let text = demo.ask_under_fire().await?;
    let line = demo.gateway.wait_for("Request ended").await?;
    let mut moves = line["moved_from"].as_str().context("the answer ended before it could be moved")?.to_owned();
    for (server, name) in demo.servers.iter().zip(NAMES) {
        moves = moves.replace(&format!("{} ", server.api), &format!("server {name} "));
    }
    say(&format!("\n\nThe gateway's log says that it moved from\n  {}\n", moves.replace("; ", "\n  ")))?;
    ensure!(text == undisturbed, "the answer differs from the undisturbed one, which was: {undisturbed}");
    say(&format!("All {} tokens came on one connection, and equal the undisturbed answer.\n", line["output_tokens"]))
}

impl Demo {
    async fn start(options: flags::Demo) -> Result<Self> {
        let model = options.positional_model.or(options.model);
        let devices = options.devices.unwrap_or(if model.is_some() { "cpu" } else { SIM }.into());
        let model = model.unwrap_or("sim".into());
        say(&format!("Starting two servers of {model} on {devices}, and a gateway in front of them.\n"))?;
        // The two may share a GPU.
        let (model, devices) = (format!("--model={model}"), format!("--devices={devices}"));
        let serve = ["serve", &model, &devices, "--gpu-memory-utilization=0.4", "--max-model-len=1024"];
        let start = async || {
            let mut server = Process::start(&serve).await?;
            server.wait_for("Worker ready").await.map(|_| server)
        };
        // In turn, so that only one downloads the model.
        let servers = [start().await?, start().await?];
        let gateway =
            Process::start(&["gateway", &format!("--backends={},{}", servers[0].api, servers[1].api)]).await?;
        let demo = Self { client: client::builder(&gateway.api).build()?, servers, gateway };
        while demo.status(&demo.gateway).await?.pods.iter().filter(|pod| pod.health == "ready").count() < NAMES.len() {
            sleep(POLL).await;
        }
        Ok(demo)
    }

    async fn ask(&self) -> Result<Completion> {
        let messages = json!([{"role": "user", "content": PROMPT}]);
        let body = json!({"messages": messages, "seed": 7, "temperature": 0.7, "min_tokens": TOKENS, "max_tokens": TOKENS, "stream": true});
        let response = self.client.post(format!("{}/v1/chat/completions", self.gateway.api)).json(&body).send().await?;
        if !response.status().is_success() {
            bail!("the request was refused: {}", response.json::<Value>().await?["error"]["message"]);
        }
        Ok(Completion { response, events: sse::Reader::default() })
    }

    async fn ask_under_fire(&mut self) -> Result<String> {
        let (mut answer, mut text, mut faults) = (self.ask().await?, String::new(), FAULTS.into_iter().peekable());
        let (mut pieces, mut last_at, mut moves_before_fault) = (0, Instant::now(), None);
        loop {
            for server in &mut self.servers {
                server.restart_if_gone().await?;
            }
            let Ok(next) = timeout(POLL, answer.next()).await else { continue };
            let Some(piece) = next? else { return Ok(text) };
            let pause = std::mem::replace(&mut last_at, Instant::now()).elapsed();
            if let Some(before) = moves_before_fault
                && self.moves().await? > before
                && let Some(holder) = self.holder().await
            {
                mark(&format!("moved to server {}, after a pause of {} ms", NAMES[holder], pause.as_millis()))?;
                moves_before_fault = None;
            }
            say(&piece.replace(|it: char| it.is_control() && it != '\n', " "))?;
            (text, pieces) = (text + &piece, pieces + 1);
            if moves_before_fault.is_none()
                && let Some((_, fault)) = faults.next_if(|(due, _)| pieces >= *due)
                && let Some(holder) = self.holder().await
            {
                moves_before_fault = Some(self.moves().await?);
                self.strike(fault, holder)?;
            }
        }
    }

    fn strike(&self, fault: Disruption, holder: usize) -> Result<()> {
        let (name, server) = (NAMES[holder], &self.servers[holder]);
        match fault {
            Disruption::Terminate => mark(&format!("SIGTERM to server {name}")).and(server.signal(Signal::SIGTERM)),
            Disruption::Kill => mark(&format!("kill -9 of server {name}")).and(server.signal(Signal::SIGKILL)),
            Disruption::KillAll => {
                mark("kill -9 of both servers")?;
                self.servers.iter().try_for_each(|server| server.signal(Signal::SIGKILL))
            }
        }
    }

    /// The server that is in service and has the answer.
    async fn holder(&self) -> Option<usize> {
        for (at, server) in self.servers.iter().enumerate() {
            if self.status(server).await.is_ok_and(|status| status.ready && status.in_flight > 0) {
                return Some(at);
            }
        }
        None
    }

    async fn moves(&self) -> Result<u64> {
        let page = self.client.get(format!("{}/metrics", self.gateway.admin)).send().await?.text().await?;
        let (_, families) = nom_openmetrics::parser::prometheus(&page).ok().context("the metrics cannot be read")?;
        let samples = families.iter().flat_map(|family| &family.samples);
        Ok(samples.filter(|it| it.name() == "lastword_moves_total").map(|it| it.number() as u64).sum())
    }

    async fn status(&self, of: &Process) -> Result<Status> {
        Ok(self.client.get(format!("{}/v1/status", of.admin)).send().await?.json().await?)
    }
}

impl Completion {
    /// `None` once it is whole. It may be cancelled with no loss.
    async fn next(&mut self) -> Result<Option<String>> {
        loop {
            let Some(event) = self.events.next_event() else {
                self.events.push(&self.response.chunk().await?.context("the stream was cut")?);
                continue;
            };
            let Some(data) = event.get("data").filter(|data| data != "[DONE]") else { return Ok(None) };
            let chunk: Value = serde_json::from_slice(&data)?;
            ensure!(chunk["error"].is_null(), "the answer was lost: {}", chunk["error"]["message"]);
            let delta = &chunk["choices"][0]["delta"];
            return Ok(Some(["reasoning", "content"].iter().filter_map(|part| delta[part].as_str()).collect()));
        }
    }
}

fn say(text: &str) -> Result<()> {
    let mut out = io::stdout();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

fn mark(text: &str) -> Result<()> {
    let (on, off) = if io::stdout().is_terminal() { ("\x1b[1;33m", "\x1b[0m") } else { ("", "") };
    say(&format!(" {on}[{text}]{off}"))
}
