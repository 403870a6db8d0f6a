//! Finds the Windows drive that holds the virtual disk of a WSL2 distribution.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use super::Volume;
use crate::base::machine::mounts::Mount;

/// Names a folder on that drive, for when it cannot be found.
pub(crate) const DRIVE_VARIABLE: &str = "OFFRAMP_WSL_DRIVE";
/// Windows has a key for each distribution below this one.
const REGISTRY_KEY: &str = r"HKCU\Software\Microsoft\Windows\CurrentVersion\Lxss";
const REGISTRY_TIMEOUT: Duration = Duration::from_secs(10);

/// What a file system's bytes are stored in.
pub(crate) enum Backing {
    Itself,
    /// A virtual disk on this Windows drive.
    Known(Box<Volume>),
    /// The same, but Windows could not be asked, and this is where it installs distributions.
    Assumed(Box<Volume>),
    /// A virtual disk on a drive that is not mounted, as in a container.
    Unseen,
    /// The variable has this value, which is no folder.
    Misnamed(PathBuf),
}

impl Backing {
    pub fn drive(&self) -> Option<&Volume> {
        match self {
            Self::Known(drive) | Self::Assumed(drive) => Some(drive),
            _ => None,
        }
    }

    /// What the drive is, for a message.
    pub fn role(&self) -> String {
        match self {
            Self::Assumed(_) => {
                format!("taken to hold WSL2's virtual disk unless {DRIVE_VARIABLE} names another")
            }
            _ => "the Windows drive that holds WSL2's virtual disk".to_owned(),
        }
    }

    pub fn check(&self) -> io::Result<()> {
        match self {
            Self::Misnamed(path) => Err(io::Error::other(format!(
                "{DRIVE_VARIABLE} is {}, which is not a folder",
                path.display()
            ))),
            _ => Ok(()),
        }
    }
}

/// What the process can find out beside its mounts.
pub(super) struct Machine {
    is_wsl: bool,
    distribution: Option<String>,
    named_drive: Option<PathBuf>,
    /// What `reg.exe` prints of [`REGISTRY_KEY`].
    registry: fn(&[Mount]) -> Option<&'static str>,
}

impl Machine {
    pub fn this() -> Self {
        let distribution = std::env::var("WSL_DISTRO_NAME").ok();
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy().to_lowercase();
        let named_drive = std::env::var_os(DRIVE_VARIABLE).filter(|value| !value.is_empty());
        Self {
            // A kernel of the user's own need not have the first, and a service lacks the second.
            is_wsl: release.contains("microsoft") || distribution.is_some(),
            distribution,
            named_drive: named_drive.map(PathBuf::from),
            registry,
        }
    }
}

pub(super) fn backing_of(volume: &Volume, mounts: &[Mount], machine: &Machine) -> Backing {
    let drive_at = |folder: &Path| Box::new(Volume::among(mounts, folder));
    if let Some(folder) = &machine.named_drive {
        let drive = drive_at(folder);
        return match folder.is_dir() {
            false => Backing::Misnamed(folder.clone()),
            true if volume.is_in_ram() || volume.pool == drive.pool => Backing::Itself,
            true => Backing::Known(drive),
        };
    }
    if !machine.is_wsl || !is_virtual_disk(volume, mounts) {
        return Backing::Itself;
    }
    let distribution = machine.distribution.as_deref();
    let known = (machine.registry)(mounts).and_then(|keys| letter_in(keys, distribution));
    let wanted = known.unwrap_or('c');
    match windows_drives(mounts).find(|&(letter, _)| letter == wanted) {
        Some((_, folder)) if known.is_some() => Backing::Known(drive_at(folder)),
        Some((_, folder)) => Backing::Assumed(drive_at(folder)),
        None => Backing::Unseen,
    }
}

/// A distribution has its root on one, and a container its volumes too. Any other ext4 was attached
/// with `wsl --mount`, and is most likely a real drive. WSL1 has no ext4.
fn is_virtual_disk(volume: &Volume, mounts: &[Mount]) -> bool {
    let root = Volume::among(mounts, Path::new("/"));
    matches!(&*volume.kind, "ext4" | "overlay")
        && (volume.pool == root.pool || root.kind == "overlay")
}

/// The letter of each, and where it is mounted.
fn windows_drives(mounts: &[Mount]) -> impl Iterator<Item = (char, &Path)> {
    mounts.iter().filter_map(|mount| {
        // Not every release shows the drive as the source, but all name the mount point for it.
        let by_name = || {
            let letter: char = mount.point.file_name()?.to_str()?.parse().ok()?;
            matches!(&*mount.kind, "9p" | "virtiofs").then_some(letter)
        };
        Some((letter_of(&mount.source).or_else(by_name)?, &*mount.point))
    })
}

/// Of a path such as `D:\wsl` or `\\?\D:\wsl`.
fn letter_of(windows_path: &str) -> Option<char> {
    let (drive, _) = windows_path.trim_start_matches(r"\\?\").split_once(':')?;
    Some(drive.parse::<char>().ok()?.to_ascii_lowercase())
}

/// The drive of `distribution`, or without a name the one that all of them are on.
fn letter_in(keys: &str, distribution: Option<&str>) -> Option<char> {
    fn value<'a>(key: &'a str, name: &str) -> Option<&'a str> {
        let pairs = key.lines().filter_map(|line| line.split_once("REG_SZ"));
        let mut named = pairs.filter(|(left, _)| left.trim() == name);
        Some(named.next()?.1.trim())
    }
    let mut letters = (keys.split("\nHKEY_"))
        .filter(|key| distribution.is_none() || value(key, "DistributionName") == distribution)
        .filter_map(|key| letter_of(value(key, "BasePath")?));
    let first = letters.next()?;
    letters.all(|other| other == first).then_some(first)
}

