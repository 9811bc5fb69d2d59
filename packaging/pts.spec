# Built from a checkout by packaging/assemble, which sets pts_version and pts_programs.
%global debug_package %{nil}
%global _build_id_links none
# RHEL 8's rpm must be able to read it, whatever the defaults of the one that builds it.
%global _rpmformat 4
%global _binary_payload w6.gzdio
%global pts_home /opt/ibm/nzpts

Name:           pts
Version:        %{pts_version}
Release:        1%{?dist}
Summary:        Durable, ordered, compressed file replication
License:        MIT
Requires(pre):  shadow-utils
# In a new system image, systemctl must be there by the time that the service is enabled.
OrderWithRequires: systemd

%description
ptsd replicates a directory of logs and load files from a master to
subordinates, over parallel TLS streams. pts copies files once with the same
engine, and watches and steers the daemon.

%install
packaging/install "%{pts_programs}" %{buildroot}
mv %{buildroot}%{_datadir}/zsh/vendor-completions %{buildroot}%{_datadir}/zsh/site-functions
install -D -m 644 -t %{buildroot}%{_datadir}/licenses/pts LICENSE
# These hosts all have systemd, to which `service` turns by itself.
rm -r %{buildroot}/etc
# RHEL's own presets disable every service that they do not name. One in /etc with a lower number overrules this.
install -D -m 644 packaging/ptsd.preset %{buildroot}/usr/lib/systemd/system-preset/80-pts.preset

%pre
getent passwd pts >/dev/null || useradd --system --user-group --home-dir %{pts_home} --shell /sbin/nologin pts
getent group pts-archive >/dev/null || groupadd --system pts-archive

%post
[ -e %{pts_home} ] || install -d -o pts -g pts %{pts_home}
[ "$1" -gt 1 ] || systemctl --no-reload preset ptsd.service >/dev/null 2>&1 || :

%preun
[ "$1" -gt 0 ] || systemctl disable --now ptsd.service >/dev/null 2>&1 || :
[ "$1" -gt 0 ] || systemctl stop 'ptsd@*.service' >/dev/null 2>&1 || :
[ "$1" -gt 0 ] || systemctl disable ptsd@.service >/dev/null 2>&1 || :

%postun
systemctl daemon-reload >/dev/null 2>&1 || :
[ "$1" -eq 0 ] || systemctl try-restart ptsd.service 'ptsd@*.service' >/dev/null 2>&1 || :

%files
%{_bindir}/pts*
/usr/lib/systemd/system/ptsd.service
/usr/lib/systemd/system/ptsd@.service
/usr/lib/systemd/system-preset/80-pts.preset
%{_datadir}/pts
%{_datadir}/bash-completion/completions/pts*
%{_datadir}/fish/vendor_completions.d/pts*
%{_datadir}/zsh/site-functions/_pts*
%{_mandir}/man1/pts*
%doc %{_datadir}/doc/pts
%license %{_datadir}/licenses/pts
