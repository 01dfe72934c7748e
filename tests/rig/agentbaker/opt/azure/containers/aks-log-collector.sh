#!/bin/bash
[ -e /opt/azure/containers/provision.complete ] && echo "after the verdict" || echo "before the verdict"
cat /var/log/azure/*/cluster-provision.log
