//! Which of a Service's ports is the API's. An EndpointSlice has them in no promised order.

use k8s_openapi::api::{core::v1::ServicePort, discovery::v1::EndpointPort};

/// Words in the names that charts give to other ports, such as `zmq-port` and `metrics-inference-server`.
const OTHER_USES: [&str; 7] = ["metrics", "prom", "grpc", "zmq", "ucx", "admin", "health"];

#[derive(Debug, PartialEq)]
pub enum Choice {
    Sure(u16),
    /// Several will do, and this is the Service's first of them.
    First(u16),
    /// The Service's own list may decide it.
    Unsure,
}

/// `declared` is the Service's own list, if that has been read.
pub fn choose(ports: &[EndpointPort], wanted: Option<&str>, declared: &[ServicePort]) -> Choice {
    let tcp = ports.iter().filter(|it| it.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
    let named = |it: &EndpointPort| Some((it.name.clone().unwrap_or_default(), u16::try_from(it.port?).ok()?));
    let mut ports: Vec<_> = tcp.filter_map(named).collect();
    let by_name = |ports: &[(String, u16)], name: &str| ports.iter().find(|it| it.0 == name).map(|it| it.1);
    let name_of = |it: &ServicePort| it.name.clone().unwrap_or_default();
    if let Some(wanted) = wanted {
        let in_service = declared.iter().find(|it| it.port.to_string() == wanted).map(name_of);
        let on_pod = ports.iter().map(|it| it.1).find(|port| port.to_string() == wanted);
        let found = by_name(&ports, in_service.as_deref().unwrap_or(wanted)).or(on_pod);
        return found.map_or(Choice::Unsure, Choice::Sure);
    }
    let may_be_the_api = |(name, _): &(String, u16)| !OTHER_USES.iter().any(|word| name.contains(word));
    if ports.iter().any(may_be_the_api) {
        ports.retain(may_be_the_api);
    }
    match (by_name(&ports, "http"), &ports[..]) {
        (Some(port), _) | (_, &[(_, port)]) => Choice::Sure(port),
        _ => declared.iter().find_map(|it| by_name(&ports, &name_of(it))).map_or(Choice::Unsure, Choice::First),
    }
}

pub fn describe(ports: &[EndpointPort]) -> String {
    let one = |it: &EndpointPort| format!("{} ({})", it.name.as_deref().unwrap_or_default(), it.port.unwrap_or(0));
    let mut all: Vec<_> = ports.iter().map(one).collect();
    all.sort();
    all.join(", ")
}

#[cfg(test)]
mod tests {
    use super::{Choice::*, *};

    #[test]
    fn the_choice_does_not_depend_on_a_slices_order() {
        let declared = |name: &str, port| ServicePort { name: Some(name.into()), port, ..Default::default() };
        let service = [declared("metrics", 90), declared("b", 80), declared("a", 81)];
        for (names, wanted, declared, right) in [
            (&["grpc"][..], None, &[][..], Sure(1)),
            (&["web", "http"], None, &[], Sure(2)),
            (&["zmq-port", "service-port", "ucx-port"], None, &[], Sure(2)),
            (&["http-metrics", "grpc-inference-server", "http-inference-server"], None, &[], Sure(3)),
            (&["a", "b", "metrics"], None, &[], Unsure),
            (&["a", "b", "metrics"], None, &service, First(2)),
            (&["a", "b", "http"], Some("a"), &[], Sure(1)),
            (&["a", "b"], Some("2"), &[], Sure(2)),
            (&["a", "b"], Some("81"), &service, Sure(1)),
            (&["http"], Some("c"), &service, Unsure),
        ] {
            let port = |(port, name): (i32, &&str)| EndpointPort {
                name: Some(name.to_string()),
                port: Some(port),
                ..Default::default()
            };
            let mut ports: Vec<_> = (1..).zip(names).map(port).collect();
            for _ in names {
                ports.rotate_left(1);
                assert_eq!(choose(&ports, wanted, declared), right, "{names:?}");
            }
        }
    }
}
