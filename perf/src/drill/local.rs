//! A rolling restart with no cluster: servers on loopback, behind an nginx that hears of each change late.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    num::NonZeroUsize,
    os::unix::{fs::symlink, process::ExitStatusExt},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::TempDir;
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

use super::{
    Target,
    pods::{Pods, Stage},
};

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Args {
    /// With no cluster: restart this many servers, one after another, behind nginx
    #[arg(long, value_name = "N")]
    pub local: Option<NonZeroUsize>,
    /// With --local: how long nginx goes on sending to a server that has been told to stop
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = humantime::parse_duration)]
    lag: Duration,
    /// With --local: a server is killed this long after its SIGTERM
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = humantime::parse_duration)]
    grace_period: Duration,
    /// With --local: flags for `lastword serve`, which otherwise runs sim:20ms
    #[arg(last = true, requires = "local")]
    flags: Vec<String>,
}

pub struct Local {
    args: Args,
    pods: Pods,
    /// Holds a link for each slot, to a folder that is named for a server's address.
    folder: TempDir,
    servers: Vec<Server>,
    front: SocketAddr,
    _nginx: Child,
}

struct Server {
    name: String,
    address: SocketAddr,
    process: Child,
}

impl Local {
    pub async fn start(args: &Args, pods: Pods) -> Result<Self> {
        let (count, folder, front) = (args.local.map_or(1, NonZeroUsize::get), TempDir::new()?, free_address()?);
        fs::write(folder.path().join("nginx.conf"), nginx_config(front, count))?;
        let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default());
        let mut nginx = Command::new("nginx");
        nginx.env("PATH", path).args(["-e", "/dev/null", "-c", "nginx.conf", "-p"]).arg(folder.path());
        let nginx = nginx.kill_on_drop(true).spawn().context("cannot run nginx, which --local needs")?;
        let mut local = Self { args: args.clone(), pods, folder, servers: Vec::new(), front, _nginx: nginx };
        for slot in 0..count {
            let server = local.launch(format!("old-{slot}")).await?;
            local.route(slot, server.address)?;
            local.servers.push(server);
        }
        Ok(local)
    }

    async fn launch(&self, name: String) -> Result<Server> {
        let (address, log) = (free_address()?, self.folder.path().join(&name));
        let mut command = Command::new(std::env::current_exe()?.with_file_name("lastword"));
        command.args(["serve", "--model=sim", "--devices=sim:20ms", "--admin-port=0"]);
        command.args([format!("--port={}", address.port()), format!("--grace-period={:?}", self.args.grace_period)]);
        command.args(&self.args.flags).stdin(Stdio::null()).stderr(fs::File::create(&log)?).kill_on_drop(true);
        let mut process = command.spawn().context("cannot run the `lastword` beside this program")?;
        self.pods.note(&name, &name, Stage::Unready, None);
        let probe = reqwest::Client::builder().no_proxy().build()?;
        while !probe.get(format!("http://{address}/health")).send().await.is_ok_and(|it| it.status().is_success()) {
            if process.try_wait()?.is_some() {
                bail!("a server did not start:\n{}", fs::read_to_string(log)?);
            }
            sleep(Duration::from_millis(20)).await;
        }
        self.pods.note(&name, &name, Stage::Ready, None);
        Ok(Server { name, address, process })
    }

    fn route(&self, slot: usize, address: SocketAddr) -> Result<()> {
        let (folder, name) = (self.folder.path(), address.to_string());
        fs::create_dir_all(folder.join(&name))?;
        symlink(name, folder.join("next"))?;
        Ok(fs::rename(folder.join("next"), folder.join(slot.to_string()))?)
    }

    /// As the kubelet does it.
    async fn stop(&self, Server { name, mut process, .. }: Server) -> Result<()> {
        self.pods.note(&name, &name, Stage::Terminating, None);
        kill(Pid::from_raw(process.id().context("a server has gone")? as i32), Signal::SIGTERM)?;
        if timeout(self.args.grace_period, process.wait()).await.is_err() {
            process.start_kill()?;
        }
        let status = process.wait().await?;
        self.pods.note(&name, &name, Stage::Gone, status.code().or(status.signal().map(|it| 128 + it)).map(i64::from));
        Ok(())
    }
}

impl Target for Local {
    async fn url(&self) -> Result<String> {
        Ok(format!("http://{}", self.front))
    }

    async fn disturb(&mut self) -> Result<()> {
        let old = std::mem::take(&mut self.servers);
        let replace = async |(slot, old): (usize, Server)| {
            sleep(self.args.lag * slot as u32).await;
            let new = self.launch(format!("new-{slot}")).await?;
            let reroute = async {
                sleep(self.args.lag).await;
                self.route(slot, new.address)
            };
            tokio::try_join!(self.stop(old), reroute)?;
            anyhow::Ok(new)
        };
        self.servers = try_join_all(old.into_iter().enumerate().map(replace)).await?;
        Ok(())
    }
}

/// The upstream list is the links, which nginx reads for each request. A reload would close clients' idle
/// connections, and those losses would be nginx's own.
fn nginx_config(front: SocketAddr, count: usize) -> String {
    let shares: String = (1..count).map(|slot| format!("{:.2}% {slot}; ", 100.0 / count as f64)).collect();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path tmp;"));
    format!(
        r"daemon off; master_process off; pid nginx.pid; error_log /dev/null;
        events {{ worker_connections 65536; }}
        http {{
            access_log off; {}
            split_clients $request_id $slot {{ {shares} * 0; }}
            map $realpath_root $backend {{ ~([^/]+)$ $1; }}
            server {{
                listen {front} backlog=4096;
                root ./$slot;
                location / {{ proxy_pass http://$backend; proxy_http_version 1.1; proxy_next_upstream off; }}
            }}
        }}",
        temporary.concat()
    )
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}
