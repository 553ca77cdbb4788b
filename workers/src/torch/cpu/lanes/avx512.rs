//! Sixteen lanes as one register of AVX-512.

#![allow(clippy::undocumented_unsafe_blocks, reason = "all are sound for the one reason given here")]
// SAFETY: the type is private, and only the two functions below name it, so its methods run only where the features
// exist. Each load and store covers exactly the array that it is given.

use std::arch::{asm, x86_64::*};

use super::{Job, Lanes, WIDTH};

#[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c")]
pub fn run(job: &impl Job, task: usize) {
    job.run::<Avx512<false>>(task);
}

#[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c,avx512vnni")]
pub fn run_with_vnni(job: &impl Job, task: usize) {
    job.run::<Avx512<true>>(task);
}

#[derive(Clone, Copy)]
struct Avx512<const VNNI: bool>(__m512);

impl<const VNNI: bool> Lanes for Avx512<VNNI> {
    const SUMS: usize = 24;
    const ROWS: usize = super::AVX512_ROWS;
    type Integers = __m512i;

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
    fn load_bf16(values: &[u16; WIDTH]) -> Self {
        unsafe {
            let twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(values.as_ptr().cast()));
            // Each lane takes two bytes as its high half. A byte of 0x80 gives zero.
            let even = _mm_set_epi32(0x0D0C_8080, 0x0908_8080, 0x0504_8080, 0x0100_8080);
            let odd = _mm_set_epi32(0x0F0E_8080, 0x0B0A_8080, 0x0706_8080, 0x0302_8080);
            let order = _mm512_inserti64x4(_mm512_broadcast_i32x4(even), _mm256_broadcastsi128_si256(odd), 1);
            Self(_mm512_castsi512_ps(_mm512_shuffle_epi8(twice, order)))
        }
    }

    #[inline(always)]
    fn store(self, out: &mut [f32; WIDTH]) {
        unsafe { _mm512_storeu_ps(out.as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    fn store_f16(self, out: &mut [u16; WIDTH]) {
        unsafe { _mm256_storeu_si256(out.as_mut_ptr().cast(), _mm512_cvtps_ph(self.0, _MM_FROUND_TO_NEAREST_INT)) }
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        unsafe { Self(_mm512_fmadd_ps(a.0, b.0, self.0)) }
    }

    #[inline(always)]
    fn prefetch<T>(address: *const T) {
        unsafe { _mm_prefetch(address.cast(), _MM_HINT_T1) }
    }

    #[inline(always)]
    fn splat_integer(bits: u32) -> Self::Integers {
        unsafe { _mm512_set1_epi32(bits.cast_signed()) }
    }

    #[inline(always)]
    fn load_pairs(pairs: &[[i8; 2]; WIDTH]) -> Self::Integers {
        unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(pairs.as_ptr().cast())) }
    }

    #[inline(always)]
    fn add_dot(sum: Self::Integers, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { if VNNI { vpdpwssd(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) } }
    }

    #[inline(always)]
    fn from_integers(integers: Self::Integers) -> Self {
        unsafe { Self(_mm512_cvtepi32_ps(integers)) }
    }
}

/// LLVM splits the intrinsic back into a product and a sum, which halves its speed.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack));
    }
    sum
}
