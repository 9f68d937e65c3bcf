//! Finds out what stops a process in a container from mounting. The kernel says only that it is not permitted.

use std::fs;

use crate::process;

const CAP_SYS_ADMIN: u64 = 1 << 21;

#[derive(Clone, Default)]
pub(super) struct Confinement {
    has_capability: bool,
    /// Whether the process could gain the capability by running a setuid program, such as fusermount3.
    can_gain_capability: bool,
    /// The profile that is being enforced.
    apparmor: Option<String>,
    has_seccomp_filter: bool,
}

impl Confinement {
    pub fn of_this_process() -> Self {
        let security_label = fs::read_to_string("/proc/self/attr/current").unwrap_or_default();
        Self::parse(&process::status_of(std::process::id()), &security_label)
    }

    fn parse(status: &str, security_label: &str) -> Self {
        let field = |name: &str| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        let has = |set| {
            field(set).and_then(|bits| u64::from_str_radix(bits, 16).ok()).is_some_and(|bits| bits & CAP_SYS_ADMIN != 0)
        };
        Self {
            has_capability: has("CapEff:"),
            can_gain_capability: has("CapBnd:") && field("NoNewPrivs:") != Some("1"),
            apparmor: security_label.trim_end().strip_suffix(" (enforce)").map(str::to_owned),
            has_seccomp_filter: field("Seccomp:") == Some("2"),
        }
    }

    /// Names every setting that may have blocked the mount, so that the user can fix them all at once.
    pub fn advice(&self) -> Option<String> {
        let mut causes = Vec::new();
        if !self.has_capability && !self.can_gain_capability {
            causes.push(
                "mounting needs the capability SYS_ADMIN, so run the container as root with `--cap-add SYS_ADMIN`"
                    .to_owned(),
            );
        }
        if let Some(profile) = &self.apparmor {
            causes.push(format!(
                "the AppArmor profile {profile} must allow mounts, or add `--security-opt apparmor=unconfined`"
            ));
        }
        if causes.is_empty() && self.has_capability && self.has_seccomp_filter {
            causes.push("the seccomp profile must allow mount, or add `--security-opt seccomp=unconfined`".to_owned());
        }
        (!causes.is_empty()).then(|| causes.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_setting_is_named() {
        // Docker's default set, and the same with SYS_ADMIN.
        let (default, raised) = ("00000000a80425fb", "00000000a82425fb");
        let named = |effective: &str, bounding: &str, no_new_privileges: u8, label: &str| {
            let status =
                format!("CapEff:\t{effective}\nCapBnd:\t{bounding}\nNoNewPrivs:\t{no_new_privileges}\nSeccomp:\t2\n");
            let advice = Confinement::parse(&status, label).advice().unwrap_or_default();
            ["--cap-add SYS_ADMIN", "apparmor=unconfined", "seccomp=unconfined"].map(|remedy| advice.contains(remedy))
        };
        assert_eq!(named(default, default, 0, "docker-default (enforce)\n"), [true, true, false]);
        assert_eq!(named(raised, raised, 0, "docker-default (enforce)\n"), [false, true, false]);
        assert_eq!(named(raised, raised, 0, "unconfined\n"), [false, false, true]);
        assert_eq!(named("0", raised, 1, ""), [true, false, false]);
        assert_eq!(named("0", raised, 0, ""), [false; 3]);
    }
}
