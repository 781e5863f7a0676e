//! Following one selection of objects: list, then watch, for ever.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, time::Duration};

use byway_core::cluster::{ClusterView, Condition, Subject, Update};
use futures::StreamExt;
use kube::{
    ResourceExt,
    core::{
        ObjectList, Request, WatchEvent,
        params::{ListParams, VersionMatch, WatchParams},
    },
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Deliver,
    backoff::{self, Backoff},
    client::{Connection, Failure},
};

/// The API server ends each watch after this time, so one that outlasts it was dropped in silence.
const WATCH_SECONDS: std::ops::RangeInclusive<u32> = 40..=45;
const GRACE: Duration = Duration::from_secs(3);
/// A busy watch says no more often than this that it is in sync.
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// Asks for whatever the API server's cache holds.
const ANY_VERSION: &str = "0";
const PAGE: u32 = 100;
/// How often to look for a resource that the cluster does not have.
const LOOK_AGAIN: Duration = Duration::from_secs(60);

/// What matters of each object, by `namespace/name`.
type Digests<T> = BTreeMap<String, T>;

pub struct Watch<'a> {
    /// For the log.
    name: String,
    scope: Request,
    labels: Option<String>,
    fields: Option<String>,
    may_drop_fields: bool,
    is_paged: bool,
    /// The status codes that mean that there are no objects.
    absent_if: &'static [u16],
    /// The newest version seen. No list may be older, or one API server's stale cache would undo an
    /// edit. `None` asks for the very newest.
    version: Option<String>,
    connection: Connection,
    backoff: Backoff,
    reported_at: Option<Instant>,
    report: Box<dyn Fn(Condition) + 'a>,
}

impl<'a> Watch<'a> {
    /// `report` hears whether it is in sync.
    pub fn at(path: impl Into<String>, report: impl Fn(Condition) + 'a) -> Self {
        let scope = Request::new(path);
        Self {
            name: scope.url_path.clone(),
            scope,
            labels: None,
            fields: None,
            may_drop_fields: false,
            is_paged: false,
            absent_if: &[],
            version: Some(ANY_VERSION.to_owned()),
            connection: Connection::default(),
            backoff: Backoff::default(),
            reported_at: None,
            report: Box::new(report),
        }
    }

    /// One that goes on from the version in `known`, and reports to the agent.
    pub(crate) fn new(
        subject: Subject,
        scope: Request,
        known: &ClusterView,
        deliver: Deliver<'a>,
    ) -> Self {
        let mut watch = Self::at(scope.url_path, move |it| {
            deliver(Update::Condition(subject, it))
        });
        watch.version = known.versions.get(&subject).cloned().or(watch.version);
        watch.name = subject.to_string();
        watch
    }

    pub fn labels(mut self, selector: String) -> Self {
        self.labels = Some(selector);
        self
    }

    pub fn fields(mut self, selector: String) -> Self {
        self.fields = Some(selector);
        self
    }

    /// An API server that cannot select by them sends every object, so the digest must select too.
    pub(crate) fn fields_if_supported(mut self, selector: String) -> Self {
        self.may_drop_fields = true;
        self.fields(selector)
    }

    /// Bounds the memory that a list takes. The API server may have to ask etcd for such a list.
    pub(crate) fn paged(mut self) -> Self {
        self.is_paged = true;
        self
    }

    /// A resource that the cluster lacks, or forbids, has no objects.
    pub(crate) fn optional(mut self) -> Self {
        self.absent_if = &[403, 404];
        self
    }

    /// A resource that the cluster lacks has no objects. One that it forbids may have some.
    pub(crate) fn may_be_missing(mut self) -> Self {
        self.absent_if = &[404];
        self
    }

    pub(crate) fn not_older_than(mut self, version: &str) -> Self {
        if !version.is_empty() {
            self.version = Some(version.to_owned());
        }
        self
    }

    /// Calls `publish` after the first list, and then whenever a digest changes.
    pub async fn run<K, T>(
        mut self,
        digest: fn(K) -> Option<T>,
        publish: impl AsyncFn(&Digests<T>, String),
    ) where
        K: ResourceExt + Clone + Debug + DeserializeOwned,
        T: PartialEq,
    {
        let mut known = None;
        loop {
            let Err(failure) = self.list_and_watch(&mut known, digest, &publish).await;
            if self.may_drop_fields && failure.is_unknown_field() && self.fields.take().is_some() {
                tracing::info!("picking {} from the whole list: {failure}", self.name);
                continue;
            }
            if failure.code.is_some_and(|it| self.absent_if.contains(&it)) {
                if known
                    .as_ref()
                    .is_none_or(|it| failure.code == Some(404) && !it.is_empty())
                {
                    publish(known.insert(Digests::new()), String::new()).await;
                }
                (self.report)(Condition::InSync);
                sleep(backoff::between(LOOK_AGAIN / 2, LOOK_AGAIN * 3 / 2)).await;
                continue;
            }
            // Expired, not a version at all, or from before etcd was restored.
            let is_bad_version = matches!(failure.code, Some(400 | 410))
                || failure.message.contains("Too large resource version");
            let was_listing = self.reported_at.take().is_none();
            let has_dropped_version =
                is_bad_version && was_listing && self.version.take().is_some();
            if has_dropped_version || (failure.code == Some(410) && !was_listing) {
                tracing::debug!("listing {} again: {failure}", self.name);
            } else {
                (self.report)(Condition::from(&failure));
            }
            self.connection = Connection::default();
            self.backoff.wait_after(&failure).await;
        }
    }

