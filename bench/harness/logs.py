"""Logs and dumps, as real servers write them. Each server listens on loopback or on a socket of its own."""

import http.client
import random
import subprocess
from collections.abc import Callable
from pathlib import Path

from . import data, hosts, postgres
from .hosts import HERE, quote, until

PORT = 24480
REQUESTS = 60_000
ORDERS = 150_000
ORDERS_TABLE = """create table orders (o_key bigint, customer bigint, status char(1), price decimal(15,2), day date,
    priority varchar(15), clerk varchar(15), ship_priority int, remark varchar(79))"""


def orders(folder: Path) -> Path:
    rows = folder / "orders.tbl"
    HERE.run(f"head -n {ORDERS} {quote(data.tpch('orders'))} | sed 's/|$//' >{quote(rows)}")
    return rows


def from_postgres(out: Path, scratch: Path) -> None:
    cluster, shell = scratch / "cluster", postgres.owner()
    postgres.create(cluster, scale=10)
    with postgres.running(cluster) as options:
        shell.run(f"psql -c {quote(ORDERS_TABLE)} {options}")
        shell.run(f"""psql -c "copy orders from stdin delimiter '|'" {options} <{quote(orders(scratch))}""")
        for name, flags in {"pg_dump-copy.sql": "", "pg_dump-inserts.sql": "--inserts"}.items():
            (out / name).write_text(shell.run(f"pg_dump -t orders {flags} {options}"))
        (out / "orders.csv").write_text(shell.run(f"psql -c 'copy orders to stdout csv' {options}"))
    settings = """
        logging_collector = on
        log_destination = 'stderr,jsonlog,csvlog'
        log_filename = 'postgresql.log'
        log_rotation_size = 0
        log_line_prefix = '%m [%p] %q%u@%d '
        log_min_duration_statement = 0
        log_connections = on
        log_disconnections = on
        synchronous_commit = off
    """
    HERE.run(f"echo {quote(settings)} >>{quote(cluster)}/postgresql.conf")
    bouncer = f"""[databases]\npostgres = host={cluster} user=nobody\n[pgbouncer]\nlisten_addr = 127.0.0.1
listen_port = {PORT}\nunix_socket_dir =\nauth_type = any\nlogfile = {cluster}/log/pgbouncer.log"""
    (scratch / "pgbouncer.ini").write_text(bouncer)
    with postgres.running(cluster) as options:
        shell.run(f"pgbench -c 8 -t 2500 {options}")
        HERE.run(f"cp {quote(cluster)}/log/postgresql.* {quote(out)}")
        with shell.serving(f"pgbouncer -q {quote(scratch)}/pgbouncer.ini", PORT):
            shell.run(f"pgbench -n -S -C -c 8 -t 4000 -h 127.0.0.1 -p {PORT} postgres")
        HERE.run(f"cp {quote(cluster)}/log/pgbouncer.log {quote(out)}")


def browse(site: Path) -> None:
    """Visitors of unequal zeal ask for pages of unequal fame, of which some do not exist."""
    chance = random.Random(1)
    pages = sorted(str(page.relative_to(site)) for page in site.rglob("*") if str(page).isascii())
    pages = [page.replace(" ", "%20") for page in chance.sample(pages, min(len(pages), 3000))]
    systems = ["X11; Linux x86_64", "Windows NT 10.0; Win64; x64", "Macintosh; Intel Mac OS X 10.15"]

    def visitor() -> dict[str, str]:
        release = chance.randrange(100, 130)
        return {
            "User-Agent": f"Mozilla/5.0 ({chance.choice(systems)}; rv:{release}.0) Gecko/20100101 Firefox/{release}.0",
            "X-Forwarded-For": f"10.{chance.randrange(256)}.{chance.randrange(256)}.{chance.randrange(256)}",
        }

    visitors = [visitor() for _ in range(2000)]
    connection = http.client.HTTPConnection("127.0.0.1", PORT)
    for _ in range(REQUESTS):
        page = pages[int(len(pages) * chance.random() ** 4)]
        page = chance.choices([page, f"{page}?id={chance.randrange(10**5)}", f"old/{page}"], [6, 2, 2])[0]
        connection.request("HEAD", f"/{page}", headers=visitors[int(len(visitors) * chance.random() ** 3)])
        connection.getresponse().read()


