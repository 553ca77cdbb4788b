//! Where activations live. Their memory is reused, so that a step seldom allocates any.

use std::{cell::RefCell, marker::PhantomData};

use bytemuck::{Pod, Zeroable};
use tch::{Device, Kind, Tensor};

use super::lanes::WIDTH;
use crate::{batch::Batch, kernels::Activations};

/// float32, with a row for each token. A new one holds whatever its memory last did.
pub struct Rows {
    memory: Vec<CacheLine>,
    pub count: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; WIDTH]);

/// A larger buffer is not kept: each might grow to hold a full batch's logits, and filling one dwarfs allocating it.
const LARGEST_SPARE: usize = 16 << 20;

thread_local! {
    /// Smallest first.
    static SPARE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

impl Rows {
    pub fn new(count: usize, width: usize) -> Self {
        let lines = (count * width).div_ceil(WIDTH);
        let memory = SPARE.with_borrow_mut(|spare| match spare.iter().position(|memory| memory.len() >= lines) {
            Some(fitting) => spare.remove(fitting),
            None => {
                // In place of the largest, so that there are never more than were once in use together.
                spare.pop();
                vec![CacheLine::zeroed(); lines]
            }
        });
        Self { memory, count, width }
    }

    pub fn values(&self) -> &[f32] {
        &bytemuck::cast_slice(&self.memory)[..self.count * self.width]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(&mut self.memory)[..self.count * self.width]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    pub fn shared(&mut self) -> Shared<'_> {
        let values = self.values_mut();
        Shared { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        let memory = std::mem::take(&mut self.memory);
        if size_of_val(&memory[..]) <= LARGEST_SPARE {
            SPARE.with_borrow_mut(|spare| spare.insert(spare.partition_point(|it| it.len() < memory.len()), memory));
        }
    }
}

impl Activations for Rows {
    fn from_tensor(tensor: Tensor) -> Self {
        let width = *tensor.size().last().expect("it is no scalar") as usize;
        let mut rows = Self::new(tensor.numel() / width, width);
        tensor.copy_data(rows.values_mut(), tensor.numel());
        rows
    }

    fn to_tensor(&self) -> Tensor {
        Tensor::from_slice(self.values()).view([self.count as i64, self.width as i64])
    }

    fn zeroed_like(&self) -> Self {
        let mut zeros = Self::new(self.count, self.width);
        zeros.values_mut().fill(0.0);
        zeros
    }

    fn add_to_each(&mut self, bias: &Self) {
        for row in self.values_mut().chunks_exact_mut(bias.width) {
            row.iter_mut().zip(bias.values()).for_each(|(value, bias)| *value += bias);
        }
    }

    fn wanted(self, batch: &Batch) -> Self {
        let mut wanted = Self::new(batch.layout.wanted.len(), self.width);
        for (out, &row) in wanted.values_mut().chunks_exact_mut(self.width).zip(&batch.layout.wanted) {
            out.copy_from_slice(self.row(row as usize));
        }
        wanted
    }
}

/// Numbers that several tasks each write a part of.
#[derive(Clone, Copy)]
pub struct Shared<'a, T = f32> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it is only an address; `read` and `slice` state what their users owe.
unsafe impl<T: Pod> Sync for Shared<'_, T> {}

impl<'a, T: Pod> Shared<'a, T> {
    /// The borrow keeps the storage alive and no more: tch lets any clone or view of a tensor write to it.
    pub fn of(tensor: &'a Tensor, kind: Kind) -> Self {
        assert!(tensor.kind() == kind && tensor.device() == Device::Cpu && tensor.is_contiguous());
        let start: *mut T = tensor.data_ptr().cast();
        assert!(start.is_aligned() && !start.is_null());
        Self { start, len: tensor.numel() * kind.elt_size_in_bytes() / size_of::<T>(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing may write to these numbers while the slice lives.
    pub unsafe fn read(self) -> &'a [T] {
        // SAFETY: both constructors take this many numbers from memory that outlives `'a`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// # Safety
    /// Nothing else may touch this range while the slice lives.
    #[inline(always)]
    pub unsafe fn slice(self, at: usize, len: usize) -> &'a mut [T] {
        assert!(at + len <= self.len);
        // SAFETY: the range was just checked.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}
