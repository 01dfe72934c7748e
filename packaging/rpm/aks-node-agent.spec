# scripts/build lays out the files and defines agent_version, agent_release, licences and tree.
%global __os_install_post %{nil}
%global private /usr/lib/aks-node-agent
%global units /usr/lib/systemd/system

Name:           aks-node-agent
Version:        %{agent_version}
Release:        %{agent_release}
Summary:        Turns an Azure VM into an AKS node and keeps its GPUs partitioned
License:        %{licences}
Group:          System Environment/Daemons
BuildArch:      noarch
# The bundled libraries are private: they neither provide nor require anything.
AutoReqProv:    no
# Azure Linux's names.
Requires:       python3 >= 3.10, python3-requests, PyYAML, openssl, systemd
Requires(post): python3, systemd, coreutils, diffutils, grep, sed
Requires(preun): systemd, coreutils, findutils, grep
# Only the D-Bus interface needs it, and AKS's Azure Linux images lack it.
Recommends:     python3-gobject-base

%description
A daemon that reads an AKS provisioning payload, configures the operating
system, containerd and kubelet, installs the GPU driver, creates the MIG
partitions and joins the cluster. It reports through the journal and D-Bus.

%install
mkdir -p %{buildroot}
cp -a %{tree}/. %{buildroot}

%pre
if [ "$1" -gt 1 ]; then
    %{private}/lifecycle upgrading
fi

%post
if [ "$1" -eq 1 ]; then
    %{private}/lifecycle installed
else
    %{private}/lifecycle upgraded
fi

%preun
if [ "$1" -eq 0 ]; then
    systemctl --quiet --no-reload disable aks-node-agent.service
    %{private}/lifecycle removing
fi

%postun
if [ "$1" -eq 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload
fi

%files
%dir /etc/aks-node-agent
%dir /etc/aks-node-agent/agent.toml.d
%dir /etc/aks-node-agent/mig.d
%config(noreplace) /etc/aks-node-agent/agent.toml
/usr/bin/aks-node-agent
%{private}
%{units}/*.service
%{units}/*.wants/*.service
/usr/share/bash-completion/completions/aks-node-agent
/usr/share/dbus-1/*/com.microsoft.AksNodeAgent1.*
%dir /usr/share/doc/aks-node-agent
%license /usr/share/doc/aks-node-agent/copyright
%doc /usr/share/doc/aks-node-agent/NEWS.gz
%doc /usr/share/doc/aks-node-agent/sbom.cdx.json
/usr/share/fish/vendor_completions.d/aks-node-agent.fish
%doc /usr/share/man/man?/aks-node-agent.*
/usr/share/zsh/site-functions/_aks-node-agent
