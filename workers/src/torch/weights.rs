//! Reads tensors by name from a folder of safetensors, or makes them up.

use std::{
    cell::Cell,
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use lastword_protocol::mix;
use safetensors::{Dtype, SafeTensors, tensor::TensorInfo};
use tch::{Device, Kind, Tensor};

pub enum Weights {
    /// With a checksum of what has been read, if one is kept.
    Files(HashMap<String, Stored>, Cell<Option<u64>>),
    Dummy(Kind, Device),
}

pub struct Stored {
    file: PathBuf,
    offset: usize,
    info: TensorInfo,
}

impl Weights {
    pub fn open(folder: &Path, keeps_checksum: bool) -> Result<Self> {
        let mut tensors = HashMap::new();
        for name in shards(folder)? {
            let file = folder.join(name);
            let (header, metadata) = header(&file).with_context(|| format!("cannot read {}", file.display()))?;
            for (name, info) in metadata.tensors() {
                let offset = size_of::<u64>() + header + info.data_offsets.0;
                tensors.insert(name, Stored { file: file.clone(), offset, info: info.clone() });
            }
        }
        Ok(Self::Files(tensors, Cell::new(keeps_checksum.then_some(0))))
    }

    /// Of every byte that has been read, in any order. Saved prefixes hold it, so it must never change.
    pub fn checksum(&self) -> Option<u64> {
        if let Self::Files(_, checksum) = self { checksum.get() } else { None }
    }

    /// The type that the embedding table is stored in, which stands for the whole model's.
    pub fn kind(&self) -> Result<Kind> {
        match self {
            Self::Files(..) => self.stored("model.embed_tokens.weight")?.kind(),
            Self::Dummy(kind, _) => Ok(*kind),
        }
    }

    /// Reads tensors of the given shapes and joins them along their first dimension.
    ///
    /// The whole is allocated first and nothing else is put on the device, because the holes that temporary tensors
    /// leave between weights can strand gigabytes in a GPU's allocator.
    pub fn get(&self, parts: &[(String, Vec<usize>)], options: (Kind, Device)) -> Result<Tensor> {
        let mut size: Vec<i64> = parts[0].1.iter().map(|&n| n as i64).collect();
        size[0] = parts.iter().map(|(_, shape)| shape[0] as i64).sum();
        let (whole, mut first) = (Tensor::f_empty(size, options)?, 0);
        for (name, shape) in parts {
            let mut part = whole.narrow(0, first, shape[0] as i64);
            first += shape[0] as i64;
            let source = match self {
                Self::Files(..) => (self.stored(name)?.kind()?, Device::Cpu),
                Self::Dummy(kind, device) => (*kind, *device),
            };
            if source == options {
                self.read(name, shape, &mut part)?;
            } else {
                let mut staged = Tensor::f_empty(part.size(), source)?;
                self.read(name, shape, &mut staged)?;
                part.f_copy_(&staged)?;
            }
        }
        Ok(whole)
    }

    /// `tensor` is new, contiguous and of this shape, with the type and device that the weights come in.
    fn read(&self, name: &str, shape: &[usize], tensor: &mut Tensor) -> Result<()> {
        if let Self::Dummy(..) = self {
            // The same for every worker, so that a stream can move between them.
            tch::manual_seed(name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte))) as i64);
            let mean = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
            return Ok(tensor.f_uniform_(mean - 0.03, mean + 0.03).map(drop)?);
        }
        let stored = self.stored(name)?;
        let (file, found) = (stored.file.display(), &stored.info.shape);
        ensure!(found == shape, "{name} in {file} has shape {found:?}, but config.json implies {shape:?}");
        let length = tensor.numel() * tensor.kind().elt_size_in_bytes();
        // SAFETY: the tensor is on the CPU, contiguous and this long, nothing reads it yet, and any bytes are a float.
        let bytes = unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), length) };
        File::open(&stored.file)?.read_exact_at(bytes, stored.offset as u64).context(format!("cannot read {file}"))?;
        if let Self::Files(_, checksum) = self {
            let own = || mix(u64::from(crc32fast::hash(name.as_bytes())) << 32 | u64::from(crc32fast::hash(bytes)));
            checksum.set(checksum.get().map(|sum| sum.wrapping_add(own())));
        }
        Ok(())
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        let found = if let Self::Files(tensors, _) = self { tensors.get(name) } else { None };
        found.with_context(|| format!("no safetensors file holds {name}, which config.json implies"))
    }
}

impl Stored {
    fn kind(&self) -> Result<Kind> {
        match self.info.dtype {
            Dtype::F32 => Ok(Kind::Float),
            Dtype::BF16 => Ok(Kind::BFloat16),
            Dtype::F16 => Ok(Kind::Half),
            other => bail!("{} holds weights of type {other:?}, which is not supported", self.file.display()),
        }
    }
}

fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    let index = folder.join("model.safetensors.index.json");
    if !index.exists() {
        return Ok(["model.safetensors".into()].into());
    }
    let read = || -> Result<HashMap<String, String>> {
        let mut index: serde_json::Value = serde_json::from_slice(&fs::read(&index)?)?;
        Ok(serde_json::from_value(index.get_mut("weight_map").context("it has no weight_map")?.take())?)
    };
    Ok(read().with_context(|| format!("cannot read {}", index.display()))?.into_values().collect())
}

/// Also checks that the file is as long as its header says.
fn header(file: &Path) -> Result<(usize, safetensors::tensor::Metadata)> {
    // SAFETY: the map is only read, and only here. A file cut short meanwhile ends the worker, which is restarted.
    let map = unsafe { memmap2::Mmap::map(&File::open(file)?)? };
    Ok(SafeTensors::read_metadata(&map)?)
}
