//! Finds a bucket's credentials and region: in the config, the environment, or AWS's files.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;

use crate::store::settings::Settings;

/// Other tools renew temporary credentials in the files.
const LIFETIME: Duration = Duration::from_secs(10);

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A value of the profile, from the credentials file or else the config file.
pub fn from_profile(settings: &Settings, key: &str) -> Option<String> {
    let profile = settings.profile.clone().or_else(|| variable("AWS_PROFILE")).unwrap_or("default".into());
    let files = [("AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials"), ("AWS_CONFIG_FILE", ".aws/config")];
    files.into_iter().find_map(|(moved_by, default)| {
        let path = variable(moved_by).map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(default)))?;
        let file = ini::Ini::load_from_file_noescape(path).ok()?;
        [profile.clone(), format!("profile {profile}")]
            .into_iter()
            .find_map(|section| file.get_from(Some(section), key).map(str::to_owned))
    })
}

fn find(settings: &Settings) -> Option<AwsCredential> {
    let keys = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"];
    let complete =
        |[id, secret, token]: [Option<String>; 3]| Some(AwsCredential { key_id: id?, secret_key: secret?, token });
    complete([&settings.access_key_id, &settings.secret_access_key, &settings.session_token].map(Clone::clone))
        .or_else(|| complete(keys.map(|key| variable(&key.to_uppercase()))).filter(|_| settings.profile.is_none()))
        .or_else(|| complete(keys.map(|key| from_profile(settings, key))))
}

pub struct Found {
    settings: Settings,
    last: Mutex<(Arc<AwsCredential>, Instant)>,
}

impl Found {
    /// Fails where object_store would go on to ask the cloud's metadata address.
    pub fn new(name: &str, settings: &Settings) -> io::Result<Self> {
        let anonymous = || {
            (settings.anonymous == Some(true)).then(|| AwsCredential {
                key_id: String::new(),
                secret_key: String::new(),
                token: None,
            })
        };
        let credential = anonymous().or_else(|| find(settings)).ok_or_else(|| {
            io::Error::other(format!(
                "the store {name} has no credentials\nGive it `access_key_id` and `secret_access_key`, a `profile` with keys in ~/.aws, or \
                 `instance_identity = true`; or start the broker with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY set."
            ))
        })?;
        Ok(Self { settings: settings.clone(), last: Mutex::new((credential.into(), Instant::now())) })
    }
}

impl std::fmt::Debug for Found {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Found(..)")
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Found {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut last = self.last.lock();
        if last.1.elapsed() > LIFETIME {
            *last = (find(&self.settings).map_or_else(|| last.0.clone(), Arc::new), Instant::now());
        }
        Ok(last.0.clone())
    }
}
