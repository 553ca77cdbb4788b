//! Keeps the list of upstreams from Services' EndpointSlices.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt, stream};
use k8s_openapi::api::{
    core::v1::{Service, ServicePort},
    discovery::v1::{Endpoint, EndpointSlice},
};
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, reflector, watcher},
};
use tokio::{sync::oneshot, time::timeout};
use tracing::{error, warn};

use super::ports::{self, Choice};
use crate::{
    base::{flags, secret::Address},
    relay::{Dispatcher, Listing, upstream::key_of},
};

/// And how long after a failure it is read again.
const READ_SERVICE_TIMEOUT: Duration = Duration::from_secs(5);

/// One entry of `--service`.
struct Source {
    given: String,
    name: String,
    port: Option<String>,
    services: Api<Service>,
    /// The Service's own ports, which are read again whenever those of its slices change.
    declared: Vec<ServicePort>,
    lacks_declared: bool,
    ports_seen: Vec<String>,
}

/// With its uid and its address.
type Pod = (Option<String>, SocketAddr, Listing);

/// Returns once the first list is in.
pub async fn start(options: &flags::Gateway, dispatcher: Arc<Dispatcher>) -> Result<()> {
    let client = super::kubernetes::client().await.context("--service needs a service account or a kubeconfig")?;
    let follow = |(at, given): (usize, &String)| follow(&client, given).map(move |pods| (at, pods)).boxed();
    let mut lists = stream::select_all(options.service.iter().enumerate().map(follow));
    let (count, (listed, wait)) = (options.service.len(), oneshot::channel());
    actix::spawn(async move {
        let (mut known, mut listed) = (BTreeMap::new(), Some(listed));
        while let Some((at, pods)) = lists.next().await {
            known.insert(at, pods);
            dispatcher.list(one_for_each_pod(known.values().flatten().cloned().collect()));
            if let Some(listed) = listed.take_if(|_| known.len() == count) {
                let _ = listed.send(());
            }
        }
    });
    Ok(wait.await?)
}

/// The whole list, each time that it changes. Through an error the last one stands.
fn follow(client: &Client, given: &str) -> impl Stream<Item = Vec<Pod>> + use<> {
    let (service, port) = given.split_once(':').map_or((given, None), |(service, port)| (service, Some(port.into())));
    let (namespace, name) = service.split_once('/').unwrap_or((client.default_namespace(), service));
    let config = watcher::Config::default().labels(&format!("kubernetes.io/service-name={name}"));
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), namespace);
    let watch = move || watcher(slices.clone(), config.clone()).boxed();
    // The crate lists again only after a 410. A control plane that was restored refuses the old version with a 504.
    let events = stream::unfold((watch(), watch), async |(mut events, watch)| {
        let event = events.next().await?;
        let next = if event.is_err() { watch() } else { events };
        Some((event, (next, watch)))
    });
    let (store, writer) = reflector::store();
    let services = Api::namespaced(client.clone(), namespace);
    let source = Source {
        given: given.into(),
        name: name.into(),
        port,
        services,
        declared: Vec::new(),
        lacks_declared: false,
        ports_seen: Vec::new(),
    };
    let events = events.default_backoff().reflect(writer).boxed();
    stream::unfold((source, events, store), async |(mut source, mut events, store)| {
        loop {
            let Ok(event) = timeout(READ_SERVICE_TIMEOUT, events.next()).await else {
                if source.lacks_declared {
                    return Some((source.pods(&store.state()).await, (source, events, store)));
                }
                continue;
            };
            match event? {
                Ok(watcher::Event::Init | watcher::Event::InitApply(_)) => {}
                Ok(_) => return Some((source.pods(&store.state()).await, (source, events, store))),
                Err(error) => {
                    let error = format!("{:#}", anyhow::Error::from(error));
                    warn!(service = source.given, error, "The Service's EndpointSlices cannot be watched");
                }
            }
        }
    })
}

impl Source {
    async fn pods(&mut self, slices: &[Arc<EndpointSlice>]) -> Vec<Pod> {
        let with_ports = slices.iter().filter_map(|it| Some((it, it.ports.as_deref().filter(|it| !it.is_empty())?)));
        let mut seen: Vec<_> = with_ports.clone().map(|(_, ports)| ports::describe(ports)).collect();
        seen.sort();
        seen.dedup();
        let is_new = std::mem::replace(&mut self.ports_seen, seen) != self.ports_seen;
        let is_unsure = |ports| ports::choose(ports, self.port.as_deref(), &[]) == Choice::Unsure;
        self.lacks_declared = (is_new || self.lacks_declared) && with_ports.clone().any(|(_, ports)| is_unsure(ports));
        if self.lacks_declared {
            // The gateway's role need not allow this.
            let service = timeout(READ_SERVICE_TIMEOUT, self.services.get(&self.name)).await.ok().and_then(Result::ok);
            if let Some(ports) = service.and_then(|it| it.spec?.ports) {
                (self.declared, self.lacks_declared) = (ports, false);
            }
        }
        let mut pods = Vec::new();
        for (slice, ports) in with_ports {
            let choice = ports::choose(ports, self.port.as_deref(), &self.declared);
            if is_new {
                self.report(&choice, &ports::describe(ports));
            }
            if let Choice::Sure(port) | Choice::First(port) = choice {
                pods.extend(slice.endpoints.iter().filter_map(|endpoint| pod_of(endpoint, port)));
            }
        }
        pods
    }

    fn report(&self, choice: &Choice, ports: &str) {
        let service = &self.given;
        match choice {
            Choice::Sure(_) => {}
            Choice::First(used) => warn!(
                service,
                ports, used, "The Service has several ports, so its first is used. Name one with --service NAME:PORT"
            ),
            Choice::Unsure if self.port.is_some() => error!(service, ports, "The Service has no such port"),
            Choice::Unsure => {
                error!(service, ports, "The Service has several ports. Name the API's with --service NAME:PORT")
            }
        }
    }
}

/// One that is terminating is left out, which makes it count as leaving. One that is not ready gets no request, but is
/// probed and tried meanwhile.
fn pod_of(endpoint: &Endpoint, port: u16) -> Option<Pod> {
    let conditions = endpoint.conditions.clone().unwrap_or_default();
    let address = SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port);
    let uid = endpoint.target_ref.as_ref().and_then(|it| it.uid.clone());
    let name = endpoint.target_ref.as_ref().and_then(|it| it.name.clone());
    let listing = Listing {
        address: Address::new(&address.to_string()),
        is_ready: conditions.ready != Some(false),
        cohort: Some(key_of(name.as_deref().map_or(address.to_string(), |name| template_of(name).into()))),
        name,
        node: endpoint.node_name.clone(),
    };
    (conditions.terminating != Some(true)).then_some((uid, address, listing))
}

/// A ReplicaSet names its pods by its own name and five random characters. Any other pod stands alone.
fn template_of(pod: &str) -> &str {
    pod.rsplit_once('-').filter(|(_, random)| random.len() == 5).map_or(pod, |(template, _)| template)
}

/// A Service with both families lists each pod twice. A server that listens on one only is more likely on IPv4.
fn one_for_each_pod(mut all: Vec<Pod>) -> Vec<Listing> {
    all.sort_by_key(|(uid, address, _)| (uid.clone(), *address));
    all.dedup_by(|(pod, address, _), (earlier, kept, _)| {
        pod.is_some() && pod == earlier && address.port() == kept.port()
    });
    all.into_iter().map(|(.., listing)| listing).collect()
}
