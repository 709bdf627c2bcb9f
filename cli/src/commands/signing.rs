//! `delegate`, `sign` and `key`.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use ed25519_dalek::SigningKey;
use leasefs_broker::{now_ms, random_bytes, random_hex};
use leasefs_proto::v1::{self, Key, ListKeysRequest, RetireKeyRequest, TrustKeyRequest};
use leasefs_schema::token::{format_secret_key, key_id, parse_secret_key};
use leasefs_schema::{Claims, ManifestFile, Token};
use serde_json::json;

use crate::args::{DelegateArgs, SignArgs};
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::input::{read_key, read_manifest, read_public_key};
use crate::output::style::{self, note, print};
use crate::output::{json, tasks};

fn borrowed(file: &v1::ManifestFile) -> ManifestFile<'_> {
    ManifestFile { name: &file.name, text: &file.text }
}

pub fn delegate(args: DelegateArgs) -> Result<()> {
    let token = Token::new(&leasefs_fuse_client::read_token(&args.token_file)?);
    let inline = (!args.read.is_empty() || !args.write.is_empty()).then(|| {
        let read = if args.read.is_empty() { json!(["**"]) } else { json!(args.read) };
        let text = format!("version = 1\nexpires = '3660d'\n[[mount]]\nread = {read}\nwrite = {}\n", json!(args.write));
        v1::ManifestFile { name: "--read and --write".into(), text }
    });
    let rules = args.manifest.as_deref().map(read_manifest).transpose()?.or(inline);
    let narrowed =
        token.narrow(args.name, rules.as_ref().map(borrowed), args.expires.map(|period| period.0), now_ms())?;
    Ok(print(&format!("{}\n", narrowed.expose()))?)
}

pub fn sign(args: SignArgs) -> Result<()> {
    let not_a_key =
        || Failure::new(format!("{} is not a secret key\n`leasefs key new FILE` makes one.", args.key.display()));
    let key = parse_secret_key(&read_key(&args.key)?).ok_or_else(not_a_key)?;
    let file = read_manifest(&args.manifest)?;
    let mut manifest = borrowed(&file).parse()?;
    for (index, mount) in manifest.mounts.iter_mut().enumerate() {
        if let Some((key, _)) =
            [("store", &mount.store), ("at", &mount.at)].into_iter().find(|(_, path)| path.starts_with('~'))
        {
            let problem = "`~` could be anyone's home on the broker's machine; write the whole path";
            return Err(borrowed(&file).mount_error(index, key, problem.into()).into());
        }
        // Any other name is a store of the broker's.
        if mount.store.contains('/') || Path::new(&mount.store).is_dir() {
            mount.store = std::path::absolute(&mount.store)?.to_string_lossy().into_owned();
        }
    }
    let issued_ms = now_ms();
    let claims = Claims {
        broker: key_id(&read_public_key(&args.broker)?),
        issuer: Some(key_id(&key.verifying_key())),
        task: args.name,
        grant: random_hex(),
        issued_ms,
        expires_ms: issued_ms + manifest.expires.0.as_millis() as u64,
        manifest,
    };
    Ok(print(&format!("{}\n", Token::sign(&claims, &key)?.expose()))?)
}

pub fn new_key(path: &Path) -> Result<()> {
    let key = SigningKey::from_bytes(&random_bytes());
    let file = std::fs::File::options().write(true).create_new(true).mode(0o600).open(path);
    let written =
        file.and_then(|mut file| writeln!(file, "{}", format_secret_key(&key)).and_then(|()| file.sync_all()));
    written.map_err(|error| Failure::new(format!("cannot write a new key to {}: {error}", path.display())))?;
    Ok(print(&format!("{}\n", key_id(&key.verifying_key())))?)
}

pub fn trust(client: &mut Client, name: String, file: &Path) -> Result<()> {
    let request = TrustKeyRequest { name, public_key: key_id(&read_public_key(file)?) };
    client.call(async |broker| broker.trust_key(request).await).map(drop)
}

pub fn retire(client: &mut Client, name: String) -> Result<()> {
    client.call(async |broker| broker.retire_key(RetireKeyRequest { name }).await).map(drop)
}

pub fn list(client: &mut Client, as_json: bool) -> Result<()> {
    let keys = client.call(async |broker| broker.list_keys(ListKeysRequest {}).await)?.keys;
    let state = |key: &Key| key.state().as_str_name().trim_start_matches("KEY_STATE_").to_lowercase();
    let object = |key: &Key| json!({ "name": key.name, "state": state(key), "added": tasks::timestamp(key.added_ms), "public_key": key.public_key });
    let row = |key: &Key| [key.name.clone(), state(key), tasks::relative(key.added_ms), key.public_key.clone()];
    match (as_json, keys.is_empty()) {
        (true, _) => json::print(&keys.iter().map(object).collect())?,
        (false, true) => note("No keys. Add one with `leasefs key trust NAME FILE`.\n"),
        (false, false) => print(&style::table(["KEY", "STATE", "ADDED", "PUBLIC KEY"], keys.iter().map(row)))?,
    }
    Ok(())
}
