//! One of the demo's servers, or its gateway: this same program, on loopback, read through its log.

use std::{env, process::Stdio};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStderr, Command},
};

/// Dropping it kills it, and its workers then exit by themselves.
pub struct Process {
    arguments: Vec<String>,
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
    pub api: String,
    pub admin: String,
}

impl Process {
    pub async fn start(arguments: &[&str]) -> Result<Self> {
        Self::on_port(arguments.iter().map(ToString::to_string).collect(), "0").await
    }

    async fn on_port(arguments: Vec<String>, port: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(&arguments).args(["--port", port, "--admin-port=0", "--log-format=json", "--withdraw-delay=0"]);
        command.arg("--termination-log=/dev/null").stdin(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
        // Settings for a real server, such as its address or its store, must not reach these.
        let is_a_setting = |name: &str| ["LASTWORD_", "OTEL_", "RUST_LOG"].iter().any(|start| name.starts_with(start));
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_a_setting)) {
            command.env_remove(name);
        }
        let mut child = command.spawn()?;
        let log = BufReader::new(child.stderr.take().expect("it is piped")).lines();
        let mut process = Self { arguments, child, log, api: String::new(), admin: String::new() };
        let listening = process.wait_for("Listening").await?;
        [process.api, process.admin] =
            ["api", "admin"].map(|it| format!("http://{}", listening[it].as_str().unwrap_or("")));
        Ok(process)
    }

    /// Returns the next line of its log with this message.
    pub async fn wait_for(&mut self, message: &str) -> Result<Value> {
        let mut complaint = String::from("it gave no reason");
        while let Some(line) = self.log.next_line().await? {
            match serde_json::from_str::<Value>(&line) {
                Ok(record) if record["message"] == message => return Ok(record),
                Ok(record) if record["level"] == "ERROR" => {
                    complaint = record["reason"].as_str().or(record["message"].as_str()).unwrap_or_default().into();
                }
                Err(_) if line.starts_with("error") => complaint = line,
                _ => {}
            }
        }
        bail!("`lastword {}` has stopped: {complaint}", self.arguments[0])
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let pid = self.child.id().context("a server has stopped by itself")?;
        Ok(kill(Pid::from_raw(pid as i32), signal)?)
    }

    /// As Kubernetes would, at the same address.
    pub async fn restart_if_gone(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_some() {
            *self = Self::on_port(self.arguments.clone(), self.api.rsplit(':').next().unwrap_or_default()).await?;
        }
        Ok(())
    }
}
