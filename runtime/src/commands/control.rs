//! `lastword status`, `drain`, `undrain` and `shutdown`: a client of the admin routes.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Method;
use serde_json::Value;

use crate::{
    base::{
        client,
        flags::Remote,
        secret::{Address, ExposeSecret, Secret},
    },
    process::board::Status,
    relay::upstream::Way,
};

const POLL: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Control {
    client: reqwest::Client,
    base: Address,
    token: Option<Secret>,
}

pub fn run(server: &Remote, command: impl AsyncFnOnce(&Control) -> Result<()>) -> Result<()> {
    let base = server.url.iter().flatten().next().cloned();
    let base = base.unwrap_or_else(|| Address::new(&format!("127.0.0.1:{}", server.admin_port)));
    let control = Control { client: client::builder(&base.shown).build()?, base, token: server.admin_token.clone() };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command(&control))
}

impl Control {
    pub async fn status(&self, json: bool) -> Result<()> {
        let status = self.call(Method::GET, "/v1/status", Some(TIMEOUT)).await?;
        if json {
            println!("{}", serde_json::to_string_pretty(&status)?);
            return Ok(());
        }
        println!("{}", summary(&status));
        let workers = status.workers.iter().map(|it| {
            let [uuid, kernels] = [&it.uuid, &it.kernels].map(|text| text.clone().unwrap_or_default());
            let pid = it.pid.map(|pid| pid.to_string()).unwrap_or_default();
            let [id, running, restarts] = [it.id, it.running, it.restarts as usize].map(|it| it.to_string());
            [id, it.device.clone(), it.state.clone(), pid, running, restarts, uuid, kernels]
        });
        print_table(["WORKER", "DEVICE", "STATE", "PID", "RUNNING", "RESTARTS", "UUID", "KERNELS"], workers);
        let pods = status.pods.iter().cloned().map(|it| {
            let [running, load] = [it.running, it.load].map(|it| it.to_string());
            let promise = it.promise.map(|promise| promise.into_str().into());
            let [engine, promise, model] = [it.engine, promise, it.model].map(Option::unwrap_or_default);
            let (passed, names) = (Way::list(&it.passed), it.names.join(","));
            [it.url, it.health, running, load, engine, promise, passed, model, names, it.reason]
        });
        let header = ["POD", "HEALTH", "RUNNING", "LOAD", "ENGINE", "PROMISE", "PASSED", "MODEL", "NAMES", "REASON"];
        print_table(header, pods);
        for it in status.pods.iter().filter(|it| !it.closed.is_empty()) {
            println!("\n{} has failed its trial of: {}", it.url.replace(char::is_control, "?"), Way::list(&it.closed));
        }
        let is_served = |name: &&String| status.pods.iter().any(|it| it.health == "ready" && it.names.contains(name));
        for name in status.models.iter().filter(|name| status.held.is_some() && !is_served(name)) {
            println!("\nNo ready pod has the model {name:?}.");
        }
        for it in &status.workers {
            if let Some(reason) = &it.step_down {
                println!("\nWorker {} stepped down: {reason}", it.id);
            }
        }
        Ok(())
    }

    pub async fn drain(&self, worker: Option<usize>, wait: bool) -> Result<()> {
        let mut status = self.call(Method::POST, &drain_path(worker), Some(TIMEOUT)).await?;
        let mut shown = String::new();
        loop {
            let (line, state) = describe(&status, worker);
            if line != shown {
                println!("{line}");
            }
            if !wait || state == "drained" {
                return Ok(());
            }
            ensure!(!["serving", "loading", "starting", "ready"].contains(&state), "the drain was undone");
            ensure!(status.shutdown.is_none(), "a shutdown has taken over");
            shown = line;
            tokio::time::sleep(POLL).await;
            status = self.call(Method::GET, "/v1/status", Some(TIMEOUT)).await?;
        }
    }

    pub async fn undrain(&self, worker: Option<usize>) -> Result<()> {
        let status = self.call(Method::DELETE, &drain_path(worker), Some(TIMEOUT)).await?;
        println!("{}", describe(&status, worker).0);
        Ok(())
    }

    pub async fn shut_down(&self) -> Result<()> {
        println!("{}", summary(&self.call(Method::POST, "/v1/shutdown", Some(TIMEOUT)).await?));
        Ok(())
    }

    /// The server bounds this wait by its own grace period.
    pub async fn terminate(&self) -> Result<()> {
        println!("{}", summary(&self.call(Method::POST, "/v1/shutdown?terminating=true", None).await?));
        Ok(())
    }

    async fn call(&self, method: Method, path: &str, timeout: Option<Duration>) -> Result<Status> {
        let mut request = self.client.request(method, self.base.join(path));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.expose_secret());
        }
        if let Some(timeout) = timeout {
            request = request.timeout(timeout);
        }
        let response = request.send().await.map_err(reqwest::Error::without_url);
        let response = response.with_context(|| format!("no lastword answers at {}", self.base))?;
        let code = response.status();
        let body: Value = response.json().await.with_context(|| format!("{} is not lastword ({code})", self.base))?;
        if let Some(message) = body["error"]["message"].as_str() {
            bail!("{message}");
        }
        serde_json::from_value(body).context("the server has done as asked, and its status is that of another release")
    }
}

fn drain_path(worker: Option<usize>) -> String {
    worker.map_or("/v1/drain".into(), |worker| format!("/v1/drain?worker={worker}"))
}

/// A line about the worker or else the whole server, and its state.
fn describe(status: &Status, worker: Option<usize>) -> (String, &str) {
    match worker.and_then(|worker| status.workers.get(worker)) {
        Some(it) => (format!("worker {} ({}): {}", it.id, it.uuid.as_ref().unwrap_or(&it.device), it.state), &it.state),
        None => (summary(status), &status.phase),
    }
}

fn summary(status: &Status) -> String {
    let ready = if status.ready { "ready" } else { "not ready" };
    let clock = status.shutdown.as_ref().map_or(String::new(), |clock| {
        format!(", {:.1} s into a shutdown whose deadline is {:.1} s", clock.elapsed_seconds, clock.deadline_seconds)
    });
    let pods =
        status.held.map_or(String::new(), |held| match status.pods.iter().filter(|it| it.health == "ready").count() {
            0 => format!(", {held} held. NO POD IS READY"),
            ready => format!(", {held} held, {ready} of {} pods ready", status.pods.len()),
        });
    format!("{}: {ready}, {} in flight, {} queued{clock}{pods}", status.phase, status.in_flight, status.queued)
}

/// A pod chooses its own names, so nothing in a cell may steer the terminal.
fn print_table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let shown = |cell: String| if cell.is_empty() { "-".into() } else { cell.replace(char::is_control, "?") };
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).map(|row| row.map(shown)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0) + 2;
    let widths: [usize; N] = std::array::from_fn(width);
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect::<String>();
    if rows.len() > 1 {
        println!("\n{}", rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n"));
    }
}
