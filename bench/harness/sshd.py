"""An sshd of the benchmark's own, with keys that are thrown away."""

from collections.abc import Iterator
from contextlib import contextmanager

from .hosts import Host, quote

PORT = 24422


@contextmanager
def serving(server: Host, client: Host) -> Iterator[str]:
    """Gives the ssh command with which `client` reaches `server`, under any host name."""
    here = client.run(f"mktemp -d -p {quote(client.scratch)}").strip()
    there = server.run(f"mktemp -d -p {quote(server.scratch)}").strip()
    keygen = "ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub"
    user_key = client.run(f"cd {quote(here)}; {keygen}")
    host_key, user = server.privileged.run(f"cd {quote(there)}; {keygen}; id -un").splitlines()
    # nobody has no shell, so the login is that of whoever runs the benchmark, and the launcher then changes the user.
    # A HOME without start-up files keeps that user's shell from adding to the time.
    server_config = f"""
        ListenAddress {server.address}:{PORT}
        HostKey "{there}/key"
        AuthorizedKeysFile "{there}/authorized"
        AuthenticationMethods publickey
        StrictModes no
        PidFile none
        SetEnv "HOME={there}" SYQ_NO_UPDATE_CHECK=1
        ForceCommand exec {server.launcher} sh -c "$SSH_ORIGINAL_COMMAND"
    """
    client_config = f"""
        HostName {server.address}
        Port {PORT}
        User {user}
        IdentityFile "{here}/key"
        IdentityAgent none
        UserKnownHostsFile "{here}/known"
        BatchMode yes
    """
    known = f"[{server.address}]:{PORT} {host_key}"
    client.run(f"cd {quote(here)}; echo {quote(client_config)} >config; echo {quote(known)} >known")
    server.privileged.run(f"cd {quote(there)}; echo {quote(server_config)} >config; echo {quote(user_key)} >authorized")
    # Only root's sshd needs this folder.
    server.privileged.succeeds("mkdir -p /run/sshd")
    with server.privileged.serving(f'"$(command -v sshd)" -D -e -f {quote(there)}/config', PORT):
        yield f"ssh -F {quote(here)}/config"
