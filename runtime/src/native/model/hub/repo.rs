//! A repository on the hub, where its files go, and what the hub says about them.

use std::{
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, RequestBuilder, Url, header, redirect::Policy};
use serde::Deserialize;

use super::retry::{Patience, Tries, checked};
use crate::base::secret::{ExposeSecret, Secret};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 10;

pub struct Repo {
    pub id: String,
    endpoint: Secret,
    token: Option<Secret>,
    pub cache: PathBuf,
}

#[derive(Deserialize)]
pub struct Listing {
    pub sha: String,
    pub siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
pub struct Sibling {
    pub rfilename: String,
}

/// A file's content, as the hub describes it.
pub struct Blob {
    /// Its name in the cache. The hub's own is a hash.
    pub etag: String,
    pub size: Option<u64>,
}

impl Repo {
    /// By the variables that Python's client reads, in its order.
    pub fn from_env(id: &str, cache: Option<&Path>) -> Self {
        let user = env::home_dir().unwrap_or_default();
        let path =
            |name| setting(name).map(|path| path.strip_prefix("~/").map_or(PathBuf::from(&path), |it| user.join(it)));
        let home = path("HF_HOME").unwrap_or(path("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface"));
        let saved = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok().and_then(trimmed);
        let token = setting("HF_TOKEN").or(setting("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
        let cache = cache.map(PathBuf::from).or(path("HF_HUB_CACHE")).or(path("HUGGINGFACE_HUB_CACHE"));
        Self {
            id: id.into(),
            endpoint: setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")).map(Into::into),
            cache: cache.unwrap_or(home.join("hub")),
        }
    }

    pub fn path(&self, part: &str) -> PathBuf {
        self.cache.join(self.folder_name()).join(part)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.path("snapshots").join(commit)
    }

    pub fn locks(&self) -> PathBuf {
        self.cache.join(".locks").join(self.folder_name())
    }

    pub async fn list(&self, revision: &str, patience: Patience) -> Result<Listing> {
        let url = format!(
            "{}/api/models/{}/revision/{}",
            self.endpoint.expose_secret(),
            self.id,
            revision.replace('/', "%2F")
        );
        let ask = async || -> Result<Listing> {
            let request = self.authorised(Client::builder().timeout(ANSWER_TIMEOUT).build()?.get(&url));
            Ok(checked(request.send().await?)?.json().await?)
        };
        let mut tries = Tries::new(patience);
        loop {
            match ask().await {
                Ok(listing) => {
                    ensure!(is_name(&listing.sha), "{:?} is no commit", listing.sha);
                    return Ok(listing);
                }
                // Most starts with a cached copy have nothing to download, and should not wait to learn it.
                Err(error) if patience == Patience::Brief => return Err(error),
                Err(error) => tries.wait_after(error, 0).await?,
            }
        }
    }

    /// The hub describes a large file as it redirects to its storage, whose own ETag is another.
    pub async fn describe(&self, commit: &str, name: &str, patience: Patience) -> Result<Blob> {
        let client = Client::builder()
            .redirect(Policy::none())
            .connect_timeout(ANSWER_TIMEOUT)
            .timeout(patience.silence())
            .build()?;
        let mut url = Url::parse(&self.url(commit, name))?;
        for _ in 0..MAX_REDIRECTS {
            let request = client.head(url.clone()).header(header::ACCEPT_ENCODING, "identity");
            let response = checked(self.authorised(request).send().await?)?;
            let text = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            let next = text("location").filter(|_| response.status().is_redirection()).and_then(|to| url.join(to).ok());
            let own_size = text("content-length").filter(|_| next.is_none());
            let size = text("x-linked-size").or(own_size).and_then(|size| size.parse().ok());
            match next.filter(|next| next.host() == url.host() && text("x-linked-etag").is_none()) {
                Some(next) => url = next,
                None => {
                    let etag =
                        text("x-linked-etag").or(text("etag")).map(|it| it.trim_start_matches("W/").trim_matches('"'));
                    return Ok(Blob {
                        etag: etag.filter(|etag| is_name(etag)).context("the hub gave no ETag")?.into(),
                        size,
                    });
                }
            }
        }
        bail!("the hub redirects without end")
    }

    pub fn get(&self, commit: &str, name: &str, patience: Patience) -> Result<RequestBuilder> {
        let client = Client::builder().connect_timeout(ANSWER_TIMEOUT).read_timeout(patience.silence()).build()?;
        Ok(self.authorised(client.get(self.url(commit, name))).header(header::ACCEPT_ENCODING, "identity"))
    }

    fn url(&self, commit: &str, name: &str) -> String {
        format!("{}/{}/resolve/{commit}/{name}", self.endpoint.expose_secret(), self.id)
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.id.replace('/', "--"))
    }

    fn authorised(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.token {
            Some(token) => request.bearer_auth(token.expose_secret()),
            None => request,
        }
    }
}

/// Safe as one part of a path or a URL.
pub fn is_name(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

pub fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().and_then(trimmed)
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
