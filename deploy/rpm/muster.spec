# Packs the tree that deploy/build has staged. It defines `stage`, `release_version` and `glibc`.

# The files are final, and the result must not depend on the system whose rpmbuild this is.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8

Name: muster
Version: %{release_version}
Release: 1
Summary: Batch scheduler that answers to Slurm's commands
License: Apache-2.0
AutoReqProv: no
Requires: glibc >= %{glibc}, libgcc
Conflicts: slurm, slurm-ohpc

%description
Three controllers keep one log through Raft, so the cluster does not go down
with a management node. This package is for every kind of host.

%install
cp -a '%{stage}/usr' '%{buildroot}'
cd '%{buildroot}/usr/share/zsh' && mv vendor-completions site-functions

# It restarts nothing, since controllers must restart one at a time.
%post
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

# The log and the credentials in /var/lib/muster are never removed.
%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl disable --now muster-rest muster-agent muster-controller || :
fi

%files
%defattr(-,root,root,-)
/usr/bin/*
%dir /usr/lib/security
/usr/lib/security/pam_muster.so
/usr/lib/systemd/system/*
/usr/lib/firewalld/services/*
/usr/share/muster
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
%doc /usr/share/man/man1/*
%doc /usr/share/doc/muster
