//! Tailscale's HTTP API over TLS, with the paths and shapes of its Go client, and with faults to order.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::{Duration, Instant},
};

use byway_tests::lab::{Host, PATIENCE, Worker, addresses::PUBLIC, eventually};
use jiff::Timestamp;
use rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};

pub const CLIENT_ID: &str = "kClient1CNTRL";
/// Unlike a real one it has no telling prefix, and it needs escaping in a form.
pub const CLIENT_SECRET: &str = "hunter2&+=";
pub const TAG: &str = "tag:k8s";

pub const TOKEN: &str = "POST /api/v2/oauth/token";
pub const CREATE_KEY: &str = "POST /api/v2/tailnet/-/keys";
pub const DELETE_KEY: &str = "DELETE /api/v2/tailnet/-/keys/";
pub const GET_DEVICE: &str = "GET /api/v2/device/";
pub const DELETE_DEVICE: &str = "DELETE /api/v2/device/";

#[derive(Clone, Copy)]
pub enum Fault {
    /// With a message that quotes the caller's credentials.
    Status(u16),
    RetryAfter(u64),
    /// Does what was asked, and answers only once `is_holding` is cleared.
    Hold,
    /// Does what was asked, and answers in another shape.
    Garble,
}

pub struct Key {
    pub secret: String,
    pub asked: Value,
    pub at: Instant,
    pub is_used: bool,
    pub is_revoked: bool,
    expires: Timestamp,
}

pub struct Request {
    pub line: String,
    pub from: IpAddr,
    pub at: Instant,
}

#[derive(Default)]
pub struct Tailnet {
    pub client_secret: String,
    pub tokens: Vec<String>,
    /// `kN` is at index N.
    pub keys: Vec<Key>,
    pub devices: BTreeMap<String, Value>,
    pub requests: Vec<Request>,
    /// Each strikes once, at the next request that starts so.
    pub faults: Vec<(&'static str, Fault)>,
    pub is_holding: bool,
}

pub struct StandIn {
    pub address: SocketAddr,
    tailnet: Arc<Mutex<Tailnet>>,
    _listener: Worker,
}

/// Makes the servers' certificate, which is its own authority.
pub fn certify(host: &Host, dir: &Path) -> PathBuf {
    let (shown, address) = (dir.display(), PUBLIC.v4);
    host.run(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=api \
         -addext subjectAltName=IP:{address} -addext basicConstraints=critical,CA:FALSE \
         -keyout {shown}/api.key -out {shown}/api.crt"
    ));
    dir.join("api.crt")
}

