//! A stand-in for vLLM that costs next to nothing, so that what stands in front of it can be measured.
//!
//! Its chunks have vLLM's shape. A token's id tells when it was sent. It has no model, so it passes the plug-in's trial
//! and none of stock vLLM's.

use std::{
    convert::Infallible,
    fmt::Write,
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, future::try_join_all, stream};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Request, Response,
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use lastword_protocol::mix;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};

pub const MODEL: &str = "stand-in";
/// Ids below this are bytes. The rest count the ticks of a clock that turns once in `TURN` of them.
const FIRST_WORD: u64 = 256;
const TICK: Duration = Duration::from_micros(10);
const TURN: u64 = 100_000;
const BYTES_OF_A_TOKEN: usize = 4;
const HEAD: &str = r#"{"id":"chatcmpl-9f1c4e7a2b6d8035","object":"chat.completion.chunk","created":1798879895,"model":"stand-in","choices":["#;

/// The ids of the longest prompt, each with its comma, and where each ends.
static PROMPT: LazyLock<(Bytes, Vec<usize>)> = LazyLock::new(|| {
    let mut text = String::new();
    // As in real text, most are common tokens, whose ids are small.
    let id = |at| mix(at) % [500, 5_000, 30_000, 150_000][(mix(!at) % 4) as usize];
    let ends = (0..1 << 20).map(|at| write!(text, "{},", id(at)).map_or(0, |()| text.len())).collect();
    (text.into(), ends)
});

/// Play vLLM, for the benchmark of routers
#[derive(clap::Args)]
pub struct Args {
    /// On loopback. Each is a pod
    #[arg(long, value_delimiter = ',', required = true)]
    port: Vec<u16>,
    /// Say that it has lastword's plug-in
    #[arg(long)]
    plugin: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    stream: bool,
    stream_options: Value,
    return_token_ids: bool,
    max_tokens: Option<usize>,
    n: Option<usize>,
    prompt: Value,
    vllm_xargs: Value,
    /// The time between tokens.
    step_ms: u64,
}

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub async fn run(args: Args) -> Result<bool> {
    let metrics = Arc::new(metrics(args.plugin));
    let mut listeners = Vec::new();
    for port in args.port {
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        socket.set_reuseaddr(true)?;
        socket.bind(([127, 0, 0, 1], port).into())?;
        listeners.push(tokio::spawn(serve(socket.listen(4096)?, metrics.clone())));
    }
    try_join_all(listeners).await?;
    Ok(false)
}

