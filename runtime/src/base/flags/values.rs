//! Reads the values of flags, as people write them.

use std::{ffi::OsStr, num::NonZeroUsize, time::Duration};

use actix_web::http::{Method, header::HeaderName};
use clap::{Arg, Command, Error, builder::TypedValueParser, error::ErrorKind};
use lastword_protocol::Device;
use serde_json::{Map, Value};

use super::{DeviceGroups, Devices};
use crate::base::secret::{Address, Secret};

pub fn duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
    let text = text.trim();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed.filter(|time| *time <= LONGEST).ok_or("expected a time such as 500ms, 10s, 2m or plain seconds".into())
}

pub fn at_least(least: Duration) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| Some(duration(text)?).filter(|time| *time >= least).ok_or(format!("it must be at least {least:?}"))
}

/// Reads addresses with commas between them. Unlike clap's own, its error does not quote the value.
#[derive(Clone)]
pub struct Addresses;

impl TypedValueParser for Addresses {
    type Value = Vec<Address>;

    fn parse_ref(&self, _: &Command, arg: Option<&Arg>, text: &OsStr) -> Result<Self::Value, Error> {
        let text = text.to_string_lossy();
        let addresses = Vec::from_iter(text.split(',').filter(|it| !it.trim().is_empty()).map(Address::new));
        let Some(at) = addresses.iter().position(|it| !it.is_valid()) else { return Ok(addresses) };
        let flag = arg.and_then(Arg::get_long).unwrap_or_default();
        let expected = "expected an address such as http://10.0.0.7:8000, with any password percent-encoded";
        Err(Error::raw(ErrorKind::ValueValidation, format!("item {} of --{flag}: {expected}\n", at + 1)))
    }
}

/// A bare `64` is more likely meant as mebibytes than as bytes.
pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.trim().parse::<bytesize::ByteSize>().ok().and_then(|size| usize::try_from(size.0).ok());
    bytes.filter(|bytes| *bytes >= 4096).ok_or("expected a size of at least 4KiB, such as 64MiB or 1Gi".into())
}

pub fn share(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .ok_or("expected a number above 0, up to 1".into())
}

/// A Secret made from a file usually ends in a newline.
pub fn secret(text: &str) -> Result<Secret, String> {
    Some(text.trim())
        .filter(|text| !text.is_empty())
        .map(Into::into)
        .ok_or("it is empty; leave it out to have none".into())
}

pub fn devices(text: &str) -> Result<Devices, String> {
    let text = text.trim().to_lowercase();
    let device = |name: &str| match name.split_once(':').unwrap_or((name, "")) {
        ("cpu", "") => Ok(Device::Cpu),
        ("cuda", "") => Ok(Device::Cuda(0)),
        ("cuda", index) => index.parse().map(Device::Cuda).map_err(|_| format!("{name:?} has no GPU number")),
        ("sim", "") => Ok(Device::Sim(Duration::from_millis(20))),
        ("sim", step) => duration(step).map(Device::Sim),
        _ => Err(format!("{name:?} is not cpu, cuda:N or sim:TIME")),
    };
    let names = text.split([',', ' ']).filter(|name| !name.is_empty() && text != "auto");
    let devices = names.map(device).collect::<Result<Vec<_>, _>>()?;
    let simulated = devices.iter().filter(|device| matches!(device, Device::Sim(_))).count();
    if simulated != 0 && simulated != devices.len() {
        return Err("sim runs a stand-in model, so it cannot be mixed with other devices".into());
    }
    Ok(Devices(devices))
}

pub fn device_groups(text: &str) -> Result<DeviceGroups, String> {
    let group = |text: &str| match &devices(&text.replace('+', ","))?.0[..] {
        [Device::Cpu] => Ok(Vec::new()),
        members => members
            .iter()
            .map(|it| if let Device::Cuda(index) = it { Some(*index) } else { None })
            .collect::<Option<Vec<_>>>()
            .filter(|cards| !cards.is_empty())
            .ok_or(format!("{text:?} is not cpu, cuda:N or a group such as cuda:0+cuda:1")),
    };
    let text = text.split('+').map(str::trim).collect::<Vec<_>>().join("+");
    let groups = text.split([',', ' ']).filter(|name| !name.is_empty() && !text.eq_ignore_ascii_case("auto"));
    groups.map(group).collect::<Result<_, _>>().map(DeviceGroups)
}

pub fn path(text: &str) -> Result<String, String> {
    match text.trim() {
        text if text.is_empty() || text.contains("://") || text.contains(char::is_whitespace) => {
            Err("expected a path such as /healthz".into())
        }
        text => Ok(format!("/{}", text.trim_start_matches('/'))),
    }
}

pub fn route(text: &str) -> Result<String, String> {
    let is_plain = |route: &String| !route.trim_end_matches('*').contains(['{', '}', '*', '?']);
    path(text).ok().filter(is_plain).ok_or("expected a path such as /predict, which may end in *".into())
}

pub fn name(text: &str) -> Result<String, String> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name in the list is empty".into())
}

/// As in vLLM, `32k` is 32,000 and `32K` is 32,768.
pub fn count(text: &str) -> Result<NonZeroUsize, String> {
    let text = text.trim();
    let units = [('k', 1e3), ('K', 1024.0), ('m', 1e6), ('M', 1024.0 * 1024.0)];
    let scaled = |(suffix, unit): (char, f64)| Some((text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit).round());
    let number = units.into_iter().find_map(scaled).map(|number| number as usize).or(text.parse().ok());
    number
        .and_then(NonZeroUsize::new)
        .ok_or("expected a number above 0, such as 4096, 32k (32,000) or 32K (32,768)".into())
}

pub fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object, in single quotes for a shell: {error}"))
}

#[derive(Clone)]
pub enum Allowed<T> {
    Any,
    Only(Vec<T>),
}

/// A browser writes an origin in lower case, with no last slash.
pub fn origins(text: &str) -> Result<Allowed<String>, String> {
    allowed(text, "an origin such as https://app.example.com", |origin| {
        let origin = origin.trim_end_matches('/').to_lowercase();
        let is_origin = origin.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*']));
        (is_origin || origin == "null").then_some(origin)
    })
}

pub fn methods(text: &str) -> Result<Allowed<Method>, String> {
    allowed(text, "a method such as POST", |method| method.to_uppercase().parse().ok())
}

pub fn headers(text: &str) -> Result<Allowed<HeaderName>, String> {
    allowed(text, "a header's name", |name| name.parse().ok())
}

/// vLLM takes a JSON list. Its brackets and quotes may be left out, as when a shell has eaten them.
fn allowed<T>(text: &str, expected: &str, read: impl Fn(&str) -> Option<T>) -> Result<Allowed<T>, String> {
    let text = text.trim();
    let list = text.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(text);
    let items: Vec<_> = list.split([',', ' ', '\n', '"', '\'']).filter(|item| !item.is_empty()).collect();
    if items.contains(&"*") {
        return Ok(Allowed::Any);
    }
    let read = |item| read(item).ok_or(format!("{item:?} is not {expected}"));
    items.into_iter().map(read).collect::<Result<_, _>>().map(Allowed::Only)
}
