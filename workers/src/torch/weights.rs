//! Reads tensors by name from a folder of safetensors, or makes them up.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use safetensors::{Dtype, SafeTensors, tensor::TensorInfo};
use tch::{Device, Kind, Tensor};

pub enum Weights {
    Files(HashMap<String, Stored>),
    Dummy(Kind, Device),
}

pub struct Stored {
    file: PathBuf,
    offset: usize,
    info: TensorInfo,
}

impl Weights {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut tensors = HashMap::new();
        for name in shards(folder)? {
            let file = folder.join(name);
            let (header, metadata) = header(&file).with_context(|| format!("cannot read {}", file.display()))?;
            for (name, info) in metadata.tensors() {
                let offset = size_of::<u64>() + header + info.data_offsets.0;
                tensors.insert(name, Stored { file: file.clone(), offset, info: info.clone() });
            }
        }
        Ok(Self::Files(tensors))
    }

    /// The type that the embedding table is stored in, which stands for the whole model's.
    pub fn kind(&self) -> Result<Kind> {
        match self {
            Self::Files(_) => self.stored("model.embed_tokens.weight")?.kind(),
            Self::Dummy(kind, _) => Ok(*kind),
        }
    }

    pub fn get(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let size: Vec<i64> = shape.iter().map(|&n| n as i64).collect();
        if let Self::Dummy(kind, device) = *self {
            // The same for every worker, so that a stream can move between them.
            tch::manual_seed(name.bytes().fold(0, |seed, byte| lastword_protocol::mix(seed ^ u64::from(byte))) as i64);
            let mean = if name.ends_with("norm.weight") { 1.0 } else { 0.0 };
            return Ok(Tensor::f_empty(size, (kind, device))?.f_uniform_(mean - 0.03, mean + 0.03)?);
        }
        let stored = self.stored(name)?;
        let (file, found) = (stored.file.display(), &stored.info.shape);
        ensure!(found == shape, "{name} in {file} has shape {found:?}, but config.json implies {shape:?}");
        let tensor = Tensor::f_empty(size, (stored.kind()?, Device::Cpu))?;
        let length = tensor.numel() * tensor.kind().elt_size_in_bytes();
        // SAFETY: the tensor is new, contiguous and this long, and any bytes are a valid float.
        let bytes = unsafe { std::slice::from_raw_parts_mut(tensor.data_ptr().cast(), length) };
        File::open(&stored.file)?.read_exact_at(bytes, stored.offset as u64).context(format!("cannot read {file}"))?;
        Ok(tensor)
    }

    fn stored(&self, name: &str) -> Result<&Stored> {
        let found = if let Self::Files(tensors) = self { tensors.get(name) } else { None };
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
