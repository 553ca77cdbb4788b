//! Copies KV blocks between any device and bytes on the host. A block is each layer's keys and then its values, as the
//! kernels have arranged them.

use lastword_worker::BLOCK;
use tch::{Device, Kind, Tensor};

use crate::kernels::KvCache;

pub fn size(caches: &[KvCache]) -> usize {
    halves(caches).map(|half| half.size()[1] as usize).sum()
}

pub fn read(caches: &[KvCache], blocks: &[u32]) -> Vec<u8> {
    let blocks = indices(caches, blocks);
    let parts: Vec<_> = halves(caches).map(|half| half.index_select(0, &blocks)).collect();
    let joined = Tensor::cat(&parts, 1).to_device(Device::Cpu);
    let mut bytes = vec![0; joined.numel()];
    joined.copy_data_u8(&mut bytes, joined.numel());
    bytes
}

pub fn write(caches: &[KvCache], blocks: &[u32], bytes: &[u8]) {
    let shape = [blocks.len() as i64, 2 * caches.len() as i64, -1];
    let (blocks, joined) = (indices(caches, blocks), Tensor::from_slice(bytes).to_device(caches[0].keys.device()));
    for (mut half, part) in halves(caches).zip(joined.view(shape).unbind(1)) {
        let _ = half.index_copy_(0, &blocks, &part);
    }
}

/// Views, as `[block, byte]`.
fn halves(caches: &[KvCache]) -> impl Iterator<Item = Tensor> {
    let by_block = |half: &Tensor| half.view([half.size()[0] / BLOCK as i64, -1]).view_dtype(Kind::Uint8);
    caches.iter().flat_map(|cache| [&cache.keys, &cache.values]).map(by_block)
}

fn indices(caches: &[KvCache], blocks: &[u32]) -> Tensor {
    Tensor::from_slice(&blocks.iter().copied().map(i64::from).collect::<Vec<_>>()).to_device(caches[0].keys.device())
}
