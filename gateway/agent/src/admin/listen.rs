//! The addresses of `--health-listen` and `--listen`.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    str::FromStr,
};

use socket2::{Domain, Socket, Type};

use derive_more::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub enum Listen {
    At(SocketAddr),
    #[display(":{port}")]
    Everywhere {
        port: u16,
    },
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let listen = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(|port| Self::Everywhere { port }),
            None => text.parse().ok().map(Self::At),
        };
        listen.ok_or("give an address such as 127.0.0.1:9000 or [::1]:9000, or :9000 for all")
    }
}

impl Listen {
    pub fn port(self) -> u16 {
        match self {
            Self::At(address) => address.port(),
            Self::Everywhere { port } => port,
        }
    }

    pub fn is_that_of(self, listener: &TcpListener) -> bool {
        listener.local_addr().is_ok_and(|bound| match self {
            Self::At(address) => bound == address,
            Self::Everywhere { port } => bound.ip().is_unspecified() && bound.port() == port,
        })
    }

    /// `None` while another process holds the port.
    pub fn bind(self) -> io::Result<Option<TcpListener>> {
        let bound = match self {
            Self::At(address) => TcpListener::bind(address),
            Self::Everywhere { port } => listen_everywhere(port, None),
        };
        match bound {
            Ok(listener) => listener.set_nonblocking(true).map(|()| Some(listener)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// In both families, whatever `bindv6only` says, or in IPv4 on a kernel with no IPv6.
pub(crate) fn listen_everywhere(port: u16, device: Option<&str>) -> io::Result<TcpListener> {
    let (socket, any) = match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(socket) => {
            socket.set_only_v6(false)?;
            (socket, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))
        }
        Err(_) => (
            Socket::new(Domain::IPV4, Type::STREAM, None)?,
            (Ipv4Addr::UNSPECIFIED, port).into(),
        ),
    };
    if let Some(device) = device {
        socket.bind_device(Some(device.as_bytes()))?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&any.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}
