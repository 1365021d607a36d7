//! The memory that this process may use.

use std::path::Path;

/// For a system that reports no size.
const FALLBACK_BYTES: u64 = 4 << 30;

/// The lowest of the machine's memory, the limits of the process's cgroups, and its resource limits.
pub(crate) fn read_available_memory() -> u64 {
    let read_file = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let cgroup_limit = find_cgroup_limit(&read_file("/proc/self/cgroup"), Path::new("/sys/fs/cgroup"));
    let limits = [read_physical_memory(), cgroup_limit, parse_resource_limit(&read_file("/proc/self/limits"))];
    limits.into_iter().flatten().min().unwrap_or(FALLBACK_BYTES)
}

/// `membership` is the text of `/proc/self/cgroup`. A parent's limit applies too, and a container may have only the
/// root mounted, so every ancestor is read.
fn find_cgroup_limit(membership: &str, mount_point: &Path) -> Option<u64> {
    let find_limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (hierarchy, file_name) = match controllers {
            "" => (mount_point.to_path_buf(), "memory.max"),
            "memory" => (mount_point.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read_limit = |group: &Path| -> Option<u64> {
            std::fs::read_to_string(hierarchy.join(group).join(file_name)).ok()?.trim().parse().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read_limit).min()
    };
    membership.lines().filter_map(find_limit).min()
}

/// `limits` is the text of `/proc/self/limits`.
fn parse_resource_limit(limits: &str) -> Option<u64> {
    let parse_soft_limit = |line: &str| -> Option<u64> {
        let values = line.strip_prefix("Max data size").or(line.strip_prefix("Max address space"))?;
        values.split_whitespace().next()?.parse().ok()
    };
    limits.lines().filter_map(parse_soft_limit).min()
}

#[allow(unsafe_code, reason = "the standard library has no equivalent of sysconf")]
fn read_physical_memory() -> Option<u64> {
    // SAFETY: it takes no pointer, and returns -1 for a value that the system does not have.
    #[cfg(unix)]
    let [page_count, page_size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    #[cfg(not(unix))]
    let [page_count, page_size] = [-1_i64; 2];
    u64::try_from(page_count).ok()?.checked_mul(u64::try_from(page_size).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_among_a_cgroup_and_its_ancestors_applies() {
        let root = tempfile::tempdir().unwrap();
        let files = [("a/b/memory.max", "max\n"), ("a/memory.max", "1024\n"), ("memory/memory.limit_in_bytes", "512")];
        for (path, limit) in files {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), limit).unwrap();
        }
        assert_eq!(find_cgroup_limit("0::/a/b\n", root.path()), Some(1024));
        assert_eq!(find_cgroup_limit("5:cpu:/a\n4:memory:/docker/id\n", root.path()), Some(512));
        assert_eq!(find_cgroup_limit("0::/other\n", root.path()), None);
    }

    #[test]
    fn only_finite_memory_resource_limits_apply() {
        let limits = "Max data size  4096  8192  bytes\nMax stack size  1  1  bytes\nMax address space  unlimited";
        assert_eq!(parse_resource_limit(limits), Some(4096));
    }
}
