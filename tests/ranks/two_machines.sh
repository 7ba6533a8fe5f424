#!/usr/bin/env bash
# Runs a command as two ranks, in two network namespaces with a cable between them. Start it in new network and UTS
# namespaces. Its last line on standard error is the number of bytes that came over the cable.
set -euo pipefail
PATH=$PATH:/usr/sbin

# As mpirun's ssh.
if [[ $1 == --enter ]]; then exec nsenter --target "$2" --net --uts sh -c "${*:4}"; fi

hostname near
unshare --net --uts sleep 600 &
far=$!
trap 'kill $far' EXIT
until [[ $(<"/proc/$far/comm") == sleep ]]; do sleep 0.01; done
ip link add cable type veth peer name cable netns "$far"
plug_in='ip link set lo up && ip link set cable up && ip address add dev cable'
sh -c "$plug_in 192.0.2.1/24"
nsenter --target "$far" --net --uts sh -c "hostname far && $plug_in 192.0.2.2/24"

mpirun --allow-run-as-root --bind-to none --host 192.0.2.1,192.0.2.2 -n 2 --mca plm_rsh_agent "$0 --enter $far" \
  --mca pml ob1 --mca btl self,tcp --mca mpi_yield_when_idle 1 "$@"
awk '/cable:/ { print $2 }' /proc/net/dev >&2
