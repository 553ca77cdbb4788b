//! Finds the worker program, starts it, and carries frames to and from it.

use std::{
    env,
    ffi::OsString,
    io,
    os::{fd::OwnedFd, unix::net},
    path::PathBuf,
    process::Stdio,
};

use anyhow::{Context, Result};
use futures_util::{Stream, StreamExt};
use lastword_protocol::{Device, FromWorker, ToWorker, frame};
use tokio::{
    io::{AsyncWriteExt, BufWriter},
    net::{UnixStream, unix::OwnedWriteHalf},
    process::{Child, Command},
    sync::mpsc,
};
use tokio_util::codec::LengthDelimitedCodec;

#[derive(Clone)]
pub struct Program {
    path: PathBuf,
    library_path: Option<OsString>,
}

pub struct Started<S> {
    pub child: Child,
    pub commands: mpsc::UnboundedSender<ToWorker>,
    pub reports: S,
}

impl Program {
    /// Looks beside this executable, which is where every way of installing puts it.
    pub async fn find(device: Device) -> Result<Self> {
        let this = env::current_exe()?;
        let names: &[&str] = match device {
            Device::Sim(_) => &["lastword-sim", "lastword-worker"],
            _ => &["lastword-worker"],
        };
        let found = names.iter().map(|name| this.with_file_name(name)).find(|path| path.is_file());
        let advice = match device {
            Device::Sim(_) => "docs/install.md says how to get it",
            _ => {
                "the wheel and the small image do not have our engine. Use `lastword wrap` with another engine, try \
                 `--devices sim`, or see docs/install.md"
            }
        };
        let path = found.with_context(|| format!("there is no {} beside {}: {advice}", names[0], this.display()))?;
        let library_path =
            if path.ends_with("lastword-sim") { None } else { super::libtorch::library_path(&path).await? };
        Ok(Self { path, library_path })
    }

    pub(super) fn command(&self) -> Command {
        let mut command = Command::new(&self.path);
        command.envs(self.library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        // A group of its own keeps a terminal's Ctrl-C from it.
        command.process_group(0).kill_on_drop(true);
        command
    }

    pub fn start(&self, device: Device) -> io::Result<Started<impl Stream<Item = io::Result<FromWorker>> + use<>>> {
        let (ours, theirs) = net::UnixStream::pair()?;
        let mut command = self.command();
        // A worker sees one card at most, so that it holds no memory on any other.
        let child = command
            .env("CUDA_VISIBLE_DEVICES", visible_card(device))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        ours.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(ours)?.into_split();
        let (commands, outbox) = mpsc::unbounded_channel();
        actix::spawn(write(writer, outbox));
        let frames = LengthDelimitedCodec::builder().max_frame_length(frame::MAX_LEN).new_read(reader);
        Ok(Started { child, commands, reports: frames.map(|body| frame::decode(&body?)) })
    }
}

fn visible_card(device: Device) -> String {
    if let Device::Cuda(index) = device { card_name(index) } else { String::new() }
}

/// What `CUDA_VISIBLE_DEVICES` calls the GPU that has this number here. Empty if there is none.
pub fn card_name(index: usize) -> String {
    match env::var("CUDA_VISIBLE_DEVICES") {
        Ok(cards) => cards.split(',').nth(index).unwrap_or_default().trim().into(),
        Err(_) => index.to_string(),
    }
}

/// An error needs no report from here: the reading half sees the same end.
async fn write(socket: OwnedWriteHalf, mut outbox: mpsc::UnboundedReceiver<ToWorker>) -> io::Result<()> {
    let mut socket = BufWriter::new(socket);
    while let Some(command) = outbox.recv().await {
        socket.write_all(&frame::encode(&command)).await?;
        if outbox.is_empty() {
            socket.flush().await?;
        }
    }
    Ok(())
}
