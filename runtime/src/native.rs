//! Our own engine's front end. A request is checked and tokenised (`plan`), run by a request actor on a worker
//! (`actors`), and turned into chunks (`writer`).

pub mod actors;
pub mod document;
mod frames;
pub mod grammar_check;
pub mod model;
mod plan;
pub mod text;
pub mod tokens;
mod writer;

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use actix::{Addr, ArbiterHandle};
use actors::{
    request::{Job, Request},
    worker::Worker,
};
use lastword_policy::pod::{Rank, Refusal};
use model::Model;
use plan::Plan;
use strum::{IntoStaticStr, VariantArray};
use writer::shapes::{Card, Cards};

use crate::{
    answer::{Answer, Caller, Failure, Head, Shape, code},
    base::{
        budget::Claim,
        keys::{self, Identity},
        offload, resume,
        telemetry::TokenCounts,
    },
    http::{
        Core,
        body::{self, Body},
    },
    process::ticket::{Prefixes, Work},
};

const RESUME_KEY: &[u8] = b"\"resume\"";

pub struct FrontEnd {
    /// Responses have the first.
    names: Vec<String>,
    pub model: OnceLock<Arc<Model>>,
    pub workers: OnceLock<Arc<[Addr<Worker>]>>,
    started: i64,
    has_prefix_cache: bool,
    pub arbiter: ArbiterHandle,
}

#[derive(Clone, Copy, PartialEq, IntoStaticStr, VariantArray)]
#[strum(const_into_str)]
pub enum Route {
    #[strum(serialize = "/v1/chat/completions")]
    Chat,
    #[strum(serialize = "/v1/completions")]
    Completions,
    #[strum(serialize = "/generate")]
    Generate,
}

impl FrontEnd {
    pub fn new(names: Vec<String>, has_prefix_cache: bool, arbiter: ArbiterHandle) -> Self {
        let started = jiff::Timestamp::now().as_second();
        Self { names, model: OnceLock::new(), workers: OnceLock::new(), started, has_prefix_cache, arbiter }
    }

    fn model(&self) -> Result<&Arc<Model>, Failure> {
        self.model.get().ok_or(Refusal::Loading.into())
    }

    fn name(&self) -> &str {
        &self.names[0]
    }

    /// There is one model, so a request need not name it.
    fn check_name(&self, asked: Option<&str>) -> Result<(), Failure> {
        match asked.filter(|asked| !asked.is_empty() && !self.names.iter().any(|name| name == asked)) {
            None => Ok(()),
            Some(asked) => {
                let names = self.names.join("`, `");
                let message = format!("the model `{asked:.200}` does not exist: this server has `{names}`");
                Err(Failure::new(code::MODEL_NOT_FOUND, message).about("model"))
            }
        }
    }

    pub fn card(&self, name: &str) -> Result<Card, Failure> {
        self.check_name(Some(name))?;
        let max_model_len = self.model()?.context;
        Ok(Card { id: name.into(), object: "model", created: self.started, owned_by: "lastword", max_model_len })
    }

    pub fn cards(&self) -> Result<Cards, Failure> {
        Ok(Cards { object: "list", data: self.names.iter().map(|name| self.card(name)).collect::<Result<_, _>>()? })
    }

    pub async fn answer(
        self: Arc<Self>,
        core: &Arc<Core>,
        route: Route,
        body: Body,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let Caller { record, rank, only_warm_up, allows_new_weights, .. } = caller;
        let arrived = Instant::now();
        record.answered_by(self.name());
        // Under overload most requests end here. Only one that may resume an answer is worth parsing first.
        if body.bytes.len() <= offload::SMALL && memchr::memmem::find(&body.bytes, RESUME_KEY).is_none() {
            core.may_admit(rank, record.identity().owner)?;
        }
        let (size, this, shared, identity) = (body.bytes.len(), self.clone(), core.clone(), record.identity().clone());
        let (plan, claim) =
            offload::run(size, move || this.prepare(&shared, route, body, rank, &identity, allows_new_weights))
                .await??;
        let Plan { answers, mut writer, streamed, grammar, cache_salt, .. } = plan;
        let salt = core.keys.salt(record.identity(), false).unwrap_or(0);
        let salt = cache_salt.map_or(salt, |own| keys::salted(salt, own.as_bytes()));
        let grammar = match grammar {
            Some(grammar) => Some(grammar.checked(core, self.model()?).await?),
            None => None,
        };

        let (prompt_tokens, resumed) =
            (writer.prompt_tokens(), answers.iter().map(|it| it.tokens().len() as u64).sum());
        record.response_id(writer.id());
        record.tokens(TokenCounts {
            input: Some(prompt_tokens as u64),
            output: Some(resumed),
            ..TokenCounts::default()
        });
        let sequences = answers.iter().filter(|answer| answer.finish().is_none()).count();
        let rank = if resumed > 0 && record.identity().may_resume_first { Rank::Begun } else { rank };
        let work = (sequences > 0).then(|| Work { sequences, rank, prefixes: Prefixes::of(salt, answers[0].prompt()) });
        let (admitted, claim) = (core.admit(work, record.clone(), None).await?, Arc::new(claim));
        record.accepted();
        let job = Job {
            answers,
            grammar,
            salt,
            owner: record.identity().owner,
            choices_per_prompt: writer.choices_per_prompt,
            only_warm_up,
            has_prefix_cache: self.has_prefix_cache,
            workers: self.workers.get().expect("a pod with no worker admits nothing").clone(),
            board: core.board.clone(),
            arrived,
            _claim: claim.clone(),
        };
        let generation = Request::launch(job, admitted, &self.arbiter, core.metrics.clone());
        let mut head = Box::<Head>::default();
        if caller.takes_events {
            head.headers.insert(resume::PROMPT_TOKENS_HEADER, prompt_tokens.into());
        }
        let shape = if streamed || caller.takes_events || only_warm_up { Shape::Events } else { Shape::Whole };
        (writer.gives_resume, writer.is_typed) = (caller.wants_resume && shape == Shape::Events, caller.translates);
        Ok(Answer::new(shape, frames::of(head, generation, writer, claim, only_warm_up)))
    }

    /// The body is freed here, and its claim goes on for what has been made of it.
    fn prepare(
        &self,
        core: &Core,
        route: Route,
        body: Body,
        rank: Rank,
        caller: &Identity,
        allows_new_weights: bool,
    ) -> Result<(Plan, Claim), Failure> {
        let mut json = body.parse()?;
        let resumes = json["resume"].as_str().is_some_and(|resume| !resume.trim().is_empty());
        // The supervisor asks again, once the string has been checked.
        core.may_admit(if resumes && caller.may_resume_first { Rank::Begun } else { rank }, caller.owner)?;
        let identity = plan::resuming::identity(route, &json);
        body.restore_numbers(&mut json);
        let (plan, mut claim) = (Plan::new(route, &json, identity, self, allows_new_weights)?, body.claim);
        claim.resize(plan.bytes).map_err(|_| core.refuse_for_lack_of(body::MEMORY))?;
        Ok((plan, claim))
    }
}
