//! Describes a task's sandbox, and a command in it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use leasefs_broker::StateFolder;
use leasefs_proto::v1::Task;
use leasefs_sandbox::{Job, Limits, MountPoint, Spec};
use leasefs_schema::manifest::HOME;

use crate::args::RunArgs;
use crate::environment::{self, PLACEHOLDER};
use crate::profiles::Outfit;

pub fn job(task: &Task, args: &RunArgs, outfit: Outfit) -> Job {
    let (directory, user, home) = (working_directory(task), environment::user_name(), home_of(task));
    let mut fixed: Vec<(_, OsString)> = vec![
        ("HOME", home.clone().into()),
        ("USER", user.clone().into()),
        ("LOGNAME", user.into()),
        ("PWD", directory.clone().into()),
        ("LEASEFS_RIGHTS", Path::new(leasefs_sandbox::NOTICE_FOLDER).join(leasefs_proto::RIGHTS_FILE).into()),
        ("LEASEFS_TASK", task.name.clone().into()),
    ];
    fixed.extend(environment::for_proxy());
    let placeholders = task.placeholders.iter().map(|name| (name.as_str(), PLACEHOLDER));
    fixed.extend(placeholders.chain(outfit.variables).map(|(name, value)| (name, value.into())));
    // A manifest must not put the real key in a placeholder's place.
    let listed =
        task.sandbox.iter().flat_map(|limits| &limits.env).filter(|name| fixed.iter().all(|(own, _)| own != name));
    let asked: Vec<_> = listed.map(Into::into).chain(args.env.clone()).collect();
    let has_home = task.mounts.iter().any(|mount| mount.name == HOME);
    Job {
        command: args.command.clone(),
        environment: environment::for_command(&fixed, &asked),
        directory: directory.into(),
        seeds: outfit.seeds.into_iter().filter(|_| has_home).map(|(file, text)| (home.join(file), text)).collect(),
        seccomp: None,
    }
}

fn limits(task: &Task) -> Limits {
    let (limits, path) = (task.sandbox.clone().unwrap_or_default(), std::env::var_os("PATH").unwrap_or_default());
    let workspace = Path::new(task.mounts.first().map_or("/", |mount| &mount.at));
    let places = |name: &String| match name.strip_prefix("~/") {
        Some(rest) => vec![home_of(task).join(rest)],
        None if name.contains('/') || name == "." => vec![workspace.join(name)],
        None => {
            std::env::split_paths(&path).map(|folder| folder.join(name)).filter(|program| program.is_file()).collect()
        }
    };
    Limits {
        programs: limits.limits_programs.then(|| limits.programs.iter().flat_map(places).collect()),
        processes: (limits.processes > 0).then_some(limits.processes.into()),
        memory: (limits.memory > 0).then_some(limits.memory),
    }
}

pub fn spec(state: &StateFolder, task: &Task, token: String) -> Spec {
    let stores = task.mounts.iter().filter(|mount| !mount.implicit).map(|mount| PathBuf::from(&mount.store));
    let real_home = environment::home().and_then(|home| home.canonicalize().ok());
    Spec {
        attach_socket: state.attach_socket(),
        token,
        mounts: task
            .mounts
            .iter()
            .map(|mount| MountPoint { name: mount.name.clone(), at: mount.at.clone().into() })
            .collect(),
        masked: stores.chain(real_home).chain([state.path().into()]).collect(),
        notice: task.notice.clone().into(),
        user_name: environment::user_name(),
        home: home_of(task),
        limits: limits(task),
    }
}

/// A manifest that mounts something at the home folder's path leaves no room for a private one.
fn home_of(task: &Task) -> PathBuf {
    task.mounts
        .iter()
        .find(|mount| mount.name == HOME)
        .map(|mount| mount.at.clone().into())
        .or_else(environment::home)
        .unwrap_or("/".into())
}

/// The current folder if the task has it, else the workspace's root.
fn working_directory(task: &Task) -> PathBuf {
    let here = std::env::current_dir().unwrap_or_default();
    let mounts = || task.mounts.iter().filter(|mount| !mount.implicit);
    let inside = mounts().find_map(|mount| Some(Path::new(&mount.at).join(here.strip_prefix(&mount.store).ok()?)));
    inside.or_else(|| mounts().next().map(|mount| mount.at.clone().into())).unwrap_or("/".into()).components().collect()
}
