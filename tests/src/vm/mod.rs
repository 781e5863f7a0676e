//! Runs programs on other kernels, in qemu.
//!
//! The guest has no network device but a [`Tap`]. It sees the host's files at their usual paths, and what it
//! writes stays in its memory, so any program that runs on the host runs in it unchanged.

mod file_server;
mod initramfs;
mod kernel;

use std::env;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use file_server::FileServer;
pub use kernel::Kernel;

use crate::lab::Host;

const IN_GUEST: &str = "BYWAY_IN_GUEST";
const EXIT_MARK: &str = "guest program exited with ";
/// Among a guest's variables, it sets how many processors the guest has.
pub const CPUS: &str = "BYWAY_GUEST_CPUS";
/// Among a guest's variables, it names the file that is the guest's `/dev/vda`.
pub const DISK: &str = "BYWAY_GUEST_DISK";
const MEMORY: &str = "2G";
// These end a guest that hangs.
pub(crate) const TEST_LIMIT: &str = "15m";
const SUITE_LIMIT: &str = "120m";

pub struct Outcome {
    pub exit_code: u8,
    /// The program's output, mixed with the kernel's warnings.
    pub console: String,
}

/// A wire from a host of a lab to the guest's `eth0`, which appears once `virtio_net` is loaded.
pub struct Tap(Host);

impl Tap {
    pub fn new(host: &Host, address: &str) -> Self {
        host.ip(&format!(
            "tuntap add dev guest mode tap\naddress add {address} dev guest\nlink set guest up"
        ));
        Self(host.clone())
    }
}

/// The next guest on this host takes the same name.
impl Drop for Tap {
    fn drop(&mut self) {
        let mut delete = self.0.command("ip");
        let _ = delete.args(["link", "delete", "guest"]).output();
    }
}

pub fn is_guest() -> bool {
    env::var_os(IN_GUEST).is_some()
}

/// Runs `body` on `kernel`, by running the calling test again in a guest.
pub fn test_on(kernel: Kernel, body: impl FnOnce()) {
    if is_guest() {
        return body();
    }
    rerun_test(kernel, None, &[]);
}

/// Runs the calling test again in a guest, with `variables` set.
pub fn rerun_test(kernel: Kernel, tap: Option<&Tap>, variables: &[(&str, &str)]) {
    let thread = std::thread::current();
    let test = thread.name().expect("a test's thread has the test's name");
    let mut again = Command::new(env::current_exe().expect("the test program's path"));
    again.args([test, "--exact", "--nocapture", "--include-ignored"]);
    again.envs(variables.iter().copied());
    let Outcome { exit_code, console } =
        boot(kernel, &again, tap, TEST_LIMIT, |_| {}).expect("cannot run the guest");
    println!("{}", console.replace("test result:", "in the guest:"));
    assert_eq!(exit_code, 0, "{test} failed on {kernel:?}");
    assert!(
        console.contains(" 1 passed;"),
        "the guest did not run {test}"
    );
}

/// Boots `kernel` and runs `command` in it as root, with this process's `PATH` and `BYWAY_*`.
/// `show` is given each line of the console as it comes.
pub fn run(kernel: Kernel, command: &Command, show: impl Fn(&str)) -> Result<Outcome> {
    boot(kernel, command, None, SUITE_LIMIT, show)
}

