//! The formats `lwkv` 1 and 2: one run of KV blocks. Users keep these files from one release to the next.
//!
//! Numbers are little-endian. In order: the `Header`, the tokens from the start of the prefix to the end of the run at
//! 4 bytes each, the blocks as `Backend::read_blocks` gives them, and a CRC-32 of all that. A run with a salt has
//! version 2, and the salt's 16 bytes behind the header. A release that knows no salts thus passes it over.

use std::io::{self, Read, Write};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use lastword_protocol::{Salt, Token};
use sha2::{Digest, Sha256};

use crate::blocks::{BLOCK, RUN_BLOCKS, Run};

pub const EXTENSION: &str = ".lwkv";
const MAGIC: [u8; 4] = *b"lwkv";
const PLAIN: u32 = 1;
const SALTED: u32 = 2;
const _: () = assert!(cfg!(target_endian = "little"));

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    version: u32,
    /// The starts of the SHA-256 of the model's fingerprint with its weights' checksum, and of the name of the number format.
    model: [u8; 16],
    numbers: [u8; 16],
    first_block: u32,
    blocks: u32,
}

/// The files that this worker can use.
#[derive(Clone)]
pub struct Format {
    model: [u8; 16],
    numbers: [u8; 16],
    pub block_bytes: usize,
}

pub struct SavedRun {
    pub salt: Salt,
    pub tokens: Vec<Token>,
    pub first_block: usize,
    pub contents: Vec<u8>,
}

pub enum Unfit {
    /// It may be of use to another worker.
    Foreign(&'static str),
    Damaged(&'static str),
    Unreadable(io::Error),
}

const CUT_SHORT: Unfit = Unfit::Damaged("damaged: its length is wrong");

impl From<io::Error> for Unfit {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { CUT_SHORT } else { Self::Unreadable(error) }
    }
}

impl Header {
    /// The salt as the file has it.
    fn salt<'a>(&self, salt: &'a Salt) -> &'a [u8] {
        if self.version == SALTED { bytes_of(salt) } else { &[] }
    }
}

impl Format {
    pub fn new(model: &str, numbers: &str, block_bytes: usize) -> Self {
        let digest = |text| *Sha256::digest(text).first_chunk().expect("it has 32 bytes");
        Self { model: digest(model), numbers: digest(numbers), block_bytes }
    }

    /// Workers that save the same run give it the same name. Names sort by where in its prefix a run begins.
    pub fn name(&self, run: &Run) -> String {
        let header = self.header(run);
        let digest = Sha256::new_with_prefix(bytes_of(&header)).chain_update(header.salt(&run.salt));
        let digest = digest.chain_update(cast_slice(&run.tokens)).finalize();
        format!("{:06}-{digest:.32x}{EXTENSION}", header.first_block)
    }

    pub fn length(&self, run: &Run) -> u64 {
        self.length_for(self.header(run))
    }

    fn length_for(&self, header: Header) -> u64 {
        let tokens = (u64::from(header.first_block) + u64::from(header.blocks)) * size_of::<[Token; BLOCK]>() as u64;
        let fixed = size_of::<Header>() + header.salt(&0).len() + size_of::<u32>();
        fixed as u64 + tokens + u64::from(header.blocks) * self.block_bytes as u64
    }

    fn header(&self, run: &Run) -> Header {
        let (first_block, blocks) = ((run.tokens.len() / BLOCK - run.blocks.len()) as u32, run.blocks.len() as u32);
        let version = if run.salt == 0 { PLAIN } else { SALTED };
        Header { magic: MAGIC, version, model: self.model, numbers: self.numbers, first_block, blocks }
    }

    /// Whether a file begins as this run's does.
    pub fn is_of(&self, source: &mut impl Read, run: &Run) -> bool {
        let mut header = Header::zeroed();
        source.read_exact(bytes_of_mut(&mut header)).is_ok() && bytes_of(&header) == bytes_of(&self.header(run))
    }

    pub fn write(&self, out: &mut impl Write, run: &Run, contents: &[u8]) -> io::Result<()> {
        let header = self.header(run);
        let checksum = checksum(&header, run.salt, &run.tokens, contents);
        [bytes_of(&header), header.salt(&run.salt), cast_slice(&run.tokens), contents, bytes_of(&checksum)]
            .into_iter()
            .try_for_each(|part| out.write_all(part))
    }

    /// `length` is the file's. Nothing is allocated for a header that does not agree with it.
    pub fn read(&self, source: &mut impl Read, length: u64) -> Result<SavedRun, Unfit> {
        let mut header = Header::zeroed();
        source.read_exact(bytes_of_mut(&mut header))?;
        match header {
            _ if header.magic != MAGIC => return Err(Unfit::Damaged("damaged: it does not begin as these files do")),
            _ if ![PLAIN, SALTED].contains(&header.version) => {
                return Err(Unfit::Foreign("of a version that this release cannot read"));
            }
            _ if header.model != self.model => return Err(Unfit::Foreign("from another model")),
            _ if header.numbers != self.numbers => return Err(Unfit::Foreign("in another number format")),
            _ if header.blocks as usize > RUN_BLOCKS || self.length_for(header) != length => return Err(CUT_SHORT),
            _ => {}
        }
        let (first_block, blocks) = (header.first_block as usize, header.blocks as usize);
        let (mut tokens, mut contents) = (vec![0; (first_block + blocks) * BLOCK], vec![0; blocks * self.block_bytes]);
        let (mut salt, mut stated): (Salt, u32) = (0, 0);
        if header.version == SALTED {
            source.read_exact(bytes_of_mut(&mut salt))?;
        }
        for part in [cast_slice_mut(&mut tokens), &mut contents, bytes_of_mut(&mut stated)] {
            source.read_exact(part)?;
        }
        if stated != checksum(&header, salt, &tokens, &contents) {
            return Err(Unfit::Damaged("damaged: its checksum is wrong"));
        }
        Ok(SavedRun { salt, tokens, first_block, contents })
    }
}

fn checksum(header: &Header, salt: Salt, tokens: &[Token], contents: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    [bytes_of(header), header.salt(&salt), cast_slice(tokens), contents]
        .into_iter()
        .for_each(|part| hasher.update(part));
    hasher.finalize()
}
