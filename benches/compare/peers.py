"""The servers under test. Each is fetched into its own directory if it is missing; nothing is installed."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from harness import Command, read_output, run_command

HERE = Path(__file__).resolve().parent


@dataclass
class RunContext:
    """The paths, port and workload of one run."""

    downloads: Path
    directory: Path
    port: int
    workload: str
    gateway: Path


@dataclass
class Launch:
    """How to start a server, and the protocol that the generator uses."""

    protocol: str
    version: str
    command: Command
    env: dict[str, str] = field(default_factory=dict)


def unpack_debian_packages(root: Path, packages: list[str], suite: str | None = None) -> Path:
    """Unpacks packages from the system's own Debian mirror, out of another suite if one is named."""
    if root.exists():
        return root
    with tempfile.TemporaryDirectory(dir=root.parent) as apt:
        Path(apt, "lists/partial").mkdir(parents=True)
        options = [f"-oDir::State::Lists={apt}/lists", f"-oDir::Cache={apt}", "-qq"]
        if suite:
            targets = read_output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
            mirror = next((uri for uri in targets if uri.endswith("/debian/")), None)
            if not mirror:
                raise RuntimeError("apt knows no Debian mirror")
            Path(apt, "sources.list").write_text(f"deb {mirror} {suite} main\n")
            options += [f"-oDir::Etc::SourceList={apt}/sources.list", "-oDir::Etc::SourceParts=-"]
        run_command("apt-get", *options, "update")
        run_command("apt-get", *options, "download", *packages, cwd=apt)
        for package in Path(apt).glob("*.deb"):
            run_command("dpkg", "-x", package, f"{apt}/root")
        Path(apt, "root").rename(root)
    return root


def prepare_haip(context: RunContext) -> Launch:
    command = [
        context.gateway,
        "serve",
        "--listen",
        f"127.0.0.1:{context.port}",
        "--data-dir",
        context.directory / "data",
    ]
    # One subject generates the whole load. An older gateway has no quota, and rejects the flag.
    if "--max-storage-per-subject" in read_output(context.gateway, "serve", "--help"):
        command += ["--max-storage-per-subject", "1TiB"]
    return Launch("haip", read_output(context.gateway, "--version").split()[-1], command)


def prepare_nats(context: RunContext, streams: int = 0) -> Launch:
    binary = (
        unpack_debian_packages(context.downloads / "nats", ["nats-server"], suite="trixie") / "usr/sbin/nats-server"
    )
    store = 'jetstream { store_dir: "store" }' if streams else ""
    (context.directory / "nats.conf").write_text(f"""
        listen: "127.0.0.1:-1"
        websocket {{ listen: "127.0.0.1:{context.port}", no_tls: true, compression: false }}
        {store}
    """)
    return Launch(f"nats:{streams}", read_output(binary, "-v").split()[-1], [binary, "-c", "nats.conf"])


def prepare_nchan(context: RunContext, http: bool = False) -> Launch:
    root, directory = (
        unpack_debian_packages(context.downloads / "nchan", ["nginx", "libnginx-mod-nchan"]),
        context.directory,
    )
    temp_paths = " ".join(f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    (directory / "nginx.conf").write_text(f"""
        load_module "{root}/usr/lib/nginx/modules/ngx_nchan_module.so";
        daemon off; worker_processes 1; pid nginx.pid; error_log stderr crit;
        events {{ worker_connections 16384; multi_accept on; }}
        http {{
          access_log off; {temp_paths}
          keepalive_requests 1000000000;
          nchan_shared_memory_size 1024M;
          nchan_message_buffer_length 1000;
          nchan_message_timeout 5m;
          server {{
            listen 127.0.0.1:{context.port} backlog=4096;
            location ~ ^/pub/(\\w+)$ {{ nchan_publisher; nchan_channel_id $1; }}
            location ~ ^/sub/(\\w+)$ {{ nchan_subscriber websocket; nchan_channel_id $1; }}
            location ~ ^/many/(.+)$ {{
              nchan_subscriber websocket; nchan_channel_id $1; nchan_channel_id_split_delimiter ",";
            }}
            location ~ ^/both/(\\w+)/(\\w+)$ {{
              nchan_pubsub websocket; nchan_subscriber_channel_id $1; nchan_publisher_channel_id $2;
            }}
          }}
        }}
    """)
    binary = root / "usr/sbin/nginx"
    # Nchan always creates nginx's compiled-in temp directory. In a mount namespace of its own, that is created in
    # `directory` instead of on the system.
    built_in = Path(read_output(binary, "-V").split("--http-client-body-temp-path=")[1].split()[0])
    (directory / built_in.parent.name).mkdir()
    confine = ["unshare", "--mount", "sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh"]
    command = [*confine, directory, built_in.parents[1], binary, "-e", "stderr", "-p", directory, "-c", "nginx.conf"]
    # A publishing socket for each of 10,000 clients would not fit in 20,000 descriptors.
    protocol = "nchan:http" if http or context.workload == "idle" else "nchan"
    return Launch(protocol, read_output(binary, "-v").split()[-1], command)


def prepare_socketio(context: RunContext) -> Launch:
    modules = context.downloads / "socketio/node_modules"
    manifest = modules / "socket.io/package.json"
    if not manifest.exists():
        flags = ["--prefix", modules.parent, "--no-audit", "--no-fund", "--ignore-scripts"]
        run_command("npm", "install", *flags, "socket.io@4.8.4", "bufferutil@4")
    version = f"{json.loads(manifest.read_text())['version']}, node {read_output('node', '-v')}"
    env = {"NODE_PATH": os.fspath(modules), "NODE_ENV": "production"}
    return Launch("socketio", version, ["node", HERE / "socketio.js", str(context.port)], env)


PEERS = {
    "haip": prepare_haip,
    "nats": prepare_nats,
    "jetstream": partial(prepare_nats, streams=1),
    "jetstream-split": partial(prepare_nats, streams=1000),
    "nchan": prepare_nchan,
    "nchan-http": partial(prepare_nchan, http=True),
    "socketio": prepare_socketio,
}
# Core NATS cannot resume, and both Nchan variants run `idle` identically.
SKIPPED = {("nats", "resume"), ("nchan-http", "idle")}
