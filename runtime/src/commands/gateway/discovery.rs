//! Keeps the list of upstreams from Services' EndpointSlices.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::{
    Api,
    runtime::{WatchStreamExt, reflector, watcher},
};
use tracing::warn;

use crate::{base::flags, relay::Dispatcher};

/// Returns once the first list is in.
pub async fn start(options: &flags::Gateway, dispatcher: Arc<Dispatcher>) -> Result<()> {
    let client = super::kubernetes::client().await.context("--service needs a service account or a kubeconfig")?;
    let watch = |service: &String| {
        let (namespace, name) = service.split_once('/').unwrap_or((client.default_namespace(), service));
        let config = watcher::Config::default().labels(&format!("kubernetes.io/service-name={name}"));
        let slices = Api::<EndpointSlice>::namespaced(client.clone(), namespace);
        let ((store, writer), service) = (reflector::store(), service.clone());
        (store, watcher(slices, config).default_backoff().reflect(writer).map(move |it| (service.clone(), it)).boxed())
    };
    let (stores, events): (Vec<_>, Vec<_>) = options.service.iter().map(watch).unzip();
    let listed = stores.clone();
    actix::spawn(stream::select_all(events).for_each(move |(service, event)| {
        match event {
            Ok(_) => dispatcher.list(one_for_each_pod(stores.iter().flat_map(|store| store.state()))),
            // The last list stands meanwhile.
            Err(error) => warn!(
                service,
                error = format!("{:#}", anyhow::Error::from(error)),
                "The Service's EndpointSlices cannot be watched"
            ),
        }
        std::future::ready(())
    }));
    for store in listed {
        store.wait_until_ready().await?;
    }
    Ok(())
}

/// A Service with both families lists each pod twice. A server that listens on one only is more likely on IPv4.
fn one_for_each_pod(slices: impl Iterator<Item = Arc<EndpointSlice>>) -> BTreeSet<String> {
    let mut all: Vec<_> = slices.flat_map(|slice| addresses(&slice)).collect();
    all.sort();
    all.dedup_by(|(pod, address), (earlier, kept)| pod.is_some() && pod == earlier && address.port() == kept.port());
    all.into_iter().map(|(_, address)| format!("http://{address}")).collect()
}

/// Pods that are not ready are listed too, because the gateway's own probes are quicker than the kubelet's. One that is
/// terminating is not, which makes it count as leaving. Each comes with its pod's uid.
fn addresses(slice: &EndpointSlice) -> Vec<(Option<String>, SocketAddr)> {
    let ports = slice.ports.as_deref().unwrap_or_default();
    let port = ports.iter().find(|port| port.name.as_deref() == Some("http")).or(ports.first());
    let staying = slice.endpoints.iter();
    let staying = staying.filter(|it| it.conditions.as_ref().and_then(|it| it.terminating) != Some(true));
    let address = |ip: &String| Some(SocketAddr::new(ip.parse().ok()?, port?.port?.try_into().ok()?));
    let uid = |it: &Endpoint| it.target_ref.as_ref()?.uid.clone();
    staying.filter_map(|it| Some((uid(it), address(it.addresses.first()?)?))).collect()
}
