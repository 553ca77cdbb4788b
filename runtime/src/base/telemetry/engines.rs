//! Adds wrapped engines' metrics to our own page.

use bytes::Bytes;
use indexmap::IndexMap;

use super::picker::Total;

#[derive(Default)]
struct Family<'a> {
    comments: Vec<&'a str>,
    /// Each with the number of its engine.
    samples: Vec<(usize, String)>,
}

/// With several engines, each sample gets a `worker` label, but for those that an endpoint picker reads. `held` requests
/// wait for an engine. The format wants all samples of a family together.
pub fn append(page: &mut String, engines: &[Bytes], held: usize) {
    let mut families: IndexMap<&str, Family> = IndexMap::new();
    for (worker, text) in engines.iter().enumerate() {
        let mut family = "";
        for line in str::from_utf8(text).unwrap_or_default().lines() {
            if let Some(described) = line.strip_prefix("# HELP ").or(line.strip_prefix("# TYPE ")) {
                family = described.split(' ').next().unwrap_or_default();
                let comments = &mut families.entry(family).or_default().comments;
                if !comments.iter().any(|known| known[..7] == line[..7]) {
                    comments.push(line);
                }
            } else if let Some(end) = line.find(['{', ' ']).filter(|_| !line.starts_with('#')) {
                let (name, rest) = line.split_at(end);
                let sample = match rest.strip_prefix('{') {
                    _ if engines.len() == 1 || Total::of(name).is_some() => format!("{line}\n"),
                    Some(labels) => format!("{name}{{worker=\"{worker}\",{labels}\n"),
                    None => format!("{name}{{worker=\"{worker}\"}}{rest}\n"),
                };
                let is_its_own = !name.starts_with(family) || Total::of(name).is_some();
                families.entry(if is_its_own { name } else { family }).or_default().samples.push((worker, sample));
            }
        }
    }
    let is_ours = |family: &str| page.contains(&format!("# TYPE {family} "));
    families.retain(|family, _| !is_ours(family));
    for (name, Family { comments, samples }) in families {
        page.extend(comments.into_iter().flat_map(|line| [line, "\n"]));
        match Total::of(name) {
            Some(total) => page.extend(total.line(&samples, held)),
            None => page.extend(samples.into_iter().map(|(_, line)| line)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endpoint_picker_finds_one_series_for_the_whole_pod() {
        let engine = |waiting, usage, adapter: &str, time| {
            let lora = |running, time| {
                format!("vllm:lora_requests_info{{max_lora=\"2\",running_lora_adapters=\"{running}\"}} {time}\n")
            };
            let gauges = format!(
                "vllm:num_requests_waiting{{model_name=\"a\\\"b\"}} {waiting}\nvllm:kv_cache_usage_perc {usage}\n\
                 vllm:cache_config_info{{block_size=\"16\",num_gpu_blocks=\"100\"}} 1.0\nother 1.0\n"
            );
            Bytes::from(gauges + &lora(adapter, time) + &lora("unloaded", 1.0))
        };
        let mut page = String::new();
        append(&mut page, &[engine(1.0, 0.25, "x", 5.0), engine(7.0, 0.75, "y,x", 6.0)], 2);
        let wanted = [
            r#"vllm:num_requests_waiting{model_name="a\"b"} 10"#,
            "vllm:kv_cache_usage_perc 0.5",
            r#"vllm:cache_config_info{block_size="16",num_gpu_blocks="200"} 1"#,
            r#"other{worker="0"} 1.0"#,
            r#"other{worker="1"} 1.0"#,
            r#"vllm:lora_requests_info{max_lora="4",running_lora_adapters="x,y"} 6"#,
        ];
        assert_eq!(Vec::from_iter(page.lines()), wanted);
    }

    #[test]
    fn a_request_counts_once_however_many_ranks_work_on_it() {
        let series =
            [(0, 0, 0, 3), (0, 1, 0, 3), (0, 0, 1, 3), (1, 2, 0, 4), (1, 3, 1, 4)].map(|(dp, tp, pp, count)| {
                format!("sglang:num_running_reqs{{dp_rank=\"{dp}\",pp_rank=\"{pp}\",tp_rank=\"{tp}\"}} {count}.0\n")
            });
        let (mut page, engine) = (String::new(), Bytes::from(series.concat()));
        append(&mut page, &[engine.clone(), engine], 0);
        assert_eq!(page, "sglang:num_running_reqs{dp_rank=\"0\",pp_rank=\"0\",tp_rank=\"0\"} 14\n");
    }
}
