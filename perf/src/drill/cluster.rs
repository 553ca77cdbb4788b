//! Watches and disturbs a Kubernetes workload through `kubectl`, so that every kind of kubeconfig works.

use std::{io::BufReader, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::{Value, json};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

use super::{
    Target,
    pods::{Pods, Stage},
};

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The pods to disturb: deployment/NAME or statefulset/NAME
    #[arg(long, value_name = "KIND/NAME")]
    workload: Option<String>,
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
    #[arg(long, value_enum, default_value = "restart", conflicts_with = "local")]
    action: Action,
    /// A shell command to run in place of --action, such as your own `helm upgrade`
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["action", "local"])]
    run: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Action {
    /// A rolling restart of every pod
    Restart,
    /// Delete one pod
    Delete,
    /// Evict one pod, as draining a node does
    Evict,
    /// Take one replica away, and then put it back
    ScaleDown,
    /// Drain one pod by hand, and then undrain it
    Drain,
}

pub struct Cluster {
    args: Args,
    workload: String,
    pods: Pods,
    _watch: Child,
}

impl Cluster {
    pub async fn watch(args: &Args, pods: Pods) -> Result<Self> {
        let workload = args.workload.clone().unwrap_or_default();
        let workload = if workload.contains('/') { workload } else { format!("deployment/{workload}") };
        let object = args.get(&workload).await?;
        let labels = object["spec"]["selector"]["matchLabels"].as_object().context("it has no matchLabels")?;
        let labels = labels.iter().map(|(name, value)| format!("{name}={}", value.as_str().unwrap_or_default()));
        let selector = labels.collect::<Vec<_>>().join(",");

        let (events, writer) = std::io::pipe()?;
        let words = ["get", "pods", "--selector", &selector, "--watch", "--output-watch-events", "--output", "json"];
        let watch = args.kubectl(&words).stdout(writer).spawn()?;
        let seen = pods.clone();
        // It ends when `kubectl` does.
        std::thread::spawn(move || {
            let events = serde_json::Deserializer::from_reader(BufReader::new(events)).into_iter();
            events.map_while(Result::ok).for_each(|event| note(&event, &seen));
        });
        let cluster = Self { args: args.clone(), workload, pods, _watch: watch };
        cluster.settle().await?;
        Ok(cluster)
    }

    /// Returns once the rollout is over, every replica is ready and no pod is on its way out.
    async fn settle(&self) -> Result<()> {
        self.args.run(&["rollout", "status", &self.workload], "").await?;
        let replicas = self.replicas().await?;
        self.pods
            .wait_until(|pods| pods.at(Stage::Ready).len() >= replicas && pods.at(Stage::Terminating).is_empty())
            .await;
        Ok(())
    }

    async fn replicas(&self) -> Result<usize> {
        Ok(self.args.get(&self.workload).await?["spec"]["replicas"].as_u64().unwrap_or(1) as usize)
    }

    async fn act(&self, action: Action) -> Result<()> {
        let (args, gone) = (&self.args, self.pods.at(Stage::Gone).len());
        let pod = self.pods.at(Stage::Ready).pop().context("no pod is ready")?.name;
        let one_has_gone = self.pods.wait_until(|pods| pods.at(Stage::Gone).len() > gone);
        match action {
            Action::Restart => drop(args.run(&["rollout", "restart", &self.workload], "").await?),
            Action::Delete => drop(args.run(&["delete", "pod", &pod], "").await?),
            Action::Evict => {
                let namespace = args.get(&self.workload).await?["metadata"]["namespace"].take();
                let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", namespace.as_str().unwrap_or_default());
                let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
                args.run(&["create", "--raw", &path, "--filename", "-"], &eviction.to_string()).await?;
                one_has_gone.await;
            }
            Action::ScaleDown => {
                let replicas = self.replicas().await?;
                args.run(&["scale", &self.workload, &format!("--replicas={}", replicas - 1)], "").await?;
                one_has_gone.await;
                args.run(&["scale", &self.workload, &format!("--replicas={replicas}")], "").await?;
            }
            Action::Drain => {
                // In an engine's own image, it is not on the path.
                let command = args.get(&format!("pod/{pod}")).await?["spec"]["containers"][0]["command"][0].take();
                let program = command.as_str().filter(|it| it.ends_with("lastword")).unwrap_or("lastword");
                args.run(&["exec", &pod, "--", program, "drain", "--wait"], "").await?;
                args.run(&["exec", &pod, "--", program, "undrain"], "").await?;
            }
        }
        Ok(())
    }
}

impl Target for Cluster {
    async fn url(&self) -> Result<String> {
        let name = self.workload.rsplit('/').next().unwrap_or_default();
        let service = self.args.get(&format!("service/{name}")).await.context("give the address as --url")?;
        let address: std::net::IpAddr = service["spec"]["clusterIP"].as_str().unwrap_or_default().parse()?;
        let port = service["spec"]["ports"][0]["port"].as_u64().unwrap_or(80) as u16;
        Ok(format!("http://{}", std::net::SocketAddr::new(address, port)))
    }

    async fn disturb(&mut self) -> Result<()> {
        if let Some(line) = &self.args.run {
            let mut shell = Command::new("sh");
            shell.args(["-c", line]).envs(self.args.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
            let status = shell.stdout(std::io::stderr()).kill_on_drop(true).status().await?;
            ensure!(status.success(), "--run ended with {status}");
        } else {
            self.act(self.args.action).await?;
        }
        // The watch hears of a change a moment after it is made.
        tokio::time::sleep(Duration::from_secs(1)).await;
        self.settle().await
    }
}

impl Args {
    fn kubectl(&self, words: &[&str]) -> Command {
        let mut command = Command::new("kubectl");
        command.envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path)));
        command.args(self.context.iter().map(|name| format!("--context={name}")));
        command.args(self.namespace.iter().map(|name| format!("--namespace={name}")));
        command.args(words).kill_on_drop(true);
        command
    }

    async fn run(&self, words: &[&str], input: &str) -> Result<Vec<u8>> {
        let mut command = self.kubectl(words);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot run kubectl")?;
        child.stdin.take().expect("piped").write_all(input.as_bytes()).await?;
        let output = child.wait_with_output().await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "kubectl {}: {}", words.join(" "), complaint.trim());
        Ok(output.stdout)
    }

    async fn get(&self, object: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.run(&["get", object, "--output", "json"], "").await?)?)
    }
}

fn note(event: &Value, pods: &Pods) {
    let (about, status) = (&event["object"]["metadata"], &event["object"]["status"]);
    let list = |name| status[name].as_array().into_iter().flatten();
    let exit_status = list("containerStatuses").filter_map(|it| it["state"]["terminated"]["exitCode"].as_i64()).max();
    let is_deleted = !about["deletionTimestamp"].is_null();
    let stage = if event["type"] == "DELETED" || (is_deleted && exit_status.is_some()) {
        Stage::Gone
    } else if is_deleted {
        Stage::Terminating
    } else if list("conditions").any(|it| it["type"] == "Ready" && it["status"] == "True") {
        Stage::Ready
    } else {
        Stage::Unready
    };
    if let (Some(uid), Some(name)) = (about["uid"].as_str(), about["name"].as_str()) {
        pods.note(uid, name, stage, exit_status);
    }
}
