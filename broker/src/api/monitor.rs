//! The calls that feed the monitor, and show and clear its labels.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use leasefs_proto::v1;

use super::call::Call;
use crate::audit::{Entry, Kind};
use crate::broker::task_name;
use crate::error::{Error, Result};
use crate::fleet::Fleet;
use crate::monitor::rules::Trigger;

const MAX_EVENT_BYTES: usize = 200;
const MAX_DETAIL_BYTES: usize = 4096;

pub fn report(call: &Call, v1::ReportRequest { task, event, detail }: v1::ReportRequest) -> Result<v1::ReportResponse> {
    if !(1..=MAX_EVENT_BYTES).contains(&event.len()) || detail.len() > MAX_DETAIL_BYTES {
        return Err(Error::Invalid(format!(
            "`event` takes 1 to {MAX_EVENT_BYTES} bytes, and `detail` up to {MAX_DETAIL_BYTES}"
        )));
    }
    let task = call.task(&task_name(&task)?)?;
    task.grant().record(&call.audit, Entry::new(Kind::Report, &event).with_detail(&detail))?;
    let refused_by = task.subject.observe(Trigger::Report, format!("{event} {detail}").trim_end().as_ref());
    Ok(v1::ReportResponse { refused_by: refused_by.unwrap_or_default().into() })
}

pub fn list_labels(call: &Call, request: v1::ListLabelsRequest) -> Result<v1::ListLabelsResponse> {
    let message = |(path, label, task): (PathBuf, _, _)| v1::Label {
        path: path.into_os_string().into_encoded_bytes(),
        label,
        task,
    };
    let labels = call.monitor.committed_under(OsStr::from_bytes(&request.path).as_ref());
    Ok(v1::ListLabelsResponse { labels: labels.into_iter().map(message).collect() })
}

pub fn clear_labels(call: &Call, request: v1::ListLabelsRequest) -> Result<v1::ListLabelsResponse> {
    let (person, path) = (call.person("clear labels")?, Path::new(OsStr::from_bytes(&request.path)));
    if request.path.is_empty() {
        return Err(Error::Invalid("name the path whose labels are to go".into()));
    }
    let cleared = list_labels(call, request.clone())?;
    let entry = Entry::new(Kind::Label, "clear").at(path, None).with_detail(format!("by {person}"));
    call.audit.attest(entry)?;
    call.fleet.iter().filter(|_| Fleet::shares(path)).try_for_each(|fleet| fleet.clear_labels(path))?;
    call.monitor.clear_under(path).map(|()| cleared)
}
