//! An exit's `probe`: a TCP connection or a ping, through its device.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    time::Duration,
};

use byway_config::{Exit, Server};
use byway_core::{
    codes::{self, warning},
    exits::{CheckResult, HealthCheck, PROBE_TIMEOUT, ProbeSchedule},
};
use byway_datapath::net;
use byway_io::clock;
use futures::{StreamExt, stream::FuturesUnordered};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::{
    net::{TcpSocket, UdpSocket},
    time::{sleep, timeout},
};

use super::Context;

/// The loop forgets an exit that is edited, and this task may not see an edit that is undone at once.
pub(super) const REMINDER: Duration = Duration::from_secs(5);

enum Failure {
    Unanswered(String),
    /// The fault is the agent's, and says nothing of the exit.
    NoSocket(io::Error),
}

pub async fn watch(context: &Context, name: &str, exit: &Exit, device: &str) {
    let Some(probe) = &exit.probe else {
        return;
    };
    let Server::Address(address) = probe.server else {
        return;
    };
    let attempt = async || match probe.port {
        Some(port) => connect(context, device, (address, port).into()).await,
        None => ping(context, device, address).await,
    };
    let silence = || Failure::Unanswered("no answer".to_owned());
    let (mut schedule, mut pending) = (ProbeSchedule::default(), FuturesUnordered::new());
    // Nothing is reported before the first verdict, so that the last agent's stands until then.
    let (mut reported, mut cause) = (None::<CheckResult>, silence());
    let mut reported_at = clock::now();
    loop {
        let mut result = None;
        tokio::select! {
            biased;
            Some(outcome) = pending.next() => match outcome {
                Ok(Ok(())) => {
                    schedule.answered();
                    (result, cause) = (Some(CheckResult::default()), silence());
                }
                Ok(Err(failure)) => cause = failure,
                Err(_) => cause = silence(),
            },
            () = sleep(schedule.next_probe().saturating_sub(clock::now())) => {
                schedule.asked(clock::now());
                pending.push(timeout(PROBE_TIMEOUT + Duration::from_millis(300), attempt()));
                if schedule.is_dead(clock::now()) {
                    result = Some(failed(&probe.to_string(), &cause, reported.as_ref()));
                }
            }
        }
        let is_due = clock::now() > reported_at + REMINDER;
        if let Some(result) = result.filter(|it| is_due || reported.as_ref() != Some(it)) {
            context.report(name, exit, HealthCheck::Probe, result.clone());
            (reported, reported_at) = (Some(result), clock::now());
        }
    }
}

fn failed(probe: &str, cause: &Failure, last: Option<&CheckResult>) -> CheckResult {
    let mut result = CheckResult::default();
    match cause {
        Failure::Unanswered(cause) => {
            let message = format!("its probe of {probe} fails ({cause})");
            let fix = "check the tunnel and that host, or correct `probe`";
            result.trouble = Some(warning(codes::PROBE_FAILED, message).with_fix(fix));
        }
        Failure::NoSocket(error) => {
            let message = format!("cannot send its probe: {error}");
            let fix = "a ping needs CAP_NET_RAW, and a probe with a port does not";
            result.warnings = vec![warning(codes::PROBE_NOT_SENT, message).with_fix(fix)];
            result.trouble = last.and_then(|it| it.trouble.clone());
        }
    }
    result
}

fn unanswered(error: io::Error) -> Failure {
    Failure::Unanswered(error.to_string())
}

async fn through(
    context: &Context,
    interface: &str,
    peer: IpAddr,
    made: io::Result<Socket>,
) -> Result<Socket, Failure> {
    let socket = made.map_err(Failure::NoSocket)?;
    socket.set_nonblocking(true).map_err(Failure::NoSocket)?;
    let noted = context.own_sockets.add(socket.as_fd());
    noted.map_err(|error| Failure::NoSocket(io::Error::other(error)))?;
    let bound = net::bind_to_exit(socket.as_fd(), interface, peer).await;
    bound.map(|()| socket).map_err(unanswered)
}

/// The handshake's last packet is held back and a reset sent instead, so the server never accepts
/// the connection: sshd would log each one, and in the end turn the node away.
async fn connect(context: &Context, interface: &str, server: SocketAddr) -> Result<(), Failure> {
    let made = Socket::new(Domain::for_address(server), Type::STREAM, None).and_then(|socket| {
        socket.set_tcp_quickack(false)?;
        socket.set_linger(Some(Duration::ZERO))?;
        Ok(socket)
    });
    let socket = through(context, interface, server.ip(), made).await?;
    let socket = TcpSocket::from_std_stream(socket.into());
    socket.connect(server).await.map(drop).map_err(unanswered)
}

/// Whether `address` answers a ping through that device.
pub async fn answers(context: &Context, interface: &str, address: IpAddr) -> bool {
    matches!(
        timeout(PROBE_TIMEOUT, ping(context, interface, address)).await,
        Ok(Ok(()))
    )
}

async fn ping(context: &Context, interface: &str, address: IpAddr) -> Result<(), Failure> {
    let (domain, protocol, request, reply) = match address {
        IpAddr::V4(_) => (Domain::IPV4, Protocol::ICMPV4, 8, 0),
        IpAddr::V6(_) => (Domain::IPV6, Protocol::ICMPV6, 128, 129),
    };
    let open = |kind: Type| Socket::new(domain, kind, Some(protocol));
    let made = open(Type::DGRAM).or_else(|_| open(Type::RAW));
    let socket = through(context, interface, address, made).await?;
    let socket = UdpSocket::from_std(socket.into()).map_err(Failure::NoSocket)?;

    let token: [u8; 16] = rand::random();
    let header = etherparse::Icmpv4Type::EchoRequest(etherparse::IcmpEchoHeader { id: 0, seq: 0 });
    // For IPv6 the kernel writes the checksum.
    let header = etherparse::Icmpv4Header::with_checksum(header, &token).to_bytes();
    let packet = [&[request], &header[1..], &token].concat();
    socket.connect((address, 0)).await.map_err(unanswered)?;
    socket.send(&packet).await.map_err(unanswered)?;
    let mut buffer = [0; 128];
    loop {
        let len = socket.recv(&mut buffer).await.map_err(unanswered)?;
        // A raw IPv4 socket has the IP header in front, and the kernel may have changed the id.
        if let Some([kind, _, _, _, _, _, _, _, echoed @ ..]) = buffer[..len].last_chunk::<24>()
            && (*kind, *echoed) == (reply, token)
        {
            return Ok(());
        }
    }
}
