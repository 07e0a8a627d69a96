//! A TCP relay that a test can slow down or cut.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::support::pause;

#[derive(Clone, Copy, PartialEq)]
pub enum Line {
    Clear,
    /// Whatever the caller sends waits this many seconds.
    Slow(f64),
    /// Every connection is closed, and so is each new one.
    Cut,
}

pub struct Relay {
    pub address: SocketAddr,
    line: watch::Sender<Line>,
    _acceptor: AbortOnDropHandle<()>,
}

impl Relay {
    pub async fn to(ip: Ipv4Addr, port: u16) -> Self {
        let listener = TcpListener::bind((ip, 0)).await.unwrap();
        let (address, (line, state)) = (listener.local_addr().unwrap(), watch::channel(Line::Clear));
        let acceptor = tokio::spawn(async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(carry(caller, (ip, port).into(), state.clone()));
            }
        });
        Self { address, line, _acceptor: AbortOnDropHandle::new(acceptor) }
    }

    pub fn set(&self, line: Line) {
        self.line.send_replace(line);
    }
}

async fn carry(mut caller: TcpStream, target: SocketAddr, line: watch::Receiver<Line>) -> Option<()> {
    let mut onward = TcpStream::connect(target).await.ok()?;
    caller.set_nodelay(true).and(onward.set_nodelay(true)).ok()?;
    let ((mut questions, mut to_caller), (mut answers, mut to_target)) = (caller.split(), onward.split());
    let mut watcher = line.clone();
    let forward = async {
        let mut buffer = vec![0; 1 << 18];
        loop {
            let length = questions.read(&mut buffer).await.ok().filter(|length| *length > 0)?;
            let state = *line.borrow();
            if let Line::Slow(seconds) = state {
                pause(seconds).await;
            }
            to_target.write_all(&buffer[..length]).await.ok()?;
        }
    };
    tokio::select! {
        biased;
        _ = watcher.wait_for(|line| *line == Line::Cut) => None,
        _ = tokio::io::copy(&mut answers, &mut to_caller) => None,
        end = forward => end,
    }
}
