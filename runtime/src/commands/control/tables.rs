//! Status, as text for a terminal.

use crate::{process::status::Status, relay::upstream::Way};

/// `--json` has more.
const REQUESTS_SHOWN: usize = 20;

pub fn print(status: &Status) {
    let version = status.version.as_ref().map_or(String::new(), |it| format!(" The model is {}.", plain(it)));
    println!("{}\n{} moves and {} losses so far.{version}", summary(status), status.moves, status.lost);
    print_workers(status);
    print_pods(status);
    print_requests(status);
    for note in notes(status) {
        // A compiler's error has several lines.
        println!("\n{}", note.lines().map(plain).collect::<Vec<_>>().join("\n"));
    }
}

fn print_workers(status: &Status) {
    let workers = status.workers.iter().map(|it| {
        let [uuid, kernels] = [&it.uuid, &it.kernels].map(|text| text.clone().unwrap_or_default());
        let pid = it.pid.map(|pid| pid.to_string()).unwrap_or_default();
        let [id, running, restarts] = [it.id, it.running, it.restarts as usize].map(|it| it.to_string());
        [id, it.device.clone(), it.state.clone(), pid, running, restarts, uuid, kernels]
    });
    print_table(["WORKER", "DEVICE", "STATE", "PID", "RUNNING", "RESTARTS", "UUID", "KERNELS"], workers);
}

/// In two tables, since one would be too wide for a terminal.
fn print_pods(status: &Status) {
    let pods = status.pods.iter().cloned().map(|it| {
        let [running, load] = [it.running, it.load].map(|it| it.to_string());
        let promise = it.promise.map(|promise| promise.into_str().into());
        let [engine, promise, model] = [it.engine, promise, it.model].map(Option::unwrap_or_default);
        let (passed, names) = (Way::list(&it.passed), it.names.join(","));
        [it.url, it.health, running, load, engine, promise, passed, model, names, it.reason]
    });
    print_table(["POD", "HEALTH", "RUNNING", "LOAD", "ENGINE", "PROMISE", "PASSED", "MODEL", "NAMES", "REASON"], pods);
    let pods = status.pods.iter().cloned().map(|it| {
        let error = it.last_error.as_ref().map(|it| format!("{} s ago: {}", it.seconds_ago, it.message));
        let (name, files) = (it.shown().to_owned(), it.files.map(|files| format!("{files:.8}")));
        let [node, version, files, error] = [it.node, it.version, files, error].map(Option::unwrap_or_default);
        [name, it.url, node, version, files, it.fitness, it.errors.to_string(), error]
    });
    print_table(["NAME", "ADDRESS", "NODE", "VERSION", "FILES", "FITNESS", "ERRORS", "LAST ERROR"], pods);
}

fn print_requests(status: &Status) {
    let requests = status.requests.iter().take(REQUESTS_SHOWN).map(|it| {
        let [key, place] = [&it.key_name, &it.place].map(|text| text.clone().unwrap_or_default());
        let (age, tokens, moves) =
            (format!("{:.0} s", it.age_seconds), it.output_tokens.to_string(), it.moves.to_string());
        [it.id.clone(), it.route.clone(), key, age, tokens, moves, place, it.waits_for.clone()]
    });
    print_table(["REQUEST", "ROUTE", "KEY", "AGE", "TOKENS", "MOVES", "RUNS ON", "WAITS FOR"], requests);
    if status.requests.len() >= REQUESTS_SHOWN && status.in_flight > REQUESTS_SHOWN {
        println!("and {} more", status.in_flight - REQUESTS_SHOWN);
    }
}

fn notes(status: &Status) -> Vec<String> {
    let mut notes = Vec::new();
    for it in status.pods.iter().filter(|it| !it.closed.is_empty()) {
        notes.push(format!("{} has failed its trial of: {}", it.url, Way::list(&it.closed)));
    }
    let is_served = |name: &&String| status.pods.iter().any(|it| it.health == "ready" && it.names.contains(name));
    for name in status.models.iter().filter(|name| status.held.is_some() && !is_served(name)) {
        notes.push(format!("No ready pod has the model {name:?}."));
    }
    for it in &status.workers {
        notes.extend(it.step_down.iter().map(|reason| format!("Worker {} stepped down: {reason}", it.id)));
        notes.extend(it.failed_trial.iter().map(|cause| format!("Worker {} is unfit: {cause}", it.id)));
    }
    notes
}

pub fn summary(status: &Status) -> String {
    let ready = if status.ready { "ready" } else { "not ready" };
    let clock = status.shutdown.as_ref().map_or(String::new(), |clock| {
        format!(", {:.1} s into a shutdown whose deadline is {:.1} s", clock.elapsed_seconds, clock.deadline_seconds)
    });
    let pods =
        status.held.map_or(String::new(), |held| match status.pods.iter().filter(|it| it.health == "ready").count() {
            0 => format!(", {held} held. NO POD IS READY"),
            ready => format!(", {held} held, {ready} of {} pods ready", status.pods.len()),
        });
    let unfit = match status.pods.iter().filter(|it| it.is_unfit()).count() {
        0 => String::new(),
        count => format!(", {count} UNFIT"),
    };
    format!("{}: {ready}, {} in flight, {} queued{clock}{pods}{unfit}", status.phase, status.in_flight, status.queued)
}

/// A pod chooses its own names and errors, and a client its request's id, so none of them may steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
}

fn print_table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let shown = |cell: String| if cell.is_empty() { "-".into() } else { plain(&cell) };
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).map(|row| row.map(shown)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0) + 2;
    let widths: [usize; N] = std::array::from_fn(width);
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect::<String>();
    if rows.len() > 1 {
        println!("\n{}", rows.iter().map(|row| line(row).trim_end().to_owned()).collect::<Vec<_>>().join("\n"));
    }
}