def from_nginx(out: Path, scratch: Path) -> None:
    fields = "time_iso8601 msec remote_addr request_id request_method request_uri http_user_agent"
    members = [f'"{field}":"${field}"' for field in fields.split()]
    members += [f'"{field}":${field}' for field in ("status", "bytes_sent", "request_time", "connection")]
    temporary = "".join(f"{kind}_temp_path {scratch};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (scratch / "nginx.conf").write_text(f"""
        daemon off; pid {scratch}/nginx.pid; error_log {out}/nginx-error.log; events {{}}
        http {{
            {temporary} set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
            log_format json escape=json '{{{",".join(members)}}}';
            access_log {out}/nginx-access.log combined; access_log {out}/nginx-access.json json;
            server {{ listen 127.0.0.1:{PORT}; root /usr/share/doc; }}
        }}""")
    with HERE.serving(f"nginx -e stderr -c {quote(scratch)}/nginx.conf", PORT):
        browse(Path("/usr/share/doc"))


def from_apache(out: Path, scratch: Path) -> None:
    modules = "/usr/lib/apache2/modules"
    (scratch / "httpd.conf").write_text(f"""
        LoadModule mpm_event_module {modules}/mod_mpm_event.so
        LoadModule authz_core_module {modules}/mod_authz_core.so
        ServerName localhost
        Listen 127.0.0.1:{PORT}
        User nobody
        Group nogroup
        PidFile {scratch}/httpd.pid
        DocumentRoot /usr/share/doc
        LogLevel debug
        ErrorLog {out}/apache-error.log
    """)
    with HERE.serving(f"apache2 -DFOREGROUND -d {quote(scratch)} -f httpd.conf", PORT):
        browse(Path("/usr/share/doc"))


def from_mariadb(out: Path, scratch: Path) -> None:
    common = f"--no-defaults --user=root --datadir={quote(scratch)}/maria"
    client = f"--no-defaults --socket={quote(scratch)}/maria.socket"
    HERE.run(f"mariadb-install-db {common}")
    logs = f"--general-log-file={out}/mariadb-general.log --slow-query-log-file={out}/mariadb-slow.log"
    server = f"mariadbd {common} --socket={scratch}/maria.socket --skip-networking --long-query-time=0 {logs}"
    with HERE.serving(f"{server} --innodb-flush-log-at-trx-commit=0"):
        until(lambda: HERE.succeeds(f"mariadb {client} -e 'create database shop'"))
        load = f"{ORDERS_TABLE}; load data local infile '{orders(scratch)}' into table orders fields terminated by '|'"
        HERE.run(f"mariadb {client} shop -e {quote(load)}; mysqldump {client} shop >{quote(out)}/mysqldump.sql")
        HERE.run(f"mysqldump {client} --skip-extended-insert --where 'o_key < 160000' shop >{quote(scratch)}/rows")
        HERE.run(f"mariadb {client} -e 'set global general_log = 1, global slow_query_log = 1'")
        HERE.run(f"mariadb {client} shop <{quote(scratch)}/rows")


def from_etcd(out: Path, scratch: Path) -> None:
    url, peer = f"http://127.0.0.1:{PORT}", f"http://127.0.0.1:{PORT + 1}"
    urls = f"--listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer}"
    options = f"--logger zap --log-level debug --log-outputs {quote(out)}/etcd.json --data-dir {quote(scratch)}/etcd"
    with HERE.serving(f"etcd {urls} {options}", PORT):
        command = ["etcdctl", "--endpoints", url, "check", "perf", "--load", "m"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env={"ETCDCTL_API": "3"}) as load:
            until(lambda: (out / "etcd.json").stat().st_size > 10**7 or load.poll() is not None, seconds=120)
            load.terminate()


SERVERS: dict[str, Callable[[Path, Path], None]] = {
    "postgres": from_postgres,
    "nginx": from_nginx,
    "apache": from_apache,
    "mariadb": from_mariadb,
    "etcd": from_etcd,
}


def written_by(server: str) -> list[Path]:
    def make(out: Path) -> None:
        out.mkdir()
        with hosts.scratch_folder(Path("/var/tmp")) as scratch:
            SERVERS[server](out, scratch)

    return sorted(data.cached(f"logs-{server}", make).iterdir())