pub(crate) fn boot(
    kernel: Kernel,
    command: &Command,
    tap: Option<&Tap>,
    time_limit: &str,
    show: impl Fn(&str),
) -> Result<Outcome> {
    crate::needs::require("qemu-system-x86_64");
    let tools = tools_folder()?;
    let image = kernel.find(&tools)?;
    let scratch = tempfile::tempdir()?;
    let initramfs = initramfs::build(scratch.path(), &image, &job(&image, command)?)?;
    let socket = scratch.path().join("files.sock");
    let host_log = scratch.path().join("host.log");
    let log = File::create(&host_log)?;
    let _files = FileServer::start(&tools, &socket, log.try_clone()?)?;

    let setting = |wanted| {
        command
            .get_envs()
            .find_map(|(name, value)| value.filter(|_| name == wanted))
    };
    let disk = setting(DISK).map(|file| {
        [
            "-drive".to_owned(),
            format!("if=virtio,format=raw,file={}", file.display()),
        ]
    });
    let card = [
        "-netdev",
        "tap,id=wire,ifname=guest,script=no,downscript=no",
        "-device",
        "virtio-net-pci,netdev=wire,romfile=",
    ];
    let (program, machine, processor, console) = match kernel {
        Kernel::Arm64 => ("qemu-system-aarch64", "virt", "neoverse-n1", "ttyAMA0"),
        // qemu 7.2 has left garbage in the flags after a `cmpxchg16b`, which crashed the guest's kernel.
        _ => ("qemu-system-x86_64", "q35", "qemu64,+rdrand,-cx16", "ttyS0"),
    };
    let mut qemu = tap
        .map_or_else(|| Command::new("timeout"), |tap| tap.0.command("timeout"))
        .args(["--foreground", time_limit, program])
        .args([
            "-nodefaults",
            "-no-reboot",
            "-display",
            "none",
            "-nic",
            "none",
            "-serial",
            "stdio",
        ])
        // Emulated everywhere, so that a run does not depend on the host's virtualisation.
        .args(["-accel", "tcg", "-cpu", processor, "-m", MEMORY, "-smp"])
        .arg(setting(CPUS).unwrap_or("2".as_ref()))
        .args(disk.into_iter().flatten())
        .args([
            "-machine",
            &format!("{machine},memory-backend=ram"),
            "-object",
        ])
        .arg(format!(
            "memory-backend-memfd,id=ram,share=on,size={MEMORY}"
        ))
        .args(tap.iter().flat_map(|_| card))
        .arg("-chardev")
        .arg(format!("socket,id=files,path={}", socket.display()))
        .args(["-device", "vhost-user-fs-pci,chardev=files,tag=host"])
        .arg("-L")
        .arg(tools.join("root/usr/share/seabios"))
        .arg("-L")
        .arg(tools.join("root/usr/share/qemu"))
        .arg("-kernel")
        .arg(image.vmlinuz())
        .arg("-initrd")
        .arg(initramfs)
        .args([
            "-append",
            &format!(
                "console={console} quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests"
            ),
        ])
        .env(
            "QEMU_MODULE_DIR",
            tools.join("root/usr/lib/x86_64-linux-gnu/qemu"),
        )
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn()?;

    let mut console = String::new();
    let output = BufReader::new(qemu.stdout.take().context("qemu's output")?);
    for line in output.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).replace('\r', "");
        show(&line);
        console += &(line + "\n");
    }
    let status = qemu.wait()?;
    let exit_code = console
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(EXIT_MARK)?.parse().ok());
    match exit_code {
        Some(exit_code) => Ok(Outcome { exit_code, console }),
        None => bail!(
            "the guest ended before its program did (qemu: {status})\n{console}\n{}",
            fs::read_to_string(host_log)?
        ),
    }
}

/// The script that the guest runs once the host's files are its root.
fn job(image: &kernel::Image, command: &Command) -> Result<String> {
    let inherited = env::vars_os().filter(|(name, _)| {
        name == "PATH" || name == "HOME" || name.to_string_lossy().starts_with("BYWAY_")
    });
    let own = command
        .get_envs()
        .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    let mut words: Vec<String> = inherited
        .chain(own)
        .map(|(name, value)| format!("{}={}", name.display(), value.display()))
        .collect();
    words.push(format!("{IN_GUEST}=1"));
    words.push(command.get_program().display().to_string());
    words.extend(command.get_args().map(|word| word.display().to_string()));

    let line = shlex::try_join(words.iter().map(String::as_str))?;
    let quote = |path: &Path| shlex::try_quote(&path.to_string_lossy()).map(String::from);
    let folder = quote(command.get_current_dir().unwrap_or(&env::current_dir()?))?;
    let modules = quote(&image.modules())?;
    Ok(format!(
        "mkdir -p /lib/modules && mount --bind {modules} /lib/modules && cd {folder} &&\n\
         /usr/bin/env {line} </dev/null\n\
         printf '\\n{EXIT_MARK}%s\\n' $?\n\
         stty sane # returns once the console has sent everything\n\
         /run/busybox reboot -nf # like a power cut, it writes nothing back\n"
    ))
}

fn tools_folder() -> Result<PathBuf> {
    let folder =
        env::var_os("BYWAY_TOOLS").context("BYWAY_TOOLS is not set: use `cargo xtask test`")?;
    Ok(folder.into())
}
