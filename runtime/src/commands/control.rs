//! `lastword status`, `drain`, `undrain` and `shutdown`: a client of the admin routes.

mod tables;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde_json::Value;
use tables::summary;

use crate::{
    base::{
        client,
        flags::Remote,
        secret::{Address, ExposeSecret, Secret},
    },
    process::status::Status,
};

const POLL: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Control {
    client: reqwest::Client,
    base: Address,
    token: Option<Secret>,
}

/// What is to be drained: a worker, a gateway's pod, or with neither the whole server.
pub struct Part {
    pub worker: Option<usize>,
    pub pod: Option<String>,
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
        tables::print(&status);
        Ok(())
    }

    pub async fn drain(&self, part: &Part, wait: bool) -> Result<()> {
        let mut status = self.call(Method::POST, &part.drain_path(), Some(TIMEOUT)).await?;
        let mut shown = String::new();
        loop {
            let (line, state) = part.describe(&status);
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

    pub async fn undrain(&self, part: &Part) -> Result<()> {
        let status = self.call(Method::DELETE, &part.drain_path(), Some(TIMEOUT)).await?;
        println!("{}", part.describe(&status).0);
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

impl Part {
    fn drain_path(&self) -> String {
        let pod = self.pod.as_deref().map(|pod| format!("?pod={}", utf8_percent_encode(pod, NON_ALPHANUMERIC)));
        format!("/v1/drain{}", pod.or(self.worker.map(|worker| format!("?worker={worker}"))).unwrap_or_default())
    }

    /// A line about it, and its state.
    fn describe<'a>(&self, status: &'a Status) -> (String, &'a str) {
        if let Some(name) = &self.pod {
            return match status.pods.iter().find(|it| it.is_called(name)) {
                Some(it) if !it.taken_out => (format!("{name}: put back"), "ready"),
                Some(it) if it.running > 0 => (format!("{name}: taken out, {} still running", it.running), "draining"),
                _ => (format!("{name}: taken out"), "drained"),
            };
        }
        match self.worker.and_then(|worker| status.workers.get(worker)) {
            Some(it) => {
                (format!("worker {} ({}): {}", it.id, it.uuid.as_ref().unwrap_or(&it.device), it.state), &it.state)
            }
            None => (summary(status), &status.phase),
        }
    }
}
