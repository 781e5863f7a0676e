//! A cluster, a tailnet and controllers that take one step at a time, with a clock that the test moves.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use byway_keys::decisions::*;

pub const INTERVAL: Duration = Duration::from_secs(30);
pub const LIFETIME: Duration = Duration::from_secs(600);

pub struct Key {
    pub node: String,
    pub grant: Grant,
    pub is_usable: bool,
    /// When it was given to the node, and why.
    pub delivery: Option<(Duration, Cause)>,
}

#[derive(Default)]
pub struct Controller {
    seen: BTreeMap<String, Observation>,
    turn: Option<Turn>,
}

struct Turn {
    node: Node,
    history: History,
    plan: Plan,
    steps: VecDeque<Step>,
}

pub struct World {
    pub now: Duration,
    pub rules: Rules,
    pub history: History,
    pub nodes: BTreeMap<String, (Presence, State)>,
    /// A key's id is its index.
    pub keys: Vec<Key>,
    /// With the node whose key made it.
    pub devices: BTreeMap<DeviceId, (Device, Option<String>)>,
    pub controllers: [Controller; 2],
    pub look_ups: usize,
    /// When each claim for a failed key was made.
    pub reissues: Vec<Duration>,
    devices_made: usize,
}

impl World {
    pub fn new(names: &[&str]) -> Self {
        let running = |name: &&str| {
            (
                name.to_string(),
                (Presence::WithTailscaled, State::default()),
            )
        };
        Self {
            now: Duration::from_secs(1_800_000_000),
            rules: Rules {
                interval: INTERVAL,
                key_lifetime: LIFETIME,
                tags: vec!["tag:k8s".to_owned()],
            },
            history: History::default(),
            nodes: names.iter().map(running).collect(),
            keys: Vec::new(),
            devices: BTreeMap::new(),
            controllers: Default::default(),
            look_ups: 0,
            reissues: Vec::new(),
            devices_made: 0,
        }
    }

    pub fn state(&mut self, name: &str) -> &mut State {
        &mut self.nodes.get_mut(name).unwrap().1
    }

    pub fn set_presence(&mut self, name: &str, presence: Presence) {
        self.nodes.get_mut(name).unwrap().0 = presence;
    }

    /// One that no key of the controller's made.
    pub fn add_device(&mut self, hostname: &str, tag: &str, created: Duration) -> DeviceId {
        self.devices_made += 1;
        let id = DeviceId::try_from(format!("n{}", self.devices_made)).unwrap();
        let device = Device {
            id: id.clone(),
            hostname: hostname.to_owned(),
            tags: vec![tag.to_owned()],
            created: Some(created.as_secs()),
            is_connected: true,
        };
        self.devices.insert(id.clone(), (device, None));
        id
    }

    pub fn own_device(&self, name: &str) -> Option<DeviceId> {
        let mut devices = self.devices.iter();
        let own = devices.find(|(_, (_, owner))| owner.as_deref() == Some(name));
        own.map(|(id, _)| id.clone())
    }

    /// Uses the node's key, if that works.
    pub fn register(&mut self, name: &str) -> Option<DeviceId> {
        let index: usize = self.history.keys.get(name)?.expose().parse().ok()?;
        let key = &mut self.keys[index];
        if !std::mem::take(&mut key.is_usable) || self.now.as_secs() > key.grant.expires {
            return None;
        }
        let id = self.add_device(name, "tag:k8s", self.now);
        self.devices.get_mut(&id).unwrap().1 = Some(name.to_owned());
        Some(id)
    }

    /// As containerboot starts.
    pub fn boot(&mut self, name: &str) {
        let own = self.own_device(name);
        let is_waiting = self.state(name).marker.clone() == self.history.keys.get(name).cloned();
        if !self.history.keys.contains_key(name) || is_waiting {
            return;
        }
        match own.or_else(|| self.register(name)) {
            Some(id) => {
                self.devices.get_mut(&id).unwrap().0.is_connected = true;
                (self.state(name).marker, self.state(name).device) = (None, Some(id));
            }
            None => self.fail(name),
        }
    }

    pub fn fail(&mut self, name: &str) {
        if let Some(id) = self.own_device(name) {
            self.devices.get_mut(&id).unwrap().0.is_connected = false;
        }
        self.state(name).marker = self.history.keys.get(name).cloned();
    }

    pub fn deliveries(&self, name: &str) -> Vec<(Duration, Cause)> {
        let own = self.keys.iter().filter(|key| key.node == name);
        own.filter_map(|key| key.delivery).collect()
    }

    /// One controller does all that there is to do now.
    pub fn settle(&mut self) {
        let mut names: Vec<String> = self.nodes.keys().cloned().collect();
        names.sort_by_key(|name| self.history.queue_position(name));
        for name in names {
            let is_endless = (0..100).all(|_| self.step(0, &name));
            assert!(!is_endless, "the controller never rests");
        }
    }

