//! `store`.

use std::io::{self, IsTerminal};

use leasefs_broker::StateFolder;
use leasefs_proto::v1::{AddStoreRequest, ListStoresRequest, Store, TestStoreRequest};
use leasefs_schema::text::escape_text;
use serde_json::json;

use crate::args::AddStoreArgs;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::json;
use crate::output::style::{self, note, print};

/// Never an argument, which other users and the shell's history would see.
fn read_secret(what: &str) -> Result<String> {
    let line = match io::stdin().is_terminal() {
        true => rpassword::prompt_password(format!("{what}: "))?,
        false => io::stdin().lines().next().transpose()?.unwrap_or_default(),
    };
    let secret = Some(line.trim_start_matches('\u{feff}').to_owned()).filter(|secret| !secret.is_empty());
    secret.ok_or_else(|| Failure::new(format!("the {what} is empty\nType it when asked, or pipe it in.")))
}

pub fn add(state: &StateFolder, args: AddStoreArgs) -> Result<()> {
    let AddStoreArgs { name, url, endpoint, region, user, profile, instance_identity, anonymous } = args;
    let keys = if url.starts_with("s3://") { ["access_key_id", "secret_access_key"] } else { ["username", "password"] };
    let secret = user.as_ref().map(|_| read_secret(&keys[1].replace('_', " "))).transpose()?;
    let settings = json!({
        "url": url, "endpoint": endpoint, "region": region, "profile": profile, keys[0]: user, keys[1]: secret,
        "instance_identity": instance_identity.then_some(true), "anonymous": anonymous.then_some(true),
    });
    let request = AddStoreRequest { name: name.clone(), settings: settings.to_string() };
    Client::connect(state)?.call(async |broker| broker.add_store(request).await)?;
    note(&format!("Added. `leasefs store test {name}` tries it, and a manifest uses it with store = \"{name}\".\n"));
    Ok(())
}

pub fn list(client: &mut Client, as_json: bool) -> Result<()> {
    let stores = client.call(async |broker| broker.list_stores(ListStoresRequest {}).await)?.stores;
    let object = |store: &Store| json!({ "name": store.name, "url": store.url, "endpoint": json::text_or_null(&store.endpoint) });
    match (as_json, stores.is_empty()) {
        (true, _) => json::print(&stores.iter().map(object).collect())?,
        (false, true) => note("No stores. Add one with `leasefs store add NAME URL`.\n"),
        (false, false) => print(&style::table(
            ["STORE", "URL", "ENDPOINT"],
            stores.into_iter().map(|store| [store.name, store.url, store.endpoint]),
        ))?,
    }
    Ok(())
}

pub fn test(client: &mut Client, name: String) -> Result<()> {
    let response = client.call(async |broker| broker.test_store(TestStoreRequest { name: name.clone() }).await)?;
    print(&format!(
        "The store {name} can be read: its top folder has {}, listed in {} ms.\n",
        style::count(response.entries, "name"),
        response.listing_ms
    ))?;
    response.skipped.iter().for_each(|line| note(&format!("note: {}\n", escape_text(line.as_bytes()))));
    match response.writing_fault.as_str() {
        "" => Ok(()),
        fault => Err(Failure::new(format!("commits to it would fail: {fault}\nIt still serves tasks that only read."))),
    }
}
