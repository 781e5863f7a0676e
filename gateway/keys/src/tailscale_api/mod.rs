//! Tailscale's HTTP API, as an OAuth client.

mod failure;
mod transport;

use std::{fs, path::PathBuf, time::Duration};

use byway_io::clock;
use hyper::{
    Method, Request, Response, StatusCode, Uri,
    body::Bytes,
    header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
};
use jiff::Timestamp;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::timeout;

pub(crate) use self::failure::{Failure, FailureKind};
use self::transport::Transport;
use crate::decisions::{AuthKey, Device, DeviceId, Grant, Rules};

const CREDENTIALS_FIX: &str =
    "put a valid OAuth client in its Secret, as client_id and client_secret";
const KEYS_FIX: &str = "give the OAuth client the scope auth_keys, and tags that equal or own those \
                        in tailscale.tags";
const DEVICES_FIX: &str = "give the OAuth client the scope devices:core, with the nodes' tags";
/// `-` is the OAuth client's own tailnet.
const KEYS: &str = "tailnet/-/keys";
const MAX_DESCRIPTION_LENGTH: usize = 50;
/// A token is replaced this long before it ends.
const TOKEN_MARGIN: Duration = Duration::from_secs(60);

pub struct Settings {
    pub url: Uri,
    pub proxy: Option<Uri>,
    /// Holds the files `client_id` and `client_secret`.
    pub oauth_dir: PathBuf,
    pub timeout: Duration,
}

pub struct Api {
    settings: Settings,
    transport: Transport,
    session: Option<Session>,
}

#[derive(PartialEq, Eq)]
struct OauthClient {
    id: String,
    secret: String,
}

struct Session {
    client: OauthClient,
    token: String,
    ends: Duration,
}

