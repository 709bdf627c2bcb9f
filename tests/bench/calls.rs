//! Times each call of the API, from a client that stays connected.

use std::time::Instant;

use leasefs_proto::v1::broker_client::BrokerClient;
use leasefs_proto::v1::{self, *};

use crate::figures::milliseconds;
use crate::world::World;

fn text(text: &str) -> String {
    text.into()
}

fn paths(task: &str, paths: &[&str]) -> Option<Selection> {
    Some(Selection { task: text(task), paths: paths.iter().map(|&path| path.into()).collect(), ..Default::default() })
}

fn all() -> Option<Target> {
    Some(Target { by: Some(target::By::All(true)) })
}

/// In this order, since each leaves what the next needs. The world has the task `t`.
pub async fn times(world: &World) -> Vec<(String, f64)> {
    let (mut broker, mut times) = (BrokerClient::new(world.channel("control.sock").await), Vec::new());
    broker = broker.max_decoding_message_size(usize::MAX);
    /// Fields that are not named have their defaults. A stream is read to its end.
    macro_rules! time {
        ($call:ident $(.$read:ident)?, $request:ident { $($field:ident: $value:expr),* }) => {{
            #[allow(clippy::needless_update, reason = "some requests have no other fields")]
            let (request, start) = (v1::$request { $($field: $value,)* ..Default::default() }, Instant::now());
            #[allow(unused_mut, reason = "only a stream is read")]
            let mut answer = broker.$call(request).await.unwrap().into_inner();
            $(while answer.$read().await.unwrap().is_some() {})?
            times.push((stringify!($call).split('_').map(|word| word[..1].to_uppercase() + &word[1..]).collect(), milliseconds(start)));
            answer
        }};
    }
    let (directory, t) = (world.project.display().to_string(), || text("t"));
    let rules = "version = 1\n[[mount]]\nstore = '.'\nwrite = ['**']\n[network]\ncredentials = ['site']";
    let manifest = Some(ManifestFile { name: text("rules"), text: text(rules) });
    time!(check_manifest, GrantRequest { manifest: manifest.clone(), directory: directory.clone() });
    let token = time!(grant, GrantRequest { task: text("new"), manifest: manifest, directory: directory }).token;
    time!(delegate, DelegateRequest { token: token, name: text("sub") });
    let (hosts, value) = (vec![text("site.test")], text("0123456789"));
    time!(lend_credential, LendCredentialRequest { task: text("new"), name: text("site"), hosts: hosts, value: value });
    time!(list_tasks, ListTasksRequest {});
    time!(get_task, GetTaskRequest { by: Some(get_task_request::By::Task(t())) });
    time!(explain, ExplainRequest { task: t(), path: "made/1/1".into() });
    let ChangeSet { digest, mut changes, .. } =
        time!(get_changes, GetChangesRequest { selection: paths("t", &[]), keep: true });
    changes.truncate(100);
    time!(inspect, InspectRequest { task: t(), digest: digest.clone(), changes: changes, with_hunks: true });
    time!(diff.message, DiffRequest { selection: paths("t", &[]) });
    time!(list_asks, ListAsksRequest {});
    time!(answer, AnswerRequest { selection: paths("t", &[]), digest: digest, approve: true });
    time!(take_snapshot, SnapshotRequest { task: t(), name: text("one") });
    time!(list_snapshots, ListSnapshotsRequest { task: t() });
    time!(fork, ForkRequest { task: t(), name: text("twin") });
    time!(resolve, ResolveRequest { selection: paths("t", &["made/1"]), resolution: Resolution::Discard.into() });
    time!(rollback, SnapshotRequest { task: t(), name: text("one") });
    time!(delete_snapshot, SnapshotRequest { task: t(), name: text("one") });
    time!(amend, AmendRequest { selection: paths("t", &["made/2/1"]), amendment: Amendment::Withdraw.into() });
    time!(commit, CommitRequest { selection: paths("twin", &[]) });
    time!(undo, UndoRequest { task: text("twin") });
    time!(discard, DiscardRequest { task: text("twin") });
    time!(report, ReportRequest { task: t(), event: text("tool") });
    time!(list_labels, ListLabelsRequest {});
    time!(clear_labels, ListLabelsRequest { path: "/".into() });
    let public_key = world.sh("leasefs key new $WORLD/key").ok();
    time!(trust_key, TrustKeyRequest { name: text("ci"), public_key: public_key });
    time!(list_keys, ListKeysRequest {});
    time!(retire_key, RetireKeyRequest { name: text("ci") });
    let settings = serde_json::json!({ "url": format!("git+file://{}", world.project.display()) }).to_string();
    time!(add_store, AddStoreRequest { name: text("git"), settings: settings });
    time!(list_stores, ListStoresRequest {});
    time!(test_store, TestStoreRequest { name: text("git") });
    time!(read_audit.message, ReadAuditRequest {});
    time!(checkpoint_audit, CheckpointAuditRequest {});
    time!(verify_audit, VerifyAuditRequest {});
    time!(renew, RenewRequest { target: all() });
    time!(freeze, FreezeRequest { target: all() });
    time!(thaw, ThawRequest { target: all() });
    time!(quarantine, RevokeRequest { target: Some(Target { by: Some(target::By::Task(t())) }) });
    time!(revoke, RevokeRequest { target: all() });
    time!(stop, StopRequest {});
    times
}
