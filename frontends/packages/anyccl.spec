# `build` defines `release_version`, and `tree`, which holds the finished files.
%global __os_install_post %{nil}
%global _build_id_links none
# What every rpm since RHEL 8's can read.
%global _binary_payload w2.xzdio

Name: anyccl
Version: %{release_version}
Release: 1
Summary: Collectives across NVIDIA, AMD and CPU ranks
License: MIT OR Apache-2.0
# rpm would otherwise say that this provides libnccl.so.2, and that it needs libibverbs.
AutoReqProv: no
Requires: glibc >= 2.28, libgcc
Recommends: libibverbs >= 35

%description
A drop-in for NCCL and RCCL. Its libraries lie in /opt/anyccl, so only
programs that "anyccl run" starts use them in the place of the system's.

%install
cp -a "%{tree}/." "%{buildroot}"

%files
/opt/anyccl
/usr/bin/anyccl
%dir /usr/lib/anyccl
/usr/share/pkgconfig/anyccl*.pc
%license /usr/share/doc/anyccl