impl StandIn {
    pub fn start(host: &Host, certificate: &Path) -> Self {
        let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
        let key = PrivateKeyDer::from_pem_file(certificate.with_extension("key")).unwrap();
        #[expect(deprecated, reason = "ring is the one provider in the workspace")]
        let tls = ServerConfig::builder().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(chain, key).unwrap());
        let listener = host.enter(|| TcpListener::bind((PUBLIC.v4, 0))).unwrap();
        let tailnet = Arc::new(Mutex::new(Tailnet {
            client_secret: CLIENT_SECRET.to_owned(),
            ..Tailnet::default()
        }));
        Self {
            address: listener.local_addr().unwrap(),
            tailnet: Arc::clone(&tailnet),
            _listener: Worker::on_readable(listener, move |listener| {
                let (stream, _) = listener.accept().unwrap();
                let (tls, tailnet) = (Arc::clone(&tls), Arc::clone(&tailnet));
                thread::spawn(move || serve(stream, tls, &tailnet));
            }),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Tailnet> {
        self.tailnet.lock().unwrap()
    }
}

fn serve(stream: TcpStream, tls: Arc<ServerConfig>, tailnet: &Mutex<Tailnet>) -> io::Result<()> {
    let from = stream.peer_addr()?.ip();
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut stream = BufReader::new(StreamOwned::new(
        ServerConnection::new(tls).unwrap(),
        stream,
    ));
    let lines = stream.by_ref().lines();
    let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head: Vec<String> = head.collect::<io::Result<_>>()?;
    let header = |name| head.iter().find_map(|line| line.strip_prefix(name));
    let line = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let line = line.trim_end_matches(" HTTP/1.1");
    let mut body = vec![0; header("content-length: ").map_or(0, |it| it.parse().unwrap())];
    stream.read_exact(&mut body)?;
    let token = header("authorization: Bearer ").unwrap_or_default();

    let mut net = tailnet.lock().unwrap();
    net.requests.push(Request {
        line: line.to_owned(),
        from,
        at: Instant::now(),
    });
    let due = net.faults.iter().position(|(at, _)| line.starts_with(at));
    let fault = due.map(|index| net.faults.remove(index).1);
    let refusal = json!({"message": format!("no, {token} of {}", net.client_secret)});
    let (status, mut answer) = match fault {
        Some(Fault::Status(status)) => (status, refusal),
        Some(Fault::RetryAfter(_)) => (429, refusal),
        _ => net.answer(line, token, header("content-type: "), &body),
    };
    let is_held = matches!(fault, Some(Fault::Hold));
    net.is_holding |= is_held;
    drop(net);
    let mut headers = String::new();
    match fault {
        Some(Fault::Hold) => drop(eventually(|| {
            (!tailnet.lock().unwrap().is_holding).then_some(())
        })),
        Some(Fault::Garble) => answer = answer["key"].take(),
        Some(Fault::RetryAfter(seconds)) => headers = format!("Retry-After: {seconds}\r\n"),
        _ => {}
    }
    let answer = if answer.is_null() {
        String::new()
    } else {
        answer.to_string()
    };
    let length = answer.len();
    let text = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\n\r\n{answer}");
    stream.get_mut().write_all(text.as_bytes())?;
    stream.get_mut().flush()
}

impl Tailnet {
    fn answer(&mut self, line: &str, token: &str, kind: Option<&str>, body: &[u8]) -> (u16, Value) {
        let error = |status, message: &str| (status, json!({"message": message}));
        if line == TOKEN && kind == Some("application/x-www-form-urlencoded") {
            let form: BTreeMap<_, _> = form_urlencoded::parse(body).into_owned().collect();
            let given = ["grant_type", "client_id", "client_secret"].map(|name| &*form[name]);
            if given != ["client_credentials", CLIENT_ID, &self.client_secret] {
                return error(401, &format!("API token invalid: {}", given[2]));
            }
            let token = format!("tskey-api-t{}-x", self.requests.len());
            self.tokens.push(token.clone());
            let issued = json!({"access_token": token, "token_type": "Bearer", "expires_in": 3600});
            return (200, issued);
        }
        if !self.tokens.iter().any(|known| known == token) {
            return error(401, "API token invalid");
        }
        let found = if line == CREATE_KEY && kind == Some("application/json") {
            let asked: Value = serde_json::from_slice(body).unwrap();
            let description = asked["description"].as_str().unwrap();
            let is_plain = |it: char| it.is_ascii_alphanumeric() || " -".contains(it);
            if description.len() > 50 || !description.chars().all(is_plain) {
                return error(400, "keys: description had invalid characters");
            }
            if asked["capabilities"]["devices"]["create"]["tags"] != json!([TAG]) {
                return error(400, "requested tags are invalid or not permitted");
            }
            Some(self.create_key(asked))
        } else if let Some(id) = line.strip_prefix(DELETE_KEY) {
            let key = id[1..]
                .parse()
                .ok()
                .and_then(|it: usize| self.keys.get_mut(it));
            let live = key.filter(|key| !key.is_used && !key.is_revoked);
            live.map(|key| key.is_revoked = true).map(|()| Value::Null)
        } else if let Some(id) = line.strip_prefix(GET_DEVICE) {
            self.devices.get(id).cloned()
        } else {
            let id = line.strip_prefix(DELETE_DEVICE);
            id.and_then(|id| self.devices.remove(id))
                .map(|_| Value::Null)
        };
        found.map_or(error(404, "not found"), |answer| (200, answer))
    }

    fn create_key(&mut self, asked: Value) -> Value {
        let id = format!("k{}", self.keys.len());
        let created = Timestamp::now();
        let expires = created + Duration::from_secs(asked["expirySeconds"].as_u64().unwrap());
        let answer = json!({
            "id": id,
            "keyType": "auth",
            "key": format!("tskey-auth-{id}-x"),
            "created": created.strftime("%FT%TZ").to_string(),
            "expires": expires.strftime("%FT%TZ").to_string(),
            "capabilities": asked["capabilities"],
        });
        self.keys.push(Key {
            secret: answer["key"].as_str().unwrap().to_owned(),
            asked,
            at: Instant::now(),
            is_used: false,
            is_revoked: false,
            expires,
        });
        answer
    }

    #[track_caller]
    pub fn key(&mut self, secret: &str) -> &mut Key {
        let key = self.keys.iter_mut().find(|key| key.secret == secret);
        key.expect("a key that was issued")
    }

    /// Spends the key, and returns the new device's id.
    #[track_caller]
    pub fn register(&mut self, secret: &str, hostname: &str) -> String {
        let key = self.key(secret);
        assert!(!key.is_used && !key.is_revoked && Timestamp::now() < key.expires);
        key.is_used = true;
        self.add_device(hostname, TAG, Timestamp::now())
    }

    /// Not connected.
    pub fn add_device(&mut self, hostname: &str, tag: &str, created: Timestamp) -> String {
        let number = fastrand::u32(..);
        let id = format!("n{number}CNTRL");
        let device = json!({
            "id": number.to_string(),
            "nodeId": id,
            "hostname": hostname,
            "name": format!("{hostname}.example.ts.net"),
            "tags": [tag],
            "created": created.strftime("%FT%TZ").to_string(),
            "connectedToControl": false,
        });
        self.devices.insert(id.clone(), device);
        id
    }

    /// When each request that starts so came.
    pub fn times_of(&self, start: &str) -> Vec<Instant> {
        let requests = self.requests.iter().filter(|it| it.line.starts_with(start));
        requests.map(|request| request.at).collect()
    }
}
