//! Which of the hub's failures are waited out, and for how long.

use std::time::{Duration, SystemTime};

use anyhow::{Error, Result, bail};
use reqwest::{Response, StatusCode, header};
use tracing::warn;

use super::checks::Damaged;

const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Full,
    /// There is a cached copy to fall back on.
    Brief,
}

/// The failures since the last try that made progress.
pub struct Tries {
    patience: Patience,
    failures: u32,
    waited: Duration,
    furthest: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("the hub answered {status}")]
struct Declined {
    status: StatusCode,
    retry_after: Option<Duration>,
}

pub fn checked(response: Response) -> Result<Response> {
    let status = response.status();
    let retry_after =
        response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()).and_then(|text| {
            let until =
                || SystemTime::from(jiff::fmt::rfc2822::parse(text).ok()?).duration_since(SystemTime::now()).ok();
            text.trim().parse().ok().map(Duration::from_secs).or_else(until)
        });
    match status.as_u16() {
        ..400 => Ok(response),
        408 | 416 | 429 | 500.. => Err(Declined { status, retry_after }.into()),
        _ => bail!(
            "{status}. Check the name and revision; a private or gated model needs HF_TOKEN, and its licence accepted"
        ),
    }
}

impl Patience {
    /// How long the hub may say nothing. A mirror may fetch a whole file before it answers.
    pub fn silence(self) -> Duration {
        Duration::from_secs(if self == Self::Full { 300 } else { 15 })
    }
}

impl Tries {
    pub fn new(patience: Patience) -> Self {
        Self { patience, failures: 0, waited: Duration::ZERO, furthest: 0 }
    }

    /// Returns the error if it is not worth another try. `reached` is how many bytes have come so far.
    pub async fn wait_after(&mut self, error: Error, reached: u64) -> Result<()> {
        let declined = error.downcast_ref::<Declined>();
        if declined.is_none() && !error.is::<reqwest::Error>() && !error.is::<Damaged>() {
            return Err(error);
        }
        let has_advanced = reached > self.furthest;
        if has_advanced {
            *self = Self { furthest: reached, ..Self::new(self.patience) };
        }
        self.failures += 1;
        // The hub counts requests over five minutes.
        let (most_failures, longest) = match self.patience {
            Patience::Full => (5, Duration::from_secs(600)),
            Patience::Brief => (3, Duration::from_secs(15)),
        };
        let backoff = (Duration::from_millis(250) * (1 << self.failures.min(8))).min(LONGEST_BACKOFF);
        let backoff = if has_advanced { Duration::from_millis(100) } else { backoff };
        // Spread, so that the pods of a rollout do not all come back at once.
        let pause = backoff.mul_f64(1.0 + rand::random::<f64>() / 4.0);
        let pause = declined.and_then(|it| it.retry_after).unwrap_or_default().max(pause);
        self.waited = self.waited.saturating_add(pause);
        if self.patience == Patience::Brief
            && error.downcast_ref().is_some_and(reqwest::Error::is_timeout)
            && !has_advanced
        {
            return Err(error);
        }
        let is_busy = declined.is_some_and(|it| [429, 503].contains(&it.status.as_u16()));
        if self.waited > longest || (!is_busy && self.failures >= most_failures) {
            return Err(error);
        }
        warn!(error = format!("{error:#}"), wait_seconds = pause.as_secs(), "The hub is asked again");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}
