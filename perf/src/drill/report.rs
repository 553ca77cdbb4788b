//! A drill's figures, as JSON and as a table.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use serde::Serialize;

use super::{
    judge::{Judged, Verdict},
    pods::{Life, Pods, Stage},
};
use crate::stats::Percentiles;

#[derive(Serialize)]
pub struct Report {
    pub requests: usize,
    requests_per_second: f64,
    pub verdicts: Tally,
    success_percent: f64,
    /// Whether the model was `sim`, whose right text is known.
    text_checked: bool,
    /// With `--new-weights`.
    pub weights_changed: Option<bool>,
    faults: BTreeMap<String, usize>,
    first_token_ms: Percentiles,
    /// Of each request's longest gap between tokens.
    longest_gap_ms: Percentiles,
    pub pods: Vec<Pod>,
    /// The requests that ended in each second.
    pub seconds: Vec<Tally>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Tally {
    pub whole: usize,
    cut: usize,
    #[serde(rename = "5xx")]
    server_error: usize,
    refused: usize,
    corrupt: usize,
}

#[derive(Serialize)]
pub struct Pod {
    pub name: String,
    /// Each with the second of the drill at which it began.
    pub stages: Vec<(f64, Stage)>,
    shutdown_seconds: Option<f64>,
    pub exit_status: Option<i64>,
}

impl Report {
    pub fn new(began: Instant, loaded: Duration, requests: Vec<Judged>, pods: &Pods, text_checked: bool) -> Self {
        let (mut verdicts, mut faults) = (Tally::default(), BTreeMap::new());
        let last = requests.iter().map(|request| request.ended - began).fold(loaded, Duration::max);
        let mut seconds = vec![Tally::default(); last.as_secs() as usize + 1];
        for request in &requests {
            verdicts.add(request.verdict);
            seconds[(request.ended - began).as_secs() as usize].add(request.verdict);
            request.fault.iter().for_each(|fault| *faults.entry(fault.clone()).or_default() += 1);
        }
        let pod = |life: &Life| Pod {
            name: life.name.clone(),
            stages: life.stages.iter().map(|&(at, stage)| ((at - began).as_secs_f64(), stage)).collect(),
            shutdown_seconds: life.shutdown().map(|time| time.as_secs_f64()),
            exit_status: life.exit_status,
        };
        let took_part = |life: &&Life| !life.stages.iter().any(|&(at, stage)| stage == Stage::Gone && at < began);
        Self {
            requests: requests.len(),
            requests_per_second: requests.len() as f64 / loaded.as_secs_f64(),
            verdicts,
            // Rounded down, so that one loss never reads as 100.
            success_percent: (verdicts.whole * 10_000 / requests.len().max(1)) as f64 / 100.0,
            text_checked,
            weights_changed: None,
            faults,
            first_token_ms: requests.iter().filter_map(|request| request.first_token).collect(),
            longest_gap_ms: requests.iter().filter_map(|request| request.longest_gap).collect(),
            pods: pods.lives().iter().filter(took_part).map(pod).collect(),
            seconds,
        }
    }
}

impl Tally {
    fn add(&mut self, verdict: Verdict) {
        *match verdict {
            Verdict::Whole => &mut self.whole,
            Verdict::Cut => &mut self.cut,
            Verdict::ServerError => &mut self.server_error,
            Verdict::Refused => &mut self.refused,
            Verdict::Corrupt => &mut self.corrupt,
        } += 1;
    }

    pub fn named(self) -> [(&'static str, usize); 5] {
        let Self { whole, cut, server_error, refused, corrupt } = self;
        [("whole", whole), ("cut", cut), ("5xx", server_error), ("refused", refused), ("corrupt", corrupt)]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = self.verdicts.named();
        writeln!(f, "requests{}  success", named.map(|(name, _)| format!("{name:>9}")).concat())?;
        let counts = named.map(|(_, count)| format!("{count:>9}")).concat();
        writeln!(f, "{:>8}{counts}{:>8}%\n", self.requests, self.success_percent)?;
        let model = if self.text_checked { ", on sim" } else { "" };
        writeln!(f, "rate         {:.1} requests/s{model}", self.requests_per_second)?;
        writeln!(f, "first token  {}\nlongest gap  {}", self.first_token_ms, self.longest_gap_ms)?;
        for pod in &self.pods {
            if let (Some(seconds), Some(status)) = (pod.shutdown_seconds, pod.exit_status) {
                writeln!(f, "shutdown     {} took {seconds:.1} s and exited with {status}", pod.name)?;
            }
        }
        self.faults.iter().try_for_each(|(fault, count)| writeln!(f, "{count:>8} ×   {fault}"))
    }
}
