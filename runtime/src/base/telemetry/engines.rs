//! Adds wrapped engines' metrics to our own page.

use bytes::Bytes;
use indexmap::IndexMap;

/// With several engines, each sample gets a `worker` label. The format wants all samples of a family together.
pub fn append(page: &mut String, engines: &[Bytes]) {
    let mut families: IndexMap<&str, (Vec<&str>, String)> = IndexMap::new();
    for (worker, text) in engines.iter().enumerate() {
        let mut family = "";
        for line in str::from_utf8(text).unwrap_or_default().lines() {
            if let Some(described) = line.strip_prefix("# HELP ").or(line.strip_prefix("# TYPE ")) {
                family = described.split(' ').next().unwrap_or_default();
                let (comments, _) = families.entry(family).or_default();
                if !comments.iter().any(|known| known[..7] == line[..7]) {
                    comments.push(line);
                }
            } else if let Some(end) = line.find(['{', ' ']).filter(|_| !line.starts_with('#')) {
                let (name, rest) = line.split_at(end);
                let (_, samples) = families.entry(if name.starts_with(family) { family } else { name }).or_default();
                *samples += &match rest.strip_prefix('{') {
                    _ if engines.len() == 1 => format!("{line}\n"),
                    Some(labels) => format!("{name}{{worker=\"{worker}\",{labels}\n"),
                    None => format!("{name}{{worker=\"{worker}\"}}{rest}\n"),
                };
            }
        }
    }
    let is_ours = |family: &str| page.contains(&format!("# TYPE {family} "));
    families.retain(|family, _| !is_ours(family));
    for (comments, samples) in families.into_values() {
        page.extend(comments.into_iter().flat_map(|line| [line, "\n"]));
        *page += &samples;
    }
}
