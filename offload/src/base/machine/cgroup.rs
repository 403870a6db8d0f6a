//! The limits that control groups put on this process's RAM.

use std::path::{Component, Path, PathBuf};

use procfs_core::{FromRead, ProcessCGroup, ProcessCGroups};

use super::mounts::{self, Mount};

/// The tightest limit on the process's groups and their ancestors. `root` stands for `/`.
pub(super) fn memory_limit_bytes(root: &Path) -> Option<u64> {
    let groups = ProcessCGroups::from_file(root.join("proc/self/cgroup")).ok()?;
    let limits = mounts::all(root).into_iter().filter_map(|mount| {
        let group = groups.0.iter().find(|group| shows_memory(&mount, group))?;
        let top = root.join(mount.point.strip_prefix("/").ok()?);
        let own = place_in(&mount.root, Path::new(&group.pathname))?;
        let limit_of = |folder: &Path| match group.hierarchy {
            0 => version_2_limit(&top.join(folder)),
            _ => version_1_limit(&top.join(folder), folder == own),
        };
        own.ancestors().filter_map(limit_of).min()
    });
    limits.min()
}

fn shows_memory(mount: &Mount, group: &ProcessCGroup) -> bool {
    match mount.kind.as_str() {
        "cgroup2" => group.hierarchy == 0,
        "cgroup" => {
            mount.options.iter().any(|name| name == "memory")
                && group.controllers.iter().any(|name| name == "memory")
        }
        _ => false,
    }
}

/// Where `group`, or else an ancestor of it, lies in a mount of the group `mounted`.
fn place_in(mounted: &Path, group: &Path) -> Option<PathBuf> {
    let goes_up = |part: Component<'_>| part == Component::ParentDir;
    match group.strip_prefix(mounted) {
        Ok(below) => (!below.components().any(goes_up)).then(|| below.to_owned()),
        // A mount from outside the namespace, which hides the names on the way down.
        Err(_) => mounted.components().skip(1).all(goes_up).then(PathBuf::new),
    }
}

/// Past `memory.high` the process is throttled, which is no better for training than being killed.
fn version_2_limit(folder: &Path) -> Option<u64> {
    let limits = ["memory.max", "memory.high"].map(|name| number_in(&folder.join(name)));
    limits.into_iter().flatten().min()
}

fn version_1_limit(folder: &Path, is_own: bool) -> Option<u64> {
    if !is_own && number_in(&folder.join("memory.use_hierarchy")) == Some(0) {
        return None;
    }
    // This one also tells of ancestors that a container cannot see.
    let statistics = std::fs::read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let inherited = statistics.lines().find_map(|line| {
        line.strip_prefix("hierarchical_memory_limit ")?
            .parse()
            .ok()
    });
    let limit = number_in(&folder.join("memory.limit_in_bytes"));
    limit.into_iter().chain(inherited).min()
}

/// None for a missing file, and for `max`.
fn number_in(file: &Path) -> Option<u64> {
    std::fs::read_to_string(file).ok()?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    const V1: &str = "cgroup cgroup rw,cpu,memory";
    const V2: &str = "cgroup2 cgroup2 rw";

    /// Each of `mounts` is the mounted group, the mount point and the kind.
    fn limit(groups: &str, mounts: &[[&str; 3]], files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let mut table = b"1 0 8:1 / /caf\xe9 rw - ext4 /dev/sda1 rw\nnonsense\n".to_vec();
        for [group, point, kind] in mounts {
            table.extend(format!("2 1 0:9 {group} {point} rw shared:4 - {kind}\n").bytes());
        }
        let write = |path: &str, bytes: &[u8]| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bytes).unwrap();
        };
        write("proc/self/cgroup", groups.as_bytes());
        write("proc/self/mountinfo", &table);
        for (path, text) in files {
            write(path, format!("{text}\n").as_bytes());
        }
        super::memory_limit_bytes(root.path())
    }

    #[test]
    fn version_2_takes_the_tightest_of_a_group_and_its_ancestors() {
        let files = [
            "cg/memory.max",
            "cg/a/memory.max",
            "cg/a/memory.high",
            "cg/a/b/memory.max",
            "cg/a/b/memory.high",
        ];
        let with = |files: &[_]| limit("0::/a/b\n", &[["/", "/cg", V2]], files);
        for tightest in files {
            let files = files.map(|file| (file, if file == tightest { "5" } else { "9" }));
            assert_eq!(with(&files), Some(5), "{tightest}");
        }
        assert_eq!(with(&files.map(|file| (file, "max"))), None);
        let strangers = ["memory.max", "cg/a/c/memory.max", "cg/a/b/c/memory.max"];
        assert_eq!(with(&strangers.map(|file| (file, "1"))), None);
    }

    #[test]
    fn version_1_follows_the_memory_controller_and_its_hierarchy() {
        let groups = "5:pids:/other\n4:cpu,memory:/a/b\n0::/other\n";
        let mounts = [
            ["/", "/pids", "cgroup cgroup rw,pids"],
            ["/", "/mem", V1],
            ["/", "/unified", V2],
        ];
        let mut files = vec![
            ("pids/a/b/memory.limit_in_bytes", "1"),
            ("mem/other/memory.limit_in_bytes", "1"),
            ("mem/memory.limit_in_bytes", "9223372036854771712"),
            ("mem/a/memory.limit_in_bytes", "5"),
            ("mem/a/b/memory.limit_in_bytes", "9"),
        ];
        assert_eq!(limit(groups, &mounts, &files), Some(5));
        files.push(("mem/a/memory.use_hierarchy", "0"));
        files.push(("mem/a/b/memory.use_hierarchy", "0"));
        assert_eq!(limit(groups, &mounts, &files), Some(9));
    }

    #[test]
    fn a_container_finds_its_limit_with_or_without_a_namespace() {
        let statistics = "cache 1\nhierarchical_memory_limit 5\nhierarchical_memsw_limit 2";
        let files = [
            ("my cg/memory.limit_in_bytes", "9"),
            ("my cg/memory.stat", statistics),
            ("my cg/memory.max", "7"),
        ];
        for (group, mounted) in [("/", "/"), (r"/pod\x2d1", r"/pod\134x2d1"), ("/", "/../..")] {
            let with = |line: &str, kind| {
                let mounts = [[mounted, r"/my\040cg", kind]];
                limit(&format!("{line}:{group}\n"), &mounts, &files)
            };
            assert_eq!(with("4:memory", V1), Some(5), "{mounted}");
            assert_eq!(with("0:", V2), Some(7), "{mounted}");
        }
    }

    #[test]
    fn a_mount_of_another_group_sets_no_limit() {
        let files = [("cg/memory.max", "1")];
        assert_eq!(limit("0::/a\n", &[["/b", "/cg", V2]], &files), None);
        assert_eq!(limit("0::/../a\n", &[["/", "/cg", V2]], &files), None);
        assert_eq!(limit("0::/\n", &[], &files), None);
    }
}
