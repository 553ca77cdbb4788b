//! Keeps the list of upstreams: fixed, or from a Service's EndpointSlices.

use std::{net::SocketAddr, sync::Arc};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{
    Api,
    runtime::{WatchStreamExt, reflector, watcher},
};
use tracing::warn;

use crate::{cli, relay::Dispatcher};

/// Returns once the first list is in.
pub async fn start(options: &cli::Gateway, dispatcher: Arc<Dispatcher>) -> Result<()> {
    let Some(service) = options.service.as_deref().map(str::trim) else {
        dispatcher.list(options.backends.iter().filter(|url| !url.is_empty()).cloned().collect());
        return Ok(());
    };
    let client = super::kubernetes::client().await.context("--service needs a service account or a kubeconfig")?;
    let (namespace, name) = service.split_once('/').unwrap_or((client.default_namespace(), service));
    let config = watcher::Config::default().labels(&format!("kubernetes.io/service-name={name}"));
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), namespace);
    let (store, writer) = reflector::store();
    let (events, listed) = (watcher(slices, config).default_backoff().reflect(writer), store.clone());
    actix::spawn(events.for_each(move |event| {
        match event {
            Ok(_) => dispatcher.list(store.state().iter().flat_map(|slice| addresses(slice)).collect()),
            // The last list stands meanwhile.
            Err(error) => warn!(
                error = format!("{:#}", anyhow::Error::from(error)),
                "The Service's EndpointSlices cannot be watched"
            ),
        }
        std::future::ready(())
    }));
    Ok(listed.wait_until_ready().await?)
}

/// Pods that are not ready are listed too, because the gateway's own probes are quicker than the kubelet's. One that is
/// terminating is not, which makes it count as leaving.
fn addresses(slice: &EndpointSlice) -> Vec<String> {
    let ports = slice.ports.as_deref().unwrap_or_default();
    let port = ports.iter().find(|port| port.name.as_deref() == Some("http")).or(ports.first());
    let staying = slice.endpoints.iter();
    let staying = staying.filter(|it| it.conditions.as_ref().and_then(|it| it.terminating) != Some(true));
    let address = |ip: &String| Some(SocketAddr::new(ip.parse().ok()?, port?.port?.try_into().ok()?));
    staying.filter_map(|it| address(it.addresses.first()?)).map(|address| format!("http://{address}")).collect()
}
