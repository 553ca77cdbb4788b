//! The file of `--api-key-file`. Each line has a name and its keys. No error quotes any of it.

use std::{collections::HashMap, fs, io, path::Path, sync::LazyLock};

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use regex::Regex;

use crate::base::secret::{ExposeSecret, Secret};

/// People write `NAME: KEY`, `NAME=KEY` and `NAME,KEY` too.
static LINE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"\A["']?([\w.@-]{1,64})["']?(?:\s*[:=,;]\s*|\s+)([^=\s].*)\z"#).expect("it is valid")
});

pub fn read(path: &Path) -> io::Result<Secret> {
    fs::read_to_string(path).map(Into::into)
}

pub fn parse(text: &Secret) -> Result<IndexMap<String, Vec<Secret>>> {
    let (mut named, mut names) = (IndexMap::<String, Vec<Secret>>::new(), HashMap::new());
    for (number, line) in (1..).zip(text.expose_secret().trim_start_matches('\u{FEFF}').lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let Some((_, [name, keys])) = LINE.captures(line).map(|it| it.extract()) else {
            bail!("line {number} is not `NAME KEY`, where a name has up to 64 letters, digits, `.`, `_`, `@` and `-`");
        };
        let mut words = keys.split_whitespace();
        let key = words.next().unwrap_or_default().trim_matches(['"', '\'']);
        // A surname or a remark must not become a key.
        ensure!(
            words.next().is_none_or(|word| word.starts_with('#')) && !key.contains(','),
            "line {number} has more than a name and a key: give each of a name's keys a line of its own"
        );
        ensure!(!key.is_empty() && !key.starts_with('#'), "line {number} has a name and no key");
        ensure!(*names.entry(key).or_insert(name) == name, "line {number} has a key that another name has too");
        named.entry(name.into()).or_default().push(key.into());
    }
    Ok(named)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_may_be_written_in_any_usual_way() {
        for line in
            ["a.b k=1:/==", "a.b: k=1:/==", "a.b=k=1:/==", "\u{FEFF}\"a.b\",'k=1:/==' # old\r", " a.b\tk=1:/== "]
        {
            let named = parse(&format!("{line}\n\n# A note\nc x\na.b new").into()).unwrap();
            assert_eq!(named["a.b"].iter().map(|it| it.expose_secret()).collect::<Vec<_>>(), ["k=1:/==", "new"]);
        }
    }

    #[test]
    fn a_line_that_is_unclear_is_refused_and_not_quoted() {
        for line in ["SECRET", "SECRET==", "a:", "a # SECRET", "Ann Lee SECRET", "a SECRET,SECRET2", "b first", "a ''"]
        {
            let error = parse(&format!("a first\n{line}").into()).unwrap_err().to_string();
            assert!(error.starts_with("line 2 ") && !error.contains("SECRET"), "{line}: {error}");
        }
    }
}