impl Api {
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        Ok(Self {
            transport: Transport::new(&settings.url, settings.proxy.clone())?,
            settings,
            session: None,
        })
    }

    /// Single-use and pre-authorised. Not ephemeral, so that a node keeps its device while it is down.
    pub(crate) async fn create_key(
        &mut self,
        rules: &Rules,
        node: &str,
    ) -> Result<(Grant, AuthKey), Failure> {
        #[derive(Deserialize)]
        struct Created {
            id: String,
            key: String,
            created: Timestamp,
            expires: Timestamp,
        }
        let mut description = format!("byway {}", node.replace('.', "-"));
        description.truncate(description.floor_char_boundary(MAX_DESCRIPTION_LENGTH));
        let wanted = json!({
            "capabilities": {"devices": {"create": {
                "reusable": false,
                "ephemeral": false,
                "preauthorized": true,
                "tags": rules.tags,
            }}},
            "expirySeconds": rules.key_lifetime.as_secs(),
            "description": description,
        });
        let answer = self.ask(Method::POST, KEYS, Some(wanted), KEYS_FIX, &[]);
        let key: Created = parse(&answer.await?)?;
        // The id goes into URLs and logs, and the key into a node's configuration file.
        let is_word = |text: &str| {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=256).contains(&text.len()) && text.bytes().all(is_plain)
        };
        if !is_word(&key.id) || !is_word(&key.key) {
            return Err(Failure::unreadable());
        }
        let grant = Grant {
            id: key.id,
            tags: rules.tags.clone(),
            created: seconds(key.created),
            expires: seconds(key.expires),
            due: clock::unix_seconds() + rules.key_lifetime.as_secs(),
        };
        Ok((grant, AuthKey::new(&key.key)))
    }

    /// Also succeeds for a key that is spent, revoked or unknown.
    pub(crate) async fn revoke_key(&mut self, id: &str) -> Result<(), Failure> {
        let path = format!("{KEYS}/{id}");
        let answer = self.ask(Method::DELETE, &path, None, KEYS_FIX, &[400, 404]);
        answer.await.map(drop)
    }

    pub(crate) async fn device(&mut self, id: &DeviceId) -> Result<Option<Device>, Failure> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Described {
            node_id: DeviceId,
            hostname: String,
            tags: Option<Vec<String>>,
            /// Empty for some devices.
            #[serde(default)]
            created: String,
            #[serde(default)]
            connected_to_control: bool,
        }
        let path = format!("device/{id}");
        let answer = self.ask(Method::GET, &path, None, DEVICES_FIX, &[400, 404]);
        let answer = answer.await?;
        if !answer.status().is_success() {
            return Ok(None);
        }
        let device: Described = parse(&answer)?;
        Ok(Some(Device {
            id: device.node_id,
            hostname: device.hostname,
            tags: device.tags.unwrap_or_default(),
            created: device.created.parse().ok().map(seconds),
            is_connected: device.connected_to_control,
        }))
    }

    /// Also succeeds for a device that is gone.
    pub(crate) async fn delete_device(&mut self, id: &DeviceId) -> Result<(), Failure> {
        let path = format!("device/{id}");
        let answer = self.ask(Method::DELETE, &path, None, DEVICES_FIX, &[404]);
        answer.await.map(drop)
    }

    /// Shows a bad OAuth client before anything depends on it. Asks nothing while the token lasts.
    pub(crate) async fn log_in(&mut self) -> Result<(), Failure> {
        within(self.settings.timeout, self.token()).await.map(drop)
    }

    /// Fails unless the status is 2xx or `harmless`.
    async fn ask(
        &mut self,
        method: Method,
        path: &str,
        body: Option<Value>,
        fix: &str,
        harmless: &[u16],
    ) -> Result<Response<Bytes>, Failure> {
        let body = body.map(|body| ("application/json", body.to_string()));
        within(self.settings.timeout, async {
            let mut may_renew = true;
            loop {
                let token = self.token().await?;
                let request = self.send(method.clone(), path, Some(&token), body.clone());
                let answer = request.await?;
                let status = answer.status();
                if status.is_success() || harmless.contains(&status.as_u16()) {
                    return Ok(answer);
                }
                let secret = self.session.as_ref().map_or("", |it| &it.client.secret);
                let failure = Failure::of(&answer, (FailureKind::Refused, fix), &[&token, secret]);
                // A token keeps the scopes that its client had, so a fixed client needs a new one.
                if matches!(status.as_u16(), 401 | 403) {
                    self.session = None;
                }
                if status != StatusCode::UNAUTHORIZED || !std::mem::take(&mut may_renew) {
                    return Err(failure);
                }
            }
        })
        .await
    }

    /// The files are read each time, so a rotated client applies at once.
    async fn token(&mut self) -> Result<String, Failure> {
        #[derive(Deserialize)]
        struct Issued {
            access_token: String,
            expires_in: Option<u32>,
        }
        let client = OauthClient {
            id: self.read("client_id")?,
            secret: self.read("client_secret")?,
        };
        let is_good = |it: &&Session| it.client == client && clock::now() < it.ends;
        if let Some(session) = self.session.as_ref().filter(is_good) {
            return Ok(session.token.clone());
        }
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .append_pair("client_id", &client.id)
            .append_pair("client_secret", &client.secret)
            .finish();
        let body = Some(("application/x-www-form-urlencoded", form));
        let answer = self.send(Method::POST, "oauth/token", None, body).await?;
        if !answer.status().is_success() {
            let refusal = (FailureKind::Credentials, CREDENTIALS_FIX);
            return Err(Failure::of(&answer, refusal, &[&client.secret]));
        }
        let issued: Issued = parse(&answer)?;
        let life = Duration::from_secs(issued.expires_in.unwrap_or(3600).into());
        self.session = Some(Session {
            client,
            token: issued.access_token.clone(),
            ends: clock::now() + life.saturating_sub(TOKEN_MARGIN).max(TOKEN_MARGIN),
        });
        Ok(issued.access_token)
    }

    fn read(&self, name: &str) -> Result<String, Failure> {
        let path = self.settings.oauth_dir.join(name);
        let cause = match fs::read_to_string(&path) {
            Ok(text) if !text.trim().is_empty() => return Ok(text.trim().to_owned()),
            Ok(_) => "it is empty".to_owned(),
            Err(error) => error.to_string(),
        };
        let message = format!("cannot use {}: {cause}; {CREDENTIALS_FIX}", path.display());
        Err(Failure::new(FailureKind::Credentials, message))
    }

    /// `body` is a content type and the content.
    async fn send(
        &self,
        method: Method,
        path: &str,
        token: Option<&str>,
        body: Option<(&str, String)>,
    ) -> Result<Response<Bytes>, Failure> {
        let base = self.settings.url.to_string();
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}/api/v2/{path}", base.trim_end_matches('/')))
            .header(USER_AGENT, concat!("byway/", env!("CARGO_PKG_VERSION")));
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        if let Some((content_type, _)) = body {
            request = request.header(CONTENT_TYPE, content_type);
        }
        let content = body.map(|(_, content)| content).unwrap_or_default();
        let request = request.body(content.into());
        let request = request.map_err(|_| Failure::unreadable())?;
        let answer = self.transport.exchange(request).await;
        answer.map_err(|cause| Failure::unreachable(&cause))
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let late = |_| Failure::unreachable(&format!("no answer in {limit:.1?}"));
    timeout(limit, work).await.map_err(late)?
}

fn parse<T: DeserializeOwned>(answer: &Response<Bytes>) -> Result<T, Failure> {
    serde_json::from_slice(answer.body()).map_err(|_| Failure::unreadable())
}

fn seconds(time: Timestamp) -> u64 {
    time.as_second().try_into().unwrap_or_default()
}
