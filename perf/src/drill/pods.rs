//! What each pod was doing, and when.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use serde::Serialize;

#[derive(Clone, Default)]
pub struct Pods(Arc<Mutex<Vec<Life>>>);

#[derive(Clone)]
pub struct Life {
    /// A StatefulSet uses each name again.
    pub uid: String,
    pub name: String,
    pub stages: Vec<(Instant, Stage)>,
    pub exit_status: Option<i64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Unready,
    Ready,
    Terminating,
    Gone,
}

impl Pods {
    pub fn note(&self, uid: &str, name: &str, stage: Stage, exit_status: Option<i64>) {
        let mut lives = self.lives();
        if !lives.iter().any(|life| life.uid == uid) {
            lives.push(Life { uid: uid.into(), name: name.into(), stages: Vec::new(), exit_status: None });
        }
        let life = lives.iter_mut().find(|life| life.uid == uid).expect("just added");
        life.exit_status = life.exit_status.or(exit_status);
        if life.stages.is_empty() || ![stage, Stage::Gone].contains(&life.stage()) {
            life.stages.push((Instant::now(), stage));
        }
    }

    pub fn lives(&self) -> MutexGuard<'_, Vec<Life>> {
        self.0.lock().expect("nothing panics with the lock")
    }

    pub fn at(&self, stage: Stage) -> Vec<Life> {
        self.lives().iter().filter(|life| life.stage() == stage).cloned().collect()
    }

    pub async fn wait_until(&self, condition: impl Fn(&Self) -> bool) {
        while !condition(self) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Life {
    pub fn stage(&self) -> Stage {
        self.stages.last().map_or(Stage::Unready, |&(_, stage)| stage)
    }

    pub fn shutdown(&self) -> Option<Duration> {
        let at = |wanted| self.stages.iter().find(|(_, stage)| *stage == wanted).map(|&(at, _)| at);
        Some(at(Stage::Gone)? - at(Stage::Terminating)?)
    }
}
