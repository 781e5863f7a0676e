//! A server's response, or as much of it as there is.

use byway_core::reconcile::Heard;
use hickory_proto::{
    op::{Edns, Header, Message, Query, ResponseCode},
    rr::{Name, RData, Record, RecordType},
    serialize::binary::{BinDecodable, BinDecoder},
};

/// As many as any resolver follows.
const MOST_ALIASES: usize = 32;

pub struct Response {
    pub(super) message: Message,
    /// Every answer was there, and could be read.
    is_whole: bool,
}

impl Response {
    pub(super) fn whole(message: Message) -> Self {
        Self {
            message,
            is_whole: true,
        }
    }

    /// Reads a message of one question, up to the first record that is cut off or malformed.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(bytes);
        let Header { metadata, counts } = Header::read(&mut decoder)
            .ok()
            .filter(|it| it.counts.queries == 1)?;
        let mut message = Message::new(metadata.id, metadata.message_type, metadata.op_code);
        message.metadata = metadata;
        message.add_query(Query::read(&mut decoder).ok()?);
        let mut records = std::iter::from_fn(|| Record::read(&mut decoder).ok()).fuse();
        message
            .answers
            .extend(records.by_ref().take(counts.answers.into()));
        message
            .authorities
            .extend(records.by_ref().take(counts.authorities.into()));
        let opt = records
            .take(counts.additionals.into())
            .find(|it| it.record_type() == RecordType::OPT);
        message.edns = opt.as_ref().map(Edns::from);
        let is_whole = message.answers.len() == usize::from(counts.answers);
        Some(Self { message, is_whole })
    }

    pub fn is_truncated(&self) -> bool {
        self.message.metadata.truncation
    }

    /// `None` if some of its answers are missing.
    pub fn if_whole(self) -> Option<Self> {
        self.is_whole.then_some(self)
    }

    /// No pod of a headless Service is an alias, so such an answer is `autopath`'s.
    pub fn is_alias(&self) -> bool {
        let first = self.message.answers.first();
        first.is_some_and(|record| record.record_type() == RecordType::CNAME)
    }

    /// The chain that starts at the question, in whatever order its records come.
    pub(super) fn alias_names(&self) -> Vec<Name> {
        let target_of = |name: &Name| {
            self.message
                .answers
                .iter()
                .find_map(|record| match &record.data {
                    RData::CNAME(target) if record.name == *name => Some(target.0.clone()),
                    _ => None,
                })
        };
        let first = self
            .message
            .queries
            .first()
            .and_then(|it| target_of(it.name()));
        std::iter::successors(first, target_of)
            .take(MOST_ALIASES)
            .collect()
    }

    /// Its addresses count only if it `is_trusted`.
    pub fn heard(&self, is_trusted: bool) -> Heard {
        let (message, aliases) = (&self.message, self.alias_names());
        let question = message.queries.first();
        let owner = aliases.last().or(question.map(Query::name));
        let is_sound =
            is_trusted && self.is_whole && message.metadata.response_code == ResponseCode::NoError;
        let is_meant = |it: &&Record| {
            is_sound
                && Some(&it.name) == owner
                && Some(it.record_type()) == question.map(Query::query_type)
        };
        Heard {
            addresses: message
                .answers
                .iter()
                .filter(is_meant)
                .filter_map(|it| it.data.ip_addr())
                .collect(),
            ttl: message.answers.iter().map(|it| it.ttl).min().unwrap_or(0),
            aliases: aliases.iter().map(text_of).collect(),
        }
    }
}

/// In lower case, with no trailing dot. A backslash stands for what would be mistaken in a name's key.
pub(super) fn text_of(name: &Name) -> String {
    let plain = |label: &[u8]| {
        label
            .to_ascii_lowercase()
            .escape_ascii()
            .to_string()
            .replace(['.', '@'], "\\")
    };
    Vec::from_iter(name.iter().map(plain)).join(".")
}
