//! Finds the user's broker, starts it if none runs, and calls it.

use std::fs;
use std::io::{self, Read, Seek};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use leasefs_broker::StateFolder;
use leasefs_proto::v1::broker_client::BrokerClient;
use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{DiscardRequest, GetTaskRequest, GetTaskResponse, ListTasksRequest, ReadAuditRequest, Task};
use leasefs_proto::{VERSION, VERSION_HEADER, socket};
use leasefs_schema::text::escape_text;
use tokio::runtime::Runtime;
use tonic::transport::{Channel, Endpoint};

use crate::environment;
use crate::failure::{Failure, Result};
use crate::output::progress::ProgressBar;
use crate::output::style::note;

/// The broker's log starts afresh when a new broker finds it larger than this.
const MAX_LOG_BYTES: u64 = 4 << 20;

const OTHER_VERSION: &str = "leasefs: the running broker is of another version, and may ignore what is new\n\
    Run `leasefs stop` when its tasks can be interrupted; their work is kept.\n";
const PROGRESS_DELAY: Duration = Duration::from_millis(400);

pub fn state_folder() -> Result<StateFolder> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let by_default = || {
        set("XDG_STATE_HOME")
            .filter(|path| path.is_absolute())
            .or_else(|| Some(environment::home()?.join(".local/state")))
    };
    let path = set("LEASEFS_HOME").or_else(|| Some(by_default()?.join("leasefs")));
    Ok(StateFolder::open(
        &path.ok_or_else(|| Failure::new("there is no home folder to keep state in\nSet LEASEFS_HOME."))?,
    )?)
}

pub struct Client {
    broker: BrokerClient<Channel>,
    runtime: Runtime,
}

impl Client {
    pub fn connect(state: &StateFolder) -> Result<Self> {
        Self::over(connect_or_start(state)?)
    }

    pub fn over(socket: UnixStream) -> Result<Self> {
        socket.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut socket = Some(socket);
        let connector = tower::service_fn(move |_| {
            let socket = socket.take().ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected));
            async move { socket.and_then(tokio::net::UnixStream::from_std).map(TokioIo::new) }
        });
        let channel = runtime.block_on(Endpoint::from_static("http://leasefs").connect_with_connector(connector));
        let channel = channel.map_err(|error| Failure::new(format!("cannot talk to the broker: {error}")))?;
        Ok(Self { broker: BrokerClient::new(channel).max_decoding_message_size(usize::MAX), runtime })
    }

    pub fn call<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut BrokerClient<Channel>) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T> {
        static WARNING: Once = Once::new();
        let answer = self.runtime.block_on(call(&mut self.broker));
        let brokers = answer.as_ref().map_or_else(
            |status| (!status.details().is_empty()).then(|| status.metadata()),
            |response| Some(response.metadata()),
        );
        // It is not refused, since revoking must work on any broker.
        if brokers.is_some_and(|metadata| metadata.get(VERSION_HEADER).is_none_or(|version| version != VERSION)) {
            WARNING.call_once(|| note(OTHER_VERSION));
        }
        Ok(answer?.into_inner())
    }

    /// Returns what to tell the user.
    pub fn discard(&mut self, request: DiscardRequest) -> Result<String> {
        let report = format!("Discarded task {}.", request.task);
        let unlanded = self.call(async |broker| broker.discard(request).await)?.unlanded;
        Ok(unlanded
            .iter()
            .fold(report, |report, line| format!("{report}\n  never landed: {}", escape_text(line.as_bytes()))))
    }

    /// As [`Client::call`], and shows the progress of the task's commit if that takes long.
    pub fn call_with_progress<T>(
        &mut self,
        task: &str,
        call: impl AsyncFnOnce(&mut BrokerClient<Channel>) -> tonic::Result<tonic::Response<T>>,
    ) -> Result<T> {
        let (mut watcher, request) =
            (self.broker.clone(), GetTaskRequest { by: Some(By::Task(task.into())), details: false });
        let watch = async {
            let bar = ProgressBar::new();
            tokio::time::sleep(PROGRESS_DELAY).await;
            while bar.is_visible()
                && let Ok(response) = watcher.get_task(request.clone()).await
            {
                bar.show(response.into_inner().task.and_then(|task| task.progress).unwrap_or_default());
                tokio::time::sleep(PROGRESS_DELAY / 4).await;
            }
            std::future::pending().await
        };
        self.call(async |broker| tokio::select! { answer = call(broker) => answer, never = watch => never })
    }

    pub fn next<T>(&self, stream: &mut tonic::Streaming<T>) -> Result<Option<T>> {
        Ok(self.runtime.block_on(stream.message())?)
    }

    pub fn tasks(&mut self) -> Result<Vec<Task>> {
        Ok(self.call(async |broker| broker.list_tasks(ListTasksRequest::default()).await)?.tasks)
    }

    /// The audit records that match now.
    pub fn records(&mut self, request: ReadAuditRequest) -> Result<Vec<serde_json::Value>> {
        let (mut stream, mut records) = (self.call(async |broker| broker.read_audit(request).await)?, Vec::new());
        while let Some(response) = self.next(&mut stream)? {
            records.extend(serde_json::Deserializer::from_slice(&response.lines).into_iter().map_while(Result::ok));
        }
        Ok(records)
    }

    pub fn task(&mut self, by: By, details: bool) -> Result<GetTaskResponse> {
        self.call(async |broker| broker.get_task(GetTaskRequest { by: Some(by), details }).await)
    }
}

pub fn connect_or_start(state: &StateFolder) -> Result<UnixStream> {
    let connect = || socket::connect(&state.control_socket());
    if let Ok(socket) = connect() {
        return Ok(socket);
    }
    state.check_is_ours()?;
    // Of many commands that find no broker, one starts it and the others wait here.
    let turn = state.file("start.lock")?;
    turn.lock()?;
    if let Ok(socket) = connect() {
        return Ok(socket);
    }
    let mut log = state.file(StateFolder::LOG)?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    let start = log.seek(io::SeekFrom::End(0))?;
    let program = std::env::current_exe()
        .ok()
        .filter(|path| fs::exists(path).unwrap_or(false))
        .unwrap_or("/proc/self/exe".into());
    let mut command = Command::new(program);
    command.arg0("leasefs").args(["serve", "--on-demand"]).env("LEASEFS_HOME", state.path()).current_dir("/");
    let mut broker = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?).spawn()?;
    loop {
        let has_exited = broker.try_wait()?.is_some();
        match connect() {
            Ok(socket) => return Ok(socket),
            Err(_) if !has_exited => std::thread::sleep(Duration::from_millis(1)),
            Err(_) => {
                let mut said = String::new();
                log.seek(io::SeekFrom::Start(start)).and_then(|_| log.read_to_string(&mut said))?;
                return Err(Failure::new(format!(
                    "the broker did not start: {}",
                    said.trim().trim_start_matches("leasefs: ")
                )));
            }
        }
    }
}
