//! Real stores on loopback, each with a client that is not leasefs.

use std::net::TcpStream;
use std::process::{Child, Stdio};

use crate::world::{World, eventually, free_port, signal, tool};

pub const USER: &str = "planted-user";
pub const SECRET: &str = "PLANTED-SECRET-0123";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Folder,
    S3,
    Git,
}

/// A store named `remote` in its world's config. `$WORLD/outside` is another writer's copy of it.
pub struct Server {
    process: Option<Child>,
    pub world: World,
    pub kind: Kind,
    pub port: u16,
}

const APACHE: &str = r#"
    mkdir $WORLD/www; git init -q --bare $WORLD/www/app.git; chown -R daemon $WORLD/www
    echo "$USER_NAME:$(openssl passwd -apr1 $SECRET)" >$WORLD/www/users
    { for name in mpm_prefork authn_core authn_file authz_core authz_user auth_basic alias cgi env; do
        echo "LoadModule ${name}_module /usr/lib/apache2/modules/mod_$name.so"; done
      echo "Listen 127.0.0.1:$PORT
        ServerName localhost
        User daemon
        Group daemon
        PidFile $WORLD/www/pid
        ErrorLog $WORLD/www/log
        SetEnv GIT_PROJECT_ROOT $WORLD/www
        SetEnv GIT_HTTP_EXPORT_ALL 1
        ScriptAlias / /usr/lib/git-core/git-http-backend/
        <Location />
        AuthType Basic
        AuthName git
        AuthUserFile $WORLD/www/users
        Require valid-user
        </Location>"; } >$WORLD/www/conf
    exec setsid apache2 -d $WORLD/www -f conf -DFOREGROUND"#;

impl Server {
    pub fn start(kind: Kind) -> Self {
        let (world, port) = (World::new(), free_port());
        let script = match kind {
            Kind::Folder => None,
            Kind::Git => Some(format!("USER_NAME={USER} SECRET={SECRET} PORT={port}\n{APACHE}")),
            Kind::S3 => Some(format!(
                "mkdir -p $WORLD/minio/bucket; MINIO_ROOT_USER={USER} MINIO_ROOT_PASSWORD={SECRET} MINIO_UPDATE=off MINIO_BROWSER=off \
                 MINIO_CI_CD=1 exec {} server --quiet --address 127.0.0.1:{port} $WORLD/minio",
                tool("conda/bin/minio")
            )),
        };
        let process =
            script.map(|script| world.command(&script).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        let server = Self { process, world, kind, port };
        eventually("the server to listen", || kind == Kind::Folder || TcpStream::connect(("127.0.0.1", port)).is_ok());
        eventually("the server to answer", || server.outside_script(":").code == 0);
        server.configure(port, "");
        server
    }

    /// Has the broker reach the server at this port, with these further keys.
    pub fn configure(&self, port: u16, keys: &str) {
        if self.kind != Kind::Folder {
            self.world.configure(&format!("{}{keys}\n", self.table(port)));
        }
    }

    /// For a broker's config.
    pub fn table(&self, port: u16) -> String {
        let table = match self.kind {
            Kind::Folder => return String::new(),
            Kind::S3 => format!(
                "url = 's3://bucket/top'\nendpoint = 'http://127.0.0.1:{port}'\naccess_key_id = '{USER}'\nsecret_access_key = '{SECRET}'"
            ),
            Kind::Git => {
                format!("url = 'git+http://127.0.0.1:{port}/app.git'\nusername = '{USER}'\npassword = '{SECRET}'")
            }
        };
        format!("[stores.remote]\n{table}\n")
    }

    /// With the remote `s3:` set up.
    pub fn rclone(&self, port: u16) -> String {
        let settings = format!(
            "TYPE=s3 PROVIDER=Minio ACCESS_KEY_ID={USER} SECRET_ACCESS_KEY={SECRET} ENDPOINT=http://127.0.0.1:{port}"
        );
        let variables: Vec<_> = settings.split(' ').map(|setting| format!("RCLONE_CONFIG_S3_{setting}")).collect();
        format!("env {} {} --config /dev/null", variables.join(" "), tool("conda/bin/rclone"))
    }

    fn outside_script(&self, script: &str) -> crate::world::Ran {
        let (rclone, port) = (self.rclone(self.port), self.port);
        let fetch = match self.kind {
            Kind::Folder => "mkdir -p $WORLD/store; cp -a $WORLD/store $WORLD/outside".into(),
            Kind::S3 => format!(
                "mkdir $WORLD/outside; {rclone} copy s3:bucket/top $WORLD/outside --retries 1 --low-level-retries 1"
            ),
            Kind::Git => {
                format!("git clone -q http://{USER}:{SECRET}@127.0.0.1:{port}/app.git $WORLD/outside 2>/dev/null")
            }
        };
        self.world.sh(&format!("rm -rf $WORLD/outside; {fetch}; cd $WORLD/outside; {script}"))
    }

    /// Runs a script on what an independent client fetches.
    #[track_caller]
    pub fn look(&self, script: &str) -> String {
        self.outside_script(script).ok().trim_end().into()
    }

    /// Changes the store as another writer would.
    #[track_caller]
    pub fn edit(&self, script: &str) {
        self.look(&match self.kind {
            Kind::Folder => format!("cd $WORLD/store; {script}"),
            Kind::S3 => format!("{script}\n{} sync --checksum . s3:bucket/top", self.rclone(self.port)),
            Kind::Git => format!("{script}\ngit add -Af; git commit -qm outside; git push -q origin HEAD:main"),
        });
    }

    /// Grants a task these rules on the store.
    #[track_caller]
    pub fn grant(&self, task: &str, top: &str, rules: &str) {
        let store = match self.kind {
            Kind::Folder => "store = '../store'",
            Kind::S3 => "store = 'remote'",
            Kind::Git => "store = 'remote'\nbranch = 'main'",
        };
        let text = format!("version = 1\n{top}\n[[mount]]\n{store}\n{}\n", rules.replace("; ", "\n"));
        std::fs::write(self.world.root().join("m.toml"), text).unwrap();
        self.world.sh(&format!("leasefs grant --name {task} --manifest $WORLD/m.toml >$WORLD/token")).ok();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            signal(
                process,
                if self.kind == Kind::S3 { rustix::process::Signal::KILL } else { rustix::process::Signal::TERM },
            );
            process.wait().unwrap();
        }
    }
}