    /// Settles, then does `each_second`, for this long.
    pub fn run_for(&mut self, length: Duration, mut each_second: impl FnMut(&mut Self)) {
        for _ in 0..length.as_secs() {
            self.settle();
            each_second(self);
            self.now += Duration::from_secs(1);
        }
    }

    /// The next step of the controller's plan. With none it reads, and decides about `name`.
    pub fn step(&mut self, controller: usize, name: &str) -> bool {
        let Some(mut turn) = self.controllers[controller].turn.take() else {
            let (presence, state) = self.nodes[name].clone();
            let node = Node {
                name: name.to_owned(),
                presence,
                key: self.history.keys.get(name).cloned(),
                state,
            };
            return self.plan(controller, node, self.history.clone());
        };
        let step = turn.steps.pop_front().unwrap();
        if !self.take(controller, &mut turn, step) {
            return true;
        }
        if !turn.steps.is_empty() {
            self.controllers[controller].turn = Some(turn);
        } else if matches!(turn.plan, Plan::LookUp(_) | Plan::Bind { .. }) {
            self.plan(controller, turn.node, turn.history);
        }
        true
    }

    fn plan(&mut self, controller: usize, node: Node, history: History) -> bool {
        let controller = &mut self.controllers[controller];
        let seen = controller.seen.get(&node.name);
        let plan = decide(&self.rules, &history, &node, seen, self.now);
        if let Some(Plan::Issue { cause, .. }) = plan {
            assert_eq!(node.presence, Presence::WithTailscaled);
            assert!(!cause.is_failure() || node.state.marker == node.key);
        }
        controller.turn = plan.map(|plan| Turn {
            steps: plan.steps().into(),
            plan,
            node,
            history,
        });
        controller.turn.is_some()
    }

    fn take(&mut self, controller: usize, turn: &mut Turn, step: Step) -> bool {
        let name = turn.node.name.clone();
        match step {
            Step::LookUp(id) => {
                self.look_ups += 1;
                let device = self.devices.get(&id).map(|(device, _)| device.clone());
                let seen = &mut self.controllers[controller].seen;
                let new = Observation::new(
                    &self.rules,
                    &turn.node,
                    id,
                    device,
                    seen.get(&name),
                    self.now,
                );
                seen.insert(name, new);
            }
            Step::Store(edit) => return self.store(turn, &edit),
            Step::RevokeKey(id) => self.keys[id.parse::<usize>().unwrap()].is_usable = false,
            Step::DeleteDevice(id) => {
                if let Some((_, owner)) = self.devices.remove(&id) {
                    assert_eq!(owner, Some(name), "deleted a device that is not the node's");
                }
            }
            // Two steps, so that others can come between them.
            Step::CreateAndDeliver => {
                let (id, expires) = (self.keys.len().to_string(), (self.now + LIFETIME).as_secs());
                let grant = Grant {
                    id: id.clone(),
                    tags: self.rules.tags.clone(),
                    created: self.now.as_secs(),
                    expires,
                    due: expires,
                };
                let delivery = Edit::Deliver(grant.clone(), AuthKey::new(&id));
                turn.steps.push_front(Step::Store(delivery));
                self.keys.push(Key {
                    node: name,
                    grant,
                    is_usable: true,
                    delivery: None,
                });
            }
            Step::DeleteState => *self.state(&name) = State::default(),
            Step::WithdrawMarker => {
                if *self.state(&name) == turn.node.state {
                    self.state(&name).marker = None;
                }
                self.controllers[controller].seen.remove(&name);
            }
        }
        true
    }

    fn store(&mut self, turn: &mut Turn, edit: &Edit) -> bool {
        let name = &turn.node.name;
        let (expected, replaced) = (
            turn.history.record(name),
            self.history.keys.get(name).cloned(),
        );
        if !self
            .history
            .apply(&self.rules, name, expected, edit, self.now)
        {
            return false;
        }
        match (edit, &turn.plan) {
            (Edit::Claim(cause), _) if cause.is_failure() => self.reissues.push(self.now),
            (Edit::Deliver(grant, _), Plan::Issue { cause, .. }) => {
                let was_removed = replaced.as_ref().is_none_or(|key| key.expose().is_empty());
                let is_answer =
                    !cause.is_failure() || was_removed || replaced == turn.node.state.marker;
                assert!(is_answer, "replaced a key that had not failed");
                self.keys[grant.id.parse::<usize>().unwrap()].delivery = Some((self.now, *cause));
            }
            _ => {}
        }
        // Only what is stored lasts.
        let keys = std::mem::take(&mut self.history.keys);
        self.history =
            serde_json::from_value(serde_json::to_value(&self.history).unwrap()).unwrap();
        self.history.keys = keys;
        turn.history = self.history.clone();
        true
    }
}
