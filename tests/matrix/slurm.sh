#!/bin/bash
# Runs a command beside a throw-away Slurm of two nodes, which lives in a network namespace of its own. Needs root,
# and Debian's slurmctld, slurmd, slurm-client and iproute2.
set -eu
if [ -z "${INSIDE_NAMESPACE:-}" ]; then
    INSIDE_NAMESPACE=1 exec unshare --net bash "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo
state=$(mktemp -d)
export SLURM_CONF=$state/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=matrix
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation=$state
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
SlurmdSpoolDir=$state/%n
NodeName=$(hostname -s) NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=worker NodeAddr=127.0.0.2 Port=17002 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
CONF
daemons=()
trap 'kill "${daemons[@]}" 2> /dev/null; wait; rm -rf "$state"' EXIT
slurmctld -D > "$state/controller.log" 2>&1 &
daemons+=($!)
for node in "$(hostname -s)" worker; do
    mkdir "$state/$node"
    slurmd -D -N "$node" > "$state/$node.log" 2>&1 &
    daemons+=($!)
done
for _ in $(seq 30); do
    if [ "$(timeout 1 sinfo --noheader --states idle --responding --format %D 2> /dev/null)" = 2 ]; then
        "$@"
        exit
    fi
    sleep 0.3
done
tail "$state"/*.log >&2
exit 125
