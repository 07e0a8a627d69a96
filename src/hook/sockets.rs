//! The pod's TCP sockets, from the kernel's sock_diag(7). `/proc/net/tcp` does not say when one was last used.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, netlink, recv, send, socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const REQUEST_AND_DUMP: u16 = 0x301;
const INET_DIAG_INFO: u16 = 2;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const TCP: u8 = 6;
const ESTABLISHED: u8 = 1;
const LISTEN: u8 = 10;
/// The sizes of `nlmsghdr` and `inet_diag_msg`.
const HEADER: usize = 16;
const MESSAGE: usize = 72;

#[derive(Clone, Copy, Debug)]
pub struct Socket {
    pub port: u16,
    /// `None` for a listener.
    pub peer: Option<IpAddr>,
    /// `Duration::MAX` if it has received data and never sent any.
    pub since_sent: Duration,
    pub since_received: Duration,
}

/// Lists the listening and the established sockets.
pub fn list() -> io::Result<Vec<Socket>> {
    let mut sockets = dump(AF_INET)?;
    sockets.extend(dump(AF_INET6).unwrap_or_default());
    Ok(sockets)
}

fn dump(family: u8) -> io::Result<Vec<Socket>> {
    let kernel = socket(AddressFamily::NETLINK, SocketType::DGRAM, Some(netlink::SOCK_DIAG))?;
    let states: u32 = 1 << ESTABLISHED | 1 << LISTEN;
    let body = [&[family, TCP, 1 << (INET_DIAG_INFO - 1), 0][..], &states.to_ne_bytes(), &[0; 48]].concat();
    let length = (HEADER + body.len()) as u32;
    let request = [
        &length.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &REQUEST_AND_DUMP.to_ne_bytes(),
        &[0; 8],
        &body,
    ]
    .concat();
    send(&kernel, &request, SendFlags::empty())?;

    let (mut sockets, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        let (received, _) = recv(&kernel, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(length) =
            word(rest, 0).map(|length| length as usize).filter(|length| (HEADER..=rest.len()).contains(length))
        {
            // Any other type of message ends the dump, and the first word of its body is the negated errno.
            if half(rest, 4) != Some(SOCK_DIAG_BY_FAMILY) {
                let errno = word(rest, HEADER).map_or(0, |code| (code as i32).wrapping_neg());
                return if errno == 0 { Ok(sockets) } else { Err(io::Error::from_raw_os_error(errno)) };
            }
            sockets.extend(parse(&rest[HEADER..length]));
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn parse(message: &[u8]) -> Option<Socket> {
    let address: [u8; 16] = message.get(24..40)?.try_into().ok()?;
    let peer = match message[0] {
        AF_INET => Ipv4Addr::new(address[0], address[1], address[2], address[3]).into(),
        _ => Ipv6Addr::from(address).to_canonical(),
    };
    let mut attributes = message.get(MESSAGE..)?;
    while half(attributes, 2)? != INET_DIAG_INFO {
        attributes = attributes.get(usize::from(half(attributes, 0)?).max(4).next_multiple_of(4)..)?;
    }
    let info = attributes.get(4..half(attributes, 0)?.into())?;
    // `tcpi_last_data_sent` and `tcpi_last_data_recv`.
    let millis = |offset: usize| word(info, offset).map(|millis| Duration::from_millis(millis.into()));
    // By `tcpi_data_segs_in` and `tcpi_data_segs_out`. The times cannot tell: both start with the connection, and its first
    // request usually comes in the same tick of the kernel's clock.
    let is_unanswered = word(info, 152) > Some(0) && word(info, 156) == Some(0);
    Some(Socket {
        port: u16::from_be_bytes([message[4], message[5]]),
        peer: (message[1] != LISTEN).then_some(peer),
        since_sent: if is_unanswered { Duration::MAX } else { millis(44)? },
        since_received: millis(52)?,
    })
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn it_sees_a_listener_and_an_unanswered_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (mut accepted, port) = (listener.accept().unwrap().0, listener.local_addr().unwrap().port());
        let ours = || Vec::from_iter(list().unwrap().into_iter().filter(|socket| socket.port == port));
        assert_eq!(Vec::from_iter(ours().iter().map(|socket| socket.peer)), [None, Some(Ipv4Addr::LOCALHOST.into())]);
        assert_ne!(ours()[1].since_sent, Duration::MAX);
        client.write_all(b"?").unwrap();
        accepted.read_exact(&mut [0]).unwrap();
        assert_eq!(ours()[1].since_sent, Duration::MAX);

        accepted.write_all(b"!").unwrap();
        std::thread::sleep(Duration::from_millis(200));
        client.write_all(b"?").unwrap();
        accepted.read_exact(&mut [0]).unwrap();
        let Socket { since_sent, since_received, .. } = ours()[1];
        assert!((since_received + Duration::from_millis(100)..Duration::MAX).contains(&since_sent), "{since_sent:?}");
    }
}