fn registry(mounts: &[Mount]) -> Option<&'static str> {
    static KEYS: OnceLock<Option<String>> = OnceLock::new();
    let query = || {
        let mut programs =
            windows_drives(mounts).map(|(_, folder)| folder.join("Windows/System32/reg.exe"));
        let mut child = Command::new(programs.find(|program| program.is_file())?)
            .args(["query", REGISTRY_KEY, "/s"])
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .ok()?;
        // A link to Windows that has gone stale must not hold the job up for ever.
        let (mut pipe, (sender, receiver)) = (child.stdout.take()?, mpsc::channel());
        let _ = std::thread::Builder::new().spawn(move || {
            let mut bytes = Vec::new();
            let _ = sender.send(pipe.read_to_end(&mut bytes).map(|_| bytes));
        });
        let printed = receiver.recv_timeout(REGISTRY_TIMEOUT);
        let _ = child.kill().and_then(|()| child.wait());
        Some(String::from_utf8_lossy(&printed.ok()?.ok()?).into_owned())
    };
    KEYS.get_or_init(query).as_deref()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::machine::mounts;

    const KEYS: &str = "\r\nHKEY_CURRENT_USER\\Lxss\r\n    DefaultVersion    REG_DWORD    0x2\r\n\
        \r\nHKEY_CURRENT_USER\\Lxss\\{1}\r\n    DistributionName    REG_SZ    Ubuntu\r\n    \
        BasePath    REG_SZ    C:\\Users\\ada\\wsl\r\n\
        \r\nHKEY_CURRENT_USER\\Lxss\\{2}\r\n    BasePath    REG_SZ    \\\\?\\D:\\my disks\r\n    \
        DistributionName    REG_SZ    Ubuntu-24.04\r\n\
        \r\nHKEY_CURRENT_USER\\Lxss\\{3}\r\n    BasePath    REG_SZ    E:\\wsl\r\n    \
        DistributionName    REG_SZ    Arch\r\n";
    const DISTRIBUTION: &str = r"1 0 8:32 / / rw - ext4 /dev/sdc rw,discard
2 1 0:60 / /mnt/c rw - 9p C:\134 rw,aname=drvfs;path=C:\;uid=1000
3 1 0:61 / /mnt/d rw - 9p drvfs rw,aname=drvfs;path=D:\;uid=1000
4 1 8:48 / /usr rw - ext4 /dev/sdd rw";
    const CONTAINER: &str = "1 0 0:70 / / rw - overlay overlay rw
2 1 8:64 /volumes /usr rw - ext4 /dev/sde rw";

    fn wsl(distribution: Option<&str>) -> Machine {
        Machine {
            is_wsl: true,
            distribution: distribution.map(str::to_owned),
            named_drive: None,
            registry: |_| Some(KEYS),
        }
    }

    fn found(mounts: &str, folder: &str, machine: &Machine) -> String {
        let mounts = mounts::parse(mounts);
        match backing_of(&Volume::among(&mounts, Path::new(folder)), &mounts, machine) {
            Backing::Itself => "itself".to_owned(),
            Backing::Known(drive) => drive.folder.display().to_string(),
            Backing::Assumed(drive) => format!("perhaps {}", drive.folder.display()),
            Backing::Unseen => "unseen".to_owned(),
            misnamed => misnamed.check().unwrap_err().to_string(),
        }
    }

    #[test]
    fn the_registry_says_which_drive_holds_the_distribution() {
        let of = |distribution| found(DISTRIBUTION, "/etc", &wsl(distribution));
        assert_eq!(of(Some("Ubuntu")), "/mnt/c");
        assert_eq!(of(Some("Ubuntu-24.04")), "/mnt/d");
        assert_eq!(of(Some("Arch")), "unseen");
        assert_eq!(of(None), "perhaps /mnt/c");
        let all_on_d = KEYS.replace("C:", "D:").replace("E:", "d:");
        assert_eq!(letter_in(&all_on_d, None), Some('d'));
    }

    #[test]
    fn only_a_virtual_disk_has_a_drive_behind_it() {
        let mut machine = wsl(Some("Ubuntu"));
        assert_eq!(found(DISTRIBUTION, "/usr", &machine), "itself");
        assert_eq!(found(CONTAINER, "/usr", &machine), "unseen");
        machine.is_wsl = false;
        assert_eq!(found(DISTRIBUTION, "/etc", &machine), "itself");
    }

    #[test]
    fn the_variable_overrules_the_registry() {
        let with = |folder: &str| {
            let named_drive = Some(folder.into());
            let machine = Machine {
                named_drive,
                ..wsl(Some("Ubuntu"))
            };
            found(DISTRIBUTION, "/etc", &machine)
        };
        assert_eq!(with("/usr"), "/usr");
        assert_eq!(with("/"), "itself");
        assert_eq!(with("D:"), "OFFRAMP_WSL_DRIVE is D:, which is not a folder");
    }
}
