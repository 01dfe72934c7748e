#!/bin/bash
echo launcher >>/var/log/agentbaker-ran
exec /opt/azure/containers/aks-node-controller provision
