"""A real SLURM of two hosts on this computer. It needs root.

Each host has namespaces of its own for its network, name, mounts and processes. One virtual cable
joins the two, so nothing listens outside them. They share this computer's files, as nodes share a
file system. When a host's first process ends, all its others end too, and nothing is left behind.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from leaks import wait_until

PACKAGES = "slurmctld slurmd slurm-client munge iproute2 openmpi-bin libpmix-dev"
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "ompi_info"]
ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
CPUS = 2
MEMORY_MIB = 4000

# PMIx fails on the second host unless each has its own TmpFS.
CONFIGURATION = """
ClusterName=trainmap
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/%n/spool
SlurmdPidFile={folder}/%n/slurmd.pid
TmpFS={folder}/%n/tmp
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=node[1-2] CPUs={cpus} RealMemory={memory}
PartitionName=all Nodes=ALL Default=YES State=UP
"""

# A new /sys shows the host's own network, and hides this computer's cgroups from SLURM.
BOOT = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
echo up
read -r until_the_input_closes
"""

# Debian's SLURM launches Debian's Open MPI, so mpi4py must load that and not the mpich wheel.
OPEN_MPI = {
    "MPI4PY_LIBMPI": "libmpi.so.40",
    "MPI4PY_MPIABI": "openmpi",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_pml": "ob1",
}


class Host:
    """A context in which one host runs."""

    def __init__(self, name, folder):
        self.name, self._folder, self._daemons = name, folder, []
        namespaces = ["--net", "--uts", "--mount", "--pid"]
        command = ["unshare", *namespaces, "--kill-child", "--mount-proc"]
        command += ["sh", "-c", BOOT, "boot", name, folder / "hosts"]
        self._boot = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._boot.stdout.readline() == b"up\n", "The namespaces could not be made."
        [self.pid] = [child.pid for child in psutil.Process(self._boot.pid).children()]
        self._enter = ["nsenter", f"--target={self.pid}", *namespaces]
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith("SLURM_")
        }
        self._environment |= OPEN_MPI | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        }

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._boot.communicate()  # It closes the input, which ends the host.
        for daemon in self._daemons:
            daemon.wait()

    def run(self, *command, check=True):
        """Run a command on this host, and give its output."""
        command = [*self._enter, *map(str, command)]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *command):
        """Start a daemon, which ends with the host."""
        with open(self._folder / f"{command[0]}-{self.name}.log", "w") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            daemon = subprocess.Popen([*self._enter, *command], env=self._environment, **options)
        self._daemons.append(daemon)

    def bytes_sent(self):
        """What this host has sent to the other so far."""
        return int(self.run("cat", "/sys/class/net/cable/statistics/tx_bytes"))

    def sbatch(self, folder, *arguments):
        """Run a job in a folder to its end, and give its output."""
        log = folder / "job.log"
        command = ["sbatch", "--parsable", f"--chdir={folder}", f"--output={log}", *arguments]
        job = self.run(*command).strip()
        while self.run("squeue", "--noheader", f"--jobs={job}"):
            time.sleep(0.5)
        assert "JobState=COMPLETED" in self.run("scontrol", "show", "job", job), log.read_text()
        return log.read_text()


@contextlib.contextmanager
def slurm(folder: Path):
    """The two hosts, with SLURM ready for jobs. The daemons' logs are in the folder."""
    assert os.geteuid() == 0, "Making the hosts' namespaces needs root."
    missing = [program for program in PROGRAMS if shutil.which(program) is None]
    assert not missing, f"{', '.join(missing)} not found. On Debian: apt-get install {PACKAGES}"
    _write_configuration(folder)

    with Host("node1", folder) as first, Host("node2", folder) as second:
        hosts = first, second
        ends = [["name", "cable", "netns", str(host.pid)] for host in hosts]
        subprocess.run(
            ["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True
        )
        for host in hosts:
            host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "cable")
            host.run("ip", "link", "set", "cable", "up")

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        # --force, since it objects to a folder that other users cannot enter.
        first.start("munged", "--foreground", "--force", f"--socket={socket}", *files)
        wait_until(socket.exists)
        first.start("slurmctld", "-D")
        for host in hosts:
            host.start("slurmd", "-D")
        states = ["sinfo", "--noheader", "--Node", "--format=%T"]
        wait_until(lambda: first.run(*states, check=False).split() == ["idle", "idle"], 90)
        yield first, second


def _write_configuration(folder):
    names = [f"{address} {name}" for name, address in ADDRESSES.items()]
    (folder / "hosts").write_text("\n".join(["127.0.0.1 localhost", *names, ""]))
    configuration = CONFIGURATION.format(folder=folder, cpus=CPUS, memory=MEMORY_MIB)
    (folder / "slurm.conf").write_text(configuration)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    for name in ADDRESSES:
        (folder / name / "spool").mkdir(parents=True)
        (folder / name / "tmp").mkdir()
