//! The calls that add, list and test stores. No answer holds a credential.

use std::time::Instant;

use leasefs_proto::v1;
use leasefs_schema::{Mount, RelPath};

use super::call::Call;
use crate::audit::{Entry, Kind};
use crate::config::Config;
use crate::error::{Doing, Error, Result};
use crate::store::named::Stores;
use crate::store::settings::Settings;

pub fn add(call: &Call, request: v1::AddStoreRequest) -> Result<v1::AddStoreResponse> {
    let person = call.person("add a store")?;
    let unreadable = |_| Error::Invalid("the settings are no JSON object of a store's keys".into());
    let settings: Settings = serde_json::from_str(&request.settings).map_err(unreadable)?;
    settings.address().map_err(Error::Invalid)?;
    let entry =
        Entry::new(Kind::Grant, "add store").with_detail(format!("{} {} by {person}", request.name, settings.url));
    call.audit.attest(entry)?;
    Config::add_store(&call.state.config(), &request.name, &settings).map(|()| v1::AddStoreResponse {})
}

pub fn list(call: &Call, _: v1::ListStoresRequest) -> Result<v1::ListStoresResponse> {
    let message = |(name, settings): (String, Settings)| v1::Store {
        name,
        url: settings.url,
        endpoint: settings.endpoint.unwrap_or_default(),
    };
    Ok(v1::ListStoresResponse { stores: Config::load(&call.state.config())?.stores.into_iter().map(message).collect() })
}

pub fn test(call: &Call, v1::TestStoreRequest { name }: v1::TestStoreRequest) -> Result<v1::TestStoreResponse> {
    let missing = || Error::NotFound(format!("there is no store named {name:?}\n`leasefs store ls` lists them."));
    let settings = Config::load(&call.state.config())?.stores.remove(&name).ok_or_else(missing)?;
    let url = Stores::locate(Some(&settings), &Mount::default()).map_err(|(_, problem)| Error::Invalid(problem))?;
    let (start, reading) = (Instant::now(), || format!("read {url}"));
    let store =
        call.stores.open(&Mount { store: url.clone(), remote: name, ..Mount::default() }, None).doing(reading)?;
    let (entries, listing_ms) =
        (store.list(&RelPath::root()).doing(reading)?.len() as u64, start.elapsed().as_millis() as u64);
    let writing_fault = store.remote().and_then(|remote| remote.check_writing().err()).map(|error| error.to_string());
    let skipped = store.remote().map(|remote| remote.skipped()).unwrap_or_default();
    Ok(v1::TestStoreResponse { entries, listing_ms, writing_fault: writing_fault.unwrap_or_default(), skipped })
}
