//! Takes a token, and a FUSE device, a relay or a sandbox's sockets, and does nothing else.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_proto::relay::Wire;
use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{Accepted, AttachEvent, AttachRequest};
use leasefs_schema::Token;
use prost::Message;
use rustix::fs::FileType;

use crate::audit::{Entry, Kind};
use crate::broker::Broker;
use crate::egress;
use crate::error::{Doing, Error, Result};
use crate::fuse::{self, Asking, Peer, Session, Transport};
use crate::relay::{self, Pump};
use crate::strangers::Stranger;
use crate::task::{SharedWorkspace, Task};
use crate::time::format_ms;

const CLIENT_TIME: Duration = Duration::from_secs(10);
const FUSE_DEVICE: (u32, u32) = (10, 229);

struct Attached {
    task: Arc<Task>,
    session: Arc<Session>,
    workspace: SharedWorkspace,
    store: String,
}

fn hear(wire: &mut Wire, _: Stranger) -> io::Result<AttachRequest> {
    wire.hear(Instant::now() + CLIENT_TIME)
}

/// Serves one client of the attach socket until its mount has ended.
pub fn serve_client(broker: &Broker, client: &UnixStream, stranger: Stranger) -> io::Result<()> {
    // The client waits for an answer, so nothing that follows its request is read ahead.
    let mut wire = Wire::new(client.try_clone()?.into(), None)?;
    let request = hear(&mut wire, stranger)?;
    if request.relay.is_some() {
        return serve_relay(broker, wire, &request);
    }
    drop(wire);
    client.set_nonblocking(false)?;
    client.set_read_timeout(Some(CLIENT_TIME))?;
    client.set_write_timeout(Some(CLIENT_TIME))?;
    let answer = |event| socket::send(client, &AttachEvent { event: Some(event) }.encode_to_vec(), &[]);
    if request.network {
        let served = broker
            .authorize(&Token::new(&request.token), &Default::default())
            .and_then(|access| egress::serve(broker, access, client));
        return served.or_else(|error| answer(Event::Ended(error.to_string())));
    }
    match admit(broker, client, &request) {
        Err(error) => answer(Event::Ended(error.to_string())),
        Ok(attached) => attached.serve(broker, |_, store| {
            answer(Event::Accepted(Accepted { store, ..Default::default() }))?;
            let mut descriptors = socket::receive(client)?.ok_or(io::ErrorKind::UnexpectedEof)?.descriptors.into_iter();
            let device = descriptors.next().filter(is_fuse_device).ok_or(io::ErrorKind::InvalidInput)?;
            let transport = Transport::Direct { processes: descriptors.next().filter(is_proc) };
            Ok(Peer { device, owner: (request.uid, request.gid), transport })
        }),
    }
}

/// Serves one client of another address.
pub fn serve_guest(broker: &Broker, mut wire: Wire, stranger: Stranger) -> io::Result<()> {
    let request = hear(&mut wire, stranger)?;
    serve_relay(broker, wire, &request)
}

fn serve_relay(broker: &Broker, wire: Wire, request: &AttachRequest) -> io::Result<()> {
    let Some(terms) = &request.relay else {
        return Pump::refuse(wire, "this address takes only relays\nMount with --broker ADDRESS.".into());
    };
    if !terms.resume.is_empty() {
        return relay::resume(wire, terms);
    }
    let (client, events) = UnixStream::pair()?;
    client.set_write_timeout(Some(CLIENT_TIME))?;
    match admit(broker, &client, request) {
        Err(error) => Pump::refuse(wire, error.to_string()),
        Ok(attached) => attached.serve(broker, |session, store| {
            Pump::start(wire, terms, (session.clone(), events), store, (request.uid, request.gid))
        }),
    }
}

impl Attached {
    fn serve(self, broker: &Broker, meet: impl FnOnce(&Arc<Session>, String) -> io::Result<Peer>) -> io::Result<()> {
        let Self { task, session, workspace, store } = self;
        // A fault while serving one mount must still free its task for the next.
        let served = catch_unwind(AssertUnwindSafe(|| {
            let peer = meet(&session, store.clone())?;
            tracing::debug!(task = %task.name, store, "attached");
            let asking = Asking {
                task: task.name.clone(),
                asks: task.asks.clone(),
                store: store.into(),
                timeout: broker.config.ask_timeout.0,
            };
            fuse::serve(asking, &session, &workspace, peer)
        }));
        session.finish();
        let mut workspace = workspace.lock();
        if served.is_err() {
            workspace.retire();
        }
        workspace.detach();
        served.unwrap_or_else(|_| Err(io::Error::other("the mount's keeper panicked")))
    }
}

