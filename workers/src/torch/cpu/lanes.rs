//! Sixteen numbers at a time, on whichever instruction set this CPU has. Every one of them gives the same bits.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;

pub const WIDTH: usize = 16;

/// A value of an implementing type exists only on a CPU that has its instructions, which makes these methods safe.
pub trait Lanes: Copy {
    /// How many running sums a kernel can keep before it runs out of registers, and how many rows it works on.
    const SUMS: usize;
    const ROWS: usize;
    /// Each lane is one 32-bit integer, or a pair of 16-bit ones.
    type Integers: Copy;

    fn splat(value: f32) -> Self;
    fn load(values: &[f32; WIDTH]) -> Self;
    fn load_f16(values: &[u16; WIDTH]) -> Self;
    /// The even values make the first eight lanes and the odd ones the rest, which a shift and a mask can do.
    fn load_bf16(values: &[u16; WIDTH]) -> Self;
    fn store(self, out: &mut [f32; WIDTH]);
    fn store_f16(self, out: &mut [u16; WIDTH]);
    /// `self + a * b`
    fn add_product(self, a: Self, b: Self) -> Self;
    fn prefetch<T>(address: *const T);

    fn splat_integer(bits: u32) -> Self::Integers;
    fn load_pairs(pairs: &[[i8; 2]; WIDTH]) -> Self::Integers;
    /// In each lane, `sum + a[0] * b[0] + a[1] * b[1]`.
    fn add_dot(sum: Self::Integers, a: Self::Integers, b: Self::Integers) -> Self::Integers;
    fn from_integers(integers: Self::Integers) -> Self;
}

/// A kernel. `run` must be `#[inline(always)]`, with no closure around `Lanes`, to be compiled for the right CPU.
pub trait Job: Sync {
    fn run<L: Lanes>(&self, task: usize);
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub struct Isa {
    avx512: bool,
    vnni: bool,
}

impl Isa {
    /// Best first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
            let all = [
                (Self { avx512: true, vnni: true }, avx512 && is_x86_feature_detected!("avx512vnni")),
                (Self { avx512: true, vnni: false }, avx512),
                (Self { avx512: false, vnni: true }, is_x86_feature_detected!("avxvnni")),
                (Self { avx512: false, vnni: false }, true),
            ];
            return all.into_iter().filter_map(|(isa, is_here)| is_here.then_some(isa)).collect();
        }
        Vec::new()
    }

    pub fn name(self) -> &'static str {
        match (self.avx512, self.vnni) {
            (true, true) => "AVX-512 with VNNI",
            (true, false) => "AVX-512",
            (false, true) => "AVX2 with VNNI",
            (false, false) => "AVX2",
        }
    }

    /// `Lanes::ROWS`, for code that deals out tasks.
    pub fn rows(self) -> usize {
        if self.avx512 { AVX512_ROWS } else { AVX2_ROWS }
    }

    pub fn run(self, job: &impl Job, task: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `available` made this value only after detecting the features.
        unsafe {
            match (self.avx512, self.vnni) {
                (true, true) => avx512::run_with_vnni(job, task),
                (true, false) => avx512::run(job, task),
                (false, true) => avx2::run_with_vnni(job, task),
                (false, false) => avx2::run(job, task),
            }
        }
    }
}

/// With one more, the compiler keeps some sums in memory.
const AVX2_ROWS: usize = 6;
const AVX512_ROWS: usize = 7;

/// Adding this to a small number leaves the nearest integer in the low bits.
pub const ROUND: f32 = 12_582_912.0;

/// `e^x` for `x <= 0`, within two units in the last place, in a form that the compiler vectorises.
#[inline(always)]
pub fn exp_negative(x: f32) -> f32 {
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
