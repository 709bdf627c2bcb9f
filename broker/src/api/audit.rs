//! The calls that read the audit record.

use std::io::Write;
use std::sync::atomic::Ordering;
use std::time::Duration;

use leasefs_proto::v1;

use super::call::Call;
use super::streams::Sink;
use crate::audit::Query;
use crate::broker::task_name;
use crate::error::{Doing, Error, Result};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);

pub fn read(broker: &Call, request: v1::ReadAuditRequest, sink: &Sink<v1::ReadAuditResponse>) -> Result<()> {
    let v1::ReadAuditRequest { task, path, kinds, since_ms, after_seq, limit, follow } = request;
    let kinds = serde_json::from_value(kinds.into())
        .map_err(|error| Error::Invalid(format!("that is no kind of record: {error}")))?;
    let elsewhere = broker.fleet.as_ref().and_then(|fleet| fleet.host_of(&task_name(&task).ok()?));
    let mut query = Query { task, path: path.into(), kinds, since_ms, after_seq, ..Query::default() };
    let most = if limit == 0 { u64::MAX } else { limit };
    let mut left = most;
    // A line is written whole and is far shorter than a chunk, so no chunk ends inside one.
    let mut lines = sink.writer(|lines| v1::ReadAuditResponse { lines });
    loop {
        let sent = broker.audit.read(&mut query, |line| {
            left -= 1;
            lines.write_all(&[line, b"\n"].concat()).map(|()| left > 0)
        });
        sent.and_then(|()| lines.flush()).doing(|| "read the audit record".into())?;
        // No records would read as if the task had done nothing.
        if let Some((task, host)) = elsewhere.clone().filter(|_| left == most && after_seq == 0) {
            return Err(Error::Elsewhere { task, host });
        }
        if !follow || left == 0 || sink.is_closed() || broker.is_stopping.load(Ordering::Relaxed) {
            return Ok(());
        }
        std::thread::sleep(FOLLOW_INTERVAL);
    }
}

pub fn verify(broker: &Call, request: v1::VerifyAuditRequest) -> Result<v1::VerifyAuditResponse> {
    let checkpoint = match (request.checkpoint, &broker.fleet) {
        (None, Some(fleet)) => fleet.checkpoint()?,
        (given, _) => given,
    };
    Ok(match broker.audit.verify(checkpoint.as_deref()).doing(|| "read the audit record".into())? {
        Ok((first, last)) => v1::VerifyAuditResponse { first, last, fault: String::new() },
        Err(fault) => v1::VerifyAuditResponse { fault, ..Default::default() },
    })
}

pub fn checkpoint(broker: &Call, _: v1::CheckpointAuditRequest) -> Result<v1::CheckpointAuditResponse> {
    Ok(v1::CheckpointAuditResponse { checkpoint: broker.audit.checkpoint().doing(|| "sign the audit record".into())? })
}