async fn serve(listener: TcpListener, metrics: Arc<Bytes>) {
    while let Ok((socket, _)) = listener.accept().await {
        let metrics = metrics.clone();
        let service = service_fn(move |request| answer(request, metrics.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

async fn answer(request: Request<Incoming>, metrics: Arc<Bytes>) -> hyper::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let asked: Asked = serde_json::from_slice(&body).unwrap_or_default();
    let whole = |json: Value| respond("application/json", Full::from(json.to_string()).boxed_unsync());
    Ok(match head.uri.path() {
        "/health" => whole(json!({})),
        "/metrics" => respond("text/plain", Full::new(Bytes::clone(&metrics)).boxed_unsync()),
        "/v1/models" => {
            whole(json!({"object": "list", "data": [{"id": MODEL, "object": "model", "owned_by": "vllm"}]}))
        }
        "/tokenize" => whole(json!({"tokens": asked.prompt.as_str().unwrap_or_default().as_bytes()})),
        "/v1/chat/completions" | "/v1/completions" if asked.stream => {
            respond("text/event-stream; charset=utf-8", streamed(asked, body.len() / BYTES_OF_A_TOKEN))
        }
        "/v1/chat/completions" | "/v1/completions" => whole(whole_answer(&asked, body.len() / BYTES_OF_A_TOKEN)),
        _ => Response::builder().status(404).body(Full::from("{}").boxed_unsync()).expect("it is valid"),
    })
}

fn respond(content_type: &str, body: Body) -> Response<Body> {
    Response::builder()
        .header("server", "uvicorn")
        .header("content-type", content_type)
        .body(body)
        .expect("it is valid")
}

fn streamed(asked: Asked, prompt_tokens: usize) -> Body {
    let given: Vec<Vec<u64>> =
        asked.vllm_xargs["lastword_tokens"].as_str().and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default();
    let (choices, length, has_ids) = (asked.n.unwrap_or(1), asked.max_tokens.unwrap_or(16), asked.return_token_ids);
    // A continuation's body is longer, and its prompt the same.
    let (text, ends) = &*PROMPT;
    let prompt = text.slice(..ends[(prompt_tokens / 1000 * 1000).clamp(1, ends.len()) - 1] - 1);
    let role = r#""delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null"#;
    let opening = (0..choices).flat_map(move |index| {
        let head = format!(r#"data: {HEAD}{{"index":{index},{role}}}],"prompt_token_ids":"#);
        let ids = if has_ids { ["[".into(), prompt.clone(), "]".into()] } else { ["", "null", ""].map(Bytes::from) };
        [head.into()].into_iter().chain(ids).chain([",\"prompt_text\":null}\n\n".into()])
    });
    let (step, began) = (Duration::from_millis(asked.step_ms), tokio::time::Instant::now());
    let tokens = stream::iter(0..length * choices).then(move |at| {
        let (at, index) = (at / choices, at % choices);
        let given = given.get(index).and_then(|ids| ids.get(at)).copied();
        async move {
            if !step.is_zero() && at > 0 {
                tokio::time::sleep_until(began + step * at as u32).await;
            }
            chunk(index, given.unwrap_or(FIRST_WORD + ticks()), at + 1 == length, has_ids)
        }
    });
    let usage = format!("data: {HEAD}],\"usage\":{}}}\n\n", usage(prompt_tokens, length));
    let closing = asked.stream_options["include_usage"].as_bool().filter(|it| *it).map(|_| usage.into());
    let parts =
        stream::iter(opening).chain(tokens).chain(stream::iter(closing.into_iter().chain(["data: [DONE]\n\n".into()])));
    BodyExt::boxed_unsync(StreamBody::new(parts.map(|part| Ok(Frame::data(part)))))
}

fn chunk(index: usize, id: u64, is_last: bool, has_ids: bool) -> Bytes {
    let text = if id < FIRST_WORD { char::from(id as u8).into() } else { format!(" w{id}") };
    let ending = if is_last { r#""length","stop_reason":null"# } else { "null" };
    let ids = if has_ids { format!("[{id}]") } else { "null".into() };
    let choice = format_args!(r#""delta":{{"content":"{text}"}},"logprobs":null,"finish_reason":{ending}"#);
    format!("data: {HEAD}{{\"index\":{index},{choice},\"token_ids\":{ids}}}]}}\n\n").into()
}

fn whole_answer(asked: &Asked, prompt_tokens: usize) -> Value {
    let length = asked.max_tokens.unwrap_or(16);
    let message = json!({"role": "assistant", "content": " w12345".repeat(length), "refusal": null, "reasoning": null});
    let choice =
        json!({"index": 0, "message": message, "logprobs": null, "finish_reason": "length", "stop_reason": null});
    json!({
        "id": "chatcmpl-9f1c4e7a2b6d8035", "object": "chat.completion", "created": 1798879895, "model": MODEL,
        "choices": [choice], "usage": usage(prompt_tokens, length), "prompt_token_ids": null,
    })
}

fn usage(prompt: usize, output: usize) -> Value {
    json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output})
}

/// A page of 100 KB. As in vLLM's, nearly all of it is histograms.
fn metrics(has_plugin: bool) -> Bytes {
    let mut page = String::new();
    for name in ["num_requests_running", "num_requests_waiting", "prompt_tokens_total", "generation_tokens_total"] {
        let _ = writeln!(page, "# TYPE vllm:{name} gauge\nvllm:{name}{{engine=\"0\",model_name=\"{MODEL}\"}} 0.0");
    }
    while page.len() < 100_000 {
        let labels = format!("engine=\"0\",le=\"{}.0\",model_name=\"{MODEL}\"", page.len());
        let _ = writeln!(page, "vllm:request_prompt_tokens_bucket{{{labels}}} 0.0");
    }
    if has_plugin {
        page += "lastword_plugin_info{model_version=\"\",protocol=\"1\"} 1.0\n";
    }
    page.into()
}

fn ticks() -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() / TICK.as_nanos()) as u64 % TURN
}

/// How long ago the token with this id was sent, if that is under a second.
pub fn age_of(id: u64) -> Duration {
    TICK * ((ticks() + TURN + FIRST_WORD - id) % TURN) as u32
}
