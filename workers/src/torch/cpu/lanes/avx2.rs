//! Sixteen lanes as two registers of AVX2.

#![allow(clippy::undocumented_unsafe_blocks, reason = "all are sound for the one reason given here")]
// SAFETY: the type is private, and only the two functions below name it, so its methods run only where the features
// exist. Each load and store covers exactly the array that it is given.

use std::arch::{asm, x86_64::*};

use super::{Job, Lanes, WIDTH};

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run(job: &impl Job, task: usize) {
    job.run::<Avx2<false>>(task);
}

#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
pub fn run_with_vnni(job: &impl Job, task: usize) {
    job.run::<Avx2<true>>(task);
}

#[derive(Clone, Copy)]
struct Avx2<const VNNI: bool>(__m256, __m256);

impl<const VNNI: bool> Lanes for Avx2<VNNI> {
    const SUMS: usize = 6;
    const ROWS: usize = super::AVX2_ROWS;
    type Integers = [__m256i; 2];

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
    fn load_bf16(values: &[u16; WIDTH]) -> Self {
        unsafe {
            let pairs = _mm256_loadu_si256(values.as_ptr().cast());
            let (even, odd) = (_mm256_slli_epi32(pairs, 16), _mm256_and_si256(pairs, _mm256_set1_epi32(-1 << 16)));
            Self(_mm256_castsi256_ps(even), _mm256_castsi256_ps(odd))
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
    fn store_f16(self, out: &mut [u16; WIDTH]) {
        unsafe {
            _mm_storeu_si128(out.as_mut_ptr().cast(), _mm256_cvtps_ph(self.0, _MM_FROUND_TO_NEAREST_INT));
            _mm_storeu_si128(out[8..].as_mut_ptr().cast(), _mm256_cvtps_ph(self.1, _MM_FROUND_TO_NEAREST_INT));
        }
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        unsafe { Self(_mm256_fmadd_ps(a.0, b.0, self.0), _mm256_fmadd_ps(a.1, b.1, self.1)) }
    }

    #[inline(always)]
    fn prefetch<T>(address: *const T) {
        unsafe { _mm_prefetch(address.cast(), _MM_HINT_T1) }
    }

    #[inline(always)]
    fn splat_integer(bits: u32) -> Self::Integers {
        unsafe { [_mm256_set1_epi32(bits.cast_signed()); 2] }
    }

    #[inline(always)]
    fn load_pairs(pairs: &[[i8; 2]; WIDTH]) -> Self::Integers {
        unsafe {
            let (a, b) = (_mm_loadu_si128(pairs.as_ptr().cast()), _mm_loadu_si128(pairs[8..].as_ptr().cast()));
            [_mm256_cvtepi8_epi16(a), _mm256_cvtepi8_epi16(b)]
        }
    }

    #[inline(always)]
    fn add_dot(sum: Self::Integers, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe {
            if VNNI {
                return [vpdpwssd(sum[0], a[0], b[0]), vpdpwssd(sum[1], a[1], b[1])];
            }
            [
                _mm256_add_epi32(sum[0], _mm256_madd_epi16(a[0], b[0])),
                _mm256_add_epi32(sum[1], _mm256_madd_epi16(a[1], b[1])),
            ]
        }
    }

    #[inline(always)]
    fn from_integers(integers: Self::Integers) -> Self {
        unsafe { Self(_mm256_cvtepi32_ps(integers[0]), _mm256_cvtepi32_ps(integers[1])) }
    }
}

/// LLVM splits the intrinsic back into a product and a sum, which halves its speed.
#[inline]
#[target_feature(enable = "avxvnni")]
fn vpdpwssd(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    unsafe {
        asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack));
    }
    sum
}
