# For `make rpm`, which passes release_version and laid_out.

# What CentOS 7's rpm 4.11 reads: the version 4 format, gzip, and SHA-256 file digests.
%global _rpmformat 4
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8
# The tree is final. It must not be stripped again or compiled by the build host's Python.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _buildhost localhost

Name: accelnode
Version: %{release_version}
Release: 1
Summary: Accelerator and RDMA node agent
License: Apache-2.0
# The libraries in the tree are for no other package to use.
AutoReqProv: no
Requires: libc.so.6(GLIBC_2.17)(64bit), libudev.so.1()(64bit), kmod

%description
One agent per host that takes accelerators and RDMA NICs from the PCI bus to a
pod. It carries its own Python and libraries, whose licences are in
/opt/accelnode/share/licenses and beside each library.

%install
mkdir -p %{buildroot}
cp --archive --link "%{laid_out}/." %{buildroot}

%pre
if [ -e /opt/accelnode/pyvenv.cfg ] || [ -e /opt/accelnode/uninstall ]; then
    echo "/opt/accelnode was installed by pip or from the tarball. Remove it and its unit first." >&2
    exit 1
fi

%post
if [ "$1" = 1 ] && command -v systemctl >/dev/null; then
    systemctl --quiet enable accelnode.service || :
    if [ -d /run/systemd/system ]; then
        systemctl daemon-reload || :
        systemctl start accelnode.service || echo "accelnode did not start. See: journalctl -u accelnode" >&2
    fi
fi

%preun
if [ "$1" = 0 ] && command -v systemctl >/dev/null; then
    systemctl --quiet disable accelnode.service || :
    if [ -d /run/systemd/system ]; then
        systemctl stop accelnode.service || :
    fi
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || :
    # In an upgrade this runs last, when the old version's files have gone.
    if [ "$1" != 0 ]; then
        systemctl try-restart accelnode.service || echo "accelnode did not start. See: journalctl -u accelnode" >&2
    fi
fi

%files
%defattr(-,root,root,-)
/opt/accelnode
/usr/bin/accelnode
/usr/lib/systemd/system/accelnode.service
/usr/share/bash-completion/completions/accelnode
/usr/share/fish/vendor_completions.d/accelnode.fish
/usr/share/zsh/site-functions/_accelnode
%doc /usr/share/man/man8/accelnode.8.gz
