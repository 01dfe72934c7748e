#!/bin/bash
echo "provision.sh ${API_SERVER_NAME:-}" >>/var/log/agentbaker-ran
#EOF