fn admit(broker: &Broker, client: &UnixStream, request: &AttachRequest) -> Result<Attached> {
    let access = broker.authorize(&Token::new(&request.token), &Default::default())?;
    let (task, name) = (access.task.clone(), &access.task.name);
    broker.load_relatives(&task)?;
    broker.with_work(name, |work| {
        // Asked again, since the grant may have changed while this waited for its turn.
        access.check()?;
        let mounts = work.mounts();
        let Some(mount) = mounts.iter().find(|mount| request.mount.is_empty() || mount.name == request.mount) else {
            let names: Vec<_> = work.grant.claims.manifest.authored_mounts().map(|mount| mount.name.as_str()).collect();
            return Err(Error::Invalid(format!(
                "task {name} has no mount {:?}; it has {}",
                request.mount,
                names.join(", ")
            )));
        };
        let session = client
            .try_clone()
            .and_then(|client| Session::new(client, access.lease.clone()))
            .doing(|| "start a session".into())?;
        if access.is_call() && !mount.is_implicit() {
            let until = format!("until {}", format_ms(access.lease.terms().expiry.wall_ms()));
            work.record(Entry::new(Kind::Grant, "call").at(mount.store.as_ref(), None).with_detail(until))?;
        }
        if !mount.is_implicit() {
            // Else deleting such a file would uncover what has landed of it. A review tries again.
            crate::gate::doubts::clear_up(work).ok();
        }
        let workspace = work.attach(mount, &access.calls, &session, (request.uid, request.gid))?;
        Ok(Attached { task, session, workspace, store: mount.store.clone() })
    })
}

fn is_fuse_device(descriptor: &OwnedFd) -> bool {
    rustix::fs::fstat(descriptor).is_ok_and(|stat| {
        FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && (rustix::fs::major(stat.st_rdev), rustix::fs::minor(stat.st_rdev)) == FUSE_DEVICE
    })
}

fn is_proc(descriptor: &OwnedFd) -> bool {
    rustix::fs::fstatfs(descriptor).is_ok_and(|filesystem| filesystem.f_type == rustix::fs::PROC_SUPER_MAGIC)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use futures_util::FutureExt;
    use leasefs_fuse_client::{Attachment, Device, Owner};
    use leasefs_proto::v1::GrantRequest;
    use rustix::mount::{UnmountFlags, unmount};

    use super::*;
    use crate::state::StateFolder;
    use crate::strangers::Strangers;

    fn mount(broker: &Arc<Broker>, root: &Path, task: &str) -> Attachment {
        let directory = root.join("project").display().to_string();
        let token = broker.grant(&GrantRequest { task: task.into(), directory, ..Default::default() }).unwrap().token;
        let (listener, owner) = (socket::bind(&root.join("socket")).unwrap(), Owner { uid: 0, gid: 0 });
        let attachment = Attachment::request(&root.join("socket"), token.expose(), "", owner).unwrap();
        let (broker, (client, _)) = (broker.clone(), listener.accept().unwrap());
        let place = Strangers::default().let_in(&client).now_or_never().unwrap().unwrap();
        std::thread::spawn(move || serve_client(&broker, &client, place));
        let device = attachment.accepted().and_then(|_| Device::open()).unwrap();
        device.mount(&root.join(task), owner).and_then(|()| attachment.hand_over(device)).expect("tests/run can mount");
        attachment
    }

    #[test]
    fn a_panic_in_one_mount_ends_that_mount_and_loses_nothing() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        ["project", "a", "b"].iter().for_each(|folder| fs::create_dir(at(folder)).unwrap());
        let broker = Broker::open(StateFolder::open(&at("state")).unwrap(), Default::default()).unwrap();
        let (a, _b) = (mount(&broker, root.path(), "a"), mount(&broker, root.path(), "b"));
        fs::write(at("a/kept"), "1").unwrap();
        fs::write(at("a/fault"), "").unwrap_err();
        assert!(a.next_news().is_err_and(|ended| ended.to_string().contains("hit a fault")));
        fs::write(at("b/goes-on"), "2").unwrap();
        unmount(at("a"), UnmountFlags::DETACH).unwrap();
        let changes =
            broker.with_work(&"a".parse().unwrap(), |work| crate::gate::review(work, &Default::default())).unwrap();
        assert_eq!(Vec::from_iter(changes.changes().map(|change| change.path.to_string())), ["kept"]);
        let _a = mount(&broker, root.path(), "a");
        assert_eq!(["a/kept", "b/goes-on"].map(|path| fs::read(at(path)).unwrap()), [b"1", b"2"]);
        ["a", "b"].iter().for_each(|folder| unmount(at(folder), UnmountFlags::DETACH).unwrap());
    }
}
