//! Sixteen floats at a time on AVX-512 or AVX2, and the threads that run a kernel's tasks.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicUsize, Ordering},
};

use crate::shim;

pub const WIDTH: usize = 16;

/// A value of an implementing type exists only on a CPU that has its instructions, which makes these methods safe.
pub trait Lanes: Copy {
    /// How many rows a kernel can work on before it runs out of registers.
    const ROWS: usize;

    fn splat(value: f32) -> Self;
    fn load(values: &[f32; WIDTH]) -> Self;
    fn load_f16(values: &[u16; WIDTH]) -> Self;
    /// Returns the even values and the odd ones.
    fn load_bf16(values: &[u16; 2 * WIDTH]) -> [Self; 2];
    fn store(self, out: &mut [f32; WIDTH]);
    /// `self + a * b`
    fn add_product(self, a: Self, b: Self) -> Self;
    fn prefetch<T>(address: *const T);
}

/// A kernel. `run` must be `#[inline(always)]`, with no closure around `Lanes`, to be compiled for the right CPU.
pub trait Job: Sync {
    fn run<L: Lanes>(&self, task: usize);
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    avx512: bool,
}

impl Isa {
    /// Best first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            let best = is_x86_feature_detected!("avx512f").then_some(Self { avx512: true });
            return best.into_iter().chain([Self { avx512: false }]).collect();
        }
        Vec::new()
    }

    fn run(self, job: &impl Job, task: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `available` made this value only after detecting the features.
        unsafe {
            if self.avx512 { x86::on_avx512(job, task) } else { x86::on_avx2(job, task) }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Pool {
    pub isa: Isa,
    pub threads: usize,
}

impl Pool {
    /// Each thread starts on its own run of tasks, so that its reads are sequential, and then helps the others.
    pub fn run(self, tasks: usize, job: &impl Job) {
        #[repr(align(128))]
        struct Cursor(AtomicUsize);

        let threads = self.threads.min(tasks);
        if threads <= 1 {
            return (0..tasks).for_each(|task| self.isa.run(job, task));
        }
        let first = |thread: usize| tasks * thread / threads;
        let cursors: Vec<_> = (0..threads).map(|thread| Cursor(first(thread).into())).collect();
        on_threads(self.threads, &|me| {
            for owner in (me..me + threads).map(|owner| owner % threads) {
                let claims = std::iter::repeat_with(|| cursors[owner].0.fetch_add(1, Ordering::Relaxed));
                claims.take_while(|&task| task < first(owner + 1)).for_each(|task| self.isa.run(job, task));
            }
        });
    }
}

fn on_threads<F: Fn(usize) + Sync>(threads: usize, work: &F) {
    unsafe extern "C" fn call<F: Fn(usize)>(work: *const c_void, thread: c_int) {
        // SAFETY: it is the reference passed below, which outlives the call.
        unsafe { (*work.cast::<F>())(thread as usize) }
    }
    // SAFETY: the shim returns once every thread has, and `F` is `Sync`.
    unsafe { shim::lw_on_threads(threads as c_int, call::<F>, std::ptr::from_ref(work).cast()) }
}

/// `e^x` for `x <= 0`, within two units in the last place, in a form that the compiler vectorises.
#[inline(always)]
pub fn exp_negative(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let clamped = if x > -80.0 { x } else { -80.0 };
    let rounded = clamped.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = rounded - ROUND;
    let r = n.mul_add(2.121_944_4e-4, n.mul_add(-0.693_359_4, clamped));
    let mut series: f32 = 1.0 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    let result = f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23));
    if x > -80.0 { result } else { 0.0 }
}

#[cfg(target_arch = "x86_64")]
#[allow(clippy::undocumented_unsafe_blocks, reason = "all are sound for the one reason given here")]
mod x86 {
    // SAFETY: the two types are private, and only `on_avx512` and `on_avx2` name them, so their methods run only
    // where the features exist. Each load and store covers exactly the array that it is given.
    use std::arch::x86_64::*;

    use super::{Job, Lanes, WIDTH};

