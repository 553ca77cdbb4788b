//! Sends a set of requests over and over, and compares each answer with the one that an undisturbed server gave.
//! For a server that never repeats itself, it writes the answers down for somebody else to judge.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{BufWriter, Write},
    num::NonZeroUsize,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    client::{Client, End, read_events, root_cause},
    stats::write_json,
};

const PATIENCE: Duration = Duration::from_secs(600);
const FAULTS_SHOWN: usize = 20;

/// Check that answers under faults equal those of an undisturbed server
#[derive(clap::Args)]
pub struct Args {
    /// The server or gateway under test
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,
    /// A server with the same model, which is asked for each case once, first
    #[arg(long, value_name = "URL", required_unless_present = "answers")]
    reference: Option<String>,
    /// Compare nothing, and write each answer to this file, as a line of {"case": NUMBER, "chunks": [...]}
    #[arg(long, value_name = "FILE", conflicts_with = "reference")]
    answers: Option<PathBuf>,
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Lines of {"path": ..., "body": ...}. Each body needs a seed
    #[arg(long, value_name = "FILE")]
    cases: PathBuf,
    /// In all, taking the cases in turn
    #[arg(long)]
    requests: usize,
    /// Requests at a time
    #[arg(long, default_value = "16")]
    streams: NonZeroUsize,
    /// Also write the counts to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Case {
    path: String,
    body: Value,
}

/// All that must not depend on where or how often an answer moved.
#[derive(Debug, Default, PartialEq)]
struct Answer {
    /// By index, each choice's chunks in order. The choices may interleave in any way.
    choices: BTreeMap<u64, Vec<Value>>,
    usage: Vec<Value>,
    ids: usize,
}

#[derive(Default, Serialize)]
struct Report {
    requests: usize,
    whole: usize,
    /// Refused or never answered.
    lost: usize,
    /// Begun and not finished.
    cut: usize,
    /// Finished, and not what it should be.
    corrupt: usize,
    seconds: f64,
}

pub async fn run(args: Args) -> Result<bool> {
    let text = fs::read_to_string(&args.cases).with_context(|| format!("cannot read {}", args.cases.display()))?;
    let cases = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Case>, _>>();
    let cases = cases.with_context(|| format!("{} is not a list of cases", args.cases.display()))?;
    ensure!(!cases.is_empty(), "{} has no case", args.cases.display());
    let connect = |url| Client::new(url, args.api_key.clone(), true, PATIENCE);
    let (client, mut expected) = (connect(&args.url)?, Vec::new());
    if let Some(reference) = args.reference.as_deref().map(connect).transpose()? {
        let answers = stream::iter(&cases).map(|case| ask(&reference, case)).buffered(args.streams.get());
        expected = (answers.map_ok(Answer::of).try_collect().await)
            .map_err(|end| anyhow!("the reference did not answer a case: {}", end.fault().unwrap_or_default()))?;
        println!("The reference has answered {} cases", cases.len());
    }
    let create = |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let mut written = args.answers.as_ref().map(create).transpose()?.map(BufWriter::new);

    let (began, mut report) = (Instant::now(), Report::default());
    let turns = stream::iter((0..cases.len()).cycle().take(args.requests));
    let mut answers = turns.map(async |at| (at, ask(&client, &cases[at]).await)).buffer_unordered(args.streams.get());
    while let Some((at, answer)) = answers.next().await {
        if let (Some(file), Ok(chunks)) = (&mut written, &answer) {
            writeln!(file, "{}", json!({"case": at, "chunks": chunks}))?;
        }
        let (count, fault) = match answer.map(Answer::of) {
            Ok(answer) if expected.get(at).is_none_or(|expected| answer == *expected) => (&mut report.whole, None),
            Ok(answer) => (&mut report.corrupt, Some(format!("{answer:?}\nis not\n{:?}", expected[at]))),
            Err(end @ End::Cut(_)) => (&mut report.cut, end.fault()),
            Err(end) => (&mut report.lost, end.fault()),
        };
        *count += 1;
        report.requests += 1;
        if let Some(fault) = fault.filter(|_| report.requests - report.whole <= FAULTS_SHOWN) {
            eprintln!("Case {}: {fault}", at + 1);
        }
    }
    written.iter_mut().try_for_each(Write::flush)?;
    report.seconds = began.elapsed().as_secs_f64();
    let Report { requests, whole, lost, cut, corrupt, seconds } = report;
    println!("{requests} requests in {seconds:.0} s: {whole} whole, {lost} lost, {cut} cut, {corrupt} corrupt");
    write_json(args.json.as_deref(), &report)?;
    Ok(whole == requests)
}

/// The chunks of a stream, or the one response.
async fn ask(client: &Client, case: &Case) -> Result<Vec<Value>, End> {
    let (response, mut chunks) = (client.post(&case.path, &case.body).await?, Vec::new());
    let mut take = |data: &[u8]| {
        let chunk: Value = serde_json::from_slice(data).map_err(|error| error.to_string())?;
        if let Some(error) = chunk.get("error") {
            return Err(error["message"].to_string());
        }
        chunks.push(chunk);
        Ok(())
    };
    if case.body["stream"] == true {
        read_events(response, take).await.map_err(End::Cut)?;
    } else {
        take(&response.bytes().await.map_err(|error| End::Cut(root_cause(error)))?).map_err(End::Cut)?;
    }
    Ok(chunks)
}

impl Answer {
    fn of(chunks: Vec<Value>) -> Self {
        let (mut answer, mut ids) = (Self::default(), BTreeSet::new());
        for mut chunk in chunks {
            ids.insert((chunk["id"].to_string(), chunk["created"].as_i64()));
            if let Some(usage) = chunk.get_mut("usage").and_then(Value::as_object_mut) {
                // It tells what the last pod had cached.
                usage.remove("prompt_tokens_details");
            }
            answer.usage.extend(chunk.get("usage").cloned());
            for choice in chunk["choices"].as_array_mut().into_iter().flatten() {
                let index = choice["index"].as_u64().unwrap_or_default();
                answer.choices.entry(index).or_default().push(without_call_ids(choice.take()));
            }
        }
        Self { ids: ids.len(), ..answer }
    }
}

/// They are drawn afresh for each request.
fn without_call_ids(mut choice: Value) -> Value {
    for path in ["/message/tool_calls", "/delta/tool_calls"] {
        for call in choice.pointer_mut(path).and_then(Value::as_array_mut).into_iter().flatten() {
            call["id"] = json!(null);
        }
    }
    choice
}
