//! The gRPC service: which handler answers which call.

mod access;
mod audit;
mod call;
mod changes;
mod keys;
pub mod messages;
mod monitor;
mod snapshots;
mod stores;
mod streams;
mod tasks;

use leasefs_proto::v1::{self, broker_server};
use tonic::{Request, Response, Status};

pub use call::{Api, Role};

macro_rules! service {
    (
        $(fn $name:ident($request:ident) -> $response:ident = $handler:path;)*
        $(stream $stream_name:ident($stream_request:ident) -> $stream:ident<$item:ident> = $stream_handler:path;)*
    ) => {
        #[tonic::async_trait]
        impl broker_server::Broker for Api {
            $(async fn $name(&self, request: Request<v1::$request>) -> Result<Response<v1::$response>, Status> {
                self.answer_call(stringify!($name), request, $handler).await
            })*

            $(type $stream = streams::Stream<v1::$item>;

            async fn $stream_name(&self, request: Request<v1::$stream_request>) -> Result<Response<Self::$stream>, Status> {
                let call = self.begin(stringify!($stream_name), &request);
                Ok(call::respond(streams::serve(call, request.into_inner(), $stream_handler).into_inner()))
            })*
        }
    };
}

service! {
    fn grant(GrantRequest) -> GrantResponse = tasks::grant;
    fn delegate(DelegateRequest) -> GrantResponse = tasks::delegate;
    fn list_tasks(ListTasksRequest) -> ListTasksResponse = tasks::list;
    fn get_task(GetTaskRequest) -> GetTaskResponse = tasks::get;
    fn discard(DiscardRequest) -> DiscardResponse = tasks::discard;
    fn get_changes(GetChangesRequest) -> ChangeSet = changes::get;
    fn commit(CommitRequest) -> CommitResponse = changes::commit;
    fn inspect(InspectRequest) -> InspectResponse = changes::inspect;
    fn undo(UndoRequest) -> CommitResponse = changes::undo;
    fn resolve(ResolveRequest) -> ResolveResponse = changes::resolve;
    fn take_snapshot(SnapshotRequest) -> Snapshot = snapshots::take;
    fn list_snapshots(ListSnapshotsRequest) -> ListSnapshotsResponse = snapshots::list;
    fn delete_snapshot(SnapshotRequest) -> DeleteSnapshotResponse = snapshots::delete;
    fn rollback(SnapshotRequest) -> Snapshot = snapshots::roll_back;
    fn fork(ForkRequest) -> GrantResponse = tasks::fork;
    fn explain(ExplainRequest) -> ExplainResponse = tasks::explain;
    fn check_manifest(GrantRequest) -> CheckManifestResponse = tasks::check_manifest;
    fn amend(AmendRequest) -> AmendResponse = access::amend;
    fn list_asks(ListAsksRequest) -> ListAsksResponse = access::list_asks;
    fn answer(AnswerRequest) -> AnswerResponse = access::answer;
    fn renew(RenewRequest) -> RenewResponse = access::renew;
    fn revoke(RevokeRequest) -> RevokeResponse = access::revoke;
    fn quarantine(RevokeRequest) -> RevokeResponse = access::quarantine;
    fn lend_credential(LendCredentialRequest) -> LendCredentialResponse = access::lend_credential;
    fn report(ReportRequest) -> ReportResponse = monitor::report;
    fn list_labels(ListLabelsRequest) -> ListLabelsResponse = monitor::list_labels;
    fn clear_labels(ListLabelsRequest) -> ListLabelsResponse = monitor::clear_labels;
    fn freeze(FreezeRequest) -> FreezeResponse = access::freeze;
    fn thaw(ThawRequest) -> ThawResponse = access::thaw;
    fn trust_key(TrustKeyRequest) -> TrustKeyResponse = keys::trust;
    fn retire_key(RetireKeyRequest) -> RetireKeyResponse = keys::retire;
    fn list_keys(ListKeysRequest) -> ListKeysResponse = keys::list;
    fn add_store(AddStoreRequest) -> AddStoreResponse = stores::add;
    fn list_stores(ListStoresRequest) -> ListStoresResponse = stores::list;
    fn test_store(TestStoreRequest) -> TestStoreResponse = stores::test;
    fn verify_audit(VerifyAuditRequest) -> VerifyAuditResponse = audit::verify;
    fn checkpoint_audit(CheckpointAuditRequest) -> CheckpointAuditResponse = audit::checkpoint;
    fn stop(StopRequest) -> StopResponse = call::stop;
    stream diff(DiffRequest) -> DiffStream<DiffResponse> = changes::diff;
    stream read_audit(ReadAuditRequest) -> ReadAuditStream<ReadAuditResponse> = audit::read;
}
