//! A stand-in for several nodes' kubelets, which serves only port-forwards, one exchange each.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use byway_tests::http;
use byway_tests::lab::{Host, Worker, bind};
use rustls::crypto::ring;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::Type;
use tungstenite::Message;
use tungstenite::handshake::server::{Request, Response};

const DATA: u8 = 0;
const ERRORS: u8 = 1;

/// What is behind a pod's port-forward.
pub enum Behind {
    Node(Host),
    /// It reads the request, and never answers.
    Silence,
    Bytes(&'static str),
}

/// The API server does not check `certificate`, whose key is beside it.
pub fn start(
    host: &Host,
    at: SocketAddr,
    certificate: &Path,
    pods: BTreeMap<String, Behind>,
) -> Worker {
    let chain = CertificateDer::pem_file_iter(certificate).expect("a certificate");
    let key = PrivateKeyDer::from_pem_file(certificate.with_extension("key")).expect("a key");
    #[expect(deprecated, reason = "ring is the provider that the product builds")]
    let tls = ServerConfig::builder_with_provider(ring::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions().expect("versions");
    let tls = tls.with_no_client_auth();
    let tls = tls.with_single_cert(chain.flatten().collect(), key);
    let (tls, pods) = (Arc::new(tls.expect("a pair")), Arc::new(pods));
    let socket = bind(host, Type::STREAM, at);
    socket.listen(64).expect("listening");
    Worker::on_readable(TcpListener::from(socket), move |listener| {
        if let Ok((stream, _)) = listener.accept() {
            let (tls, pods) = (Arc::clone(&tls), Arc::clone(&pods));
            thread::spawn(move || serve(stream, tls, &pods));
        }
    })
}

fn serve(stream: TcpStream, tls: Arc<ServerConfig>, pods: &BTreeMap<String, Behind>) -> Result<()> {
    let stream = StreamOwned::new(ServerConnection::new(tls)?, stream);
    let mut target = String::new();
    let greet = |request: &Request, mut response: Response| {
        target = request.uri().to_string();
        let protocol = "v4.channel.k8s.io".parse().expect("a header");
        (response.headers_mut()).insert("Sec-WebSocket-Protocol", protocol);
        Ok(response)
    };
    let mut socket = tungstenite::accept_hdr(stream, greet).map_err(|why| anyhow!("{why}"))?;
    // /portForward/NAMESPACE/POD?port=PORT
    let (path, query) = target.split_once('?').context("a query")?;
    let (_, pod) = path.rsplit_once('/').context("a pod")?;
    let port: u16 = query.rsplit_once('=').context("a port")?.1.parse()?;
    let on = |channel, bytes: &[u8]| Message::binary([&[channel], bytes].concat());
    for channel in [DATA, ERRORS] {
        socket.send(on(channel, &port.to_le_bytes()))?;
    }
    let mut request = Vec::new();
    while !request.ends_with(b"\r\n\r\n") {
        request.extend(socket.read()?.into_data().iter().skip(1));
    }
    let reply = match &pods[pod] {
        Behind::Silence => socket.read()?,
        Behind::Bytes(text) => on(DATA, text.as_bytes()),
        Behind::Node(host) => match http::connect(host, (Ipv4Addr::LOCALHOST, port).into()) {
            Ok(mut agent) => {
                let mut answer = Vec::new();
                agent.write_all(&request)?;
                agent.read_to_end(&mut answer)?;
                on(DATA, &answer)
            }
            Err(why) => on(ERRORS, why.to_string().as_bytes()),
        },
    };
    socket.send(reply)?;
    socket.close(None)?;
    loop {
        socket.read()?;
    }
}