    #[target_feature(enable = "avx512f,avx2,fma,f16c")]
    pub fn on_avx512(job: &impl Job, task: usize) {
        job.run::<Avx512>(task);
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn on_avx2(job: &impl Job, task: usize) {
        job.run::<Avx2>(task);
    }

    const HIGH_HALF: i32 = 0xFFFF_0000_u32 as i32;

    #[derive(Clone, Copy)]
    struct Avx512(__m512);

    impl Lanes for Avx512 {
        const ROWS: usize = 8;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            unsafe { Self(_mm512_set1_ps(value)) }
        }

        #[inline(always)]
        fn load(values: &[f32; WIDTH]) -> Self {
            unsafe { Self(_mm512_loadu_ps(values.as_ptr())) }
        }

        #[inline(always)]
        fn load_f16(values: &[u16; WIDTH]) -> Self {
            unsafe { Self(_mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast()))) }
        }

        #[inline(always)]
        fn load_bf16(values: &[u16; 2 * WIDTH]) -> [Self; 2] {
            unsafe {
                let pairs = _mm512_loadu_si512(values.as_ptr().cast());
                let (even, odd) = (_mm512_slli_epi32(pairs, 16), _mm512_and_si512(pairs, _mm512_set1_epi32(HIGH_HALF)));
                [Self(_mm512_castsi512_ps(even)), Self(_mm512_castsi512_ps(odd))]
            }
        }

        #[inline(always)]
        fn store(self, out: &mut [f32; WIDTH]) {
            unsafe { _mm512_storeu_ps(out.as_mut_ptr(), self.0) }
        }

        #[inline(always)]
        fn add_product(self, a: Self, b: Self) -> Self {
            unsafe { Self(_mm512_fmadd_ps(a.0, b.0, self.0)) }
        }

        #[inline(always)]
        fn prefetch<T>(address: *const T) {
            unsafe { _mm_prefetch(address.cast(), _MM_HINT_T1) }
        }
    }

    #[derive(Clone, Copy)]
    struct Avx2(__m256, __m256);

    impl Lanes for Avx2 {
        const ROWS: usize = 2;

        #[inline(always)]
        fn splat(value: f32) -> Self {
            unsafe { Self(_mm256_set1_ps(value), _mm256_set1_ps(value)) }
        }

        #[inline(always)]
        fn load(values: &[f32; WIDTH]) -> Self {
            unsafe { Self(_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values[8..].as_ptr())) }
        }

        #[inline(always)]
        fn load_f16(values: &[u16; WIDTH]) -> Self {
            unsafe {
                let (a, b) = (_mm_loadu_si128(values.as_ptr().cast()), _mm_loadu_si128(values[8..].as_ptr().cast()));
                Self(_mm256_cvtph_ps(a), _mm256_cvtph_ps(b))
            }
        }

        #[inline(always)]
        fn load_bf16(values: &[u16; 2 * WIDTH]) -> [Self; 2] {
            unsafe {
                let (a, b) =
                    (_mm256_loadu_si256(values.as_ptr().cast()), _mm256_loadu_si256(values[16..].as_ptr().cast()));
                let high = _mm256_set1_epi32(HIGH_HALF);
                [
                    Self(_mm256_castsi256_ps(_mm256_slli_epi32(a, 16)), _mm256_castsi256_ps(_mm256_slli_epi32(b, 16))),
                    Self(
                        _mm256_castsi256_ps(_mm256_and_si256(a, high)),
                        _mm256_castsi256_ps(_mm256_and_si256(b, high)),
                    ),
                ]
            }
        }

        #[inline(always)]
        fn store(self, out: &mut [f32; WIDTH]) {
            unsafe {
                _mm256_storeu_ps(out.as_mut_ptr(), self.0);
                _mm256_storeu_ps(out[8..].as_mut_ptr(), self.1);
            }
        }

        #[inline(always)]
        fn add_product(self, a: Self, b: Self) -> Self {
            unsafe { Self(_mm256_fmadd_ps(a.0, b.0, self.0), _mm256_fmadd_ps(a.1, b.1, self.1)) }
        }

        #[inline(always)]
        fn prefetch<T>(address: *const T) {
            Avx512::prefetch(address);
        }
    }
}

/// Calls a method whose second generic is a row count, for a count from 1 to 8 known only at run time.
macro_rules! with_rows {
    ($count:expr, $this:ident.$method:ident::<$lanes:ty>($($argument:expr),*)) => {
        match $count {
            1 => $this.$method::<$lanes, 1>($($argument),*),
            2 => $this.$method::<$lanes, 2>($($argument),*),
            3 => $this.$method::<$lanes, 3>($($argument),*),
            4 => $this.$method::<$lanes, 4>($($argument),*),
            5 => $this.$method::<$lanes, 5>($($argument),*),
            6 => $this.$method::<$lanes, 6>($($argument),*),
            7 => $this.$method::<$lanes, 7>($($argument),*),
            _ => $this.$method::<$lanes, 8>($($argument),*),
        }
    };
}
pub(super) use with_rows;