    async fn list_and_watch<K, T>(
        &mut self,
        known: &mut Option<Digests<T>>,
        digest: fn(K) -> Option<T>,
        publish: &impl AsyncFn(&Digests<T>, String),
    ) -> Result<std::convert::Infallible, Failure>
    where
        K: ResourceExt + Clone + Debug + DeserializeOwned,
        T: PartialEq,
    {
        let (mut listed, mut next_page) = (Digests::new(), None);
        let mut version = loop {
            let list: ObjectList<K> = self.list(next_page).await?;
            let objects = list.items.into_iter();
            listed.extend(objects.filter_map(|object| Some((id_of(&object), digest(object)?))));
            next_page = list.metadata.continue_.filter(|token| !token.is_empty());
            if next_page.is_none() {
                break list.metadata.resource_version.unwrap_or_default();
            }
        };
        if known.as_ref() != Some(&listed) {
            publish(&listed, version.clone()).await;
        }
        let known = known.insert(listed);
        self.saw(&version);
        loop {
            let seconds = rand::random_range(WATCH_SECONDS);
            let params = WatchParams {
                label_selector: self.labels.clone(),
                field_selector: self.fields.clone(),
                timeout: Some(seconds),
                ..WatchParams::default()
            };
            let request = self.scope.watch(&params, &version);
            let request = request.map_err(kube::Error::BuildRequest)?;
            let open = async |client: kube::Client| client.request_events::<K>(request).await;
            let mut events = pin!(self.connection.ask(open).await?);
            let opened = Instant::now();
            let length = Duration::from_secs(seconds.into());
            while let Some(event) = timeout_at(opened + length + GRACE, events.next())
                .await
                .map_err(|_| Failure::other("the watch has gone silent"))?
            {
                let (object, exists) = match event? {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                    WatchEvent::Deleted(object) => (object, false),
                    WatchEvent::Bookmark(bookmark) => {
                        version = bookmark.metadata.resource_version;
                        self.saw(&version);
                        continue;
                    }
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
                };
                version = object.resource_version().unwrap_or(version);
                let id = id_of(&object);
                let new = digest(object).filter(|_| exists);
                if known.get(&id) != new.as_ref() {
                    match new {
                        Some(new) => known.insert(id, new),
                        None => known.remove(&id),
                    };
                    publish(known, version.clone()).await;
                }
                self.saw(&version);
            }
            if opened.elapsed() + GRACE < length {
                // An API server that stops ends every node's watches at once.
                sleep(backoff::between(Duration::from_millis(500), GRACE)).await;
                if opened.elapsed() < GRACE * 2 {
                    return Err(Failure::other("the watch was closed at once"));
                }
            } else {
                self.backoff = Backoff::default();
                self.saw(&version);
            }
        }
    }

    async fn list<K: Clone + DeserializeOwned>(
        &mut self,
        page: Option<String>,
    ) -> Result<ObjectList<K>, Failure> {
        // A list from the cache may ignore the limit.
        let version = self.version.clone().filter(|_| !self.is_paged);
        let params = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            version_match: version.is_some().then_some(VersionMatch::NotOlderThan),
            resource_version: version,
            limit: self.is_paged.then_some(PAGE),
            continue_token: page,
            ..ListParams::default()
        };
        let request = (self.scope.list(&params)).map_err(kube::Error::BuildRequest)?;
        let list = async |client: kube::Client| client.request(request).await;
        self.connection.ask(list).await
    }

    fn saw(&mut self, version: &str) {
        self.version = Some(version.to_owned());
        if self
            .reported_at
            .is_none_or(|at| at.elapsed() >= REPORT_INTERVAL)
        {
            self.reported_at = Some(Instant::now());
            (self.report)(Condition::InSync);
        }
    }
}

fn id_of(object: &impl ResourceExt) -> String {
    let namespace = object.namespace().unwrap_or_default();
    format!("{namespace}/{}", object.name_any())
}
