//! Holds open-loop load on a service while its pods are disturbed, and judges each request from the client's side.

mod cluster;
mod judge;
mod local;
mod pods;
mod report;
mod timeline;
mod weights;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use humantime::parse_duration;
use tokio::{task::JoinSet, time::sleep};

use self::{cluster::Cluster, judge::Judge, local::Local, pods::Pods, report::Report};
use crate::{client::Client, stats::write_json};

/// Prove that a rollout loses nothing. Nothing is retried, and any loss gives exit status 1
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true).args(["workload", "local"]))]
pub struct Args {
    #[command(flatten)]
    cluster: cluster::Args,
    #[command(flatten)]
    local: local::Args,
    /// Where requests go [default: the ClusterIP of the Service that is named as the workload is]
    #[arg(long, conflicts_with = "local")]
    url: Option<String>,
    /// [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// The --model of sim pods, whose answers are then checked word for word. Repeat it when the model changes
    /// [default: the served name, if a first answer shows it to be sim]
    #[arg(long, value_name = "NAME")]
    sim_model: Vec<String>,
    /// The drill changes the weights: check by log-probabilities that no answer is from two models
    #[arg(long, conflicts_with = "sim_model")]
    new_weights: bool,
    /// Requests a second, whether or not earlier ones have ended
    #[arg(long, default_value = "10", value_parser = rate)]
    rate: f64,
    /// The length of every answer
    #[arg(long, default_value_t = 100)]
    max_tokens: usize,
    #[arg(long, value_enum, default_value = "fresh")]
    connections: Connections,
    /// How long the load runs before the first pod is disturbed
    #[arg(long, value_name = "TIME", default_value = "15s", value_parser = parse_duration)]
    lead: Duration,
    /// How long it goes on after the last has been replaced
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = parse_duration)]
    tail: Duration,
    /// A request that is silent for this long is lost
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = parse_duration)]
    patience: Duration,
    /// The drill fails if the pods have not settled in this time
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = parse_duration)]
    timeout: Duration,
    /// Write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the pods and the requests into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Connections {
    Fresh,
    Pooled,
}

/// Pods that can be disturbed.
trait Target {
    async fn url(&self) -> Result<String>;

    /// Returns when the disturbance is over and the pods have settled.
    async fn disturb(&mut self) -> Result<()>;
}

pub async fn run(args: Args) -> Result<bool> {
    let pods = Pods::default();
    let drill = async {
        match args.local.local {
            Some(_) => hold(&args, Local::start(&args.local, pods.clone()).await?, &pods).await,
            None => hold(&args, Cluster::watch(&args.cluster, pods.clone()).await?, &pods).await,
        }
    };
    // Dropping the drill ends the processes that it started.
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    tokio::select! {
        passed = drill => passed,
        _ = tokio::signal::ctrl_c() => Ok(false),
        _ = terminate.recv() => Ok(false),
    }
}

async fn hold(args: &Args, mut target: impl Target, pods: &Pods) -> Result<bool> {
    let url = match &args.url {
        Some(url) => url.clone(),
        None => target.url().await?,
    };
    let client = Client::new(&url, args.api_key.clone(), args.connections == Connections::Pooled, args.patience)?;
    let judge = Arc::new(Judge::prepare(client, args).await?);
    eprintln!("{} requests a second to {url}; {}", args.rate, judge.method());

    let (began, mut requests) = (Instant::now(), JoinSet::new());
    let load = async {
        let mut ticks = tokio::time::interval(Duration::from_secs_f64(1.0 / args.rate));
        for number in 0.. {
            ticks.tick().await;
            let judge = judge.clone();
            requests.spawn(async move { judge.try_one(number).await });
        }
    };
    let script = async {
        sleep(args.lead).await;
        tokio::time::timeout(args.timeout, target.disturb()).await.context("the pods did not settle in time")??;
        sleep(args.tail).await;
        anyhow::Ok(())
    };
    let disturbed = tokio::select! {
        result = script => result,
        () = load => unreachable!("the load has no end"),
    };
    let loaded = began.elapsed();
    let mut answers = requests.join_all().await;
    let checked = judge.check_weights(&mut answers).await;
    let mut report = Report::new(began, loaded, answers, pods, judge.knows_text());
    report.weights_changed = checked.as_ref().ok().copied().flatten();
    print!("{report}");
    write_json(args.json.as_deref(), &report)?;
    if let Some(path) = &args.svg {
        std::fs::write(path, timeline::draw(&report)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    disturbed?;
    checked?;
    ensure!(report.requests > 0, "no request was sent");
    Ok(report.verdicts.whole == report.requests)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| (0.001..=1e5).contains(rate)).ok_or("expected a number from 0.001 to 100000")
}
