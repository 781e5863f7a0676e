//! A user name and a password, which may be any bytes.

use base64::{Engine, engine::general_purpose::STANDARD};
use byway_config::{Diagnostic, Scheme, diagnostic};
use byway_io::secret_data::SecretData;
use secrecy::{ExposeSecret, SecretSlice};

/// SOCKS5 gives each length in one byte.
const LONGEST_IN_SOCKS: usize = 255;

pub struct Credentials {
    username: SecretSlice<u8>,
    password: SecretSlice<u8>,
}

impl Credentials {
    pub fn read(data: &SecretData, scheme: Scheme) -> Result<Self, Diagnostic> {
        let entries: Vec<_> = data.iter().collect();
        let (username, password) = match (data.get("username"), data.get("password"), &entries[..])
        {
            (Some(username), Some(password), _) => (username, password),
            (None, None, [(_, line)]) => {
                let colon = line.iter().position(|byte| *byte == b':');
                let colon = colon
                    .ok_or(diagnostic!(SECRET_UNUSABLE: "it has no `:`"; "write user:password"))?;
                (&line[..colon], &line[colon + 1..])
            }
            _ => {
                return Err(
                    diagnostic!(SECRET_UNUSABLE: "it lacks a key"; "give it the keys `username` and `password`"),
                );
            }
        };
        Self::new(
            without_line_end(username),
            without_line_end(password),
            scheme,
        )
    }

    pub(crate) fn new(
        username: &[u8],
        password: &[u8],
        scheme: Scheme,
    ) -> Result<Self, Diagnostic> {
        let obstacle = match scheme {
            _ if username.is_empty() => "the user name is empty",
            Scheme::Socks5 if username.len().max(password.len()) > LONGEST_IN_SOCKS => {
                "SOCKS5 cannot carry a user name or a password of more than 255 bytes"
            }
            Scheme::Http | Scheme::Https if username.contains(&b':') => {
                "HTTP's Basic authentication cannot carry a `:` in the user name"
            }
            _ => {
                return Ok(Self {
                    username: username.to_vec().into(),
                    password: password.to_vec().into(),
                });
            }
        };
        Err(diagnostic!(SECRET_UNUSABLE: "{obstacle}"; "use other credentials"))
    }

    fn token(&self) -> String {
        STANDARD.encode([self.username.expose_secret(), self.password.expose_secret()].join(&b':'))
    }

    pub(crate) fn header_line(&self) -> String {
        format!("Proxy-Authorization: Basic {}\r\n", self.token())
    }

    /// As they were sent, or as Squid writes a request into a link.
    pub(crate) fn are_quoted_in(&self, page: &[u8]) -> bool {
        let (page, token) = (String::from_utf8_lossy(page), self.token());
        let token = token.trim_end_matches('=');
        page.contains(token) || page.contains(&token.replace('+', "%2B").replace('/', "%2F"))
    }

    /// As RFC 1929 has it.
    pub(crate) fn socks_message(&self) -> Vec<u8> {
        let mut message = vec![1];
        for part in [self.username.expose_secret(), self.password.expose_secret()] {
            message.push(part.len() as u8);
            message.extend_from_slice(part);
        }
        message
    }
}

/// The one that `echo` and editors add.
fn without_line_end(text: &[u8]) -> &[u8] {
    let shorter = text.strip_suffix(b"\r\n").or(text.strip_suffix(b"\n"));
    shorter.unwrap_or(text)
}
