//! Passing up to two descriptors to another process, with one byte.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::{io::Interest, net::UnixStream};

const SPACE: usize = rustix::cmsg_space!(ScmRights(2));

pub async fn send(socket: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut passed = SendAncillaryBuffer::new(&mut space);
        passed.push(SendAncillaryMessage::ScmRights(descriptors));
        sendmsg(
            socket,
            &[IoSlice::new(&[1])],
            &mut passed,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    };
    socket.async_io(Interest::WRITABLE, attempt).await
}

pub async fn receive(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let attempt = || {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut passed = RecvAncillaryBuffer::new(&mut space);
        if recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut passed,
            RecvFlags::CMSG_CLOEXEC,
        )?
        .bytes
            == 0
        {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let descriptors = passed.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok(descriptors.flatten().collect())
    };
    socket.async_io(Interest::READABLE, attempt).await
}
