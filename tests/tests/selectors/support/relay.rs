//! A case's way to the shared API server.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpStream},
    sync::Arc,
    thread,
};

use super::*;

/// Once dropped, it looks like an API server that was killed: connections end, and new ones are refused.
pub struct Relay {
    _worker: Worker,
}

impl Relay {
    pub fn start(host: &Host, address: SocketAddr, api: &Arc<ControlPlane>) -> Self {
        let listener = Listener::new(host, address);
        let (api, mut open) = (Arc::clone(api), Vec::new());
        let worker = Worker::on_readable(listener, move |listener| {
            let (near, _) = listener.accept().unwrap();
            let far = api.connect(6443);
            pump(&near, &far);
            pump(&far, &near);
            open.push(ClosedOnDrop(near));
        });
        Self { _worker: worker }
    }
}

fn pump(from: &TcpStream, to: &TcpStream) {
    let (mut from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    let to = ClosedOnDrop(to);
    thread::spawn(move || {
        let to = to;
        io::copy(&mut from, &mut &to.0)
    });
}

struct ClosedOnDrop(TcpStream);

impl Drop for ClosedOnDrop {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}
