#!/bin/bash
echo start-script >>/var/log/agentbaker-ran
/bin/bash /opt/azure/containers/provision.sh
mkdir -p /var/log/azure/aks
echo '{ "ExitCode": "0", "Output": "AgentBaker" }' | tee /var/log/azure/aks/provision.json
touch /opt/azure/containers/provision.complete
