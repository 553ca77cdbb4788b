//! The digest that ties a resume string to its request.

use std::{collections::BTreeMap, io::BufWriter};

use sha2::{Digest as _, Sha256};

use crate::base::resume::{self, Digest};

/// The same however the members are ordered, spaced and escaped, and with or without null ones.
pub fn digest<'a>(route: &str, members: impl Iterator<Item = (&'a str, &'a [u8])>) -> Digest {
    let matters = |(name, value): &(&str, &[u8])| *value != b"null" && !resume::INCIDENTAL.contains(name);
    let mut hasher = Sha256::new_with_prefix(route);
    for (name, value) in members.filter(matters).collect::<BTreeMap<_, _>>() {
        hasher.update(name);
        // What does not transcode, such as half a surrogate pair, counts up to the fault.
        let _ = serde_transcode::transcode(
            &mut serde_json::Deserializer::from_slice(value),
            &mut serde_json::Serializer::new(BufWriter::new(&mut hasher)),
        );
    }
    resume::digest(hasher)
}
